"""Sends hazards to the nodes that allow them, and records each injection.

The diagnoser cannot read those records, so it must detect an injected hazard like a real one.
"""

import asyncio
from collections.abc import Callable, Mapping

from fognode.hazards.effects import EFFECTS_BY_MODE, get_hazard_mode, get_hazard_strength
from fognode.wire.errors import PlantError
from fognode.wire.limits import MAX_LEASE_S
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.dispatch import CLOUD_NODE
from orchestrator.core.injections import InjectionTracker
from orchestrator.gateway.node_connection import NodeConnection
from orchestrator.history.writer import HistoryWriter
from orchestrator.serving.plant_config import MachineConfig
from pipelines.errors import InputError
from pipelines.kinds import Mode

_MACHINE_EFFECTS = pb.Hazard.SINGULAR, pb.Hazard.CORRUPT_DATA
_BLOCKING_EFFECTS = pb.Hazard.KILL, pb.Hazard.FREEZE, pb.Hazard.CUT
"""These block the node's stream, so it waits for their end on a separate connection."""
_UNDECLARED_MODES = None, Mode.CONSTANT, Mode.KILL, Mode.FREEZE, Mode.CUT, Mode.CONGEST
"""Every version of the agent applies these. None is the mode of a data hazard."""


class HazardInjector:
    def __init__(
        self,
        machines: Mapping[str, MachineConfig],
        connections: Mapping[str, NodeConnection],
        history: HistoryWriter,
        injections: InjectionTracker,
        clock: Callable[[], float],
    ) -> None:
        self._machines, self._connections = machines, connections
        self._history, self._injections, self._clock = history, injections, clock
        self._nodes_with_hazard: set[str] = set()
        self._release_events: dict[str, asyncio.Event] = {}

    def inject_hazard(self, hazard: pb.Hazard) -> None:
        if not 0 <= hazard.lease_s <= MAX_LEASE_S:
            raise PlantError(
                "bad_hazard",
                f"a hazard must last from 0 to {MAX_LEASE_S:g} s, not {hazard.lease_s:g} s",
            )
        try:
            get_hazard_strength(hazard)
        except InputError as error:
            raise PlantError("bad_hazard", str(error)) from error
        on_node, blocking = (
            hazard.effect not in _MACHINE_EFFECTS,
            hazard.effect in _BLOCKING_EFFECTS,
        )
        if unknown_names := set(hazard.machines) - self._machines.keys():
            raise PlantError("unknown_machine", f"the plant has no machine {min(unknown_names)!r}")
        # A node's stream hazards have already ended if it is not attached.
        needs_no_command = on_node and (blocking or hazard.node not in self._connections)
        targets = (
            [] if needs_no_command and not hazard.lease_s else self._select_targets(hazard, on_node)
        )
        if blocking:
            if release_event := self._release_events.pop(hazard.node, None):
                release_event.set()
            if hazard.lease_s:
                self._release_events[hazard.node] = asyncio.Event()
        kind = hazard.kind or _get_effect_name(hazard.effect)
        for subject in [hazard.node] if on_node else hazard.machines:
            if on_node or not self._machines[subject].is_shadow:
                self._record_lease(subject, on_node, kind, hazard.lease_s)
        for connection in targets:
            connection.send_commands(pb.NodeCommands(hazards=[hazard]))

    def end_stream_hazards(self, node: str) -> None:
        """Record that `node` has ended the hazards of its previous stream.

        Otherwise a real failure after the node's restart would count as a drill.
        """
        for effect in set(EFFECTS_BY_MODE.values()).difference(_BLOCKING_EFFECTS):
            self._record_lease(node, True, _get_effect_name(effect), 0)

    async def wait_for_release(self, node: str) -> None:
        if release_event := self._release_events.get(node):
            self._nodes_with_hazard.add(node)
            try:
                await release_event.wait()
            finally:
                self._nodes_with_hazard.discard(node)

    def is_hazard_active(self, node: str) -> bool:
        """Return whether `node` has confirmed an injected kill, freeze or cut that still lasts."""
        return node in self._nodes_with_hazard

    def require_congestion(self, node: str) -> None:
        if not self._injections.is_active(
            node, True, _get_effect_name(pb.Hazard.CONGEST), self._clock()
        ):
            raise PlantError("forbidden", f"no congestion is injected on the link of {node}")

    def _record_lease(self, subject: str, on_node: bool, kind: str, lease_s: float) -> None:
        arguments = subject, on_node, kind, self._clock()
        injection = (
            self._injections.start_or_extend_injection(*arguments, lease_s)
            if lease_s
            else self._injections.end_injection(*arguments)
        )
        if injection:
            self._history.record_injection(injection)

    def _select_targets(self, hazard: pb.Hazard, on_node: bool) -> list[NodeConnection]:
        if not (on_node or hazard.node):
            targets = list(self._connections.values())
        elif hazard.node in self._connections and hazard.node != CLOUD_NODE:
            targets = [self._connections[hazard.node]]
        else:
            raise PlantError("unknown_node", f"no agent {hazard.node!r} is attached")
        protected_nodes = [connection.node for connection in targets if not connection.allows_chaos]
        if protected_nodes and hazard.lease_s:
            message = f"{', '.join(protected_nodes)} must be started with --allow-chaos"
            raise PlantError("forbidden", message)
        mode = get_hazard_mode(hazard)
        outdated_nodes = [each.node for each in targets if mode not in each.hazard_modes]
        if outdated_nodes and hazard.lease_s and mode not in _UNDECLARED_MODES:
            message = f"{', '.join(outdated_nodes)} must be upgraded before {mode} can be injected"
            raise PlantError("bad_hazard", message)
        return targets


def _get_effect_name(effect: pb.Hazard.Effect.ValueType) -> str:
    return pb.Hazard.Effect.Name(effect).lower()
