"""Converts a run's tasks to arrays of diagnoser inputs and injected hazard levels."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from sklearn.model_selection import GroupKFold

from experiments.campaign.scoring.run_history import RunHistory
from experiments.campaign.scoring.training_examples import DiagnosisExample, extract_examples
from pipelines.arrays import Bools, Floats, Ints
from pipelines.bundle import Bundle
from pipelines.errors import InputError
from pipelines.guard import evidence
from pipelines.guard.diagnoser import CAUSES
from pipelines.guard.settings import GuardSettings
from pipelines.kinds import FAIR_KINDS
from pipelines.node_trace import FAIR_FEATURES, build_traces, select_features, take_last_window
from pipelines.runtime_metrics import FAIR_METRICS
from pipelines.training.guard.dataset import IGNORED_LEVEL, DiagnoserDataset, encode_modes

FOLD_COUNT = 5
_MIN_TASK_COUNT = 50


@dataclass(frozen=True)
class DiagnoserPredictions:
    """A diagnoser's output, with one row per task."""

    levels: Ints
    """One column per leading kind of `FAIR_KINDS`. A binary diagnoser gives 1 for present."""
    channels: Bools | None = None
    """A mask of the channels diagnosed as failed. None for a binary diagnoser."""


@dataclass(frozen=True)
class RunDataset:
    samples: DiagnoserDataset
    """Labelled with all seven causes. Y1 to Y5 are ignored for a task with no prediction."""
    runtime_traces: list[Floats]
    """Each task's unpadded trace of `FAIR_METRICS`."""
    fold_groups: Ints
    """Cross-validation groups: whole plots, or scenarios if there are under `FOLD_COUNT` plots."""
    live_predictions: DiagnoserPredictions
    """The guard's diagnoses during the run."""
    bundle_directories: dict[str, Path]

    @classmethod
    def from_directory(cls, run_directory: Path) -> RunDataset:
        tasks = [
            example
            for example in extract_examples(RunHistory.from_directory(run_directory))
            if example.evidence is not None or not example.has_prediction
        ]
        if (
            sum(task.has_prediction and task.pipeline_classes is not None for task in tasks)
            < _MIN_TASK_COUNT
        ):
            raise InputError(
                f"{run_directory} has too few tasks with the guard's evidence. "
                f"Run a campaign of at least "
                f"{_MIN_TASK_COUNT} tasks whose last policy is `observe`."
            )
        bundle_directories = {
            name: run_directory / "bundles" / name
            for name in sorted({example.machine for example in tasks})
        }
        bundles = {
            name: (Bundle.open(directory), GuardSettings.read(directory))
            for name, directory in bundle_directories.items()
        }
        plot_indices = np.array([task.whole_plot_index for task in tasks])
        channels = next(iter(bundles.values()))[0].channels
        diagnosed_levels = [
            {finding.kind: finding.level for finding in task.findings} for task in tasks
        ]
        diagnosed_channels = [
            {name for finding in task.findings for name in finding.channels} for task in tasks
        ]
        return cls(
            DiagnoserDataset.from_parts(
                [_build_row(task, *bundles[task.machine]) for task in tasks]
            ),
            [task.observations[:, : len(FAIR_METRICS)] for task in tasks],
            plot_indices
            if len(set(plot_indices)) >= FOLD_COUNT
            else np.array([task.scenario_index for task in tasks]),
            DiagnoserPredictions(
                np.array([[levels.get(kind, 0) for kind in CAUSES] for levels in diagnosed_levels]),
                np.array([[name in names for name in channels] for names in diagnosed_channels]),
            ),
            bundle_directories,
        )

    def split_folds(self) -> list[tuple[Ints, Ints]]:
        """Return the (train, test) row indices of each fold."""
        if (group_count := len(set(self.fold_groups))) < 2:
            raise InputError("the run has one scenario, so none can be held out: add a factor.")
        return list(
            GroupKFold(min(FOLD_COUNT, group_count)).split(
                self.fold_groups, groups=self.fold_groups
            )
        )


def select_paper_inputs(examples: DiagnoserDataset) -> DiagnoserDataset:
    """Keep only FAIR's two modalities: zero the evidence, our metrics and the fault fraction."""
    performance = examples.performance.copy()
    performance[:, -2] = 0
    return replace(
        examples,
        channels=np.zeros_like(examples.channels[:, :1]),
        pipelines=np.zeros_like(examples.pipelines),
        batch=np.zeros_like(examples.batch),
        trace=select_features(examples.trace, FAIR_FEATURES),
        performance=performance,
        failed=np.zeros_like(examples.failed[:, :1]),
        singular=np.zeros_like(examples.singular),
    )


def drop_label_inputs(examples: DiagnoserDataset) -> DiagnoserDataset:
    return replace(examples, performance=np.zeros_like(examples.performance))


def _build_row(
    example: DiagnosisExample, bundle: Bundle, settings: GuardSettings
) -> DiagnoserDataset:
    """Return `example` as one row. Without a prediction, all inputs but the trace are zero."""
    channel_count, pipeline_count = len(bundle.channels), len(bundle.pipelines)
    width = channel_count * len(evidence.CHANNEL_FEATURES) + pipeline_count * len(
        evidence.PIPELINE_FEATURES
    )
    flat_evidence: Floats = np.zeros(width + len(evidence.BATCH_FEATURES), np.float32)
    performance: Floats = np.zeros(evidence.PERFORMANCE_WIDTH, np.float32)
    levels = np.array([[example.levels[kind] for kind in FAIR_KINDS]])
    if example.is_onset:
        levels[:, len(CAUSES) :] = IGNORED_LEVEL
    if example.evidence is None or example.pipeline_classes is None:
        levels[:, : len(CAUSES)] = IGNORED_LEVEL
    elif example.evidence.shape != flat_evidence.shape:
        raise InputError("the run's evidence comes from another version of Fogward: run it again.")
    else:
        flat_evidence = example.evidence
        performance = evidence.compute_performance(
            example.pipeline_classes, example.true_classes, settings.default_class
        )
    inputs = evidence.Evidence.from_flat(flat_evidence, channel_count)
    return DiagnoserDataset(
        inputs.channels,
        inputs.pipelines,
        inputs.batch,
        build_traces(take_last_window(example.observations)[None]),
        performance[None],
        levels,
        np.array(
            [[example.has_prediction and name in example.channels for name in bundle.channels]],
            "f4",
        ),
        np.array(
            [[example.has_prediction and name in example.pipelines for name in bundle.pipelines]],
            "f4",
        ),
        np.array([encode_modes(() if example.is_onset else example.modes)]),
    )
