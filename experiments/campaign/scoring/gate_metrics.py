"""Computes the metric values that a gate is checked against."""

import math
from collections.abc import Sequence

import numpy as np

from experiments.campaign.scoring.incident_analysis import IncidentAnalysis
from experiments.campaign.scoring.policy_metrics import (
    SCORE_NAMES,
    score_tasks,
    select_tasks_to_score,
)
from experiments.campaign.scoring.run_history import RunHistory
from experiments.testbed.gate import Gate
from orchestrator.monitoring.resilience import RecoveryStatus
from pipelines.kinds import Layer

_PERCENTILES = {"min": 0, "p5": 5, "median": 50, "p95": 95, "p99": 99, "max": 100}
RECOVERY_METRICS = ("fd", "re", "pr", "rr", "time_to_repair")
"""An unrecovered hazard fails every gate on these."""
_WORST_VALUES = {"time_to_repair": math.inf, "re": 0.0, "rr": 0.0}
"""For a dip with no mitigation or no recovery."""


def compute_gate_values(
    gate: Gate, run: RunHistory, analyses: Sequence[IncidentAnalysis], false_alarm_count: int
) -> list[float] | None:
    """Return the values that must be within the limits of `gate`.

    The list is empty if every hazard was absorbed. None means that nothing exercised the gate.
    """
    tasks = (
        select_tasks_to_score(run, run.evaluated_policy)
        if gate.metric in SCORE_NAMES
        else run.get_scored_tasks(run.evaluated_policy)
    )
    if gate.layer:
        analyses = select_layer(analyses, gate.layer)
        tasks = list({id(task): task for analysis in analyses for task in analysis.tasks}.values())
    is_task_metric = gate.metric in (*SCORE_NAMES, "lost_tasks", "false_alarms")
    if not tasks or not (is_task_metric or analyses):
        return None
    match gate.metric:
        case "lost_tasks":
            return [
                sum(
                    not task.prediction
                    or sum(not attempt.failure_reason for attempt in task.attempts) != 1
                    for task in tasks
                )
            ]
        case "performance_lost" | "silent_errors" | "coverage":
            return [score_tasks(tasks)[gate.metric]]
        case "false_alarms":
            return [false_alarm_count]
        case "unrecovered" | "outlasted":
            return [count_unrecovered(analyses)]
        case "layers_mitigated":
            layers = {layer for analysis in analyses for layer in analysis.mitigated_layers}
            return [len(layers & {gate.layer} if gate.layer else layers)]
    incident_values = (
        get_incident_metric(analysis, gate.metric, gate.layer) for analysis in analyses
    )
    values = [value for value in incident_values if value is not None]
    return [compute_statistic(values, gate.stat)] if gate.stat and values else values


def select_layer(
    analyses: Sequence[IncidentAnalysis], layer: Layer | None
) -> list[IncidentAnalysis]:
    """Return the `analyses` with a hazard in `layer`, or all of them if it is None."""
    return [each for each in analyses if layer is None or layer in each.injected_layers]


def count_unrecovered(analyses: Sequence[IncidentAnalysis]) -> int:
    return sum(analysis.recovery_status is RecoveryStatus.UNRECOVERED for analysis in analyses)


def get_incident_metric(
    analysis: IncidentAnalysis, metric: str, layer: Layer | None = None
) -> float | None:
    if metric == "time_to_detect":
        detect_s = analysis.compute_time_to_detect_s(layer)
        return math.inf if detect_s is None and analysis.resilience else detect_s
    if analysis.resilience is None:
        return None
    value = (
        analysis.time_to_repair_s
        if metric == "time_to_repair"
        else getattr(analysis.resilience, metric)
    )
    lacks_baseline = metric == "rr" and analysis.recovery_status is RecoveryStatus.RECOVERED
    return _WORST_VALUES[metric] if value is None and not lacks_baseline else value


def compute_statistic(values: Sequence[float], name: str) -> float:
    if name == "mean":
        return float(np.mean(values))
    return float(np.percentile(values, _PERCENTILES[name], method="inverted_cdf"))
