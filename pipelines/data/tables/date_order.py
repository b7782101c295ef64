"""Parses dates, and infers whether the day, the month or the year comes first."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pipelines.errors import InputError, Setting


def resolve_dates(
    name: str, dates: pd.Series, requested_order: str | None
) -> tuple[NDArray[np.datetime64], str | None]:
    """Parse `dates` in the field order with the fewest failures, and return that order if known.

    A tie goes to `requested_order`. An ambiguous date raises `InputError`, except that dates with
    dots are day-first.
    """
    dates_by_order = {
        order: _parse_dates(dates, order)
        for order in dict.fromkeys(["dmy", "mdy", requested_order or "dmy"])
    }
    min_failure_count = min(np.isnat(days).sum() for days in dates_by_order.values())
    best_orders = [
        order for order, days in dates_by_order.items() if np.isnat(days).sum() == min_failure_count
    ]
    if requested_order in best_orders:
        return dates_by_order[requested_order], requested_order
    if not min_failure_count:
        _reject_possible_year_first(name, dates, dates_by_order[best_orders[0]])
    if len(best_orders) == 1:
        return dates_by_order[best_orders[0]], best_orders[0]
    is_ambiguous = dates_by_order["dmy"] != dates_by_order["mdy"]
    if min_failure_count or not is_ambiguous.any() or all("." in date for date in dates):
        return dates_by_order["dmy"], None
    raise InputError(
        t"in column {name!r}, {dates[is_ambiguous].iloc[0]!r} may have the day or the month first. "
        t"Add {Setting('date_order', 'dmy')} or {Setting('date_order', 'mdy')}."
    )


def _reject_possible_year_first(name: str, dates: pd.Series, days: NDArray[np.datetime64]) -> None:
    """Raise `InputError` if `dates`, parsed as `days`, are far closer with the year first."""
    year_first_days = _parse_dates(dates, "ymd")
    if not np.isnat(year_first_days).any() and 10 * np.ptp(year_first_days) < np.ptp(days):
        raise InputError(
            t"in column {name!r}, {dates.iloc[0]!r} may have the year first or last. Add "
            t"{Setting('date_order', 'ymd')}, or else {Setting('date_order', 'dmy')} or "
            t"{Setting('date_order', 'mdy')}."
        )


def _parse_dates(dates: pd.Series, order: str) -> NDArray[np.datetime64]:
    """Parse `dates` in `order`, with NaT for an invalid date.

    `order` does not apply to a date that starts with a four-digit year or has a month name.
    """
    dashed = dates.str.replace(r"[/.]", "-", regex=True).str.replace(r"^(\d-)", r"0\1", regex=True)
    short_format = "-".join(f"%{field}" for field in order)
    days = pd.to_datetime(dashed, format=short_format, errors="coerce")
    days = days.mask(days.dt.year == 1969, days + pd.DateOffset(years=100))  # Pivot at 70, not 69.
    for date_format in ("%Y-%m-%d", short_format.replace("y", "Y")):
        days = days.fillna(pd.to_datetime(dashed, format=date_format, errors="coerce"))
    month_name_dates = dates[dates.str.contains("[A-Za-z]")]
    days = days.fillna(
        pd.to_datetime(month_name_dates, format="mixed", dayfirst=True, errors="coerce")
    )
    return days.to_numpy("datetime64[us]")
