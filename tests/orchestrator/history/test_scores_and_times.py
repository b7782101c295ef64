"""Anomaly scores, each window's time and a drill's real result, in exports and the report."""

import csv
import io
import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fognode.serde import fill_prediction
from fognode.wire.tensors import encode_times
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.history.results import ResultFilter, iter_result_pages
from orchestrator.monitoring.plant_report import source_timeline
from orchestrator.monitoring.plant_report.history_summary import summarize_history
from orchestrator.monitoring.plant_report.rendering import (
    render_plant_report,
    serialize_plant_report,
)
from orchestrator.monitoring.result_export import write_results
from orchestrator.monitoring.serializers import serialize_results
from orchestrator.monitoring.timeline import build_timeline
from pipelines.alarms import SensorDeviation
from pipelines.guard.answer import Answer, Deviations
from tests.orchestrator.history.history_builder import CLASSES, T0, HistoryBuilder

OBSERVED_AT = 1_500_000_000.0
"""2017-07-14 02:40:00 UTC."""


def build_scored_result(task_id):
    """Return a result of a healthy window and, one hour later, an unknown one."""
    values = np.array([[0.5, 0.1], [7.25, 0]])
    channels = np.array([[0, 2], [2, -1]])
    deviations = Deviations(channels, values, np.zeros((2, 2), int), values * 10, values)
    answer = Answer(np.array([0, -1]), np.eye(2), np.zeros(2, int))
    result = pb.Result(task_id=task_id, class_names=CLASSES, observed_at=OBSERVED_AT + 3600)
    result.window_observed_at = encode_times([OBSERVED_AT, OBSERVED_AT + 3600])
    fill_prediction(
        result.prediction,
        replace(answer, anomaly_score=values[:, 0], deviations=deviations),
        ["flow", "speed", "=temp<b>"],
        pb.Tensor(),
    )
    return result


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    history = HistoryBuilder(tmp_path_factory.mktemp("state"))
    history.add_result("unscored", T0, extra=pb.Result(observed_at=OBSERVED_AT - 3600))
    extra = pb.Result(real_result=build_scored_result("drilled"))
    history.add_result("drilled", T0 + 1, (1, 1), drill=True, extra=extra)
    sensors = (SensorDeviation("=temp<b>", 7.25, "mean", 72.5, 7.25),)
    history.save_alert(history.add_alarm(), sensors=sensors, observed_at=OBSERVED_AT + 3600)
    return history


def export_results(history, output_format, **options):
    file = io.StringIO()
    pages = iter_result_pages(history.database, ResultFilter(**options))
    assert write_results(map(serialize_results, pages), output_format, file) == 2
    return file.getvalue().splitlines()


def test_csv_has_each_windows_time_score_and_channels(history):
    columns = "label", "drill", "observed_at", "anomaly_score", "top_channels"
    rows = csv.DictReader(export_results(history, "csv"))
    assert [tuple(row[name] for name in columns) for row in rows] == [
        ("healthy", "false", "2017-07-14T01:40:00.000Z", "", ""),
        ("healthy", "false", "2017-07-14T02:40:00.000Z", "0.5", "flow; =temp<b>"),
        ("unknown", "false", "2017-07-14T03:40:00.000Z", "7.25", "'=temp<b>"),
    ]


def test_json_lines_with_drills_have_the_real_result_and_the_drills(history):
    lines = export_results(history, "jsonl", include_drills=True)
    unscored, real, drill = map(json.loads, lines)
    assert (unscored["anomaly_score"], unscored["top_channels"]) == (None, None)
    assert (real["drill"], drill["drill"], drill["labels"]) == (False, True, [CLASSES[1]] * 2)
    assert real["anomaly_score"] == [0.5, 7.25]
    assert real["top_channels"] == [["flow", "=temp<b>"], ["=temp<b>"]]
    assert real["window_observed_at"] == ["2017-07-14T02:40:00.000Z", real["observed_at"]]


def test_report_uses_the_sources_clock_and_names_sensors(history):
    summary = summarize_history(history.database, ResultFilter())
    machine = serialize_plant_report(summary)["machines"]["press"]
    assert (machine["max_anomaly_score"], machine["deviant_channels"]) == (7.25, {"=temp<b>": 1})
    assert machine["first_observed_at"] == "2017-07-14T01:40:00.000Z"
    assert summary.machines["press"].source_timeline.count_by_column(3)[:, 0].tolist() == [1, 1, 1]
    page = render_plant_report(summary)
    assert "=temp&lt;b&gt; is 72.5 (expected 7.25)" in page
    assert (page.count("2017-07-14 03:40:00"), "temp<b>" in page) == (2, False)


def test_explain_gives_the_real_result_of_a_drill(history):
    events = build_timeline(history.state_directory, "drilled").events
    assert "Without the drill: 1 healthy, 1 unknown." in [text for _, text in events]


@given(st.lists(st.lists(st.floats(-1, 3e11), max_size=9), max_size=6))
def test_source_timeline_counts_each_known_time_once_in_bounded_memory(batches):
    timeline = source_timeline.SourceTimeline(max_bucket_count=4)
    for times in batches:
        timeline.add_windows(np.array(times), np.zeros(len(times), np.uint8))
    known_times = [time for times in batches for time in times if 0 < time < 2e11]
    assert bool(timeline) == bool(known_times)
    if known_times:
        counts = timeline.count_by_column(timeline.get_column_count(240))
        assert counts.sum() == len(known_times)
        assert np.count_nonzero(counts) <= 4
