"""Decides which stream a file's rows continue, and which of them are new.

A stream stays with its file while that grows or is replaced, and moves to another file that
overlaps it or, for a log, directly follows it. Any other file is a separate recording.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fognode.sources.file_stream import FileStream
from fognode.sources.row_history import Keys, RowHistory
from pipelines.arrays import Bools, Ints
from pipelines.data.clock_steps import MAX_REORDER_ROWS
from pipelines.data.file_rows import FileRows


class StreamMatch(NamedTuple):
    owner_name: str | None
    """The file that held `stream`, or None if it is new."""
    stream: FileStream
    is_new: Bools
    duplicate_indices: Ints = np.zeros(0, int)
    """The rows that are received and dropped. Those that overlap an earlier read are neither."""
    is_repeat: bool = False
    """Whether the file has rows, and all were seen before."""
    is_active: bool = True
    """False if no later file may continue `stream`."""
    late_count: int = 0
    """Rows that an append added to a resampled log, too far back to be identified."""


class StreamMatcher:
    def __init__(
        self, name: str, rows: FileRows, keys: Keys, first_unread_index: int | None
    ) -> None:
        """`first_unread_index` is None unless the file `name` has only been appended to."""
        self._name, self._rows, self._keys = name, rows, keys
        self._first_unread_index = first_unread_index
        self._is_appended = first_unread_index is not None

    def match_stream(
        self, own_stream: FileStream | None, active_streams: Mapping[str, FileStream]
    ) -> StreamMatch:
        """`own_stream` is the file's, if it is known. `active_streams` has the latest last."""
        if not self._rows.has_dates:
            return self._match_undated_rows(own_stream or FileStream())
        owner_name, stream = self._find_stream(own_stream, active_streams)
        rows, keys, is_own = self._rows, self._keys, owner_name == self._name
        is_new = stream.history.find_new_dated_rows(rows, keys, self._first_unread_index, is_own)
        is_new[-1:] &= not (rows.is_resampled and rows.has_more)  # The next chunk completes it.
        if own_stream and self._is_appended and not is_own:
            is_new &= ~np.isin(keys, own_stream.history.keys)
        is_repeat = len(keys) > 0 and not is_new.any()
        is_same_period = len(keys) > 0 and rows.ticks[-1] == stream.history.last_tick
        if not (self._is_appended or stream.is_log) and (is_repeat or is_same_period):
            # A recording that is copied or rewritten is processed again.
            owner_name, stream, is_new = None, FileStream(), ~rows.is_duplicate
        elif is_repeat and not is_own:  # Such as a backup of a log, which must go on.
            history = RowHistory().add_rows(keys, rows.ticks).compact()
            stream = FileStream(history, window_count=stream.window_count, is_log=True)
            return StreamMatch(None, stream, is_new, is_repeat=True, is_active=False)
        duplicate_indices = self._find_duplicate_indices(stream.history, is_new)
        stream = self._revise_pending_rows(stream, is_new)
        match = StreamMatch(owner_name, stream, is_new, duplicate_indices, is_repeat)
        if rows.is_resampled and is_own and self._first_unread_index is not None:
            added_count = len(keys) - rows.has_more - self._first_unread_index
            return match._replace(late_count=max(0, added_count - int(is_new.sum())))
        return match

    def _find_stream(
        self, own_stream: FileStream | None, active_streams: Mapping[str, FileStream]
    ) -> tuple[str | None, FileStream]:
        own_match = (self._name, own_stream) if own_stream else (None, FileStream())
        has_overlap = self._is_appended or own_match[1].history.overlaps(self._keys)
        if (has_overlap and self._name in active_streams) or not len(self._keys):
            return own_match
        candidates = [*active_streams.items()][::-1]
        for name, stream in candidates:
            # A recording that is appended to must not join one of its copies.
            if (stream.is_log or not self._is_appended) and stream.history.overlaps(self._keys):
                return name, stream
        for name, stream in [] if has_overlap else candidates:
            if (stream.is_log or not stream.window_count) and self._starts_after(stream.history):
                return name, stream
        return own_match

    def _starts_after(self, history: RowHistory) -> bool:
        """Return whether the rows start where `history` ends, allowing for some out of order."""
        ticks = history.ticks if len(history.ticks) > 1 else self._rows.ticks[:MAX_REORDER_ROWS]
        if not (intervals := abs(np.diff(ticks))).any():
            return False
        max_distance = MAX_REORDER_ROWS * np.median(intervals[intervals > 0])
        return bool(abs(self._rows.ticks[0] - history.last_tick) <= max_distance)

    def _revise_pending_rows(self, stream: FileStream, is_new: Bools) -> FileStream:
        # Only the latest rows can be revisions, since an earlier one may precede a clock step.
        indices = np.flatnonzero(~is_new & ~self._rows.is_duplicate)
        indices = indices[-len(stream.pending.x) - MAX_REORDER_ROWS :]
        if self._rows.is_resampled:  # The file may start within its first step.
            return stream.revise_pending_rows(self._rows, indices[indices > 0])
        is_known = np.isin(self._keys[indices], stream.history.keys)
        return stream.revise_pending_rows(self._rows, indices[~is_known])

    def _find_duplicate_indices(self, history: RowHistory, is_new: Bools) -> Ints:
        indices = np.flatnonzero(self._rows.is_duplicate)
        if self._first_unread_index is not None:
            return indices[indices >= self._first_unread_index]
        if self._rows.is_resampled or history.overlaps(self._keys):
            return indices[indices > np.flatnonzero(is_new).min(initial=len(is_new))]
        return np.flatnonzero(~is_new)  # These repeat a period, although their values differ.

    def _match_undated_rows(self, stream: FileStream) -> StreamMatch:
        rows, keys, index = self._rows, self._keys, self._first_unread_index
        if index is None:
            index = stream.history.align_undated_rows(rows, keys, stream.is_log)
            if index is None or (index == len(keys) and not stream.is_log):
                return StreamMatch(None, FileStream(), np.ones(len(keys), bool))
        elif 0 < index <= len(keys) and len(stream.history.keys):
            # The last line may have been incomplete.
            history_keys = np.append(stream.history.keys[:-1], keys[index - 1])
            stream = replace(stream, history=replace(stream.history, keys=history_keys))
            if stream.row_count - 1 in stream.pending.numbers:
                stream = stream.revise_pending_rows(rows, np.array([index - 1]))
        is_new = np.arange(len(keys)) >= index
        return StreamMatch(self._name, stream, is_new, is_repeat=0 < len(keys) <= index)
