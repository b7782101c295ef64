"""Results on faults absent from training: a probability threshold against the novelty check.

A rejection rule is either a threshold on the top probability, as in the paper, or `NOVELTY`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from experiments.reproduce.experiment_report import Measurement
from experiments.reproduce.rotating import paper_results
from experiments.reproduce.rotating.datasets import TEST, BenchmarkDataset
from experiments.reproduce.rotating.models import MODELS, ClassPredictions
from experiments.reproduce.rotating.trials import (
    ClassifierResults,
    ClassifierTrial,
    get_unseen_windows,
)
from pipelines import DEFAULT_FALSE_ALARM_RATE
from pipelines.arrays import Bools, Floats, Ints, Windows
from pipelines.reporting.document import Cell, Plot, Section, Table
from pipelines.reporting.plots import COLORS, PRIMARY_COLOR, render_plot
from pipelines.training.training_data import TrainingData

NOVELTY = "novelty"
REJECTION_RULES: tuple[float | str, ...] = (*paper_results.THRESHOLDS, NOVELTY)
REFERENCE_THRESHOLD = 0.9
"""The threshold that is compared with the novelty check where only one is shown."""


@dataclass(frozen=True)
class OpenSetPredictions:
    """One model's predictions for a set of windows, and the novelty check's result for each."""

    classes: Ints
    confidence: Floats
    is_novel: Bools

    def find_rejected_windows(self, rule: float | str) -> Bools:
        return self.is_novel if rule == NOVELTY else self.confidence < float(rule)


@dataclass(frozen=True)
class OpenSetScenario:
    """Each model's predictions when the unseen faults are `held_out_class`.

    If that is None, the unseen faults are another machine's.
    """

    dataset: BenchmarkDataset
    held_out_class: int | None
    known: dict[str, OpenSetPredictions]
    unseen: dict[str, OpenSetPredictions]
    true_labels: Ints


@dataclass(frozen=True)
class OpenSetEvaluation:
    """Rejection rates, each averaged over `scenarios`."""

    name: str
    description: str
    scenarios: Sequence[OpenSetScenario]

    def compute_detection_rate(self, model: str, rule: float | str) -> float:
        """Return the fraction of unseen-fault windows that `rule` rejects."""
        return float(
            np.mean(
                [
                    scenario.unseen[model].find_rejected_windows(rule).mean()
                    for scenario in self.scenarios
                ]
            )
        )

    def compute_false_rejection_rate(
        self, model: str, rule: float | str, correct_only: bool = False
    ) -> float:
        """Return the fraction of known-class windows that `rule` rejects.

        With `correct_only`, only the windows that `model` classified correctly are counted.
        """
        rates = []
        for scenario in self.scenarios:
            known = scenario.known[model]
            mask = (known.classes == scenario.true_labels) | (not correct_only)
            rates.append(known.find_rejected_windows(rule)[mask].mean())
        return float(np.mean(rates))

    def compute_missed_fault_rate(self, model: str, rule: float | str) -> float:
        """Return the fraction of unseen-fault windows that are accepted as healthy."""
        pairs = (
            (scenario.unseen[model], scenario.dataset.data.healthy) for scenario in self.scenarios
        )
        return float(
            np.mean(
                [
                    np.mean(
                        ~predictions.find_rejected_windows(rule) & (predictions.classes == healthy)
                    )
                    for predictions, healthy in pairs
                ]
            )
        )

    @property
    def has_healthy(self) -> bool:
        return self.scenarios[0].dataset.data.healthy is not None


def list_fault_classes(dataset: BenchmarkDataset) -> list[int]:
    return [label for label in range(len(dataset.data.classes)) if label != dataset.data.healthy]


def list_trials(dataset: BenchmarkDataset) -> list[ClassifierTrial]:
    return [
        ClassifierTrial(dataset.name, model, held_out_class=label)
        for model in MODELS
        for label in list_fault_classes(dataset)
    ]


def evaluate_open_set(
    datasets: Sequence[BenchmarkDataset], results: ClassifierResults, seed: int
) -> list[OpenSetEvaluation]:
    evaluations = []
    for dataset in reversed(datasets):
        scenarios = [
            _build_scenario(dataset, label, results, seed) for label in list_fault_classes(dataset)
        ]
        evaluations.append(
            OpenSetEvaluation(
                dataset.name, f"{dataset.name}, each fault held out in turn", scenarios
            )
        )
        if dataset.other_machine_faults is not None:
            description = f"trained on {dataset.name}, tested on bearing faults"
            evaluations.append(
                OpenSetEvaluation(
                    "other-machine", description, [_build_scenario(dataset, None, results, seed)]
                )
            )
    return evaluations


def _build_scenario(
    dataset: BenchmarkDataset, held_out_class: int | None, results: ClassifierResults, seed: int
) -> OpenSetScenario:
    """Fit the novelty check as `fogward train` does, and apply it to each model's predictions.

    The check is fitted once, on the windows that the models were trained and validated on.
    """
    rng, is_known = np.random.default_rng(seed), dataset.y != held_out_class
    training_data = TrainingData.from_dataset(
        dataset.data.take(is_known & (dataset.partition != TEST)), rng
    )
    reference_model = training_data.fit_reference_model(DEFAULT_FALSE_ALARM_RATE)

    def apply_novelty_check(
        windows: Windows | None, predictions: ClassPredictions | None
    ) -> OpenSetPredictions:
        assert windows is not None
        assert predictions is not None
        batch, healthy = training_data.features.to_batch(windows), training_data.dataset.healthy
        is_novel = reference_model.score_windows(batch, predictions.classes, healthy) > 1
        return OpenSetPredictions(predictions.classes, predictions.probabilities.max(1), is_novel)

    results_by_model = {
        model: results[ClassifierTrial(dataset.name, model, held_out_class=held_out_class)]
        for model in MODELS
    }
    test_mask = is_known & (dataset.partition == TEST)
    known = {
        model: apply_novelty_check(dataset.data.x[test_mask], result.test_predictions)
        for model, result in results_by_model.items()
    }
    unseen_inputs = get_unseen_windows(dataset, held_out_class)
    unseen = {
        model: apply_novelty_check(unseen_inputs, result.unseen_predictions)
        for model, result in results_by_model.items()
    }
    return OpenSetScenario(dataset, held_out_class, known, unseen, dataset.y[test_mask])


def iter_result_rows(evaluation: OpenSetEvaluation) -> Iterator[Measurement]:
    for model in MODELS:
        for rule in REJECTION_RULES:
            name = f"{evaluation.name}/{model}/{rule}"
            reference = (
                None
                if isinstance(rule, str)
                else paper_results.REJECTION_RATES.get(model, {}).get(rule)
            )
            yield Measurement(
                f"unseen_rejected/{name}", evaluation.compute_detection_rate(model, rule), reference
            )
            yield Measurement(
                f"known_rejected/{name}", evaluation.compute_false_rejection_rate(model, rule)
            )
            yield Measurement(
                f"right_rejected/{name}",
                evaluation.compute_false_rejection_rate(model, rule, correct_only=True),
            )
            if evaluation.has_healthy:
                yield Measurement(
                    f"unseen_called_healthy/{name}",
                    evaluation.compute_missed_fault_rate(model, rule),
                )


def build_section(evaluations: Sequence[OpenSetEvaluation]) -> Section:
    caption = (
        "Detection rate against false rejection rate. Each grey line is one model as its "
        f"threshold t rises from 0 to 1, with a ring at {REFERENCE_THRESHOLD}. Each blue dot is "
        "one model with the novelty check. The top left corner is best."
    )
    parts: list[str | Table | Plot] = [
        "The paper predicts unknown when the top probability is below a threshold t. Fogward's "
        "novelty check instead tests whether the window resembles the training windows of the "
        "predicted class. It has no parameter to tune, and one fitted check serves all ten "
        "models. It also rejects many wrong predictions, so its rejection rate is given twice: "
        "over all known-class windows, and over those that the model classified correctly.",
        render_plot(caption, partial(_draw_detection_curves, evaluations)),
        "A check can use only the information in a window. The fan's layouts differ mostly in "
        "vibration amplitude, which varies far more with speed, and speed is not a channel. One "
        "layout can therefore resemble another at a different speed, and layouts 1 and 2 are "
        "similar even at the same speed. A point on the diagonal is no better than chance.",
        *map(_build_table, evaluations),
    ]
    paper_rows: list[list[Cell]] = [
        [
            MODELS[model].title,
            *(100 * rates.get(threshold, np.nan) for threshold in paper_results.THRESHOLDS),
        ]
        for model, rates in paper_results.REJECTION_RATES.items()
    ]
    caption = (
        "The paper: per cent of bearing faults detected by models of unbalance. It does not say "
        "how many known-class windows were rejected."
    )
    parts.append(
        Table(
            caption,
            ["Model", *(f"t = {threshold}" for threshold in paper_results.THRESHOLDS)],
            paper_rows,
            1,
        )
    )
    return Section("Unseen faults", parts)


def _build_table(evaluation: OpenSetEvaluation) -> Table:
    header = [
        "Model",
        *(f"t = {threshold}" for threshold in paper_results.THRESHOLDS),
        "Novelty check",
        "Novelty: correct predictions rejected",
    ]
    if evaluation.has_healthy:
        header += [f"Predicted healthy, t = {REFERENCE_THRESHOLD}", "Predicted healthy, novelty"]
    table_rows: list[list[Cell]] = []
    for model, spec in MODELS.items():
        cells = (
            f"{evaluation.compute_detection_rate(model, rule):.0%}\N{NO-BREAK SPACE}"
            f"({evaluation.compute_false_rejection_rate(model, rule):.0%})"
            for rule in REJECTION_RULES
        )
        rates = [evaluation.compute_false_rejection_rate(model, NOVELTY, correct_only=True)]
        if evaluation.has_healthy:
            rates += [
                evaluation.compute_missed_fault_rate(model, rule)
                for rule in (REFERENCE_THRESHOLD, NOVELTY)
            ]
        table_rows.append([spec.title, *cells, *(f"{rate:.1%}" for rate in rates)])
    caption = f"Unseen faults detected (and known windows rejected): {evaluation.description}."
    return Table(caption, header, table_rows)


def _draw_detection_curves(evaluations: Sequence[OpenSetEvaluation], figure: Figure) -> None:
    thresholds = [*np.linspace(0, 0.98, 50), *(1 - np.geomspace(0.01, 1e-6, 9))]
    for evaluation, axes in zip(
        evaluations, figure.subplots(1, len(evaluations), sharey=True), strict=True
    ):
        for model in MODELS:
            for rules, style, color in (
                (thresholds, "-", "#b9c1c9"),
                ([REFERENCE_THRESHOLD], "o", COLORS[-1]),
                ([NOVELTY], "o", PRIMARY_COLOR),
            ):
                points = [
                    (
                        evaluation.compute_false_rejection_rate(model, rule),
                        evaluation.compute_detection_rate(model, rule),
                    )
                    for rule in rules
                ]
                fill, z_order = (PRIMARY_COLOR, 4) if color == PRIMARY_COLOR else ("none", 2)
                axes.plot(
                    *zip(*points, strict=True), style, c=color, mfc=fill, lw=0.8, zorder=z_order
                )
        axes.set(title=evaluation.description, xlabel="known windows rejected")
    figure.axes[0].set_ylabel("unseen faults detected")
