"""Builds the charts of a machine's page, on one time axis."""

import math
import sqlite3
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from orchestrator.history.alerts import iter_alerts_in_range
from orchestrator.history.machine_results import ResultSample, read_latest_results, sample_results
from orchestrator.http.console import charts
from orchestrator.http.console.charts import LineChart, TimeAxis, ValueAxis, build_line_chart
from orchestrator.http.console.fleet_view import MachineView
from orchestrator.monitoring.expected_ranges import RangeModel
from orchestrator.monitoring.resilience import DEFAULT_THRESHOLD
from orchestrator.monitoring.sensor_series import SensorSeries, build_sensor_series, rank_channels
from orchestrator.monitoring.window_series import OUTCOME_NAMES, WindowSeries
from pipelines.alarms import Alarm
from pipelines.arrays import Floats, Ints

MAX_TASKS = 240
SENSORS_PER_PAGE = 12
_MAX_POINTS, _MAX_STATUS_BARS, _MAX_SHADED_ALARMS = 200, 60, 200


@dataclass(frozen=True)
class SensorChart:
    channel: str
    chart: LineChart | None = None
    """None if no reading is known."""
    shows_sd: bool = False
    deviant_count: int = 0
    is_deviant_now: bool = False


@dataclass(frozen=True)
class MachineCharts:
    axis: TimeAxis
    has_source_clock: bool
    is_sampled: bool
    alarm_intervals: list[list[float]]
    score: LineChart
    estimate: LineChart
    outcome_bars: dict[str, list[tuple[float, ...]]]
    outcome_counts: dict[str, int]
    class_counts: list[tuple[str, int]]
    sensors: list[SensorChart]
    has_all_readings: bool


def read_period_results(
    database: sqlite3.Connection, machine: str, period_s: float | None, now: float
) -> ResultSample:
    """Return the results of the last `period_s` or, if that is None, the latest ones."""
    if period_s is None:
        return ResultSample(read_latest_results(database, machine, math.inf, MAX_TASKS), False)
    return sample_results(database, machine, now - period_s, now, MAX_TASKS)


def read_alarm_results(database: sqlite3.Connection, alarm: Alarm, now: float) -> ResultSample:
    """Return results from before `alarm` opened until after it closed."""
    end = alarm.closed_at or now
    until = end + (end - alarm.opened_at) / 4
    earlier_rows = read_latest_results(database, alarm.machine, alarm.opened_at, MAX_TASKS // 3)
    rows, is_partial = sample_results(database, alarm.machine, alarm.opened_at, until, MAX_TASKS)
    return ResultSample(earlier_rows + rows, is_partial)


def build_machine_charts(
    state_directory: Path,
    database: sqlite3.Connection,
    machine: MachineView,
    model: RangeModel,
    sample: ResultSample,
    sensor_page: int,
    alarm: Alarm | None,
) -> MachineCharts | None:
    """Return the charts, or None without a result. The sensors of `alarm` come first.

    A task in a drill is shown as it would have been without the drill, which must hide no fault.
    """
    rows = [real_row for row in sample.rows if (real_row := row.get_real_row())]
    if not rows:
        return None
    series = WindowSeries.from_rows(rows)
    axis = TimeAxis.from_times(series.times)
    indices = series.select_peak_windows(axis.find_bins(series.times, _MAX_POINTS))
    times, scores = series.times[indices], series.scores[indices]
    sensors = build_sensor_series(
        state_directory, model, series, indices, machine.disabled_channels
    )
    alarms = [alarm] if alarm else [view.alert.details for view in machine.alerts]
    first_channels = [
        sensor.channel for each in alarms if isinstance(each, Alarm) for sensor in each.sensors
    ]
    channels = model.manifest.channels
    columns = rank_channels(channels, sensors, [*machine.disabled_channels, *first_channels])
    counts = _count_outcomes(series, axis)
    return MachineCharts(
        axis,
        series.has_source_clock,
        sample.is_partial,
        axis.scale_intervals(_iter_alarm_intervals(database, machine.status.name, series)),
        build_line_chart(axis, ValueAxis.from_scores(scores), times, scores, threshold=1),
        _build_estimate_chart(series, axis),
        dict(zip(OUTCOME_NAMES, charts.build_stacked_bars(counts), strict=True)),
        dict(zip(OUTCOME_NAMES, counts.sum(0).tolist(), strict=True)),
        _count_classes(series),
        [
            _build_sensor_chart(channels[column], sensors, column, axis, times)
            for column in select_page(columns, sensor_page)
        ],
        has_all_readings=sensors.stored_count >= 0.9 * len(indices),
    )


def select_page[T](items: Sequence[T], sensor_page: int) -> Sequence[T]:
    return items[(sensor_page - 1) * SENSORS_PER_PAGE :][:SENSORS_PER_PAGE]


def _iter_alarm_intervals(
    database: sqlite3.Connection, machine: str, series: WindowSeries
) -> Iterator[tuple[float, float]]:
    """Yield the start and the end of each real alarm, on the clock of `series`."""
    recorded_times = np.maximum.accumulate([row.at for row in series.rows])[series.row_indices]

    def convert_time(recorded_at: float, observed_at: float | None) -> float:
        if series.has_source_clock and observed_at:
            return observed_at
        return float(np.interp(recorded_at, recorded_times, series.times))

    alerts = iter_alerts_in_range(
        database, "alarm", recorded_times[0], recorded_times[-1] + 1, machine
    )
    for alert in list(islice(alerts, _MAX_SHADED_ALARMS)):
        if isinstance(alarm := alert.details, Alarm) and not alert.drill:
            yield (
                convert_time(alarm.opened_at, alarm.observed_at),
                convert_time(alarm.closed_at, alarm.observed_until)
                if alarm.closed_at
                else math.inf,
            )


def _build_estimate_chart(series: WindowSeries, axis: TimeAxis) -> LineChart:
    times, estimates = series.list_estimates()
    values, low, high = estimates.T
    value_axis = ValueAxis(0, 1.05, (0, DEFAULT_THRESHOLD, 1))
    return build_line_chart(
        axis, value_axis, times, values, band=(low, high), threshold=DEFAULT_THRESHOLD
    )


def _count_outcomes(series: WindowSeries, axis: TimeAxis) -> Ints:
    """Return the number of windows, shape (bins of `axis`, `OUTCOME_NAMES`)."""
    bin_count = min(max(len(np.unique(series.times)) // 2, 1), _MAX_STATUS_BARS)
    counts = np.zeros((bin_count, len(OUTCOME_NAMES)), int)
    np.add.at(counts, (axis.find_bins(series.times, bin_count), series.outcomes), 1)
    return counts


def _count_classes(series: WindowSeries) -> list[tuple[str, int]]:
    counts = Counter[str]()
    pairs = zip(series.row_indices.tolist(), series.classes.tolist(), strict=True)
    for (row_index, class_index), count in Counter(pairs).items():
        if (result := series.rows[row_index].result).HasField("prediction"):
            counts["unknown" if class_index < 0 else result.class_names[class_index]] += count
    return counts.most_common()


def _build_sensor_chart(
    channel: str, sensors: SensorSeries, column: int, axis: TimeAxis, times: Floats
) -> SensorChart:
    values, low, high = (array[:, column] for array in (sensors.values, sensors.low, sensors.high))
    if not np.isfinite(values).any():
        return SensorChart(channel)
    is_deviant = sensors.is_deviant[:, column]
    value_axis = ValueAxis.from_values(values, low, high)
    chart = build_line_chart(
        axis, value_axis, times, values, band=(low, high), is_marked=is_deviant
    )
    shows_sd = bool(sensors.shows_sd[column])
    return SensorChart(channel, chart, shows_sd, int(is_deviant.sum()), bool(is_deviant[-1]))
