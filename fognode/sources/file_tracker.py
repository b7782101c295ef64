"""Holds the offsets of a directory's files, and turns each read of a file into a buffer segment."""

import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import PurePath

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from fognode.sources.connector import SourceContext
from fognode.sources.file_offsets import FileOffset, FileStat, FileState, WindowOffset
from fognode.sources.file_stream import FileStream, WindowCut
from fognode.sources.row_counts import RECEIVED, DropReason, RowCounts
from fognode.sources.row_history import Keys, RowHistory, compute_file_keys
from fognode.sources.spool import Offsets
from fognode.sources.stream_matching import StreamMatcher
from fognode.sources.window_buffer import BufferSegment
from fognode.sources.window_offset_migration import count_processed_rows
from pipelines.arrays import Floats, Ints
from pipelines.data import windowing
from pipelines.data.file_rows import FileRows
from pipelines.errors import InputError

MAX_ACTIVE_FILES = 16
"""The most recently read files, whose incomplete windows can still be filled."""


@dataclass(frozen=True)
class FileRead:
    name: str
    stat: FileStat
    rows: FileRows
    is_complete: bool
    """Whether the last line was read even if it has no line ending."""
    is_settled: bool
    """Whether the file has stopped changing."""
    is_final: bool
    """Whether it has stopped for so long that no late row is expected."""


@dataclass(frozen=True)
class ReadOutcome:
    segment: BufferSegment
    stopped_rows: Floats
    """The new stopped rows after the last running one."""
    is_repeat: bool
    """Whether the file has rows, and all were seen before."""
    has_deferred_windows: bool
    rejection: str
    """Why the file's rows are not predicted, or ""."""
    is_too_short: bool = False


class _ReadProgress:
    """The offsets and row counts to commit once some of the windows of a read are in tasks.

    It may stay in the buffer for long, so it keeps nothing of the rows that were read before.
    """

    def __init__(
        self,
        cut: WindowCut,
        offset_key: str,
        stat: FileStat,
        initial_state: FileState,
        keys: Keys,
        final_offsets: Offsets,
        initial_counts: RowCounts,
        duplicate_indices: Ints,
    ) -> None:
        self._cut, self._offset_key, self._stat = cut, offset_key, stat
        self._initial_state, self._final_offsets = initial_state, final_offsets
        self._initial_counts, self._duplicate_indices = initial_counts, duplicate_indices
        self._first_index = cut.get_first_unseen_index(0)
        self._hasher = xxh3_64(keys[: self._first_index].data)
        self._later_keys = keys[self._first_index :].copy()

    def get_offsets(self, window_count: int) -> Offsets:
        if window_count == self._cut.window_count:
            return self._final_offsets
        row_count, hasher = self._cut.get_first_unseen_index(window_count), self._hasher.copy()
        hasher.update(self._later_keys[: row_count - self._first_index].data)
        state = replace(
            self._initial_state,
            row_count=row_count,
            checksum=hasher.intdigest(),
            stream=self._cut.get_stream(window_count),
        )
        offset = FileOffset.from_state(self._stat, False, state, is_active=True)
        return {**self._final_offsets, self._offset_key: offset.to_bytes()}

    def get_row_counts(self, window_count: int) -> RowCounts:
        counts = self._initial_counts + self._cut.get_row_counts(window_count)
        if len(self._duplicate_indices):
            end = self._cut.get_first_unseen_index(window_count)
            row_count = int((self._duplicate_indices < end).sum()) * self._cut.rows_per_record
            counts.update({RECEIVED: row_count, DropReason.DUPLICATE: row_count})
        return counts


class FileTracker:
    """Offsets are as they will be once the source's buffer is consumed."""

    def __init__(self, context: SourceContext) -> None:
        self._key_prefix = f"{context.role}/file/"
        self._steps, self._step_s = context.manifest.steps, context.manifest.layout.step_s
        self._channel_checksum = xxh3_64_intdigest(repr([*context.manifest.channels]).encode())
        self._offsets = context.spool.get_offsets_with_prefix(self._key_prefix)
        self.names = self._offsets.keys()
        offsets = {name: FileOffset.from_bytes(data) for name, data in self._offsets.items()}
        self._active_states = {
            name: state
            for name, offset in sorted(offsets.items(), key=lambda item: item[1].stat.modified_ns)
            if offset.is_active and isinstance(state := offset.parse_state(), FileState)
        }
        """Least recently read first."""

    def get_offset(self, name: str) -> FileOffset | None:
        return FileOffset.from_bytes(self._offsets[name]) if name in self._offsets else None

    def get_stat(self, name: str) -> FileStat:
        return FileOffset.from_bytes(self._offsets[name]).stat

    def get_cursor(self, name: str) -> str:
        state = self._get_state(name)
        return state.cursor if isinstance(state, FileState) else ""

    def needs_whole_file(self, name: str, rows: FileRows) -> bool:
        """Return whether rows that were seen before may follow `rows`, the file's first chunk."""
        if not rows.has_more or rows.is_appended:
            return False
        state = self._get_state(name)
        if not rows.has_dates or not len(rows.ticks) or isinstance(state, WindowOffset):
            return state is not None
        states = *self._active_states.values(), state or FileState()
        return any(rows.ticks[0] <= other.stream.history.max_tick for other in states)

    def rename_files(self, previous_names: dict[str, str]) -> BufferSegment:
        """Move offsets to the new names. Each file is read again, to verify that it is the same."""
        offsets: dict[str, FileOffset | None] = dict.fromkeys(previous_names.values())
        states = {}
        for name, previous_name in previous_names.items():
            offset = FileOffset.from_bytes(self._offsets[previous_name])._replace(finished=False)
            if state := self._active_states.pop(previous_name, None):
                if PurePath(name).parent == PurePath(previous_name).parent:  # A rotation.
                    state = replace(state, stream=replace(state.stream, is_log=True))
                states[name] = state
                offset = FileOffset.from_state(offset.stat, False, state, is_active=True)
            offsets[name] = offset
        counts = self._discard_active_states(previous_names)
        self._active_states |= states
        return BufferSegment.from_offsets(self._store_offsets(offsets), counts)

    def forget_files(self, names: list[str]) -> BufferSegment:
        counts = self._discard_active_states(names)
        return BufferSegment.from_offsets(self._store_offsets(dict.fromkeys(names)), counts)

    def add_read(self, read: FileRead) -> ReadOutcome | None:
        """Record `read`, or return None if it must be repeated once the file has settled.

        Raise `InputError`, and record nothing, if a new recording has the wrong sampling interval.
        """
        name, rows, keys = read.name, read.rows, compute_file_keys(read.rows)
        state = self._get_state(name)
        if isinstance(state, WindowOffset):
            state = self._migrate_offset(state, read, keys)
        first_unread_index = _find_first_unread_index(state, rows, keys) if state else None
        may_be_partial = first_unread_index is None and not read.is_settled
        if state and may_be_partial and _ends_early(state, rows, keys):
            return None
        match = StreamMatcher(name, rows, keys, first_unread_index).match_stream(
            state.stream if state else None,
            {
                other: self._adapt_state(active).stream
                for other, active in self._active_states.items()
            },
        )
        stream = match.stream
        if match.owner_name and match.is_new.any():
            has_changed = not self.get_stat(match.owner_name).has_same_size_and_mtime(read.stat)
            stream = replace(stream, is_log=stream.is_log or has_changed)
        cut = WindowCut(stream, rows, keys, match.is_new, self._steps, read.is_final)
        rejection = self._check_sampling_interval(cut, rows, stream)

        offsets, counts = self._release_streams(name, match.owner_name)
        counts.update(dict.fromkeys([RECEIVED, DropReason.LATE], match.late_count))
        counts.update(dict.fromkeys([RECEIVED, DropReason.INVALID], rows.malformed_count))
        if match.owner_name is None:
            counts.update(
                dict.fromkeys([RECEIVED, DropReason.INCOMPLETE_WINDOW], rows.remainder_count)
            )
        final_state = FileState(
            rows.next_cursor,
            max(len(keys), first_unread_index or 0) - rows.trimmed_count,
            xxh3_64_intdigest(keys.data),
            self._channel_checksum,
            cut.get_stream(cut.window_count),
        )
        finished = read.is_complete and not (rows.has_more or cut.has_deferred_windows)
        final_offset = FileOffset.from_state(read.stat, finished, final_state, match.is_active)
        offsets = {**offsets, **self._store_offsets({name: final_offset})}
        if match.is_active:
            self._active_states[name] = final_state

        progress = _ReadProgress(
            cut,
            self._key_prefix + name,
            read.stat,
            FileState(rows.cursor, channel_checksum=self._channel_checksum),
            keys,
            offsets,
            counts,
            match.duplicate_indices,
        )
        if rejection or not cut.window_count:
            counts = progress.get_row_counts(cut.window_count)
            counts[DropReason.WRONG_RATE] = cut.window_count * self._steps
            segment = BufferSegment.from_offsets(offsets, counts)
        else:
            first_s, last_s = cut.window_ticks[:, [0, -1]].T / (1e6 if rows.has_dates else np.nan)
            segment = BufferSegment(
                cut.extract_windows(),
                first_s,
                last_s,
                time.monotonic(),
                progress.get_offsets,
                progress.get_row_counts,
                name,
                stream.window_count if match.owner_name == name else 0,
            )
        has_windows = final_state.stream.window_count or cut.has_deferred_windows
        return ReadOutcome(
            segment,
            cut.get_last_stopped_rows(),
            match.is_repeat,
            cut.has_deferred_windows,
            rejection,
            is_too_short=len(keys) > 0 and not (has_windows or rows.stopped.any()),
        )

    def _get_state(self, name: str) -> FileState | WindowOffset | None:
        offset = self.get_offset(name)
        state = self._active_states.get(name) or (offset.parse_state() if offset else None)
        return self._adapt_state(state) if isinstance(state, FileState) else state

    def _adapt_state(self, state: FileState) -> FileState:
        """Return `state`, without its pending rows if they have an earlier bundle's channels."""
        if state.channel_checksum == self._channel_checksum:
            return state
        return replace(state, stream=state.stream.drop_pending_rows()[0])

    def _migrate_offset(self, offset: WindowOffset, read: FileRead, keys: Keys) -> FileState:
        has_grown = read.stat.size > self.get_stat(read.name).size
        row_count = count_processed_rows(offset, read.rows, keys, self._steps, has_grown)
        history = RowHistory().add_rows(keys[:row_count], read.rows.ticks[:row_count])
        stream = FileStream(history, row_count=row_count, window_count=offset.window_count)
        checksum = xxh3_64_intdigest(keys[:row_count].data)
        return FileState("", row_count, checksum, self._channel_checksum, stream)

    def _check_sampling_interval(self, cut: WindowCut, rows: FileRows, stream: FileStream) -> str:
        """Return why the windows of `cut` are unusable, or "". Raise that if they are the first."""
        try:
            if rows.has_times and cut.window_ticks.size > cut.window_count:
                windowing.measure_step_s(cut.window_ticks.astype("M8[us]"), self._step_s)
        except InputError as error:
            if not stream.window_count:
                raise
            return error.message
        return ""

    def _release_streams(self, name: str, owner_name: str | None) -> tuple[Offsets, RowCounts]:
        """Deactivate the streams that `name` takes over from `owner_name`, replaces or evicts.

        Return the changed offsets, and the pending rows that are dropped.
        """
        other_names = [other for other in self._active_states if other not in (name, owner_name)]
        released_names = {name, owner_name, *other_names[: -(MAX_ACTIVE_FILES - 1)]}
        offsets, counts = {}, Counter[str]()
        for released_name in self._active_states.keys() & released_names:
            state = self._active_states.pop(released_name)
            stream, pending_counts = state.stream.drop_pending_rows()
            if released_name != owner_name or state.channel_checksum != self._channel_checksum:
                counts += pending_counts
            if released_name != name:
                state = replace(state, stream=replace(stream, history=stream.history.compact()))
                stat, finished, _ = FileOffset.from_bytes(self._offsets[released_name])
                offsets[released_name] = FileOffset.from_state(stat, finished, state, False)
        return self._store_offsets(dict(offsets)), counts

    def _discard_active_states(self, names: Iterable[str]) -> RowCounts:
        states = (self._active_states.pop(name, FileState()) for name in names)
        return sum((state.stream.drop_pending_rows()[1] for state in states), Counter[str]())

    def _store_offsets(self, offsets: dict[str, FileOffset | None]) -> Offsets:
        """Apply `offsets`, in which None deletes a file, and return them for the spool."""
        for name, offset in offsets.items():
            if offset:
                self._offsets[name] = offset.to_bytes()
            else:
                del self._offsets[name]
        return {self._key_prefix + name: self._offsets.get(name) for name in offsets}


def _find_first_unread_index(state: FileState, rows: FileRows, keys: Keys) -> int | None:
    """Return how many of `rows` were read before, or None unless the file has only grown."""
    if rows.is_appended and not rows.is_sorted:
        return state.row_count
    is_prefix = xxh3_64_intdigest(keys[: state.row_count].data) == state.checksum
    return state.row_count if is_prefix and state.row_count else None


def _ends_early(state: FileState, rows: FileRows, keys: Keys) -> bool:
    """Return whether `rows` end before those of `state`, as while a file is being rewritten."""
    history = state.stream.history
    return (
        rows.has_dates
        and bool((rows.ticks[-1:] <= history.last_tick).all())
        and not np.isin(history.keys[-1:], keys).any()
    )
