"""Sends an experiment's tasks to a local or real plant, and records their ground truth."""

import itertools
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path

import numpy as np
import psutil

from experiments.testbed.ground_truth import (
    GroundTruthLog,
    InjectionInterval,
    RunConfig,
    TaskContext,
    TaskGroundTruth,
)
from experiments.testbed.launcher import LocalDeployment
from experiments.testbed.network_proxy import ShapingProxy
from experiments.testbed.task_generator import LabelledBatch, TaskGenerator
from fognode.wire.errors import PlantError
from fognode.wire.result import Result
from fognode.wire.task_client import TaskClient
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.dispatch import CLOUD_NODE
from orchestrator.core.membership import NodeState
from orchestrator.core.shadow_names import UNGUARDED_SHADOW, format_shadow_name
from pipelines.arrays import DataHazard, Predictor, Windows

_MAX_BACKLOG_BATCHES = 5
"""The mean number of pending batches per machine above which `send_load` waits."""
RPC_TIMEOUT_S = 90.0

FuturesByPolicy = dict[str, Future[Result]]


@dataclass(eq=False)
class ActiveHazard:
    """The effects of one active injection. Only the testbed reads them, never the diagnoser."""

    interval_id: str
    machine: str = ""
    node: str = ""
    data_hazards: list[tuple[int, DataHazard]] = field(default_factory=list)
    """Each with its rank along the signal path."""
    imbalance: float = 0
    singular_pipelines: dict[str, Predictor] = field(default_factory=dict)
    verification: Future[InjectionInterval] = field(default_factory=Future)
    on_task_complete: Callable[[str], None] = lambda _: None
    """Called with the task's machine."""


@dataclass(frozen=True)
class LocalProcesses:
    """The deployment and the link proxies of a plant that runs on this host."""

    deployment: LocalDeployment
    proxies: Mapping[str, ShapingProxy]


@dataclass
class PlantTestbed:
    task_generators: Mapping[str, TaskGenerator]
    config: RunConfig
    run_directory: Path
    client: TaskClient
    ground_truth_log: GroundTruthLog
    local: LocalProcesses | None = None
    copy_history: Callable[[], None] = lambda: None
    """Copies the gateway's records into the run's history, if those are separate databases."""
    active_hazards: list[ActiveHazard] = field(default_factory=list)
    _pending_futures: set[Future[Result]] = field(default_factory=set)
    _session_id: str = field(default_factory=lambda: uuid.uuid4().hex[:6])
    _id_counter: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    def generate_id(self) -> str:
        """Return an id that is unique in the history, also when a run is resumed."""
        return f"{self._session_id}-{next(self._id_counter)}"

    def sample_batch(self, machine: str, rng: np.random.Generator) -> LabelledBatch:
        """Return the next batch of `machine`, with its active data hazards applied."""
        hazards = self._list_machine_hazards(machine)
        ranked = sorted((pair for each in hazards for pair in each.data_hazards), key=itemgetter(0))
        return self.task_generators[machine].sample_batch(
            rng,
            [hazard for _, hazard in ranked],
            max((active.imbalance for active in hazards), default=0),
        )

    def get_pipelines(self, machine: str) -> dict[str, Predictor]:
        """Return the pipelines of `machine` as a node runs them under the active hazards."""
        pipelines = dict(self.task_generators[machine].bundle.pipelines)
        for active in self._list_machine_hazards(machine):
            pipelines |= active.singular_pipelines
        return pipelines

    def build_task_context(self, machine: str, node: str = "") -> TaskContext:
        node = node or self.config.preferred_nodes[machine]
        hazards = (
            active
            for active in self.active_hazards.copy()
            if active.machine == machine or active.node == node
        )
        interval_ids = tuple(active.interval_id for active in hazards)
        return TaskContext(machine, node, time.time(), interval_ids, session_id=self._session_id)

    def submit_batch(
        self, batch: LabelledBatch, context: TaskContext, policies: Iterable[str] = ()
    ) -> FuturesByPolicy:
        """Submit `batch` as one task for each of `policies`, which defaults to all policies."""
        batch_id, futures = self.generate_id(), {}
        for policy in policies or self.config.policies:
            task_id = f"{policy}-{batch_id}"
            self.ground_truth_log.record_task(
                TaskGroundTruth(
                    task_id, policy, context, batch.true_classes, batch.baseline_classes
                )
            )
            future = futures[policy] = self.client.submit_task(
                format_shadow_name(context.machine, policy),
                batch.windows,
                standby=batch.standby_windows if self.config.parameters.has_standby else None,
                task_id=task_id,
                node=context.node,
            )
            self._pending_futures.add(future)
            future.add_done_callback(self._pending_futures.discard)
        return futures

    def run_trial_task(self, machine: str, node: str, windows: Windows) -> Result | None:
        """Return the unguarded result of `windows` on `node`, or None if the task fails."""
        shadow_name = format_shadow_name(machine, UNGUARDED_SHADOW)
        try:
            return self.client.submit_task(shadow_name, windows, node=node).result()
        except PlantError:
            return None

    def send_load(
        self,
        duration_s: float,
        interval_s: float,
        rng: np.random.Generator,
        on_sent: Callable[[str, LabelledBatch, FuturesByPolicy], None] = lambda *_: None,
    ) -> None:
        """Submit one batch per machine every `interval_s`, round-robin, for `duration_s`.

        Batches that a stall delays are not sent in a burst afterwards. A host that cannot keep up
        slows the load down, so that no task times out in a queue.
        """
        pending_limit = _MAX_BACKLOG_BATCHES * len(self.task_generators) * len(self.config.policies)
        machines, due_at = itertools.cycle(self.task_generators), time.monotonic()
        deadline = due_at + duration_s
        while due_at < deadline:
            batch = self.sample_batch(machine := next(machines), rng)
            on_sent(machine, batch, self.submit_batch(batch, self.build_task_context(machine)))
            while len(pending_futures := self._pending_futures.copy()) > pending_limit:
                wait(pending_futures, return_when=FIRST_COMPLETED)
            due_at = max(due_at + interval_s / len(self.task_generators), time.monotonic())
            time.sleep(max(due_at - time.monotonic(), 0))

    def wait_for_pending_tasks(self) -> None:
        """Wait for every submitted task to complete. The tasks' timeouts bound the wait."""
        wait(self._pending_futures.copy())

    def flush_history(self) -> None:
        """Write all pending records to the run's history."""
        self.ground_truth_log.flush()
        self.copy_history()

    def inject_hazard(self, hazard: pb.Hazard) -> None:
        self.client.inject_hazard(hazard, RPC_TIMEOUT_S, wait_for_ready=True)

    @property
    def node_names(self) -> list[str]:
        """The machines' preferred nodes, and the cloud node."""
        return [*dict.fromkeys(self.config.preferred_nodes.values()), CLOUD_NODE]

    def get_node(self, name: str) -> pb.NodeStatus:
        return next(
            (node for node in self._get_status().nodes if node.name == name), pb.NodeStatus()
        )

    def get_worker_process(self, node: str) -> psutil.Process:
        """Return the worker of the local agent `node`. Raises `NoSuchProcess` if it has none."""
        assert self.local
        supervisor = psutil.Process(self.local.deployment.agent_processes[node].pid)
        for worker in supervisor.children():
            return worker
        raise psutil.NoSuchProcess(supervisor.pid, msg=f"{node} has no worker")

    def list_mitigated_policies(self, machine: str) -> list[str]:
        """Return the policies under which a mitigation is active for `machine`."""
        mitigated = self._get_status().mitigated_machines
        return [
            policy
            for policy in self.config.policies
            if format_shadow_name(machine, policy) in mitigated
        ]

    def list_unready_nodes(self) -> list[str]:
        """Return the `node_names` that are not ready or are quarantined."""
        nodes = self._get_status().nodes
        ready_names = {
            node.name for node in nodes if node.state == NodeState.READY and not node.quarantined
        }
        return sorted(set(self.node_names) - ready_names)

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + RPC_TIMEOUT_S
        agents = self.local.deployment.agent_processes.values() if self.local else ()
        while unready_nodes := self.list_unready_nodes():
            if any(agent.poll() is not None for agent in agents) or time.monotonic() > deadline:
                hint = f"{self.run_directory}/logs" if self.local else "`fogward status`"
                raise TimeoutError(f"{', '.join(unready_nodes)} did not become ready: see {hint}")
            time.sleep(0.05)

    def _list_machine_hazards(self, machine: str) -> list[ActiveHazard]:
        return [active for active in self.active_hazards.copy() if active.machine == machine]

    def _get_status(self) -> pb.PlantStatus:
        return self.client.get_plant_state(RPC_TIMEOUT_S, wait_for_ready=True)
