"""Decides from one machine's recent batches which of its channels have failed."""

from collections import deque
from collections.abc import Collection

INTERMITTENT_DROPOUT_COUNT, LOOKBACK_BATCHES = 3, 20
"""A channel with this many separate dropouts within this many batches is intermittent."""


class DropoutTracker:
    def __init__(self) -> None:
        self._recent_batches: deque[Collection[str]] = deque(maxlen=LOOKBACK_BATCHES)
        self._intermittent_channels: set[str] = set()

    def add_batch(self, maskable_channels: Collection[str]) -> None:
        self._recent_batches.append(maskable_channels)
        if maskable_channels or self._intermittent_channels:
            self._intermittent_channels = {
                channel
                for channel in self._intermittent_channels.union(maskable_channels)
                if self._count_dropouts(channel)
                >= (1 if channel in self._intermittent_channels else INTERMITTENT_DROPOUT_COUNT)
            }

    def select_failed_channels(
        self, previous_channels: Collection[str], opens_after: int, closes_after: int
    ) -> tuple[str, ...]:
        """Return the failed channels after the latest batch, sorted.

        A channel fails after `opens_after` consecutive batches with a dropout, and one of
        `previous_channels` recovers after `closes_after` without. An intermittent channel is failed
        until `LOOKBACK_BATCHES` have no dropout, unless `opens_after` is 1 (no debouncing).
        """
        if not (previous_channels or self._recent_batches[-1]):
            return ()
        batches = list(self._recent_batches)
        failed_channels = set(self._intermittent_channels if opens_after > 1 else ())
        if len(batches) >= min(opens_after, LOOKBACK_BATCHES):
            failed_channels |= set(batches[-1]).intersection(*batches[-opens_after:])
        if len(batches) < min(closes_after, LOOKBACK_BATCHES):  # The diagnoser has restarted.
            failed_channels.update(previous_channels)
        failed_channels |= set(previous_channels) & set().union(*batches[-closes_after:])
        return tuple(sorted(failed_channels))

    def _count_dropouts(self, channel: str) -> int:
        """Return the number of runs of consecutive batches in which `channel` has a dropout."""
        count, was_missing = 0, False
        for channels in self._recent_batches:
            count += channel in channels and not was_missing
            was_missing = channel in channels
        return count
