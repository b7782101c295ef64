"""Cuts the new rows of a file into windows, continuing from the rows of its earlier reads.

Rows are ordered and split by the functions that `fogward predict` uses, so the windows are those of
one file with all the rows. Every row ends up in a window, pending, or dropped for a reason.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from fognode.sources.row_counts import RECEIVED, DropReason, RowCounts
from fognode.sources.row_history import Keys, RowHistory, compute_row_keys
from pipelines.arrays import Bools, Floats, Ints, Windows
from pipelines.data import windowing
from pipelines.data.clock_steps import MAX_REORDER_ROWS
from pipelines.data.file_rows import FileRows
from pipelines.data.sentinel_values import replace_sentinels_with_nan

_CONTEXT_ROW_COUNT = 128
"""How many earlier times are kept, to tell the sampling interval and the clock's steps."""
_MAX_PENDING_AGE_ROWS = 2 * MAX_REORDER_ROWS
"""An incomplete window that is not the last one is dropped after this many further rows."""
_UNDECIDED_ROW_COUNT = 3
"""A step back within this many latest rows may yet prove to be a late row, or a clock step."""


class PendingRows(NamedTuple):
    """Rows that are not in a window yet, in order of arrival. The file may no longer have them."""

    x: Floats
    ticks: Ints
    breaks: Bools
    stopped: Bools
    """True only for the last row of a resampled file, which further samples may change."""
    numbers: Ints
    """Each row's index among all rows of its stream."""

    @classmethod
    def create_empty(cls) -> Self:
        no_ints, no_flags = np.zeros(0, np.int64), np.zeros(0, bool)
        return cls(np.zeros(0, np.float32), no_ints, no_flags, no_flags, no_ints)


@dataclass(frozen=True)
class FileStream:
    """The state of one series of rows, which may be delivered in several files."""

    history: RowHistory = field(default_factory=RowHistory)
    pending: PendingRows = field(default_factory=PendingRows.create_empty)
    context_ticks: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    """The times of the latest rows in windows, since the clock last stepped back."""
    row_count: int = 0
    window_count: int = 0
    is_log: bool = False
    """Whether rows were added to it after its first file was read, unlike a single recording."""

    def drop_pending_rows(self) -> tuple[Self, RowCounts]:
        counts = Counter[str]({DropReason.INCOMPLETE_WINDOW: len(self.pending.x)})
        no_ticks = self.context_ticks[:0]
        return replace(self, pending=PendingRows.create_empty(), context_ticks=no_ticks), counts

    def revise_pending_rows(self, rows: FileRows, indices: Ints) -> Self:
        """Return the stream with each row at `indices` in place of a pending row of its time."""
        pending_indices = {tick: index for index, tick in enumerate(self.pending.ticks.tolist())}
        x, stopped = self.pending.x.copy(), self.pending.stopped.copy()
        for index in indices[np.isin(rows.ticks[indices], self.pending.ticks)].tolist():
            pending_index = pending_indices[rows.ticks[index]]
            np.copyto(x[pending_index], rows.x[index], where=~np.isnan(rows.x[index]))
            stopped[pending_index] = rows.stopped[index]
        return replace(self, pending=self.pending._replace(x=x, stopped=stopped))


class WindowCut:
    """The windows that the rows `is_new` of `rows` add to `stream`, and its state after each.

    Its arrays have one entry per candidate: the stream's pending rows, then the new rows.
    """

    def __init__(
        self,
        stream: FileStream,
        rows: FileRows,
        keys: Keys,
        is_new: Bools,
        steps: int,
        is_final: bool,
    ) -> None:
        """Unless `is_final`, a window is deferred while a late row may still change it."""
        self._stream, self._file_row_count, self._new_keys = stream, len(keys), keys[is_new]
        self._new_indices = np.flatnonzero(is_new)
        pending = stream.pending
        self._pending_count = len(pending.x)
        self._steps = steps if rows.x.ndim == 2 else 1
        self.rows_per_record = steps // self._steps
        new_x = rows.x if is_new.all() else rows.x[is_new]
        self._x = np.concatenate([pending.x, new_x]) if len(pending.x) else new_x
        self._ticks = np.concatenate([pending.ticks, rows.ticks[is_new]])
        self._breaks = np.concatenate([pending.breaks, rows.breaks[is_new]])
        self._numbers = np.append(pending.numbers, stream.row_count + np.arange(len(new_x)))
        self._stopped = np.concatenate([pending.stopped, rows.stopped[is_new]])
        self._is_late, self._is_incomplete = np.zeros((2, len(self._x)), bool)
        self._is_excluded = self._stopped.copy()
        self._is_excluded[-1:] &= is_final or not rows.is_resampled
        self._window_rows = np.zeros((0, self._steps), int)
        self.has_deferred_windows = False
        if len(self._x):
            self._split_into_windows(rows, is_final)

    @property
    def window_count(self) -> int:
        return len(self._window_rows)

    @property
    def window_ticks(self) -> Ints:
        """The times of each window's records, with shape (windows, records)."""
        return self._ticks[self._window_rows]

    def extract_windows(self) -> Windows:
        if self._x.ndim == 2:
            windows = np.ascontiguousarray(self._x[self._window_rows].transpose(0, 2, 1))
        elif np.array_equal(self._window_rows[:, 0], np.arange(len(self._x))):
            windows = self._x
        else:
            windows = self._x[self._window_rows[:, 0]]
        return replace_sentinels_with_nan(windows)

    def get_last_stopped_rows(self) -> Floats:
        """Return the new stopped rows that follow the last running one."""
        start = int(np.flatnonzero(~self._stopped).max(initial=-1)) + 1
        return self._x[start:].compress(self._is_excluded[start:], axis=0)

    def get_stream(self, window_count: int) -> FileStream:
        """Return the stream after its first `window_count` windows. Later rows are not seen yet."""
        is_seen, is_dropped = self._find_seen_rows(window_count)
        is_pending = is_seen & ~is_dropped
        is_pending[self._window_rows[:window_count]] = False
        is_added = is_seen[self._pending_count :]
        last_rows = self._window_rows[:window_count][-_CONTEXT_ROW_COUNT:]
        ticks = np.append(self._stream.context_ticks, self._ticks[last_rows])[-_CONTEXT_ROW_COUNT:]
        return replace(
            self._stream,
            history=self._stream.history.add_rows(
                self._new_keys[is_added], self._ticks[self._pending_count :][is_added]
            ),
            pending=PendingRows(
                x=self._x[is_pending],
                ticks=self._ticks[is_pending],
                breaks=self._breaks[is_pending],
                stopped=self._stopped[is_pending],
                numbers=self._numbers[is_pending],
            ),
            context_ticks=ticks[np.flatnonzero(np.diff(ticks) < 0).max(initial=-1) + 1 :],
            row_count=self._stream.row_count + int(is_added.sum()),
            window_count=self._stream.window_count + window_count,
        )

    def get_first_unseen_index(self, window_count: int) -> int:
        """Return the index in the file of the first new row that `get_stream` has not seen."""
        is_seen = self._find_seen_rows(window_count)[0][self._pending_count :]
        return int(self._new_indices[~is_seen].min(initial=self._file_row_count))

    def get_last_window_index(self, window_count: int) -> int:
        """Return the index in the file of the last row of the first `window_count` windows."""
        return int(self._new_indices[self._window_rows[:window_count].max() - self._pending_count])

    def get_row_counts(self, window_count: int) -> RowCounts:
        """Return the rows that were received and dropped up to `get_stream(window_count)`."""
        is_seen, is_dropped = self._find_seen_rows(window_count)
        masks = {
            RECEIVED: is_seen[self._pending_count :],
            DropReason.STOPPED: is_dropped & self._is_excluded,
            DropReason.LATE: is_dropped & self._is_late,
            DropReason.INCOMPLETE_WINDOW: is_dropped & self._is_incomplete,
        }
        return Counter(
            {name: int(mask.sum()) * self.rows_per_record for name, mask in masks.items()}
        )

    def _find_seen_rows(self, window_count: int) -> tuple[Bools, Bools]:
        """Return masks of the rows that are seen, and dropped, after `window_count` windows."""
        end = int(self._window_rows[window_count : window_count + 1].min(initial=len(self._x)))
        is_seen = np.arange(len(self._x)) < end
        is_dropped = is_seen & (self._is_excluded | self._is_late | self._is_incomplete)
        is_seen[: self._pending_count] = True
        is_seen[self._window_rows[:window_count]] = True
        return is_seen, is_dropped

    def _split_into_windows(self, rows: FileRows, is_final: bool) -> None:
        order, breaks, is_behind_context = self._sort_rows(rows)
        stopped = self._stopped[order]
        breaks |= self._breaks[order] | windowing.find_value_changes(stopped)
        starts = windowing.find_window_starts(breaks, self._steps)
        starts = starts[~stopped[starts]]
        first_undecided = len(order) if is_final else self._find_first_undecided(rows, order)
        first_undecided = max(first_undecided, int(is_behind_context.sum()))
        is_deferred = starts + self._steps > first_undecided
        self.has_deferred_windows = bool(
            is_deferred.any() or self._stopped[-1] > self._is_excluded[-1]
        )
        positions = starts[~is_deferred, None] + np.arange(self._steps)
        window_rows = order[positions]
        self._window_rows = window_rows[np.argsort(window_rows.min(axis=1), kind="stable")]

        is_remainder = ~stopped
        is_remainder[starts[:, None] + np.arange(self._steps)] = False
        runs = breaks.cumsum() - 1
        run_starts = np.flatnonzero(breaks)
        newest_numbers = np.maximum.reduceat(self._numbers[order], run_starts)
        is_closed = self._numbers[-1] - newest_numbers > _MAX_PENDING_AGE_ROWS
        is_closed[-1] = False
        is_closed[:-1] |= self._is_excluded[order[run_starts[1:]]]
        if not rows.has_groups:  # Groups may be interleaved, so that an earlier one goes on.
            precedes_window = np.arange(len(run_starts)) < runs[positions.max(initial=0)]
            is_closed |= precedes_window & ~is_behind_context[run_starts]
        is_closed[runs[starts[is_deferred]]] = False
        is_dropped = is_remainder & is_closed[runs]
        self._is_late[order] = is_dropped & is_behind_context
        self._is_incomplete[order] = is_dropped & ~is_behind_context

    def _sort_rows(self, rows: FileRows) -> tuple[Ints, Bools, Bools]:
        """Return the rows' order, and in that order their breaks and which are late.

        A late row precedes one that is already in a window.
        """
        has_context = rows.has_times and not rows.has_groups
        context_ticks = self._stream.context_ticks if has_context else self._ticks[:0]
        ticks = np.concatenate([context_ticks, self._ticks])
        no_series = np.zeros(len(ticks), int)
        order, breaks = windowing.sort_by_time(
            no_series,
            self._get_groups(rows) if rows.has_groups else no_series,
            ticks.astype("M8[us]") if rows.has_times else None,
            rows.has_dates,
            self._steps,
        )
        is_context = order < len(context_ticks)
        breaks |= windowing.find_value_changes(is_context)
        is_behind_context = np.arange(len(order)) < np.flatnonzero(is_context).max(initial=0)
        is_kept = ~is_context
        return order[is_kept] - len(context_ticks), breaks[is_kept], is_behind_context[is_kept]

    def _get_groups(self, rows: FileRows) -> Ints:
        """Return each row's group. A pending row has that of its copy in the file, if any."""
        pending = self._stream.pending
        new_groups = rows.groups[self._new_indices]
        if not self._pending_count:
            return new_groups
        end = int(self._new_indices.min(initial=self._file_row_count))
        old = slice(max(0, end - self._pending_count * MAX_REORDER_ROWS), end)
        old_keys = compute_row_keys(rows.x[old], rows.ticks[old]).tolist()
        groups_by_key = dict(zip(old_keys, rows.groups[old].tolist(), strict=True))
        default_group = rows.groups[old][0] if end else rows.groups.max(initial=0) + 1
        pending_keys = compute_row_keys(pending.x, pending.ticks).tolist()
        return np.append(
            [groups_by_key.get(key, default_group) for key in pending_keys], new_groups
        )

    def _find_first_undecided(self, rows: FileRows, order: Ints) -> int:
        """Return the first position in `order` whose row or neighbours may still change."""
        end = len(order) - rows.is_resampled
        if self._steps == 1 or not rows.has_dates or len(order) < 3:
            return end
        intervals = np.diff(self._ticks[order])
        recent_intervals = np.append(np.diff(self._stream.context_ticks), intervals)
        if not (max_interval := 1.5 * abs(np.median(recent_intervals[-_CONTEXT_ROW_COUNT:]))):
            return end
        hole_positions = np.flatnonzero(intervals > max_interval) + 1
        hole_positions = hole_positions[hole_positions >= len(order) - MAX_REORDER_ROWS]
        backward_rows = np.flatnonzero(np.diff(self._ticks) < -max_interval) + 1
        backward_rows = backward_rows[backward_rows >= len(order) - _UNDECIDED_ROW_COUNT]
        backward_positions = np.flatnonzero(np.isin(order, backward_rows))
        return int(np.append(hole_positions, backward_positions).min(initial=end))
