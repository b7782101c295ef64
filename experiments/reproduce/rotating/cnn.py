"""The CNN of "Machine Learning Framework for Fault Detection and Diagnosis" (its Figure 7).

Deviations: it trains for few epochs, with a one-cycle learning rate and no early stopping, and
keeps the weights of the epoch with the lowest validation loss.
"""

import copy
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from pipelines.adversarial.adversarial_training import (
    AdversarialTrainingConfig,
    TensorBatch,
    train_module,
)
from pipelines.arrays import Floats, Ints

_BATCH_SIZE = 32
_LEARNING_RATE = 1e-3


class CnnClassifier:
    """Trains on construction. Calling it returns probabilities in shape (examples, classes).

    Inputs have shape (examples, width) for the 1D network, or (examples, height, width) for 2D.
    """

    module: nn.Module

    def __init__(
        self, training: tuple[Floats, Ints], validation: tuple[Floats, Ints], epochs: int, seed: int
    ) -> None:
        x, y = _to_images(training[0]), torch.tensor(training[1])
        batch_count = math.ceil(len(y) / _BATCH_SIZE)

        def build_module() -> nn.Module:
            self.module = _build_layers(x.shape[2], x.shape[3], int(y.max()) + 1)
            return self.module

        def iter_batches() -> Iterator[TensorBatch]:
            """Validate after each epoch, and restore the best weights when exhausted."""
            min_loss, best_state = math.inf, self.module.state_dict()
            for _ in range(epochs):
                self.module.train()
                for indices in torch.randperm(len(y)).tensor_split(batch_count):
                    yield x[indices], y[indices]
                likelihoods = self(validation[0])[np.arange(len(validation[1])), validation[1]]
                if (loss := float(-np.log(likelihoods + 1e-7).mean())) < min_loss:
                    min_loss, best_state = loss, copy.deepcopy(self.module.state_dict())
            self.module.load_state_dict(best_state)

        training_batches = iter_batches()
        train_module(
            build_module,
            training_batches,
            AdversarialTrainingConfig(epochs * batch_count, _LEARNING_RATE),
            seed,
        )
        # `train_module` stops at the last batch, before its validation.
        next(training_batches, None)

    @torch.no_grad()
    def __call__(self, x: Floats) -> Floats:
        self.module.eval()
        logits = [self.module(batch) for batch in torch.split(_to_images(x), _BATCH_SIZE)]
        return torch.cat(logits).softmax(1).numpy()


def _to_images(x: Floats) -> Tensor:
    """Return shape (examples, 1, height, width). A 1D signal gets a height of 1."""
    return torch.tensor(x, dtype=torch.float32).reshape(len(x), 1, -1, x.shape[-1])


def _build_layers(height: int, width: int, class_count: int) -> nn.Module:
    kernel, pool = ((1, 3), (1, 2)) if height == 1 else ((3, 3), (2, 2))
    layers: list[nn.Module] = []
    for in_channels, out_channels in ((1, 32), (32, 64), (64, 128)):
        convolution = nn.Conv2d(in_channels, out_channels, kernel)
        # Pooling and ReLU commute, and pooling first halves the ReLU's input width.
        layers += [convolution, nn.MaxPool2d(pool), nn.ReLU(), nn.BatchNorm2d(out_channels)]
        height, width = (height - kernel[0] + 1) // pool[0], (width - 2) // 2
    dense = nn.Linear(128 * height * width, 128)
    layers += [nn.Flatten(), dense, nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, class_count)]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)
