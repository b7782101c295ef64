"""The bundles that each node has loaded or is loading, and the memory that they take."""

import math
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

DEFAULT_BUNDLE_MEGABYTES = 140.0
"""Leaves 160 MB of an agent's 300 MB for its libraries, connections and tasks."""
LOAD_RETRY_INTERVAL_S = 30.0
"""A node is not asked again within this time for a bundle that it failed to load."""
LOAD_STALL_S = 5.0
"""A node with pending loads is stalled once it has completed none for this long."""
MAX_LOAD_FAILURES = 4
"""This many recent failures indicate a fault of the node, such as a full disk."""


class BundleRequirement(NamedTuple):
    """What one machine requires of the placement of its active bundle."""

    digest: str
    preferred_node: str = ""
    source_agent: str = ""
    """The agent that runs its sources, and so must keep the bundle loaded."""


class LoadFailure(NamedTuple):
    retry_at: float
    reason: str


@dataclass(slots=True)
class NodeBundles:
    load_times: dict[str, float] = field(default_factory=dict)
    """By digest, when each loaded bundle was loaded, oldest first."""
    pending_digests: set[str] = field(default_factory=set)
    failures: dict[str, LoadFailure] = field(default_factory=dict)
    failing_digests: set[str] = field(default_factory=set)
    """The bundles that failed their last probe. Only a later probe here closes the incident."""
    used_bytes: int = 0
    """The memory of the loaded and the pending bundles."""
    progress_at: float = -math.inf

    def __contains__(self, digest: str) -> bool:
        return digest in self.load_times or digest in self.pending_digests

    def is_impaired(self, now: float) -> bool:
        """Return whether the node's loads stall or fail, so that other nodes should load first."""
        is_stalled = bool(self.pending_digests) and now > self.progress_at + LOAD_STALL_S
        return is_stalled or len(self.failures) >= MAX_LOAD_FAILURES


class _AllNodes:
    def __contains__(self, node: object) -> bool:
        return True


_ALL_NODES = _AllNodes()


class BundleTable:
    def __init__(self, budget_bytes: float = math.inf) -> None:
        self.budget_bytes = budget_bytes
        """The limit on each node's `used_bytes`."""
        self.memory_bytes: dict[str, int] = {}
        """By digest, the estimated memory of a loaded copy of every bundle that may be loaded."""
        self.nodes: dict[str, NodeBundles] = {}
        self.loaded_nodes: defaultdict[str, set[str]] = defaultdict(set)
        """By digest, the nodes that have loaded the bundle."""
        self.set_requirements({})

    def set_requirements(self, requirements: Mapping[str, BundleRequirement]) -> None:
        """Replace the requirements, by machine. `memory_bytes` must have all their digests."""
        self.machine_digests = {name: each.digest for name, each in requirements.items()}
        self.active_digests = dict.fromkeys(self.machine_digests.values())  # An ordered set.
        self.preferred_digests: defaultdict[str, set[str]] = defaultdict(set)
        self.source_digests: defaultdict[str, set[str]] = defaultdict(set)
        """By node, like `preferred_digests`."""
        for digest, preferred_node, source_agent in requirements.values():
            self.preferred_digests[preferred_node].add(digest)
            self.source_digests[source_agent].add(digest)
        total_bytes = sum(self.memory_bytes[digest] for digest in self.active_digests)
        self.is_sharded = total_bytes > self.budget_bytes
        """Whether the active bundles exceed the budget. If not, every node loads all of them."""

    def add_bundle(self, digest: str, memory_bytes: int) -> None:
        """Allow loads of `digest`. A bundle larger than the budget gets a node to itself."""
        size_bytes = int(min(memory_bytes, self.budget_bytes))
        if change_bytes := size_bytes - self.memory_bytes.get(digest, size_bytes):
            for bundles in self.nodes.values():  # The budget has changed.
                bundles.used_bytes += change_bytes * (digest in bundles)
        self.memory_bytes[digest] = size_bytes

    def add_node(self, node: str) -> None:
        self.remove_node(node)
        self.nodes[node] = NodeBundles()

    def remove_node(self, node: str) -> None:
        for digest in self.nodes.pop(node, NodeBundles()).load_times:
            self.loaded_nodes[digest].discard(node)

    def get_loaded_nodes(self, digests: Sequence[str]) -> Container[str]:
        """Return the nodes that have loaded all of `digests`: every node if there is none."""
        if len(digests) == 1:
            return self.loaded_nodes[digests[0]]
        if not digests:
            return _ALL_NODES
        return set.intersection(*(self.loaded_nodes[digest] for digest in digests))

    def has_failed(self, node: str, digests: Iterable[str]) -> bool:
        return not self.nodes[node].failures.keys().isdisjoint(digests)

    def get_free_bytes(self, node: str) -> float:
        return self.budget_bytes - self.nodes[node].used_bytes

    def start_load(self, node: str, digest: str, now: float) -> None:
        bundles = self.nodes[node]
        if not bundles.pending_digests:
            bundles.progress_at = now
        if digest not in bundles:
            bundles.pending_digests.add(digest)
            bundles.used_bytes += self.memory_bytes[digest]

    def record_load(self, node: str, digest: str, now: float) -> None:
        """Record that `node` has loaded `digest`, which a rollout may have requested."""
        if digest in self.memory_bytes:
            self.start_load(node, digest, now)
            bundles = self.nodes[node]
            bundles.pending_digests.discard(digest)
            bundles.failures.pop(digest, None)
            bundles.load_times.setdefault(digest, now)
            bundles.progress_at = now
            self.loaded_nodes[digest].add(node)

    def record_failure(self, node: str, digest: str, reason: str, now: float) -> None:
        if digest in self.memory_bytes:
            self.remove_bundle(node, digest)
            self.nodes[node].failures[digest] = LoadFailure(now + LOAD_RETRY_INTERVAL_S, reason)
            self.nodes[node].progress_at = now

    def get_failure_reason(self, node: str) -> str:
        """Return why `node` recently failed to load an active bundle, or "" if it did not."""
        failures = self.nodes.get(node, NodeBundles()).failures
        return next((f.reason for d, f in failures.items() if d in self.active_digests), "")

    def remove_expired_failures(self, now: float) -> None:
        for bundles in self.nodes.values():
            bundles.failures = {d: f for d, f in bundles.failures.items() if now < f.retry_at}

    def remove_bundle(self, node: str, digest: str) -> None:
        if digest in (bundles := self.nodes[node]):
            bundles.pending_digests.discard(digest)
            bundles.load_times.pop(digest, None)
            bundles.used_bytes -= self.memory_bytes[digest]
            self.loaded_nodes[digest].discard(node)

    def retain_bundles(self, digests: Collection[str]) -> None:
        """Remove every bundle that is not in `digests`, from the nodes and from `memory_bytes`."""
        for digest in [digest for digest in self.memory_bytes if digest not in digests]:
            for node, bundles in self.nodes.items():
                self.remove_bundle(node, digest)
                bundles.failures.pop(digest, None)
            self.loaded_nodes.pop(digest, None)
            del self.memory_bytes[digest]
