"""Attack success rates by classifier (Table 2, Fig. 3), attack (Fig. 4) and training (Fig. 14)."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from matplotlib.figure import Figure

from experiments.reproduce.experiment_report import Measurement
from experiments.reproduce.ova.datasets import TabularSplit
from experiments.reproduce.ova.networks import StandardizedMlp
from experiments.reproduce.ova.threats import DISTORTION, OFFSET, UNLIMITED_OFFSET, BoundedOffset
from pipelines.adversarial.gradient_attacks import PerturbationBounds, run_fgsm, run_pgd
from pipelines.adversarial.single_channel_attack import GridSearchAttack, build_wrong_class_mask
from pipelines.arrays import Ints, Predictor, Windows
from pipelines.reporting.document import Cell, Plot, Table
from pipelines.reporting.plots import render_plot

DNN = "DNN"
PERTURBATION_LIMITS = {
    f"{percent}%": (DISTORTION, percent / 100) for percent in (2, 5, 10, 20, 50, 100)
} | {"unlimited": (OFFSET, UNLIMITED_OFFSET)}
PAPER_SUCCESS_RATES: dict[tuple[str, str, str], float] = {
    ("tep", DNN, "10%"): 0.365,
    ("tep", DNN, "20%"): 0.626,
}
NORMS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5)


@dataclass(frozen=True)
class AttackScore:
    success_rate: float
    confidence: float
    """The mean probability of the predicted class over misclassified rows; NaN if none."""

    @classmethod
    def from_attacked_rows(
        cls, model: Predictor, attacked: Windows, y: Ints, attempt_count: int
    ) -> AttackScore:
        """Score `model` on `attacked`, which may hold only the changed rows of `attempt_count`."""
        if not len(y):
            return cls(0.0, np.nan)
        probabilities = model(attacked)
        misclassified = probabilities[probabilities.argmax(1) != y]
        return cls(
            len(misclassified) / attempt_count,
            float(misclassified.max(1).mean()) if len(misclassified) else np.nan,
        )


def run_one_variable_attack(
    model: Predictor, threat: BoundedOffset, size: float, x: Windows, y: Ints, order: Ints
) -> tuple[Ints, Windows]:
    """Run the paper's Algorithm 1: use the first variable in `order` for which ±`size` succeeds.

    Returns the indices of the misclassified rows of `x`, and their perturbed values.
    """
    target_classes = build_wrong_class_mask(y, model(x[:1]).shape[1])
    perturbations = (
        GridSearchAttack.run_grid(model, threat, x, [size])
        .find_minimal_perturbations(target_classes)
        .select_first_successful(order)
    )
    return perturbations.window, perturbations.apply_to_windows(threat, x)


def compute_success_curve(model: Predictor, x: Windows, y: Ints, order: Ints) -> list[AttackScore]:
    """Return the attack's score at each of `PERTURBATION_LIMITS`."""
    return [_score_attack(model, *limit, x, y, order) for limit in PERTURBATION_LIMITS.values()]


def _score_attack(
    model: Predictor, threat: BoundedOffset, size: float, x: Windows, y: Ints, order: Ints
) -> AttackScore:
    indices, attacked = run_one_variable_attack(model, threat, size, x, y, order)
    return AttackScore.from_attacked_rows(model, attacked, y[indices], len(y))


def compare_classifiers(
    split: TabularSplit, models: Mapping[str, Predictor], max_rows: int, order: Ints, seed: int
) -> tuple[list[Measurement], list[Table | Plot]]:
    """Return the result rows, the table and the plot for attacks on each of `models`.

    The DNN is attacked on every correct test row, and the slower models on at most `max_rows`.
    """
    rows, curves = [], {}
    table_rows: list[list[Cell]] = []
    for name, model in models.items():
        probabilities = model(split.test_x)
        is_correct = probabilities.argmax(1) == split.test_y
        x, y = split.sample_attack_rows(is_correct, None if name == DNN else max_rows, seed)
        scores = curves[name] = compute_success_curve(model, x, y, order)
        accuracy, confidence = (
            float(is_correct.mean()),
            float(probabilities[is_correct].max(1).mean()),
        )
        table_rows.append(
            [name, accuracy, confidence, len(y), *(score.success_rate for score in scores)]
        )
        key = f"{split.name}/{name.lower()}"
        rows += [
            Measurement(f"accuracy/{key}", accuracy),
            Measurement(f"confidence/{key}", confidence),
        ]
        rows += (
            Measurement(
                f"success/{key}/{limit.rstrip('%')}",
                score.success_rate,
                PAPER_SUCCESS_RATES.get((split.name, name, limit)),
            )
            for limit, score in zip(PERTURBATION_LIMITS, scores, strict=True)
        )
    if any(
        references := [
            PAPER_SUCCESS_RATES.get((split.name, DNN, limit)) for limit in PERTURBATION_LIMITS
        ]
    ):
        table_rows.insert(1, ["paper's DNN", None, None, None, *references])
    table = Table(
        f"{split.name}, the paper's split: clean scores (its Table 2), and success by distortion",
        ["Model", "Accuracy", "Conf.", "Rows", *PERTURBATION_LIMITS],
        table_rows,
        digits=3,
        headline=True,
    )
    caption = f"{split.name}: success and confidence by distortion (the paper's Fig. 3)"
    return rows, [
        table,
        _plot_success_curves(caption, "Distortion", list(PERTURBATION_LIMITS), curves),
    ]


def compare_gradient_attacks(
    split: TabularSplit, network: StandardizedMlp, max_rows: int, order: Ints, seed: int
) -> tuple[list[Measurement], Plot]:
    """Compare the one-variable attack with FGSM and PGD at equal L1 and L2 norms.

    Both norms of a one-variable perturbation are equal, so that attack has a single curve.
    """
    x, y = split.sample_attack_rows(split.find_correct_rows(network), max_rows, seed)
    inputs, generator = (torch.tensor(x), torch.tensor(y)), torch.Generator().manual_seed(seed)
    curves = {"one variable": [_score_attack(network, OFFSET, norm, x, y, order) for norm in NORMS]}
    for power in (1, 2):
        for norm in NORMS:
            bounds = PerturbationBounds(norm / x.shape[1] ** (1 / power), 0.0, 1.0)
            for name, attacked in {
                "FGSM": run_fgsm(network.compute_logits, *inputs, bounds),
                "PGD": run_pgd(network.compute_logits, *inputs, bounds, 20, 2, generator=generator),
            }.items():
                score = AttackScore.from_attacked_rows(network, attacked.numpy(), y, len(y))
                curves.setdefault(f"{name} L{power}", []).append(score)
    rows = [
        Measurement(
            f"same_norm/{split.name}/{name.lower().replace(' ', '_')}/{norm}", score.success_rate
        )
        for name, scores in curves.items()
        for norm, score in zip(NORMS, scores, strict=True)
    ]
    caption = f"{split.name}: attacks on the DNN by the norm of the change (the paper's Fig. 4)"
    return rows, _plot_success_curves(caption, "Norm", list(map(str, NORMS)), curves)


def _plot_success_curves(
    caption: str, x_label: str, ticks: list[str], curves: Mapping[str, list[AttackScore]]
) -> Plot:
    def draw_figure(figure: Figure) -> None:
        success_axes, confidence_axes = figure.subplots(1, 2)
        for name, scores in curves.items():
            success_axes.plot(
                ticks, [score.success_rate for score in scores], "o-", label=name, ms=3
            )
            confidence_axes.plot(ticks, [score.confidence for score in scores], "o-", ms=3)
        success_axes.set(xlabel=x_label, ylabel="Success", ylim=(0, 1.03))
        confidence_axes.set(xlabel=x_label, ylabel="Confidence in the wrong class", ylim=(0, 1.03))
        success_axes.legend()

    return render_plot(caption, draw_figure, 2.6)


def compare_training_methods(
    split: TabularSplit,
    networks: Mapping[str, StandardizedMlp],
    max_rows: int,
    order: Ints,
    seed: int,
) -> tuple[list[Measurement], Plot]:
    """Return the result rows and the plot of attack success for each of `networks`."""
    rows, curves = [], {}
    for name, network in networks.items():
        is_correct = split.find_correct_rows(network)
        scores = compute_success_curve(
            network, *split.sample_attack_rows(is_correct, max_rows, seed), order
        )
        curves[f"{name} (accuracy {is_correct.mean():.3f})"] = scores
        key = f"{split.name}/{name.lower().replace('-', '_')}"
        rows.append(Measurement(f"training_accuracy/{key}", float(is_correct.mean())))
        rows += (
            Measurement(f"training_success/{key}/{limit.rstrip('%')}", score.success_rate)
            for limit, score in zip(PERTURBATION_LIMITS, scores, strict=True)
        )
    caption = f"{split.name}, the paper's split and attack: four ways to train (its Fig. 14)"
    return rows, _plot_success_curves(caption, "Distortion", list(PERTURBATION_LIMITS), curves)
