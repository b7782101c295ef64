"""Detects a level or a variation beyond its range in the reference."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pipelines.arrays import Floats
from pipelines.guard.drift import estimate_drift_variance
from pipelines.guard.robust_statistics import (
    compute_excess,
    compute_mean,
    compute_normal_range,
)
from pipelines.guard.window_features import WindowFeatures

_EDGE_SCORE = 2.6
"""The score that corresponds to half the width of the normal range, as for Gaussian data."""
_MIN_HALF_WIDTH = 0.1
_MIN_LOG_POWER_HALF_WIDTH = 0.7
_MAX_LOG_POWER_HALF_WIDTH = 2.0
_SEASONAL_MARGIN = 3
_SEASON_BLOCK_COUNT = 5
_NOISE_SD_COUNT = 4


def estimate_half_width(low: Floats, high: Floats, drift_variance: Floats) -> Floats:
    """Return half the width of each channel's range of levels, with allowance for its drift."""
    half_width = np.hypot((high - low) / 2, _MIN_HALF_WIDTH)
    return np.asarray(np.hypot(half_width, _EDGE_SCORE * np.sqrt(drift_variance)))


@dataclass(frozen=True)
class LevelRangeDetector:
    """Sees a gross change, and a drift of many channels together that keeps their relations."""

    low: Floats
    high: Floats
    scale: Floats

    @classmethod
    def fit(cls, reference: WindowFeatures) -> Self:
        """A channel that varied slowly, as with the seasons, has not shown its whole range yet.

        Its scale therefore grows with the fraction of its variance that lies between long blocks.
        """
        low, high = compute_normal_range(reference.level)
        levels = reference.level.clip(low, high)
        blocks = np.array_split(levels, min(_SEASON_BLOCK_COUNT, len(levels)))
        variance = compute_mean(np.square(levels - compute_mean(levels)))
        seasonal_fraction = np.var([compute_mean(block) for block in blocks], 0) / (variance + 1e-9)
        half_width = estimate_half_width(
            low, high, estimate_drift_variance(reference.level, reference.signal.shape[2])
        )
        return cls(
            low,
            high,
            half_width * (1 + _SEASONAL_MARGIN * seasonal_fraction.clip(0, 1)) / _EDGE_SCORE,
        )

    def score(self, features: WindowFeatures) -> Floats:
        tolerance = _NOISE_SD_COUNT * np.sqrt(features.level_noise_variance)
        excess = compute_excess(features.level, self.low - tolerance, self.high + tolerance)
        return (excess / self.scale)[..., None]


@dataclass(frozen=True)
class PowerRangeDetector:
    """Sees a variance or a frequency band beyond its range, even under added noise."""

    high: Floats
    """The upper end of the normal range of each column of `WindowFeatures.power`."""
    scale: Floats

    @classmethod
    def fit(cls, reference: WindowFeatures) -> Self:
        log_low, log_high = compute_normal_range(np.log(reference.power))
        half_width = np.hypot((log_high - log_low) / 2, _MIN_LOG_POWER_HALF_WIDTH)
        # The lower tail of a log power is long, and must not blunt the upper limit.
        scale = np.minimum(half_width, _MAX_LOG_POWER_HALF_WIDTH) / _EDGE_SCORE
        return cls(np.exp(log_high), scale)

    def score(self, features: WindowFeatures) -> Floats:
        high = self.high + 2 * features.noise_variance[..., None]
        return np.asarray(np.fmax(np.log(features.power / high), 0) / self.scale)
