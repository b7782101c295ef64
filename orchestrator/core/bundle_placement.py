"""Decides which nodes load each bundle, within each node's memory budget.

While the active bundles fit the budget, every node loads all of them. Otherwise a bundle is loaded
on its source agent, on its preferred node, and on `REPLICA_COUNT` agents as far as they have free
memory, and elsewhere when a task requires it. The cloud node loads what no agent has memory for,
even beyond its budget, so that a plant with too few agents does not reload a bundle for each task.

A bundle is never evicted from a node that has an open attempt on it.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from enum import IntEnum

from orchestrator.core.attempt_table import AttemptTable
from orchestrator.core.attempts import DispatchInstruction, EvictBundle, LoadBundle
from orchestrator.core.bundle_demand import BundleDemand
from orchestrator.core.bundle_table import BundleTable
from orchestrator.core.placement import NodeSelector

REPLICA_COUNT = 2
MAX_REPLICA_COUNT = 4
"""A bundle whose nodes are slow or at capacity is loaded on up to this many agents."""
MAX_PENDING_LOADS = 4
"""Per node. Further demands stay at the gateway, so that a node that joins later can take them."""
MIN_RESIDENCE_S = 1.0
"""A bundle is not evicted this soon after its load, so that the task that required it can run."""


class _EvictionCost(IntEnum):
    NONE = 0
    REPLICA = 1
    """Another healthy agent has the bundle."""
    LAST_COPY = 2
    PREFERRED = 3
    """The node is the preferred node of a machine with the bundle."""


class BundlePlanner:
    """Its methods update the `BundleTable`, and return the instructions for the nodes."""

    def __init__(
        self, bundles: BundleTable, attempts: AttemptTable, selector: NodeSelector
    ) -> None:
        self._bundles, self._attempts, self._selector = bundles, attempts, selector
        self._cloud_node = selector.cloud_node

    def add_node(self, node: str, cached_digests: Iterable[str], now: float) -> list[str]:
        """Add `node`, and return the digests that it must load first. There is at least one.

        It keeps those of `cached_digests` that fit, so that a reconnection transfers no bundle.
        """
        table = self._bundles
        table.add_node(node)
        for digest in table.memory_bytes:
            is_pinned = digest in table.source_digests[node] or digest not in table.active_digests
            if is_pinned or not table.is_sharded:
                table.start_load(node, digest, now)
        preferred_digests = table.preferred_digests[node]
        for digest in sorted(cached_digests, key=lambda digest: digest not in preferred_digests):
            if table.memory_bytes[digest] <= table.get_free_bytes(node):
                table.start_load(node, digest, now)
        if table.active_digests.keys().isdisjoint(table.nodes[node].pending_digests):
            digest = min(
                preferred_digests or table.active_digests,
                key=lambda d: (sum(d in n for n in table.nodes.values()), table.memory_bytes[d], d),
            )
            table.start_load(node, digest, now)
        return sorted(table.nodes[node].pending_digests)

    def load_on_demand(
        self, demands: Iterable[BundleDemand], now: float
    ) -> list[DispatchInstruction]:
        """Start the loads for `demands`, in order. One that cannot start must be passed again."""
        instructions: list[DispatchInstruction] = []
        optional_demands, is_task_blocked = [], False
        busy_node_groups: set[tuple[str, ...]] = set()
        for demand in demands:
            is_task_blocked |= demand.is_blocking
            if not demand.is_blocking:
                optional_demands.append(demand)
            elif demand.nodes not in busy_node_groups:
                if (loads := self._load_for_blocked_task(demand, now)) is None:
                    busy_node_groups.add(demand.nodes)
                instructions += loads or ()
        if optional_demands and not is_task_blocked:
            instructions += self._add_replicas(optional_demands, now)
        return instructions

    def rebalance_bundles(self, now: float) -> list[DispatchInstruction]:
        """Start the loads that no task waits for, and evict what exceeds a node's budget."""
        table = self._bundles
        table.remove_expired_failures(now)
        instructions: list[DispatchInstruction] = []
        for node, bundles in table.nodes.items():
            required = table.source_digests[node] if table.is_sharded else table.active_digests
            for digest in required:
                if digest not in bundles and digest not in bundles.failures:
                    instructions += self._start_loads(node, (digest,), (), now)
        if not table.is_sharded:
            return instructions
        for node in table.nodes:
            if table.get_free_bytes(node) < 0:
                is_cloud = node == self._cloud_node
                max_cost = _EvictionCost.REPLICA if is_cloud else _EvictionCost.PREFERRED
                evicted_digests, _ = self._select_evictions(node, (), max_cost, now)
                instructions += self._start_loads(node, (), evicted_digests, now)
        return instructions + self._preload_bundles(now)

    def _load_for_blocked_task(
        self, demand: BundleDemand, now: float
    ) -> list[DispatchInstruction] | None:
        """Return the instructions for `demand`, or None if its nodes cannot start a load yet."""
        table, digests = self._bundles, demand.digests
        nodes = [n for n in demand.nodes if not table.nodes[n].is_impaired(now)] or demand.nodes
        if any(all(digest in table.nodes[node] for digest in digests) for node in nodes):
            return []
        has_cloud = self._cloud_node in nodes
        max_cost = _EvictionCost.REPLICA if has_cloud else _EvictionCost.PREFERRED
        for node in self._sort_agents(nodes, digests[0]):
            evicted_digests, fits = self._select_evictions(node, digests, max_cost, now)
            if not (fits or has_cloud):  # The task must run even if sources take the whole budget.
                bundles = table.nodes[node]
                fits = {*bundles.load_times, *bundles.pending_digests}.issubset(
                    (*table.source_digests[node], *digests, *evicted_digests)
                )
            if fits:
                can_start = self._can_start_load(node)
                return self._start_loads(node, digests, evicted_digests, now) if can_start else None
        if has_cloud and self._can_start_load(self._cloud_node):
            return self._start_loads(self._cloud_node, digests, (), now)
        return None

    def _add_replicas(
        self, demands: Iterable[BundleDemand], now: float
    ) -> list[DispatchInstruction]:
        """Load the bundles of `demands` on the agents that are neither slow nor at capacity."""
        selector, replica_counts = self._selector, self._count_replicas()
        agents = [
            node
            for node in self._list_idle_agents(now)
            if node not in selector.lagging_nodes and selector.get_capacity_bytes(node) > 0
        ]
        pending_digests = {d for each in self._bundles.nodes.values() for d in each.pending_digests}
        digests = dict.fromkeys(
            digest
            for demand in demands
            for digest in demand.digests
            if replica_counts[digest] < MAX_REPLICA_COUNT and digest not in pending_digests
        )
        return self._fill_agents(agents, digests, _EvictionCost.REPLICA, now)

    def _preload_bundles(self, now: float) -> list[DispatchInstruction]:
        """Use the agents that are loading nothing: preferred nodes first, then fewest replicas."""
        table, agents = self._bundles, self._list_idle_agents(now)
        instructions: list[DispatchInstruction] = []
        for node in agents:
            digests = sorted(d for d in table.preferred_digests[node] if d not in table.nodes[node])
            instructions += self._fill_agents([node], digests, _EvictionCost.LAST_COPY, now)
        replica_counts = self._count_replicas()
        for replica_count in range(REPLICA_COUNT):
            max_cost = _EvictionCost.NONE if replica_count else _EvictionCost.REPLICA
            digests = [d for d in table.active_digests if replica_counts[d] == replica_count]
            instructions += self._fill_agents(agents, digests, max_cost, now)
        return instructions

    def _fill_agents(
        self, agents: Iterable[str], digests: Collection[str], max_cost: _EvictionCost, now: float
    ) -> list[DispatchInstruction]:
        """Load each of `digests` on one more of `agents`, if one has the memory at `max_cost`."""
        table = self._bundles
        instructions: list[DispatchInstruction] = []
        min_bytes = min((table.memory_bytes[digest] for digest in digests), default=0)
        agents = list(filter(self._can_start_load, agents))
        for digest in digests:
            for node in self._sort_agents(agents, digest):
                if digest in table.nodes[node] or table.has_failed(node, (digest,)):
                    continue
                evicted_digests, fits = self._select_evictions(node, (digest,), max_cost, now)
                if fits:
                    instructions += self._start_loads(node, (digest,), evicted_digests, now)
                available_bytes = table.get_free_bytes(node) + self._count_bytes(evicted_digests)
                if not self._can_start_load(node) or (not fits and available_bytes < min_bytes):
                    agents.remove(node)
                if fits:
                    break
        return instructions

    def _select_evictions(
        self, node: str, digests: Collection[str], max_cost: _EvictionCost, now: float
    ) -> tuple[list[str], bool]:
        """Return the cheapest bundles to evict from `node` for `digests`, and whether they fit."""
        table, bundles = self._bundles, self._bundles.nodes[node]
        new_bytes = self._count_bytes(digest for digest in digests if digest not in bundles)
        excess_bytes = new_bytes - table.get_free_bytes(node)
        evicted_digests = []
        if excess_bytes > 0 and max_cost:
            for cost, _, _, digest in sorted(self._iter_evictable_bundles(node, now)):
                if excess_bytes <= 0 or cost > max_cost:
                    break
                if digest not in digests:
                    evicted_digests.append(digest)
                    excess_bytes -= table.memory_bytes[digest]
        return evicted_digests, excess_bytes <= 0

    def _iter_evictable_bundles(
        self, node: str, now: float
    ) -> Iterator[tuple[_EvictionCost, int, float, str]]:
        """Yield the cost, the negated count of other replicas, the load time and the digest."""
        table, healthy_agents = self._bundles, self._selector.get_healthy_agents() - {node}
        pinned_digests = {
            *table.source_digests[node],
            *table.nodes[node].failing_digests,
            *self._attempts.iter_digests(node),
        }
        for digest, loaded_at in table.nodes[node].load_times.items():
            # A bundle that is not active belongs to a rollout or to older tasks, which release it.
            if digest in pinned_digests or digest not in table.active_digests:
                continue
            if now >= loaded_at + MIN_RESIDENCE_S:
                replica_count = len(table.loaded_nodes[digest] & healthy_agents)
                cost = _EvictionCost.REPLICA if replica_count else _EvictionCost.LAST_COPY
                if digest in table.preferred_digests[node]:
                    cost = _EvictionCost.PREFERRED
                yield cost, -replica_count, loaded_at, digest

    def _start_loads(
        self, node: str, digests: Iterable[str], evicted_digests: Iterable[str], now: float
    ) -> list[DispatchInstruction]:
        instructions: list[DispatchInstruction] = []
        for digest in evicted_digests:
            self._bundles.remove_bundle(node, digest)
            instructions.append(EvictBundle(node, digest))
        for digest in digests:
            if digest not in self._bundles.nodes[node]:
                self._bundles.start_load(node, digest, now)
                instructions.append(LoadBundle(node, digest))
        return instructions

    def _sort_agents(self, nodes: Iterable[str], digest: str) -> list[str]:
        """Return the agents among `nodes`, with the best one to load `digest` first."""
        table = self._bundles
        return sorted(
            (node for node in nodes if node != self._cloud_node),
            key=lambda node: (
                not self._can_start_load(node),
                digest not in table.preferred_digests[node],
                table.nodes[node].used_bytes,
                node,
            ),
        )

    def _list_idle_agents(self, now: float) -> list[str]:
        nodes = self._bundles.nodes
        return sorted(
            node
            for node in self._selector.get_healthy_agents()
            if not (nodes[node].pending_digests or nodes[node].is_impaired(now))
        )

    def _count_replicas(self) -> Counter[str]:
        """Return, by digest, the number of healthy agents that have or are loading the bundle."""
        counts: Counter[str] = Counter()
        for node in self._selector.get_healthy_agents():
            bundles = self._bundles.nodes[node]
            counts.update((*bundles.load_times, *bundles.pending_digests))
        return counts

    def _count_bytes(self, digests: Iterable[str]) -> int:
        return sum(self._bundles.memory_bytes[digest] for digest in digests)

    def _can_start_load(self, node: str) -> bool:
        return len(self._bundles.nodes[node].pending_digests) < MAX_PENDING_LOADS
