"""Parses time columns. Times with a UTC offset are converted to UTC; others are unchanged."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute
from numpy.typing import NDArray

from pipelines.arrays import Floats
from pipelines.data import name_matching
from pipelines.data.dataset import ReadOptions
from pipelines.data.tables.date_order import resolve_dates
from pipelines.data.tables.number_parsing import parse_numeric_column
from pipelines.data.tables.time_notations import (
    TIMESTAMP_PATTERN,
    is_time_column,
    match_timestamps,
)
from pipelines.data.value_parsing import infer_unix_ticks_per_second
from pipelines.errors import Hint, InputError, MalformedRowsError, Setting

_DURATION_PATTERN = r"(?:\d+ days? )?\d+:\d\d:\d\d(?:[.,]\d+)?"
_ISO_PATTERN = r"\d{4}-\d\d-\d\d"
_UNIX_EPOCH = np.datetime64(0, "us")
_SECONDS_PER_DAY = 86_400
_SPREADSHEET_DAYS_TO_1970 = 25_569
_LOGGING_STEPS_S = (0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 20, 30, 60, 120, 300, 600, 900, 1800, 3600)
_SECONDS_PER_UNIT = {
    "ms": 1e-3,
    "us": 1e-6,
    "ns": 1e-9,
    "s": 1,
    "min": 60,
    "h": 3600,
    "sec": 1,
    "seconds": 1,
    "minutes": 60,
    "hours": 3600,
}


@dataclass(frozen=True)
class TimeColumn:
    values: NDArray[np.datetime64]
    """Timestamps with microsecond resolution."""
    has_dates: bool = True
    """False for elapsed time or a time of day, whose `values` count from 1970-01-01."""
    has_timezone: bool = False
    date_order: str | None = None
    has_clock: bool = True
    """False if the column has dates without a time of day."""


def matches_time_format(cells: pd.Series, time_format: str) -> bool:
    return bool(_apply_time_format(cells.iloc[:20], time_format).notna().mean() > 0.5)


def is_subsecond_column(name: str, cells: pd.Series, decimal_separator: str | None) -> bool:
    """Return whether `cells` are all below a second: milliseconds, unless `name` is a unit."""
    seconds = _parse_subseconds(name, cells, decimal_separator)
    return bool(((seconds >= 0) & (seconds < 1)).all())


def add_subseconds(
    times: TimeColumn, name: str, cells: pd.Series, decimal_separator: str | None
) -> TimeColumn:
    """Return `times` with the fraction of each second taken from the column `name`."""
    fractions = _to_datetime_us(_parse_subseconds(name, cells, decimal_separator)) - _UNIX_EPOCH
    return replace(times, values=times.values.astype("datetime64[s]") + fractions)


def _parse_subseconds(name: str, cells: pd.Series, decimal_separator: str | None) -> Floats:
    column = parse_numeric_column(name, cells, decimal_separator)
    return (column.values if column else np.full(1, np.nan)) / {"sec": 1, "us": 1e6}.get(
        name.lower(), 1e3
    )


def join_date_and_clock(dates: pd.Series, clocks: pd.Series) -> pd.Series:
    return dates.astype("str") + " " + clocks.astype("str")


def parse_durations(name: str, cells: pd.Series) -> NDArray[np.timedelta64]:
    """Parse `cells` such as `01:30:00` or `90 min`, or numbers in the unit that ends `name`."""
    text = cells.astype("str").str.replace(",", ".")
    if text.dropna().str.fullmatch(r"[\d.]+").any():
        unit = name_matching.split_words(name)[-1]
        if unit not in _SECONDS_PER_UNIT:
            raise InputError(
                f"the numbers in column {name!r} have no unit. End its name with s, min or h."
            )
        durations = pd.to_timedelta(
            pd.to_numeric(text, errors="coerce") * _SECONDS_PER_UNIT[unit], "s"
        )
    else:
        durations = pd.to_timedelta(text, errors="coerce")
    if (is_invalid := durations.isna() & cells.notna()).any():
        raise MalformedRowsError(
            f"row {cells.index[is_invalid][0]:,} of column {name!r} holds "
            f"{text[is_invalid].iloc[0][:40]!r}, which is not a duration. Write it like 01:30:00.",
            cells.index[is_invalid],
        )
    return durations.to_numpy("timedelta64[us]")


def _starts_with_number(cells: pd.Series) -> bool:
    leading_cells = cells.iloc[:20].astype("str")
    return not is_time_column(cells) and not leading_cells.str.contains(r"\d[-/:]\d|[a-z]{2}").all()


def parse_times(
    name: str, cells: pd.Series, read_options: ReadOptions, decimal_separator: str | None = None
) -> TimeColumn:
    if cells.isna().any():
        raise MalformedRowsError(
            f"row {cells.index[cells.isna()][0]:,} has no time in column {name!r}. "
            "Fill it in, or delete the row.",
            cells.index[cells.isna()],
        )
    if cells.dtype.kind == "M":
        timestamps = pd.to_datetime(cells, utc=True).dt.tz_localize(None)
        return TimeColumn(
            timestamps.to_numpy("datetime64[us]"), has_timezone=cells.dt.tz is not None
        )
    time_format = read_options.time_format
    if time_format and (
        matches_time_format(cells, time_format) or not re.match(_ISO_PATTERN, str(cells.iloc[0]))
    ):
        return _parse_formatted_times(name, cells, time_format)
    if _starts_with_number(cells) and (
        numbers := parse_numeric_column(name, cells, decimal_separator or read_options.decimal)
    ):
        _reject_invalid_times(name, cells, ~np.isfinite(numbers.values))
        return _parse_numeric_times(name, numbers.values)
    if cells.iloc[:20].str.fullmatch(_DURATION_PATTERN).all() and (
        not cells.str.fullmatch(TIMESTAMP_PATTERN).all()
    ):
        return TimeColumn(_UNIX_EPOCH + parse_durations(name, cells), has_dates=False)
    for zone in (None, "UTC"):
        try:
            pa.array(cells.iloc[:1]).cast(pa.timestamp("us", zone))
            values = np.asarray(pa.array(cells).cast(pa.timestamp("us", zone)))
            return TimeColumn(
                values,
                has_timezone=zone is not None,
                has_clock=bool((cells.str.len() > len("2024-01-31")).any()),
            )
        except pa.ArrowInvalid:
            continue
    return _parse_text_times(name, cells, read_options.date_order)


def _parse_formatted_times(name: str, cells: pd.Series, time_format: str) -> TimeColumn:
    timestamps = _apply_time_format(cells, time_format)
    if (is_invalid := timestamps.isna()).any():
        raise MalformedRowsError(
            t"row {cells.index[is_invalid][0]:,} of column {name!r} holds "
            t"{str(cells[is_invalid].iloc[0])[:40]!r}, which does not match "
            t"{Setting('time_format', time_format)}.",
            cells.index[is_invalid],
        )
    has_dates = re.search("%[dejcxDFU]", time_format) is not None
    values = timestamps.dt.tz_localize(None).to_numpy("datetime64[us]")
    if not has_dates and not re.search("%[Yy]", time_format):
        return _count_from_first_midnight(
            (values - values.astype("M8[D]")) / np.timedelta64(1, "s")
        )
    return TimeColumn(
        values,
        has_timezone=re.search("%[zZ]", time_format) is not None,
        has_clock=re.search("%[HIcXTR]", time_format) is not None,
    )


def _apply_time_format(cells: pd.Series, time_format: str) -> pd.Series:
    try:
        return pd.to_datetime(cells.astype("str"), format=time_format, errors="coerce", utc=True)
    except (ValueError, re.error) as error:
        raise InputError(
            t"{Setting('time_format', time_format)} is not valid ({error}). "
            t"Use strptime codes, as in '%d/%m/%Y %H:%M:%S'."
        ) from error


def _count_from_first_midnight(seconds: Floats) -> TimeColumn:
    """Return times of day as elapsed time, adding a day wherever they pass midnight."""
    steps = np.diff(seconds, prepend=seconds[0])
    midnights = np.cumsum((steps < -_SECONDS_PER_DAY / 2).astype(int))
    return TimeColumn(_to_datetime_us(seconds + midnights * _SECONDS_PER_DAY), has_dates=False)


def _parse_numeric_times(name: str, values: Floats) -> TimeColumn:
    """Parse Unix times in any unit, digits such as 20240131, spreadsheet days or elapsed time."""
    low, high = float(values.min()), float(values.max())
    if ticks_per_second := infer_unix_ticks_per_second(low, high):
        return TimeColumn(_to_datetime_us(values / ticks_per_second), has_timezone=True)
    for scale, pattern in [(1, "%Y%m%d"), (1e6, "%Y%m%d%H%M%S")]:
        if 1990_01_01 <= low / scale <= high / scale < 2100_01_01:
            timestamps = pd.to_datetime(
                values.astype(np.int64).astype(str), format=pattern, errors="coerce"
            )
            if not timestamps.hasnans:
                return TimeColumn(timestamps.to_numpy("datetime64[us]"))
    unit = ["", *name_matching.split_words(name)][-1]
    if unit == "ms" and 3e10 < low <= high < 7e10 and _has_spreadsheet_day_steps(values / 1e6):
        return _parse_numeric_times("date", values / 1e6)  # WinCC writes days times 1,000,000.
    may_be_days = 30_000 < low <= high < 70_000 and unit not in _SECONDS_PER_UNIT
    if may_be_days and (re.search("date|stamp", name, re.I) or _has_spreadsheet_day_steps(values)):
        return TimeColumn(
            _to_datetime_us(((values - _SPREADSHEET_DAYS_TO_1970) * _SECONDS_PER_DAY).round(3))
        )
    unit_s = _SECONDS_PER_UNIT.get(unit, 1)
    if max(-low, high) * unit_s > 1e12:
        raise InputError(f"column {name!r} has numbers in no supported time format.")
    return TimeColumn(_to_datetime_us(values * unit_s), has_dates=False)


def _has_spreadsheet_day_steps(values: Floats) -> bool:
    """Return whether `values`, as days, are one of `_LOGGING_STEPS_S` apart.

    The mean interval is used, because it cancels the rounding of the exported digits.
    """
    intervals_s = np.diff(np.unique(values)) * _SECONDS_PER_DAY
    if not len(intervals_s):
        return False
    mean_interval_s = intervals_s[intervals_s < 2.5 * np.median(intervals_s)].mean()
    return bool(np.isclose(mean_interval_s, _LOGGING_STEPS_S, rtol=0.015).any())


def _parse_text_times(name: str, cells: pd.Series, date_order: str | None) -> TimeColumn:
    codes, distinct = cells.factorize()
    matches = match_timestamps(pa.array(pd.Series(distinct)))
    _reject_invalid_times(name, cells, np.asarray(matches.is_null())[codes])
    date, hour, minute, second, meridiem, zone = (part.to_pandas() for part in matches.flatten())
    hours = _parse_clock_field(hour)
    hours = np.where(meridiem == "", hours, hours % 12 + 12 * (meridiem.str.lower() == "pm"))
    offset_s = _parse_utc_offsets_s(zone)
    seconds = (
        hours * 3600 + _parse_clock_field(minute) * 60 + _parse_clock_field(second) - offset_s
    )[codes]
    _reject_invalid_times(name, cells, np.isnan(seconds))
    if (date == "").all():
        return _count_from_first_midnight(seconds)
    date_codes, dates = date.factorize()
    days, date_order = resolve_dates(name, pd.Series(dates), date_order)
    _reject_invalid_times(name, cells, np.isnat(days)[date_codes][codes])
    values = days[date_codes][codes] + (seconds * 1e6).round().astype("timedelta64[us]")
    return TimeColumn(
        values,
        has_timezone=bool(zone.str.match("Z|UTC|GMT|[-+]").any()),
        date_order=date_order,
        has_clock=bool((hour != "").any()),
    )


def _parse_utc_offsets_s(zones: pd.Series) -> Floats:
    """Return the UTC offset of each zone in seconds: 0 for a name or none, NaN if invalid."""
    codes, offsets = zones.where(zones.str.match("[-+]"), "Z").factorize()
    epochs = pd.to_datetime(
        "1970-01-01T00:00" + pd.Series(offsets), format="ISO8601", utc=True, errors="coerce"
    )
    return np.asarray((pd.Timestamp(0, tz="UTC") - epochs).dt.total_seconds().to_numpy()[codes])


def _parse_clock_field(text: pd.Series) -> Floats:
    return np.asarray(pa.array("0" + text.str.replace(",", ".")).cast(pa.float64()))


def _to_datetime_us(seconds: Floats) -> NDArray[np.datetime64]:
    return (seconds * 1e6).round().astype(np.int64).astype("datetime64[us]")


def _reject_invalid_times(name: str, cells: pd.Series, is_invalid: NDArray[np.bool_]) -> None:
    if is_invalid.any():
        hint = Hint(t" If all times are written that way, add {Setting('time_format')}.")
        raise MalformedRowsError(
            t"row {cells.index[is_invalid][0]:,} of column {name!r} holds "
            t"{str(cells[is_invalid].iloc[0])[:40]!r}, which is not a time. "
            t"Write it like 2024-01-31 08:00:00, or delete the row.{hint}",
            cells.index[is_invalid],
        )
