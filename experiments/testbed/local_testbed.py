"""Builds an experiment's testbed on a `LocalDeployment`.

Each machine has its own agent, behind a shaping proxy, and one shadow machine for each policy. All
policies therefore get the same windows under the same hazards.
"""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from experiments.testbed.ground_truth import GroundTruthLog, RunConfig, RunParameters
from experiments.testbed.launcher import LocalDeployment
from experiments.testbed.network_proxy import run_shaping_proxies
from experiments.testbed.shadow_lease import hold_shadow_machines
from experiments.testbed.task_generator import TaskGenerator
from experiments.testbed.testbed import LocalProcesses, PlantTestbed
from fognode.wire.state_directory import PeerRole, create_state_directory
from orchestrator.history.database import HISTORY_FILE_NAME
from orchestrator.serving.plugin_loader import Plugin
from orchestrator.serving.ray_runtime import get_local_ray_credentials


@contextlib.contextmanager
def start_local_testbed(
    task_generators: Mapping[str, TaskGenerator],
    policies: Sequence[Plugin],
    parameters: RunParameters,
    run_directory: Path,
) -> Iterator[PlantTestbed]:
    """Start `serve` and one agent for each machine, and yield the testbed once all are ready.

    The run directory receives the history and the logs. The keys stay in a temporary directory,
    so that a run can be shared.
    """
    run_directory = run_directory.resolve()
    nodes = {machine: f"node-{number}" for number, machine in enumerate(task_generators, 1)}
    bundles = {machine: generator.bundle for machine, generator in task_generators.items()}
    config = RunConfig.from_bundles(parameters, policies, nodes, bundles)
    # Only the shadows get tasks. Under `none`, the plain machines cause no mitigation either.
    machine_settings = {
        machine: {"bundle": bundle.directory.resolve(), "node": nodes[machine], "policy": "none"}
        for machine, bundle in bundles.items()
    }
    with contextlib.ExitStack() as stack:
        temp_directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fogward-")))
        deployment = _configure_deployment(
            temp_directory, run_directory, machine_settings, policies
        )
        ground_truth_log = stack.enter_context(
            GroundTruthLog(run_directory / HISTORY_FILE_NAME, config)
        )
        # `serve` stops before the proxies, or it would record the lost agents as incidents.
        with deployment:
            proxies = stack.enter_context(
                run_shaping_proxies(deployment.address, list(nodes.values()))
            )
            for node, proxy in proxies.items():
                deployment.start_agent(node, "--allow-chaos", address=proxy.address)
            with hold_shadow_machines(
                deployment.client,
                [policy.name for policy in policies],
                has_standby=parameters.has_standby,
                include_features=bool(parameters.planned_scenario_count),
                all_similar=True,
                release=False,  # Releasing would close the incidents that are still open.
            ):
                processes = LocalProcesses(deployment, proxies)
                testbed = PlantTestbed(
                    task_generators,
                    config,
                    run_directory,
                    deployment.client,
                    ground_truth_log,
                    processes,
                )
                testbed.wait_until_ready()
                yield testbed


def _configure_deployment(
    temp_directory: Path,
    run_directory: Path,
    machine_settings: Mapping[str, object],
    policies: Sequence[Plugin],
) -> LocalDeployment:
    """Return a deployment, not yet started, whose history is the file in `run_directory`.

    If this process has a Ray running, from training, `serve` joins it instead of starting another.
    """
    (run_directory / "logs").mkdir(parents=True, exist_ok=True)
    ray_address, ray_environment = get_local_ray_credentials()
    options = ["--ray-address", ray_address] if ray_address else []
    if policy_directory := next(
        (policy.search_directory for policy in policies if policy.search_directory), None
    ):
        options += ["--base-directory", str(policy_directory)]
    deployment = LocalDeployment(
        temp_directory,
        {
            "state": temp_directory.resolve() / "state",
            "machines": machine_settings,
            "campaign_policies": [policy.name for policy in policies],
        },
        log_directory=run_directory / "logs",
        serve_options=options,
        serve_environment=ray_environment,
    )
    create_state_directory(deployment.state_directory, PeerRole.OPERATOR)
    # SQLite follows the link, and keeps the write-ahead log beside the target.
    (deployment.state_directory / HISTORY_FILE_NAME).symlink_to(run_directory / HISTORY_FILE_NAME)
    return deployment
