"""Carries out `Action.RESTART_NODE`: drains a node, tells it to restart, and awaits its return.

A restart is due if the node's process is older than the mitigation. An agent reports its uptime
when it connects, so each mitigation causes one restart, even if the gateway restarts meanwhile.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from orchestrator.core.standing import Action, ActiveMitigation

DRAIN_TIMEOUT_S = 5.0
"""A node is told to restart after this long, even if it still has open attempts."""
RETURN_TIMEOUT_S = 60.0
"""A node that is not ready again this long after it was told is treated like any other."""
MIN_INTERVAL_S, MAX_INTERVAL_S = 5.0, 60.0
"""The time between a node's restarts. It doubles whenever a restart has to wait for it."""


@dataclass(slots=True)
class _Backoff:
    interval_s: float = MIN_INTERVAL_S
    allowed_at: float = -math.inf
    has_waited: bool = False

    def try_start(self, now: float) -> bool:
        if now < self.allowed_at:
            self.has_waited = True
            return False
        doubled_s = min(2 * self.interval_s, MAX_INTERVAL_S)
        self.interval_s = doubled_s if self.has_waited else MIN_INTERVAL_S
        self.allowed_at, self.has_waited = now + self.interval_s, False
        return True


@dataclass(slots=True)
class _Restart:
    started_at: float
    told_at: float | None = None


class RestartCoordinator:
    def __init__(self) -> None:
        self._applied_times: dict[ActiveMitigation, float] = {}
        self._process_start_times: dict[str, float] = {}
        self._restarts: dict[str, _Restart] = {}
        self._backoffs: defaultdict[str, _Backoff] = defaultdict(_Backoff)

    @property
    def paused_nodes(self) -> frozenset[str]:
        """The nodes that are being drained or restarted."""
        return frozenset(self._restarts)

    def add_mitigation(self, mitigation: ActiveMitigation, applied_at: float) -> None:
        if mitigation.action is Action.RESTART_NODE:
            self._applied_times.setdefault(mitigation, applied_at)

    def remove_mitigation(self, mitigation: ActiveMitigation) -> None:
        self._applied_times.pop(mitigation, None)

    def record_connection(self, node: str, uptime_s: float | None, now: float) -> None:
        """Record that `node` connected. `uptime_s` is None if it cannot restart itself."""
        if uptime_s is None:
            self._process_start_times.pop(node, None)
        else:
            self._process_start_times[node] = now - uptime_s
        if node in self._restarts and self._list_due_mitigations(node):
            self._restarts[node] = _Restart(now)  # The command was lost with the previous stream.

    def check_restarts(
        self, now: float, ready_nodes: Collection[str], bytes_in_flight: Mapping[str, int]
    ) -> list[str]:
        """Update `paused_nodes`, and return those of `ready_nodes` to tell to restart now."""
        for node in {mitigation.subject for mitigation in self._applied_times} - self.paused_nodes:
            is_due = node in ready_nodes and self._list_due_mitigations(node)
            if is_due and self._backoffs[node].try_start(now):
                self._restarts[node] = _Restart(now)
        nodes_to_tell = []
        for node, restart in list(self._restarts.items()):
            if restart.told_at is None:
                if node not in ready_nodes or not self._list_due_mitigations(node):
                    del self._restarts[node]
                elif not bytes_in_flight.get(node) or now >= restart.started_at + DRAIN_TIMEOUT_S:
                    restart.told_at = now
                    nodes_to_tell.append(node)
            elif now > restart.told_at + RETURN_TIMEOUT_S or (
                node in ready_nodes and self._process_start_times.get(node, now) > restart.told_at
            ):
                del self._restarts[node]
                for mitigation in self._list_due_mitigations(node):
                    if self._applied_times[mitigation] <= restart.told_at:
                        del self._applied_times[mitigation]
        return nodes_to_tell

    def _list_due_mitigations(self, node: str) -> list[ActiveMitigation]:
        started_at = self._process_start_times.get(node)
        return [
            mitigation
            for mitigation, applied_at in self._applied_times.items()
            if mitigation.subject == node and started_at is not None and started_at < applied_at
        ]
