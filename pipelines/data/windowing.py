"""Sorts rows by time and splits them into windows. Depends only on numpy.

Windows never overlap or cross a break, which is a row that does not continue the previous one.
"""

import numpy as np
from numpy.typing import NDArray

from pipelines.arrays import Bools, Floats, Ints, Windows
from pipelines.data import clock_steps
from pipelines.errors import InputError, Setting

GAP_PERIODS = 2.5
"""An interval above this many periods is a gap: two consecutive missing samples, but not one."""
MAX_INTERVAL_RATIO = 1.8
"""The features of windows whose sampling intervals differ by this factor are not comparable."""


def find_window_starts(breaks: Bools, steps: int) -> Ints:
    """Return the first row index of each complete window of `steps` rows between `breaks`."""
    segment_starts = np.union1d(0, np.flatnonzero(breaks))
    window_counts = np.diff(segment_starts, append=len(breaks)) // steps
    index_in_segment = np.arange(window_counts.sum()) - np.repeat(
        window_counts.cumsum() - window_counts, window_counts
    )
    return np.asarray(np.repeat(segment_starts, window_counts) + index_in_segment * steps)


def extract_windows(rows: Floats, starts: Ints, steps: int) -> Windows:
    """Return the windows at `starts`: from (rows, channels) to (windows, channels, steps)."""
    all_windows = np.lib.stride_tricks.sliding_window_view(rows, steps, axis=0)
    return np.ascontiguousarray(all_windows[starts], dtype=np.float32)


def find_value_changes(values: Ints | Bools) -> Bools:
    """Return a mask that is true at index 0 and where a value differs from the previous one."""
    return np.concatenate([[True], values[1:] != values[:-1]])[: len(values)]


def find_time_gaps(time: NDArray[np.datetime64], steps: int) -> Bools:
    """Return a mask of the rows that follow an interval above `GAP_PERIODS` typical intervals.

    The typical interval is an upper quantile, so that irregular sampling is not a gap. The quantile
    is below the fraction of intervals inside windows of `steps` rows, so that short bursts are
    separated.
    """
    intervals = np.diff(time, prepend=time[:1]).astype(np.int64)
    if not intervals.any():
        return np.zeros(len(time), bool)
    typical_interval = np.quantile(
        intervals[intervals != 0], np.clip(1 - 2 / steps, 0.25, 0.9), method="lower"
    )
    return np.asarray(intervals > GAP_PERIODS * typical_interval)


def measure_step_s(time: NDArray[np.datetime64], expected_step_s: float | None) -> float | None:
    """Return the sampling interval of `time`, (windows, steps), or None if the clock is too coarse.

    Raise `InputError` if it differs from `expected_step_s` by `MAX_INTERVAL_RATIO` or more.
    """
    intervals_s = np.diff(time) / np.timedelta64(1, "s")
    if np.mean(intervals_s == 0) > clock_steps.COARSE_CLOCK_FRACTION:
        return None
    step_s = float(np.median(intervals_s.mean(axis=1)))
    if expected_step_s and not (
        1 / MAX_INTERVAL_RATIO < step_s / expected_step_s < MAX_INTERVAL_RATIO
    ):
        raise InputError(
            t"the sampling interval is {step_s:g} s, but the bundle was trained at "
            t"{expected_step_s:g} s. Provide data at that interval, or add "
            t"{Setting('period_s', expected_step_s)} to resample it."
        )
    return step_s


def sort_by_time(
    machine: Ints, group: Ints, time: NDArray[np.datetime64] | None, has_dates: bool, steps: int
) -> tuple[Ints, Bools]:
    """Return the indices that sort records by machine, group and time, and the sorted `breaks`.

    `breaks` is true where a record does not continue the previous one. `steps` is the window
    length. Where the clock steps back, its epochs stay apart and in their order.
    """
    positions = np.arange(len(group))
    series = machine * (group.max() + 1) + group
    order = np.lexsort(
        [
            series,
            _compute_group_minimum(series, positions),
            _compute_group_minimum(machine, positions),
        ]
    )
    if time is None:
        return order, find_value_changes(series[order])
    ticks = time.astype(np.int64)
    epochs = np.zeros(len(ticks), int)
    if ((np.diff(ticks[order]) < 0) & (np.diff(series[order]) == 0)).any():
        for rows in clock_steps.split_rows(series):
            epochs[rows] = clock_steps.find_epochs(ticks[rows], has_dates)
            if clock_steps.is_newest_first(ticks[rows]):
                positions[rows] = rows[::-1]
    series_ranks = np.empty_like(order)
    series_ranks[order] = find_value_changes(series[order]).cumsum()
    order = np.lexsort(
        [
            positions,
            ticks,
            epochs,
            series_ranks,
            _compute_group_minimum(series_ranks, ticks) if has_dates else series_ranks,
            _compute_group_minimum(machine, np.arange(len(group))),
        ]
    )
    breaks = find_value_changes(series[order]) | find_value_changes(epochs[order])
    for rows in np.split(
        np.arange(len(order)), np.flatnonzero(find_value_changes(machine[order]))[1:]
    ):
        breaks[rows] |= find_time_gaps(time[order[rows]], steps)
    return order, breaks


def _compute_group_minimum(codes: Ints, values: Ints) -> Ints:
    """Return, for each record, the minimum of `values` over the records with the same code."""
    minima = np.full(codes.max() + 1, values.max())
    np.minimum.at(minima, codes, values)
    return minima[codes]
