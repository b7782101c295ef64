"""Estimates a link's propagation delay and throughput from its pings."""

from collections import deque
from typing import NamedTuple

MIN_PONG_TIMEOUT_S = 0.55
ROUND_TRIP_MARGIN_S = 0.3
"""A link's pong timeout is twice its base round-trip time plus this, or the minimum."""
MAX_BASE_ROUND_TRIP_S = 4.0
"""The timeout adapts to no longer round-trip time than this."""
MIN_LINK_BYTES_PER_S = 2e6
"""A ping queues behind tasks, so its deadline includes their transmission time. This rate is
assumed until a higher one is measured.
"""
_SAMPLE_COUNT, _MIN_SAMPLE_INTERVAL_S = 20, 0.05
"""Pongs that arrive together after a pause are one sample, so that a pause raises no timeout."""


class Ping(NamedTuple):
    sequence_number: int
    sent_at: float
    bytes_sent: int
    """The cumulative size of the tasks that were sent before it."""
    transmission_s: float
    """An upper bound on the time that it waits behind those tasks."""


class LinkEstimator:
    def __init__(self) -> None:
        self.base_round_trip_s = 0.0
        """The minimum of the recent round-trip times, which excludes queueing."""
        self.bytes_per_s = MIN_LINK_BYTES_PER_S
        """The highest throughput measured since the node was last unresponsive."""
        self._samples: deque[float] = deque(maxlen=_SAMPLE_COUNT)
        self._last_sample_at = 0.0

    @property
    def pong_timeout_s(self) -> float:
        return max(MIN_PONG_TIMEOUT_S, 2 * self.base_round_trip_s + ROUND_TRIP_MARGIN_S)

    def record_upper_bound(self, round_trip_s: float) -> None:
        """Use the duration of another exchange, `round_trip_s`, until the first pong arrives."""
        if not self._samples:
            self.base_round_trip_s = min(round_trip_s, MAX_BASE_ROUND_TRIP_S)

    def record_pong(self, ping: Ping, previous_ping: Ping | None, now: float) -> None:
        round_trip_s = now - ping.sent_at
        was_queued = ping.transmission_s > round_trip_s / 4
        if not was_queued or round_trip_s < self.base_round_trip_s:
            if self._samples and now - self._last_sample_at < _MIN_SAMPLE_INTERVAL_S:
                self._samples[-1] = min(self._samples[-1], round_trip_s)
            else:
                self._samples.append(round_trip_s)
                self._last_sample_at = now
            self.base_round_trip_s = min(*self._samples, MAX_BASE_ROUND_TRIP_S)
        if previous_ping:  # A lower bound: the bytes between the two pings arrived in this time.
            elapsed_s = now - previous_ping.sent_at - self.base_round_trip_s
            size_bytes = ping.bytes_sent - previous_ping.bytes_sent
            self.bytes_per_s = max(self.bytes_per_s, size_bytes / elapsed_s)
