"""Decides which rows of a file are new, from a bounded history of the rows that were seen.

A row's key is a hash of its time and values, so the rules hold for every format and every way of
delivering rows: appending, rewriting, rolling exports and rotation. A dated row is recognized by
its key. Other rows may repeat, so they are recognized by aligning their sequence with the history.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from pipelines.arrays import Bools, Floats, Ints
from pipelines.data.clock_steps import MAX_REORDER_ROWS
from pipelines.data.file_rows import FileRows

type Keys = NDArray[np.uint64]

RECENT_ROW_COUNT = 256
"""How far back a late or revised row is recognized. An earlier one counts as already read."""
_NO_TICK = int(np.iinfo(np.int64).min) // 2
_BOUNDARY_ROW_COUNT = 64
_CHECKPOINT_COUNT = 128
_COMPACT_ROW_COUNT = 8
_MIN_DISTINCT_ROWS = 8
"""An overlap of undated rows with fewer distinct values may be a coincidence."""


def compute_row_keys(x: Floats, ticks: Ints) -> Keys:
    records = zip(np.ascontiguousarray(x), ticks.view(np.uint64).tolist(), strict=True)
    return np.fromiter((xxh3_64_intdigest(row.data, tick) for row, tick in records), np.uint64)


def compute_file_keys(rows: FileRows) -> Keys:
    """Return the keys of `rows`. Equal dated rows, as under a coarse clock, are numbered."""
    keys = compute_row_keys(rows.x, rows.ticks)
    if rows.has_dates and not (np.diff(rows.ticks) > 0).all():
        order = np.argsort(keys, kind="stable")
        keys[order] += (np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])).astype(
            np.uint64
        )
    return keys


def _create_no_keys() -> Keys:
    return np.zeros(0, np.uint64)


@dataclass(frozen=True)
class RowHistory:
    keys: Keys = field(default_factory=_create_no_keys)
    ticks: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    """Like `keys`, of the most recent rows, in order of arrival."""
    boundary_keys: Keys = field(default_factory=_create_no_keys)
    """The rows just before those. In a file, all rows before one of these were read earlier."""
    checkpoint_keys: Keys = field(default_factory=_create_no_keys)
    """The first row, and the last row of each recent read. They identify an outdated export."""
    max_tick: int = _NO_TICK

    @property
    def last_tick(self) -> int:
        return int(self.ticks[-1]) if len(self.ticks) else _NO_TICK

    def add_rows(self, keys: Keys, ticks: Ints) -> Self:
        if not len(keys):
            return self
        checkpoints = np.concatenate([self.checkpoint_keys, keys[:1], keys[-1:]])
        return replace(
            self,
            keys=np.concatenate([self.keys, keys]),
            ticks=np.concatenate([self.ticks, ticks]),
            checkpoint_keys=np.concatenate(
                [checkpoints[:1], self.checkpoint_keys[1:][-_CHECKPOINT_COUNT:], keys[-1:]]
            ),
            max_tick=max(self.max_tick, int(ticks.max())),
        )._truncate_keys(RECENT_ROW_COUNT, _BOUNDARY_ROW_COUNT)

    def compact(self) -> Self:
        """Return a history that is just long enough to continue the same file."""
        history = replace(self, checkpoint_keys=self.checkpoint_keys[:1])
        return history._truncate_keys(_COMPACT_ROW_COUNT, _COMPACT_ROW_COUNT)

    def overlaps(self, keys: Keys) -> bool:
        all_keys = np.concatenate([self.keys, self.boundary_keys, self.checkpoint_keys])
        return bool(_is_in(keys, all_keys).any())

    def find_new_dated_rows(
        self, rows: FileRows, keys: Keys, first_unread_index: int | None, is_same_file: bool
    ) -> Bools:
        """Return a mask of the rows that are new.

        `first_unread_index` is None unless the file has only been appended to. If it
        `is_same_file` as the history's, and extends its period, it continues the history even if
        none of their common rows is equal, as when a historian interpolates them.
        """
        indices, ticks = np.arange(len(keys)), rows.ticks
        is_known = _is_in(keys, self.keys)
        known_indices = indices[is_known]
        is_new = ~is_known & ~rows.is_duplicate
        if first_unread_index is not None:  # The last line may have been incomplete.
            is_new &= indices >= first_unread_index - 1
        has_overlap = (is_same_file and first_unread_index is not None) or len(known_indices) > 0
        if rows.is_resampled and has_overlap:
            # Resampling changes the rows at both ends of a file, or all if it moves the grid.
            anchor = self._find_last_tick(ticks, int(known_indices.max(initial=-1)))
            if anchor is None:
                return is_new & (indices > known_indices.max(initial=-1)) & (ticks > self.last_tick)
            is_on_same_grid = bool(np.isin(ticks[anchor], self.ticks))
            fills_gap = (indices > known_indices.min(initial=anchor)) & ~np.isin(ticks, self.ticks)
            return (is_new & (indices > anchor)) | (fills_gap & ~is_known & is_on_same_grid)
        if has_overlap:
            return (
                is_new
                & ~self._find_rows_before_boundary(ticks, keys, known_indices)
                & ~self._find_revised_rows(ticks, keys, known_indices)
            )
        if self.overlaps(keys):  # The file ends before the recent rows.
            is_old = _is_in(keys, np.concatenate([self.boundary_keys, self.checkpoint_keys]))
            return is_new & (ticks > self.last_tick) & (indices > indices[is_old].max())
        anchor = self._find_last_tick(ticks, -1) if is_same_file else None
        min_anchor = 0 if rows.is_resampled else MAX_REORDER_ROWS
        if anchor is not None and min_anchor <= anchor < len(keys) - 1:
            return is_new & (indices > anchor)
        return is_new

    def align_undated_rows(self, rows: FileRows, keys: Keys, is_log: bool) -> int | None:
        """Return the index of the first row after the history, or None if they do not overlap."""
        if not len(self.keys) or not len(keys):
            return None
        min_distinct_count = 1 if is_log or rows.x.ndim == 3 else _MIN_DISTINCT_ROWS
        min_length = 1 if rows.x.ndim == 3 else _MIN_DISTINCT_ROWS
        for end in (np.flatnonzero(keys == self.keys[-1])[::-1][:RECENT_ROW_COUNT] + 1).tolist():
            overlap = keys[:end][-len(self.keys) :]
            if (
                len(overlap) >= min_length
                and np.array_equal(overlap, self.keys[-len(overlap) :])
                and len(np.unique(overlap)) >= min_distinct_count
            ):
                return int(end)
        last_keys = keys[-_MIN_DISTINCT_ROWS:]
        is_outdated = len(np.unique(last_keys)) == _MIN_DISTINCT_ROWS and (
            last_keys.tobytes() in np.concatenate([self.boundary_keys, self.keys]).tobytes()
        )
        return len(keys) if is_outdated else None

    def _truncate_keys(self, recent_count: int, boundary_count: int) -> Self:
        boundary_keys = np.concatenate([self.boundary_keys, self.keys[:-recent_count]])
        return replace(
            self,
            keys=self.keys[-recent_count:].copy(),
            ticks=self.ticks[-recent_count:].copy(),
            boundary_keys=boundary_keys[-boundary_count:].copy(),
        )

    def _find_rows_before_boundary(self, ticks: Ints, keys: Keys, known_indices: Ints) -> Bools:
        # A boundary row after the recent rows was sent again, so it is no boundary.
        end = int(np.median(known_indices)) if len(known_indices) else 0
        boundary_index = np.flatnonzero(_is_in(keys[:end], self.boundary_keys)).max(initial=-1)
        is_before = (np.arange(len(keys)) <= boundary_index) & (ticks <= self.max_tick)
        return np.asarray(is_before | _is_in(keys, self.boundary_keys))

    def _find_revised_rows(self, ticks: Ints, keys: Keys, known_indices: Ints) -> Bools:
        """Return a mask of the rows that have the time of a recent row which the file has lost.

        A row that has only rolled out of the file does not count, since its time recurs after the
        clock steps back.
        """
        is_present = _is_in(self.keys, keys)
        is_after_first = np.logical_or.accumulate(is_present) | ~is_present.any()
        is_before_last = np.arange(len(keys)) < known_indices.max(initial=0)
        is_revised = np.isin(ticks, self.ticks[~is_present & is_after_first])
        return np.asarray(is_revised | (is_before_last & np.isin(ticks, self.ticks[~is_present])))

    def _find_last_tick(self, ticks: Ints, min_index: int) -> int | None:
        """Return the index of the row at or before `last_tick`, or None if `ticks` skip that time.

        If the clock passes it twice, return the first from `min_index`, or the last if that is -1.
        """
        intervals = np.diff(ticks)
        tolerance = int(np.median(intervals[intervals > 0])) // 2 if (intervals > 0).any() else 0
        is_earlier = ticks <= self.last_tick + tolerance
        if min_index < 0 and not is_earlier[:1].any():
            return None
        precedes_later_row = np.append(~is_earlier[1:], False)
        is_same_time = abs(ticks - self.last_tick) <= tolerance
        ends_epoch = np.append(intervals < 0, True)
        candidates = np.flatnonzero(is_earlier & (precedes_later_row | (is_same_time & ends_epoch)))
        if not len(candidates := candidates[candidates >= min_index]):
            return None
        return int(candidates[-1 if min_index < 0 else 0])


def _is_in(keys: Keys, known_keys: Keys) -> Bools:
    """Return `numpy.isin(keys, known_keys)` without sorting `keys`, which may be millions."""
    if not len(known_keys):
        return np.zeros(len(keys), bool)
    sorted_keys = np.sort(known_keys)
    return np.asarray(sorted_keys[np.searchsorted(sorted_keys, keys) % len(sorted_keys)] == keys)
