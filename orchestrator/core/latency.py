"""Measures how long a node takes to reply, relative to its own normal.

A node runs its attempts in order and merges its replies. So the unit of measurement is one message
of replies, and its latency starts when the node was free to begin: queueing is excluded.
"""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from orchestrator.core.attempts import Attempt, AttemptType

LATE_FACTOR, LATE_MARGIN_S = 2.0, 0.025
"""A reply is late if it takes longer than its normal latency times the factor, plus the margin."""
OVERDUE_FACTOR, OVERDUE_MARGIN_S = 3.0, 0.15
"""The same for an open attempt to be overdue, which starts a hedge."""
INITIAL_OVERDUE_S = 1.0
"""Work with no normal latency yet is overdue this long after two round trips."""
SLOW_SCORE = 2.5
"""A node is slow from this score. A late reply adds 1, and as much time on time subtracts 1."""
RECOVERY_REPLY_COUNT, RECOVERY_S = 5, 1.0
"""A slow node recovers after this many consecutive timely replies, over at least this long."""
ADAPTATION_S, SLOWDOWN_ADAPTATION_S = 60.0, 3600.0
"""The time constants of a normal latency. The second applies beyond `LATE_FACTOR`."""
_WARM_UP_SAMPLE_COUNT, _BLOCK_SAMPLE_COUNT = 5, 9
_MIN_SCORE_DECAY, _SUM_DECAY = 0.02, 0.8
_BATCH_WINDOW_S = 0.005
_MIN_LATENCY_S = 1e-4

type _Workload = tuple[str, bool]
"""A machine, and whether the attempts are probes."""


@dataclass(slots=True)
class _NormalLatency:
    """A moving median of the latency of one workload and size on one node."""

    latency_s: float
    updated_at: float
    block_count: int = 0
    samples: list[float] = field(default_factory=list)

    def add_sample(self, latency_s: float, now: float) -> None:
        self.samples.append(latency_s)
        if not self.block_count:
            self.latency_s = statistics.median(self.samples)
        if len(self.samples) < (_BLOCK_SAMPLE_COUNT if self.block_count else _WARM_UP_SAMPLE_COUNT):
            return
        self.block_count += 1
        ratio, elapsed_s = statistics.median(self.samples) / self.latency_s, now - self.updated_at
        if ratio > LATE_FACTOR:
            weight = min(elapsed_s, ADAPTATION_S) / SLOWDOWN_ADAPTATION_S
        elif ratio < 1 / LATE_FACTOR:
            weight = 1.0
        else:
            weight = min(0.5, max(1 / self.block_count, elapsed_s / ADAPTATION_S))
        self.latency_s *= ratio**weight
        self.samples, self.updated_at = [], now


class NodeLatency:
    """One node's open attempts and latency. Every duration includes one round trip."""

    def __init__(self) -> None:
        self.round_trip_s = 0.0
        self.is_slow = False
        """Whether the recent replies were much slower than this node's normal."""
        self.last_reply_at = -math.inf
        self._open_attempts: dict[int, Attempt] = {}
        self._open_bytes = 0
        self._normals: dict[_Workload, dict[int, _NormalLatency]] = {}
        self._replied_attempts: list[Attempt] = []
        """The attempts of the latest message, until `flush_replies` measures them."""
        self._previous_reply_at, self._has_unknown_reply = -math.inf, False
        self._score = self._late_latency_s = self._timely_since = 0.0
        self._timely_count = 0
        self._slowdown = 1.0
        self._service_s = self._service_bytes = 0.0  # Decaying sums.
        self._unreported_latency_s = self._unreported_normal_s = 0.0

    @property
    def is_idle(self) -> bool:
        """Whether nothing but probes is open."""
        return not self._open_bytes

    def add_attempt(self, attempt: Attempt) -> None:
        self._open_attempts[attempt.id] = attempt
        self._open_bytes += attempt.size_bytes

    def remove_attempt(self, attempt: Attempt) -> None:
        del self._open_attempts[attempt.id]
        self._open_bytes -= attempt.size_bytes

    def record_reply(self, attempt: Attempt | None, now: float) -> None:
        """Record a reply. `attempt` is None if it is unknown or failed, and so not measurable."""
        if now != self.last_reply_at:
            self.flush_replies()
            self._previous_reply_at, self.last_reply_at = self.last_reply_at, now
            self._has_unknown_reply = False
        if attempt:
            self._replied_attempts.append(attempt)
        else:
            self._has_unknown_reply = True

    def flush_replies(self) -> None:
        """Measure the latest message of replies, once all of them are recorded."""
        attempts, now = self._replied_attempts, self.last_reply_at
        if not attempts:
            return
        self._replied_attempts = []
        if self._has_unknown_reply:
            return
        started_at = max(attempts[0].sent_at, self._previous_reply_at - self.round_trip_s)
        latency_s = max(now - started_at, _MIN_LATENCY_S)
        sizes = _sum_sizes(attempts)
        normal_s, is_measured = self._get_total_normal_s(sizes)
        if size_bytes := sum(sizes.values()):
            service_s = max(latency_s - self.round_trip_s, 0)
            self._service_s = _SUM_DECAY * self._service_s + service_s
            self._service_bytes = _SUM_DECAY * self._service_bytes + size_bytes
            if normal_s:
                self._update_score(latency_s, normal_s, is_measured)
        # A slowdown makes batches larger. Their new sizes must not take it as their normal.
        if len(sizes) == 1 and (is_measured or not normal_s or self._score < 0.5):
            ((workload, size_bytes),) = sizes.items()
            normals = self._normals.setdefault(workload, {})
            if (size_class := _get_size_class(size_bytes)) not in normals:
                normals[size_class] = _NormalLatency(latency_s, now)
            normals[size_class].add_sample(latency_s, now)

    def forget_machine(self, machine: str) -> None:
        """Discard the normal latencies that depend on the bundle of `machine`."""
        for workload in ((machine, False), (machine, True), ("", True)):
            self._normals.pop(workload, None)
        if all(is_probe for _, is_probe in self._normals):  # No trial could show a recovery.
            self._clear_slowdown()

    def has_normal(self, machine: str) -> bool:
        return (machine, False) in self._normals

    def is_overdue(self, now: float) -> bool:
        """Return whether the work that the node is running has taken far longer than normal."""
        elapsed_s = self._get_elapsed_s(now)
        if elapsed_s < OVERDUE_MARGIN_S:
            return False
        if normal_s := self._get_running_normal_s(now - elapsed_s):
            return elapsed_s > OVERDUE_FACTOR * normal_s + OVERDUE_MARGIN_S
        return elapsed_s > 2 * self.round_trip_s + INITIAL_OVERDUE_S

    def estimate_remaining_s(self, now: float) -> float:
        """Return the time until every open attempt has a reply, at the node's recent speed.

        Work that has outlasted this estimate is assumed to be half done.
        """
        if not self._open_attempts:
            return 0.0
        total_s, elapsed_s = self.round_trip_s, self._get_elapsed_s(now)
        if self._service_bytes:
            total_s += self._open_bytes * self._service_s / self._service_bytes
        return elapsed_s if elapsed_s > 1.25 * total_s else max(total_s - elapsed_s, 0)

    def estimate_latency_s(self, machine: str, size_bytes: int, now: float) -> float:
        """Return the expected latency of a new attempt, including its wait behind the open ones."""
        normal_s, _ = self._get_normal_s((machine, False), size_bytes)
        latency_s = max(normal_s * self._slowdown if self.is_slow else normal_s, self.round_trip_s)
        return latency_s + max(self.estimate_remaining_s(now) - self.round_trip_s, 0)

    def pop_latency_ratio(self, now: float) -> float:
        """Return the total latency since the last call over its normal, or NaN if there is none.

        If the running work is already late and its ratio is higher, that is returned.
        """
        self.flush_replies()
        ratios = []
        if self._unreported_normal_s:
            ratios.append(self._unreported_latency_s / self._unreported_normal_s)
        self._unreported_latency_s = self._unreported_normal_s = 0.0
        if not self.is_idle:
            elapsed_s = self._get_elapsed_s(now)
            normal_s = self._get_running_normal_s(now - elapsed_s)
            if normal_s and _is_late(elapsed_s, normal_s):
                ratios.append(elapsed_s / normal_s)
        return max(ratios, default=math.nan)

    def _update_score(self, latency_s: float, normal_s: float, is_measured: bool) -> None:
        now = self.last_reply_at
        self._unreported_latency_s += latency_s
        self._unreported_normal_s += normal_s
        if _is_late(latency_s, normal_s):
            self._score = min(self._score + 1, SLOW_SCORE)
            self._late_latency_s, self._timely_count = latency_s, 0
            self._slowdown = (self._slowdown + latency_s / normal_s) / 2
            self.is_slow |= self._score >= SLOW_SCORE
        elif self.is_slow:
            if not self._timely_count:
                self._timely_since = now
            self._timely_count += 1
            has_enough_replies = self._timely_count >= RECOVERY_REPLY_COUNT
            if has_enough_replies and now - self._timely_since >= RECOVERY_S:
                self._clear_slowdown()
        elif self._score:
            decay = latency_s / self._late_latency_s if is_measured else 0
            self._score = max(self._score - max(decay, _MIN_SCORE_DECAY), 0)

    def _clear_slowdown(self) -> None:
        self.is_slow, self._score, self._slowdown = False, 0.0, 1.0

    def _get_elapsed_s(self, now: float) -> float:
        """Return how long the oldest open attempt has taken, without its time in the queue."""
        for attempt in self._open_attempts.values():
            return now - max(attempt.sent_at, self.last_reply_at - self.round_trip_s)
        return 0.0

    def _get_running_normal_s(self, started_at: float) -> float:
        """Return the normal latency of the attempts that may have started at `started_at`."""
        sent_before = started_at + _BATCH_WINDOW_S
        attempts = (a for a in self._open_attempts.values() if a.sent_at <= sent_before)
        return self._get_total_normal_s(_sum_sizes(attempts))[0]

    def _get_total_normal_s(self, sizes: Mapping[_Workload, int]) -> tuple[float, bool]:
        """Return `_get_normal_s` for the workloads in `sizes` together, with one round trip."""
        total_s, are_measured = 0.0, True
        for workload, size_bytes in sizes.items():
            normal_s, is_measured = self._get_normal_s(workload, size_bytes)
            if not normal_s:
                return 0.0, False
            total_s += max(normal_s - self.round_trip_s, 0) if total_s else normal_s
            are_measured &= is_measured
        return total_s, are_measured

    def _get_normal_s(self, workload: _Workload, size_bytes: int) -> tuple[float, bool]:
        """Return the normal latency, or 0 if it is unknown, and whether this size was measured.

        For another size it is an upper bound: that of a larger size, or a smaller one's, scaled.
        """
        normals, size_class = self._normals.get(workload), _get_size_class(size_bytes)
        if not normals:
            return 0.0, False
        if normal := normals.get(size_class):
            return normal.latency_s, True
        nearest_class = min(normals, key=lambda other_class: abs(other_class - size_class))
        latency_s = normals[nearest_class].latency_s
        growth = 2 ** (max(size_class - nearest_class, 0) / 2) - 1
        return latency_s + growth * max(latency_s - self.round_trip_s, 0), False


def _is_late(latency_s: float, normal_s: float) -> bool:
    return latency_s > LATE_FACTOR * normal_s + LATE_MARGIN_S


def _get_size_class(size_bytes: int) -> int:
    """Return the index of `size_bytes` on a logarithmic scale with two steps per doubling."""
    return (size_bytes * size_bytes).bit_length()


def _sum_sizes(attempts: Iterable[Attempt]) -> dict[_Workload, int]:
    sizes: dict[_Workload, int] = {}
    for attempt in attempts:
        workload = attempt.machine, attempt.type is AttemptType.PROBE
        sizes[workload] = sizes.get(workload, 0) + attempt.size_bytes
    return sizes
