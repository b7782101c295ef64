"""Parses numeric columns. Status text and sentinel values among the numbers become NaN."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from pipelines.arrays import Floats
from pipelines.data import name_matching
from pipelines.data.sentinel_values import find_sentinels
from pipelines.data.value_parsing import BOOLEAN_WORDS, MISSING_VALUE_PATTERN
from pipelines.errors import Hint, InputError, MalformedRowsError, Setting

IGNORE_COLUMN_HINT = Hint(t", or exclude the column with {Setting('ignore')}")

_EXPONENT_PATTERN = r"(?:[eE][-+]?[0-9]+)?"
_NUMBER_PATTERNS = {
    separator: rf"[-+]?(?:(?:[1-9][0-9]{{0,2}}(?:[{thousands}][0-9]{{3}})+|[0-9]+)"
    rf"(?:[{separator}][0-9]*)?|[{separator}][0-9]+){_EXPONENT_PATTERN}"
    for separator, thousands in [(".", ","), (",", ".")]
}
_NUMBER_WITH_UNIT_PATTERN = r"[-+]?\d+(?:[.,]\d+\s*\pL|\s+\pL|[.,\d]*\s*[%°])\S{0,6}"
_PLAIN_NUMBER_REGEX = re.compile(_NUMBER_PATTERNS["."])


@dataclass(frozen=True)
class NumericColumn:
    values: Floats
    missing_markers: tuple[str, ...] = ()
    """The distinct text and sentinel values that were converted to NaN."""


def detect_decimal_separator(
    columns: Mapping[str, pd.Series], requested_separator: str | None
) -> str | None:
    """Return the decimal separator if the numbers in `columns` are consistent with only one.

    Otherwise return `requested_separator` if set, `".,"` if both occur, or None if neither does.
    """
    samples = [_sample_cells(cells, 500) for cells in columns.values() if cells.dtype == "str"]
    detected = (
        _find_unambiguous_separators(pd.Series(pa.chunked_array(samples), dtype="str"))
        if samples
        else ""
    )
    return detected if len(detected) == 1 else requested_separator or detected or None


def parse_numeric_column(
    name: str, cells: pd.Series, decimal_separator: str | None
) -> NumericColumn | None:
    """Parse `cells` as numbers, or return None for a column of text or timestamps.

    `decimal_separator` resolves values such as `1,234` if the column itself is ambiguous.
    """
    column = _parse_cells(name, cells, decimal_separator)
    if column is None or not (is_sentinel := find_sentinels(column.values)).any():
        return column
    sentinels = (f"{value:g}" for value in np.unique(column.values[is_sentinel]))
    return NumericColumn(
        np.where(is_sentinel, np.nan, column.values), (*column.missing_markers, *sentinels)
    )


def _parse_cells(
    name: str, cells: pd.Series, decimal_separator: str | None
) -> NumericColumn | None:
    if cells.dtype.kind in "fiu":
        return NumericColumn(cells.to_numpy(float, na_value=np.nan))
    if cells.dtype.kind == "M":
        return None
    if decimal_separator in (None, ".") and all(
        map(_PLAIN_NUMBER_REGEX.fullmatch, _sample_cells(cells, 20).to_pylist())
    ):
        with contextlib.suppress(pa.ArrowInvalid):
            return NumericColumn(_cast_to_floats(cells))
    codes, distinct = cells.factorize()
    distinct_cells = pd.Series(distinct, dtype="str")
    values = _parse_localized_numbers(name, distinct_cells, decimal_separator)
    unparsed = distinct_cells[np.isnan(values)]
    booleans = unparsed.str.lower().map(BOOLEAN_WORDS).dropna()
    values[booleans.index] = booleans
    unparsed = unparsed.drop(booleans.index)
    unrecognized = unparsed[~unparsed.str.fullmatch(MISSING_VALUE_PATTERN, case=False)]
    counts = np.bincount(codes[codes >= 0], minlength=len(distinct_cells))
    text_indices, is_parsed = (
        unrecognized.index[~unrecognized.str.fullmatch(_NUMBER_WITH_UNIT_PATTERN)],
        ~np.isnan(values),
    )
    if (
        len(text_indices) >= is_parsed.sum()
        and counts[text_indices].sum() > counts[is_parsed].sum()
    ):
        return None
    if len(malformed := unrecognized[unrecognized.str.contains(r"\d")]):
        raise MalformedRowsError(
            t"row {cells.index[codes == malformed.index[0]][0]:,} of column {name!r} holds "
            t"{malformed.iloc[0][:40]!r}, which is not a plain number. "
            t"Fix or clear the cell{IGNORE_COLUMN_HINT}.",
            cells.index[np.isin(codes, malformed.index)],
        )
    return NumericColumn(np.append(values, np.nan)[codes], tuple(unparsed))


def format_missing_marker_notes(readings: Mapping[str, NumericColumn]) -> list[str]:
    columns = [name for name, column in readings.items() if column.missing_markers]
    markers = list(
        dict.fromkeys(marker for column in readings.values() for marker in column.missing_markers)
    )
    note = (
        f"In {name_matching.format_list(columns, 4)}, these are missing values: "
        f"{name_matching.format_list(markers, 6)}."
    )
    return [note] if markers else []


def _parse_localized_numbers(
    name: str, distinct_cells: pd.Series, decimal_separator: str | None
) -> Floats:
    """Parse numbers with any decimal or thousands separator. Other text becomes NaN."""
    text = distinct_cells.copy()
    needs_normalization = ~text.str.fullmatch(r"[-+]?[\d.,]+")
    text[needs_normalization] = (
        text[needs_normalization]
        .str.normalize("NFKC")
        .str.replace("\u2212", "-")
        .str.replace(r"^([-+]) +", r"\1", regex=True)
        .str.replace(r"(\d)[ '\x{2019}](\d{3})", r"\1\2", regex=True)
        .str.replace(r"^\((.*)\)$", r"\1-", regex=True)
        .str.replace(r"^([\d.,]+)-$", r"-\1", regex=True)
    )
    detected = _find_unambiguous_separators(text)
    separator = detected if len(detected) == 1 else decimal_separator or detected
    matches = {
        candidate: text.str.fullmatch(pattern) for candidate, pattern in _NUMBER_PATTERNS.items()
    }
    has_separator = text.str.contains("[.,]" if separator else ",")
    if len(separator) != 1 and len(ambiguous := text[matches["."] & matches[","] & has_separator]):
        raise InputError(
            t"in column {name!r}, {ambiguous.iloc[0]!r} may have a decimal or a thousands "
            t"separator. "
            t"Set the decimal separator with {Setting('decimal', ',')} or {Setting('decimal', '.')}"
        )
    has_decimal_comma = matches[","] & (~matches["."] | (separator == ","))
    normalized = text.str.replace(",", "").where(matches["."])
    if has_decimal_comma.any():
        normalized = normalized.mask(
            has_decimal_comma, text.str.replace(".", "").str.replace(",", ".")
        )
    return _cast_to_floats(normalized).copy()


def _find_unambiguous_separators(text: pd.Series) -> str:
    matches = {
        separator: text.str.fullmatch(pattern) for separator, pattern in _NUMBER_PATTERNS.items()
    }
    is_unambiguous = matches["."] != matches[","]
    return "".join(
        separator for separator in matches if (matches[separator] & is_unambiguous).any()
    )


def _sample_cells(cells: pd.Series, max_count: int) -> pa.Array:
    """Return up to `max_count` evenly spaced non-null cells. Arrow does this faster than pandas."""
    sample = (
        pa.array(cells.array)
        .take(np.arange(0, len(cells), len(cells) // max_count + 1))
        .drop_null()
    )
    return sample.combine_chunks() if isinstance(sample, pa.ChunkedArray) else sample


def _cast_to_floats(text: pd.Series) -> Floats:
    return np.asarray(pa.array(text.array).cast(pa.float64()))
