"""Splits a stream of rows into windows. Depends only on numpy."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pipelines.arrays import Bools, Floats, Ints, Windows
from pipelines.data import windowing
from pipelines.data.sentinel_values import replace_sentinels_with_nan

_CONTEXT_ROWS = 500
"""The number of previous timestamps retained to estimate the sampling interval."""


@dataclass(frozen=True)
class RowBatch:
    x: Floats
    """float32, with shape (rows, channels)."""
    time: NDArray[np.datetime64]
    """Microsecond timestamps, or NaT where the source has none."""
    breaks: Bools
    """True where a row is known not to continue the previous one."""

    @classmethod
    def from_values(
        cls, x: Floats, time_us: Ints | None = None, *, starts_segment: bool = False
    ) -> RowBatch:
        time = np.full(len(x), "NaT", "M8[us]") if time_us is None else time_us.astype("M8[us]")
        breaks = np.zeros(len(x), bool)
        breaks[:1] = starts_segment
        with np.errstate(over="ignore"):
            return cls(x.astype(np.float32, copy=False), time, breaks)

    @classmethod
    def from_batches(cls, batches: list[RowBatch]) -> RowBatch:
        if len(batches) == 1:
            return batches[0]
        return cls(
            *map(np.concatenate, zip(*(vars(batch).values() for batch in batches), strict=True))
        )

    def __len__(self) -> int:
        return len(self.x)

    def skip_rows(self, row_count: int) -> RowBatch:
        return type(self)(self.x[row_count:], self.time[row_count:], self.breaks[row_count:])


@dataclass(frozen=True)
class WindowBatch:
    x: Windows
    time: NDArray[np.datetime64]
    """Shape (windows, steps)."""
    end_rows: Ints
    """The stream index of the row after each window."""


class StreamWindower:
    """Produces the same windows as a file of the same rows, however the rows are batched."""

    def __init__(self, steps: int, first_row: int) -> None:
        self.first_row = first_row
        """The stream index of the earliest row that can still be part of a window."""
        self._steps = steps
        self._pending_batches: list[RowBatch] = []
        self._pending_row_count = 0
        self._previous_times = np.zeros(0, "M8[us]")

    def add_rows(self, new_rows: RowBatch) -> WindowBatch | None:
        """Return the windows that `new_rows` completes, or None if under one window is pending."""
        self._pending_batches.append(new_rows)
        self._pending_row_count += len(new_rows)
        if self._pending_row_count < self._steps:
            return None
        rows, steps = RowBatch.from_batches(self._pending_batches), self._steps
        breaks = rows.breaks | self._find_time_breaks(rows.time)
        starts = windowing.find_window_starts(breaks, steps)
        x = replace_sentinels_with_nan(windowing.extract_windows(rows.x, starts, steps))
        windows = WindowBatch(
            x, rows.time[starts[:, None] + np.arange(steps)], self.first_row + starts + steps
        )
        consumed_count = int(
            max(np.flatnonzero(breaks).max(initial=0), (starts + steps).max(initial=0))
        )
        self._previous_times = np.concatenate([self._previous_times, rows.time[:consumed_count]])[
            -_CONTEXT_ROWS:
        ]
        self._pending_batches, self._pending_row_count = (
            [rows.skip_rows(consumed_count)],
            len(rows) - consumed_count,
        )
        self.first_row += consumed_count
        return windows

    def _find_time_breaks(self, time: NDArray[np.datetime64]) -> Bools:
        all_times = np.concatenate([self._previous_times, time])
        has_time = ~np.isnat(all_times)
        breaks = np.zeros(len(all_times), bool)
        timestamps = all_times[has_time]
        is_backward = np.diff(timestamps, prepend=timestamps[:1]) < np.timedelta64(0, "us")
        breaks[has_time] = windowing.find_time_gaps(timestamps, self._steps) | is_backward
        return breaks[len(self._previous_times) :]
