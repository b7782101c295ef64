"""The detectors' normalized scores for each window and channel."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import numpy as np

from pipelines.arrays import Bools, Floats, Ints


class Check(IntEnum):
    """The columns of `Scores.values`."""

    RANGE = 0
    RESIDUAL = 1
    PERSISTENT_RESIDUAL = 2
    DYNAMICS = 3
    POWER = 4
    NOVELTY = 5


JOINT_CHECKS = [Check.RESIDUAL, Check.PERSISTENT_RESIDUAL, Check.DYNAMICS]
"""The checks in which one deviant channel also raises the other channels' scores."""
LEVEL_CHECKS = [Check.RANGE, Check.RESIDUAL, Check.PERSISTENT_RESIDUAL]
SIGNAL_CHECKS = [Check.POWER, Check.NOVELTY]
"""The checks that do not depend on the level."""


@dataclass
class Scores:
    values: Floats
    """Shape (windows, channels, checks). 1.0 is the threshold."""
    residuals: Floats
    """Shape (windows, channels): the signed, standardized residual of the level."""
    residual_limits: Floats
    """Shape (windows, channels, 2): the thresholds of `residuals` and of their mean over a span."""
    noise_variance: Floats
    """Shape (windows, channels): the added noise that `values` tolerate."""

    @classmethod
    def from_shape(cls, window_count: int, channel_count: int) -> Self:
        """Return scores of 0."""
        shape = (window_count, channel_count)
        return cls(
            np.zeros((*shape, len(Check)), np.float32),
            np.zeros(shape, np.float32),
            np.ones((*shape, 2), np.float32),
            np.zeros(shape, np.float32),
        )

    def __getitem__(self, rows: slice | Ints | Bools) -> Self:
        return type(self)(*(array[rows] for array in vars(self).values()))

    def __setitem__(self, rows: slice | Ints | Bools, other: Self) -> None:
        for array, replacement in zip(vars(self).values(), vars(other).values(), strict=True):
            array[rows] = replacement

    def copy(self) -> Self:
        return type(self)(*(array.copy() for array in vars(self).values()))

    @property
    def by_channel(self) -> Floats:
        return np.asarray(np.maximum.reduce(np.moveaxis(self.values, -1, 0)))

    @property
    def by_window(self) -> Floats:
        return np.asarray(self.values.max((1, 2)))

    @property
    def is_noisy(self) -> Bools:
        return np.asarray(self.noise_variance.any(1))


def attribute_to_largest(scores: Floats, magnitudes: Floats) -> Floats:
    """Share each window's highest score among its channels, in proportion to `magnitudes`.

    A change in one channel moves every residual that it helps to predict. Its own standardized
    residual moves most, but another channel may have the lower threshold.
    """
    ratio = scores.max(1) / np.maximum(magnitudes.max(1), 1e-9)
    return np.asarray(magnitudes * ratio[:, None])
