"""Recognizes the notations of timestamps, and splits a timestamp into its fields."""

import re

import pandas as pd
import pyarrow as pa
import pyarrow.compute

DATE_PATTERN = (
    r"\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}|\d{4}[-/.]\d{1,2}[-/.]\d"
    r"|\d\d?[-/. ]+[A-Za-z]{3,9}[-/., ]+\d{2,4}|[A-Za-z]{3,9}\.? \d\d?,? \d{4}"
)
TIMESTAMP_PATTERN = (
    rf"^(?P<date>{DATE_PATTERN})?[T ,_]*(?:(?P<hour>[01]?\d|2[0-4]):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-6]\d(?:[.,]\d+)?))? ?(?P<half>[AaPp][Mm])?"
    r" ?(?P<zone>[A-Z]{3,4}|Z|[-+]\d\d(?::?\d\d)?)?)?$"
)
_TIMESTAMP_REWRITES = (
    (r"^(\d\d?) (\d\d?) (\d{4})\b", r"\1/\2/\3"),  # 31 01 2024
    (r"^(\d{4}) (\d\d?) (\d\d?)\b", r"\1-\2-\3"),  # 2024 01 31
    (r"^(\d{4})(\d\d)(\d\d)[T _-](\d\d):?(\d\d):?(\d\d)", r"\1-\2-\3 \4:\5:\6"),  # 20240131T080000
    (r"^(\d{4})(\d\d)(\d\d)[T _-](\d\d?):", r"\1-\2-\3 \4:"),  # 20240131 08:00
    (r"^(?i:mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]? +", ""),  # Wed, 31 Jan 2024
    (r"^([A-Za-z]{3}) +(\d\d?) ([\d:.]+) (\d{4})$", r"\1 \2 \4 \3"),  # Jan 31 08:00:00 2024
    (r"^(\d{4}) ?[年년] ?(\d\d?) ?[月월] ?(\d\d?) ?[日일] ?", r"\1-\2-\3 "),  # 2024年1月31日
    (rf"^(\d\d?:[\d:.]+(?: [AP]M)?),? ({DATE_PATTERN})$", r"\2 \1"),  # 08:00 31/01/2024
    (r" ?(?:UTC|GMT)([-+]\d\d)", r"\1"),  # 08:00 UTC+01:00
    (r"\[[\w/]+\]$", ""),  # 08:00+01:00[Europe/Berlin]
    (r"(\d:\d\d:\d\d):(\d{3})\b", r"\1.\2"),  # 08:00:00:250
    (rf"^({DATE_PATTERN})(?:[T _-]| - )(\d\d?)[-.](\d\d)[-.](\d\d)", r"\1 \2:\3:\4"),  # 08.00.00
    (rf"^({DATE_PATTERN})(?:-| - )(\d\d?:)", r"\1 \2"),  # 2024-01-31-08:00
    (rf"^({DATE_PATTERN})[T _]+(\d\d?)( ?[AaPp][Mm])?$", r"\1 \2:00\3"),  # 31/01/24 08
)
"""Substitutions, in order, that convert other notations to one that matches the pattern above."""
_TWO_NUMBERS_REGEX = re.compile(r"^(?![-+]?\d+[.,]\d+$).*\d\D+\d")
"""Matches every timestamp, and quickly rules out words and plain numbers."""


def is_time_column(cells: pd.Series) -> bool:
    """Return whether most of the leading `cells` are dates, times of day, or both."""
    if cells.dtype != "str":
        return cells.dtype.kind == "M"
    leading_cells = _get_leading_cells(cells)
    if not any(map(_TWO_NUMBERS_REGEX.search, leading_cells.to_pylist())):
        return False
    return 2 * len(match_timestamps(leading_cells).drop_null()) > len(leading_cells)


def is_date_column(cells: pd.Series) -> bool:
    """Return whether the leading `cells` are dates without a time of day."""
    if cells.dtype.kind == "M":
        return bool((cells.dropna() == cells.dropna().dt.normalize()).all())
    return _lacks_field(cells, "hour")


def is_clock_column(cells: pd.Series) -> bool:
    """Return whether the leading `cells` are times of day without a date."""
    return _lacks_field(cells, "date")


def _lacks_field(cells: pd.Series, field: str) -> bool:
    if cells.dtype != "str" or not is_time_column(cells):
        return False
    matches = match_timestamps(_get_leading_cells(cells)).drop_null()
    return not any(match[field] for match in matches.to_pylist())


def _get_leading_cells(cells: pd.Series) -> pa.Array:
    return pa.array(cells.array)[:200].drop_null()[:20]


def match_timestamps(text: pa.Array) -> pa.StructArray:
    """Return the groups of `TIMESTAMP_PATTERN` for each of `text`, or null if it is no time."""
    matches = pa.compute.extract_regex(text, TIMESTAMP_PATTERN)
    if matches.null_count:
        for pattern, replacement in _TIMESTAMP_REWRITES:
            text = pa.compute.replace_substring_regex(text, pattern, replacement)
        matches = pa.compute.extract_regex(text, TIMESTAMP_PATTERN)
    return matches
