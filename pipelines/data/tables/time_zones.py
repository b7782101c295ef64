"""Converts local times to UTC, including the hour that repeats when daylight saving time ends."""

import zoneinfo
from dataclasses import replace

import numpy as np
import pandas as pd

from pipelines.arrays import Bools, Ints
from pipelines.data.clock_steps import find_table_epochs
from pipelines.data.tables.time_parsing import TimeColumn
from pipelines.errors import InputError, Setting


def convert_to_utc(
    times: TimeColumn, timezone: str | None, series: Ints | None = None, tags: Ints | None = None
) -> TimeColumn:
    """Return `times`, which are local to `timezone` unless they have an offset, in UTC.

    The order of the rows of each of `series` and `tags` tells the two occurrences of a repeated
    hour apart. Without `series`, each time is the first occurrence.
    """
    if timezone is None:
        return times
    zone = _load_zone(timezone)
    if times.has_timezone or not times.has_dates:
        return times
    local_times = pd.DatetimeIndex(times.values)
    first, second = (
        local_times.tz_localize(zone, np.full(len(local_times), is_dst), "NaT")
        .tz_convert(None)
        .to_numpy("datetime64[us]")
        for is_dst in (True, False)
    )
    if (is_skipped := np.isnat(first)).any():
        raise InputError(
            t"{times.values[is_skipped][0]!s:.19} does not exist in {timezone}, whose clocks skip "
            t"that hour. If the logger ignores daylight saving time, use a fixed offset, such as "
            t"{Setting('timezone', 'Etc/GMT-1')} for UTC+1."
        )
    if series is not None and tags is not None and (is_ambiguous := first != second).any():
        is_second = _find_second_occurrences(times, series, tags, is_ambiguous)
        first = np.where(is_second, second, first)
    return replace(times, values=first, has_timezone=True)


def _load_zone(timezone: str) -> zoneinfo.ZoneInfo:
    try:
        return zoneinfo.ZoneInfo(timezone)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise InputError(
            t"{Setting('timezone')} must be a name such as Europe/Berlin, America/Chicago or UTC, "
            t"not {timezone!r}."
        ) from error


def _find_second_occurrences(
    times: TimeColumn, series: Ints, tags: Ints, is_ambiguous: Bools
) -> Bools:
    """Return a mask of the rows after the clock step, or in an hour with which a series starts."""
    time_us = times.values.astype(np.int64)
    rows = pd.DataFrame({"time": time_us, "series": series})
    rows["epoch"] = find_table_epochs(series, tags, time_us, has_dates=True)[0]
    hours = rows[is_ambiguous].groupby(["series", times.values[is_ambiguous].astype("M8[M]")])
    first_epochs = hours["epoch"].transform("min")
    series_times = rows.groupby("series")["time"]
    starts_series = (
        (hours["epoch"].transform("max") == first_epochs)
        & (hours["time"].transform("min") == series_times.transform("min")[is_ambiguous])
        & (hours["time"].transform("max") < series_times.transform("max")[is_ambiguous])
    )
    is_second = np.zeros(len(rows), bool)
    is_second[is_ambiguous] = (rows["epoch"][is_ambiguous] > first_epochs) | starts_series
    return is_second
