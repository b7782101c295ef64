"""Trains bundles from datasets within a wall-clock budget."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from pipelines import DEFAULT_FALSE_ALARM_RATE
from pipelines.bundle import Bundle
from pipelines.data.dataset import Dataset
from pipelines.features import FeatureExtractor
from pipelines.training.augmentation import AugmentedSet
from pipelines.training.bundle_writer import stage_directories, write_bundle
from pipelines.training.guard.calibrate import calibrate_guard
from pipelines.training.model_card import BundleEvaluation, Origin, write_model_card
from pipelines.training.model_selection import ModelSelector
from pipelines.training.onnx_export import ExportMismatchError
from pipelines.training.search import MapFunction, SuccessiveHalvingSearch
from pipelines.training.search_space import PipelineConfig, get_default_candidates
from pipelines.training.training_data import TrainingData
from pipelines.training.trials import ExportedPipeline, ExportSpec, export_pipeline

_CALIBRATION_S = 8.0
_MIN_DURATION_S = 15.0
"""The approximate time of the default candidates and calibration, which run at any budget."""
_FULL_BUDGET_S = 65.0
"""The search time for one machine at which `budget_fraction` is 1."""
_BUDGET_FRACTION_RANGE = (0.15, 8.0)
"""Above 1, a larger fraction only lets a classifier use more rows of a large dataset."""


@dataclass(frozen=True)
class TrainingResult(BundleEvaluation):
    pipelines: list[str]
    fallback: str
    configurations_tried: int


def train_bundles(
    datasets: Sequence[Dataset],
    output_directories: Sequence[Path],
    *,
    budget_s: float,
    seed: int = 0,
    false_alarm_rate: float = DEFAULT_FALSE_ALARM_RATE,
    map: MapFunction = map,
    progress: Callable[[str, float], None] | None = None,
    imported_pipeline: ExportedPipeline | None = None,
    clock: Callable[[], float] = time.time,
) -> list[TrainingResult]:
    """Train one bundle for each of `datasets`. They share `budget_s`, which covers every step.

    The default candidates run even if they exceed the budget. `progress` receives the stage and the
    fraction of the budget spent. An `imported_pipeline` becomes each bundle's only pipeline, and
    only fallbacks are searched.
    """
    start = clock()

    def report_stage(stage: str) -> None:
        if progress:
            progress(stage, min((clock() - start) / max(budget_s, _MIN_DURATION_S), 0.99))

    with stage_directories(output_directories) as staging_directories:
        report_stage("Computing features")
        training_sets = [
            TrainingData.from_dataset(dataset, np.random.default_rng(seed)) for dataset in datasets
        ]
        selectors = [
            ModelSelector(data.examples, len(data.dataset.classes), data.dataset.healthy)
            for data in training_sets
        ]
        search_s = budget_s - _CALIBRATION_S
        budget_fraction = float(
            np.clip(search_s / len(datasets) / _FULL_BUDGET_S, *_BUDGET_FRACTION_RANGE)
        )
        multiclass_selectors = [selector for selector in selectors if np.ptp(selector.examples.y)]
        search = SuccessiveHalvingSearch(
            multiclass_selectors, budget_fraction, seed, map, clock, report_stage
        )
        writing_s = clock() - start  # Writing takes about as long as preparing the data did.
        (search.search_fallbacks if imported_pipeline else search.search_pipelines)(
            start + search_s - writing_s
        )

        report_stage("Fitting and exporting the best pipelines")
        exports = _export_best_configs(
            training_sets, selectors, budget_fraction, seed, map, imported_pipeline is not None
        )
        report_stage("Calibrating the guard")
        if imported_pipeline:
            exports = [[imported_pipeline, *fallbacks] for fallbacks in exports]
        for part in zip(staging_directories, training_sets, exports, strict=True):
            _write_trained_bundle(*part, false_alarm_rate, np.random.default_rng(seed))
        report_stage("Writing the model card")
        parts = zip(staging_directories, datasets, training_sets, selectors, exports, strict=True)
        origin: Origin = "imported" if imported_pipeline else "trained"
        results = [_evaluate_bundle(*part, origin) for part in parts]
    if progress:
        progress("Done", 1.0)
    return results


def _select_best_configs(selector: ModelSelector, is_imported: bool) -> list[ExportSpec]:
    """Return the pipelines to export, then the fallback. One-class data takes the defaults."""
    if not selector.trial_results:
        first, *_, last = (
            ExportSpec(config, selector.log_prior)
            for config in get_default_candidates(selector.examples)
        )
        return [last] if is_imported else [first, last]
    return (
        [selector.select_fallback()]
        if is_imported
        else [*selector.select_top_three(), selector.select_fallback()]
    )


def _export_best_configs(
    training_sets: Sequence[TrainingData],
    selectors: Sequence[ModelSelector],
    budget_fraction: float,
    seed: int,
    map: MapFunction,
    is_imported: bool,
) -> list[list[ExportedPipeline]]:
    """Export each machine's best configurations, replacing any that fails its export check."""
    exports: dict[tuple[int, PipelineConfig], ExportedPipeline] = {}
    export_job = partial(
        _try_export_pipeline,
        [(data.examples, data.features) for data in training_sets],
        budget_fraction,
        seed,
    )
    while True:
        best_specs = [_select_best_configs(selector, is_imported) for selector in selectors]
        selected = [(index, spec) for index, specs in enumerate(best_specs) for spec in specs]
        if not (
            jobs := [
                (index, spec)
                for index, spec in selected
                if (index, spec.configuration) not in exports
            ]
        ):
            return [
                [exports[index, spec.configuration] for spec in specs]
                for index, specs in enumerate(best_specs)
            ]
        for (index, spec), result in zip(jobs, map(export_job, jobs), strict=True):
            if isinstance(result, ExportedPipeline):
                exports[index, spec.configuration] = result
            elif not selectors[index].remove_config(spec.configuration):
                raise result


def _try_export_pipeline(
    sources: Sequence[tuple[AugmentedSet, FeatureExtractor]],
    budget_fraction: float,
    seed: int,
    job: tuple[int, ExportSpec],
) -> ExportedPipeline | ExportMismatchError:
    machine_index, spec = job
    try:
        return export_pipeline(*sources[machine_index], spec, budget_fraction, seed)
    except ExportMismatchError as error:
        return error


def _write_trained_bundle(
    directory: Path,
    training_data: TrainingData,
    exports: list[ExportedPipeline],
    false_alarm_rate: float,
    rng: np.random.Generator,
) -> None:
    *pipelines, fallback = exports
    models = {pipeline.name: pipeline.model for pipeline in pipelines}
    write_bundle(
        directory, training_data, models, (fallback.name, fallback.model), rng, false_alarm_rate
    )
    calibrate_guard(Bundle.open(directory), rng)


def _evaluate_bundle(
    directory: Path,
    dataset: Dataset,
    training_data: TrainingData,
    selector: ModelSelector,
    exports: list[ExportedPipeline],
    origin: Origin,
) -> TrainingResult:
    test_split = None if dataset.held_out is None else dataset.take(dataset.held_out)
    differences = {export.name: export.max_export_error for export in exports}
    evaluation = write_model_card(
        directory, training_data, origin, test_split, selector, differences
    )
    *names, fallback = (export.name for export in exports)
    return TrainingResult(names, fallback, len(selector.build_leaderboard()), **vars(evaluation))
