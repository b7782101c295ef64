"""Finds each swept hazard's critical severity: the least strength that takes P below P_S."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from experiments.campaign.scoring.policy_metrics import SCORE_NAMES, score_tasks
from experiments.campaign.scoring.run_history import RunHistory, ScoredTask


@dataclass(frozen=True)
class SweepResult:
    critical_strength: float | None
    """None if P stays at or above P_S at every strength."""
    strengths: list[float]
    """In ascending order. Each of the other lists has one value for each."""
    performance: list[float]
    """The mean P of the tasks under the hazard."""
    performance_lost: list[float]
    silent_errors: list[float]
    coverage: list[float]


def analyze_sweeps(run: RunHistory, policy: str) -> dict[str, SweepResult]:
    """Return the result under `policy` for each swept hazard or mode, sorted by name."""
    sweeps: defaultdict[str, defaultdict[float, list[ScoredTask]]]
    sweeps = defaultdict(lambda: defaultdict(list))
    for task in run.get_scored_tasks(policy):
        scenario = run.scenarios.get(task.context.scenario_id)
        if scenario and scenario.sweep and task.context.interval_ids:
            (strength,) = scenario.strengths.values()
            sweeps[scenario.sweep][strength].append(task)
    return {name: _analyze_sweep(sweeps[name], run.parameters.threshold) for name in sorted(sweeps)}


def _analyze_sweep(tasks: dict[float, list[ScoredTask]], threshold: float) -> SweepResult:
    performance = {key: fmean(task.macro_f1 for task in tasks[key]) for key in sorted(tasks)}
    scores = [score_tasks(tasks[strength]) for strength in performance]
    return SweepResult(
        next((strength for strength, mean in performance.items() if mean < threshold), None),
        list(performance),
        list(performance.values()),
        *([row[name] for row in scores] for name in SCORE_NAMES),
    )
