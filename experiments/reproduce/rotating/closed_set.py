"""Results on the fault classes in the training set: Tables 4 to 6 and Figures 10 to 18."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import auc, f1_score, roc_curve

from experiments.reproduce.experiment_report import Measurement
from experiments.reproduce.rotating import paper_results
from experiments.reproduce.rotating.datasets import BenchmarkDataset
from experiments.reproduce.rotating.models import MODELS
from experiments.reproduce.rotating.trials import (
    ClassifierResult,
    ClassifierResults,
    ClassifierTrial,
)
from pipelines.metrics import compute_confusion_matrix, compute_macro_f1
from pipelines.reporting.document import Cell, Plot, Section, Table
from pipelines.reporting.plots import PRIMARY_COLOR, REFERENCE_COLOR, render_plot

_ROC_MODELS = ("svm-fft", "cnn2d-frequency")


def list_trials(dataset: BenchmarkDataset) -> list[ClassifierTrial]:
    return [
        ClassifierTrial(dataset.name, model, shifted)
        for model in MODELS
        for shifted in (False, True)
    ]


def iter_result_rows(
    dataset: BenchmarkDataset, results: ClassifierResults
) -> Iterator[Measurement]:
    for model in MODELS:
        result, name = results[ClassifierTrial(dataset.name, model)], f"{dataset.name}/{model}"
        accuracy, *f1 = paper_results.SCORES[dataset.paper_dataset][model]
        yield Measurement(f"accuracy/{name}", result.accuracy, accuracy)
        macro_f1 = compute_macro_f1(result.true_labels, result.test_predictions.classes)
        yield Measurement(f"macro_f1/{name}", macro_f1, round(float(np.mean(f1)), 3))
        yield Measurement(
            f"harder_accuracy/{name}", results[ClassifierTrial(dataset.name, model, True)].accuracy
        )
        yield Measurement(
            f"training_time/{name}",
            result.training_time_s,
            paper_results.TRAINING_TIME_S[model],
            "s",
        )
        if dataset.data.healthy is not None:
            reference = paper_results.MISSED_FAULT_RATES.get(model)
            yield Measurement(
                f"faults_called_healthy/{name}",
                _compute_missed_fault_rate(dataset, result),
                reference,
            )


def build_section(datasets: Sequence[BenchmarkDataset], results: ClassifierResults) -> Section:
    parts: list[str | Table | Plot] = [
        "The harder splits test on an operating condition that is absent from training: every "
        "fourth speed of the fan, and the 0.021 in bearing faults after training on the 0.007 in "
        "ones. Like the paper's, the standard split has the same damaged component in the "
        "training set and the test set, so its scores are optimistic.",
        _build_accuracy_table(datasets, results),
        render_plot("Accuracy (Figure 10).", partial(_draw_accuracy, datasets, results), 3.4),
        *(_build_f1_table(number, dataset, results) for number, dataset in enumerate(datasets, 4)),
        _build_cost_table(datasets, results),
    ]
    for dataset in datasets:
        caption = f"Confusion on {dataset.name} (Figures 11 to 16). Rows are true classes."
        parts.append(render_plot(caption, partial(_draw_confusion, dataset, results), 2.2))
    caption = (
        "Each class against the rest, with the area under its curve (Figures 17 and 18). "
        "The paper's areas are all close to 1."
    )
    return Section(
        "Known faults", [*parts, render_plot(caption, partial(_draw_roc, datasets, results), 2.7)]
    )


def _compute_class_f1(result: ClassifierResult) -> list[float]:
    return list(
        f1_score(result.true_labels, result.test_predictions.classes, average=None, zero_division=0)
    )


def _compute_missed_fault_rate(dataset: BenchmarkDataset, result: ClassifierResult) -> float:
    """Return the fraction of faulty test windows that are predicted as healthy."""
    predicted = result.test_predictions.classes[result.true_labels != dataset.data.healthy]
    return float(np.mean(predicted == dataset.data.healthy))


def _build_accuracy_table(
    datasets: Sequence[BenchmarkDataset], results: ClassifierResults
) -> Table:
    header, table_rows = ["Model"], {model: list[Cell]([MODELS[model].title]) for model in MODELS}
    for dataset in datasets:
        header += [
            dataset.name.replace("-", " "),
            dataset.shift_description,
            f"Paper, set {dataset.paper_dataset}",
        ]
        for model, cells in table_rows.items():
            cells += [
                results[ClassifierTrial(dataset.name, model, shifted)].accuracy
                for shifted in (False, True)
            ]
            cells.append(float(paper_results.SCORES[dataset.paper_dataset][model][0]))
    return Table("Accuracy.", header, list(table_rows.values()), headline=True)


def _build_f1_table(
    table_number: int, dataset: BenchmarkDataset, results: ClassifierResults
) -> Table:
    table_rows: list[list[Cell]] = []
    for model, spec in MODELS.items():
        class_f1, paper_scores = (
            _compute_class_f1(results[ClassifierTrial(dataset.name, model)]),
            paper_results.SCORES[dataset.paper_dataset][model],
        )
        paper_f1_range = (
            min(paper_scores[1:]),
            float(np.mean(paper_scores[1:])),
            max(paper_scores[1:]),
        )
        table_rows.append(
            [spec.title, *class_f1, float(np.mean(class_f1)), *map(float, paper_f1_range)]
        )
    header = ["Model", *dataset.data.classes, "Mean", "Paper: worst", "Paper: mean", "Paper: best"]
    caption = (
        f"F1 by class on {dataset.name}, beside Dataset {dataset.paper_dataset} "
        f"(Table {table_number})."
    )
    return Table(caption, header, table_rows)


def _build_cost_table(datasets: Sequence[BenchmarkDataset], results: ClassifierResults) -> Table:
    with_healthy_class = [dataset for dataset in datasets if dataset.data.healthy is not None]
    table_rows: list[list[Cell]] = [
        [
            spec.title,
            *(
                results[ClassifierTrial(dataset.name, model)].training_time_s
                for dataset in datasets
            ),
            paper_results.TRAINING_TIME_S[model],
            *(
                100
                * _compute_missed_fault_rate(dataset, results[ClassifierTrial(dataset.name, model)])
                for dataset in with_healthy_class
            ),
            100 * paper_results.MISSED_FAULT_RATES.get(model, np.nan),
        ]
        for model, spec in MODELS.items()
    ]
    header = [
        "Model",
        *(f"{dataset.name}, s" for dataset in datasets),
        "Paper, s",
        *(f"Faults predicted healthy, {dataset.name}, %" for dataset in with_healthy_class),
        "Paper, %",
    ]
    caption = (
        "CPU time to train (Table 6), and the rate of the costliest error. The paper had 40,000 "
        "windows and other hardware, so its times show only the models' relative cost."
    )
    return Table(caption, header, table_rows)


def _draw_accuracy(
    datasets: Sequence[BenchmarkDataset], results: ClassifierResults, figure: Figure
) -> None:
    positions = np.arange(len(MODELS))
    for dataset, axes in zip(datasets, figure.subplots(1, len(datasets), sharey=True), strict=True):
        standard_accuracy, shifted_accuracy = (
            [results[ClassifierTrial(dataset.name, model, shifted)].accuracy for model in MODELS]
            for shifted in (False, True)
        )
        paper_accuracy = [
            scores[0] for scores in paper_results.SCORES[dataset.paper_dataset].values()
        ]
        axes.barh(
            positions - 0.27,
            paper_accuracy,
            0.27,
            color=REFERENCE_COLOR,
            label=f"paper, Dataset {dataset.paper_dataset}",
        )
        axes.barh(positions, standard_accuracy, 0.27, color=PRIMARY_COLOR, label=dataset.name)
        axes.barh(
            positions + 0.27,
            shifted_accuracy,
            0.27,
            color=PRIMARY_COLOR,
            alpha=0.4,
            label=dataset.shift_description,
        )
        axes.set_yticks(positions, [spec.title for spec in MODELS.values()])
        axes.set(xlim=(0, 1), ylim=(len(MODELS) - 0.4, -0.6))
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)


def _draw_confusion(dataset: BenchmarkDataset, results: ClassifierResults, figure: Figure) -> None:
    models, classes = paper_results.MISSED_FAULT_RATES, dataset.data.classes
    for model, axes in zip(models, figure.subplots(1, len(models), sharey=True), strict=True):
        result = results[ClassifierTrial(dataset.name, model)]
        counts = compute_confusion_matrix(
            result.true_labels, result.test_predictions.classes, len(classes)
        )[:, :-1]
        fractions = counts / counts.sum(1, keepdims=True)
        axes.pcolormesh(*[np.arange(len(classes))] * 2, fractions, cmap="Blues", vmin=0, vmax=1)
        for (row, column), count in np.ndenumerate(counts):
            text_color = "white" if fractions[row, column] > 0.5 else "black"
            axes.text(column, row, str(count or ""), ha="center", va="center", color=text_color)
        axes.set_xticks(range(len(classes)), classes, rotation=35, ha="right")
        axes.set_yticks(range(len(classes)), classes)
        axes.set(title=MODELS[model].title, ylim=(len(classes) - 0.5, -0.5))


def _draw_roc(
    datasets: Sequence[BenchmarkDataset], results: ClassifierResults, figure: Figure
) -> None:
    panels = [(dataset, model) for dataset in datasets for model in _ROC_MODELS]
    for (dataset, model), axes in zip(panels, figure.subplots(1, len(panels)), strict=True):
        result = results[ClassifierTrial(dataset.name, model)]
        for label, name in enumerate(dataset.data.classes):
            false_positive_rate, true_positive_rate, _ = roc_curve(
                result.true_labels == label, result.test_predictions.probabilities[:, label]
            )
            axes.plot(
                false_positive_rate,
                true_positive_rate,
                label=f"{name}, {auc(false_positive_rate, true_positive_rate):.2f}",
            )
        axes.set(title=f"{MODELS[model].title}, {dataset.name}", xlabel="false positive rate")
        axes.legend(loc="lower right")
    figure.axes[0].set_ylabel("true positive rate")
