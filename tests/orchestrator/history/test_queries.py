"""`explain`, `results` and `report`, on a history with fixed timestamps."""

import csv
import io
import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.incidents import Topic
from orchestrator.history import results
from orchestrator.history.results import ResultFilter
from orchestrator.monitoring.plant_report import incident_curves
from orchestrator.monitoring.plant_report.history_summary import summarize_history
from orchestrator.monitoring.plant_report.machine_totals import compute_label_macro_f1
from orchestrator.monitoring.plant_report.rendering import (
    render_plant_report,
    serialize_plant_report,
)
from orchestrator.monitoring.timeline import build_timeline
from pipelines.kinds import Kind
from pipelines.metrics import compute_macro_f1
from tests.orchestrator.history.history_builder import SPECIAL_CHARACTER_NAME, T0, HistoryBuilder


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """One task per second. The press's sensor fails at 10 s, and a node at 30 s.

    The standby source answers from 16 s to 19 s.
    """
    history = HistoryBuilder(tmp_path_factory.mktemp("state"), ("press", SPECIAL_CHARACTER_NAME))
    for second in range(40):
        status = pb.UNTRUSTED if 10 <= second < 16 else pb.REPAIRED if 16 <= second < 19 else pb.OK
        lost = {"lost": ("pi-2", T0 + 29.2)} if second == 30 else {}
        note = "a sensor is stuck" if status == pb.UNTRUSTED else ""
        history.add_result(f"p{second}", T0 + second, (0, 1), status, note=note, **lost)
    history.add_result(
        "=cmd()\x1b[2J", T0 + 3.5, (0, 1, 1), machine=SPECIAL_CHARACTER_NAME, truth=(0, 1, 0)
    )
    history.add_result("late", T0 + 4.5, machine=SPECIAL_CHARACTER_NAME, error="timed_out")
    history.add_result("rehearsal", T0 + 5.5, drill=True)
    history.add_result("twin", T0 + 5.6, machine="press@fair")
    sensor = history.save_alert(history.add_incident(at=T0 + 11), closed_at=T0 + 19)
    history.add_mitigation(sensor, "use_standby", T0 + 12, T0 + 19)
    node = history.add_incident("pi-2", T0 + 29.99, Kind.NODE_FAILURE)
    history.add_mitigation(node, "quarantine_node", T0 + 30.1)
    history.add_incident(SPECIAL_CHARACTER_NAME, T0 + 2, drill=True)
    history.add_alarm(SPECIAL_CHARACTER_NAME, T0 + 3.5, ("<script>alert(1)</script>",))
    history.add_rollout("held_back", at=T0 + 20, machine=SPECIAL_CHARACTER_NAME)
    return history


def test_results_csv_has_one_row_per_window_without_drills_or_formulas(history, run_fogward):
    rows = list(
        csv.DictReader(
            io.StringIO(run_fogward("results", "--state", history.state_directory).stdout)
        )
    )
    assert Counter(row["machine"] for row in rows) == {"press": 80, f"'{SPECIAL_CHARACTER_NAME}": 4}
    assert not any(cell.startswith("=") for row in rows for cell in row.values())
    *labelled, failed = (row for row in rows if row["machine"] != "press")
    assert [row["true_label"] for row in labelled] == ["healthy", "'=wear<i>", "healthy"]
    assert (labelled[0]["at"], labelled[0]["confidence"]) == ("2030-03-17T17:46:43.500Z", "0.9")
    assert (failed["status"], failed["note"]) == ("error", "timed_out: no node answered")


def test_results_filters_by_machine_and_time_and_never_overwrites(history, run_fogward, tmp_path):
    period = "--since", "2030-03-17T17:46:45Z", "--until", "2030-03-17T18:46:47+01:00"
    command = (
        "results",
        "--state",
        history.state_directory,
        *period,
        "--machine",
        "press",
        "--drills",
    )
    assert run_fogward(*command, "--out", tmp_path / "r.jsonl").returncode == 0
    lines = [json.loads(line) for line in (tmp_path / "r.jsonl").read_text().splitlines()]
    exported = [(line["task_id"], line["drill"]) for line in lines]
    assert exported == [("p5", False), ("rehearsal", True), ("p6", False)]
    second_run = run_fogward(*command, "--out", tmp_path / "r.jsonl")
    assert (second_run.returncode, "exists" in second_run.stderr) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["results", "--machine", "pres"], "no machine 'pres'"),
        (["results", "--since", "17/03/30"], "is neither"),
        (["results", "--windows", "recent"], "--out NAME.npz"),
        (["explain", "' OR 1=1 --"], "no task, alarm or incident"),
    ],
)
def test_invalid_query_exits_2_with_cause(history, run_fogward, arguments, expected_message):
    process = run_fogward(*arguments, "--state", history.state_directory)
    assert (process.returncode, process.stdout) == (2, "")
    assert expected_message in process.stderr


def test_paging_with_equal_or_decreasing_times_yields_each_row_once(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "MAX_PAGE_BYTES", 150)
    history, times = HistoryBuilder(tmp_path), [5, 5, 5, 5, 5, 6, 1, 1, 2, 5]
    for number, at in enumerate(times):
        history.add_result(str(number), T0 + at)
    pages = list(results.iter_result_pages(history.database, ResultFilter(since=T0 + 2)))
    assert len(pages) > 2
    assert "".join(row.task_id for page in pages for row in page) == "80123495"


def test_timeline_lists_failed_attempts_and_mitigations(history):
    task = build_timeline(history.state_directory, "p30")
    assert [text for _, text in task.events] == [
        "The gateway accepted it.",
        "It went to pi-2.",
        "That attempt was given up after 790 ms: it went silent.",
        "It went to pi-1.",
        "pi-1 answered 2 windows: 1 healthy, 1 =wear<i>.",
    ]
    assert [alert.subject for alert in task.related_alerts] == ["pi-2"]
    (sensor,) = build_timeline(history.state_directory, "p12").related_alerts
    incident = build_timeline(history.state_directory, sensor.details.id)
    assert "It lasted 8.0 s." in incident.headline
    assert (T0 + 12, "Fogward switched press to its standby source.") in incident.events


def test_explain_strips_terminal_escapes_from_task_id(history, run_fogward):
    output = run_fogward("explain", "=cmd()\x1b[2J", "--state", history.state_directory).stdout
    assert "right on 2 of 3" in output
    assert "\x1b" not in output


def test_report_has_incident_metrics_and_marks_estimates(history, run_fogward, tmp_path):
    process = run_fogward(
        "report", history.state_directory, "--json", "--out", tmp_path / "plant.html"
    )
    report = json.loads(process.stdout)
    assert report["tasks"] == {"submitted": 42, "answered": 41}
    node, sensor = report["incidents"]
    metrics = [sensor[name] for name in ("t1", "t2", "t3", "fd", "re", "pr", "rr")]
    assert metrics == pytest.approx([-1, 1, 5, 6, 2 / 3, 0.5, 1])
    assert (node["machine"], node["fd"]) == ("press", pytest.approx(0.8, abs=1e-6))
    assert sensor["estimated"] is True
    assert report["machines"]["press"]["macro_f1"] is None
    labelled = report["machines"][SPECIAL_CHARACTER_NAME]
    assert (labelled["macro_f1"], labelled["trusted_but_wrong"]) == (pytest.approx(2 / 3), 1)
    page = (tmp_path / "plant.html").read_text()
    assert "recovered (estimate)" in page
    assert not any(text in page for text in ("<script", "<i>", "<b>[red]", "<press>", "http"))


def test_report_with_labels_measures_drop_missed_by_guard(tmp_path):
    history = HistoryBuilder(tmp_path)
    for second in range(30):
        history.add_result(f"t{second}", T0 + second, (0, int(not 8 <= second < 14)), truth=(0, 1))
    history.save_alert(history.add_incident(at=T0 + 12), closed_at=T0 + 16)
    summary = summarize_history(history.database, ResultFilter(since=T0 + 12.5))
    (incident,) = serialize_plant_report(summary)["incidents"]
    assert (incident["estimated"], incident["fd"]) == (False, 6)
    assert incident["pr"] == pytest.approx(1 / 3)
    assert "measured against labels" in render_plant_report(summary)


def test_downsampled_curve_is_estimate_even_with_labels(tmp_path, monkeypatch):
    monkeypatch.setattr(incident_curves, "MAX_CURVE_STEPS", 4)
    history = HistoryBuilder(tmp_path)
    for second in range(20):
        history.add_result(f"t{second}", T0 + second, (0,) * 4 + (second % 2,), truth=(0,) * 5)
    history.save_alert(history.add_incident(at=T0 + 8), closed_at=T0 + 12)
    (incident_curve,) = summarize_history(history.database, ResultFilter()).incident_curves
    assert (
        incident_curve.outcome,
        incident_curve.is_estimated,
        len(incident_curve.curve.times),
    ) == ("absorbed", True, 3)
    assert incident_curve.curve.compute_mean(T0, T0 + 18) == pytest.approx(
        (1 + 8 / 9) / 2, abs=0.01
    )


def test_curve_of_long_incident_keeps_short_drop(tmp_path):
    history = HistoryBuilder(tmp_path)
    for number, second in enumerate([*range(12), *range(3600, 86_400, 3600)]):
        history.add_result(
            f"t{number}", T0 + second, status=pb.UNTRUSTED if second in (5, 6) else pb.OK
        )
    history.add_incident(at=T0 + 6)
    (incident_curve,) = summarize_history(history.database, ResultFilter()).incident_curves
    assert (incident_curve.resilience.fd, incident_curve.task_counts) == (
        2,
        {"marked untrusted": 1},
    )


@pytest.mark.parametrize(
    ("status", "expected"), [(pb.OK, ("unrecovered", 3)), (pb.REPAIRED, ("recovered", 4))]
)
def test_dip_that_ends_only_with_its_hazard_is_unrecovered(tmp_path, status, expected):
    history = HistoryBuilder(tmp_path)
    for second, each in enumerate([pb.OK] * 5 + [pb.UNTRUSTED] * 4 + [status] * 3 + [pb.OK] * 5):
        history.add_result(f"t{second}", T0 + second, status=each)
    history.save_alert(history.add_incident(at=T0 + 6), closed_at=T0 + 11)
    (incident_curve,) = summarize_history(history.database, ResultFilter()).incident_curves
    assert (incident_curve.outcome, incident_curve.resilience.fd) == expected


def test_untrusted_results_with_a_high_estimate_show_no_dip(tmp_path):
    history, extra = HistoryBuilder(tmp_path), pb.Result()
    extra.prediction.estimated_f1[:] = 0.95, 0.9, 1
    for second in range(10):
        history.add_result(f"t{second}", T0 + second, status=pb.UNTRUSTED, extra=extra)
    history.add_incident(at=T0 + 2)
    (incident_curve,) = summarize_history(history.database, ResultFilter()).incident_curves
    assert incident_curve.outcome == "absorbed"


def test_open_silence_incident_is_unrecovered(tmp_path):
    history = HistoryBuilder(tmp_path)
    for second in range(5):
        history.add_result(f"t{second}", T0 + second)
    history.add_incident(at=T0 + 20, topic=Topic.SILENCE)
    summary = summarize_history(history.database, ResultFilter(), now=T0 + 3620)
    assert [incident_curve.outcome for incident_curve in summary.incident_curves] == ["unrecovered"]
    assert summary.alert_statistics["press", "silence"].total_duration_s == pytest.approx(
        3600, abs=0.01
    )


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-1, 3)), min_size=1, max_size=30))
def test_label_macro_f1_equals_training_macro_f1(pairs):
    confusion_counts = Counter(
        (str(true), "unknown" if predicted < 0 else str(predicted)) for true, predicted in pairs
    )
    assert compute_label_macro_f1(confusion_counts) == pytest.approx(
        compute_macro_f1(*np.array(pairs).T)
    )


def test_report_of_unrelated_directory_exits_2_with_cause(run_fogward, tmp_path):
    process = run_fogward("report", tmp_path)
    assert process.returncode == 2
    assert "neither a campaign run directory nor a plant state directory" in process.stderr
