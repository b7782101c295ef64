"""Reads the rows of one watched file for one machine: all of them, or an excerpt of a log."""

import contextlib
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from pipelines.arrays import Bools, Floats, Ints
from pipelines.data import clock_steps, log_excerpts, name_matching, windowing
from pipelines.data.dataset import ReadOptions
from pipelines.data.dataset_builder import get_records_per_window, select_channels
from pipelines.data.directory_reader import read_file
from pipelines.data.log_excerpts import LogCursor, LogExcerptReader
from pipelines.data.malformed_rows import SkippedLines, parse_skipping_malformed_rows
from pipelines.errors import InputError, MalformedRowsError, Message, TooFewRowsError

_MAX_SKIPPED_CHECKSUMS = 200


class FileReadRequest(BaseModel):
    path: Path
    read_options: ReadOptions
    channels: tuple[str, ...]
    machine: str
    """The machine whose rows to select, if the file has a machine column."""
    allow_other_machines: bool
    """If true, a file with only other machines' rows yields no rows instead of an error."""
    complete_lines_only: bool
    cursor: str = ""
    """The `FileRows.next_cursor` of the previous read of this file."""
    allow_chunks: bool = True
    """If false, a file that does not continue `cursor` is read whole, however large."""


class FileRows(NamedTuple):
    """Each array has one entry per record: a row or, in an array file, a complete window.

    Records are in file order, unless the file is shuffled or newest first. They are then sorted.
    """

    x: Floats
    """float32, with shape (rows, channels) or (windows, channels, steps)."""
    ticks: Ints
    """Times in microseconds, or zeros unless `has_times`."""
    groups: Ints
    """Codes that are valid only within this read."""
    breaks: Bools
    stopped: Bools
    is_duplicate: Bools
    """True for a row that repeats an earlier row of this read."""
    has_times: bool
    has_dates: bool
    has_groups: bool
    is_resampled: bool
    is_sorted: bool
    """Whether the records were sorted, so that their indices are not stable across reads."""
    remainder_count: int
    """The rows of a signal that follow its last complete window."""
    is_appended: bool = False
    """Whether the bytes up to the request's `cursor` are unchanged."""
    has_more: bool = False
    """Whether the read stopped before the end of the file."""
    cursor: str = ""
    """A `LogCursor` from which a read yields these rows again, or "" if this is not a text log."""
    next_cursor: str = ""
    trimmed_count: int = 0
    """How many fewer of these rows a read from `next_cursor` yields."""
    malformed_count: int = 0
    """How many malformed rows were skipped that no read up to the request's `cursor` skipped."""
    malformed_error_json: str = ""
    """The `Message` of a skipped row, new or not, or "" if none was skipped."""


def format_machine_mismatch(machines: Sequence[str], expected_machine: str) -> str:
    return (
        f"its rows are of {name_matching.format_list(machines)}, not of {expected_machine!r}. "
        "Select a machine with `machine`."
    )


def read_file_rows(request: FileReadRequest) -> FileRows:
    try:
        if log_excerpts.is_text_log(request.path):
            return _read_log_rows(request)
        return _read_rows(request.path, request)[0]
    except ModuleNotFoundError as error:
        raise InputError(
            f"reading the file requires {error.name}. In Fogward's checkout on this host, run: "
            "pip install '.[files]'"
        ) from error
    except OSError as error:
        raise InputError(f"the file cannot be read ({error.strerror or error}).") from error
    except InputError:
        raise
    except Exception as error:  # A reader failure on one file must not block the other files.
        raise InputError(f"the file cannot be read ({error!r}).") from error


def _read_log_rows(request: FileReadRequest) -> FileRows:
    with request.path.open("rb") as file:
        reader = LogExcerptReader(file, request.read_options, request.channels)
        previous = LogCursor.from_json(request.cursor) if request.cursor else None
        is_appended = previous is not None and reader.is_appended(previous)
        known_checksums = previous.skipped_checksums if previous else ()
        if not is_appended:
            previous = reader.find_chunked_start() if request.allow_chunks else None
        content, cursor, has_more = reader.read_next_excerpt(
            previous or LogCursor(), previous is not None, request.complete_lines_only
        )
        needs_trim = cursor.end - cursor.start > 4 * log_excerpts.CONTEXT_BYTES
        table, skipped = None, SkippedLines({}, None)
        if not (needs_trim or cursor.start or has_more):
            with contextlib.suppress(MalformedRowsError):
                table = _read_rows(request.path, request)
        if table is None:
            table, skipped = _read_excerpt_rows(content, reader.newline, cursor, request)
        rows, date_order = table
        checksums = {end: zlib.crc32(line) for end, line in skipped.lines_by_end_offset.items()}
        old_size = len(content) - cursor.end + previous.end if previous and is_appended else None
        malformed_count = _count_new_lines(checksums, known_checksums, old_size)
        cursor = next_cursor = cursor._replace(
            date_order=date_order,
            skipped_checksums=list(checksums.values())[-_MAX_SKIPPED_CHECKSUMS:],
        )
        trimmed_count = 0
        # A table that the trimmed excerpt does not reproduce keeps all of its lines.
        with contextlib.suppress(InputError):
            if needs_trim and not rows.is_sorted:
                content, trimmed_cursor = reader.trim_excerpt(content, cursor, rows.is_resampled)
                (trimmed_rows, _), _ = _read_excerpt_rows(
                    content, reader.newline, trimmed_cursor, request
                )
                if _has_same_last_row(rows, trimmed_rows):
                    next_cursor, trimmed_count = trimmed_cursor, len(rows.x) - len(trimmed_rows.x)
    return rows._replace(
        is_appended=is_appended,
        has_more=has_more,
        cursor=cursor.to_json(),
        next_cursor=next_cursor.to_json(),
        trimmed_count=trimmed_count,
        malformed_count=malformed_count,
        malformed_error_json=skipped.error.message.to_json() if skipped.error else "",
    )


def _count_new_lines(
    checksums_by_end: Mapping[int, int], known_checksums: Sequence[int], old_size: int | None
) -> int:
    """Return how many skipped lines are new. `old_size` is None unless the log was appended to.

    A line before `old_size` is new if the previous read took it for a footer.
    """
    if old_size is None:
        return sum(checksum not in known_checksums for checksum in checksums_by_end.values())
    knows_all = len(known_checksums) < _MAX_SKIPPED_CHECKSUMS
    return sum(
        end > old_size or (knows_all and checksum not in known_checksums)
        for end, checksum in checksums_by_end.items()
    )


def _read_excerpt_rows(
    content: bytes, newline: bytes, cursor: LogCursor, request: FileReadRequest
) -> tuple[tuple[FileRows, str | None], SkippedLines]:
    """Return `_read_rows` of the excerpt `content`, and the malformed lines that were skipped.

    An error gives the log's own row number.
    """
    date_order = request.read_options.date_order or cursor.date_order
    excerpt_request = request.model_copy(
        update={
            "read_options": request.read_options.model_copy(update={"date_order": date_order}),
            "complete_lines_only": False,
            "allow_other_machines": request.allow_other_machines or bool(cursor.start),
        }
    )

    def renumber_row(match: re.Match[str]) -> str:
        return f"{int(match[0].replace(',', '')) + cursor.omitted_line_count:,}"

    def renumber_error(error: InputError) -> InputError:
        message_json = re.sub(r"(?<=\brow )\d+(?:,\d{3})*", renumber_row, _merge_text(error))
        return InputError(Message.from_json(message_json))

    def parse_rows(valid_content: bytes) -> tuple[FileRows, str | None]:
        with log_excerpts.write_temporary_table(valid_content) as path:
            return _read_rows(path, excerpt_request)

    try:
        table, skipped = parse_skipping_malformed_rows(content, newline, parse_rows)
    except TooFewRowsError:
        raise
    except InputError as error:
        raise renumber_error(error) from error
    return table, skipped._replace(error=skipped.error and renumber_error(skipped.error))


def _merge_text(error: InputError) -> str:
    """Return the JSON of the message of `error`, with adjacent pieces of text joined."""
    return error.message.to_json().replace('row ", "', "row ")


def _has_same_last_row(rows: FileRows, other: FileRows) -> bool:
    """Return whether both end in the same row, or `other` has only other machines' rows."""
    return not len(other.x) or (
        len(other.x) <= len(rows.x)
        and (rows.ticks[-1], rows.stopped[-1]) == (other.ticks[-1], other.stopped[-1])
        and np.array_equal(rows.x[-1], other.x[-1], equal_nan=True)
    )


def _read_rows(path: Path, request: FileReadRequest) -> tuple[FileRows, str | None]:
    """Return the rows of the whole file at `path`, and the order of its dates' fields."""
    records = read_file(path, request.read_options, request.channels, request.complete_lines_only)
    x, _ = select_channels(records, request.channels)
    steps = get_records_per_window(records)
    zeros, has_dates = np.zeros(len(x), np.int64), records.time is not None and records.has_dates
    ticks = zeros if records.time is None else records.time.astype("M8[us]").astype(np.int64)
    groups = zeros if records.group is None else records.group
    indices = np.arange(len(x))
    if records.machine:
        machines = records.machine.names
        machine_index = name_matching.find_name_index(request.machine, machines)
        if machine_index is None and not request.allow_other_machines:
            raise InputError(format_machine_mismatch(machines, request.machine))
        indices = indices[records.machine.codes == machine_index]
    is_duplicate = np.zeros(len(x), bool)
    if has_dates and x.ndim == 2:
        originals = clock_steps.find_original_rows(groups[indices], ticks[indices], x[indices])
        is_duplicate[indices] = originals != np.arange(len(indices))
    intervals = np.diff(ticks[indices])
    if is_sorted := bool(has_dates and 2 * (intervals < 0).sum() > (intervals > 0).sum()):
        time = ticks[indices].astype("M8[us]")
        indices = indices[
            windowing.sort_by_time(zeros[indices], groups[indices], time, True, steps)[0]
        ]
    is_resampled = x.ndim == 2 and records.time is not None and records.breaks is not None
    breaks = np.zeros(len(x), bool) if records.breaks is None else records.breaks.copy()
    breaks[indices[:1]] = False  # Whether the first row continues another file is decided later.
    stopped = np.zeros(len(x), bool) if records.stopped is None else records.stopped
    selection = indices if is_sorted or len(indices) < len(x) else slice(None)
    rows = FileRows(
        np.ascontiguousarray(x[selection]),
        ticks[selection],
        groups[selection],
        breaks[selection],
        stopped[selection],
        is_duplicate[selection],
        has_times=records.time is not None,
        has_dates=has_dates,
        has_groups=records.group is not None,
        is_resampled=is_resampled,
        is_sorted=is_sorted,
        remainder_count=records.remainder_count,
    )
    return rows, records.read_options.date_order
