"""Parses a text log without its malformed rows, so that they do not block the rows after them."""

from collections.abc import Callable
from typing import NamedTuple

from pipelines.errors import InputError, MalformedRowsError

MAX_MALFORMED_FRACTION = 0.1
"""With more malformed lines than this, a setting is probably wrong, and the table is rejected."""
_MAX_PARSE_COUNT = 16


class SkippedLines(NamedTuple):
    lines_by_end_offset: dict[int, bytes]
    error: InputError | None
    """Why one of them was skipped."""


def parse_skipping_malformed_rows[T](
    content: bytes, newline: bytes, parse: Callable[[bytes], T]
) -> tuple[T, SkippedLines]:
    """Return `parse(content)` with each malformed line left blank, which keeps the row numbers.

    A last line without `newline` may be incomplete, and is never skipped.
    """
    errors: list[MalformedRowsError] = []
    lines: list[bytes] = []
    skipped_indices: set[int] = set()
    while True:
        try:
            result = parse(content)
            break
        except MalformedRowsError as error:
            errors.append(error)
            lines = lines or content.split(newline)
            indices = _select_skippable_indices(lines, skipped_indices, error)
            skipped_indices |= indices
            max_count = max(1, MAX_MALFORMED_FRACTION * len(lines))
            if not indices or len(skipped_indices) > max_count or len(errors) == _MAX_PARSE_COUNT:
                raise
            content = newline.join(
                b"" if index in skipped_indices else line for index, line in enumerate(lines)
            )
    lines_by_end_offset, offset = {}, 0
    for index, line in enumerate(lines):
        offset += len(line) + len(newline)
        if index in skipped_indices:
            lines_by_end_offset[offset] = line
    return result, SkippedLines(lines_by_end_offset, errors[-1] if errors else None)


def _select_skippable_indices(
    lines: list[bytes], skipped_indices: set[int], error: MalformedRowsError
) -> set[int]:
    """Return the line indices of `error.rows`, up to a quoted cell of several lines.

    After such a cell, a row's number is no longer its line's.
    """
    last_index = next(
        (
            index
            for index, line in enumerate(lines[:-1])
            if line.count(b'"') % 2 and index not in skipped_indices
        ),
        len(lines) - 2,
    )
    return {row - 1 for row in error.rows if row - 1 <= last_index} - skipped_indices
