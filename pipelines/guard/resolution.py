"""Finds channels that an export has rounded more coarsely than the reference."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pipelines.arrays import Bools, Floats, Ints, Windows
from pipelines.features import FeatureExtractor
from pipelines.guard.sample_range import SampleRange

_MAX_DECIMALS = 6
_SAMPLED_STEPS = 4
_MIN_CONFIRMING_CHANNELS = 3
_COARSE_STEP = 0.25
"""A rounding step above this fraction of a channel's scale hides the channel's variation."""


@dataclass(frozen=True)
class Resolution:
    """A channel that varies by 0.005 and is rounded to 0.01 looks stuck, and off its prediction."""

    max_coarse_decimals: Ints
    """By channel: the channel is too coarse with this many decimals or fewer. -1 if it never is."""

    @classmethod
    def fit(cls, windows: Windows, extractor: FeatureExtractor) -> Self:
        samples = windows[..., :_SAMPLED_STEPS]
        reference_decimals = np.median(_count_decimals(samples), 0)
        coarse_decimals = np.floor(-np.log10(_COARSE_STEP * extractor.spread[:, 0]))
        max_coarse_decimals = np.minimum(coarse_decimals, reference_decimals - 1).clip(-1)
        max_coarse_decimals[np.isnan(extractor.centre[:, 0])] = -1
        return cls(max_coarse_decimals.astype(int))

    def find_coarse_channels(self, windows: Windows, sample_range: SampleRange) -> Bools:
        """Return a mask, (windows, channels), of the coarse channels that are in their range.

        Other channels of the window must show the same rounding, so that a dead sensor that reads
        0 is not taken for a rounded one.
        """
        is_coarse = np.zeros(windows.shape[:2], bool)
        samples, max_decimals = windows[..., :_SAMPLED_STEPS], int(self.max_coarse_decimals.max())
        if max_decimals < 0 or not _is_rounded(samples, max_decimals).all(1).any():
            return is_coarse
        decimals = _count_decimals(samples)
        window_decimals = decimals.max(1, keepdims=True)
        is_coarse = window_decimals <= self.max_coarse_decimals
        is_confirming = (decimals == window_decimals) & ~is_coarse & (np.abs(samples) > 0).any(2)
        half_step = 0.501 * 10.0**-window_decimals
        is_coarse &= windows.min(2) >= sample_range.low - half_step
        is_coarse &= windows.max(2) <= sample_range.high + half_step
        return np.asarray(
            is_coarse & (is_confirming.sum(1, keepdims=True) >= _MIN_CONFIRMING_CHANNELS)
        )


def _is_rounded(samples: Floats, decimals: int) -> Bools:
    """Return a mask, (windows, channels), of the signals with at most `decimals` decimals."""
    rounded = np.round(samples.astype(float), decimals).astype(np.float32)
    return np.asarray(((rounded == samples) | np.isnan(samples)).all(2))


def _count_decimals(samples: Floats) -> Ints:
    is_rounded = [_is_rounded(samples, decimals) for decimals in range(_MAX_DECIMALS)]
    return np.asarray(_MAX_DECIMALS - np.sum(is_rounded, 0))
