"""Converts long-form and mixed-rate historian exports to one row per time step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pipelines.arrays import Bools, Floats, Ints
from pipelines.data import clock_steps, limits
from pipelines.data.audit.samples import audit_samples
from pipelines.data.dataset_builder import RawRecords, format_duplicate_note
from pipelines.data.labels import MISSING_CODE, Categorical
from pipelines.data.tables.resampling import SamplingInterval, TimeGrid, estimate_sampling_interval
from pipelines.errors import MalformedRowsError, Message, Setting


@dataclass(frozen=True)
class SensorSamples:
    """One sensor's values, with the index of the record that each belongs to."""

    rows: Ints
    values: Floats
    is_empty: Bools
    """True for an empty cell, as opposed to one with a missing-value marker."""

    def select(self, mask: Bools) -> SensorSamples:
        return SensorSamples(self.rows[mask], self.values[mask], self.is_empty[mask])


@dataclass(frozen=True)
class LongFormRows:
    """The tag and the value of each row of a long-form table, as integer codes."""

    tags: Ints
    values: Ints


def split_by_tag(tags: pd.Series, values: pd.Series) -> tuple[dict[str, pd.Series], LongFormRows]:
    """Return each tag's `values`, sorted by tag, and the codes of all rows."""
    if tags.isna().any():
        rows = tags.index[tags.isna()]
        raise MalformedRowsError(f"row {rows[0]:,} has no tag. Fill it in.", rows)
    limits.check_shape(0, tags.nunique())
    return (
        {str(tag): cells for tag, cells in values.groupby(tags, sort=True)},
        LongFormRows(tags.factorize()[0], values.factorize()[0]),
    )


def pivot_to_wide(
    records: RawRecords,
    sensors: Sequence[SensorSamples],
    label_rows: Ints,
    stopped_rows: Ints,
    long_form: LongFormRows | None,
    bundle_channels: Sequence[str] | None,
) -> RawRecords:
    """Return `records` with `x` built from `sensors`, resampled if their timestamps differ.

    `records` has one entry per file row, except for `label` and `stopped`, which may come from a
    tag. Their row indices are `label_rows` and `stopped_rows`. `bundle_channels` is None in
    training.
    """
    period_s = records.read_options.period_s
    if records.time is None:
        return replace(records, x=_stack_columns([sensor.values for sensor in sensors]))
    time_us = records.time.astype(np.int64)
    series, first_rows = assign_series_ids(records)
    if long_form is None:
        x = _stack_columns([sensor.values for sensor in sensors])
        sparse_sensors = [_extract_sparse_samples(sensor, series, time_us) for sensor in sensors]
        if period_s is None and not any(sparse_sensors):
            return replace(records, x=x)
        sensors = [sparse or sensor for sparse, sensor in zip(sparse_sensors, sensors, strict=True)]
        clock = _MonotonicClock(records, series, np.zeros_like(series), x)
    else:
        clock = _MonotonicClock(records, series, long_form.tags, long_form.values[:, None])
    notes = list(records.notes)
    if duplicate_count := int(np.count_nonzero(~clock.is_original)):
        notes.append(format_duplicate_note(duplicate_count))
        sensors = [sensor.select(clock.is_original[sensor.rows]) for sensor in sensors]
    intervals = [
        estimate_sampling_interval(series[sensor.rows], clock.time_us[sensor.rows])
        for sensor in sensors
    ]
    grid = TimeGrid(series, clock.time_us, intervals, period_s)
    columns, angle_periods, read_options = audit_samples(
        records.channels or bundle_channels or (),
        [sensor.values for sensor in sensors],
        records.read_options,
        is_training=bundle_channels is None,
    )
    label, stopped, source_rows = records.label, records.stopped, first_rows[grid.series]
    if label is not None:
        label = Categorical(
            grid.resample_states(label_rows, label.codes, MISSING_CODE), label.names
        )
    if stopped is not None:
        stopped = grid.resample_states(stopped_rows, stopped.astype(int), 0) > 0
    return replace(
        records,
        x=_stack_columns(
            [
                grid.resample_values(sensor.rows, values, interval, angle_period)
                for sensor, values, interval, angle_period in zip(
                    sensors, columns, intervals, angle_periods, strict=True
                )
            ]
        ),
        read_options=read_options.model_copy(update={"period_s": grid.period_us / 1e6}),
        label=label,
        group=None if records.group is None else records.group[source_rows],
        machine=records.machine
        and Categorical(records.machine.codes[source_rows], records.machine.names),
        time=clock.restore_grid_times(grid),
        breaks=np.diff(grid.time.astype(np.int64), prepend=0) != grid.period_us,
        stopped=stopped,
        row=None,
        notes=(*notes, _format_grid_note(grid, intervals)),
    )


def assign_series_ids(records: RawRecords) -> tuple[Ints, Ints]:
    """Return each record's (machine, group) id in order of appearance, and each id's first row."""
    key = np.zeros(len(records.x), int) if records.group is None else records.group
    if records.machine is not None:
        key = key * len(records.machine.names) + records.machine.codes
    series = pd.factorize(key)[0]
    return series, np.flatnonzero(np.diff(np.maximum.accumulate(series), prepend=-1))


class _MonotonicClock:
    """The times of a table's rows, shifted after each backward step so that none repeats."""

    def __init__(
        self, records: RawRecords, series: Ints, tags: Ints, values: Floats | Ints
    ) -> None:
        time_us = np.asarray(records.time).astype(np.int64)
        originals: Ints = np.arange(len(series))
        if records.has_dates:
            originals = clock_steps.find_original_rows(series, time_us, values, tags)
        self.is_original: Bools = originals == np.arange(len(series))
        rows = np.flatnonzero(self.is_original)
        self._series, self._offsets_us = series, np.zeros_like(time_us)
        self._offsets_us[rows] = clock_steps.find_table_epochs(
            series[rows], tags[rows], time_us[rows], records.has_dates
        )[1]
        self._offsets_us = self._offsets_us[originals]
        self.time_us: Ints = time_us + self._offsets_us

    def restore_grid_times(self, grid: TimeGrid) -> NDArray[np.datetime64]:
        """Return the times of `grid`, which was built on `time_us`, on the clock of the file."""
        grid_offsets_us = np.zeros(len(grid.time), "timedelta64[us]")
        shifted = pd.DataFrame({"series": self._series, "offset": self._offsets_us})
        shifted = shifted.assign(time=self.time_us)[self._offsets_us != 0]
        starts = shifted.groupby(["series", "offset"], as_index=False)["time"].min()
        for series, offset_us, start_us in starts.to_numpy():
            first, end = np.searchsorted(grid.series, [series, series + 1])
            start = np.datetime64(int(start_us) - grid.period_us // 2, "us")
            grid_offsets_us[first + np.searchsorted(grid.time[first:end], start) : end] = offset_us
        return np.asarray(grid.time - grid_offsets_us)


def _extract_sparse_samples(
    sensor: SensorSamples, series: Ints, time_us: Ints
) -> SensorSamples | None:
    """Return the non-empty samples of a slower sensor with a regular interval, else None."""
    if sensor.is_empty.mean() < 0.45:
        return None
    rows = sensor.rows[~sensor.is_empty]
    interval = estimate_sampling_interval(series[rows], time_us[rows])
    if interval is None or not interval.is_regular or np.mean(np.diff(rows) == 1) > 0.9:
        return None
    return sensor.select(~sensor.is_empty)


def _stack_columns(columns: Sequence[Floats]) -> Floats:
    with np.errstate(over="ignore"):
        return np.array(columns, np.float32).T


def _format_grid_note(grid: TimeGrid, intervals: Sequence[SamplingInterval | None]) -> str:
    note = t"Resampled to a period of {grid.period_us / 1e6:g} s (see {Setting('period_s')})."
    slow_count = sum(
        interval is None or interval.interval_us > 1.5 * grid.period_us for interval in intervals
    )
    if slow_count:
        note += t" {slow_count} of {len(intervals)} sensors are slower, and hold their last value."
    return Message(note)
