"""Joint training on clean and adversarial inputs: Algorithm 1 of "SCS-JPGD".

It departs from the paper in three ways. Epsilon warms up from zero, and the learning rate follows a
one-cycle schedule, so that a short run converges. The clean and adversarial halves of a batch share
one forward pass, so that batch normalisation cannot distinguish them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from pipelines.adversarial.gradient_attacks import GradientAttack, PerturbationBounds

type TensorBatch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class AdversarialTrainingConfig:
    step_count: int
    learning_rate: float = 0.003
    weight_decay: float = 0.0
    adversarial_loss_weight: float = 0.5
    """The weight of the adversarial term in the loss. The paper uses 0.5."""
    epsilon_warmup_fraction: float = 0.3
    """The fraction of `step_count` over which epsilon rises to its full value."""
    loss: Callable[[Tensor, Tensor], Tensor] = nn.functional.cross_entropy
    """Maps logits and true classes to the mean loss."""


def iter_shuffled_batches(x: Tensor, y: Tensor, batch_size: int = 32) -> Iterator[TensorBatch]:
    """Yield batches forever, reshuffled each epoch by torch's RNG, which `train_module` seeds."""
    while True:
        for rows in torch.randperm(len(y)).tensor_split(max(1, len(y) // batch_size)):
            yield x[rows], y[rows]


def train_module(
    build_module: Callable[[], nn.Module],
    batches: Iterator[TensorBatch],
    config: AdversarialTrainingConfig,
    seed: int,
    threat: tuple[GradientAttack, PerturbationBounds] | None = None,
) -> nn.Module:
    """Return a trained module that outputs logits, in evaluation mode.

    If `threat` is None, it is trained on clean inputs only.
    """
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        module = build_module()
        optimiser = torch.optim.AdamW(
            module.parameters(), config.learning_rate, weight_decay=config.weight_decay, fused=True
        )
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            optimiser, config.learning_rate, config.step_count
        )
        for step in range(1, config.step_count + 1):
            x, y = next(batches)
            if threat is None:
                loss = config.loss(module(x), y)
            else:
                attack, bounds = threat
                warmup_factor = min(
                    1.0, step / max(1.0, config.epsilon_warmup_fraction * config.step_count)
                )
                adversarial = attack(
                    module.eval(), x, y, replace(bounds, epsilon=warmup_factor * bounds.epsilon)
                )
                logit_halves = module.train()(torch.cat([x, adversarial])).chunk(2)
                clean_loss, adversarial_loss = (config.loss(logits, y) for logits in logit_halves)
                loss = clean_loss.lerp(adversarial_loss, config.adversarial_loss_weight)
            optimiser.zero_grad()
            torch.autograd.backward(loss)
            optimiser.step()
            scheduler.step()
    return module.eval()
