"""Adversarially trains an MLP against the worst perturbation of any single channel.

Zhuo, Shardt and Ge's defence perturbs the half of the variables with the largest mean gradient.
This module instead trains on the attack itself: for each example, the channel and direction with
the highest loss. The inputs are features, so the perturbations are precomputed, and feature
extraction need not be differentiable.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from pipelines.adversarial.adversarial_training import (
    AdversarialTrainingConfig,
    TensorBatch,
    iter_shuffled_batches,
    train_module,
)
from pipelines.adversarial.gradient_attacks import LogitModel, PerturbationBounds, compute_log_odds
from pipelines.arrays import Floats, Ints

BATCH_SIZE = 128
HIDDEN_UNITS = 128
TRAINING_STRENGTH_FACTOR = 1.5
"""The ratio of training to evaluation perturbation size. Unseen data has smaller margins."""
_MAX_FIRST_LAYER_WEIGHTS = 150_000
"""Bounds the size of the ONNX graph for any number of features."""
_STEEPEST_CANDIDATE_COUNT = 2
_LEARNING_RATE, _WEIGHT_DECAY, _ADVERSARIAL_LOSS_WEIGHT = 0.01, 0.5, 0.9
_LOSS_EXPONENT = 0.6
_MAX_FULL_RATE_INPUTS = 100
"""Above this input count, the learning rate falls with the count's square root."""


def build_mlp(input_count: int, class_count: int) -> nn.Module:
    first_layer_units = min(HIDDEN_UNITS, max(_MAX_FIRST_LAYER_WEIGHTS // input_count, 16))
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(input_count, first_layer_units),
        nn.ReLU(),
        nn.Linear(first_layer_units, HIDDEN_UNITS),
        nn.ReLU(),
        nn.Linear(HIDDEN_UNITS, class_count),
    )


def train_robust_mlp(
    x: Floats, y: Ints, feature_deltas: Floats, log_prior: Floats, step_count: int, seed: int
) -> nn.Module:
    """Return an MLP from standardised `x`, of shape (examples, channels, features), to logits.

    `feature_deltas`, of shape (examples, channels, directions, features), is what each perturbation
    adds to its channel. `log_prior` is each class's log odds relative to the examples' class
    frequencies.
    """
    sampler = _AdversarialBatchSampler(x, y, feature_deltas)
    build_module = partial(build_mlp, x[0].size, len(log_prior))
    learning_rate = _LEARNING_RATE * min(1.0, (_MAX_FULL_RATE_INPUTS / x[0].size) ** 0.5)
    loss = partial(
        _compute_generalized_cross_entropy,
        torch.tensor(log_prior * (1 - _LOSS_EXPONENT)).exp().float(),
    )
    config = AdversarialTrainingConfig(
        step_count, learning_rate, _WEIGHT_DECAY, _ADVERSARIAL_LOSS_WEIGHT, loss=loss
    )
    return train_module(
        build_module,
        sampler.iter_batches(),
        config,
        seed,
        (sampler.attack_batch, PerturbationBounds(1.0)),
    )


def _compute_generalized_cross_entropy(weights: Tensor, logits: Tensor, y: Tensor) -> Tensor:
    """Return the class-weighted generalised cross-entropy of Zhang and Sabuncu (2018).

    Where classes overlap, standard cross-entropy yields near-equal probabilities, which a small
    perturbation flips. This loss saturates on examples that cannot be fitted, and favours the most
    probable class.
    """
    cross_entropy = nn.functional.cross_entropy(logits, y, reduction="none")
    return (
        -torch.expm1(-_LOSS_EXPONENT * cross_entropy)
        @ weights[y]
        / (_LOSS_EXPONENT * weights[y].sum())
    )


class _AdversarialBatchSampler:
    """Yields training batches, and attacks the most recent one with its precomputed deltas."""

    def __init__(self, x: Floats, y: Ints, feature_deltas: Floats) -> None:
        self._x, self._y = torch.as_tensor(x), torch.as_tensor(y, dtype=torch.long)
        self._feature_deltas = torch.as_tensor(feature_deltas)
        self._delta_norms = torch.linalg.vector_norm(self._feature_deltas, dim=3).flatten(1) + 1e-9
        self._batch_indices = torch.arange(0)

    def iter_batches(self) -> Iterator[TensorBatch]:
        for rows, y in iter_shuffled_batches(torch.arange(len(self._y)), self._y, BATCH_SIZE):
            self._batch_indices = rows
            yield self._x[rows], y

    def attack_batch(
        self, model: LogitModel, x: Tensor, y: Tensor, bounds: PerturbationBounds
    ) -> Tensor:
        deltas = self._feature_deltas[self._batch_indices]
        direction_count, example_indices = deltas.shape[2], torch.arange(len(x))[:, None]
        inputs = x.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(compute_log_odds(model(inputs), y).sum(), inputs)
        with torch.no_grad():
            loss_increase = torch.einsum("ncmf,ncf->ncm", deltas, gradient).flatten(1)
            # Two candidates are random, so that gradient masking gives the network no advantage.
            random_by_norm = (
                self._delta_norms[self._batch_indices] * torch.rand_like(loss_increase)
            ).argmax(1, keepdim=True)
            random_by_loss = (loss_increase.clamp(min=0) * torch.rand_like(loss_increase)).argmax(
                1, keepdim=True
            )
            steepest = loss_increase.topk(_STEEPEST_CANDIDATE_COUNT).indices
            selected = torch.cat([steepest, random_by_norm, steepest[:, :1], random_by_loss], 1)
            # Two are scaled down at random, so that the network also resists small perturbations.
            scale = torch.ones(*selected.shape, 1)
            scale[:, -2:].uniform_()
            channel, candidate_count = selected // direction_count, selected.shape[1]
            candidates = x[:, None].repeat(1, candidate_count, 1, 1)
            scaled_deltas = (
                bounds.epsilon
                * scale
                * deltas[example_indices, channel, selected % direction_count]
            )
            candidates[example_indices, torch.arange(candidate_count), channel] += scaled_deltas
            log_odds = compute_log_odds(
                model(candidates.flatten(0, 1)), y.repeat_interleave(candidate_count)
            )
            return candidates[example_indices[:, 0], log_odds.view(-1, candidate_count).argmax(1)]
