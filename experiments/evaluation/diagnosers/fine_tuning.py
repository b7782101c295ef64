"""Fine-tunes the diagnoser of a run's bundles on that run's tasks."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from experiments.evaluation.diagnosers.dataset import RunDataset, drop_label_inputs
from experiments.evaluation.diagnosers.scores import (
    DiagnoserScore,
    predict_hazards,
    score_predictions,
)
from pipelines.bundle import Bundle
from pipelines.errors import InputError, Setting
from pipelines.guard.guard import Guard
from pipelines.guard.settings import DIAGNOSER_FILE_NAME
from pipelines.training.bundle_writer import copy_bundle, stage_directories
from pipelines.training.guard.dataset import DiagnoserDataset
from pipelines.training.guard.mmsla_training import WEIGHTS_PATH, export_mmsla, fit_mmsla
from pipelines.training.guard.recorded_traces import TraceDataset, read_recordings
from pipelines.training.guard.simulation import simulate_dataset

_SIMULATED_SAMPLE_COUNT = 200
_TRAINING_STEPS = 300


@dataclass(frozen=True)
class FineTuningResult:
    before: DiagnoserScore
    after: DiagnoserScore
    """Both scores are measured without labels, on the first fold's held-out tasks."""
    improved: bool
    bundles: list[Path]


def fine_tune_diagnoser(dataset: RunDataset, output_directory: Path, seed: int) -> FineTuningResult:
    """Copy each bundle to `output_directory`, with the new diagnoser unless it scores worse.

    The diagnoser is also written there as `DIAGNOSER_FILE_NAME`, for the diagnoser actor. Training
    keeps the simulated hazards and the recorded traces, as a campaign injects only a few hazards.
    """
    targets = [output_directory / name for name in dataset.bundle_directories]
    sources = list(dataset.bundle_directories.values())
    if {target.resolve() for target in targets} & {source.resolve() for source in sources}:
        raise InputError(
            t"{output_directory} holds the bundles that the run tested: "
            t"set {Setting('out')} to another directory."
        )
    with stage_directories(targets) as staging_directories:
        examples = dataset.samples
        train_indices, test_indices = dataset.split_folds()[0]
        guards = [Guard(Bundle.open(source)) for source in sources]
        old_model, new_model = (
            guards[0].settings.diagnoser,
            _train_diagnoser(guards, seed, examples[train_indices]),
        )
        before, after = (
            score_predictions(
                predict_hazards(onnx_model, drop_label_inputs(examples)), examples, [test_indices]
            )
            for onnx_model in (old_model, new_model)
        )
        improved = bool(np.sum(list(after.f1.values())) >= np.sum(list(before.f1.values())))
        for source, staging_directory, guard in zip(
            sources, staging_directories, guards, strict=True
        ):
            copy_bundle(source, staging_directory)
            if improved:
                replace(guard.settings, diagnoser=new_model).write(staging_directory)
    (output_directory / DIAGNOSER_FILE_NAME).write_bytes(new_model if improved else old_model)
    return FineTuningResult(before, after, improved, targets)


def _train_diagnoser(guards: list[Guard], seed: int, recorded: DiagnoserDataset) -> bytes:
    """Return the default MMSLA, fine-tuned on simulated hazards and on `recorded` samples."""
    rng, count = np.random.default_rng(seed), _SIMULATED_SAMPLE_COUNT // len(guards)
    groups = []
    for guard in guards:
        reference = guard.bundle.reference
        groups += [simulate_dataset(guard, reference.x, reference.y, count, rng), recorded]
    traces = TraceDataset.from_recordings(read_recordings())
    with np.load(WEIGHTS_PATH, allow_pickle=False) as weights:
        model = fit_mmsla(groups, seed, _TRAINING_STEPS, traces=traces, initial_weights=weights)
    return export_mmsla(model, recorded)
