"""Assigns queued tasks to nodes, retries a task whose attempt fails, and hedges a late one.

A task is always either queued, or in one open attempt and at most one hedge. It leaves exactly
once: either `complete_attempt` returns one of its attempts, or a `FailTask` names it.
"""

import itertools
import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from orchestrator.core.attempt_table import AttemptTable
from orchestrator.core.attempts import (
    Attempt,
    AttemptType,
    CancelAttempt,
    DispatchInstruction,
    DispatchTask,
    EvictNode,
    FailTask,
    RoutingConfig,
    SendAttempt,
)
from orchestrator.core.bundle_demand import BundleDemand, DemandBuilder
from orchestrator.core.bundle_placement import BundlePlanner
from orchestrator.core.bundle_table import BundleTable
from orchestrator.core.hedging import HedgePlanner, is_near_deadline
from orchestrator.core.membership import NodeState, NodeStateChanged
from orchestrator.core.placement import NodeSelector
from orchestrator.core.standing import NO_OVERRIDES, MitigationState, ProbeNode, RoutingOverrides

CLOUD_NODE = "cloud"
MAX_ATTEMPTS = 6
MAX_BATCH_TASKS, MAX_BATCH_BYTES = 64, 512 << 10
"""Limits on a batch of one machine's queued tasks. A node runs a batch of small tasks for little
more than the cost of one.
"""


@dataclass(slots=True)
class _PendingTask:
    task: DispatchTask
    attempts: tuple[Attempt, ...] = ()
    tried_nodes: list[str] = field(default_factory=list)


class Dispatcher:
    def __init__(
        self, routes: Mapping[str, RoutingConfig], bundles: BundleTable | None = None
    ) -> None:
        self._table = table = AttemptTable()
        self._bundles = bundles or BundleTable()
        self.attempts, self.bytes_sent = table.open_attempts, table.bytes_sent
        self.bytes_in_flight = table.bytes_in_flight
        self._selector = NodeSelector(table, self._bundles, CLOUD_NODE)
        self.bundle_planner = BundlePlanner(self._bundles, table, self._selector)
        self._hedge_planner = HedgePlanner(table, self._selector)
        self.hedged_attempt_counts: Counter[str] = Counter()
        """By node, the number of its attempts that were late and got a hedge."""
        self._routes = routes
        self._pending_tasks: dict[str, _PendingTask] = {}
        self._queues: dict[str, deque[_PendingTask]] = {}
        self._attempt_ids = itertools.count(1)

    @property
    def mitigations(self) -> MitigationState:
        return self._selector.mitigations

    @property
    def drained_nodes(self) -> frozenset[str]:
        return self._selector.drained_nodes

    def enqueue_tasks(self, tasks: Sequence[DispatchTask], now: float) -> list[DispatchInstruction]:
        for task in tasks:
            self._pending_tasks[task.id] = entry = _PendingTask(task)
            self._queues.setdefault(task.machine, deque()).append(entry)
        self._hedge_planner.record_tasks(len(tasks))
        return self._assign_tasks(now)

    def complete_attempt(
        self, node: str, attempt_id: int, now: float
    ) -> tuple[Attempt | None, list[DispatchInstruction]]:
        """Return the completed attempt, and the instructions that follow from it.

        The attempt is None if `attempt_id` was cancelled or was not sent to `node`.
        """
        attempt = self._table.record_reply(node, attempt_id, now)
        instructions: list[DispatchInstruction] = []
        if attempt and attempt.type is AttemptType.INFERENCE:
            for other in self._pending_tasks.pop(attempt.task_id).attempts:
                if other is not attempt:
                    self._table.abandon_attempt(other)
                    reason = f"it was late, and {node} replied first"
                    instructions.append(CancelAttempt(other, reason, other.id > attempt.id))
        if self._queues:
            instructions += self._assign_tasks(now)
        return attempt, instructions

    def fail_attempt(
        self, node: str, attempt_id: int, error: str, now: float
    ) -> list[DispatchInstruction]:
        if (attempt := self._table.record_reply(node, attempt_id, now, has_failed=True)) is None:
            return []
        return self._retry_task(attempt, f"{node} raised {error}") + self._assign_tasks(now)

    def handle_node_state(self, event: NodeStateChanged) -> list[DispatchInstruction]:
        instructions: list[DispatchInstruction] = []
        if event.state is NodeState.READY:
            self._selector.ready_nodes[event.node] = None
        else:
            self._selector.ready_nodes.pop(event.node, None)
            # Newest first, because each task is requeued at the front.
            for attempt in reversed(self._table.remove_node_attempts(event.node)):
                instructions += self._retry_task(attempt, f"{event.node} is {event.state}")
        if event.state in (NodeState.DISCONNECTED, NodeState.DECOMMISSIONED):
            self._table.latencies.pop(event.node, None)  # Its next stream may take another route.
        return instructions + self._assign_tasks(event.at)

    def handle_bundles_loaded(
        self, node: str, digests: Iterable[str], now: float
    ) -> list[DispatchInstruction]:
        for digest in digests:
            self._bundles.record_load(node, digest, now)
        return self._assign_tasks(now)

    def record_link(self, node: str, bytes_per_s: float, round_trip_s: float) -> None:
        self._selector.record_link(node, bytes_per_s, round_trip_s)

    def pop_latency_ratio(self, node: str, now: float) -> float:
        """Return `NodeLatency.pop_latency_ratio` for `node`: 1 is normal, and NaN is no data."""
        latency = self._table.latencies.get(node)
        return latency.pop_latency_ratio(now) if latency else math.nan

    def reset_normal_latency(self, machine: str) -> None:
        """Measure the normal latency of `machine` again on every node, as after a rollout."""
        for latency in self._table.latencies.values():
            latency.forget_machine(machine)

    def set_mitigations(
        self, mitigations: MitigationState, now: float
    ) -> list[DispatchInstruction]:
        self._selector.mitigations = mitigations
        return self._assign_tasks(now)

    def set_drained_nodes(
        self, drained_nodes: frozenset[str], now: float
    ) -> list[DispatchInstruction]:
        """Assign no new tasks to `drained_nodes`. Their open attempts continue."""
        self._selector.drained_nodes = drained_nodes
        return self._assign_tasks(now)

    def set_paused_nodes(
        self, paused_nodes: frozenset[str], now: float
    ) -> list[DispatchInstruction]:
        """Like `set_drained_nodes`, but a task that cannot move waits instead of failing."""
        self._selector.paused_nodes = paused_nodes
        return self._assign_tasks(now)

    def set_routes(self, routes: Mapping[str, RoutingConfig]) -> list[DispatchInstruction]:
        """Replace the routes, and fail the open tasks of every machine that `routes` lacks."""
        removed_machines, self._routes = self._routes.keys() - routes.keys(), routes
        self._queues = {name: queue for name, queue in self._queues.items() if name in routes}
        instructions: list[DispatchInstruction] = []
        for attempt in [a for a in self.attempts.values() if a.machine in removed_machines]:
            self._table.abandon_attempt(attempt)
            instructions.append(CancelAttempt(attempt, f"{attempt.machine} was removed"))
        for entry in [
            e for e in self._pending_tasks.values() if e.task.machine in removed_machines
        ]:
            message = f"{entry.task.machine} was removed before the task completed"
            instructions.append(self._fail_task(entry, "unknown_machine", message))
        for machine in removed_machines:
            self.reset_normal_latency(machine)
        return instructions

    def count_open_attempts(self) -> Counter[str]:
        return Counter(attempt.node for attempt in self.attempts.values())

    def request_probe(self, probe: ProbeNode, now: float) -> list[DispatchInstruction]:
        """Start `probe`. A machine's probe uses another node if `probe.node` cannot run it."""
        digest = self._bundles.machine_digests.get(probe.machine)
        digests = (digest,) if digest else ()
        loaded_nodes, selector = self._bundles.get_loaded_nodes(digests), self._selector
        ready_nodes = [
            n for n in selector.ready_nodes if n in loaded_nodes and n not in selector.paused_nodes
        ]
        nodes = [probe.node, *ready_nodes] if probe.machine else [probe.node]
        node = next((node for node in nodes if node in ready_nodes), None)
        if node is None:
            return []
        attempt_id = next(self._attempt_ids)
        return self._start_attempt(
            Attempt(attempt_id, AttemptType.PROBE, node, now, probe.machine, digests=digests)
        )

    def check_timeouts(self, now: float) -> list[DispatchInstruction]:
        instructions: list[DispatchInstruction] = []
        for entry in [entry for entry in self._pending_tasks.values() if now > entry.task.deadline]:
            for attempt in entry.attempts:
                self._table.abandon_attempt(attempt)
                instructions.append(CancelAttempt(attempt, "the task timed out"))
            instructions.append(self._fail_task(entry, "timed_out", "no node answered in time"))
        evictions = [EvictNode(node) for node in self._table.check_reply_timeouts(now)]
        self._selector.classify_nodes(now)
        instructions += self._hedge_late_attempts(now) + self._assign_tasks(now)
        if self._bundles.is_sharded:
            instructions += self.bundle_planner.load_on_demand(self._iter_bundle_demands(now), now)
        return instructions + evictions

    def _iter_bundle_demands(self, now: float) -> Iterator[BundleDemand]:
        """Yield the demands of each machine's first queued task, and of those on lagging nodes."""
        builder = DemandBuilder(self._bundles, self._selector)
        for attempt in self.attempts.values():
            is_lagging = attempt.node in self._selector.lagging_nodes
            if is_lagging and attempt.type is AttemptType.INFERENCE:
                entry, route = self._pending_tasks[attempt.task_id], self._routes[attempt.machine]
                if route.task_options.moves and is_near_deadline(entry.task, attempt, now):
                    yield from builder.iter_demands(entry.task, route, entry.tried_nodes)
                elif route.task_options.moves:
                    digests = self._selector.get_task_digests(entry.task)
                    yield BundleDemand(digests, is_blocking=False)
        for machine, queue in self._queues.items():
            entry = queue[0]
            yield from builder.iter_demands(entry.task, self._routes[machine], entry.tried_nodes)

    def _hedge_late_attempts(self, now: float) -> list[DispatchInstruction]:
        instructions: list[DispatchInstruction] = []
        for attempt in list(self.attempts.values()):
            if attempt.type is not AttemptType.INFERENCE:
                continue
            entry = self._pending_tasks[attempt.task_id]
            task, task_options = entry.task, self._routes[attempt.machine].task_options
            if (
                self._hedge_planner.is_late(task, attempt, now)
                and task_options.moves
                and len(entry.attempts) == 1
                and len(entry.tried_nodes) < MAX_ATTEMPTS
            ) and (
                node := self._hedge_planner.select_hedge_node(
                    task, attempt, task_options, entry.tried_nodes, now
                )
            ):
                self.hedged_attempt_counts[attempt.node] += 1
                instructions += self._send_task(entry, node, now)
        return instructions

    def _assign_tasks(self, now: float) -> list[DispatchInstruction]:
        """Send one batch per machine, round-robin, so that no machine starves the others."""
        instructions: list[DispatchInstruction] = []
        machines, selector = deque(self._queues), self._selector
        while machines:
            machine = machines.popleft()
            queue, route = self._queues[machine], self._routes[machine]
            entry = queue[0]
            preferred_node = entry.task.node or route.preferred_node
            if self._pending_tasks.get(entry.task.id) is not entry:
                pass  # The task timed out in the queue.
            elif not route.task_options.moves and self._is_lost(preferred_node):
                instructions.append(
                    self._fail_task(entry, "node_lost", f"{preferred_node} is not ready")
                )
            elif node := selector.select_node(
                entry.task, preferred_node, route.task_options, entry.tried_nodes, now
            ):
                batched_entries = self._select_batchable_tasks(
                    queue, min(MAX_BATCH_BYTES, selector.get_capacity_bytes(node))
                )
                instructions += self._send_task(entry, node, now)
                for batched_entry in batched_entries:
                    queue.popleft()
                    instructions += self._send_task(batched_entry, node, now)
                if (
                    route.task_options.moves
                    and len(entry.tried_nodes) == 1
                    and (
                        trial_node := selector.pop_trial_node(
                            entry.attempts[0], preferred_node, now
                        )
                    )
                ):
                    instructions += self._start_trial(entry.attempts[0], trial_node)
            else:
                continue
            queue.popleft()
            del self._queues[machine]
            if queue:
                self._queues[machine] = queue
                machines.append(machine)
        return instructions

    def _select_batchable_tasks(
        self, queue: deque[_PendingTask], max_bytes: int
    ) -> list[_PendingTask]:
        """Return the consecutive tasks after `queue[0]` with its node, bundle and retry history.

        Including `queue[0]`, the batch holds at most `max_bytes` and `MAX_BATCH_TASKS` tasks.
        """
        first = queue[0]
        entries, batch_bytes = [], first.task.size_bytes
        for entry in itertools.islice(queue, 1, MAX_BATCH_TASKS):
            batch_bytes += entry.task.size_bytes
            same_route = (
                entry.task.node == first.task.node
                and entry.task.bundle == first.task.bundle
                and entry.tried_nodes == first.tried_nodes
            )
            if (
                batch_bytes > max_bytes
                or not same_route
                or self._pending_tasks.get(entry.task.id) is not entry
            ):
                break
            entries.append(entry)
        return entries

    def _is_lost(self, node: str) -> bool:
        """Return whether `node` takes no task, for a reason other than its restart."""
        return not self._selector.is_schedulable(node) and node not in self._selector.paused_nodes

    def _send_task(self, entry: _PendingTask, node: str, now: float) -> list[DispatchInstruction]:
        task = entry.task
        overrides = self.mitigations.overrides.get(task.machine, NO_OVERRIDES)
        if overrides.use_standby and not task.has_standby:
            overrides = replace(overrides, use_standby=False)
        common_fields = node, now, task.machine, task.id, task.size_bytes
        digests = self._selector.get_task_digests(task)
        attempt = Attempt(
            next(self._attempt_ids), AttemptType.INFERENCE, *common_fields, overrides, digests
        )
        entry.attempts += (attempt,)
        entry.tried_nodes.append(node)
        instructions = self._start_attempt(attempt)
        if overrides.is_diverted:
            source_check = Attempt(
                next(self._attempt_ids),
                AttemptType.SOURCE_CHECK,
                *common_fields,
                RoutingOverrides(disabled_pipelines=overrides.disabled_pipelines),
                digests,
            )
            instructions += self._start_attempt(source_check)
        return instructions

    def _start_trial(self, attempt: Attempt, node: str) -> list[DispatchInstruction]:
        return self._start_attempt(
            attempt._replace(id=next(self._attempt_ids), type=AttemptType.TRIAL, node=node)
        )

    def _start_attempt(self, attempt: Attempt) -> list[DispatchInstruction]:
        """Start `attempt`, unless it is a source check, probe or trial that is already open."""
        return [SendAttempt(attempt)] if self._table.add_attempt(attempt) else []

    def _retry_task(self, attempt: Attempt, reason: str) -> list[DispatchInstruction]:
        """Cancel the failed `attempt`. Requeue or fail its task, if that has no other attempt."""
        instructions: list[DispatchInstruction] = [CancelAttempt(attempt, reason)]
        if attempt.type is AttemptType.INFERENCE:
            entry = self._pending_tasks[attempt.task_id]
            entry.attempts = tuple(other for other in entry.attempts if other is not attempt)
            if entry.attempts:
                return instructions
            if not self._routes[attempt.machine].task_options.moves:
                instructions.append(self._fail_task(entry, "node_lost", reason))
            elif len(entry.tried_nodes) >= MAX_ATTEMPTS:
                message = f"all {MAX_ATTEMPTS} attempts failed, the last because {reason}"
                instructions.append(self._fail_task(entry, "attempts_exhausted", message))
            else:
                self._queues.setdefault(attempt.machine, deque()).appendleft(entry)
        return instructions

    def _fail_task(self, entry: _PendingTask, code: str, message: str) -> FailTask:
        del self._pending_tasks[entry.task.id]
        return FailTask(entry.task.id, code, message)
