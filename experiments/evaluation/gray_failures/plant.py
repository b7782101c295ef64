"""A local plant with one machine on each agent, whose observations and findings are recorded."""

import contextlib
import json
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from experiments.evaluation.gray_failures import worker_faults
from experiments.evaluation.workspace import Workspace
from experiments.testbed.launcher import LocalDeployment
from experiments.testbed.network_proxy import RATE_BYTES_PER_S, ShapingProxy, run_shaping_proxies
from experiments.testbed.shadow_lease import hold_shadow_machines

_EVALUATION_DATA = "hydraulic", "cwru", "ajp"
_JOIN_CGROUP_COMMAND = "sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"'


class AgentSetup(NamedTuple):
    bundle_directory: Path
    round_trip_s: float = 0.0
    bytes_per_s: float = RATE_BYTES_PER_S
    cgroup: Path | None = None


class PlantVariant(NamedTuple):
    diagnoser: Path | None = None
    policy: str = "default"


_DEFAULT_VARIANT = PlantVariant()


@dataclass(frozen=True)
class GrayFailurePlant:
    """Each agent is the preferred node of the machine that has the same name."""

    deployment: LocalDeployment
    proxies: Mapping[str, ShapingProxy]

    def get_bundle_directory(self, node: str) -> Path:
        return self.deployment.directory / f"{node}-bundle"

    def get_worker(self, node: str) -> psutil.Process:
        return psutil.Process(self.deployment.agent_processes[node].pid).children()[0]

    @contextlib.contextmanager
    def apply_worker_fault(self, node: str, name: str, strength: float) -> Iterator[None]:
        """Activate the fault `name` of `worker_faults` for the block."""
        path = _get_control_path(self.deployment, node)
        path.write_text(json.dumps([self.get_worker(node).pid, time.time(), name, strength]))
        try:
            yield
        finally:
            path.unlink()


@contextlib.contextmanager
def start_plant(
    directory: Path, setups: Sequence[AgentSetup], variant: PlantVariant = _DEFAULT_VARIANT
) -> Iterator[GrayFailurePlant]:
    """Start a plant in `directory`, with default settings apart from `variant`."""
    setups_by_node = {f"node-{number}": setup for number, setup in enumerate(setups, 1)}
    machines = {
        node: {"bundle": f"{node}-bundle", "node": node, "policy": variant.policy}
        for node in setups_by_node
    }
    deployment = LocalDeployment(directory, {"machines": machines, "diagnoser": variant.diagnoser})
    for node, setup in setups_by_node.items():
        shutil.copytree(setup.bundle_directory, directory / f"{node}-bundle")
    (site_directory := deployment.directory / "site").mkdir()
    (site_directory / "sitecustomize.py").write_text(
        f"from {worker_faults.__name__} import start_control_thread\nstart_control_thread()\n"
    )
    with contextlib.ExitStack() as stack, deployment:
        proxies = stack.enter_context(run_shaping_proxies(deployment.address, list(machines)))
        for node, setup in setups_by_node.items():
            for direction in (proxies[node].uplink, proxies[node].downlink):
                direction.delay_s, direction.bytes_per_s = setup.round_trip_s / 2, setup.bytes_per_s
            environment = (
                f"PYTHONPATH={site_directory}",
                f"{worker_faults.CONTROL_FILE_VARIABLE}={_get_control_path(deployment, node)}",
            )
            cgroup_prefix = (*_JOIN_CGROUP_COMMAND, str(setup.cgroup)) if setup.cgroup else ()
            deployment.start_agent(
                node,
                "--allow-chaos",
                address=proxies[node].address,
                command_prefix=(*cgroup_prefix, "env", *environment),
            )
        # The lease only makes the gateway record the observations. Its shadows get no task.
        with hold_shadow_machines(deployment.client, ["none"], include_features=True):
            deployment.wait_until_ready()
            yield GrayFailurePlant(deployment, proxies)


def start_evaluation_plant(
    workspace: Workspace,
    name: str,
    round_trips_s: Sequence[float],
    variant: PlantVariant = _DEFAULT_VARIANT,
    cgroup: Path | None = None,
) -> contextlib.AbstractContextManager[GrayFailurePlant]:
    """Start one agent for each of `round_trips_s`, on bundles that training never saw.

    The first agent runs in `cgroup`. The plant's directory is `name` in the workspace.
    """
    setups = [
        AgentSetup(workspace.prepare_labelled_case(data)[0].bundle.directory, round_trip_s)
        for data, round_trip_s in zip(_EVALUATION_DATA, round_trips_s, strict=False)
    ]
    setups[0] = setups[0]._replace(cgroup=cgroup)
    shutil.rmtree(directory := workspace.output_directory / name, ignore_errors=True)
    return start_plant(directory, setups, variant)


def _get_control_path(deployment: LocalDeployment, node: str) -> Path:
    return deployment.directory / f"{node}-fault.json"
