"""Splits text into cells, at the delimiter or the runs of spaces that its data rows use."""

import array
import csv
import io
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from pipelines.data import limits
from pipelines.data.tables.header_detection import (
    HEAD_ROWS,
    TableHeader,
    find_header,
    is_number_or_date,
)
from pipelines.data.tables.time_notations import DATE_PATTERN
from pipelines.errors import InputError, MalformedRowsError

type RaggedRows = dict[int, list[str]]
"""The cells of each row that is not as wide as the others, by spreadsheet row number."""

_SPACED_TIMESTAMP_REGEX = re.compile(
    rf"(?<!\S)(?:{DATE_PATTERN}|\d\d? \d\d? \d{{4}}) "
    r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?:Z|[-+][\d:]+| [AaPp][Mm])?(?!\S)"
)
_SAMPLE_LINE_COUNT = 30
_MAX_RAGGED_CELLS = 500_000
"""Bounds the rows of another width, which are parsed one by one as Python objects."""


def parse_delimited_text(
    text: str, expected_names: Sequence[str]
) -> tuple[pd.DataFrame, TableHeader, RaggedRows]:
    """Return the data rows of `text` as strings indexed by row number, the header, and the rest."""
    delimiter = _detect_delimiter(_get_leading_lines(text))
    if delimiter == " ":
        text, delimiter = _normalize_spaces(text, expected_names)
    lines = _get_leading_lines(text)
    header, header_line_count = _parse_header(lines, delimiter, expected_names)
    names = header.names or []
    if any(names[header.column_count :]) and "" in names[1 : header.column_count]:
        raise InputError(
            f"the header has {len(names)} cells, some of them empty, and the rows have "
            f"{header.column_count}. Use exactly one delimiter between two names."
        )
    limits.check_shape(text.count("\n"), header.column_count)
    text = text[sum(map(len, lines[:header_line_count])) :]
    if f'{delimiter} "' in "".join(lines):
        text = text.replace(f'{delimiter} "', f'{delimiter}"')
    frame, ragged_rows = _parse_rows(text, delimiter, header)
    return frame, header, ragged_rows


def _get_leading_lines(text: str) -> list[str]:
    return [line[0] for line in itertools.islice(re.finditer(r".*\n|.+", text), HEAD_ROWS)]


def _parse_header(
    lines: Sequence[str], delimiter: str, expected_names: Sequence[str]
) -> tuple[TableHeader, int]:
    """Return the header, and the number of lines above the data."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        rows, end_lines = zip(([], 0), *((row, reader.line_num) for row in reader), strict=True)
    except csv.Error as error:
        raise InputError(f"row {reader.line_num} is not valid CSV ({error}).") from error
    header = find_header(rows[1:], expected_names)
    return header, end_lines[header.rows_above_data]


def _detect_delimiter(lines: Sequence[str]) -> str:
    """Return the delimiter of the last of `lines` that have digits, or a space for whitespace."""
    nonblank_lines = [line for line in lines if line.strip(' \t\n,;|"')]
    data_lines = [line for line in nonblank_lines if re.match(r"(?!#)\D*\d", line)]
    data_lines = data_lines or nonblank_lines
    sample = data_lines[len(data_lines) // 2 :][-_SAMPLE_LINE_COUNT:]
    candidates = [
        delimiter
        for delimiter in "\t;|,"
        if 2 * sum(delimiter in line for line in sample) > len(sample)
    ]
    if candidates in ([], [","]) and 2 * sum(map(_is_space_separated, sample)) > len(sample):
        comma_count = sample[-1].count(",")
        has_comma_header = comma_count and any(
            line.count(",") == comma_count and not _is_space_separated(line)
            for line in nonblank_lines[:_SAMPLE_LINE_COUNT]
        )
        return "," if has_comma_header else " "
    if len(candidates) < 2:
        return (*candidates, ",")[0]
    import clevercsv

    rows = [line for line in nonblank_lines if candidates[0] in line]
    sample_text = "".join([*rows[:4], *rows[4:][-8:]])[:20_000]
    dialect = clevercsv.Detector().detect(sample_text, delimiters=candidates)
    return dialect.delimiter if dialect and dialect.delimiter else candidates[0]


def _is_space_separated(line: str) -> bool:
    """Return whether `line` has several words, with a number, and commas only within numbers."""
    words = _SPACED_TIMESTAMP_REGEX.sub("0", re.sub(r'"[^"]*"', "text", line)).split()
    return (
        len(words) > 1
        and any(map(is_number_or_date, words))
        and all(re.fullmatch(r"[^,]*|[-+]?\d+,\d+(?:[eE][-+]?\d+)?", word) for word in words)
    )


def _normalize_spaces(text: str, expected_names: Sequence[str]) -> tuple[str, str]:
    """Return `text` with one delimiter between cells, and that delimiter.

    A single space may also be part of a timestamp, or in aligned columns part of any cell. The
    first reading in which the header has one name per column is used.
    """
    head = "".join(_get_leading_lines(text))
    widest = _parse_header(_get_leading_lines(_split_at_spaces(head)), " ", expected_names)[0]
    readings = [(_split_outside_timestamps, " "), (_split_at_spaces, " "), (_split_aligned, "\t")]
    for convert, delimiter in readings:
        header = _parse_header(_get_leading_lines(convert(head)), delimiter, expected_names)[0]
        name_count = header.column_count if widest.names is None else len(header.names or ())
        if name_count == header.column_count > 1:
            return convert(text), delimiter
    if text.lstrip().startswith("#"):  # The comments name no columns.
        return _normalize_spaces(re.sub(r"(?m)^[^\S\n]*#.*", "", text), expected_names)
    raise InputError(
        f"the columns are separated by spaces, and the header has {len(widest.names or ())} words "
        f"for {widest.column_count} columns. Name every column, and quote names that have spaces."
    )


def _split_at_spaces(text: str) -> str:
    return re.sub(r"[ \t]{2,}|\t", " ", _strip_lines(text))


def _split_outside_timestamps(text: str) -> str:
    return _SPACED_TIMESTAMP_REGEX.sub(r'"\g<0>"', _split_at_spaces(text))


def _split_aligned(text: str) -> str:
    return re.sub(r"[ \t]{2,}", "\t", _strip_lines(text))


def _strip_lines(text: str) -> str:
    """Remove the margins of each line, including the `#` with which NumPy starts a header."""
    return "\n".join(line.strip().removeprefix("# ").lstrip() for line in text.split("\n"))


def _parse_rows(text: str, delimiter: str, header: TableHeader) -> tuple[pd.DataFrame, RaggedRows]:
    columns = [str(index) for index in range(header.column_count)]
    ragged_lines: dict[int, str] = {}
    blank_rows = array.array("q")
    max_ragged_count = _MAX_RAGGED_CELLS // max(len(columns), len(header.names or ()))

    def skip_ragged_row(row: Any) -> str:
        if not row.text.strip(f'{delimiter} \t,;"`\x1a'):
            blank_rows.append(row.number + header.rows_above_data)
            return "skip"
        ragged_lines[row.number + header.rows_above_data] = row.text
        return "skip" if len(ragged_lines) <= max_ragged_count else "error"

    try:
        frame: pd.DataFrame = pa.csv.read_csv(
            io.BytesIO(text.encode() or b"\n"),
            pa.csv.ReadOptions(column_names=columns, use_threads=False, block_size=1 << 24),
            pa.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=skip_ragged_row,
            ),
            pa.csv.ConvertOptions(column_types=dict.fromkeys(columns, pa.large_string())),
        ).to_pandas()
    except pa.ArrowInvalid as error:
        if len(ragged_lines) > max_ragged_count:
            raise InputError(
                f"more than {max_ragged_count:,} rows, starting with row {min(ragged_lines):,}, do "
                f"not have {len(columns)} cells as the first rows do. Give every row all its cells."
            ) from error
        raise InputError(f"not a valid table ({error}). Check for an unmatched quote.") from error
    skipped_rows = np.append(blank_rows, list(ragged_lines)).astype(int)
    row_count, first_row = len(frame) + len(skipped_rows), header.rows_above_data + 1
    frame = frame.set_axis(np.delete(np.arange(row_count) + first_row, skipped_rows - first_row))
    if text.count("\n") > row_count:
        _reject_unclosed_quotes(frame, ragged_lines, delimiter)
    ragged_rows = {}
    for row, line in ragged_lines.items():
        try:
            ragged_rows[row] = next(csv.reader([line], delimiter=delimiter))
        except csv.Error as error:
            raise MalformedRowsError(f"row {row:,} is not valid CSV ({error}).", [row]) from error
    return frame, ragged_rows


def _reject_unclosed_quotes(
    frame: pd.DataFrame, ragged_lines: dict[int, str], delimiter: str
) -> None:
    """Raise `InputError` if a cell of several lines contains whole rows."""
    for cells in (*(cells for _, cells in frame.items()), pd.Series(ragged_lines, dtype="str")):
        multiline_cells = cells[cells.str.contains("\n", regex=False)]
        unclosed_rows = multiline_cells.index[
            multiline_cells.str.count(re.escape(delimiter)) >= frame.shape[1] - 1
        ]
        if len(unclosed_rows):
            raise MalformedRowsError(
                f"row {unclosed_rows[0]:,} opens a quote that is never closed. Close or remove it.",
                unclosed_rows[:1],
            )
