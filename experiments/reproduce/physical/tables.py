"""The paper's Tables 2 to 4 and Figures 8 to 12, for one stand-in data set."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, fields
from functools import partial

import numpy as np

from experiments.reproduce.experiment_report import Measurement
from experiments.reproduce.physical import figures, paper_results
from experiments.reproduce.physical.metrics import TamperingPredictions, slugify_name
from experiments.reproduce.physical.models import HEAD_BUILDERS
from experiments.reproduce.physical.trials import UNDEFENDED, BackboneResult, ModelCost
from pipelines.arrays import Ints
from pipelines.reporting.document import Cell, Plot, Table
from pipelines.reporting.plots import render_plot

_METRIC_HEADER = ("Accuracy", "Precision", "Recall", "F1", "MCII")
_PAPER_HEADER = ("Paper: accuracy", "F1", "MCII")
_COST_UNITS = ("s", "ms", "windows/s", "ms", "MB")


def pool_predictions(folds: Sequence[BackboneResult], model: str) -> TamperingPredictions:
    """Return the predictions of `model`, concatenated over `folds`.

    For a head, windows whose label was absent from their fold's training set are excluded.
    """

    def select_windows(fold: BackboneResult, values: Ints) -> Ints:
        return values[np.isin(fold.y, fold.training_labels) | (model == UNDEFENDED)]

    y = np.concatenate([select_windows(fold, fold.y) for fold in folds])
    predicted = np.concatenate([select_windows(fold, fold.predictions[model]) for fold in folds])
    return TamperingPredictions(folds[0].class_names, folds[0].original_class_count, y, predicted)


def build_paper_tables(
    dataset_name: str, results_by_backbone: Mapping[str, Sequence[BackboneResult]]
) -> tuple[list[Measurement], list[Table | Plot]]:
    """Return the result rows, and the tables and plots. Each backbone has one result per fold."""
    folds = results_by_backbone[paper_results.SELECTED_BACKBONE]
    backbone_predictions = {
        name: pool_predictions(fold_results, UNDEFENDED)
        for name, fold_results in results_by_backbone.items()
    }
    head_predictions = {name: pool_predictions(folds, name) for name in HEAD_BUILDERS}
    rows, table_2_rows, table_3_rows = [], [], []
    for name, predictions in backbone_predictions.items():
        likelihoods = np.concatenate(
            [fold.true_class_probability for fold in results_by_backbone[name]]
        )
        loss = float(-np.log(likelihoods + 1e-9).mean())
        model_rows, cells = _score_model(
            dataset_name, name, predictions, False, paper_results.BACKBONE_SCORES[name]
        )
        rows += [
            *model_rows,
            Measurement(f"loss/{dataset_name}/{slugify_name(name)}", loss, unit="nats"),
        ]
        table_2_rows.append([name, f"{loss:.3f}", *cells])
    for name, predictions in head_predictions.items():
        model_rows, cells = _score_model(
            dataset_name, name, predictions, True, paper_results.HEAD_SCORES[name]
        )
        rows += [
            *model_rows,
            Measurement(
                f"false_marks/{dataset_name}/{slugify_name(name)}", predictions.false_alarm_rate
            ),
        ]
        table_3_rows.append([name, 100 * predictions.false_alarm_rate, *cells])
    costs = {
        name: fold_results[0].costs[UNDEFENDED]
        for name, fold_results in results_by_backbone.items()
    }
    cost_rows, cost_table = _build_cost_table(
        dataset_name, costs | {name: folds[0].costs[name] for name in HEAD_BUILDERS}
    )
    compared = {
        UNDEFENDED: backbone_predictions[paper_results.SELECTED_BACKBONE]
    } | head_predictions
    return rows + cost_rows, [
        Table(
            "The backbones on the original classes, and their MCII, in per cent (Table 2).",
            ["Backbone", "Loss", *_METRIC_HEADER, *_PAPER_HEADER],
            table_2_rows,
            1,
        ),
        render_plot(
            "The predicted classes of each attack, in per cent (Figure 8).",
            partial(figures.draw_attack_confusion, backbone_predictions),
            2.5,
        ),
        Table(
            f"Heads on the frozen {paper_results.SELECTED_BACKBONE}, over all classes, "
            "in per cent (Table 3).",
            ["Head", "False alarms", *_METRIC_HEADER, *_PAPER_HEADER],
            table_3_rows,
        ),
        render_plot(
            "Each head's predictions, in per cent of each row's true class (Figure 10).",
            partial(figures.draw_confusion_matrices, head_predictions),
            6.4,
        ),
        render_plot(
            "The largest fraction predicted as one original class, in each tenth of an attack's "
            "test windows, averaged over attacks (Figures 9 and 12).",
            partial(
                figures.draw_mean_impact_by_batch,
                {"Backbones": backbone_predictions, "Heads": head_predictions},
            ),
            2.8,
        ),
        render_plot(
            "The same for each attack, before and after the paper's two best heads (Figure 11).",
            partial(
                figures.draw_attack_impact_by_batch,
                {
                    name: compared[name]
                    for name in (UNDEFENDED, paper_results.SELECTED_HEAD, "LightGBM")
                },
            ),
            2.3,
        ),
        cost_table,
    ]


def _score_model(
    dataset_name: str,
    name: str,
    predictions: TamperingPredictions,
    with_attacks: bool,
    paper_scores: Mapping[str, float],
) -> tuple[list[Measurement], list[Cell]]:
    """Return one model's result rows, and its table cells in per cent."""
    scores = predictions.compute_metrics(with_attacks) | {"mcii": predictions.mcii}
    rows = [
        Measurement(
            f"{metric}/{dataset_name}/{slugify_name(name)}",
            value,
            round(paper_scores[metric] / 100, 4) if metric in paper_scores else None,
        )
        for metric, value in scores.items()
    ]
    return rows, [*(100 * value for value in scores.values()), *paper_scores.values()]


def _build_cost_table(
    dataset_name: str, costs: Mapping[str, ModelCost]
) -> tuple[list[Measurement], Table]:
    rows: list[Measurement] = []
    table_rows: list[list[Cell]] = []
    for name, cost in costs.items():
        training_s, test_ms, windows_per_s, size_mb = paper_results.HEAD_COSTS.get(
            name, (None,) * 4
        )
        references = training_s, test_ms, windows_per_s, None, size_mb
        rows += (
            Measurement(f"{field.name}/{dataset_name}/{slugify_name(name)}", value, reference, unit)
            for field, value, reference, unit in zip(
                fields(cost), astuple(cost), references, _COST_UNITS, strict=True
            )
        )
        cells = (
            cost.training_s,
            cost.test_ms,
            round(cost.windows_per_s),
            cost.window_ms,
            cost.size_mb,
        )
        table_rows.append([name, *cells, training_s, windows_per_s, size_mb])
    caption = (
        "Costs, in CPU time on one core (Table 4). A head's costs exclude its backbone's. The "
        "paper's are for far more windows, on another computer."
    )
    header = ["Model", "Training (s)", "Test set (ms)", "Windows/s", "One window (ms)", "MB"]
    return rows, Table(caption, [*header, "Paper: training (s)", "Windows/s", "MB"], table_rows)
