"""Ingests files from a directory. It polls, which works on network shares, and never writes."""

import contextlib
import fnmatch
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

from fognode.sources.config import TABLE_KEYS, format_source_setting
from fognode.sources.connector import SourceConnector, SourceContext
from fognode.sources.file_offsets import FileStat, detect_renames
from fognode.sources.file_reader import SubprocessFileReader
from fognode.sources.file_tracker import FileRead, FileTracker, ReadOutcome
from fognode.sources.row_counts import DropReason
from pipelines.data import name_matching
from pipelines.data.dataset import ReadOptions
from pipelines.data.directory_reader import (
    COMPRESSED_TABLE_SUFFIXES,
    HIDDEN_PREFIXES,
    RECORDING_SUFFIXES,
)
from pipelines.data.file_rows import FileReadRequest, FileRows
from pipelines.data.log_excerpts import is_text_log
from pipelines.errors import InputError, Message, TooFewRowsError
from pipelines.formatting import format_count

MAX_FILES = 100_000
_DEFAULT_SILENCE_S = 600.0
_POLL_INTERVAL_S = 0.25
_INVALID_FILE_RETRY_DELAY_S = 300.0
_THROTTLE_FACTOR = 4
"""A changing file is not read again for this many times the duration of its last read."""
_MAX_RECENT_FILES = 16
_REORDER_TIMEOUT_S = 2.0
"""How long after a file has settled a window waits for a missing row."""


@dataclass(slots=True)
class _PendingFile:
    stat: FileStat
    changed_at: float
    due_at: float
    """When the complete lines of a log file are read, even if it is still changing."""
    is_growing: bool
    has_partial_line: bool = False
    """Whether parsing failed with the last line included."""
    rejected_stat: FileStat | None = None
    throttled_until: float = 0.0
    retry_unchanged_at: float = 0.0
    """The earliest time of the next read. A change to the file resets it."""


class DirectoryConnector(SourceConnector):
    def __init__(
        self, context: SourceContext, directory: Path, reader: SubprocessFileReader
    ) -> None:
        source, manifest = context.source, context.manifest
        window_s = (manifest.layout.step_s or 0) * manifest.steps
        super().__init__(context, max(_DEFAULT_SILENCE_S, 3 * window_s))
        self._directory, self._reader = directory, reader
        overrides = source.model_dump(include={"period_s", *TABLE_KEYS}, exclude_none=True)
        self._read_options = ReadOptions(**overrides, window=manifest.steps).merge_with_defaults(
            context.read_options
        )
        self._tracker = FileTracker(context)
        self._pending_files: dict[str, _PendingFile] = {}
        self._recent_files: dict[str, None] = {}
        self._directory_mtimes_ns: dict[str, int] = {}
        self._scanned_at = self._scan_duration_s = 0.0

    @property
    def name(self) -> str:
        return f"the folder {self._directory}"

    def _read_until_stopped(self) -> None:
        while not self._stopping.is_set():
            self._poll_directory()
            self._failure = None
            rescan_at = time.monotonic() + max(2.0, 10 * self._scan_duration_s)
            for name in self._list_ready_files():
                while (
                    not self.buffer.wait_for_capacity(_POLL_INTERVAL_S)
                    and not self._stopping.is_set()
                ):
                    pass
                if self._stopping.is_set() or time.monotonic() > rescan_at:
                    break
                if self._process_file(name):
                    break
            else:
                self._stopping.wait(_POLL_INTERVAL_S)

    def _poll_directory(self) -> None:
        """Scan after a directory's mtime changes, and periodically, using under 1% of a core.

        Between scans, only the recently read files are checked.
        """
        elapsed_s = time.monotonic() - self._scanned_at
        if elapsed_s > max(2.0, 200 * self._scan_duration_s) or (
            elapsed_s > 10 * self._scan_duration_s and self._has_directory_changed()
        ):
            cpu_start_s = time.thread_time()
            self._scan_directory()
            self._scanned_at = time.monotonic()
            self._scan_duration_s = time.thread_time() - cpu_start_s
            return
        for name in self._recent_files:
            stat, offset = self._stat_file(name), self._tracker.get_offset(name)
            # A different inode means that the file was rotated, which only a scan handles.
            if stat and (offset is None or offset.stat.inode == stat.inode):
                self._register_change(name, stat)

    def _has_directory_changed(self) -> bool:
        try:
            return any(
                Path(path).stat().st_mtime_ns != mtime_ns
                for path, mtime_ns in self._directory_mtimes_ns.items()
            )
        except OSError:
            return True

    def _scan_directory(self) -> None:
        mtimes_ns: dict[str, int] = {}
        present_names, changed_files, removed_files, known_stat_hashes = set(), {}, {}, set()
        for name, stat in self._walk_directory(str(self._directory), "", mtimes_ns):
            present_names.add(name)
            if len(present_names) > MAX_FILES:
                raise InputError(f"it holds over {MAX_FILES:,} files: move old files out of it")
            offset = self._tracker.get_offset(name)
            if offset:
                known_stat_hashes.add(hash(stat))
            if not (offset and offset.finished and offset.stat.has_same_size_and_mtime(stat)):
                changed_files[name] = stat
            if (
                offset
                and offset.stat.inode != stat.inode
                and not offset.stat.has_same_size_and_mtime(stat)
            ):
                removed_files[name] = offset.stat
        self._directory_mtimes_ns = mtimes_ns
        # A hard link to a known file, or a file that was renamed during the scan, is not new.
        changed_files = {
            name: stat
            for name, stat in changed_files.items()
            if name in self._tracker.names or hash(stat) not in known_stat_hashes
        }
        missing_names = self._tracker.names - present_names
        if added_files := {
            name: stat
            for name, stat in changed_files.items()
            if name in removed_files or name not in self._tracker.names
        }:
            removed_files |= {name: self._tracker.get_stat(name) for name in missing_names}
            self._apply_renames(
                detect_renames(
                    removed_files,
                    {name: stat for name, stat in added_files.items() if _is_valid_utf8(name)},
                )
            )
        for name in (self._pending_files.keys() | self._rejections.keys()) - present_names:
            self._pending_files.pop(name, None)
            self._rejections.pop(name, None)
        for name, stat in changed_files.items():
            self._register_change(name, stat)
        self._evict_missing_files(missing_names, len(present_names))

    def _walk_directory(
        self, path: str, prefix: str, directory_mtimes_ns: dict[str, int]
    ) -> Iterator[tuple[str, FileStat]]:
        directory_mtimes_ns[path] = Path(path).stat().st_mtime_ns
        with os.scandir(path) as entries:
            for entry in entries:
                if entry.name.startswith(HIDDEN_PREFIXES):
                    continue
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    if entry.is_dir(follow_symlinks=False):
                        yield from self._walk_directory(
                            entry.path, f"{prefix}{entry.name}/", directory_mtimes_ns
                        )
                    elif (
                        self._matches_file_pattern(entry.name)
                        and entry.is_file()
                        and not self._is_internal_symlink(entry)
                    ):
                        yield prefix + entry.name, _to_file_stat(entry.stat())

    def _is_internal_symlink(self, entry: os.DirEntry[str]) -> bool:
        """Return whether `entry` links to another file in the directory, as a `latest.csv` does."""
        return entry.is_symlink() and self._directory.resolve() in Path(entry).resolve().parents

    def _matches_file_pattern(self, name: str) -> bool:
        if pattern := self.context.source.files:
            return fnmatch.fnmatchcase(name.lower(), pattern.lower())
        return name.lower().endswith((*RECORDING_SUFFIXES, *COMPRESSED_TABLE_SUFFIXES, ".npz"))

    def _apply_renames(self, previous_names: dict[str, str]) -> None:
        for previous_name in previous_names.values():
            self._pending_files.pop(previous_name, None)
        if previous_names:
            self.buffer.append_segment(self._tracker.rename_files(previous_names))

    def _evict_missing_files(self, missing_names: set[str], present_count: int) -> None:
        """Keep missing files' offsets up to `MAX_FILES`, since a share may be only unmounted."""
        if (excess_count := present_count + len(missing_names) - MAX_FILES) > 0:
            names_by_mtime = sorted(
                missing_names & self._tracker.names,
                key=lambda name: self._tracker.get_stat(name).modified_ns,
            )
            evicted_names = names_by_mtime[: excess_count + MAX_FILES // 20]
            self.buffer.append_segment(self._tracker.forget_files(evicted_names))

    def _register_change(self, name: str, stat: FileStat) -> None:
        now = time.monotonic()
        offset, pending = self._tracker.get_offset(name), self._pending_files.get(name)
        if pending and not pending.stat.has_same_size_and_mtime(stat):
            pending.stat, pending.changed_at, pending.is_growing = stat, now, True
            pending.retry_unchanged_at = 0
        elif not pending and not (
            offset and offset.finished and offset.stat.has_same_size_and_mtime(stat)
        ):
            is_growing = offset is not None and not (
                offset.finished and offset.stat.size >= stat.size
            )
            due_at = now + max(self.context.wait_s, self.context.source.settle_s)
            self._pending_files[name] = _PendingFile(stat, now, due_at, is_growing=is_growing)

    def _list_ready_files(self) -> list[str]:
        now, settle_s = time.monotonic(), self.context.source.settle_s
        ready_files = [
            (
                pending.stat.modified_ns,
                name not in self._tracker.names,  # A rotated log precedes its successor.
                name_matching.get_natural_sort_key(name),
                name,
            )
            for name, pending in self._pending_files.items()
            if now >= max(pending.throttled_until, pending.retry_unchanged_at)
            and (
                now - pending.changed_at >= settle_s
                or (_is_log_file(name) and now >= pending.due_at)
            )
        ]
        return [name for *_, name in sorted(ready_files)]

    def _process_file(self, name: str) -> bool:
        """Read `name`, and return whether the rest of it is to be read before any other file."""
        pending, started_at = self._pending_files[name], time.monotonic()
        stat = self._stat_file(name)
        if stat is None or stat.inode != pending.stat.inode:
            del self._pending_files[name]
            self._scanned_at = 0  # It may have been renamed, which only a scan detects.
            return False
        self._register_change(name, stat)
        unchanged_s, settle_s = started_at - pending.changed_at, self.context.source.settle_s
        if unchanged_s < settle_s and not _is_log_file(name):
            return False
        # A logger may pause for a long time in the middle of a line.
        may_be_partial = _is_log_file(name) and (pending.is_growing or pending.has_partial_line)
        min_unchanged_s = self.silence_s / 2 if may_be_partial else settle_s
        is_complete = unchanged_s >= min_unchanged_s
        reorder_timeout_s = settle_s + _REORDER_TIMEOUT_S
        retry_at = pending.changed_at + min_unchanged_s
        if is_complete:
            retry_at = started_at + _INVALID_FILE_RETRY_DELAY_S
        self._track_recent_file(name)
        try:
            rows = self._read_rows(name, is_complete)
            final_stat = self._stat_file(name)
            if (
                final_stat is None
                or final_stat.inode != stat.inode
                or (is_complete and final_stat != stat)
            ):
                return False
            is_final = unchanged_s >= reorder_timeout_s and not rows.has_more
            read = FileRead(name, stat, rows, is_complete, unchanged_s >= settle_s, is_final)
            offset = self._tracker.get_offset(name)
            outcome = self._tracker.add_read(read)
        except InputError as error:
            if is_complete and _is_log_file(name) and not may_be_partial:
                pending.has_partial_line = True
                return False
            if not is_complete and isinstance(error, TooFewRowsError):
                self._silence_hint = f"{name}: {error.message.render(format_source_setting)}"
            elif pending.rejected_stat != stat:
                pending.rejected_stat = stat
                self._record_rejection(name, error.message, 2 * settle_s)
        else:
            if outcome is None:
                retry_at = pending.changed_at + settle_s
            else:
                if outcome.is_repeat and not (offset and offset.stat.has_same_size_and_mtime(stat)):
                    self._silence_hint = f"{name} has no rows that were not read before"
                self._enqueue_outcome(name, outcome, rows)
                if rows.has_more:
                    return True
                if outcome.is_too_short and is_complete:
                    if _is_log_file(name) and not may_be_partial:  # It may have just been created.
                        pending.has_partial_line = True
                        return False
                    self._record_rejection(name, self._format_short_file_error(), 2 * settle_s)
                if outcome.has_deferred_windows:
                    retry_at = min(retry_at, pending.changed_at + reorder_timeout_s)
                elif is_complete:
                    del self._pending_files[name]
                    return False
        now = time.monotonic()
        pending.throttled_until = now + _THROTTLE_FACTOR * (now - started_at)
        pending.retry_unchanged_at, pending.due_at = retry_at, now + self.context.wait_s
        return False

    def _read_rows(self, name: str, is_complete: bool) -> FileRows:
        if not _is_valid_utf8(name):
            raise InputError("its name is not UTF-8. Rename it.")
        request = FileReadRequest(
            path=self._directory / name,
            read_options=self._read_options,
            channels=self.context.manifest.channels,
            machine=self.context.source.machine or self.context.machine,
            allow_other_machines=self.context.source.machine is not None,
            complete_lines_only=not is_complete,
            cursor=self._tracker.get_cursor(name),
        )
        rows = self._reader.read_file(request)
        if self._tracker.needs_whole_file(name, rows):
            return self._reader.read_file(request.model_copy(update={"allow_chunks": False}))
        return rows

    def _enqueue_outcome(self, name: str, outcome: ReadOutcome, rows: FileRows) -> None:
        dropped_counts = outcome.segment.get_row_counts(0)
        if not (outcome.rejection or rows.malformed_error_json) and (
            len(outcome.segment.x) or self._pending_files[name].rejected_stat
        ):
            self._rejections.pop(name, None)
        if len(outcome.segment.x) and not outcome.is_repeat:
            self._record_running_rows()
        elif not len(outcome.segment.x) and dropped_counts[DropReason.INCOMPLETE_WINDOW]:
            self._silence_hint = f"{name}: {self._format_short_file_error()}"
        if len(outcome.stopped_rows) and not outcome.is_repeat:
            self._record_stopped_rows(outcome.stopped_rows)
        if outcome.rejection:
            self._record_rejection(name, outcome.rejection)
        elif rows.malformed_count:
            skipped_text = format_count(rows.malformed_count, "malformed row")
            cause = Message.from_json(rows.malformed_error_json)
            self._record_rejection(name, Message(t"skipped {skipped_text}; {cause}"))
        self.buffer.append_segment(outcome.segment)
        self.context.wake_worker()

    def _format_short_file_error(self) -> str:
        return (
            f"a window needs {self.context.manifest.steps:,} rows with no gap and no group change "
            "between them. Provide more rows."
        )

    def _track_recent_file(self, name: str) -> None:
        self._recent_files.pop(name, None)
        self._recent_files[name] = None
        if len(self._recent_files) > _MAX_RECENT_FILES:
            del self._recent_files[next(iter(self._recent_files))]

    def _stat_file(self, name: str) -> FileStat | None:
        try:
            return _to_file_stat((self._directory / name).stat())
        except OSError:
            return None


def _to_file_stat(stat_result: os.stat_result) -> FileStat:
    return FileStat(stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ino)


def _is_log_file(name: str) -> bool:
    return is_text_log(PurePath(name))


def _is_valid_utf8(name: str) -> bool:
    return not re.search(r"[\ud800-\udfff]", name)
