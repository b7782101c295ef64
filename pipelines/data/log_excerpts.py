"""Reads a text log from a byte offset, so that an append costs the same however long the log is.

An excerpt is a valid table of its own: the log's header, then some lines that were already read,
then the new lines. The earlier lines let the reader infer the format and resample as it would for
the whole log. The caller recognizes their rows, as it does those of a rolling export.
"""

import codecs
import contextlib
import json
import os
import tempfile
import zlib
from collections.abc import Generator, Sequence
from itertools import accumulate, pairwise
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, Self

import numpy as np
from xxhash import xxh3_64_intdigest

from pipelines.data import limits
from pipelines.data.dataset import ReadOptions
from pipelines.data.malformed_rows import parse_skipping_malformed_rows
from pipelines.errors import InputError

if TYPE_CHECKING:
    from pipelines.data.tables.table_columns import TableColumns

_LOG_SUFFIXES = (".csv", ".tsv", ".txt", ".log", ".dat")
CHUNK_BYTES = 2 << 20
"""A log in time order is read in parts of this size, which bounds the reader's memory."""
CONTEXT_BYTES = 128 << 10
"""How much is read again before the new lines. It grows to four times this between trims."""
_PROBE_COUNT = 8
_MAX_CELL_LINES = 100


class LogCursor(NamedTuple):
    """Locates the last excerpt in its log: the lines in `prefix`, then bytes `start` to `end`."""

    prefix: Sequence[Sequence[int]] = ()
    """The header and, in a resampled log, the first row and each sensor's last earlier sample."""
    start: int = 0
    end: int = 0
    omitted_line_count: int = 0
    excerpt_checksum: int = xxh3_64_intdigest(b"")
    file_checksum: int = 0
    """The CRC-32 of all bytes before `end`."""
    modified_ns: int = 0
    date_order: str | None = None
    skipped_checksums: Sequence[int] = ()
    """Of the latest malformed lines, so that a rewritten file's are not counted again."""

    def to_json(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(*json.loads(text))


def is_text_log(path: PurePath) -> bool:
    """Return whether `path` has one of `_LOG_SUFFIXES`, perhaps before a rotation suffix."""
    last_suffix = path.suffix.lower()
    is_rotated = not any(map(str.isalpha, last_suffix))
    suffix = PurePath(path.stem).suffix.lower() if is_rotated else last_suffix
    return suffix in _LOG_SUFFIXES


@contextlib.contextmanager
def write_temporary_table(content: bytes) -> Generator[Path]:
    with tempfile.TemporaryDirectory(prefix="fogward-") as directory:
        (path := Path(directory, "excerpt.csv")).write_bytes(content)
        yield path


class LogExcerptReader:
    def __init__(self, file: BinaryIO, read_options: ReadOptions, channels: Sequence[str]) -> None:
        self._file, self._read_options, self._channels = file, read_options, channels
        self._stat = os.fstat(file.fileno())
        is_utf16 = self._read_range(0, 2) == codecs.BOM_UTF16_LE
        self.newline = b"\n\0" if is_utf16 else b"\n"

    def is_appended(self, cursor: LogCursor) -> bool:
        """Return whether the log still has the bytes that were read up to `cursor`.

        A log that has grown is checked only against the excerpt, and any other change in full.
        """
        if xxh3_64_intdigest(self._read_excerpt(cursor)) != cursor.excerpt_checksum:
            return False
        if self._stat.st_size > cursor.end or self._stat.st_mtime_ns == cursor.modified_ns:
            return True
        checksum = 0
        for start in range(0, cursor.end, CHUNK_BYTES):
            checksum = zlib.crc32(self._read_range(start, start + CHUNK_BYTES), checksum)
        return checksum == cursor.file_checksum

    def find_chunked_start(self) -> LogCursor | None:
        """Return a cursor at the start if the log is large and in time order, judging by samples.

        Any other table must be read whole, since its rows are sorted across all of it.
        """
        if self._stat.st_size <= 2 * CHUNK_BYTES:
            return None
        probe_bytes = CONTEXT_BYTES // 2
        starts = np.linspace(0, self._stat.st_size - probe_bytes, _PROBE_COUNT + 1, dtype=int)
        lines = (
            line + self.newline
            for start in starts.tolist()
            for line in self._read_range(start, start + probe_bytes).split(self.newline)[
                bool(start) : -1
            ]
        )
        try:
            # A line with an unmatched quote is part of a row that a sample may have cut.
            table = self._parse_table(b"".join(line for line in lines if line.count(b'"') % 2 == 0))
            times = table.parse_time_column(self._read_options)
        except InputError:
            return None
        if times is None:
            return LogCursor()
        ticks = np.array_split(times.values.astype(np.int64), min(len(starts), len(times.values)))
        is_ascending = (np.diff([np.median(part) for part in ticks]) > 0).all()
        is_grouped_by_tag = table.long_form and np.mean(np.diff(table.long_form.tags) != 0) < 0.01
        if not is_ascending or is_grouped_by_tag:
            return None
        return LogCursor(date_order=times.date_order)

    def read_next_excerpt(
        self, cursor: LogCursor, is_chunked: bool, complete_lines_only: bool
    ) -> tuple[bytes, LogCursor, bool]:
        """Return the excerpt that extends `cursor`, its own cursor, and whether more follows."""
        end = self._stat.st_size
        if is_chunked:  # An excerpt that cannot be trimmed doubles, which keeps the cost linear.
            end = min(end, cursor.end + max(CHUNK_BYTES, cursor.end - cursor.start))
        limits.check_bytes(end - cursor.start)
        has_more = end < self._stat.st_size
        new_bytes = self._read_range(cursor.end, end)
        if has_more:
            new_bytes = self._drop_partial_row(new_bytes) or new_bytes
        elif complete_lines_only:
            new_bytes = self._drop_partial_line(new_bytes)
        content = self._read_excerpt(cursor) + new_bytes
        next_cursor = cursor._replace(
            end=cursor.end + len(new_bytes),
            excerpt_checksum=xxh3_64_intdigest(content),
            file_checksum=zlib.crc32(new_bytes, cursor.file_checksum),
            modified_ns=self._stat.st_mtime_ns,
        )
        return content, next_cursor, has_more

    def trim_excerpt(
        self, content: bytes, cursor: LogCursor, is_resampled: bool
    ) -> tuple[bytes, LogCursor]:
        """Return the excerpt `content` and its `cursor` with only about `CONTEXT_BYTES` of rows."""
        split_index = content.rfind(self.newline, 0, -CONTEXT_BYTES) + len(self.newline)
        context = content[split_index:]
        # A table that is not resampled needs only its header, which is in its first lines.
        head_end = split_index if is_resampled else min(split_index, 2 * CONTEXT_BYTES)
        head = self._drop_partial_line(content[:head_end])
        table = self._parse_table(head)
        lines = [line + self.newline for line in head.split(self.newline)[:-1]]
        kept_indices = set(range(table.file_rows[0] - 1))
        if is_resampled:
            kept_indices |= {row - 1 for row in _find_seed_rows(table)}
        body_offsets = accumulate(map(len, lines[len(cursor.prefix) :]), initial=cursor.start)
        line_ranges = [*cursor.prefix, *pairwise(body_offsets)]
        prefix = [line_ranges[index] for index in sorted(kept_indices)]
        trimmed = b"".join(lines[index] for index in sorted(kept_indices)) + context
        omitted_line_count = content.count(self.newline, 0, split_index) - len(prefix)
        return trimmed, cursor._replace(
            prefix=prefix,
            start=cursor.end - len(context),
            omitted_line_count=cursor.omitted_line_count + omitted_line_count,
            excerpt_checksum=xxh3_64_intdigest(trimmed),
        )

    def _parse_table(self, content: bytes) -> TableColumns:
        from pipelines.data.tables.table_columns import TableColumns

        def parse_columns(valid_content: bytes) -> TableColumns:
            with write_temporary_table(valid_content) as path:
                return TableColumns(path, self._read_options, self._channels, False)

        return parse_skipping_malformed_rows(content, self.newline, parse_columns)[0]

    def _read_excerpt(self, cursor: LogCursor) -> bytes:
        ranges = *cursor.prefix, (cursor.start, cursor.end)
        return b"".join(self._read_range(*byte_range) for byte_range in ranges)

    def _read_range(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        return self._file.read(end - start)

    def _drop_partial_line(self, content: bytes) -> bytes:
        lines, newline, _ = content.rpartition(self.newline)
        return lines + newline

    def _drop_partial_row(self, content: bytes) -> bytes:
        """Return the complete lines of `content`, without a row whose quoted cell continues."""
        lines = rows = self._drop_partial_line(content)
        for _ in range(_MAX_CELL_LINES):
            if rows.count(b'"') % 2 == 0:
                return rows
            rows = self._drop_partial_line(rows.removesuffix(self.newline))
        return lines


def _find_seed_rows(table: TableColumns) -> set[int]:
    """Return the row numbers that fix each machine's time grid and its sensors' held values."""
    machines = table.cells[table.roles["machine"]] if "machine" in table.roles else None
    rows: set[int] = set()
    for all_cells in table.cells.values():
        for cells in (all_cells, all_cells.dropna()):
            keys = np.zeros(len(cells)) if machines is None else machines[cells.index]
            rows.update(cells.groupby(keys).tail(1).index)
    rows.update(table.file_rows[:1] if machines is None else machines.drop_duplicates().index)
    return set(map(int, rows))
