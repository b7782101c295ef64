"""Compares diagnoses with injected hazards: per task for machines, per interval for nodes."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass

from experiments.campaign.scoring.run_evaluation import RunEvaluation
from experiments.campaign.scoring.run_history import ScoredTask
from experiments.testbed.ground_truth import WHOLE_PLOT_FACTORS
from orchestrator.core.incidents import Topic
from pipelines.kinds import Kind, Mode

BUILTIN_DIAGNOSER_NAME = "fogward"


@dataclass(frozen=True)
class DetectionCounts:
    diagnoser: str
    kind: str
    found: int
    missed: int
    false: int

    @property
    def f1(self) -> float:
        return 2 * self.found / (2 * self.found + self.missed + self.false)


def compute_detection_counts(evaluation: RunEvaluation) -> list[DetectionCounts]:
    """Return detection counts by diagnoser and hazard kind.

    Tasks under an active mitigation are excluded, because it hides the hazard from the guard. A
    plugin hazard counts as detected if any data hazard that was not injected is reported; that
    report is then not a false positive.
    """
    run = evaluation.run
    guarded_policies = _list_guarded_policies(evaluation)
    policy = guarded_policies[-1] if guarded_policies else run.evaluated_policy
    tasks = [
        task
        for task in run.get_scored_tasks(policy)
        if task.prediction and not task.attempts[-1].mitigated
    ]
    injected_kinds = [
        {kind for interval in run.get_task_intervals(task) for kind in interval.kinds}
        - {*WHOLE_PLOT_FACTORS}
        for task in tasks
    ]
    diagnoses = (
        {BUILTIN_DIAGNOSER_NAME: list(map(_get_diagnosed_kinds, tasks))} if guarded_policies else {}
    )
    if tasks:
        for name in tasks[0].context.plugin_diagnoses:
            diagnoses[name] = [set(task.context.plugin_diagnoses[name]) for task in tasks]
    rows = [
        row
        for name, diagnosed_kinds in diagnoses.items()
        for row in _count_detections(name, zip(injected_kinds, diagnosed_kinds, strict=True))
    ]
    if guarded_policies:
        kind_pairs = [
            (set(analysis.interval.kinds), {str(finding.kind) for finding in analysis.findings})
            for analysis in evaluation.incident_analyses[policy]
            if analysis.is_node_hazard
        ]
        kind_pairs += [
            (set(), {str(finding.kind) for finding in incident.findings})
            for incident in evaluation.false_alarms
            if incident.topic is Topic.NODE
        ]
        rows += _count_detections(BUILTIN_DIAGNOSER_NAME, kind_pairs)
    return rows


def compute_mode_counts(evaluation: RunEvaluation) -> dict[Mode, DetectionCounts]:
    """Return Fogward's detection counts by mode, per injection interval.

    An interval with no recorded mode is excluded. A false alarm's modes are false positives.
    """
    pairs = [
        (set(analysis.interval.modes), analysis.diagnosed_modes)
        for policy in _list_guarded_policies(evaluation)[-1:]
        for analysis in evaluation.incident_analyses[policy]
        if analysis.interval.modes
    ]
    pairs += [
        (set(), {finding.mode for finding in incident.findings})
        for incident in evaluation.false_alarms
    ]
    return {
        mode: DetectionCounts(BUILTIN_DIAGNOSER_NAME, mode.kind, *counts)
        for mode in Mode
        if any(counts := _count_outcomes(mode, pairs))
    }


def _count_outcomes(
    name: str, pairs: Iterable[tuple[Container[str], Container[str]]]
) -> tuple[int, int, int]:
    """Return how often `name` was found, missed and falsely reported in (injected, diagnosed)."""
    counts = Counter((name in injected, name in diagnosed) for injected, diagnosed in pairs)
    return counts[True, True], counts[True, False], counts[False, True]


def _list_guarded_policies(evaluation: RunEvaluation) -> list[str]:
    policies = evaluation.run.config.policies
    return [name for name, reflexes in policies.items() if reflexes.guard != "off"]


def _get_diagnosed_kinds(task: ScoredTask) -> set[str]:
    return {finding.kind for finding in task.prediction.findings} if task.prediction else set()


def _count_detections(
    diagnoser: str, kind_pairs: Iterable[tuple[set[str], set[str]]]
) -> Iterator[DetectionCounts]:
    builtin_kinds = list(map(str, Kind))
    data_kinds = {str(kind) for kind in Kind if Topic.from_kind(kind) is Topic.SOURCE}
    resolved_pairs = []
    for injected, diagnosed in kind_pairs:
        if (plugin_kinds := injected - {*builtin_kinds}) and (
            unexplained := diagnosed & data_kinds - injected
        ):
            diagnosed = diagnosed - unexplained | plugin_kinds
        resolved_pairs.append((injected, diagnosed))
    observed_kinds = {
        kind for injected, diagnosed in resolved_pairs for kind in injected | diagnosed
    }
    for kind in [
        *filter(observed_kinds.__contains__, builtin_kinds),
        *sorted(observed_kinds - {*builtin_kinds}),
    ]:
        yield DetectionCounts(diagnoser, kind, *_count_outcomes(kind, resolved_pairs))
