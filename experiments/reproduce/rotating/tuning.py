"""Repeats the paper's hyperparameter search on the validation windows (Tables 1 to 3, Figure 9).

It covers the SVM grid, the forest's size and criterion, and input scaling. The ten models keep the
paper's hyperparameters regardless of the result.
"""

import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import get_args

import numpy as np
from matplotlib.figure import Figure

from experiments.reproduce.experiment_report import Measurement
from experiments.reproduce.rotating import paper_results, representations
from experiments.reproduce.rotating.datasets import TRAIN, VALIDATION, BenchmarkDataset
from experiments.reproduce.rotating.models import (
    MODELS,
    ClassifierBudget,
    LabelledExamples,
    ScalingMethod,
    build_forest,
    build_scaler,
)
from experiments.reproduce.rotating.trials import ClassifierResults, ClassifierTrial
from pipelines.arrays import Floats
from pipelines.reporting.document import Cell, Section, Table
from pipelines.reporting.plots import render_plot

_RAW_SIGNAL_MODELS = ("rf", "svm")
_PAPER_SVM_SETTING = "RBF, C 100, gamma scale"
_MIN_TREES = 20
_MAX_SVM_ITERATIONS = 100_000


@dataclass(frozen=True)
class TuningResult:
    svm_accuracies: dict[str, dict[str, float]]
    """Validation accuracy by SVM model and hyperparameter setting."""
    accuracy_by_tree_count: dict[str, Floats]
    """By criterion, the accuracy of RF + FeatExt with each number of trees."""
    mean_depth: float
    importances: Floats


def list_trials(dataset: BenchmarkDataset) -> list[ClassifierTrial]:
    return [
        ClassifierTrial(dataset.name, model, scaling=scaling)
        for model in _RAW_SIGNAL_MODELS
        for scaling in get_args(ScalingMethod.__value__)
    ]


def search_hyperparameters(
    budget: ClassifierBudget, seed: int, dataset: BenchmarkDataset
) -> TuningResult:
    svm_accuracies = {
        model: _search_svm_grid(*_build_examples(dataset, model))
        for model in paper_results.BEST_KERNELS["I"]
    }
    training, (x, y) = _build_examples(dataset, "rf-statistics")
    forests = {
        criterion: build_forest(budget.tree_count * 5 // 4, seed, criterion).fit(*training)
        for criterion in ("gini", "entropy")
    }
    accuracy_by_tree_count = {
        criterion: (
            np.cumsum([tree.predict_proba(x) for tree in estimators], 0).argmax(2) == y
        ).mean(1)
        for criterion, estimators in forests.items()
    }
    depth = float(np.mean([tree.get_depth() for tree in forests["gini"]]))
    return TuningResult(
        svm_accuracies, accuracy_by_tree_count, depth, forests["gini"].feature_importances_
    )


def _build_examples(
    dataset: BenchmarkDataset, model: str
) -> tuple[LabelledExamples, LabelledExamples]:
    """Return the standardized training and validation examples in the representation of `model`."""
    signals, training_mask, validation_mask = (
        dataset.data.x[:, 0],
        dataset.partition == TRAIN,
        dataset.partition == VALIDATION,
    )
    x = MODELS[model].fit_representation(signals[training_mask])(signals).astype(float)
    x = build_scaler("standard").fit(x[training_mask]).transform(x)
    return (x[training_mask], dataset.y[training_mask]), (
        x[validation_mask],
        dataset.y[validation_mask],
    )


def _search_svm_grid(training: LabelledExamples, validation: LabelledExamples) -> dict[str, float]:
    """Return the validation accuracy of each SVM setting in the paper's Table 1."""
    from sklearn.svm import SVC

    accuracies, training_count = {}, len(training[1])
    for name, kernel, c_values in _iter_kernels(
        np.concatenate([training[0], validation[0]]), training[0]
    ):
        for c in c_values:
            svm = SVC(C=c, kernel="precomputed", max_iter=_MAX_SVM_ITERATIONS)
            with warnings.catch_warnings(action="ignore"):  # Some settings do not converge.
                svm.fit(kernel[:training_count], training[1])
            accuracies[name.format(c)] = float(svm.score(kernel[training_count:], validation[1]))
    return accuracies


def _iter_kernels(x: Floats, basis: Floats) -> Iterator[tuple[str, Floats, Sequence[float]]]:
    """Yield (name template, kernel of `x` against `basis`, C values) for each kernel of Table 1."""
    products = x @ basis.T
    squared_distances = np.vecdot(x, x)[:, None] - 2 * products + np.vecdot(basis, basis)
    yield "linear, C {}", products, (0.1, 1, 10, 100)
    gammas = {"0.001": 0.001, "0.01": 0.01, "0.1": 0.1, "scale": 1 / (x.shape[1] * basis.var())}
    for name, gamma in gammas.items():
        yield f"RBF, C {{}}, gamma {name}", np.exp(-gamma * squared_distances), (0.1, 1, 10, 100)
    for gamma, degree in itertools.product((0.01, 0.1), (2, 3, 4)):
        yield f"degree {degree}, C {{}}, gamma {gamma}", (gamma * products) ** degree, (0.1, 1, 10)


def iter_result_rows(
    dataset: BenchmarkDataset, tuning_result: TuningResult, results: ClassifierResults
) -> Iterator[Measurement]:
    for model, accuracies in tuning_result.svm_accuracies.items():
        yield Measurement(f"best_grid_accuracy/{dataset.name}/{model}", max(accuracies.values()))
    for trial in list_trials(dataset):
        yield Measurement(
            f"scaling/{dataset.name}/{trial.model}/{trial.scaling}", results[trial].accuracy
        )
    for name, importance in zip(
        representations.STATISTIC_NAMES, tuning_result.importances, strict=True
    ):
        yield Measurement(f"importance/{dataset.name}/{name}", importance)


def build_section(
    datasets: Sequence[BenchmarkDataset],
    tuning_results: Mapping[str, TuningResult],
    results: ClassifierResults,
) -> Section:
    grid_rows: list[list[Cell]] = []
    scaling_rows: list[list[Cell]] = []
    for dataset in datasets:
        for model, accuracies in tuning_results[dataset.name].svm_accuracies.items():
            best_setting = max(accuracies, key=accuracies.__getitem__)
            scores = accuracies[best_setting], accuracies[_PAPER_SVM_SETTING]
            paper_setting = paper_results.BEST_KERNELS[dataset.paper_dataset][model]
            grid_rows.append(
                [MODELS[model].title, dataset.name, best_setting, *scores, paper_setting]
            )
        for model in _RAW_SIGNAL_MODELS:
            scaling_accuracies = (
                results[trial].accuracy for trial in list_trials(dataset) if trial.model == model
            )
            scaling_rows.append([MODELS[model].title, dataset.name, *scaling_accuracies])
    return Section(
        "Hyperparameters",
        [
            Table(
                "The best of Table 1's 38 settings, on the validation windows (Tables 2 and 3). "
                "Ties show the first setting.",
                [
                    "Model",
                    "Data",
                    "Best",
                    "Its accuracy",
                    f"With {_PAPER_SVM_SETTING}",
                    "Paper's best",
                ],
                grid_rows,
            ),
            Table(
                "Test accuracy under each scaling of the raw signal. In the paper the forest did "
                "not change, and min-max gave the SVM 3% more.",
                ["Model", "Data", *map(str.capitalize, get_args(ScalingMethod.__value__))],
                scaling_rows,
            ),
            render_plot(
                "RF + FeatExt: validation accuracy as the forest grows, and the importance of each "
                "statistic (Figure 9). The paper's trees were 30 to 36 deep; it ranks the mean "
                "first, then kurtosis, deviation and RMS, and the minimum, maximum and peak last.",
                partial(_draw_forest_results, tuning_results),
            ),
        ],
    )


def _draw_forest_results(tuning_results: Mapping[str, TuningResult], figure: Figure) -> None:
    curve_axes, *bar_axes = figure.subplots(1, 1 + len(tuning_results))
    for index, ((name, tuning_result), axes) in enumerate(
        zip(tuning_results.items(), bar_axes, strict=True)
    ):
        for (criterion, accuracy), style in zip(
            tuning_result.accuracy_by_tree_count.items(), ("-", ":"), strict=True
        ):
            tree_counts = np.arange(_MIN_TREES, len(accuracy) + 1, 5)
            curve_axes.plot(
                tree_counts,
                accuracy[tree_counts - 1],
                f"C{index}{style}",
                label=f"{name}, {criterion}",
            )
        order = tuning_result.importances.argsort()
        axes.barh(
            np.array(representations.STATISTIC_NAMES)[order],
            tuning_result.importances[order],
            color=f"C{index}",
        )
        axes.set(title=f"{name}: trees {tuning_result.mean_depth:.0f} deep", xlabel="importance")
    curve_axes.set(xlabel="trees", ylabel="accuracy")
    curve_axes.legend()
