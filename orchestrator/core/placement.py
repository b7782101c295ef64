"""Selects an attempt's node, from the nodes' states, bundles, mitigations, load and latency."""

import math
from collections.abc import Collection, Iterable

from orchestrator.core.attempt_table import AttemptTable
from orchestrator.core.attempts import Attempt, DispatchTask
from orchestrator.core.bundle_table import BundleTable
from orchestrator.core.policy import Reflexes
from orchestrator.core.standing import NODE_PENALTIES, Action, MitigationState

NODE_WINDOW_BYTES = 1 << 20
"""The flow-control limit on bytes in flight per node. Queued tasks can still go to any node."""
FAST_LINK_BYTES_PER_S, FAST_WINDOW_BYTES = 25e6, 4 << 20
"""A link faster than this rate gets this larger window, so that one large task is transmitted while
another runs. On a slower link, that would delay the ping that detects an outage.
"""
MAX_WINDOW_BYTES = 16 << 20
"""A window grows to twice its link's bandwidth-delay product, up to this size."""
SAFE_TIMEOUT_FRACTION = 0.75
"""A task is at risk on a node where it is expected to use more of its remaining time than this."""
MIN_SPEEDUP = 1.25
"""A task is moved or hedged only to a node that is expected to be faster by this factor."""
MIN_TRIAL_INTERVAL_S, MAX_TRIAL_INTERVAL_S = 0.1, 0.4
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class NodeSelector:
    def __init__(self, table: AttemptTable, bundles: BundleTable, cloud_node: str) -> None:
        self.mitigations = MitigationState()
        self.ready_nodes: dict[str, None] = {}  # An ordered set.
        self.drained_nodes: frozenset[str] = frozenset()
        self.paused_nodes: frozenset[str] = frozenset()
        """The nodes that take no task until their restart is complete."""
        self.overdue_nodes: set[str] = set()
        self.lagging_nodes: set[str] = set()
        """The nodes that are slow, are overdue, or still run an abandoned attempt."""
        self._table, self._latencies = table, table.latencies
        self._bundles, self.cloud_node = bundles, cloud_node
        self._window_bytes: dict[str, int] = {}
        self._due_trial_nodes: list[str] = []
        self._next_trial_times: dict[str, float] = {}
        self._trial_count = 0

    def record_link(self, node: str, bytes_per_s: float, round_trip_s: float) -> None:
        self._latencies[node].round_trip_s = round_trip_s
        is_fast = bytes_per_s > FAST_LINK_BYTES_PER_S
        window_bytes = FAST_WINDOW_BYTES if is_fast else NODE_WINDOW_BYTES
        self._window_bytes[node] = min(
            max(window_bytes, int(2 * bytes_per_s * round_trip_s)), MAX_WINDOW_BYTES
        )

    def classify_nodes(self, now: float) -> None:
        """Update which nodes are overdue, lagging or due for a trial, outside the per-task path."""
        for node in self.ready_nodes:
            self._latencies[node].flush_replies()
        slow_nodes = {node for node in self.ready_nodes if self._latencies[node].is_slow}
        self.overdue_nodes = {n for n in self.ready_nodes if self._latencies[n].is_overdue(now)}
        self.lagging_nodes = slow_nodes | self.overdue_nodes
        self.lagging_nodes.update(a.node for a in self._table.abandoned_attempts.values())
        self._due_trial_nodes = [
            node
            for node in sorted(slow_nodes | self.mitigations.avoided_nodes)
            if self._is_trial_due(node, now)
        ]

    def is_schedulable(self, node: str) -> bool:
        return (
            node in self.ready_nodes
            and node not in self.drained_nodes
            and node not in self.paused_nodes
        )

    def get_healthy_agents(self) -> set[str]:
        agents = set(filter(self.is_schedulable, self.ready_nodes)) - {self.cloud_node}
        return agents - self.mitigations.node_penalties.keys()

    def get_task_digests(self, task: DispatchTask) -> tuple[str, ...]:
        """Return the bundles that `task` requires: its own, and that of a pipeline donor."""
        if not task.bundle:
            return ()
        if overrides := self.mitigations.overrides.get(task.machine):
            donor_digest = self._bundles.machine_digests.get(overrides.pipeline_donor, task.bundle)
            if donor_digest != task.bundle:
                return task.bundle, donor_digest
        return (task.bundle,)

    def list_eligible_nodes(
        self, digests: Iterable[str], task_options: Reflexes, tried_nodes: Collection[str]
    ) -> tuple[str, ...]:
        """Return the least mitigated nodes that may load `digests`, untried ones if possible."""
        penalties = self._get_penalties(task_options)
        ranks = {
            node: (node in tried_nodes, penalties.get(node, 0))
            for node in filter(self.is_schedulable, self.ready_nodes)
            if not self._bundles.has_failed(node, digests)
        }
        best_rank = min(ranks.values(), default=None)
        return tuple(node for node, rank in ranks.items() if rank == best_rank)

    def get_capacity_bytes(self, node: str) -> int:
        return self._window_bytes.get(node, NODE_WINDOW_BYTES) - self._table.bytes_in_flight[node]

    def select_node(
        self,
        task: DispatchTask,
        preferred_node: str,
        task_options: Reflexes,
        tried_nodes: Collection[str],
        now: float,
    ) -> str | None:
        """Return the node for `task`, or None if it must stay queued.

        The order is `preferred_node`, the least loaded agent, the cloud, the mitigated nodes, and
        last `tried_nodes`. A node that lags, or puts `task` at risk, yields to a faster one.

        Only a node with the task's bundles is selected. Rather than use a mitigated or a tried
        node, the task waits for another node to load them.
        """
        digests = self.get_task_digests(task)
        if not (loaded_nodes := self._bundles.get_loaded_nodes(digests)):
            return None
        # Each machine may have one task on its preferred node, even if others fill the window.
        is_available = preferred_node in loaded_nodes and self.is_schedulable(preferred_node)
        has_capacity = is_available and (
            self.get_capacity_bytes(preferred_node) > 0
            or not self._table.in_flight_counts[preferred_node, task.machine]
        )
        if not task_options.moves:
            return preferred_node if has_capacity else None
        penalties = self._get_penalties(task_options)
        if has_capacity and preferred_node not in penalties and preferred_node not in tried_nodes:
            node = preferred_node
        else:
            load, lagging_nodes = self._table.bytes_in_flight, self.lagging_nodes
            node = min(
                (n for n in self.ready_nodes if n in loaded_nodes and self.is_schedulable(n)),
                key=lambda node: (
                    node in tried_nodes,
                    penalties.get(node, 0),
                    node == self.cloud_node,
                    node in lagging_nodes,
                    load[node],
                ),
                default="",
            )
            if not node or self.get_capacity_bytes(node) <= 0:
                return None
            if (digests and (node in tried_nodes or node in penalties)) and (
                node not in self.list_eligible_nodes(digests, task_options, tried_nodes)
            ):
                return None
        latency_s = self._latencies[node].estimate_latency_s(task.machine, task.size_bytes, now)
        is_at_risk = latency_s > SAFE_TIMEOUT_FRACTION * (task.deadline - now)
        if (is_at_risk or node in self.lagging_nodes) and (
            faster_node := self.find_faster_node(
                task, task_options, (node, *tried_nodes), latency_s, now, is_at_risk=is_at_risk
            )
        ):
            return faster_node if self.get_capacity_bytes(faster_node) > 0 else None
        return node

    def find_faster_node(
        self,
        task: DispatchTask,
        task_options: Reflexes,
        excluded_nodes: Collection[str],
        latency_s: float,
        now: float,
        *,
        is_at_risk: bool,
    ) -> str | None:
        """Return the best unmitigated node that is expected to run `task` in under `latency_s`.

        That is the cloud only if `is_at_risk`, and no agent is expected to meet the deadline.
        """
        penalties, candidates = self._get_penalties(task_options), []
        loaded_nodes = self._bundles.get_loaded_nodes(self.get_task_digests(task))
        for node in (n for n in self.ready_nodes if n in loaded_nodes and self.is_schedulable(n)):
            is_cloud = node == self.cloud_node
            if node in excluded_nodes or node in penalties or (is_cloud and not is_at_risk):
                continue
            estimate_s = self._latencies[node].estimate_latency_s(
                task.machine, task.size_bytes, now
            )
            if MIN_SPEEDUP * estimate_s < latency_s:
                is_too_slow = node in self.overdue_nodes or now + estimate_s > task.deadline
                candidates.append((is_too_slow, is_cloud, estimate_s, node))
        return min(candidates)[-1] if candidates else None

    def pop_trial_node(self, attempt: Attempt, preferred_node: str, now: float) -> str | None:
        """Return an idle node that tasks bypass, if it is due for a trial of `attempt`."""
        for node in (preferred_node, *self._due_trial_nodes):
            if (
                self._is_trial_due(node, now)
                and (node == preferred_node or self._latencies[node].has_normal(attempt.machine))
                and node in self._bundles.get_loaded_nodes(attempt.digests)
            ):
                # The intervals are irregular, so that trials cannot fall in step with a stall.
                self._trial_count += 1
                fraction = self._trial_count * _GOLDEN_RATIO % 1
                self._next_trial_times[node] = (
                    now + fraction * MAX_TRIAL_INTERVAL_S + (1 - fraction) * MIN_TRIAL_INTERVAL_S
                )
                return node
        return None

    def _is_trial_due(self, node: str, now: float) -> bool:
        return (
            self.is_schedulable(node)
            and self._latencies[node].is_idle
            and now >= self._next_trial_times.get(node, -math.inf)
            and self.mitigations.node_penalties.get(node, 0) <= NODE_PENALTIES[Action.AVOID_NODE]
        )

    def _get_penalties(self, task_options: Reflexes) -> dict[str, int]:
        return self.mitigations.node_penalties if task_options.heeds_quarantine else {}
