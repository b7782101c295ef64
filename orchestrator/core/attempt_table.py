"""The attempts that await a reply, and the load that they put on each node."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from orchestrator.core.attempts import Attempt, AttemptType
from orchestrator.core.latency import NodeLatency

REPLY_TIMEOUT_S = 60.0
"""A node that sends no reply for this long is evicted, even if its tasks have timed out."""


class AttemptTable:
    def __init__(self) -> None:
        self.open_attempts: dict[int, Attempt] = {}
        self.abandoned_attempts: dict[int, Attempt] = {}
        """Their tasks have ended, but their nodes still run them, so they count as load."""
        self.bytes_in_flight: Counter[str] = Counter()
        self.bytes_sent: Counter[str] = Counter()
        self.in_flight_counts: Counter[tuple[str, str]] = Counter()
        """By (node, machine)."""
        self.latencies: defaultdict[str, NodeLatency] = defaultdict(NodeLatency)
        self._background_keys: set[tuple[AttemptType, str, str]] = set()
        self._awaiting_reply_since: dict[str, float] = {}

    def add_attempt(self, attempt: Attempt) -> bool:
        """Add `attempt`. Return False instead if the same background attempt is already open."""
        node = attempt.node
        if attempt.type is not AttemptType.INFERENCE:
            if _get_background_key(attempt) in self._background_keys:
                return False
            self._background_keys.add(_get_background_key(attempt))
        self.open_attempts[attempt.id] = attempt
        self.in_flight_counts[node, attempt.machine] += 1
        self._awaiting_reply_since.setdefault(node, attempt.sent_at)
        self.bytes_in_flight[node] += attempt.size_bytes
        self.bytes_sent[node] += attempt.size_bytes
        self.latencies[node].add_attempt(attempt)
        return True

    def record_reply(
        self, node: str, attempt_id: int, now: float, *, has_failed: bool = False
    ) -> Attempt | None:
        """Remove the attempt `attempt_id` of `node`, and return it if it was open."""
        open_attempt = self.open_attempts.get(attempt_id)
        attempt = open_attempt or self.abandoned_attempts.get(attempt_id)
        if attempt and attempt.node == node:
            self._remove_attempt(attempt)
        else:
            attempt = open_attempt = None
        self.latencies[node].record_reply(None if has_failed else attempt, now)
        if self.bytes_in_flight[node]:
            self._awaiting_reply_since[node] = now
        else:
            self._awaiting_reply_since.pop(node, None)
        return open_attempt

    def iter_digests(self, node: str) -> Iterator[str]:
        """Yield the bundles of the attempts that `node` still runs."""
        for attempts in (self.open_attempts, self.abandoned_attempts):
            for attempt in attempts.values():
                if attempt.node == node:
                    yield from attempt.digests

    def abandon_attempt(self, attempt: Attempt) -> None:
        self.abandoned_attempts[attempt.id] = self.open_attempts.pop(attempt.id)

    def remove_node_attempts(self, node: str) -> list[Attempt]:
        """Remove every attempt of `node`, and return the open ones, oldest first."""
        self._awaiting_reply_since.pop(node, None)
        attempts = [a for a in self.open_attempts.values() if a.node == node]
        for attempt in attempts + [a for a in self.abandoned_attempts.values() if a.node == node]:
            self._remove_attempt(attempt)
        return attempts

    def check_reply_timeouts(self, now: float) -> list[str]:
        """Expire old abandoned attempts. Return the nodes with no reply in `REPLY_TIMEOUT_S`."""
        expired_before = now - REPLY_TIMEOUT_S
        for attempt in [a for a in self.abandoned_attempts.values() if a.sent_at < expired_before]:
            self._remove_attempt(attempt)
        return [n for n, since in self._awaiting_reply_since.items() if since < expired_before]

    def _remove_attempt(self, attempt: Attempt) -> None:
        if self.open_attempts.pop(attempt.id, None) is None:
            del self.abandoned_attempts[attempt.id]
        self.in_flight_counts[attempt.node, attempt.machine] -= 1
        self.bytes_in_flight[attempt.node] -= attempt.size_bytes
        self.latencies[attempt.node].remove_attempt(attempt)
        if attempt.type is not AttemptType.INFERENCE:
            self._background_keys.remove(_get_background_key(attempt))


def _get_background_key(attempt: Attempt) -> tuple[AttemptType, str, str]:
    return attempt.type, attempt.node, attempt.machine
