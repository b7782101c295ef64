"""One defence trial: train with one seed, then run an exhaustive one-variable attack."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from experiments.reproduce.ova import networks
from experiments.reproduce.ova.baselines import BoostedTreesClassifier
from experiments.reproduce.ova.datasets import TabularSplit
from experiments.reproduce.ova.residual_detector import RegressionResidualDetector
from experiments.reproduce.ova.threats import (
    DEFENCE_DISTORTION,
    OFFSET,
    UNCLIPPED_DISTORTION,
    UNLIMITED_OFFSET,
    BoundedOffset,
)
from experiments.reproduce.ova.verification import (
    find_vulnerable_network_rows,
    find_vulnerable_tree_rows,
)
from pipelines.adversarial.single_channel_attack import (
    GridSearchAttack,
    Perturbations,
    build_wrong_class_mask,
)
from pipelines.arrays import UNKNOWN_CLASS, Bools, Ints, Windows

PLAIN, HARDENED, WITH_DETECTOR = "plain", "hardened", "checked"
WITHOUT_PRIOR = "hardened_without_prior"
TRAINERS: dict[
    str, Callable[[TabularSplit, int], networks.StandardizedMlp | BoostedTreesClassifier]
] = {
    PLAIN: networks.train_mlp,
    HARDENED: networks.train_hardened_mlp,
    WITHOUT_PRIOR: networks.train_hardened_without_prior,
    "fgsm": networks.train_with_fgsm,
    "top_k": networks.train_with_top_k,
    WITH_DETECTOR: networks.train_mlp,
    "trees": BoostedTreesClassifier,
}


@dataclass(frozen=True)
class DefenceTrial:
    split: TabularSplit
    defence: str
    seed: int
    max_rows: int | None
    """The maximum number of test rows to attack. None means all correct rows."""


@dataclass(frozen=True)
class DefenceResult:
    accuracy: float
    """On all test rows. A flagged row counts as an error."""
    balanced_accuracy: float
    """The mean of the per-class recalls."""
    sweep_success: float
    """The success rate of the black-box sweep alone, at `DEFENCE_DISTORTION`."""
    bounded_success: float
    """The success rate of the exhaustive search, at `DEFENCE_DISTORTION`."""
    unbounded_success: float
    """The success rate of the exhaustive search over each variable's whole range."""


def run_trial(trial: DefenceTrial) -> DefenceResult:
    """Train the defence of `trial`, and return its accuracy and the attacks' success rates."""
    split = trial.split
    model = TRAINERS[trial.defence](split, trial.seed)
    detector = RegressionResidualDetector(split.train_x) if trial.defence == WITH_DETECTOR else None
    is_correct = split.find_correct_rows(model) & ~(
        detector.flag_rows(split.test_x) if detector else np.False_
    )
    x, y = split.sample_attack_rows(is_correct, trial.max_rows, trial.seed)
    sweep_mask, bounded_mask = find_vulnerable_rows(
        model, detector, UNCLIPPED_DISTORTION, DEFENCE_DISTORTION, x, y
    )
    unbounded_mask = bounded_mask.copy()
    unbounded_mask[~bounded_mask] = find_vulnerable_rows(
        model, detector, OFFSET, UNLIMITED_OFFSET, x[~bounded_mask], y[~bounded_mask]
    )[1]
    balanced_accuracy = np.mean(np.bincount(split.test_y, is_correct) / np.bincount(split.test_y))
    success_rates = (float(mask.mean()) for mask in (sweep_mask, bounded_mask, unbounded_mask))
    return DefenceResult(float(is_correct.mean()), float(balanced_accuracy), *success_rates)


def find_vulnerable_rows(
    model: networks.StandardizedMlp | BoostedTreesClassifier,
    detector: RegressionResidualDetector | None,
    threat: BoundedOffset,
    size: float,
    x: Windows,
    y: Ints,
) -> tuple[Bools, Bools]:
    """Return masks of the rows where an attack causes a wrong, unflagged prediction.

    The first mask is for the black-box sweep, and the second for any value within `size`.
    """
    if not len(x):
        return np.zeros(0, bool), np.zeros(0, bool)

    def predict_with_detector(perturbations: Perturbations) -> Ints:
        assert detector is not None
        perturbed = perturbations.apply_to_windows(threat, sweep.x)
        return np.where(detector.flag_rows(perturbed), UNKNOWN_CLASS, model(perturbed).argmax(1))

    sweep, target_classes = (
        GridSearchAttack.run_grid(model, threat, x, [size]),
        build_wrong_class_mask(y, model(x[:1]).shape[1]),
    )
    minimal = (
        sweep.find_minimal_perturbations(target_classes, predict_with_detector, bisection_steps=5)
        if detector
        else sweep.find_minimal_perturbations(target_classes)
    )
    sweep_mask = np.asarray(np.isfinite(minimal.size).any(1))
    x, y = x[~sweep_mask], y[~sweep_mask]
    low, high = threat.apply_offset(x, -size), threat.apply_offset(x, size)
    if detector:
        unflagged_low, unflagged_high = detector.compute_unflagged_range(x)
        low, high = np.maximum(low, unflagged_low), np.minimum(high, unflagged_high)
    exhaustive_mask = sweep_mask.copy()
    if isinstance(model, BoostedTreesClassifier):
        exhaustive_mask[~sweep_mask] = find_vulnerable_tree_rows(model, x, y, low, high)
    else:
        exhaustive_mask[~sweep_mask] = find_vulnerable_network_rows(model, x, y, low, high)
    return sweep_mask, exhaustive_mask
