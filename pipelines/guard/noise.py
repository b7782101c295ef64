"""Estimates white noise that was added to all the channels of a window."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pipelines.arrays import Floats, Ints
from pipelines.guard.robust_statistics import compute_quantiles
from pipelines.guard.window_features import NOISE_FLOOR, VARIANCE, WindowFeatures

_FLOOR_QUANTILES = [0.05, 0.3, 0.95]
_COMMON_QUANTILE = 0.25
_CONFIRMING_FLOOR_RATIO = 1.2
_MAX_NOISE_VARIANCE = 10
"""In squared channel scales. Stronger noise leaves no signal to check."""
_MAX_CHANNEL_RATIO = 3.5
"""A channel's noise variance may be this many times the variance that all channels have."""


@dataclass(frozen=True)
class NoiseEstimator:
    """Interference raises the noise floor of every channel, and a fault raises only some."""

    low_floor: Floats
    typical_floor: Floats
    high_floor: Floats
    """These three are `_FLOOR_QUANTILES` of each channel's noise floor in the reference."""

    @classmethod
    def fit(cls, reference: WindowFeatures) -> Self:
        return cls(*compute_quantiles(reference.power[..., NOISE_FLOOR], _FLOOR_QUANTILES))

    def estimate_variance(self, features: WindowFeatures, top_channels: Ints) -> Floats:
        """Return the added variance, (windows, channels). It is 0 in a window without such noise.

        The noise must account for the floor of the window's most deviant channel, in
        `top_channels`. It may be equal in units of each channel's scale or of its own variance.
        """
        floor, variance = features.power[..., NOISE_FLOOR], features.power[..., VARIANCE]
        excess = np.maximum(floor - self.low_floor, 0)
        signal_variance = np.maximum(variance - excess, variance / 2)
        ratio = excess / signal_variance
        ((common, common_ratio),) = compute_quantiles(
            np.stack([excess.T, ratio.T], 1), [_COMMON_QUANTILE]
        )
        # A white channel's ratio is uncertain, so a second channel must clearly show it too.
        is_confirming = floor > _CONFIRMING_FLOOR_RATIO * self.high_floor
        is_confirming[np.arange(len(floor)), top_channels] = False
        common_ratio = np.minimum(common_ratio, np.where(is_confirming, ratio, 0).max(1))
        limit = _MAX_CHANNEL_RATIO * np.maximum(common, common_ratio * signal_variance.T).T
        is_explained = (floor > self.high_floor) & (excess <= limit)
        is_noisy = is_explained[np.arange(len(floor)), top_channels]
        is_noisy &= np.fmin.reduce(excess, 1) <= _MAX_NOISE_VARIANCE
        is_noisy &= 2 * (floor > self.typical_floor).sum(1) > (~features.is_missing).sum(1)
        return np.asarray(np.fmax(np.minimum(excess, limit), 0) * is_noisy[:, None])
