"""Tests run evaluation on small synthetic histories with known results."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import f1_score

from experiments.campaign.report.artifacts import _write_csv
from experiments.campaign.report.html import render_campaign_report
from experiments.campaign.report.markdown import render_markdown_summary
from experiments.campaign.report.summary import build_run_summary
from experiments.campaign.scoring.factorial_analysis import FactorialAnalysis
from experiments.campaign.scoring.policy_metrics import score_tasks
from experiments.campaign.scoring.run_evaluation import RunEvaluation, compare_runs
from experiments.campaign.scoring.run_history import RunHistory, ScoredTask
from experiments.testbed.gate import Gate
from experiments.testbed.ground_truth import (
    InjectedHazard,
    InjectionInterval,
    RunConfig,
    RunParameters,
    Scenario,
    TaskContext,
    TaskGroundTruth,
)
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.incidents import Incident, Topic
from orchestrator.core.policy import Reflexes
from orchestrator.history.reader import AttemptRow, StoredResult
from pipelines.guard.answer import Finding
from pipelines.kinds import Kind, Layer, Mode

TRUE_CLASSES, WRONG_CLASSES = [0, 0, 1, 1], [1, 1, 0, 0]
STUCK = InjectedHazard(
    Kind.SENSOR_FAILURE, Layer.DATA, 1, "stuck", ("TS2",), verified_effect="it changed"
)
FROZEN = InjectedHazard(
    Kind.NODE_FAILURE, Layer.CYBER_PHYSICAL, 1, "frozen", verified_effect="it stopped"
)


def make_task(
    submitted_at,
    classes=TRUE_CLASSES,
    status=(0,) * 4,
    *,
    interval_id="",
    true_classes=TRUE_CLASSES,
    clean=TRUE_CLASSES,
    retried_at=None,
    scenario="",
):
    context = TaskContext(
        "m",
        "n",
        submitted_at,
        (interval_id,) if interval_id else (),
        scenario,
        is_hazard_task=bool(interval_id),
    )
    ended_at = (retried_at or submitted_at) + 0.5
    attempts = [AttemptRow("t", "n", False, retried_at or submitted_at, ended_at, None)]
    if retried_at:
        attempts.insert(0, AttemptRow("t", "n", False, submitted_at, retried_at, "n is silent"))
    result = pb.Result(error=pb.Error(code="node_lost"))
    if classes is not None:
        prediction = pb.Prediction(classes=np.array(classes, "<i2").tobytes(), status=bytes(status))
        prediction.runtime.shape[:] = 0, 6
        result = pb.Result(prediction=prediction)
    ground_truth = TaskGroundTruth(
        f"t{submitted_at}", "default", context, np.array(true_classes), np.array(clean)
    )
    return ScoredTask(ground_truth, StoredResult(b"", ended_at, result), attempts)


def replace_context(scored_task, **changes):
    return replace(
        scored_task,
        ground_truth=replace(
            scored_task.ground_truth, context=replace(scored_task.context, **changes)
        ),
    )


def make_run(tasks, injection=STUCK, **parameters):
    config = RunConfig(
        RunParameters("synthetic", **parameters),
        {"default": Reflexes()},
        {"m": "n"},
        {"m": {"TS2": 0.3}},
    )
    return RunHistory(
        Path(),
        config,
        tasks,
        {},
        {"e": InjectionInterval("e", "m", (injection,), 10, 14)},
        [],
        [],
        [],
    )


def make_factorial_run(error_fraction):
    """Return a 2x2 factorial run in which shift corrupts `error_fraction` of tasks, and
    noise none.
    """
    tasks, scenarios, intervals = [make_task(0)], {}, {}
    for index in range(200):
        name, levels = str(index), {"noise": index % 2 * 2, "shift": index // 2 % 2}
        scenarios[name] = Scenario(name, index, 0, "m", levels)
        intervals[name] = InjectionInterval(name, "m", (STUCK,), index + 1, index + 1.9, name)
        is_corrupted = index // 4 / 50 < error_fraction * levels["shift"]
        tasks.append(
            make_task(
                index + 1,
                WRONG_CLASSES if is_corrupted else TRUE_CLASSES,
                interval_id=name,
                scenario=name,
            )
        )
    tasks[0] = replace_context(tasks[0], is_scored=False)
    return replace(
        make_run(tasks, planned_scenario_count=200, design="full"),
        scenarios=scenarios,
        intervals=intervals,
    )


def test_score_tasks_matches_manual_calculation():
    # The windows are: correct; a silent error; wrong but untrusted; unknown; wrong even when clean.
    delivered, true_classes, clean = [0, 1, 0, -1, 0], [0, 0, 1, 1, 1], [0, 0, 1, 1, 0]
    scores = score_tasks(
        [make_task(0, delivered, (0, 1, 3, 0, 0), true_classes=true_classes, clean=clean)]
    )
    before, after = (
        f1_score(true_classes, item, labels=[0, 1], average="macro") for item in (clean, delivered)
    )
    assert scores["performance_lost"] == pytest.approx(before - after)
    assert (scores["silent_errors"], scores["coverage"]) == pytest.approx((1 / 5, 4 / 5))


def test_score_tasks_all_rejected_loses_all_performance():
    scores = score_tasks([make_task(0, None)])
    assert (scores["performance_lost"], scores["silent_errors"], scores["coverage"]) == (1, 0, 0)


def test_resilience_failed_attempt_scores_zero_until_retry_completes():
    tasks = [
        make_task(0),
        make_task(11, interval_id="e", retried_at=12.5),
        make_task(12, interval_id="e"),
        make_task(20),
    ]
    (incident_analysis,) = RunEvaluation(make_run(tasks, FROZEN)).incident_analyses["default"]
    assert list(vars(incident_analysis.resilience).values()) == [11, 12.5, 13, 2, 0.25, 0, 1]


def test_node_hazard_without_failed_tasks_is_absorbed():
    (incident_analysis,) = RunEvaluation(
        make_run(
            [make_task(0), make_task(11, WRONG_CLASSES, interval_id="e"), make_task(20)], FROZEN
        )
    ).incident_analyses["default"]
    assert incident_analysis.recovery_status == "absorbed"


DEGRADED_TASKS = [
    make_task(0),
    make_task(10, WRONG_CLASSES, interval_id="e"),
    make_task(13, interval_id="e"),
    make_task(20),
]


@pytest.mark.parametrize(
    ("tasks", "gate", "verdict"),
    [
        (DEGRADED_TASKS, {"metric": "fd", "max": 3}, "pass"),
        (DEGRADED_TASKS, {"metric": "fd", "stat": "p95", "max": 2.9}, "fail"),
        (DEGRADED_TASKS, {"metric": "re", "min": 0.1}, "fail"),
        (DEGRADED_TASKS, {"metric": "time_to_repair", "max": 1e9}, "fail"),
        (DEGRADED_TASKS, {"metric": "pr", "min": 0.1}, "fail"),
        (DEGRADED_TASKS, {"metric": "silent_errors", "max": 0.4}, "fail"),
        (DEGRADED_TASKS, {"metric": "time_to_detect", "max": 1e9}, "fail"),
        (DEGRADED_TASKS, {"metric": "layers_mitigated", "min": 1}, "fail"),
        (DEGRADED_TASKS, {"metric": "fd", "layer": "pipeline", "max": 1}, "inconclusive"),
        (DEGRADED_TASKS[:2], {"metric": "fd", "stat": "median", "max": 1e9}, "fail"),
        (DEGRADED_TASKS[:2], {"metric": "rr", "min": 0.1}, "fail"),
        ([*DEGRADED_TASKS[:2], make_task(20)], {"metric": "outlasted", "max": 0}, "fail"),
        ([make_task(0), make_task(11, interval_id="e")], {"metric": "fd", "max": 0}, "pass"),
        (
            [make_task(0), make_task(11, None, interval_id="e")],
            {"metric": "lost_tasks", "max": 0},
            "fail",
        ),
        (
            [make_task(0), replace(make_task(1), attempts=make_task(1).attempts * 2)],
            {"metric": "lost_tasks", "max": 0},
            "fail",
        ),
        (
            [make_task(0, WRONG_CLASSES), *DEGRADED_TASKS[1:]],
            {"metric": "fd", "max": 99},
            "inconclusive",
        ),
    ],
)
def test_gate_gives_expected_verdict(tasks, gate, verdict):
    assert RunEvaluation(make_run(tasks, gates=(Gate(**gate),))).verdict == verdict


@pytest.mark.parametrize(
    "invalid_run",
    [
        make_run(DEGRADED_TASKS, replace(STUCK, verified_effect=None)),
        make_run(DEGRADED_TASKS, planned_scenario_count=3),
        replace(make_run(DEGRADED_TASKS), policy_errors=["the policy raised"]),
    ],
)
def test_verdict_invalid_run_is_inconclusive(invalid_run):
    assert (
        RunEvaluation(make_run(DEGRADED_TASKS)).verdict,
        RunEvaluation(invalid_run).verdict,
    ) == (
        "pass",
        "inconclusive",
    )


def test_checks_without_gates_report_no_gate():
    lost = [make_task(0), make_task(11, None, interval_id="e")]
    assert RunEvaluation(make_run(lost)).checks[-1].claim == "No gate was set"
    gated = RunEvaluation(make_run(lost, gates=(Gate(metric="lost_tasks", max=1),)))
    assert gated.checks[-1].claim == "lost_tasks is at most 1"


def test_main_effects_identify_harmful_factor():
    analysis = FactorialAnalysis(make_factorial_run(0.5))
    shift, noise = (
        analysis.estimate_main_effect("default", factor) for factor in ("shift", "noise")
    )
    assert shift[0].value == 0 < shift[1].low < 0.5 < shift[1].high
    assert noise[0].low < noise[2].value < noise[0].high
    (interaction,) = analysis.estimate_interactions("default").values()
    assert interaction.low < 0 < interaction.high


@pytest.mark.parametrize(("error_fraction", "expected_failures"), [(0.1, 0), (0.2, 0), (0.5, 2)])
def test_compare_runs_fails_only_when_worse(error_fraction, expected_failures):
    assert (
        sum(
            item.verdict == "fail"
            for item in compare_runs(make_factorial_run(error_fraction), make_factorial_run(0.2))
        )
        == expected_failures
    )


def test_report_escapes_user_text(tmp_path):
    name = '=<img src=x onerror="alert(1)">'
    history = make_run(
        DEGRADED_TASKS, replace(STUCK, description=f"{name} stuck", channels=(name,)), notes=(name,)
    )
    evaluation, analysis = RunEvaluation(history), FactorialAnalysis(history)
    summary = build_run_summary(evaluation, analysis)
    page = render_campaign_report(evaluation, analysis, summary)
    assert "<img" not in page
    assert "\\<img" in render_markdown_summary(summary | {"data": name})
    assert page.count("&lt;img") >= 3
    _write_csv(tmp_path / "table.csv", summary["incidents"])
    assert ",\"'=<img" in (tmp_path / "table.csv").read_text()


def test_time_to_detect_without_new_incident_uses_task_findings():
    flagged = make_task(11, WRONG_CLASSES, interval_id="e")
    flagged.outcome.result.prediction.findings.add(kind="sensor_failure", level=1)
    (incident_analysis,) = RunEvaluation(
        make_run([make_task(0), flagged, make_task(20)])
    ).incident_analyses["default"]
    assert (
        incident_analysis.compute_time_to_detect_s(),
        [finding.kind for finding in incident_analysis.findings],
    ) == (
        1.5,
        ["sensor_failure"],
    )


@pytest.mark.parametrize(("opened_at", "count"), [(0.5, 1), (10.5, 0), (17, 0)])
def test_false_alarms_count_only_incidents_on_hazard_free_tasks(opened_at, count):
    incident = Incident(Topic.SOURCE, "m@default", "n", opened_at, (Finding(Kind.NOISE, 2, 1, ""),))
    assert (
        len(RunEvaluation(replace(make_run(DEGRADED_TASKS), incidents=[incident])).false_alarms)
        == count
    )


def test_incident_gate_without_hazard_is_inconclusive():
    history = replace(make_run([make_task(0)], gates=(Gate(metric="fd", max=1),)), intervals={})
    assert RunEvaluation(history).verdict == "inconclusive"


def test_time_to_detect_ignores_imbalance_advisory():
    flagged = make_task(11, WRONG_CLASSES, interval_id="e")
    flagged.outcome.result.prediction.findings.add(kind="imbalance", level=1)
    (incident_analysis,) = RunEvaluation(
        make_run([make_task(0), flagged, make_task(20)])
    ).incident_analyses["default"]
    assert incident_analysis.compute_time_to_detect_s() is None


def test_node_hazard_includes_failed_tasks_of_other_machines():
    tasks = [
        make_task(0),
        make_task(20),
        *(
            replace_context(t, machine="other")
            for t in (make_task(0), make_task(11, retried_at=13), make_task(20))
        ),
    ]
    (incident_analysis,) = RunEvaluation(make_run(tasks, FROZEN)).incident_analyses["default"]
    assert (incident_analysis.shadow_machine, incident_analysis.resilience.fd) == (
        "other@default",
        2.5,
    )


def test_failure_duration_excludes_pause_before_resume():
    tasks = [
        make_task(0),
        make_task(10, WRONG_CLASSES, interval_id="e"),
        make_task(12, WRONG_CLASSES, interval_id="e"),
        replace_context(make_task(900), session_id="later"),
    ]
    (incident_analysis,) = RunEvaluation(make_run(tasks)).incident_analyses["default"]
    assert (incident_analysis.recovery_status, incident_analysis.resilience.fd) == (
        "unrecovered",
        3.5,
    )


def test_false_alarms_control_policy_exclude_injected_node_failure():
    incident = Incident(Topic.NODE, "n", "n", 10.6, (Finding(Kind.NODE_FAILURE, 1, 1, ""),))
    history = replace(make_run(DEGRADED_TASKS, FROZEN), incidents=[incident])
    history.config.policies["default"] = Reflexes(guard="off", moves=False)
    assert RunEvaluation(history).false_alarms == []


def test_steady_state_ignores_mitigated_tasks():
    mitigated_task = replace(
        make_task(0, WRONG_CLASSES), attempts=[replace(make_task(0).attempts[0], mitigated=True)]
    )
    assert (
        RunEvaluation(make_run([mitigated_task, make_task(1), *DEGRADED_TASKS[1:]])).verdict
        == "pass"
    )


@pytest.mark.parametrize("diagnosed_mode", [Mode.CORRUPT_OUTPUT, Mode.THROTTLE])
def test_corrupt_output_is_scored_by_its_wrong_answers_and_diagnosed_mode(diagnosed_mode):
    tasks = [make_task(9), make_task(11, WRONG_CLASSES, interval_id="e"), make_task(12)]
    tasks[1].outcome.result.node = "n"
    findings = (Finding(Kind.NODE_FAILURE, 1, 1.0, "", mode=diagnosed_mode),)
    run = replace(
        make_run(tasks, replace(FROZEN, mode=Mode.CORRUPT_OUTPUT, strength=1.0)),
        incidents=[
            Incident(Topic.NODE, "n", "n", 11.6, findings),
            Incident(Topic.SOURCE, "m@default", "n", 11.5, (Finding(Kind.SHIFT, 1, 1.0, ""),)),
        ],
    )
    summary = build_run_summary(RunEvaluation(run), FactorialAnalysis(run))
    (row,) = summary["incidents"]
    assert (row["outcome"], row["fd"], summary["false_alarms"]) == ("recovered", 1, 0)
    assert (row["modes"], row["diagnosed_modes"]) == (["corrupt_output"], [diagnosed_mode])
    assert {row["mode"]: row["f1"] for row in summary["mode_diagnosis"]} == {
        "corrupt_output": diagnosed_mode is Mode.CORRUPT_OUTPUT,
        diagnosed_mode: diagnosed_mode is Mode.CORRUPT_OUTPUT,
    }


def summarize_run(run):
    return build_run_summary(RunEvaluation(run), FactorialAnalysis(run))


def make_three_outcome_run(**parameters):
    """Return a run with an absorbed hazard, a recovered one and one that is only removed."""
    tasks, intervals = [make_task(0)], {}
    for index, outputs in enumerate(
        [
            (TRUE_CLASSES, TRUE_CLASSES),
            (WRONG_CLASSES, TRUE_CLASSES),
            (WRONG_CLASSES, WRONG_CLASSES),
        ]
    ):
        name, start = str(index), 10 * (index + 1)
        intervals[name] = InjectionInterval(name, "m", (STUCK,), start, start + 3.5)
        tasks += [
            make_task(start + step, each, interval_id=name) for step, each in enumerate(outputs)
        ]
        tasks.append(make_task(start + 4))
    return replace(make_run(tasks, **parameters), intervals=intervals)


def test_resilience_summary_counts_every_outcome():
    summary = summarize_run(make_three_outcome_run())
    rows = [(row["outcome"], row["fd"], row["rr"]) for row in summary["incidents"]]
    assert rows == [("absorbed", None, None), ("recovered", 1, 1), ("unrecovered", 3, None)]
    resilience = summary["policies"]["default"]["resilience"]
    assert resilience.keys() == {"all", "data"}
    names = "fd", "re", "pr", "rr", "recovered_fraction"
    assert [resilience["data"][name] for name in names] == pytest.approx(
        [4 / 3, 0, 1 / 3, 0.5, 2 / 3]
    )
    intervals = resilience["data"]["intervals"]
    assert intervals["fd"] == [0, 3]
    assert intervals["recovered_fraction"] == pytest.approx([0.208, 0.939], abs=1e-3)
    assert "| data | default | 67% | ≥ 1.33 s |" in render_markdown_summary(summary)


@pytest.mark.parametrize(
    "gate",
    [
        {"metric": "unrecovered", "max": 0},
        {"metric": "outlasted", "max": 0},
        {"metric": "fd", "stat": "min", "max": 100},
        {"metric": "rr", "stat": "max", "min": 0.9},
        {"metric": "pr", "min": 0},
    ],
)
def test_removing_a_hazard_fails_every_gate_on_recovery(gate):
    assert RunEvaluation(make_three_outcome_run(gates=(Gate(**gate),))).verdict == "fail"


def test_restoration_rate_has_a_steady_baseline_after_another_hazard():
    poor_classes = [0, 1, 0, 0]
    tasks = [make_task(0), make_task(4, poor_classes, interval_id="other"), *DEGRADED_TASKS[1:]]
    (incident_analysis,) = RunEvaluation(make_run(tasks)).incident_analyses["default"]
    assert incident_analysis.resilience.rr == 1


def test_sweep_finds_least_strength_below_threshold():
    tasks, scenarios, intervals = [replace_context(make_task(0), is_scored=False)], {}, {}
    for index, strength in enumerate([4, 0.1, 2, 0.5]):
        name = str(index)
        scenarios[name] = Scenario(name, index, 0, "m", {"hum": 1}, {}, {"hum": strength}, "hum")
        injection = replace(STUCK, verified_effect="it changed" if strength > 0.1 else None)
        intervals[name] = InjectionInterval(name, "m", (injection,), index + 1, index + 1.9, name)
        classes = WRONG_CLASSES if strength > 1 else TRUE_CLASSES
        tasks.append(make_task(index + 1, classes, interval_id=name, scenario=name))
    run = replace(make_run(tasks, design="full"), scenarios=scenarios, intervals=intervals)
    summary = summarize_run(run)
    sweep = summary["policies"]["default"]["sweeps"]["hum"]
    assert (sweep["critical_strength"], sweep["performance"]) == (2, [1, 1, 0, 0])
    assert summary["verdict"] == "pass"
    page = render_campaign_report(RunEvaluation(run), FactorialAnalysis(run), summary)
    assert page.index("<h2>Resilience") < page.index("<h2>Critical severities") < page.index("<svg")
