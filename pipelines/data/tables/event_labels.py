"""Labels rows or windows from an `EventLog`."""

from dataclasses import replace

import numpy as np

from pipelines.arrays import Ints
from pipelines.data import name_matching
from pipelines.data.dataset_builder import RawRecords
from pipelines.data.labels import MISSING_CODE, Categorical
from pipelines.data.tables.event_log import EventLog, read_event_log
from pipelines.data.tables.time_parsing import TimeColumn
from pipelines.errors import InputError, Setting

_NO_EVENT = -1


def label_from_events(records: RawRecords, is_training: bool) -> RawRecords:
    """Return `records` labelled from `records.read_options.events`.

    Rows outside every event are healthy. In training, rows before the first entry of a status log
    get no label instead, because their state is not known.
    """
    if records.time is None:
        raise InputError(
            t"{Setting('events')} requires a time column. Name it with {Setting('time')}."
        )
    times = TimeColumn(records.time, records.has_dates, records.has_timezone)
    events = read_event_log(records.read_options)
    try:
        row_events = _assign_events(events, times, records.machine)
    except InputError as error:
        raise InputError(t"in the events file {records.read_options.events}, {error}") from error
    healthy = events.read_options.healthy or ""
    default_code, notes = len(events.classes.names), list(events.notes)
    if not events.is_status_log:
        notes.append(f"Rows outside every event are labelled {healthy!r}.")
        if len(unmatched_rows := np.delete(events.rows, row_events[row_events != _NO_EVENT])):
            row_list = name_matching.format_list(list(map(str, unmatched_rows)))
            notes.append(f"No data matches the events on rows {row_list}.")
    else:
        notes.append("The events file is a status log: each state lasts until the next one.")
        if early_count := np.count_nonzero(row_events == _NO_EVENT):
            notes.append(f"{early_count:,} rows precede the first state.")
        if is_training:
            default_code = MISSING_CODE
    codes = np.append(events.classes.codes, default_code)[row_events]
    return replace(
        records,
        label=Categorical.from_raw_codes(codes, [*events.classes.names, healthy]),
        read_options=events.read_options,
        notes=(*records.notes, *notes),
    )


def _assign_events(events: EventLog, times: TimeColumn, machine: Categorical | None) -> Ints:
    """Return the index of each row's event, or `_NO_EVENT`. A fault overrides a healthy event."""
    if (events.starts.has_timezone, events.starts.has_dates) != (
        times.has_timezone,
        times.has_dates,
    ):
        raise InputError(
            t"the time format differs from the data's: only one of the two has dates, or UTC "
            t"offsets such as Z or +01:00. Use the same format in both, or name the zone of the "
            t"times that have no offset with {Setting('timezone')}."
        )
    order = np.argsort(times.values, kind="stable")
    start_indices, end_indices = (
        np.searchsorted(times.values[order], boundary)
        for boundary in (events.starts.values, events.ends)
    )
    class_codes = events.classes.codes
    is_fault = class_codes != name_matching.find_name_index(
        events.read_options.healthy or "", events.classes.names
    )
    machine_codes = _match_event_machines(events, machine)
    row_events = np.full(len(order), _NO_EVENT)
    for event in np.argsort(is_fault, kind="stable"):
        rows = order[start_indices[event] : end_indices[event]]
        if machine is not None and machine_codes[event] is not None:
            rows = rows[machine.codes[rows] == machine_codes[event]]
        previous = row_events[rows][row_events[rows] != _NO_EVENT]
        conflicts = previous[is_fault[previous] & (class_codes[previous] != class_codes[event])]
        if len(conflicts):
            raise InputError(
                f"rows {events.rows[conflicts[0]]} and {events.rows[event]} give different classes "
                "to the same time. Shorten one, or give the overlap a class of its own."
            )
        row_events[rows] = event
    if (row_events == _NO_EVENT).all():
        raise InputError(
            f"no event matches the data, which runs from {times.values.min()!s:.19} to "
            f"{times.values.max()!s:.19}. Check the events' dates and machines."
        )
    return row_events


def _match_event_machines(events: EventLog, machine: Categorical | None) -> list[int | None]:
    """Return each event's index into `machine.names`, or None if it applies to all machines.

    A machine that is not in the data gets the index `len(machine.names)`, which matches no row.
    """
    if events.machines is None:
        if machine is not None and len(machine.names) > 1:
            raise InputError("a column 'machine' is needed, since the data has several machines.")
        return [None] * len(events.rows)
    event_names = events.machines.names
    if machine is None:
        if len(event_names) > 1:
            raise InputError(
                t"several machines are named, but none in the data. Add {Setting('machine')}."
            )
        return [None] * len(events.rows)
    indices = [name_matching.find_name_index(name, machine.names) for name in event_names]
    unknown_machines = [
        name for name, index in zip(event_names, indices, strict=True) if index is None
    ]
    machines_without_events = [
        name for index, name in enumerate(machine.names) if index not in indices
    ]
    if unknown_machines and machines_without_events:
        raise InputError(
            f"{name_matching.format_list(unknown_machines)} has events but no data, and "
            f"{name_matching.format_list(machines_without_events)} has data but no events. "
            "Use the same machine names in both, or delete the events of machines with no data."
        )
    machine_codes = [*(len(machine.names) if index is None else index for index in indices), None]
    return [machine_codes[code] for code in events.machines.codes]
