"""Loads the data to replay, and the events in it: from an events file, or from its labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipelines.arrays import Floats, Ints
from pipelines.backtest.timeline import convert_to_seconds
from pipelines.bundle import Bundle
from pipelines.data import name_matching
from pipelines.data.dataset import Dataset, ReadOptions
from pipelines.data.dataset_builder import RawRecords, build_dataset
from pipelines.data.healthy_states import merge_healthy_states
from pipelines.data.labels import MISSING_CODE, Categorical, find_healthy_names
from pipelines.data.limits import check_names
from pipelines.data.loader import read_records
from pipelines.data.windowing import find_value_changes
from pipelines.errors import InputError, Setting


@dataclass(frozen=True)
class Event:
    """A fault that lasts for the interval [start, end), in the unit of a `Timeline`."""

    machine: str | None
    """None if the event applies to every machine."""
    name: str
    start: float
    end: float


def load_recording(
    spec: str, read_options: ReadOptions, bundle: Bundle
) -> tuple[Dataset, list[Event] | None]:
    """Return the windows of `spec`, and its events, or None if it has neither events nor labels.

    `read_options` include those stored in `bundle`, whose label column may be absent.
    """
    try:
        records, source = read_records(spec, read_options, bundle.channels)
        check_names(records.machine.names if records.machine else ())
        if records.label is None:
            if read_options.label != bundle.read_options.label:
                raise InputError(t"there is no column for {Setting('label', read_options.label)}.")
            return build_dataset(records, source, bundle.channels), None
        label = _resolve_labels(records, bundle)
        read_options = records.read_options.model_copy(update={"healthy_states": ()})
        dataset = build_dataset(
            replace(records, label=label, read_options=read_options), source, bundle.channels
        )
        if dataset.time is None:
            events = _find_window_events(dataset)
        elif read_options.events:
            events = _read_logged_events(records)
        else:
            events = _find_row_events(records, label)
        check_names(event.name for event in events)
        return dataset, events
    except InputError as error:
        raise InputError(t"{spec}: {error}") from error


def _resolve_labels(records: RawRecords, bundle: Bundle) -> Categorical:
    """Return the labels of `records`, with the empty name for all that are healthy or missing."""
    assert records.label is not None
    label, read_options = records.label, records.read_options
    if not read_options.events:
        label, read_options, _ = merge_healthy_states(label, read_options)
    healthy_names = [
        *filter(None, [read_options.healthy]),
        *find_healthy_names(label.names, read_options.label),
        *(bundle.classes if bundle.healthy is None else ()),
    ]
    is_healthy = [
        name_matching.find_name_index(name, healthy_names) is not None for name in label.names
    ]
    if (
        not any(is_healthy)
        and not (label.codes == MISSING_CODE).any()
        and name_matching.find_missing_names(label.names, bundle.classes)
    ):
        raise InputError(
            t"none of the labels {name_matching.format_list(label.names)} is known to mean no "
            t"fault. Name it with {Setting('healthy')}."
        )
    codes = np.append(np.where(is_healthy, 0, np.arange(1, len(label.names) + 1)), 0)
    return Categorical(codes[label.codes], ("", *label.names))


def _read_logged_events(records: RawRecords) -> list[Event]:
    """Return the events file's faults at their own times, which may lie between two samples."""
    from pipelines.data.tables.event_log import read_event_log

    log = read_event_log(records.read_options)
    healthy_code = name_matching.find_name_index(log.read_options.healthy or "", log.classes.names)
    starts, ends = convert_to_seconds(log.starts.values), convert_to_seconds(log.ends)
    machines: Sequence[str | None] = [None] * len(starts)
    if log.machines and records.machine:
        data_names = records.machine.names
        indices = name_matching.find_name_indices(log.machines.names, data_names)
        names = [
            name if index is None else data_names[index]
            for name, index in zip(log.machines.names, indices, strict=True)
        ]
        machines = [names[code] if code != MISSING_CODE else None for code in log.machines.codes]
    return [
        Event(machines[index], log.classes.names[code], float(starts[index]), float(ends[index]))
        for index in np.argsort(starts, kind="stable")
        if (code := log.classes.codes[index]) != healthy_code
    ]


def _find_row_events(records: RawRecords, label: Categorical) -> list[Event]:
    """Return the runs of labelled rows, which may be shorter than a window or during a stop."""
    assert records.time is not None
    times = convert_to_seconds(records.time)
    machine = records.machine or Categorical(np.zeros(len(times), int), ())
    order = np.lexsort([times, machine.codes])
    return _find_runs(label, machine, order, times[order])


def _find_window_events(dataset: Dataset) -> list[Event]:
    """Return the runs of labelled windows, by their index among their machine's windows."""
    assert dataset.y is not None
    machine = Categorical(np.zeros(len(dataset), int), ())
    if dataset.machine is not None:
        machine_names, codes = np.unique(dataset.machine, return_inverse=True)
        machine = Categorical(codes, tuple(machine_names.tolist()))
    order = np.argsort(machine.codes, kind="stable")
    indices = np.arange(len(order)) - np.searchsorted(machine.codes[order], machine.codes[order])
    label = Categorical(dataset.y, dataset.classes)
    return _find_runs(label, machine, order, indices.astype(float))


def _find_runs(label: Categorical, machine: Categorical, order: Ints, times: Floats) -> list[Event]:
    """Return an event per run of one named label. `times` are in `order`."""
    codes, machine_codes = label.codes[order], machine.codes[order]
    firsts = np.flatnonzero(find_value_changes(codes) | find_value_changes(machine_codes))
    lasts = np.append(firsts[1:], len(order)) - 1
    intervals = np.diff(times)
    step = np.median(intervals[intervals > 0]) if (intervals > 0).any() else 1.0
    events = [
        Event(
            machine.names[machine_codes[first]] if machine.names else None,
            name,
            float(times[first]),
            float(times[last] + step),
        )
        for first, last in zip(firsts, lasts, strict=True)
        if (name := label.names[codes[first]])
    ]
    return sorted(events, key=lambda event: event.start)
