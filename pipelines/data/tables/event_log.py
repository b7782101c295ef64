"""Reads an events file: one row per period, or a status log with one row per change of state."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pipelines.arrays import Ints
from pipelines.data import name_matching
from pipelines.data.clock_steps import is_newest_first
from pipelines.data.dataset import ReadOptions
from pipelines.data.healthy_states import DEFAULT_HEALTHY_CLASS, merge_healthy_states
from pipelines.data.labels import MISSING_CODE, Categorical, find_healthy_names
from pipelines.data.tables.file_formats import read_raw_table
from pipelines.data.tables.schema_inference import (
    MACHINE_PATTERN,
    encode_categorical,
    matches_name_pattern,
)
from pipelines.data.tables.time_notations import is_clock_column, is_date_column, is_time_column
from pipelines.data.tables.time_parsing import (
    TimeColumn,
    join_date_and_clock,
    matches_time_format,
    parse_durations,
    parse_times,
)
from pipelines.data.tables.time_zones import convert_to_utc
from pipelines.data.windowing import find_value_changes
from pipelines.errors import InputError, Setting

ONGOING = np.datetime64("9999-01-01", "us")
"""The end of an event that has none."""

_TIME_WORDS_PATTERN = r"(?:time|date|at|stamp|ts|and|utc|local)"
_PREFIX_PATTERN = rf"(?:(?:{_TIME_WORDS_PATTERN}|event|alarm|fault|failure) ?)*"
_SUFFIX_PATTERN = rf"(?: ?{_TIME_WORDS_PATTERN})*"
_START_PATTERN = rf"{_PREFIX_PATTERN}(?:start|started|begin|from|on|raised){_SUFFIX_PATTERN}"
_END_PATTERN = (
    rf"{_PREFIX_PATTERN}(?:end|ended|stop|finish|finished|to|until|off|cleared){_SUFFIX_PATTERN}"
)
_CHANGE_TIME_PATTERN = rf"{_PREFIX_PATTERN}{_TIME_WORDS_PATTERN}"
_DURATION_PATTERN = r"(?:.* )?(?:duration|downtime)(?: .*)?"
_CLASS_PATTERN = r"(?:class|label|fault|failure|event|type|category)(?: (?:type|mode|name|class))?"


@dataclass(frozen=True)
class EventLog:
    """Events as half-open intervals [start, end). Each array has one entry per event."""

    starts: TimeColumn
    ends: NDArray[np.datetime64]
    """`ONGOING` for an event with no end."""
    classes: Categorical
    """May include `read_options.healthy`, whose events are not faults."""
    machines: Categorical | None
    rows: Ints
    """The spreadsheet row number of each event."""
    read_options: ReadOptions
    """The requested options, with `healthy` set to the name of the healthy class."""
    is_status_log: bool
    notes: tuple[str, ...]


def read_event_log(read_options: ReadOptions) -> EventLog:
    """Read the file `read_options.events`. `read_options.label` may name its class column."""
    path = Path(read_options.events or "").expanduser()
    if not path.is_file():
        raise InputError(f"the events file {path} does not exist.")
    try:
        table = read_raw_table(
            path,
            read_options.model_copy(update={"sheet": None}),
            ["start", "end", "class", *filter(None, [read_options.label])],
        )
        return _parse_events(table.frame, read_options)
    except InputError as error:
        raise InputError(t"in the events file {path}, {error}") from error


def _parse_events(frame: pd.DataFrame, read_options: ReadOptions) -> EventLog:
    header = [name for name in frame.columns if name != read_options.label]
    start_columns = (
        _filter_names(header, _START_PATTERN)
        or _filter_names(header, _CHANGE_TIME_PATTERN)
        or [name for name in header if is_time_column(frame[name])]
    )
    end_columns = _filter_names(header, _END_PATTERN)
    duration_columns = _filter_names(header, _DURATION_PATTERN)
    machine_key = name_matching.normalize_name(read_options.machine or "")
    machine_columns = [
        name for name in header if name_matching.normalize_name(name) == machine_key
    ] or _filter_names(header, MACHINE_PATTERN)
    start_cells = _select_time_cells(frame, start_columns, "start")
    end_cells = _select_time_cells(frame, end_columns, "end") if end_columns else None
    starts, ends = _parse_periods(start_cells, end_cells, read_options)
    if end_cells is None and duration_columns:
        durations = parse_durations(duration_columns[0], frame[duration_columns[0]])
        ends = np.where(np.isnat(durations), ONGOING, starts.values + durations)
    if (is_reversed := ends < starts.values).any():
        raise InputError(f"the event on row {frame.index[is_reversed][0]} ends before it starts.")
    local_ends = replace(starts, values=ends[ends != ONGOING])
    ends[ends != ONGOING] = convert_to_utc(local_ends, read_options.timezone).values
    starts = convert_to_utc(starts, read_options.timezone)

    used_columns = {*start_columns, *end_columns, *duration_columns, *machine_columns}
    class_column = _find_class_column(frame, used_columns, read_options)
    classes = encode_categorical(frame[class_column])
    if (is_missing := classes.codes == MISSING_CODE).any():
        raise InputError(f"row {frame.index[is_missing][0]} has no class. Fill it in.")
    classes, read_options, notes = merge_healthy_states(classes, read_options)
    healthy_names = find_healthy_names(classes.names, class_column)
    healthy = read_options.healthy or (*healthy_names, DEFAULT_HEALTHY_CLASS)[0]
    events = EventLog(
        starts,
        ends,
        classes,
        encode_categorical(frame[machine_columns[0]]) if machine_columns else None,
        frame.index.to_numpy(),
        read_options.model_copy(update={"healthy": healthy}),
        is_status_log=not end_columns and not duration_columns,
        notes=tuple(notes),
    )
    if not events.is_status_log:
        return events
    if name_matching.find_name_index(healthy, classes.names) is None:
        raise InputError(
            t"there is no column 'end', so each row is a change of state, but no state in column "
            t"{class_column!r} is known to be healthy. Add an 'end' column, or name the healthy "
            t"states with {Setting('healthy')} A,B. The states are "
            t"{name_matching.format_list(classes.names, 30)}."
        )
    return _convert_changes_to_periods(events)


def _filter_names(names: Sequence[str], pattern: str) -> list[str]:
    return [name for name in names if matches_name_pattern(name, pattern)]


def _select_time_cells(frame: pd.DataFrame, names: Sequence[str], role: str) -> pd.Series:
    """Return the cells of the only column in `names`, or of a date and a time of day joined."""
    if len(names) == 1:
        return frame[names[0]].astype("str")
    if len(names) == 2:
        for date_name, clock_name in (names, names[::-1]):
            if is_date_column(frame[date_name]) and is_clock_column(frame[clock_name]):
                return join_date_and_clock(frame[date_name], frame[clock_name])
    column_list = name_matching.format_list(list(frame.columns))
    raise InputError(f"one column must be called {role!r}; found {column_list}.")


def _find_class_column(
    frame: pd.DataFrame, used_columns: set[str], read_options: ReadOptions
) -> str:
    """Return the column `read_options.label`, else the only one named like a class or unused."""
    header = [name for name in frame.columns if name not in used_columns]
    for name in filter(None, (read_options.label, "class")):
        if (index := name_matching.find_name_index(name, header)) is not None:
            return header[index]
    candidates = _filter_names(header, _CLASS_PATTERN) or header
    if len(candidates) == 1:
        return candidates[0]
    if not candidates:
        raise InputError("no column holds the class or the state. Add a column 'class'.")
    if read_options.label:
        name_matching.require_name_index(read_options.label, header, Setting("label"))
    raise InputError(
        t"which column holds the class or the state? Add {Setting('label')} with one of "
        t"{name_matching.format_list(header)}."
    )


def _parse_periods(
    start: pd.Series, end: pd.Series | None, read_options: ReadOptions
) -> tuple[TimeColumn, NDArray[np.datetime64]]:
    """Return the start and end times. If no cell has a time of day, end dates are inclusive."""
    if read_options.time_format and not matches_time_format(start, read_options.time_format):
        read_options = read_options.model_copy(update={"time_format": None})  # That of the data.
    ends = np.full(len(start), ONGOING)
    if end is None:
        return parse_times(str(start.name), start, read_options), ends
    has_end = end.notna().to_numpy()
    cells = pd.concat([start, end[has_end]])
    times = parse_times("start or end date", cells, read_options)
    ends[has_end] = times.values[len(start) :]
    if times.has_dates and not times.has_clock:
        ends[has_end] += np.timedelta64(1, "D")
    return replace(times, values=times.values[: len(start)]), ends


def _convert_changes_to_periods(changes: EventLog) -> EventLog:
    """Return one event per run of equal states, which ends at its machine's next change."""
    times = changes.starts.values
    machine_codes = np.zeros(len(times), int) if not changes.machines else changes.machines.codes
    positions = -changes.rows if is_newest_first(times.astype(np.int64)) else changes.rows
    order = np.lexsort([positions, times, machine_codes])
    order = order[
        find_value_changes(machine_codes[order]) | find_value_changes(changes.classes.codes[order])
    ]
    is_last = np.roll(find_value_changes(machine_codes[order]), -1)
    return replace(
        changes,
        starts=replace(changes.starts, values=times[order]),
        ends=np.where(is_last, ONGOING, np.roll(times[order], -1)),
        classes=replace(changes.classes, codes=changes.classes.codes[order]),
        machines=changes.machines and replace(changes.machines, codes=machine_codes[order]),
        rows=changes.rows[order],
    )
