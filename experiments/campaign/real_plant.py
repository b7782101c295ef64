"""Runs a campaign against a live plant that `fogward serve` is serving.

Campaign tasks go to shadow machines, so only node and link hazards affect production tasks. The
gateway's records of the campaign tasks are copied into the run's history.
"""

import contextlib
import itertools
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from experiments.campaign.config import CampaignConfig
from experiments.testbed.datasets import MachineDatasets
from experiments.testbed.ground_truth import (
    WHOLE_PLOT_FACTORS,
    GroundTruthLog,
    RunConfig,
    RunParameters,
)
from experiments.testbed.shadow_lease import hold_shadow_machines
from experiments.testbed.task_generator import TaskGenerator
from experiments.testbed.testbed import PlantTestbed
from fognode.wire.state_directory import PeerRole, validate_state_directory
from fognode.wire.task_client import TaskClient
from fognode.wire.v1 import fogward_pb2 as pb
from fognode.yaml_loader import read_settings_file
from orchestrator.core.dispatch import CLOUD_NODE
from orchestrator.core.membership import NodeState
from orchestrator.history.database import HISTORY_FILE_NAME, open_history
from orchestrator.mitigation.policies import BUILTIN_POLICIES
from orchestrator.serving.bundle_archive import open_archive
from orchestrator.serving.plant_schema import PlantSettings
from orchestrator.serving.plugin_loader import Plugin
from pipelines.bundle import Bundle
from pipelines.data.dataset import Dataset
from pipelines.errors import InputError
from pipelines.kinds import Kind

_CAMPAIGN_TASKS = "(SELECT number FROM plant.tasks WHERE id IN (SELECT task_id FROM truths))"
_COPY_STATEMENTS = (
    f"INSERT OR IGNORE INTO tasks SELECT * FROM plant.tasks WHERE number IN {_CAMPAIGN_TASKS}",
    f"INSERT OR IGNORE INTO outcomes SELECT * FROM plant.outcomes WHERE task IN {_CAMPAIGN_TASKS}",
    f"DELETE FROM attempts WHERE task IN {_CAMPAIGN_TASKS}",
    f"INSERT INTO attempts SELECT * FROM plant.attempts WHERE task IN {_CAMPAIGN_TASKS}",
    """REPLACE INTO incidents SELECT * FROM plant.incidents
    WHERE id IN (SELECT id FROM incidents) OR (json_extract(incident, '$.opened_at') >= :since
    AND (json_extract(incident, '$.topic') = 'node' OR instr(id, '@')))""",
    """REPLACE INTO mitigations SELECT * FROM plant.mitigations
    WHERE incident IN (SELECT id FROM incidents)""",
    "INSERT OR IGNORE INTO complaints SELECT * FROM plant.complaints WHERE at >= :since",
)


@dataclass(frozen=True)
class RealPlant:
    state_directory: Path
    preferred_nodes: dict[str, str]
    machine_data: dict[str, MachineDatasets]
    """By machine: the active bundle and the labelled windows to submit."""

    @classmethod
    @contextlib.contextmanager
    def from_campaign(cls, campaign: CampaignConfig) -> Generator[RealPlant]:
        """Yield the plant of `campaign.plant`. Paths are relative to the working directory."""
        settings = read_settings_file(Path(campaign.plant or ""), PlantSettings)
        loaded_policies = {
            *BUILTIN_POLICIES,
            *settings.campaign_policies,
            *(entry.policy for entry in settings.machines.values()),
        }
        if missing_policies := [name for name in campaign.policies if name not in loaded_policies]:
            raise InputError(
                f"the plant has not loaded policy {missing_policies[0]}: "
                "add it to `campaign_policies` in the plant file"
            )
        validate_state_directory(settings.state, PeerRole.OPERATOR)
        with TaskClient(settings.state) as client:
            status = client.get_plant_state()
        preferred_nodes = _assign_preferred_nodes(status, campaign)
        with contextlib.ExitStack() as stack:
            machine_data = {
                machine.name: _load_machine_data(
                    stack.enter_context(open_archive(settings.state, machine.bundle)), campaign
                )
                for machine in status.machines
                if machine.name in preferred_nodes
            }
            yield cls(settings.state, preferred_nodes, machine_data)

    @contextlib.contextmanager
    def open_testbed(
        self, policies: Sequence[Plugin], parameters: RunParameters, run_directory: Path
    ) -> Generator[PlantTestbed]:
        task_generators = {
            name: TaskGenerator(data.bundle, data.datasets[0])
            for name, data in self.machine_data.items()
            if data.bundle
        }
        config = RunConfig.from_bundles(
            parameters,
            policies,
            self.preferred_nodes,
            {name: generator.bundle for name, generator in task_generators.items()},
        )
        with (
            TaskClient(self.state_directory) as client,
            hold_shadow_machines(client, [policy.name for policy in policies]),
            GroundTruthLog(run_directory / HISTORY_FILE_NAME, config) as ground_truth_log,
        ):
            copy_history = partial(
                _copy_campaign_history,
                self.state_directory / HISTORY_FILE_NAME,
                run_directory / HISTORY_FILE_NAME,
                time.time(),
            )
            testbed = PlantTestbed(
                task_generators,
                config,
                run_directory,
                client,
                ground_truth_log,
                copy_history=copy_history,
            )
            try:
                yield testbed
            finally:
                testbed.flush_history()


def _assign_preferred_nodes(status: pb.PlantStatus, campaign: CampaignConfig) -> dict[str, str]:
    """Map each machine to its preferred agent if ready, else to a ready agent in round-robin order.

    A node or link hazard targets one machine's preferred node, so a campaign with such hazards uses
    only one machine per node.
    """
    agents = [node for node in status.nodes if node.name != CLOUD_NODE]
    ready_nodes = [node.name for node in agents if node.state == NodeState.READY]
    if not ready_nodes:
        raise InputError("no agent of the plant is ready: start one first")
    max_levels = [
        max(campaign.factors.get(kind, [0]))
        for kind in (*WHOLE_PLOT_FACTORS, Kind.SINGULAR_PIPELINE)
    ]
    nodes_without_chaos = [
        node.name for node in agents if node.name in ready_nodes and not node.allows_chaos
    ]
    if any(max_levels) and nodes_without_chaos:
        raise InputError(
            f"for these factors, start {', '.join(nodes_without_chaos)} with --allow-chaos"
        )
    configured_nodes = {
        machine.name: machine.preferred_node
        for machine in status.machines
        if machine.preferred_node in ready_nodes
    }
    fallback_nodes = itertools.cycle(
        sorted(ready_nodes, key=lambda node: node in configured_nodes.values())
    )
    preferred_nodes = {
        machine.name: configured_nodes.get(machine.name) or next(fallback_nodes)
        for machine in status.machines
    }
    if not (failure_count := sum(max_levels[: len(WHOLE_PLOT_FACTORS)])):
        return preferred_nodes
    machine_by_node = {node: machine for machine, node in reversed(preferred_nodes.items())}
    if len(machine_by_node) < failure_count:
        raise InputError(
            f"these levels fail {failure_count} nodes or links at once, which needs as many "
            f"machines on separate agents, and the plant has {len(machine_by_node)}: "
            "lower the levels"
        )
    return {
        machine: node
        for machine, node in preferred_nodes.items()
        if machine_by_node[node] == machine
    }


def _load_machine_data(bundle: Bundle, campaign: CampaignConfig) -> MachineDatasets:
    if campaign.data:
        return MachineDatasets.from_source(
            campaign.data, campaign.read_options, campaign.seed, bundle.directory, machine_count=1
        )
    reference, source = bundle.reference, "the bundles' own validation windows"
    if not reference.unseen.any():
        raise InputError("a bundle has no held-out windows: set `data` in the campaign file")
    x, y = reference.x[reference.unseen], reference.y[reference.unseen]
    dataset = Dataset(
        x, bundle.channels, bundle.read_options, source, y, bundle.classes, bundle.healthy
    )
    note = "The guard was calibrated on these windows, so its scores are optimistic: set `data`."
    return MachineDatasets([dataset], source, (note,), bundle)


def _copy_campaign_history(plant_history_path: Path, run_history_path: Path, since: float) -> None:
    with contextlib.closing(open_history(run_history_path)) as database:
        database.execute("ATTACH ? AS plant", (str(plant_history_path),))
        with database:
            for statement in _COPY_STATEMENTS:
                database.execute(statement, {"since": since})
