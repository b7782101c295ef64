"""Tracks which nodes are ready for tasks.

The gateway pings each agent, which is unresponsive while a pong is overdue. That one rule detects a
frozen process and a link that is cut, one-way or congested. A node that is only slow at inference
still replies to pings. The timeout follows each link's base round-trip time.

An unresponsive node loses its tasks immediately. If every other agent is late too, the cause may be
the gateway's host or network, so the node's outage is confirmed only if it lasts.
"""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from orchestrator.core.link import MIN_LINK_BYTES_PER_S, LinkEstimator, Ping

BUSY_PING_INTERVAL_S, IDLE_PING_INTERVAL_S = 0.09, 0.19
"""The first applies while a node has tasks in flight, is unresponsive, or had a late pong."""
LATE_PONG_S, LATE_PONG_MEMORY_S = 0.1, 4.0
"""A pong this much slower than the link's base may be a loss, which more pings confirm sooner."""
STALL_THRESHOLD_S = 0.2
"""A longer gap between liveness checks is a gateway stall, and extends the pings' deadlines."""
MAX_PENDING_PINGS = 25
CONFIRM_OVERDUE_S, CONFIRM_UNRESPONSIVE_S = 1.0, 10.0
"""While all agents are late, an outage is confirmed once a pong is overdue by the first, or the
node has been unresponsive for the second.
"""


class NodeState(StrEnum):
    LOADING = "loading"
    READY = "ready"
    UNRESPONSIVE = "silent"
    DISCONNECTED = "gone"
    DECOMMISSIONED = "retired"
    """Drained or revoked, so its absence opens no incident."""


@dataclass(frozen=True, slots=True)
class SendPing:
    node: str
    sequence_number: int


@dataclass(frozen=True, slots=True)
class NodeStateChanged:
    at: float
    node: str
    state: NodeState


@dataclass(frozen=True, slots=True)
class OutageConfirmed:
    """The node is unresponsive, and no delay that all agents share explains it."""

    at: float
    node: str


@dataclass(slots=True)
class _PendingPing:
    ping: Ping
    timeout_starts_at: float
    """When the link's pong timeout starts: after the tasks before it, and any gateway stall."""


@dataclass(slots=True)
class _Member:
    missing_bundles: set[str]
    uses_pings: bool
    added_at: float
    state: NodeState = NodeState.LOADING
    pending_pings: deque[_PendingPing] = field(default_factory=deque)
    last_ping_at: float = -math.inf
    last_acked_ping: Ping | None = None
    """The latest ping with a pong. All bytes sent before it have arrived."""
    round_trip_s: float = 0.0
    late_pong_at: float = -math.inf
    link: LinkEstimator = field(default_factory=LinkEstimator)
    unconfirmed_since: float | None = None
    """When it became unresponsive, until its outage is confirmed or ends."""

    @property
    def is_pinged(self) -> bool:
        return self.uses_pings and self.state in (NodeState.READY, NodeState.UNRESPONSIVE)

    def was_late(self, since: float, now: float) -> bool:
        """Return whether a pong was late after `since`, or is late at `now`."""
        age_s = now - self.pending_pings[0].ping.sent_at if self.pending_pings else 0.0
        return self.late_pong_at > since or age_s > self.link.base_round_trip_s + LATE_PONG_S

    def is_overdue(self, pending_ping: _PendingPing, now: float) -> bool:
        return now > pending_ping.timeout_starts_at + self.link.pong_timeout_s


class NodeMembership:
    def __init__(self) -> None:
        self._members: dict[str, _Member] = {}
        self._ping_count = 0
        self._last_check_at: float | None = None

    def get_states(self) -> dict[str, NodeState]:
        return {name: member.state for name, member in self._members.items()}

    def add_node(
        self, node: str, bundles: set[str], now: float, *, uses_pings: bool
    ) -> NodeStateChanged:
        self._members[node] = _Member(set(bundles), uses_pings, now)
        return self._set_state(node, NodeState.LOADING, now)

    def mark_bundle_loaded(self, node: str, bundle: str, now: float) -> NodeStateChanged | None:
        member = self._members[node]
        member.missing_bundles.discard(bundle)
        if member.state is NodeState.LOADING and not member.missing_bundles:
            member.link.record_upper_bound(now - member.added_at)
            return self._set_state(node, NodeState.READY, now)
        return None

    def require_bundle(self, node: str, bundle: str, now: float) -> NodeStateChanged | None:
        """Mark `node` as loading until it has loaded the newly active `bundle`."""
        member = self._members[node]
        member.missing_bundles.add(bundle)
        member.pending_pings.clear()
        loading = member.state is NodeState.LOADING
        return None if loading else self._set_state(node, NodeState.LOADING, now)

    def mark_disconnected(self, node: str, now: float) -> NodeStateChanged:
        self._members.setdefault(node, _Member(set(), uses_pings=True, added_at=now))
        return self._set_state(node, NodeState.DISCONNECTED, now)

    def remove_node(self, node: str) -> None:
        self._members.pop(node, None)

    def get_round_trip_s(self, node: str, now: float) -> float:
        """Return the latest round-trip time, or the oldest pending ping's age if that is longer."""
        member = self._members[node]
        has_pending_ping = member.pending_pings and member.state is not NodeState.DISCONNECTED
        return max(
            member.round_trip_s,
            now - member.pending_pings[0].ping.sent_at if has_pending_ping else 0,
        )

    def get_link(self, node: str) -> LinkEstimator:
        return self._members[node].link

    def handle_pong(
        self, node: str, sequence_number: int, now: float
    ) -> tuple[float, NodeStateChanged | None]:
        """Acknowledge all pings up to `sequence_number`.

        Return the round-trip time in seconds, and the node's state change if there is one.
        """
        member = self._members[node]
        previous_ping, pending_pings, on_time = member.last_acked_ping, member.pending_pings, False
        while pending_pings and pending_pings[0].ping.sequence_number <= sequence_number:
            pending_ping = pending_pings.popleft()
            member.last_acked_ping = ping = pending_ping.ping
            member.link.record_pong(ping, previous_ping, now)
            member.round_trip_s = now - ping.sent_at
            if member.round_trip_s > member.link.base_round_trip_s + LATE_PONG_S:
                member.late_pong_at = now
            on_time = not member.is_overdue(pending_ping, now)
        if member.state is NodeState.UNRESPONSIVE and on_time:
            return member.round_trip_s, self._set_state(node, NodeState.READY, now)
        return member.round_trip_s, None

    def check_liveness(
        self, now: float, bytes_in_flight: Mapping[str, int], bytes_sent: Mapping[str, int]
    ) -> list[SendPing | NodeStateChanged | OutageConfirmed]:
        """Return the pings that are due, and the events of each node with an overdue pong.

        Both mappings are by node. `bytes_sent` is cumulative.
        """
        gap_s = 0.0 if self._last_check_at is None else now - self._last_check_at
        self._last_check_at = now
        instructions: list[SendPing | NodeStateChanged | OutageConfirmed] = []
        for node, member in self._members.items():
            if not member.is_pinged:
                continue
            if member.state is NodeState.READY:
                if gap_s > STALL_THRESHOLD_S:
                    for pending_ping in member.pending_pings:
                        pending_ping.timeout_starts_at += gap_s
                if member.pending_pings and member.is_overdue(member.pending_pings[0], now):
                    member.link.bytes_per_s = MIN_LINK_BYTES_PER_S
                    instructions.append(self._set_state(node, NodeState.UNRESPONSIVE, now))
            if member.unconfirmed_since is not None and self._is_outage_confirmed(member, now):
                member.unconfirmed_since = None
                instructions.append(OutageConfirmed(now, node))
            in_flight_bytes, total_bytes = bytes_in_flight.get(node, 0), bytes_sent.get(node, 0)
            idle = not in_flight_bytes and member.state is NodeState.READY
            idle &= now > member.late_pong_at + LATE_PONG_MEMORY_S
            is_ping_due = now >= member.last_ping_at + (
                IDLE_PING_INTERVAL_S if idle else BUSY_PING_INTERVAL_S
            )
            if is_ping_due and len(member.pending_pings) < MAX_PENDING_PINGS:
                queued_bytes = min(
                    in_flight_bytes,
                    total_bytes - member.last_acked_ping.bytes_sent
                    if member.last_acked_ping
                    else total_bytes,
                )
                self._ping_count += 1
                transmission_s = queued_bytes / member.link.bytes_per_s
                ping = Ping(self._ping_count, now, total_bytes, transmission_s)
                member.pending_pings.append(_PendingPing(ping, now + transmission_s))
                member.last_ping_at = now
                instructions.append(SendPing(node, self._ping_count))
        return instructions

    def _is_outage_confirmed(self, member: _Member, now: float) -> bool:
        assert member.unconfirmed_since is not None
        if not member.pending_pings:
            return False
        oldest_ping = member.pending_pings[0]
        if now == member.unconfirmed_since:
            peers = [m for m in self._members.values() if m.is_pinged and m is not member]
            return not (peers and all(m.was_late(oldest_ping.ping.sent_at, now) for m in peers))
        return (
            member.is_overdue(oldest_ping, now - CONFIRM_OVERDUE_S)
            or now > member.unconfirmed_since + CONFIRM_UNRESPONSIVE_S
        )

    def _set_state(self, node: str, state: NodeState, now: float) -> NodeStateChanged:
        member = self._members[node]
        member.state = state
        member.unconfirmed_since = now if state is NodeState.UNRESPONSIVE else None
        return NodeStateChanged(now, node, state)
