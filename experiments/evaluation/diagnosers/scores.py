"""Scores a diagnoser's predictions against the injected hazards, and tabulates the scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from experiments.evaluation.diagnosers.dataset import DiagnoserPredictions
from pipelines.arrays import Bools, Floats, Ints
from pipelines.guard.diagnoser import CAUSES, Diagnoser
from pipelines.guard.evidence import Evidence
from pipelines.kinds import FAIR_KINDS
from pipelines.reporting.document import Table
from pipelines.training.guard.dataset import IGNORED_LEVEL, DiagnoserDataset

FACTOR_NAMES = tuple(f"Y{number}" for number in range(1, len(FAIR_KINDS) + 1))


@dataclass(frozen=True)
class DiagnoserScore:
    f1: dict[str, float]
    """By factor, pooled over all folds. Factors that were never injected are omitted."""
    f1_sd: dict[str, float]
    """By factor: the standard deviation of F1 over the folds that contain it."""
    level_right: float | None
    """The fraction of detected Y1 to Y5 hazards whose level is correct."""
    channels_exact: float | None
    """The fraction of detected sensor failures whose channel set is exactly correct."""


def predict_hazards(
    onnx_model: bytes, examples: DiagnoserDataset, threshold: float | None = None
) -> DiagnoserPredictions:
    """Run an exported MMSLA. The probability `threshold` defaults to the guard's per-cause ones."""
    evidence = Evidence(examples.channels, examples.pipelines, examples.batch)
    diagnosis = Diagnoser(onnx_model)(evidence, examples.trace, examples.performance)
    return DiagnoserPredictions(diagnosis.get_levels(threshold), diagnosis.get_failed_channels())


def score_predictions(
    predictions: DiagnoserPredictions, ground_truth: DiagnoserDataset, folds: Sequence[Ints]
) -> DiagnoserScore:
    """Score the rows whose indices are in `folds`."""
    rows = np.concatenate(folds)
    predicted_levels, true_levels = (
        predictions.levels,
        ground_truth.levels[:, : predictions.levels.shape[1]],
    )
    pooled_f1 = _compute_f1_per_cause(predicted_levels[rows], true_levels[rows])
    fold_f1 = np.array(
        [_compute_f1_per_cause(predicted_levels[fold], true_levels[fold]) for fold in folds]
    )
    injected_factors = [
        (factor, index)
        for index, factor in enumerate(FACTOR_NAMES[: len(pooled_f1)])
        if np.isfinite(pooled_f1[index])
    ]
    is_detected = ((predicted_levels > 0) & (true_levels > 0))[rows, : len(CAUSES)]
    level_right = channels_exact = None
    if predictions.channels is not None:
        level_right = _compute_accuracy(
            (predicted_levels == true_levels)[rows, : len(CAUSES)][is_detected]
        )
        if predictions.channels.shape == ground_truth.failed.shape:
            is_exact = np.all(predictions.channels == ground_truth.failed, axis=1)
            channels_exact = _compute_accuracy(is_exact[rows][is_detected[:, 0]])
    return DiagnoserScore(
        {factor: float(pooled_f1[index]) for factor, index in injected_factors},
        {factor: float(np.nanstd(fold_f1[:, index])) for factor, index in injected_factors},
        level_right,
        channels_exact,
    )


def _compute_f1_per_cause(predicted_levels: Ints, true_levels: Ints) -> Floats:
    predicted, present = (predicted_levels > 0) & (true_levels != IGNORED_LEVEL), true_levels > 0
    count = present.sum(0)
    return np.where(
        count, 2 * (predicted & present).sum(0) / np.maximum(predicted.sum(0) + count, 1), np.nan
    )


def _compute_accuracy(is_correct: Bools) -> float | None:
    return float(is_correct.mean()) if is_correct.size else None


def build_score_table(subject: str, scores: Mapping[str, DiagnoserScore]) -> Table:
    factors = [
        factor for factor in FACTOR_NAMES if any(factor in score.f1 for score in scores.values())
    ]
    rows = [
        [name, *map(score.f1.get, factors), score.level_right, score.channels_exact]
        for name, score in scores.items()
    ]
    caption = (
        f"{subject}: F1, and the fraction of levels and of failed sensors identified correctly"
    )
    return Table(caption, ["Diagnoser", *factors, "level", "sensors"], rows, 3, headline=True)
