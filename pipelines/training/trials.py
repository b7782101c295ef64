"""Fits one configuration on a worker, to score it on a fold or to export it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pipelines.arrays import Floats, Ints
from pipelines.features import FeatureExtractor
from pipelines.inference import Pipeline, StoredModel
from pipelines.training.augmentation import AugmentedSet, drop_channels
from pipelines.training.onnx_export import CalibrationHead, check_export
from pipelines.training.search_space import PipelineConfig

_MAX_SCORED_VALUES = 40_000
_MAX_CHECKED_ROWS = 300
_ONE_CLASS_NAMES = ("one class", "one class (fallback)")


@dataclass(frozen=True)
class SearchTrial:
    machine_index: int
    configuration: PipelineConfig
    fold: int
    budget_fraction: float


@dataclass(frozen=True)
class SearchTrialResult:
    probabilities: Floats
    """One row for each of `get_scored_rows`. A fallback is scored with channels dropped."""
    duration_s: float


def get_scored_rows(examples: AugmentedSet, fold: int) -> Ints:
    rows = np.flatnonzero(examples.select_validation_rows(fold))
    return rows[:: 1 + len(rows) * max(int(examples.y.max()), 10) // _MAX_SCORED_VALUES]


def run_trial(
    example_sets: Sequence[AugmentedSet],
    seed: int,
    deadline: float,
    clock: Callable[[], float],
    trial: SearchTrial,
) -> SearchTrialResult | None:
    """Fit and score `trial`. Return None after `deadline`, or if it has no rows to fit or score."""
    examples, configuration = example_sets[trial.machine_index], trial.configuration
    rows = get_scored_rows(examples, trial.fold)
    if clock() > deadline or not len(rows) or not examples.select_training_rows(trial.fold).any():
        return None
    configuration.classifier.load_fit_function()
    start = time.perf_counter()
    scaler, inputs, present_classes = configuration.prepare_inputs(
        examples, trial.fold, trial.budget_fraction, seed
    )
    fitted = configuration.classifier.fit(inputs)
    x = examples.features[configuration.classifier.feature_set][rows]
    if configuration.is_fallback:
        x = drop_channels(x, np.random.default_rng(trial.fold))
    probabilities = np.zeros((len(rows), examples.y.max() + 1), np.float32)
    probabilities[:, present_classes] = np.nan_to_num(
        fitted(scaler(x)), nan=1 / len(present_classes)
    )
    return SearchTrialResult(probabilities, time.perf_counter() - start)


@dataclass(frozen=True)
class ExportSpec:
    configuration: PipelineConfig
    log_prior: Floats
    """One value for each of the bundle's classes."""
    inverse_temperature: float = 1.0


@dataclass(frozen=True)
class ExportedPipeline:
    name: str
    model: StoredModel
    max_export_error: float
    """The largest difference between the source's probabilities and the export's."""


def export_pipeline(
    examples: AugmentedSet,
    features: FeatureExtractor,
    spec: ExportSpec,
    budget_fraction: float,
    seed: int,
) -> ExportedPipeline:
    """Fit `spec` to all `examples`, export it, and verify the graph with `check_export`."""
    configuration, classifier = spec.configuration, spec.configuration.classifier
    scaler, inputs, present_classes = configuration.prepare_inputs(
        examples, None, budget_fraction, seed
    )
    fitted = classifier.fit(inputs)
    head = CalibrationHead.from_prior(present_classes, spec.log_prior, spec.inverse_temperature)
    model = StoredModel(classifier.feature_set, scaler, head.append_to_model(fitted.to_onnx()))
    rng = np.random.default_rng(seed)
    x = examples.features[classifier.feature_set][
        rng.permutation(len(examples.y))[:_MAX_CHECKED_ROWS]
    ]
    x[::4] = drop_channels(x[::4], rng)
    name = (
        str(configuration)
        if len(present_classes) > 1
        else _ONE_CLASS_NAMES[configuration.is_fallback]
    )
    max_export_error = check_export(
        name, head(fitted(scaler(x))), Pipeline(model, features).classify_features(x)
    )
    return ExportedPipeline(name, model, max_export_error)
