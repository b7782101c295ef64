"""Derives a detector's thresholds from one false-alarm rate, on held-out blocks of time."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from pipelines.arrays import Floats, Ints
from pipelines.guard.detectors.protocol import Detector
from pipelines.guard.robust_statistics import compute_quantiles
from pipelines.guard.window_features import WindowFeatures

FOLD_COUNT = 4
_MAX_BLOCK_COUNT = 12
_MIN_BLOCK_WINDOWS = 100
_SCALE_QUANTILE = 0.95
_CENTRAL_QUANTILE = 0.85
_MAX_SCALE_RATIO = 2.5
"""Limit on the ratio of the two quantiles. It is 1.4 for Gaussian data."""
_MIN_LONG_REFERENCE_WINDOWS = 2400
_BLOCK_QUANTILE = 0.75
"""In a long reference, the scale is this quantile of the blocks', which ignores a bad month."""
_GAUSSIAN_SCALE = 2.0
"""The `_SCALE_QUANTILE` of the absolute value of a standard normal variable."""
_BASELINE_QUANTILE = 0.9
_TAIL_QUANTILES = (0.5, 0.85)
_TRIM_ITERATIONS = 3


@dataclass(frozen=True)
class CalibratedDetector[DetectorType: Detector]:
    detector: DetectorType
    threshold: Floats
    """Shape (channels, statistics)."""
    baseline: Floats
    """The score that is normalized to 0: a typical one for a distance, and 0 for a signed one."""

    def normalize(self, scores: Floats) -> Floats:
        """Return the absolute `scores` on a scale where the threshold is 1."""
        excess = np.maximum(np.abs(scores) - self.baseline, 0)
        return np.asarray(excess / (self.threshold - self.baseline))

    def score(self, features: WindowFeatures) -> Floats:
        return self.normalize(self.detector.score(features))


def calibrate_detector[DetectorType: Detector](
    detector_type: type[DetectorType],
    reference: WindowFeatures,
    false_alarm_rate: float,
    margin: Floats | float = 1,
    fold: Ints | None = None,
    *,
    is_bounded: bool = False,
) -> tuple[CalibratedDetector[DetectorType], Floats]:
    """Fit a detector that flags at most `false_alarm_rate` of the windows like `reference`.

    Also return its held-out scores. The thresholds are multiplied by `margin`. With `is_bounded`,
    they are not extrapolated beyond the highest held-out score.
    """
    fold = assign_time_folds(len(reference)) if fold is None else fold
    scores = _score_held_out_folds(detector_type, reference, fold)
    median, high = compute_quantiles(scores, [0.5, _BASELINE_QUANTILE]) * (not (scores < 0).any())
    excess = np.maximum(np.abs(scores) - median, 0)
    threshold = median + margin * estimate_threshold(
        excess, false_alarm_rate, _GAUSSIAN_SCALE, is_bounded=is_bounded
    )
    baseline = np.minimum(high, (median + threshold) / 2)
    return CalibratedDetector(detector_type.fit(reference), threshold, baseline), scores


def assign_time_folds(window_count: int) -> Ints:
    """Return each window's fold. The folds are interleaved blocks of time."""
    block_count = np.clip(window_count // _MIN_BLOCK_WINDOWS, FOLD_COUNT, _MAX_BLOCK_COUNT)
    return np.asarray(np.arange(window_count) * block_count // window_count % FOLD_COUNT)


def assign_group_folds(groups: Ints) -> Ints:
    """Return each window's fold, by its recording in `groups` or, if there are too few, by time."""
    distinct_groups, group_indices = np.unique(groups, return_inverse=True)
    if len(distinct_groups) < FOLD_COUNT:
        return assign_time_folds(len(groups))
    return np.asarray(group_indices % FOLD_COUNT)


def _score_held_out_folds(
    detector_type: type[Detector], reference: WindowFeatures, fold: Ints
) -> Floats:
    """Return each window's scores from a detector that was fitted without its fold."""
    scores = [
        detector_type.fit(reference[fold != index]).score(reference[fold == index])
        for index in range(FOLD_COUNT)
    ]
    return np.asarray(np.concatenate(scores)[np.argsort(np.argsort(fold, kind="stable"))])


def estimate_threshold(
    magnitudes: Floats,
    false_alarm_rate: float,
    min_scale: Floats | float,
    *,
    is_bounded: bool = False,
) -> Floats:
    """Return thresholds for `magnitudes`, (windows, ...), that flag at most `false_alarm_rate`.

    Each statistic is scaled by a high quantile of its own, and at least by `min_scale`. One factor
    then covers the largest scaled statistic of a window. It is at least what Gaussian data needs.
    """
    scale = np.maximum(_estimate_scale(magnitudes), min_scale)
    maxima = (magnitudes / scale).reshape(len(magnitudes), -1).max(1)
    gaussian_factor = -NormalDist().inv_cdf(false_alarm_rate / (2 * scale.size)) / _GAUSSIAN_SCALE
    tail = extrapolate_tail(maxima, false_alarm_rate)
    factor = max(min(tail, float(maxima.max())) if is_bounded else tail, gaussian_factor)
    return np.asarray(scale * factor, np.float32)


def _estimate_scale(magnitudes: Floats) -> Floats:
    """Return each statistic's `_SCALE_QUANTILE`, limited so that bad windows do not set it."""
    central, high = compute_quantiles(magnitudes, [_CENTRAL_QUANTILE, _SCALE_QUANTILE])
    if len(magnitudes) >= _MIN_LONG_REFERENCE_WINDOWS:
        blocks = np.array_split(magnitudes, _MAX_BLOCK_COUNT)
        block_scales = [compute_quantiles(block, [_SCALE_QUANTILE]) for block in blocks]
        (high,) = compute_quantiles(np.concatenate(block_scales), [_BLOCK_QUANTILE])
    return np.asarray(np.minimum(high, _MAX_SCALE_RATIO * central))


def extrapolate_tail(values: Floats, tail_probability: float) -> float:
    """Return the value exceeded with `tail_probability`, by an exponential tail.

    The tail is fitted to two central quantiles, and again without the values beyond the result. So
    it needs few values, and a few percent of bad reference windows hardly move it.
    """
    low_fraction, high_fraction = _TAIL_QUANTILES
    distance = np.log((1 - high_fraction) / tail_probability) / np.log(
        (1 - low_fraction) / (1 - high_fraction)
    )
    for _ in range(_TRIM_ITERATIONS):
        low, high = compute_quantiles(values, [low_fraction, high_fraction])
        threshold = float(high + (high - low) * distance)
        values = values[values <= max(threshold, high)]
    return threshold
