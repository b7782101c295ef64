"""Detects a signal that is stuck, held, clipped, repeated or spiking."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pipelines.arrays import Bools, Floats
from pipelines.guard.robust_statistics import compute_quantiles
from pipelines.guard.window_features import (
    MAX_CURVATURE,
    MIN_SIGNAL_STEPS,
    REPEAT_COUNT,
    STRAIGHT_FRACTION,
    VARIANCE,
    WindowFeatures,
)

_MAX_RESTING_LEVELS = 4
_MIN_RESTING_WINDOWS = 3
_MIN_ACTIVE_FRACTION = 0.03
"""A channel that rests in all but this fraction of the reference is treated as a setpoint."""
_LEVEL_TOLERANCE = 1e-4
_LIMIT_QUANTILE = 0.999
_STRAIGHT_MARGIN = 0.15
_CURVATURE_MARGIN = 0.5
_LIMIT_SCORE = 4
"""The score of a statistic that exceeds its reference limit by its margin."""
_CONSTANT_VARIANCE = 1.01e-6


@dataclass(frozen=True)
class IntegrityDetector:
    """Scores the three columns of `WindowFeatures.continuity` against their reference limits.

    The limits allow for a sensor's resolution: a coarse sensor repeats its readings in the
    reference too. A channel may also stay at a resting level, such as a closed valve's or an idle
    turbine's zero power, for any time.
    """

    limits: Floats
    """Shape (channels, columns)."""
    resting_levels: Floats
    """Shape (channels, `_MAX_RESTING_LEVELS`), padded with NaN."""

    @classmethod
    def fit(cls, reference: WindowFeatures) -> Self:
        is_constant = _find_constant(reference)
        resting_levels = np.full((is_constant.shape[1], _MAX_RESTING_LEVELS), np.nan, np.float32)
        for channel in np.flatnonzero(is_constant.sum(0) >= _MIN_RESTING_WINDOWS):
            constant_levels = reference.level[is_constant[:, channel], channel]
            levels, counts = np.unique(constant_levels, return_counts=True)
            order = np.argsort(-counts)[:_MAX_RESTING_LEVELS]
            levels = levels[order[counts[order] >= _MIN_RESTING_WINDOWS]]
            resting_levels[channel, : len(levels)] = levels

        is_excluded = _find_resting(reference, is_constant, resting_levels)
        # A setpoint is constant at any level. A frozen feed in the reference sets no limit.
        active_counts = (~is_excluded & ~reference.is_missing).sum(0)
        is_setpoint = 2 * (is_constant & ~is_excluded).sum(0) >= active_counts
        is_setpoint |= active_counts < _MIN_ACTIVE_FRACTION * len(reference)
        if (~is_setpoint).sum() > 1:
            is_excluded |= (is_constant | reference.is_missing)[:, ~is_setpoint].all(1)[:, None]
        continuity = np.where(is_excluded[..., None], np.nan, reference.continuity)
        (limits,) = compute_quantiles(continuity, [_LIMIT_QUANTILE])
        limits[is_setpoint] = np.finfo(np.float32).max / 8
        return cls(limits, resting_levels)

    def score(self, features: WindowFeatures) -> Floats:
        values, limits = features.continuity, self.limits
        scores = np.empty_like(values)
        margin = _STRAIGHT_MARGIN + 1 / features.signal.shape[2]
        excess = (values[..., STRAIGHT_FRACTION] - limits[:, STRAIGHT_FRACTION]).clip(-1)
        scores[..., STRAIGHT_FRACTION] = _LIMIT_SCORE * excess / margin
        curvature_limits = limits[:, MAX_CURVATURE] + _LEVEL_TOLERANCE
        excess = values[..., MAX_CURVATURE] / curvature_limits - 1
        scores[..., MAX_CURVATURE] = _LIMIT_SCORE * excess / _CURVATURE_MARGIN
        # Where the reference has no repeat, the third equal window is above every threshold. One
        # rounded sample repeats by chance, so it counts less unless all channels repeat with it.
        repeats = values[..., REPEAT_COUNT]
        if features.signal.shape[2] == 1:
            repeats = np.fmax(repeats / 2.5, np.fmin.reduce(repeats, 1, keepdims=True))
        scores[..., REPEAT_COUNT] = (
            3 * (repeats - 2 * limits[:, REPEAT_COUNT]) * ~features.is_missing
        )
        if (is_constant := _find_constant(features)).any():
            scores[_find_resting(features, is_constant, self.resting_levels)] = 0
        return np.asarray(np.fmax(scores, 0))

    @property
    def min_spike_heights(self) -> Floats:
        """By channel. The second difference at a spike is twice its height."""
        return np.asarray(self.limits[:, MAX_CURVATURE] / 2 * (1 + _CURVATURE_MARGIN))


def _find_constant(features: WindowFeatures) -> Bools:
    """Return a mask of the channels that are constant in a window, or around a short one."""
    if features.signal.shape[2] < MIN_SIGNAL_STEPS:
        return np.asarray(features.continuity[..., REPEAT_COUNT] > 0)
    return np.asarray(features.power[..., VARIANCE] < _CONSTANT_VARIANCE)


def _find_resting(features: WindowFeatures, is_constant: Bools, resting_levels: Floats) -> Bools:
    distances = np.abs(features.level[..., None] - resting_levels)
    return np.asarray(is_constant & (distances < _LEVEL_TOLERANCE).any(-1))
