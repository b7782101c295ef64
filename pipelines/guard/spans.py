"""Which other windows each window's result may depend on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from pipelines.arrays import Bools, Floats, Ints
from pipelines.guard.answer import CONTEXT_WINDOWS

STREAM_SPAN = CONTEXT_WINDOWS + 1


@dataclass(frozen=True)
class Spans:
    """For each window of an array, the rows `start` to `stop` of its span, which include it.

    In a stream, the span is the window and its `CONTEXT_WINDOWS` predecessors, so a result does not
    depend on where tasks were cut. In an independent task, the span is the task.
    """

    start: Ints
    stop: Ints

    @classmethod
    def from_segments(cls, sizes: Sequence[int], is_stream: Sequence[bool]) -> Self:
        """Return the spans of consecutive segments of `sizes` windows. No span crosses two."""
        stops = np.cumsum(sizes)
        start, stop = np.repeat(stops - sizes, sizes), np.repeat(stops, sizes)
        row, is_causal = np.arange(len(start)), np.repeat(is_stream, sizes)
        return cls(
            np.where(is_causal, np.maximum(start, row - CONTEXT_WINDOWS), start),
            np.where(is_causal, row + 1, stop),
        )

    @classmethod
    def from_stream(cls, window_count: int) -> Self:
        return cls.from_segments([window_count], [True])

    @classmethod
    def from_unrelated_windows(cls, window_count: int) -> Self:
        return cls(np.arange(window_count), np.arange(window_count) + 1)

    @property
    def size(self) -> Ints:
        return self.stop - self.start

    def compute_mean(self, values: Floats | Bools) -> Floats:
        """Return the mean of `values`, (windows, ...), over each span.

        A span shorter than `STREAM_SPAN` is padded with zeros, as it is weaker evidence.
        """
        totals = np.zeros((len(values) + 1, *values.shape[1:]))
        np.cumsum(values, 0, out=totals[1:])
        sums = totals[self.stop] - totals[self.start]
        return np.asarray((sums.T / np.maximum(self.size, STREAM_SPAN)).T, np.float32)

    def count_repeats(self, repeats_previous: Bools) -> Ints:
        """Return the number of other windows of the span in each window's run of equal windows.

        `repeats_previous`, (windows, channels), is true where a channel equals that of the row
        before. The count is at most `CONTEXT_WINDOWS`.
        """
        if not repeats_previous.any():
            return np.zeros(repeats_previous.shape, int)
        row = np.arange(len(repeats_previous))[:, None]
        first = np.maximum.accumulate(np.where(repeats_previous, 0, row))
        is_continued = np.roll(repeats_previous, -1, 0)
        last = np.minimum.accumulate(np.where(is_continued, len(row), row)[::-1])[::-1]
        count = np.minimum(last, self.stop[:, None] - 1) - np.maximum(first, self.start[:, None])
        return np.asarray(np.minimum(count, CONTEXT_WINDOWS))

    def iter_distinct(self, is_selected: Bools) -> Iterator[tuple[slice, Ints]]:
        """Yield each distinct span of the selected windows, with those windows' indices."""
        rows = np.flatnonzero(is_selected)
        keys = self.start[rows] * (len(is_selected) + 1) + self.stop[rows]
        for group in np.split(rows, np.flatnonzero(np.diff(keys)) + 1) if len(rows) else ():
            yield slice(int(self.start[group[0]]), int(self.stop[group[0]])), group
