"""Converts a run's tasks to examples for training and scoring diagnosers."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from experiments.campaign.scoring.run_history import RunHistory, ScoredTask
from fognode.serde import finding_from_proto
from fognode.wire.tensors import CLASS_INDEX_DTYPE, from_tensor
from orchestrator.history import reader
from orchestrator.history.database import open_directory_history
from pipelines.arrays import Floats, Ints
from pipelines.guard.answer import Finding
from pipelines.kinds import FAIR_KINDS, TRACED_MODES, Kind, Layer
from pipelines.node_trace import TRACE_ROWS
from pipelines.runtime_metrics import OBSERVED_METRICS
from pipelines.training.guard.recorded_traces import ONSET_S

LOST_TASK_TRACE_S = 1.0


@dataclass(frozen=True)
class DiagnosisExample:
    machine: str
    whole_plot_index: int
    scenario_index: int
    levels: Mapping[Kind, int]
    """The levels of the hazards on this task. A node or link failure affects the tasks
    sent to it.
    """
    channels: tuple[str, ...]
    pipelines: tuple[str, ...]
    true_classes: Ints
    observations: Floats
    """The node's last `TRACE_ROWS` before the prediction. Without a prediction, those in the
    `LOST_TASK_TRACE_S` after submission: a node with a failed link uploads them later.
    """
    modes: tuple[str, ...]
    """The modes of the hazards on this task."""
    is_onset: bool
    """A gray failure had started too recently to show in `observations`."""
    has_prediction: bool
    pipeline_classes: Ints | None = None
    evidence: Floats | None = None
    findings: tuple[Finding, ...] = ()


def extract_examples(run: RunHistory) -> list[DiagnosisExample]:
    """Return the evaluated policy's tasks, except mitigated ones and those with non-FAIR
    hazards.
    """
    with open_directory_history(run.directory) as database:
        samples = {
            node: reader.read_observations(database, node)
            for node in run.config.preferred_nodes.values()
        }
    fair_kinds = set(map(str, FAIR_KINDS))
    return [
        _build_example(run, task, samples)
        for task in run.get_scored_tasks(run.evaluated_policy)
        if task.context.scenario_id
        and not task.is_mitigated
        and all(fair_kinds.issuperset(interval.kinds) for interval in run.get_task_intervals(task))
    ]


def _build_example(
    run: RunHistory, task: ScoredTask, samples: Mapping[str, tuple[Floats, Floats]]
) -> DiagnosisExample:
    context, prediction = task.context, task.prediction
    stayed_on_node = prediction is None or task.attempts[-1].node == context.node
    injections = [
        injection
        for interval in run.get_task_intervals(task)
        for injection in interval.injections
        if stayed_on_node or injection.layer is not Layer.CYBER_PHYSICAL
    ]
    scenario = run.scenarios[context.scenario_id]
    ground_truth_fields = (
        context.machine,
        scenario.whole_plot_index,
        scenario.design_index,
        dict.fromkeys(FAIR_KINDS, 0)
        | {Kind(injection.kind): injection.level for injection in injections},
        tuple(channel for injection in injections for channel in injection.channels),
        tuple(pipeline for injection in injections for pipeline in injection.pipelines),
        task.ground_truth.true_classes,
    )
    times, observations = samples.get(
        context.node if prediction is None else task.attempts[-1].node,
        (np.empty(0), np.empty((0, len(OBSERVED_METRICS)))),
    )
    modes = tuple(injection.mode for injection in injections if injection.mode)
    if prediction is None:
        start, end = context.submitted_at, context.submitted_at + LOST_TASK_TRACE_S
        is_selected = (times >= start) & (times < end)
        return DiagnosisExample(
            *ground_truth_fields, observations[is_selected], modes, False, False
        )
    end = task.attempts[-1].ended_at
    return DiagnosisExample(
        *ground_truth_fields,
        observations[: np.searchsorted(times, end)][-TRACE_ROWS:],
        modes,
        any(
            injection.mode in TRACED_MODES and end < interval.started_at + ONSET_S
            for interval in run.get_task_intervals(task)
            for injection in interval.injections
        ),
        True,
        np.frombuffer(prediction.pipeline_classes, CLASS_INDEX_DTYPE).reshape(
            -1, len(task.predicted_classes)
        )
        if prediction.pipeline_classes
        else None,
        from_tensor(prediction.diagnoser_inputs)
        if prediction.HasField("diagnoser_inputs")
        else None,
        tuple(map(finding_from_proto, prediction.findings)),
    )
