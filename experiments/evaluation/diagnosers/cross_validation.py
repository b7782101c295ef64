"""Cross-validates MMSLA, MSLA and the baselines on the same tasks and the same folds."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from enum import StrEnum
from functools import partial
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from experiments.evaluation.diagnosers import baselines
from experiments.evaluation.diagnosers.dataset import (
    DiagnoserPredictions,
    RunDataset,
    drop_label_inputs,
    select_paper_inputs,
)
from experiments.evaluation.diagnosers.scores import (
    DiagnoserScore,
    build_score_table,
    predict_hazards,
)
from pipelines.arrays import Floats, Ints
from pipelines.reporting.document import Table
from pipelines.training.guard.dataset import DiagnoserDataset
from pipelines.training.search import MapFunction

MODEL_NAMES = ("MMSLA", "MSLA", "XGBoost", "Random forest")
LIVE_MODEL_NAME, ALWAYS_POSITIVE_MODEL_NAME = "MMSLA, live", "Always yes"


class InputSet(StrEnum):
    PAPER = "the paper's inputs"
    LABELLED = "evidence and labels"
    UNLABELLED = "evidence alone"


class DiagnoserCandidate(NamedTuple):
    model: str
    inputs: InputSet


def cross_validate_diagnosers(
    dataset: RunDataset,
    seed: int,
    training_steps: int,
    map: MapFunction,
    report_progress: Callable[[str], None],
) -> dict[DiagnoserCandidate, DiagnoserPredictions]:
    """Return each candidate's out-of-fold predictions, in the order of `dataset`."""
    folds = dataset.split_folds()
    jobs = [
        (model, uses_paper_inputs, fold)
        for model in MODEL_NAMES
        for uses_paper_inputs in (True, False)
        for fold in folds
    ]
    evaluate = partial(
        _evaluate_fold,
        dataset.samples,
        baselines.compute_trace_features(dataset.runtime_traces),
        seed,
        training_steps,
    )
    fold_predictions = defaultdict(list)
    for (model, uses_paper_inputs, fold), predictions_by_inputs in zip(
        jobs, map(evaluate, jobs), strict=True
    ):
        for inputs, predictions in predictions_by_inputs.items():
            fold_predictions[DiagnoserCandidate(model, inputs)].append(predictions)
        if not uses_paper_inputs and fold is folds[-1]:
            report_progress(f"Cross-validated {model}")
    order = np.argsort(np.concatenate([test_indices for _, test_indices in folds]))
    results = {}
    for candidate, parts in fold_predictions.items():
        channels = [
            predictions.channels for predictions in parts if predictions.channels is not None
        ]
        levels = np.concatenate([predictions.levels for predictions in parts])
        results[candidate] = DiagnoserPredictions(
            levels[order], np.concatenate(channels)[order] if channels else None
        )
    results[DiagnoserCandidate(LIVE_MODEL_NAME, InputSet.UNLABELLED)] = dataset.live_predictions
    results[DiagnoserCandidate(ALWAYS_POSITIVE_MODEL_NAME, InputSet.UNLABELLED)] = (
        DiagnoserPredictions(np.ones_like(dataset.samples.levels))
    )
    return results


def _evaluate_fold(
    examples: DiagnoserDataset,
    trace_features: Floats,
    seed: int,
    training_steps: int,
    job: tuple[str, bool, tuple[Ints, Ints]],
) -> dict[InputSet, DiagnoserPredictions]:
    model, uses_paper_inputs, (train_indices, test_indices) = job
    views = {InputSet.LABELLED: examples, InputSet.UNLABELLED: drop_label_inputs(examples)}
    if uses_paper_inputs:
        views = {InputSet.PAPER: select_paper_inputs(examples)}
    if model in ("MMSLA", "MSLA"):
        from pipelines.training.guard.mmsla_training import (
            LABEL_DROPOUT_RATE,
            export_mmsla,
            fit_mmsla,
        )

        # Label dropout lets one network predict both with and without labels.
        training_set = next(iter(views.values()))[train_indices]
        network = fit_mmsla(
            [training_set],
            seed,
            training_steps,
            model == "MSLA",
            0 if uses_paper_inputs else LABEL_DROPOUT_RATE,
        )
        onnx_model = export_mmsla(network, training_set)
        return {
            inputs: predict_hazards(onnx_model, view[test_indices], 0.5)
            for inputs, view in views.items()
        }
    predictions_by_inputs = {}
    for inputs, view in views.items():
        x = np.hstack(
            [
                trace_features,
                view.performance if uses_paper_inputs else baselines.flatten_inputs(view),
            ]
        )
        with threadpool_limits(1):
            levels = baselines.fit_predict(
                model, x[train_indices], view.levels[train_indices], x[test_indices], seed
            )
        predictions_by_inputs[inputs] = DiagnoserPredictions(levels)
    return predictions_by_inputs


def build_comparison_tables(
    data_name: str, scores: Mapping[DiagnoserCandidate, DiagnoserScore]
) -> list[Table]:
    """Return one table per `InputSet`."""
    return [
        build_score_table(
            f"On {data_name}, from {inputs}",
            {
                candidate.model: score
                for candidate, score in scores.items()
                if candidate.inputs is inputs
            },
        )
        for inputs in InputSet
    ]
