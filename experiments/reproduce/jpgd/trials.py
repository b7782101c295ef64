"""One SCS-JPGD trial: train a network, then run white-box attacks on it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from experiments.reproduce.jpgd import networks
from experiments.reproduce.jpgd.datasets import LARGE_FAULT, BearingDataConfig, BearingSignals
from experiments.reproduce.jpgd.paper_results import ALPHA, EPSILON, LEARNING_RATE, SPGD_STEPS
from pipelines.adversarial.adversarial_training import (
    AdversarialTrainingConfig,
    iter_shuffled_batches,
    train_module,
)
from pipelines.adversarial.gradient_attacks import (
    GradientAttack,
    PerturbationBounds,
    run_bim,
    run_carlini_wagner,
    run_fgsm,
    run_pgd,
    run_spgd,
)
from pipelines.arrays import Floats, Ints
from pipelines.data.dataset import Dataset

EPSILON_MULTIPLIERS = (0.5, 1.0, 1.25, 1.5, 2.0, 3.0)
"""Multiples of the trial's epsilon at which PGD is also run."""
_ATTACK_CHUNK_SIZE = 48


@dataclass(frozen=True)
class JointTrainingBudget:
    """The lengths of training and of the attacks."""

    training_steps: int
    """The number of training batches."""
    training_attack_steps: int
    """SPGD steps per training batch. The step size scales to keep the paper's total length."""
    test_stride: int = 1
    """One test window in this many is used."""
    pgd_steps: int = 100
    pgd_restarts: int = 5


@dataclass(frozen=True)
class JointTrainingTrial:
    """One network to train and attack. `joint` trains it on attacked windows as well."""

    data_config: BearingDataConfig
    budget: JointTrainingBudget
    joint: bool = True
    network: str = "CNN"
    learning_rate: float = LEARNING_RATE
    epsilon: float = EPSILON
    alpha: float = ALPHA
    attacks: tuple[str, ...] = ("SPGD", "PGD")
    include_diagnostics: bool = False
    """Whether to keep the features, and also test other epsilons and the larger faults."""


@dataclass(frozen=True)
class JointTrainingResult:
    accuracy: dict[str, float]
    """By attack name; `Clean` is the accuracy without an attack."""
    y: Ints
    example_windows: Floats
    """Shape (2, classes, samples): each class's first test window, clean and under SPGD."""
    example_predictions: Ints
    """The predicted class of each attacked example window."""
    features: dict[str, Floats] = field(default_factory=dict)
    accuracy_by_multiplier: dict[float, float] = field(default_factory=dict)
    large_fault_accuracy: dict[str, float] = field(default_factory=dict)


type JointTrainingResults = Mapping[JointTrainingTrial, JointTrainingResult]


def run_trial(dataset: Dataset, seed: int, trial: JointTrainingTrial) -> JointTrainingResult:
    """Train the network of `trial` on the cwru `dataset`, and score it under each attack."""
    signals, budget = BearingSignals(dataset, trial.data_config), trial.budget
    model = _train_network(signals, trial, seed)
    attacks: dict[str, GradientAttack] = {
        "Clean": lambda model, x, y, bounds: x,
        "FGSM": run_fgsm,
        "BIM": run_bim,
        "SPGD": partial(run_spgd, step_count=SPGD_STEPS, step_size=trial.alpha / trial.epsilon),
        "PGD": partial(
            run_pgd,
            step_count=budget.pgd_steps,
            restart_count=budget.pgd_restarts,
            generator=torch.Generator().manual_seed(seed),
        ),
        "C&W": partial(run_carlini_wagner, step_count=budget.pgd_steps, search_count=1),
    }

    def run_attack(name: str, x: Tensor, y: Tensor, multiplier: float = 1) -> Tensor:
        bounds = PerturbationBounds(multiplier * trial.epsilon, 0, 1)
        chunks = zip(
            torch.split(x, _ATTACK_CHUNK_SIZE), torch.split(y, _ATTACK_CHUNK_SIZE), strict=True
        )
        return torch.cat([attacks[name](model, *chunk, bounds) for chunk in chunks])

    def compute_accuracy(x: Tensor, y: Tensor) -> float:
        return float((model(x).argmax(1) == y).double().mean())

    x, y = (tensor[:: budget.test_stride] for tensor in signals.build_test_set())
    attacked_windows = {name: run_attack(name, x, y) for name in ("Clean", *trial.attacks)}
    example_indices = [y.tolist().index(label) for label in sorted(set(y.tolist()))]
    result = JointTrainingResult(
        {name: compute_accuracy(windows, y) for name, windows in attacked_windows.items()},
        y.numpy(),
        torch.stack([x[example_indices, 0], attacked_windows["SPGD"][example_indices, 0]]).numpy(),
        model(attacked_windows["SPGD"][example_indices]).argmax(1).numpy(),
    )
    if trial.include_diagnostics:
        large_x, large_y = (
            tensor[:: 4 * budget.test_stride] for tensor in signals.build_test_set([LARGE_FAULT])
        )
        for name in ("Clean", "PGD"):
            result.features[name] = model.get_submodule("0")(attacked_windows[name]).numpy()
            result.large_fault_accuracy[name] = compute_accuracy(
                run_attack(name, large_x, large_y), large_y
            )
        for multiplier in EPSILON_MULTIPLIERS:
            result.accuracy_by_multiplier[multiplier] = compute_accuracy(
                run_attack("PGD", x[::4], y[::4], multiplier), y[::4]
            )
    return result


def _train_network(signals: BearingSignals, trial: JointTrainingTrial, seed: int) -> nn.Module:
    """Return the trained network, with its parameters frozen."""
    x, y = signals.build_training_set()
    step_size = trial.alpha / trial.epsilon * SPGD_STEPS / trial.budget.training_attack_steps
    threat = (
        partial(run_spgd, step_count=trial.budget.training_attack_steps, step_size=step_size),
        PerturbationBounds(trial.epsilon, 0, 1),
    )
    return train_module(
        partial(networks.build_network, trial.network, x[::20]),
        iter_shuffled_batches(x, y),
        AdversarialTrainingConfig(trial.budget.training_steps, trial.learning_rate),
        seed,
        threat if trial.joint else None,
    ).requires_grad_(False)
