"""Estimates an offset on many channels that comes and goes from one window to the next."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pipelines.arrays import Bools, Floats
from pipelines.features import FeatureBatch
from pipelines.guard.detectors.regression import JointRegression
from pipelines.guard.robust_statistics import compute_mean, subsample_evenly

LOCATION_COLUMNS = (0, *range(7, 12))
"""The columns of the feature set `statistics` that an offset moves: the mean and the quantiles."""
_MIN_TRANSITIONS = 5
_MIN_GROUP_WINDOWS = 3
_MIN_GROUP_FRACTION = 0.25
_JUMP_QUANTILE, _JUMP_MARGIN = 0.9, 1.5
_MIN_SEPARATION_SD, _MIN_GAP_SD = 4, 3.8
_MAX_EXAMPLES = 256
_MIN_LEVEL_SD = 0.03
_KERNEL_WIDTHS = (0.6, 0.4, 0.3, 0.25, 0.2, 0.2, 0.15, 0.15)
"""In channel scales: first wide, to find the operating state, and then narrow, to fit it."""


def get_locations(batch: FeatureBatch) -> Floats:
    """Return the location statistics, (windows, channels, statistics), with the mean first."""
    statistics = batch["statistics"]
    return statistics if statistics.shape[2] == 1 else statistics[..., LOCATION_COLUMNS]


@dataclass(frozen=True)
class ShiftEstimator:
    regression: JointRegression
    """Of the levels of all classes."""
    examples: Floats
    """The location statistics of some reference windows."""
    max_jump: float
    """The squared Mahalanobis distance that the levels of two reference windows seldom exceed."""

    @classmethod
    def fit(cls, locations: Floats) -> Self:
        prior_covariance = _MIN_LEVEL_SD**2 * np.eye(locations.shape[1])
        examples = locations[subsample_evenly(len(locations), _MAX_EXAMPLES)]
        examples = np.where(np.isnan(examples), compute_mean(examples), examples)
        regression = JointRegression.fit_all_rows(locations[..., 0], prior_covariance)
        jumps = examples[..., 0] - np.roll(examples[..., 0], len(examples) // 3, 0)
        distances = np.vecdot(jumps @ regression.precision, jumps)
        return cls(
            regression, examples, _JUMP_MARGIN * float(np.quantile(distances, _JUMP_QUANTILE))
        )

    def find_jumps(self, levels: Floats) -> Bools:
        """Return a mask of the windows whose `levels` are far from those of the window before."""
        jumps = np.diff(levels, axis=0, prepend=levels[:1])
        jumps[np.isnan(jumps)] = 0
        return np.asarray(np.vecdot(jumps @ self.regression.precision, jumps) > self.max_jump)

    def estimate_shift(self, locations: Floats) -> tuple[Bools, Floats] | None:
        """Return the shifted windows of one span and their offset, in channel scales.

        They must alternate with unshifted windows. An offset that comes and stays may be the
        machine's own, and is indistinguishable from another operating state, so the result is None.
        It is None too for an offset in one of several channels, which may be an intermittent fault.
        """
        is_missing = np.isnan(locations[..., 0]).any(0)
        locations = np.where(is_missing[:, None], 0, locations)
        precision = self.regression.marginalize(is_missing)
        levels = locations[..., 0] - self.regression.mean
        distances = np.vecdot(levels @ precision, levels)
        is_shifted = distances > np.median(distances)
        for _ in range(3):  # Two-means clustering, in the metric of `precision`.
            if min(is_shifted.sum(), (~is_shifted).sum()) < max(
                _MIN_GROUP_WINDOWS, _MIN_GROUP_FRACTION * len(levels)
            ):
                return None
            shifted_mean, other_mean = levels[is_shifted].mean(0), levels[~is_shifted].mean(0)
            offset = shifted_mean - other_mean
            is_shifted = (levels - (shifted_mean + other_mean) / 2) @ precision @ offset > 0
        min_distance = max(_MIN_SEPARATION_SD**2, 2 * other_mean @ precision @ other_mean)
        if (
            offset @ precision @ offset < min_distance
            or np.diff(is_shifted).sum() < _MIN_TRANSITIONS
        ):
            return None
        # Two-means also splits one broad cluster, as noise gives, but leaves no gap.
        positions = levels @ precision @ offset
        scatter = np.sqrt((positions[is_shifted].var() + positions[~is_shifted].var()) / 2)
        if offset @ precision @ offset < _MIN_GAP_SD * scatter:
            return None
        examples = np.where(is_missing[:, None], 0, self.examples)
        for width in _KERNEL_WIDTHS:
            restored = locations - is_shifted[:, None, None] * offset[:, None]
            residuals = restored - _average_nearby_examples(restored[..., 0], examples, width)
            shifted, other = residuals[is_shifted], residuals[~is_shifted]
            # Every location statistic estimates the offset, and the steadiest does so best.
            weights = 1 / (shifted.var(0) + other.var(0) + 1e-6) ** 2
            offset = offset + np.average(shifted.mean(0) - other.mean(0), 1, weights)
        pulls = precision @ offset
        one_channel_distance = np.max(pulls**2 / np.maximum(precision.diagonal(), 1e-9))
        if (~is_missing).sum() > 2 and offset @ pulls - one_channel_distance < _MIN_SEPARATION_SD:
            return None
        return is_shifted, offset * ~is_missing


def _average_nearby_examples(levels: Floats, examples: Floats, width: float) -> Floats:
    example_levels = examples[..., 0]
    similarity = levels @ example_levels.T - np.vecdot(example_levels, example_levels) / 2
    weights = np.exp((similarity - similarity.max(1, keepdims=True)) / width**2)
    return np.tensordot(weights / weights.sum(1, keepdims=True), examples, 1)
