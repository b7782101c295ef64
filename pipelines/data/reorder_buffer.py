"""Restores the time order of rows that arrive slightly out of order. The clock is an argument.

A row that continues the stream is released at once, so an ordered stream has no added latency. A
row that leaves a hole is held until the hole is filled, or for a bounded time. A row that fits in
no hole is late, unless the stream continues from it: then the source's clock has stepped back, and
a new segment starts.
"""

import bisect
import statistics
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

from pipelines.data.tag_samples import TagSamples

MAX_REORDER_DISTANCE = 32
"""The number of later messages, or grid steps, after which a missing one is no longer awaited."""
REORDER_TIMEOUT_S = 2.0
"""The minimum time for which a missing row is awaited."""
CLOCK_STEP_ROWS = 3
"""This many consecutive rows with past timestamps mean that the clock has stepped back."""
HOLE_PERIODS = 1.5
"""An interval above this many periods has room for a missing row."""

_MAX_HELD_VALUES = 20_000
"""Bounds the state, which is stored with every message."""
_AWAITED_MESSAGES = 8
_MAX_AWAITED_MESSAGES_S = 10.0
_MAX_INTERLEAVED_BLOCKS = 2
"""Rows from before a clock step may still arrive after it, in this many blocks."""
_INTERVAL_SAMPLE_COUNT = 15


@dataclass
class _Block:
    samples: TagSamples
    first_us: int
    last_us: int
    arrived_at: float
    overtaken_count: int = 0
    """The number of blocks that arrived later and continued the stream."""

    @classmethod
    def from_samples(cls, samples: TagSamples, now: float) -> _Block:
        assert samples.time_us is not None
        return cls(samples, int(samples.time_us[0]), int(samples.time_us[-1]), now)


class ReorderBuffer:
    def __init__(self, period_s: float | None) -> None:
        """`period_s` is the expected interval between rows, until it has been measured."""
        self._period_us = (period_s or 0) * 1e6
        self._watermark_us: int | None = None
        """The timestamp of the last released row."""
        self._held: list[_Block] = []
        """Sorted, and later than the watermark."""
        self._past: list[_Block] = []
        """Either late, or the first rows after a clock step."""
        self._released: list[TagSamples] = []
        self._starts_segment = False
        self._intervals_us = deque[int](maxlen=_INTERVAL_SAMPLE_COUNT)
        self._arrival_intervals_s = deque[float](maxlen=_INTERVAL_SAMPLE_COUNT)
        self._arrived_at: float | None = None
        self._advanced_at = -float("inf")
        self.clock_step_count = 0
        self.late_row_count = 0
        """The number of rows dropped. The caller resets it."""

    @property
    def waiting_row_count(self) -> int:
        return sum(len(block.samples.x) for block in (*self._held, *self._past))

    def add_samples(self, samples: TagSamples, now: float) -> None:
        """Add `samples`, which must have timestamps."""
        if self._arrived_at is not None:
            max_interval_s = len(samples.x) * self._period_us / 1e6
            self._arrival_intervals_s.append(min(now - self._arrived_at, max_interval_s))
        self._arrived_at = now
        self._add_block(_Block.from_samples(samples, now), now)

    def pop_released(self, now: float) -> list[TagSamples]:
        """Return the samples released since the last call, including those timed out at `now`."""
        if self._held:
            cutoff = now - self._get_timeout_s()
            while self._advanced_at < cutoff and any(
                block.arrived_at < cutoff for block in self._held
            ):
                self._release_first_block()
        released, self._released = self._released, []
        return released

    def flush(self, until_us: int | None = None) -> None:
        """Release all held rows. `until_us` is the timestamp of a row that bypasses the buffer."""
        while self._held:
            self._release_first_block()
        if until_us is not None and self._watermark_us is not None:
            is_next = until_us - self._watermark_us <= HOLE_PERIODS * self._period_us
            self._watermark_us = max(self._watermark_us, until_us if is_next else 0)

    def export_state(self) -> dict[str, Any]:
        """Return the JSON-serializable state for `restore_state`. Spools store these keys."""
        return {
            "watermark": self._watermark_us,
            "period": self._period_us,
            "starts_segment": self._starts_segment,
            "held": [block.samples.to_json() for block in self._held],
            "past": [block.samples.to_json() for block in self._past],
        }

    def restore_state(self, state: dict[str, Any], now: float) -> None:
        self._watermark_us, self._period_us = state["watermark"], state["period"]
        self._starts_segment = state["starts_segment"]
        self._held, self._past = (
            [_Block.from_samples(TagSamples.from_json(fields), now) for fields in state[key]]
            for key in ("held", "past")
        )

    def _add_block(self, block: _Block, now: float) -> None:
        index = bisect.bisect_right(self._held, block.first_us, key=lambda held: held.first_us)
        repeats_time = self._continues_past_rows(block)
        if repeats_time or not self._fits_at(index, block):
            self._past.append(block)
            past_row_count = sum(len(past.samples.x) for past in self._past)
            if repeats_time or past_row_count >= CLOCK_STEP_ROWS:
                self._restart_clock(now)
            return
        self._past = self._drop_overtaken(self._past, _MAX_INTERLEAVED_BLOCKS)
        self._held.insert(index, block)
        if index == 0 and self._is_next(block):
            self._advanced_at = now
            self._release_first_block()
            # A row that the stream keeps overtaking has a wrong timestamp.
            self._held = self._drop_overtaken(self._held, 2 * MAX_REORDER_DISTANCE)
        while len(self._held) > MAX_REORDER_DISTANCE or (
            sum(held.samples.x.size for held in self._held) > _MAX_HELD_VALUES
        ):
            self._release_first_block()

    def _fits_at(self, index: int, block: _Block) -> bool:
        """Return whether `block` fits in a hole before `_held[index]`, or after the last row."""
        previous_us = self._held[index - 1].last_us if index else self._watermark_us
        if previous_us is not None and block.first_us < previous_us:
            return False
        if index == len(self._held):
            return True
        next_us = self._held[index].first_us
        if block.last_us > next_us:
            return False
        distance_us = next_us - block.last_us
        if previous_us is not None:
            if next_us - previous_us <= HOLE_PERIODS * self._period_us:
                return False
            distance_us = min(distance_us, block.first_us - previous_us)
        max_distance_us = MAX_REORDER_DISTANCE * len(block.samples.x) * self._period_us
        return not self._period_us or distance_us <= max_distance_us

    def _continues_past_rows(self, block: _Block) -> bool:
        """Return whether `block` repeats the newest timestamp, after a short clock step."""
        newest_us = self._held[-1].last_us if self._held else self._watermark_us
        return (
            bool(self._past)
            and newest_us is not None
            and abs(block.first_us - newest_us) <= self._period_us / 4
            and 0 < block.first_us - self._past[-1].last_us <= HOLE_PERIODS * self._period_us
        )

    def _restart_clock(self, now: float) -> None:
        blocks, self._past = self._past, []
        self.flush()
        self._watermark_us, self._starts_segment = None, True
        self.clock_step_count += 1
        for block in blocks:
            self._add_block(_Block.from_samples(block.samples, now), now)

    def _drop_overtaken(self, blocks: list[_Block], max_count: int) -> list[_Block]:
        for block in blocks:
            block.overtaken_count += 1
            self.late_row_count += len(block.samples.x) * (block.overtaken_count > max_count)
        return [block for block in blocks if block.overtaken_count <= max_count]

    def _is_next(self, block: _Block) -> bool:
        return (
            self._watermark_us is not None
            and block.first_us - self._watermark_us <= HOLE_PERIODS * self._period_us
        )

    def _release_first_block(self) -> None:
        """Release the first held block, and those that continue it."""
        while True:
            block = self._held.pop(0)
            self._measure_period(block)
            samples = block.samples
            self._released.append(
                replace(samples, starts_segment=True) if self._starts_segment else samples
            )
            self._watermark_us, self._starts_segment = block.last_us, False
            if not (self._held and self._is_next(self._held[0])):
                return

    def _measure_period(self, block: _Block) -> None:
        row_count = len(block.samples.x)
        if row_count > 1:
            interval_us = (block.last_us - block.first_us) // (row_count - 1)
        else:
            interval_us = 0 if self._watermark_us is None else block.first_us - self._watermark_us
        if interval_us > 0:
            self._intervals_us.append(interval_us)
        if len(self._intervals_us) >= (5 if self._period_us else 1):
            self._period_us = statistics.median_low(self._intervals_us)

    def _get_timeout_s(self) -> float:
        """Return the time to wait for a missing row, from the rate at which messages arrive."""
        interval_s = statistics.median(self._arrival_intervals_s or [0])
        awaited_s = min(_AWAITED_MESSAGES * interval_s, _MAX_AWAITED_MESSAGES_S)
        return REORDER_TIMEOUT_S + max(awaited_s, HOLE_PERIODS * interval_s)
