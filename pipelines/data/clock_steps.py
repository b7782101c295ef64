"""Tells a clock that steps back from rows that are out of order or repeated. Needs only numpy.

An epoch is a run of rows between two backward steps of the clock, as at the end of daylight saving
time. Rows are sorted within an epoch and never across two, which would mix different periods.
"""

from collections.abc import Iterator

import numpy as np

from pipelines.arrays import Bools, Floats, Ints

MAX_REORDER_ROWS = 8
"""A row that precedes all earlier ones by at most this many intervals is only out of order."""
COARSE_CLOCK_FRACTION = 0.3
"""A clock is coarse if more than this fraction of rows repeat the previous timestamp."""
_MIN_OVERLAP_TIMESTAMPS = 3
_HOUR_US = 3_600_000_000


def find_original_rows(
    series: Ints, ticks: Ints, values: Floats | Ints, tags: Ints | None = None
) -> Ints:
    """Return each row's own index, or that of the earlier row that it duplicates.

    A duplicate has the same `series`, time, tag and `values`, of shape (rows, columns). Equal rows
    are a coincidence, and are kept, under a coarse clock or among mostly different repeats of a
    time. Those may be of other `tags`, since a flag or a setpoint is equal in both epochs.
    """
    indices = np.arange(len(ticks))
    if (np.diff(ticks) > 0).all():
        return indices
    clocks = series
    if tags is not None:
        series = series * (tags.max() + 1) + tags
    order = np.lexsort([ticks, series])
    is_repeat = np.zeros(len(ticks), bool)
    is_repeat[order[1:]] = (np.diff(ticks[order]) == 0) & (np.diff(series[order]) == 0)
    if not is_repeat.any():
        return indices
    rows = np.union1d(order[is_repeat[order]], order[np.roll(is_repeat[order], -1)])
    keys = np.column_stack([series[rows], ticks[rows], values[rows].astype(float).view(np.int64)])
    _, first_indices, inverse = np.unique(
        np.ascontiguousarray(keys).view(f"V{keys.shape[1] * keys.itemsize}").ravel(),
        return_index=True,
        return_inverse=True,
    )
    originals = indices.copy()
    originals[rows] = rows[first_indices[inverse]]
    order = np.argsort(series, kind="stable")
    is_duplicate = (originals != indices)[order]
    if _is_coarse(ticks[order[~is_duplicate]], series[order[~is_duplicate]]):
        return indices
    if tags is not None:
        is_duplicate &= ~_is_near_in_time(clocks, ticks, is_repeat & (originals == indices))[order]
    runs = np.cumsum(~is_repeat[order])
    is_coincidence = 2 * np.bincount(runs, is_duplicate) < np.bincount(runs, is_repeat[order])
    originals[order[is_coincidence[runs]]] = order[is_coincidence[runs]]
    return originals


def is_newest_first(ticks: Ints) -> bool:
    steps = np.diff(ticks)
    return bool((steps < 0).sum() > (steps > 0).sum())


def find_epochs(ticks: Ints, has_dates: bool = True) -> Ints:
    """Return the epoch of each of `ticks`, the times of one series in file order, counting from 0.

    Elapsed time starts an epoch at every backward step. Dates do so where the following rows
    overlap the earlier ones, or continue far before them; rows that fill a gap are only late.
    Shuffled rows form one epoch.
    """
    if is_newest_first(ticks):
        return find_epochs(ticks[::-1], has_dates)[::-1]
    steps = np.diff(ticks, prepend=ticks[:1])
    is_start = steps < 0
    if not is_start.any() or 2 * is_start.sum() > (steps > 0).sum():
        return np.zeros(len(ticks), int)
    if has_dates:
        starts = list(_iter_epoch_starts(ticks, steps))
        is_start = np.isin(np.arange(len(ticks)), starts)
    return np.cumsum(is_start)


def find_table_epochs(
    series: Ints, tags: Ints, time_us: Ints, has_dates: bool
) -> tuple[Ints, Ints]:
    """Return each row's epoch, and the offset in microseconds that makes its clock monotonic.

    In a long-form table, `tags` identifies each row's sensor. All tags of a series share one clock,
    although a slow tag may show no backward step of its own.
    """
    epochs, offsets_us = np.zeros((2, len(time_us)), np.int64)
    for rows in split_rows(series):
        ticks = time_us[rows]
        tag_rows = split_rows(tags[rows])
        if is_newest_first(ticks[max(tag_rows, key=len)]):
            rows, ticks = rows[::-1], ticks[::-1]
            tag_rows = split_rows(tags[rows])
        reference_rows, reference_epochs = max(
            ((indices, _find_tag_epochs(ticks[indices], has_dates)) for indices in tag_rows),
            key=lambda item: (item[1].any(), len(item[0])),
        )
        if not reference_epochs.any():
            continue
        starts = np.flatnonzero(np.diff(reference_epochs)) + 1
        epoch_ticks = np.split(ticks[reference_rows], starts)
        first_ticks = np.array([epoch.min() for epoch in epoch_ticks[1:]])
        last_ticks = np.array([epoch.max() for epoch in epoch_ticks[:-1]])
        interval = _estimate_interval(np.diff(ticks[reference_rows]))
        steps = np.diff(ticks, prepend=ticks[:1])
        is_tag_change = np.diff(tags[rows], prepend=tags[rows[0]]) != 0
        if 2 * (steps[is_tag_change] < 0).sum() > is_tag_change.sum():  # Grouped by tag.
            for indices in tag_rows:
                epochs[rows[indices]] = _align_epochs(ticks[indices], last_ticks + interval)
            epochs[rows[reference_rows]] = reference_epochs
        else:
            boundaries = [
                previous + 1 + np.argmin(steps[previous + 1 : start + 1])
                for previous, start in zip(
                    reference_rows[starts - 1], reference_rows[starts], strict=True
                )
            ]
            epochs[rows] = np.searchsorted(boundaries, np.arange(len(rows)), side="right")
        offsets_us[rows] = np.cumsum([0, *(last_ticks + interval - first_ticks)])[epochs[rows]]
    return epochs, offsets_us


def split_rows(codes: Ints) -> list[Ints]:
    """Return the ascending row indices of each distinct value of the non-negative `codes`."""
    order = np.argsort(codes.astype(np.min_scalar_type(codes.max())), kind="stable")  # Radix sort.
    return np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)


def _is_near_in_time(series: Ints, ticks: Ints, is_marked: Bools) -> Bools:
    """Return a mask of the rows whose timestamp is, or is next to, that of a marked row."""
    order = np.lexsort([ticks, series])
    ranks = np.empty_like(order)
    is_new_series = np.diff(series[order], prepend=0) != 0
    ranks[order] = np.cumsum((np.diff(ticks[order], prepend=0) != 0) + 2 * is_new_series)
    return np.isin(ranks, ranks[is_marked, None] + [-1, 0, 1])


def _iter_epoch_starts(ticks: Ints, steps: Ints) -> Iterator[int]:
    interval = _estimate_interval(steps)
    has_fine_clock = not _is_coarse(ticks, np.zeros(len(ticks), int))
    is_repeat = np.ones(len(ticks), bool)
    is_repeat[np.unique(ticks, return_index=True)[1]] = False
    run_starts = np.flatnonzero(steps < 0)
    run_ends = np.append(run_starts[1:], len(ticks))
    # Most backward steps are swaps of adjacent rows, which need no closer inspection.
    stays_behind = ticks[np.minimum(run_starts + 1, len(ticks) - 1)] <= ticks[run_starts - 1]
    is_candidate = (is_repeat[run_starts] & has_fine_clock) | (
        stays_behind & (steps[run_starts] < -1.5 * interval)
    )
    epoch_start = 0
    for start, end in zip(run_starts[is_candidate], run_ends[is_candidate], strict=True):
        if _is_clock_step(ticks[epoch_start:start], ticks[start:end], interval, has_fine_clock):
            epoch_start = int(start)
            yield epoch_start


def _is_clock_step(earlier: Ints, run: Ints, interval: int, has_fine_clock: bool) -> bool:
    """Return whether the ascending `run`, which starts behind `earlier`, is of a new epoch."""
    late = np.unique(run[run <= earlier.max()])
    if late[-1] < earlier.min() - MAX_REORDER_ROWS * interval:
        return bool(late[-1] == run[-1] or len(late) >= _MIN_OVERLAP_TIMESTAMPS)
    tolerance = 0.6 * interval
    late = late[late >= earlier.min()]
    if not len(late):
        return False
    nearby = np.sort(earlier[earlier >= late[0] - tolerance])
    indices = np.searchsorted(nearby, late)
    distances = np.minimum(nearby[indices] - late, abs(late - nearby[np.maximum(indices - 1, 0)]))
    if len(late) < _MIN_OVERLAP_TIMESTAMPS:
        return has_fine_clock and not distances.any()
    return bool(np.mean(distances <= tolerance) > 0.5)


def _find_tag_epochs(ticks: Ints, has_dates: bool) -> Ints:
    """Return `find_epochs`, but also for hourly rows, whose repeated hour has no backward step."""
    steps = np.diff(ticks, prepend=ticks[:1] - 1)
    if (steps >= 0).all() and np.mean(steps == _HOUR_US) > 0.8:
        return np.cumsum(steps == 0)
    return find_epochs(ticks, has_dates)


def _align_epochs(ticks: Ints, epoch_ends: Ints) -> Ints:
    """Return the epochs of one tag, each of which ends at a backward step or at `epoch_ends`."""
    own_epochs = _find_tag_epochs(ticks, has_dates=True)
    if own_epochs.max() == len(epoch_ends):
        return own_epochs
    epochs, start = np.zeros(len(ticks), int), 0
    is_step = np.diff(own_epochs, prepend=0) > 0
    for end_tick in epoch_ends:
        is_next_epoch = np.append((is_step | (ticks >= end_tick))[start:], True)
        start += int(np.argmax(is_next_epoch))
        is_step[start : start + 1] = False
        epochs[start:] += 1
    return epochs


def _estimate_interval(steps: Ints) -> int:
    return int(np.median(steps[steps > 0]))


def _is_coarse(ticks: Ints, series: Ints) -> bool:
    repeat_count = np.count_nonzero((np.diff(ticks) == 0) & (np.diff(series) == 0))
    return bool(repeat_count > COARSE_CLOCK_FRACTION * len(ticks))
