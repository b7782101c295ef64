"""The DNN of "One-Variable Attack", and its training methods.

All methods use the same architecture and number of steps. Deviations: the paper gives neither its
architecture nor `EPOCHS` nor `TRAINING_OFFSET`, and hardening is an addition.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from experiments.reproduce.ova.datasets import TabularSplit
from experiments.reproduce.ova.threats import DEFENCE_DISTORTION, UNCLIPPED_DISTORTION
from pipelines.adversarial.adversarial_training import (
    AdversarialTrainingConfig,
    iter_shuffled_batches,
    train_module,
)
from pipelines.adversarial.gradient_attacks import (
    GradientAttack,
    LogitModel,
    PerturbationBounds,
    run_fgsm,
)
from pipelines.adversarial.robust_mlp import (
    BATCH_SIZE,
    TRAINING_STRENGTH_FACTOR,
    build_mlp,
    train_robust_mlp,
)
from pipelines.arrays import Floats, Windows

EPOCHS = 60
TRAINING_OFFSET = 0.01
"""The perturbation of FGSM and top-K training, as a fraction of a variable's range."""
TOP_K_FRACTION = 0.5
HEALTHY_LOG_ODDS = 0.4
"""The prior for the healthy class, which hardening would otherwise abandon to overlapping faults.

With this value, its recall on the last rows of tep's training runs matches the plain network's.
"""


@dataclass(frozen=True)
class StandardizedMlp:
    """A multilayer perceptron with input standardization. It implements `Predictor`."""

    module: nn.Module
    mean: Tensor
    sd: Tensor

    def compute_logits(self, x: Tensor) -> Tensor:
        logits: Tensor = self.module((x - self.mean) / self.sd)
        return logits

    @torch.inference_mode()
    def __call__(self, windows: Windows, /) -> Floats:
        return self.compute_logits(torch.from_numpy(windows)).softmax(1).numpy()


def compute_loss_gradients(model: LogitModel, x: Tensor, y: Tensor) -> Tensor:
    """Return the gradient of each row's cross-entropy with respect to `x`."""
    x = x.detach().requires_grad_()
    loss = nn.functional.cross_entropy(model(x), y, reduction="sum")
    return torch.autograd.grad(loss, x)[0]


def compute_class_means(values: Tensor, y: Tensor, class_count: int) -> Tensor:
    """Return the mean of `values` (rows, variables, 1) per class: (classes, variables, 1)."""
    sums = values.new_zeros(class_count, *values.shape[1:]).index_add_(0, y, values)
    return sums / torch.bincount(y, minlength=class_count).view(-1, 1, 1)


class TopKAttack:
    """The `Attack` of the paper's defence: FGSM on the top `TOP_K_FRACTION` of the pairs.

    The (class, variable) pairs are ranked once per epoch, on the whole training set, by their mean
    gradient magnitude on the [0, 1] scale.
    """

    def __init__(self, x: Tensor, y: Tensor, sd: Tensor) -> None:
        self._x, self._y, self._sd, self._call_count = x, y, sd, 0

    def __call__(
        self, model: LogitModel, x: Tensor, y: Tensor, bounds: PerturbationBounds
    ) -> Tensor:
        if self._call_count % max(1, len(self._y) // BATCH_SIZE) == 0:
            gradients = compute_loss_gradients(model, self._x, self._y).abs() / self._sd
            mean_gradients = compute_class_means(gradients, self._y, int(self._y.max()) + 1)
            self._selection_mask = mean_gradients > mean_gradients.nanquantile(1 - TOP_K_FRACTION)
        self._call_count += 1
        return run_fgsm(model, x, y, PerturbationBounds(bounds.epsilon * self._selection_mask[y]))


def train_with_fgsm(split: TabularSplit, seed: int) -> StandardizedMlp:
    return train_mlp(split, seed, run_fgsm)


def train_with_top_k(split: TabularSplit, seed: int) -> StandardizedMlp:
    x, y, _, sd = _standardize_training_set(split)
    return train_mlp(split, seed, TopKAttack(x, y, sd))


def train_hardened_mlp(split: TabularSplit, seed: int) -> StandardizedMlp:
    """Return an MLP trained by the method of `fogward harden`."""
    x, _, mean, sd = _standardize_training_set(split)
    perturbed = np.stack(
        [
            UNCLIPPED_DISTORTION.apply_offset(
                split.train_x, sign * TRAINING_STRENGTH_FACTOR * DEFENCE_DISTORTION
            )
            for sign in (1, -1)
        ],
        2,
    )
    deltas = (perturbed - split.train_x[:, :, None]) / sd.numpy()[:, None]
    log_prior = np.where(np.arange(len(split.classes)) == split.healthy, HEALTHY_LOG_ODDS, 0.0)
    return StandardizedMlp(
        train_robust_mlp(
            x.numpy(), split.train_y, deltas, log_prior, _count_training_steps(split), seed
        ),
        mean,
        sd,
    )


def train_hardened_without_prior(split: TabularSplit, seed: int) -> StandardizedMlp:
    return train_hardened_mlp(replace(split, healthy=None), seed)


def train_mlp(
    split: TabularSplit, seed: int, attack: GradientAttack | None = None
) -> StandardizedMlp:
    """Return a trained MLP. If `attack` is given, training uses attacked rows as well."""
    x, y, mean, sd = _standardize_training_set(split)
    build_module = partial(build_mlp, len(split.variables), len(split.classes))
    threat = None if attack is None else (attack, PerturbationBounds(TRAINING_OFFSET / sd))
    config = AdversarialTrainingConfig(
        _count_training_steps(split), learning_rate=0.003, weight_decay=0.01
    )
    return StandardizedMlp(
        train_module(build_module, iter_shuffled_batches(x, y, BATCH_SIZE), config, seed, threat),
        mean,
        sd,
    )


def _standardize_training_set(split: TabularSplit) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the standardized training rows, their labels, and each variable's mean and SD."""
    x = torch.tensor(split.train_x)
    mean, sd = x.mean(0), x.std(0).clamp(min=1e-6)
    return (x - mean) / sd, torch.tensor(split.train_y), mean, sd


def _count_training_steps(split: TabularSplit) -> int:
    return EPOCHS * len(split.train_y) // BATCH_SIZE
