"""Describes the bundles that a waiting task requires, and the nodes that may load them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from orchestrator.core.attempts import DispatchTask, RoutingConfig
from orchestrator.core.bundle_table import BundleTable
from orchestrator.core.placement import NodeSelector


class BundleDemand(NamedTuple):
    """A task requires `digests` on one of `nodes`."""

    digests: tuple[str, ...]
    nodes: tuple[str, ...] = ()
    is_blocking: bool = True
    """False if a node has them already, but is slow or at capacity. Any agent may load them."""


class DemandBuilder:
    """It caches the eligible nodes, so use an instance only while no node's state changes."""

    def __init__(self, bundles: BundleTable, selector: NodeSelector) -> None:
        self._bundles, self._selector = bundles, selector
        self._failed_digests = {d for node in bundles.nodes.values() for d in node.failures}
        self._eligible_nodes: dict[object, tuple[str, ...]] = {}

    def iter_demands(
        self, task: DispatchTask, route: RoutingConfig, tried_nodes: Sequence[str]
    ) -> Iterator[BundleDemand]:
        """Yield the demand of `task`, unless no load can help it."""
        selector, options = self._selector, route.task_options
        digests = selector.get_task_digests(task)
        loaded_nodes = self._bundles.get_loaded_nodes(digests)
        if options.moves:
            key = (
                options.heeds_quarantine,
                *tried_nodes,
                *self._failed_digests.intersection(digests),
            )
            if (nodes := self._eligible_nodes.get(key)) is None:
                nodes = selector.list_eligible_nodes(digests, options, tried_nodes)
                self._eligible_nodes[key] = nodes
            is_loaded = bool(loaded_nodes) and any(node in loaded_nodes for node in nodes)
            yield BundleDemand(digests, nodes, is_blocking=not is_loaded)
            return
        node = task.node or route.preferred_node
        if selector.is_schedulable(node) and not (
            node in loaded_nodes or self._bundles.has_failed(node, digests)
        ):
            yield BundleDemand(digests, (node,))
