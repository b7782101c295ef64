"""Text formatting shared by messages and reports."""

import difflib
from collections.abc import Collection
from datetime import UTC, datetime


def format_count(count: int, noun: str) -> str:
    """Return `count` with thousands separators and `noun`, plural unless `count` is 1."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_suggestion(invalid_value: object, valid_values: Collection[str]) -> str:
    text = invalid_value if isinstance(invalid_value, str | int | float) else "this"
    matches = difflib.get_close_matches(str(text).lower(), valid_values, n=1, cutoff=0.5)
    choices = f" Choose from {', '.join(valid_values)}." if valid_values else ""
    return f"{text!r} is not known." + (f" Did you mean {matches[0]}?" if matches else choices)


def format_iso_timestamp(unix_time: float | None) -> str | None:
    """Return ISO 8601 in UTC, or None if `unix_time` is out of range, as a source's can be."""
    if unix_time is None or not 0 < unix_time < 2e11:
        return None
    return datetime.fromtimestamp(unix_time, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"
