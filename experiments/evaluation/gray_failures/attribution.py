"""Scores the live diagnosis of gray failures, and counts incidents under benign activity."""

import statistics

from experiments.evaluation.gray_failures.ablation import compare_classifiers
from experiments.evaluation.gray_failures.faults import EVALUATION_FAULTS
from experiments.evaluation.gray_failures.plant import start_evaluation_plant
from experiments.evaluation.gray_failures.scoring import score_findings
from experiments.evaluation.gray_failures.session import SessionLog, run_session
from experiments.evaluation.measurements import Measurement
from experiments.evaluation.workspace import Workspace

_ATTRIBUTION_S, _BENIGN_S, _SEED = 600.0, 600.0, 1001
_LAN_ROUND_TRIPS_S, _SATELLITE_ROUND_TRIP_S = (0.0, 0.01, 0.0), 0.6


def evaluate_attribution(workspace: Workspace) -> list[Measurement]:
    with start_evaluation_plant(workspace, "attribution", _LAN_ROUND_TRIPS_S) as plant:
        log = run_session(plant, EVALUATION_FAULTS, _ATTRIBUTION_S, _SEED)
    return [*measure_attribution(log), *compare_classifiers(workspace, log)]


def measure_attribution(log: SessionLog) -> list[Measurement]:
    score, modes = (
        score_findings(log.faults, log.findings),
        [str(f.episode.mode) for f in log.faults],
    )
    measurements = [
        Measurement(f"F1, {mode}", f1, modes.count(mode), (">=", 0.95))
        for mode, f1 in score.f1_by_mode.items()
    ]
    for name, delays_s in sorted(score.delays_s_by_fault.items()):
        found_s = [delay_s for delay_s in delays_s if delay_s is not None]
        median_s = statistics.median(found_s or [float("nan")])
        detail = f"{len(found_s)} named in time"
        measurements.append(
            Measurement(f"Median delay in s, {name}", median_s, len(delays_s), detail=detail)
        )
    return [
        *measurements,
        Measurement("Findings of another mode", len(score.wrong_findings), len(modes)),
        Measurement("Findings with no fault", len(score.false_findings), len(modes)),
    ]


def evaluate_benign_activity(workspace: Workspace) -> list[Measurement]:
    """The last agent is on a satellite link, and must run its own machine's tasks."""
    round_trips_s = *_LAN_ROUND_TRIPS_S[:2], _SATELLITE_ROUND_TRIP_S
    with start_evaluation_plant(workspace, "benign", round_trips_s) as plant:
        log = run_session(plant, (), _BENIGN_S, _SEED)
        satellite_node = list(plant.proxies)[-1]
    incident_count = len({finding.incident_id for finding in log.findings})
    is_local = [o.answered_by == o.node for o in log.outcomes if o.node == satellite_node]
    task_count = len(log.outcomes)
    return [
        Measurement(
            "False node, link and pipeline incidents an hour",
            3600 * incident_count / log.duration_s,
            task_count,
            ("<=", 1),
            detail=f"{incident_count} in {log.duration_s / 60:.0f} min",
        ),
        Measurement("Failed tasks", log.failed_task_count, task_count, ("<=", 0)),
        Measurement(
            "Tasks that the satellite agent kept", statistics.fmean(is_local), len(is_local)
        ),
    ]
