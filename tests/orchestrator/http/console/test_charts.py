import re

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.history.results import HistoryResultRow
from orchestrator.http.console.charts import (
    TimeAxis,
    ValueAxis,
    build_line_chart,
    build_stacked_bars,
)
from orchestrator.monitoring.window_series import WindowSeries
from tests.orchestrator.history.history_builder import T0


def build_row(at, scores=(), observed_at=()):
    """Return a row with one `ok` window for each of `scores`, or a failed task without any."""
    result = pb.Result(error=pb.Error(code="timed_out"))
    if len(scores):
        prediction = pb.Prediction(
            classes=bytes(2 * len(scores)),
            status=bytes(len(scores)),
            anomaly_scores=np.array(scores, "<f4").tobytes(),
            estimated_f1=[0.875, 0.75, 1],
        )
        times = np.array(observed_at, "<f8").tobytes()
        result = pb.Result(prediction=prediction, window_observed_at=times)
    return HistoryResultRow(0, 0, "lot", "press", at, at, result, None)


@given(st.lists(st.tuples(st.floats(1, 2e11), st.floats(width=32)), min_size=1, max_size=20))
def test_any_readings_give_finite_coordinates_inside_the_plot(points):
    times, values = np.array(sorted(points, key=lambda point: point[0])).T
    scores = np.where(np.isfinite(values), np.abs(values), np.nan)
    for axis, y in (
        (ValueAxis.from_values(values), values),
        (ValueAxis.from_scores(scores), scores),
    ):
        chart = build_line_chart(TimeAxis.from_times(times), axis, times, y, band=(y, y))
        numbers = re.split("[MZh ]+", chart.line_path + chart.point_path + chart.band_path)
        assert all(0 <= float(number) <= 100 for number in numbers if number)
        assert len(chart.readouts) == np.isfinite(y).sum()
        assert 1 <= len({label for _, label in chart.value_ticks}) == len(chart.value_ticks) <= 7


def test_line_is_broken_at_a_missing_value_and_at_a_silence():
    times = T0 + np.array([0, 1, 2, 3, 4, 5, 6, 50, 51, 99.0])
    values = np.array([1, 1, np.nan, 1, 1, 1, 1, 1, 1, 1])
    chart = build_line_chart(TimeAxis(T0, T0 + 100), ValueAxis(0, 2, ()), times, values)
    assert re.findall(r"M([\d.]+)", chart.line_path) == ["0.00", "3.00", "50.00"]
    assert chart.point_path == "M99.00 50.0h0"


def test_time_ticks_are_round_utc_times():
    assert [label for _, label in TimeAxis(T0, T0 + 3600).list_ticks()] == [
        "18:00",
        "18:15",
        "18:30",
    ]


def test_one_deviant_window_among_many_is_charted():
    scores = np.full(50_000, 0.2)
    scores[31_234] = 9
    series = WindowSeries.from_rows([build_row(T0, scores, 1e9 + np.arange(len(scores)))])
    indices = series.select_peak_windows(
        TimeAxis.from_times(series.times).find_bins(series.times, 200)
    )
    assert len(indices) == 200
    assert 31_234 in indices
    assert (np.diff(series.times[indices]) > 0).all()


def test_one_untrusted_window_among_many_has_a_visible_bar():
    trusted_bars, ((_, top, _, height),) = build_stacked_bars(np.array([[9999, 1], [5, 0]]))
    assert (len(trusted_bars), top) == (2, 0)
    assert height > 5


def test_failed_task_is_placed_on_the_source_clock_with_an_estimate_of_zero():
    rows = [build_row(T0, [0.1], [1000]), build_row(T0 + 1), build_row(T0 + 2, [0.1], [3000])]
    times, estimates = WindowSeries.from_rows(rows).list_estimates()
    assert (times.tolist(), estimates[:, 0].tolist()) == ([1000, 2000, 3000], [0.875, 0, 0.875])


def test_two_clocks_are_never_mixed_on_one_axis():
    series = WindowSeries.from_rows([build_row(T0, [0.1], [1000]), build_row(T0 + 1, [0.1])])
    assert (series.has_source_clock, series.times.tolist()) == (False, [T0, T0 + 1])
