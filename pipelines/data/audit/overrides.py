"""Parses the `ReadOptions` that override the audit, and applies those that every reader needs."""

import math
from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta
from typing import get_args
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray

from pipelines.arrays import Bools, Floats
from pipelines.data import name_matching
from pipelines.data.audit.record import AuditCheck, AuditRecord, Sentinel
from pipelines.data.dataset import ReadOptions
from pipelines.errors import InputError, Setting

_AUDIT_CHECKS = get_args(AuditCheck.__value__)
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


def check_override_names(read_options: ReadOptions, channels: Sequence[str]) -> None:
    """Raise `InputError` if an override names an unknown check, or none of `channels`."""
    for check in read_options.skip_audit:
        name_matching.require_name_index(check, _AUDIT_CHECKS, Setting("skip_audit"), "check")
    names_by_setting = {
        "missing_values": [_split_missing_value(text)[0] for text in read_options.missing_values],
        "counter_columns": read_options.counter_columns,
        "angle_columns": [split_angle_column(text)[0] for text in read_options.angle_columns],
    }
    for setting, names in names_by_setting.items():
        for name in filter(None, names):
            name_matching.require_name_index(name, channels, Setting(setting), "channel")


def select_channels(
    read_options: ReadOptions, channels: Sequence[str], check: AuditCheck
) -> list[int]:
    """Return the indices of the `channels` that `keep` and `skip_audit` leave to `check`."""
    if name_matching.find_name_index(check, read_options.skip_audit) is not None:
        return []
    kept = set(name_matching.find_name_indices(read_options.keep, channels))
    return [index for index in range(len(channels)) if index not in kept]


def build_stored_options(read_options: ReadOptions, audit: AuditRecord) -> ReadOptions:
    """Return `read_options` as a bundle stores them, with the overrides that reproduce `audit`.

    Readers that resample need the sentinels and angles before they average.
    """
    stored = read_options.model_copy(
        update={
            "missing_values": (),
            "exclude_periods": (),
            "counter_columns": audit.counters,
            "angle_columns": (),
        }
    )
    for sentinel in audit.sentinels:
        stored = add_missing_value(stored, sentinel.channel, sentinel.value)
    for name, period in audit.angles.items():
        stored = add_angle_column(stored, name, period)
    return stored


def add_missing_value(read_options: ReadOptions, name: str | None, value: float) -> ReadOptions:
    text = repr(value) if name is None else f"{name}={value!r}"
    return read_options.model_copy(update={"missing_values": (*read_options.missing_values, text)})


def add_angle_column(read_options: ReadOptions, name: str, period: float) -> ReadOptions:
    others = [text for text in read_options.angle_columns if split_angle_column(text)[0] != name]
    return read_options.model_copy(update={"angle_columns": (*others, f"{name}={period!r}")})


def parse_missing_values(read_options: ReadOptions, channels: Sequence[str]) -> list[Sentinel]:
    """Return the `missing_values` that apply to `channels`."""
    sentinels = []
    for name, value in map(_split_missing_value, read_options.missing_values):
        if not name:
            sentinels.append(Sentinel(channel=None, channel_index=None, value=value))
        elif (index := name_matching.find_name_index(name, channels)) is not None:
            sentinels.append(Sentinel(channel=channels[index], channel_index=index, value=value))
    return sentinels


def mask_missing_values(x: Floats, channels: Sequence[str], read_options: ReadOptions) -> Floats:
    """Return `x`, whose second axis is `channels`, with NaN for the `missing_values`."""
    sentinels = parse_missing_values(read_options, channels)
    masked = x.copy() if sentinels else x
    for sentinel in sentinels:
        values = masked if sentinel.channel_index is None else masked[:, sentinel.channel_index]
        with np.errstate(over="ignore"):
            values[values.astype(np.float32, copy=False) == np.float32(sentinel.value)] = np.nan
    return masked


def _split_missing_value(text: str) -> tuple[str, float]:
    """Return the column name of `V` or `COL=V`, which is empty for `V`, and the value."""
    name, _, number = text.rpartition("=")
    value = _parse_number(number)
    if not abs(value) <= _MAX_FLOAT32 * (1 + 1e-6):
        raise InputError(
            t"{Setting('missing_values')} takes a finite number such as -200, or COL=-200 for one "
            t"column, and {text!r} is neither. Text among numbers is always read as missing."
        )
    return name.strip(), float(np.clip(value, -_MAX_FLOAT32, _MAX_FLOAT32))


def split_angle_column(text: str) -> tuple[str, float | None]:
    """Return the column name and the period of `COL=PERIOD`, or `text` and None."""
    name, _, number = text.rpartition("=")
    period = _parse_number(number)
    if not name or math.isnan(period):
        return text, None
    if not 0 < period < _MAX_FLOAT32:
        raise InputError(
            t"the period in {Setting('angle_columns', text)} must be positive, such as 360."
        )
    return name.strip(), period


def parse_angle_columns(
    read_options: ReadOptions, channels: Sequence[str]
) -> dict[int, float | None]:
    """Return the period of each of the `angle_columns` by channel index, or None if not given.

    A bundle's `layout` gives every period.
    """
    return {
        index: period
        for name, period in map(split_angle_column, read_options.angle_columns)
        if (index := name_matching.find_name_index(name, channels)) is not None
    }


def _parse_number(text: str) -> float:
    """Return `text` as a number, or NaN if it is none."""
    try:
        return float(text.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return math.nan


def find_excluded_rows(time: NDArray[np.datetime64] | None, read_options: ReadOptions) -> Bools:
    """Return a mask of the entries of `time` that are in one of the `exclude_periods`."""
    if time is None:
        raise InputError(
            t"{Setting('exclude_periods')} requires a column of dates. "
            t"Name it with {Setting('time')}."
        )
    is_excluded = np.zeros(len(time), bool)
    for text in read_options.exclude_periods:
        start, end = _parse_period(text, read_options.timezone)
        is_excluded |= (start <= time) & (time < end)
    return is_excluded


def _parse_period(text: str, timezone: str | None) -> tuple[np.datetime64, np.datetime64]:
    """Return the start and the exclusive end of `START/END`. A date as END includes that day."""

    def convert_to_data_clock(time: datetime) -> np.datetime64:
        if time.tzinfo is None and timezone:
            time = time.replace(tzinfo=ZoneInfo(timezone))
        return np.datetime64(time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time)

    try:
        start_text, end_text = map(str.strip, text.split("/"))
        end_time = datetime.fromisoformat(end_text)
        if len(end_text) <= len(date.max.isoformat()):
            end_time += timedelta(days=1)
        start, end = map(convert_to_data_clock, (datetime.fromisoformat(start_text), end_time))
    except ValueError, OverflowError:
        raise InputError(
            t"{Setting('exclude_periods')} takes START/END in ISO 8601, such as "
            t"2031-05-17/2031-05-19 or 2031-05-17T06:00/2031-05-17T14:00, not {text!r}."
        ) from None
    if start >= end:
        raise InputError(t"in {Setting('exclude_periods', text)}, START must be before END.")
    return start, end
