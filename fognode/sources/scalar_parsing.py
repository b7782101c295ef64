"""Parses scalar values from MQTT and OPC UA by the same rules as the cells of a table."""

import contextlib
import math
import re
from datetime import UTC, datetime, tzinfo

from pipelines.data.value_parsing import (
    BOOLEAN_WORDS,
    MISSING_VALUE_PATTERN,
    infer_unix_ticks_per_second,
)
from pipelines.errors import InputError

_MISSING_VALUE_PATTERN = re.compile(MISSING_VALUE_PATTERN, re.I)


def parse_number(value: object) -> float:
    """Return `value` as a float. None, and a word that is not a boolean, give NaN."""
    if value is None:
        return math.nan
    if isinstance(value, int | float | str):
        with contextlib.suppress(ValueError, OverflowError):
            return float(value)
    if isinstance(value, str):
        word = value.strip().lower()
        if _MISSING_VALUE_PATTERN.fullmatch(word) or not re.search(r"\d", word):
            return BOOLEAN_WORDS.get(word, math.nan)
    raise InputError(f"{str(value)[:40]!r} is not a plain number")


def parse_time_us(
    value: object, zone: tzinfo = UTC, time_format: str | None = None, previous_us: int = 0
) -> int | None:
    """Return Unix time in microseconds, or None for a number that is not a Unix time.

    Text is in `time_format` or ISO 8601. A time without an offset is in `zone`. In the
    hour that repeats there, it is the occurrence that is nearer to `previous_us`.
    """
    text = str(value).strip()
    if time_format:
        with contextlib.suppress(ValueError):
            return _to_unix_us(datetime.strptime(text, time_format), zone, previous_us)
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        number = float(value)  # type: ignore[arg-type]
        ticks_per_second = infer_unix_ticks_per_second(number, number)
        return round(number / ticks_per_second * 1e6) if ticks_per_second else None
    try:
        return _to_unix_us(datetime.fromisoformat(text), zone, previous_us)
    except ValueError:
        raise InputError(
            f"{text[:40]!r} is not a time: send ISO 8601, or Unix time in any unit"
        ) from None


def _to_unix_us(timestamp: datetime, zone: tzinfo, previous_us: int) -> int:
    folds = (0,) if timestamp.tzinfo or zone is UTC else (0, 1)
    occurrences = (timestamp.replace(tzinfo=timestamp.tzinfo or zone, fold=fold) for fold in folds)
    times_us = (round(occurrence.timestamp() * 1e6) for occurrence in occurrences)
    return min(times_us, key=lambda time_us: abs(time_us - previous_us))
