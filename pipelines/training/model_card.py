"""Measures a calibrated bundle, and writes its model card, a self-contained HTML page."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from pipelines.arrays import Bools, Ints
from pipelines.backtest.sensitivity import Sensitivity, measure_sensitivity
from pipelines.backtest.sensor_report import build_sensor_table
from pipelines.bundle import Bundle
from pipelines.data.dataset import Dataset
from pipelines.guard.guard import Guard
from pipelines.reporting.html import create_environment
from pipelines.training import card_summary
from pipelines.training.assessment import (
    TRAINING_TITLE,
    Assessment,
    FalseAlarmMeasurement,
    predict_sample,
)
from pipelines.training.model_selection import ModelSelector
from pipelines.training.training_data import FOLD_COUNT, HOLDOUT, TrainingData

MODEL_CARD_FILE_NAME = "card.html"
_MAX_HELD_OUT_VALUES = 10_000_000
_MAX_TRAINING_VALUES = 500_000
_SENSITIVITY_BUDGET_VALUES = 3_000_000

type Origin = Literal["trained", "imported", "rebaselined"]

_CAVEATS: dict[Origin, str] = {
    "trained": "These windows played no part in fitting or selection.",
    "imported": "The model may have been trained on these windows.",
    "rebaselined": "These are the original bundle's holdout windows, moved to the new baseline.",
}
_CROSS_VALIDATION_CAVEAT = (
    "Each window is predicted, without the guard, by models that were fitted without its fold. "
    "The pipelines were selected on these folds, so the score is slightly optimistic."
)


@dataclass(frozen=True, kw_only=True)
class BundleEvaluation:
    """What a model card reports."""

    assessments: Sequence[Assessment] = ()
    false_alarms: Sequence[FalseAlarmMeasurement] = ()
    """The most independent of the training data first."""
    detectable_changes: Sensitivity | None = None
    summary: Sequence[str] = ()
    """The card's key figures and warnings, as lines for a console."""


def write_model_card(
    directory: Path,
    training_data: TrainingData,
    origin: Origin,
    test_split: Dataset | None = None,
    selector: ModelSelector | None = None,
    export_differences: Mapping[str, float] | None = None,
) -> BundleEvaluation:
    """Write the card of the bundle in `directory`, whose guard must be calibrated.

    `test_split` is the publisher's, if there is one. `selector` holds the trials of the pipeline
    search, and `export_differences` each pipeline's largest export error by name.
    """
    guard = Guard(Bundle.open(directory))
    bundle, dataset = guard.bundle, training_data.dataset
    assessments, false_alarms = _assess_guard(guard, training_data, test_split, _CAVEATS[origin])
    if selector and selector.trial_results and origin == "trained":
        predictions = selector.predict_out_of_fold(selector.select_top_three())
        assessments.append(
            Assessment.from_predictions(
                "Cross-validation",
                _CROSS_VALIDATION_CAVEAT,
                *predictions,
                len(bundle.classes),
                is_guarded=False,
            )
        )
    sensitivity = _measure_sensitivity(guard, training_data)
    class_counts = np.bincount(training_data.y, minlength=len(bundle.classes)).tolist()
    key_figures = card_summary.build_key_figures(bundle, assessments, false_alarms)
    warnings = card_summary.list_warnings(bundle, assessments, false_alarms, sensitivity)
    split = np.zeros((len(bundle.classes), FOLD_COUNT + 1), int)
    folds = np.where(training_data.fold == HOLDOUT, FOLD_COUNT, training_data.fold)
    np.add.at(split, (training_data.y, folds), 1)
    losses = zip(bundle.channels, bundle.channel_reliance, bundle.channel_cost, strict=True)
    template = create_environment(__package__).get_template("card.html.jinja")
    page = template.render(
        manifest=bundle.manifest,
        origin=origin,
        notes=dataset.notes,
        window_count=len(dataset),
        group_count=0 if dataset.group is None else len(np.unique(dataset.group)),
        key_figures=key_figures,
        warnings=warnings,
        false_alarm_table=card_summary.build_false_alarm_table(bundle, false_alarms),
        recall_table=card_summary.build_recall_table(bundle, assessments, class_counts),
        sensor_table=build_sensor_table(guard, sensitivity),
        assessments=assessments,
        split=split.tolist(),
        leaderboard=selector.build_leaderboard() if selector else [],
        export_differences=export_differences or {},
        losses=sorted(losses, key=lambda loss: (-loss[2], -loss[1])),
    )
    (directory / MODEL_CARD_FILE_NAME).write_text(page, encoding="utf-8")
    return BundleEvaluation(
        assessments=assessments,
        false_alarms=false_alarms,
        detectable_changes=sensitivity,
        summary=[*map(str, key_figures), *warnings],
    )


def _assess_guard(
    guard: Guard, training_data: TrainingData, test_split: Dataset | None, caveat: str
) -> tuple[list[Assessment], list[FalseAlarmMeasurement]]:
    """Score the held-out windows, and count the flagged training windows too."""
    dataset, is_holdout = training_data.dataset, training_data.is_holdout
    is_complete = np.isfinite(dataset.x[:, np.isfinite(guard.bundle.features.centre[:, 0])])
    is_counted = _find_healthy_windows(guard.bundle, training_data.y) & is_complete.all((1, 2))
    parts = [(TRAINING_TITLE, guard, dataset, is_counted & ~is_holdout)]
    if is_holdout.any():
        parts.insert(
            0, ("Holdout", _refit_without_holdout(guard, training_data), dataset, is_holdout)
        )
    if test_split:
        parts.insert(0, ("Test split", guard, test_split, np.ones(len(test_split), bool)))
    assessments, false_alarms = [], []
    for title, part_guard, part, is_selected in parts:
        is_held_out = title != TRAINING_TITLE
        if part.y is None or not is_selected.any():
            continue
        max_values = _MAX_HELD_OUT_VALUES if is_held_out else _MAX_TRAINING_VALUES
        indices, answer = predict_sample(part_guard, part, is_selected, max_values)
        y = part.y[indices]
        if (is_healthy := _find_healthy_windows(guard.bundle, y)).any():
            false_alarms.append(FalseAlarmMeasurement.from_answer(title, answer, is_healthy))
        if is_held_out:
            assessments.append(
                Assessment.from_predictions(
                    title,
                    f"{caveat} Unknown counts as wrong.",
                    y,
                    answer.classes,
                    len(guard.bundle.classes),
                )
            )
    return assessments, false_alarms


def _refit_without_holdout(guard: Guard, training_data: TrainingData) -> Guard:
    """Return `guard` with detectors that have not seen the holdout, as the bundle's own have."""
    bundle = copy.copy(guard.bundle)
    bundle.reference_model = training_data.fit_reference_model(
        bundle.manifest.false_alarm_rate, without_holdout=True
    )
    return Guard(bundle)


def _measure_sensitivity(guard: Guard, training_data: TrainingData) -> Sensitivity:
    dataset = training_data.dataset
    is_healthy = _find_healthy_windows(guard.bundle, training_data.y)
    starts = np.zeros(0, int)
    if dataset.machine is not None:
        starts = np.flatnonzero(dataset.machine[1:] != dataset.machine[:-1]) + 1
    streams = list(zip(np.split(dataset.x, starts), np.split(is_healthy, starts), strict=True))
    return measure_sensitivity(guard, streams, _SENSITIVITY_BUDGET_VALUES)


def _find_healthy_windows(bundle: Bundle, y: Ints) -> Bools:
    """Return a mask of the windows that should raise no alarm: all, if no class is healthy."""
    return np.ones(len(y), bool) if bundle.healthy is None else np.asarray(y == bundle.healthy)
