"""Evaluates a run: validity checks, resilience gates, and regressions from a baseline run."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

import numpy as np

from experiments.campaign.scoring import gate_metrics
from experiments.campaign.scoring.factorial_analysis import FactorialAnalysis, IntervalEstimate
from experiments.campaign.scoring.incident_analysis import IncidentAnalysis, IncidentAnalyzer
from experiments.campaign.scoring.policy_metrics import SCORE_NAMES
from experiments.campaign.scoring.run_history import RunHistory, ScoredTask
from experiments.testbed.gate import Gate
from orchestrator.core.incidents import Incident, Topic
from orchestrator.core.shadow_names import format_shadow_name
from pipelines.errors import InputError
from pipelines.formatting import format_count
from pipelines.kinds import Layer

_MAX_TASK_GAP_S = 5.0
_BATCH_TOLERANCE_S = 0.05
REGRESSION_TOLERANCE = 0.01
"""A score has regressed if it worsens by more than this, and the change's interval excludes 0."""


class RunVerdict(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"

    @property
    def exit_status(self) -> int:
        return {RunVerdict.PASS: 0, RunVerdict.FAIL: 1, RunVerdict.INCONCLUSIVE: 3}[self]


@dataclass(frozen=True)
class CheckResult:
    claim: str
    verdict: RunVerdict
    detail: str


_NO_GATES_RESULT = CheckResult(
    "No gate was set", RunVerdict.PASS, "a pass means only that the run was valid"
)


@dataclass(frozen=True)
class RunEvaluation:
    run: RunHistory
    comparisons: tuple[CheckResult, ...] = ()
    """Regression checks against a baseline run."""

    @cached_property
    def incident_analyses(self) -> dict[str, list[IncidentAnalysis]]:
        """By policy: one analysis per injection interval, in the same order for every policy."""
        analyzer, intervals = IncidentAnalyzer(self.run), self.run.intervals.values()
        return {
            policy: [analyzer.analyze_interval(interval, policy) for interval in intervals]
            for policy in self.run.policies
        }

    @cached_property
    def false_alarms(self) -> list[Incident]:
        """The evaluated policy's incidents that no hazard explains, except imbalance advisories."""
        analyzer, preferred_nodes = IncidentAnalyzer(self.run), self.run.config.preferred_nodes
        explained_ids = {
            incident.id
            for analysis in self.incident_analyses[self.run.evaluated_policy]
            for incident in analysis.incidents
        }
        for interval in self.run.intervals.values():
            if interval.layer is Layer.CYBER_PHYSICAL:
                explained_ids |= {
                    incident.id for incident in analyzer.find_node_incidents(interval)
                }
        shadow_names = {
            format_shadow_name(machine, self.run.evaluated_policy) for machine in preferred_nodes
        }
        return [
            incident
            for incident in self.run.incidents
            if incident.id not in explained_ids
            and incident.topic is not Topic.BALANCE
            and (incident.topic is Topic.NODE or incident.subject in shadow_names)
            and self._is_in_completed_scenario(incident)
        ]

    @cached_property
    def checks(self) -> list[CheckResult]:
        gate_checks = [*map(self._evaluate_gate, self.run.parameters.gates), *self.comparisons]
        return [*_check_run_validity(self.run), *(gate_checks or [_NO_GATES_RESULT])]

    @property
    def verdict(self) -> RunVerdict:
        """`FAIL` if a gate failed after a valid steady state; `PASS` only if every check passed."""
        verdicts = {check.verdict for check in self.checks}
        if check_steady_state(self.run).verdict is RunVerdict.PASS and RunVerdict.FAIL in verdicts:
            return RunVerdict.FAIL
        return RunVerdict.PASS if verdicts == {RunVerdict.PASS} else RunVerdict.INCONCLUSIVE

    def _is_in_completed_scenario(self, incident: Incident) -> bool:
        """Return False if `incident` opened in an interrupted scenario, which has no
        ground truth.
        """
        opened_at = incident.opened_at
        if incident.topic is Topic.NODE:
            return any(
                opened_at <= task.ended_at <= opened_at + _MAX_TASK_GAP_S for task in self.run.tasks
            )
        tasks = self.run.tasks_by_shadow.get(incident.subject, ())
        return any(
            task.context.submitted_at <= opened_at <= task.ended_at + _BATCH_TOLERANCE_S
            for task in tasks
        )

    def _evaluate_gate(self, gate: Gate) -> CheckResult:
        analyses = self.incident_analyses[self.run.evaluated_policy]
        values = gate_metrics.compute_gate_values(gate, self.run, analyses, len(self.false_alarms))
        if values is None:
            return CheckResult(
                gate.description, RunVerdict.INCONCLUSIVE, "no task exercised this gate"
            )
        analyses = gate_metrics.select_layer(analyses, gate.layer)
        if gate.metric in gate_metrics.RECOVERY_METRICS and (
            count := gate_metrics.count_unrecovered(analyses)
        ):
            detail = f"no recovery from {count:,} of {format_count(len(analyses), 'hazard')}"
            return CheckResult(gate.description, RunVerdict.FAIL, detail)
        if not values:
            return CheckResult(
                gate.description, RunVerdict.PASS, f"no incident has a {gate.metric}"
            )
        low, high = min(values), max(values)
        is_below_min = gate.min is not None and low < gate.min
        is_above_max = gate.max is not None and high > gate.max
        worst_value = low if is_below_min or gate.max is None else high
        detail = f"{gate.metric} is {worst_value:.4g}{' at worst' if len(values) > 1 else ''}"
        return CheckResult(
            gate.description,
            RunVerdict.FAIL if is_below_min or is_above_max else RunVerdict.PASS,
            detail,
        )


def check_steady_state(run: RunHistory) -> CheckResult:
    """Check each machine's mean macro-F1 before the first hazard of the latest session.

    An earlier session either passed this check or ran no scenario.
    """
    session_start = max(run.interruption_times, default=-math.inf)
    start_times = (interval.started_at for interval in run.intervals.values())
    first_hazard_at = min(
        (timestamp for timestamp in start_times if timestamp > session_start), default=math.inf
    )

    def compute_mean_f1(tasks: list[ScoredTask]) -> float:
        scores = [
            task.macro_f1
            for task in tasks
            if session_start < task.context.submitted_at < first_hazard_at and not task.is_mitigated
        ]
        return float(np.mean(scores or 0))

    lowest_f1, name = min(
        (compute_mean_f1(tasks), name) for name, tasks in run.tasks_by_shadow.items()
    )
    threshold = run.parameters.threshold
    detail = f"the lowest mean macro-F1 is {lowest_f1:.2f}, on {name}"
    if lowest_f1 < threshold:
        detail += f"; it is under {threshold:g}, so train on more data or lower the threshold"
    return _build_validity_check(
        "Every machine's macro-F1 reaches the threshold before the first hazard",
        lowest_f1 >= threshold,
        detail,
    )


def _check_run_validity(run: RunHistory) -> Iterator[CheckResult]:
    yield check_steady_state(run)
    if planned_count := run.parameters.planned_scenario_count:
        completed_count = len(run.scenarios)
        yield _build_validity_check(
            "Every scenario ran",
            completed_count == planned_count,
            f"{completed_count:,} of {planned_count:,}",
        )
    injections = [
        injection for interval in run.intervals.values() for injection in interval.injections
    ]
    ineffective_kinds = list(_iter_ineffective_kinds(run))
    detail = f"{len(injections) - len(ineffective_kinds):,} of {len(injections):,}"
    if ineffective_kinds:
        detail += f"; not {', '.join(dict.fromkeys(ineffective_kinds))}"
    yield _build_validity_check("Every hazard took effect", not ineffective_kinds, detail)
    if run.policy_errors:
        yield _build_validity_check("No policy failed", False, run.policy_errors[0])


def _iter_ineffective_kinds(run: RunHistory) -> Iterator[str]:
    """A sweep starts at harmless strengths, so it needs an effect at only one of them."""
    injections = [
        (run.scenarios[interval.scenario_id].sweep if interval.scenario_id else "", injection)
        for interval in run.intervals.values()
        for injection in interval.injections
    ]
    effective_sweeps = {sweep for sweep, each in injections if sweep and each.verified_effect}
    for sweep, injection in injections:
        if injection.verified_effect is None and sweep not in effective_sweeps:
            yield injection.kind


def _build_validity_check(description: str, is_valid: bool, detail: str) -> CheckResult:
    return CheckResult(
        description, RunVerdict.PASS if is_valid else RunVerdict.INCONCLUSIVE, detail
    )


def compare_runs(run: RunHistory, baseline: RunHistory) -> Iterator[CheckResult]:
    """Yield one regression check per score, paired by scenario. The policies may differ."""
    if _get_design(run) != _get_design(baseline):
        raise InputError(
            f"{run.directory} and {baseline.directory} did not run the same scenarios, so their "
            "scores cannot be compared. Use the same factors, modes, strengths and design, and let "
            "both finish."
        )
    scores, baseline_scores = (
        FactorialAnalysis(history).bootstrap_scores(history.evaluated_policy)
        for history in (run, baseline)
    )
    for name in SCORE_NAMES:
        worsening = IntervalEstimate.from_samples(
            (scores[name] - baseline_scores[name]) * (-1 if name == "coverage" else 1)
        )
        has_regressed = worsening.value > REGRESSION_TOLERANCE and not worsening.low <= 0
        yield _build_regression_check(
            name, has_regressed, f"from {baseline_scores[name][0]:.3f} to {scores[name][0]:.3f}"
        )
    lost_count, baseline_lost_count = (
        sum(not task.prediction for task in history.get_scored_tasks(history.evaluated_policy))
        for history in (run, baseline)
    )
    yield _build_regression_check(
        "lost_tasks",
        lost_count > baseline_lost_count,
        f"from {baseline_lost_count} to {lost_count}",
    )


def _get_design(run: RunHistory) -> list[object]:
    scenario_levels = [
        (dict(each.levels), dict(each.modes), dict(each.strengths))
        for each in run.scenarios.values()
    ]
    return [*scenario_levels] or [interval.kinds for interval in run.intervals.values()]


def _build_regression_check(name: str, has_regressed: bool, detail: str) -> CheckResult:
    claim = f"{name} is no worse than in the earlier run"
    return CheckResult(claim, RunVerdict.FAIL if has_regressed else RunVerdict.PASS, detail)
