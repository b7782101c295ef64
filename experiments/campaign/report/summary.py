"""Builds `summary.json` and the rows of `tasks.csv` and `incidents.csv`.

Times are in seconds since the run's first task.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from experiments.campaign.report import formatting
from experiments.campaign.report.recommendations import build_recommendations
from experiments.campaign.scoring.diagnosis_accuracy import (
    compute_detection_counts,
    compute_mode_counts,
)
from experiments.campaign.scoring.factorial_analysis import FactorialAnalysis, IntervalEstimate
from experiments.campaign.scoring.incident_analysis import IncidentAnalysis
from experiments.campaign.scoring.loss_attribution import attribute_losses
from experiments.campaign.scoring.policy_metrics import score_tasks
from experiments.campaign.scoring.resilience_summary import LayerResilience, summarize_resilience
from experiments.campaign.scoring.run_evaluation import RunEvaluation
from experiments.campaign.scoring.run_history import RunHistory, ScoredTask
from experiments.campaign.scoring.sweep_analysis import analyze_sweeps
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.monitoring.formatting import describe_findings
from orchestrator.monitoring.resilience import RecoveryStatus
from pipelines.formatting import format_iso_timestamp
from pipelines.guard.answer import Status

type SummaryDict = dict[str, Any]


def build_run_summary(evaluation: RunEvaluation, analysis: FactorialAnalysis) -> SummaryDict:
    """Return `summary.json`. Its top-level `tasks` and `incidents` are the evaluated policy's."""
    run, detection_counts = evaluation.run, compute_detection_counts(evaluation)
    policies = {
        policy: _build_policy_summary(evaluation, analysis, policy) for policy in run.policies
    }
    losses = attribute_losses(run)
    return {
        "verdict": evaluation.verdict,
        "checks": [asdict(check) for check in evaluation.checks],
        "advice": build_recommendations(run, losses, detection_counts),
        "data": run.parameters.data_name,
        "bundle": run.parameters.bundle_name or None,
        "bundle_digests": run.bundle_digests,
        "seed": run.parameters.seed,
        "version": run.parameters.version or None,
        "started_at": format_iso_timestamp(run.started_at),
        "notes": run.parameters.notes,
        "threshold": run.parameters.threshold,
        "delta_s": run.parameters.delta_s,
        "scenarios": len(run.scenarios if run.parameters.planned_scenario_count else run.intervals),
        "tasks": policies[run.evaluated_policy]["tasks"],
        "false_alarms": len(evaluation.false_alarms),
        "diagnosis": [asdict(row) | {"f1": row.f1} for row in detection_counts],
        "mode_diagnosis": [
            {"mode": mode, **asdict(row), "f1": row.f1}
            for mode, row in compute_mode_counts(evaluation).items()
        ],
        "costs": [asdict(loss) for loss in losses],
        "incidents": policies[run.evaluated_policy]["incidents"],
        "policies": policies,
    }


def _build_policy_summary(
    evaluation: RunEvaluation, analysis: FactorialAnalysis, policy: str
) -> SummaryDict:
    run, incidents = evaluation.run, evaluation.incident_analyses[policy]
    tasks, estimates = run.get_scored_tasks(policy), analysis.estimate_scores(policy)
    answered_count, finished_count = (
        sum(bool(task.prediction) for task in tasks),
        sum(bool(task.outcome) for task in tasks),
    )
    status_counts = Counter(incident.recovery_status for incident in incidents)
    return {
        **{name: _replace_nan(estimate.value) for name, estimate in estimates.items()},
        "intervals": _serialize_intervals(estimates),
        "without_hazard": score_tasks([task for task in tasks if task.is_hazard_free]),
        "tasks": {
            "submitted": len(tasks),
            "answered": answered_count,
            "errors": finished_count - answered_count,
            "unrecorded": len(tasks) - finished_count,
        },
        "resilience": {
            layer: _serialize_layer(resilience)
            for layer, resilience in summarize_resilience(incidents).items()
        },
        "sweeps": {name: asdict(sweep) for name, sweep in analyze_sweeps(run, policy).items()},
        "outcomes": {status: status_counts[status] for status in RecoveryStatus},
        "incidents": [build_incident_row(run, incident) for incident in incidents],
    }


def _serialize_layer(resilience: LayerResilience) -> SummaryDict:
    estimates = resilience.estimates
    return {
        **{name: _replace_nan(estimate.value) for name, estimate in estimates.items()},
        "intervals": _serialize_intervals(estimates),
        "hazards": resilience.hazard_count,
        "dips": resilience.dip_count,
        "unrecovered": resilience.unrecovered_count,
    }


def _serialize_intervals(estimates: Mapping[str, IntervalEstimate]) -> SummaryDict:
    return {
        name: [_replace_nan(estimate.low), _replace_nan(estimate.high)]
        for name, estimate in estimates.items()
    }


def build_incident_row(run: RunHistory, analysis: IncidentAnalysis) -> SummaryDict:
    interval, findings = analysis.interval, analysis.findings
    metrics = vars(analysis.resilience) if analysis.resilience else {}
    times = {name: metrics.get(name) for name in ("t1", "t2", "t3")}
    times |= {"started": interval.started_at, "ended": interval.ended_at}
    return {
        "policy": analysis.policy,
        "scenario": _get_scenario_index(run, interval.scenario_id),
        "machine": interval.machine,
        "layer": interval.layer,
        "kinds": interval.kinds,
        "levels": [injection.level for injection in interval.injections],
        "hazard": "; ".join(injection.description for injection in interval.injections),
        "took_effect": all(injection.verified_effect for injection in interval.injections),
        "proof": "; ".join(
            injection.verified_effect or "none" for injection in interval.injections
        ),
        "tasks": len(analysis.tasks),
        "diagnosed_layers": sorted({finding.kind.layer for finding in findings}),
        "diagnosed_kinds": sorted({finding.kind for finding in findings}),
        "diagnosis": describe_findings(findings),
        "mitigation": formatting.format_mitigations(analysis),
        "outcome": analysis.recovery_status,
        **{name: metrics.get(name) for name in ("fd", "re", "pr", "rr")},
        "time_to_detect_s": analysis.compute_time_to_detect_s(),
        "time_to_repair_s": analysis.time_to_repair_s,
        **{
            name: None if timestamp is None else timestamp - run.started_at
            for name, timestamp in times.items()
        },
        "modes": interval.modes,
        "strength": interval.injections[0].strength or None,
        "diagnosed_modes": sorted(analysis.diagnosed_modes),
    }


def build_task_row(run: RunHistory, task: ScoredTask) -> SummaryDict:
    context, outcome = task.context, task.outcome
    result = outcome.result if outcome else pb.Result(error=pb.Error(code="unrecorded"))
    injections = [
        injection for interval in run.get_task_intervals(task) for injection in interval.injections
    ]
    return {
        "task_id": task.ground_truth.task_id,
        "scenario": _get_scenario_index(run, context.scenario_id),
        "machine": context.machine,
        "policy": task.ground_truth.policy,
        "hazards": sorted(f"{injection.kind}={injection.level}" for injection in injections),
        "input_digest": outcome.digest.hex()[:16] if outcome else "",
        "submitted_s": context.submitted_at - run.started_at,
        "ended_s": outcome.at - run.started_at if outcome else None,
        "node": result.node,
        "attempts": len(task.attempts),
        "status": str(Status(int(task.status.max()))) if task.prediction else "",
        "f1": task.macro_f1,
        "diagnosed": [finding.kind for finding in result.prediction.findings],
        "note": result.prediction.note,
        "error": result.error.code,
        "estimated_f1": next(iter(result.prediction.estimated_f1), None),
    }


def _get_scenario_index(run: RunHistory, scenario_id: str) -> int | str:
    return run.scenarios[scenario_id].design_index if scenario_id else ""


def _replace_nan(value: float) -> float | None:
    return None if math.isnan(value) else value
