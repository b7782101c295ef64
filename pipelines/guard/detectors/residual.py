"""Detects a channel that the other channels and its own past do not predict."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pipelines.arrays import Floats
from pipelines.guard.detectors.range import estimate_half_width
from pipelines.guard.detectors.regression import JointRegression, group_by_missing_channels
from pipelines.guard.drift import estimate_drift_variance, estimate_unseen_fraction
from pipelines.guard.robust_statistics import (
    compute_excess,
    compute_normal_range,
    subsample_evenly,
)
from pipelines.guard.window_features import WindowFeatures

_MAX_FITTED_VALUES = 200_000
_MIN_RESIDUAL_SD, _MIN_SAMPLE_RESIDUAL_SD = 0.02, 0.05
"""In channel scales. No relation is taken to be more exact than this."""
_UNCERTAIN_ROW_COUNT = 200
"""A reference of this many rows says nothing about offsets below one channel scale."""
_WITHIN_WINDOW_WEIGHT = 0.3
_RESIDUAL_DRIFT_WEIGHT, _DYNAMICS_DRIFT_WEIGHT = 5, 0.04
_UNSEEN_STATE_VARIANCE, _FEW_WINDOWS = 0.64, 600
"""The residual variance in an operating state that a reference of few windows has not shown."""
_EXTRAPOLATION_SCORE = 6
"""The score of a level that is half a range beyond both the range and its prediction."""
_RMS_SCORE = 1.6
"""Multiplied by the root of the steps, this gives the RMS of normal residuals an SD of about 1."""
_EXPECTED_SD_COUNT = 2


@dataclass(frozen=True)
class ResidualDetector:
    """Predicts each channel's level from the others. It sees one hot bearing on a cold day.

    The first statistic is the residual. The second is for a channel that the others predict poorly:
    how far its level is beyond both its own range and that prediction.
    """

    regression: JointRegression
    low: Floats
    high: Floats
    half_width: Floats

    @classmethod
    def fit(cls, reference: WindowFeatures) -> Self:
        window_count, channel_count, steps = reference.signal.shape
        min_sd = np.hypot(_MIN_RESIDUAL_SD, _UNCERTAIN_ROW_COUNT / (window_count * steps))
        prior_covariance = np.eye(channel_count) * min_sd**2
        if steps > 1:  # With few windows for their channels, the variation within them helps.
            sample = _sample_windows(reference)
            rows = _to_rows(np.nan_to_num(sample.signal - sample.level[..., None]))
            weight = min(1, _WITHIN_WINDOW_WEIGHT * channel_count / window_count)
            prior_covariance += weight * (rows.T @ rows) / len(rows)
        # A channel whose residual wanders gets a wider limit, and counts less as a predictor.
        regression = JointRegression.fit(reference.level, prior_covariance)
        precision = regression.precision
        residuals = (
            np.nan_to_num(reference.level - regression.mean) @ precision / precision.diagonal()
        )
        drift_variance = _RESIDUAL_DRIFT_WEIGHT * estimate_drift_variance(residuals, steps)
        drift_variance += (
            _UNSEEN_STATE_VARIANCE
            * min(1, _FEW_WINDOWS / window_count)
            * estimate_unseen_fraction(reference.level, steps)
        )
        regression = JointRegression.fit(
            reference.level, prior_covariance + np.diag(drift_variance)
        )
        low, high = compute_normal_range(reference.level)
        return cls(regression, low, high, estimate_half_width(low, high, drift_variance))

    def score(self, features: WindowFeatures) -> Floats:
        residuals, residual_sd = self._compute_residuals(features)
        expected = features.level - residuals * residual_sd
        margin = _EXPECTED_SD_COUNT * residual_sd
        excess = compute_excess(
            features.level,
            np.minimum(self.low, expected - margin),
            np.maximum(self.high, expected + margin),
        )
        return np.stack([residuals, excess / self.half_width * _EXTRAPOLATION_SCORE], -1)

    def predict_levels(self, features: WindowFeatures) -> Floats:
        """Return each channel's expected level, given the other channels' levels."""
        residuals, residual_sd = self._compute_residuals(features)
        levels = features.level - residuals * residual_sd
        for is_missing, rows in group_by_missing_channels(features.is_missing):
            if is_missing.any():
                imputed = self.regression.impute(features.level[rows], is_missing)
                levels[rows] = np.where(is_missing, imputed, levels[rows])
        return levels

    def _compute_residuals(self, features: WindowFeatures) -> tuple[Floats, Floats]:
        """Return the standardized residuals and their SD, each (windows, channels)."""
        is_missing = features.is_missing
        centred = np.where(is_missing, 0, features.level - self.regression.mean)
        residuals, residual_sd = np.empty((2, *centred.shape), np.float32)
        noise_variance, has_noise = 2 * features.level_noise_variance, features.noise_variance.any()
        for pattern, rows in group_by_missing_channels(is_missing):
            weights = self.regression.get_weights(pattern)
            inflation = np.sqrt(1 + noise_variance[rows] @ np.square(weights)) if has_noise else 1
            residuals[rows] = centred[rows] @ weights / inflation
            residual_sd[rows] = inflation / np.where(pattern, 1, weights.diagonal())
        return residuals, residual_sd


@dataclass(frozen=True)
class DynamicsDetector:
    """Predicts each sample from the other channels and from the previous step of all channels.

    The statistic is the root mean square of the residuals in the window. It sees a control loop
    that starts to oscillate or stops responding while the levels stay normal.
    """

    regression: JointRegression

    @classmethod
    def fit(cls, reference: WindowFeatures) -> Self:
        signal = _sample_windows(reference).signal
        rows = _to_rows(np.concatenate([signal[..., 1:], signal[..., :-1]], 1))
        # A drift moves a sample and its predecessor alike.
        drift = np.diag(estimate_drift_variance(reference.level, signal.shape[2]))
        prior_covariance = (
            _DYNAMICS_DRIFT_WEIGHT * np.tile(drift, (2, 2))
            + np.eye(rows.shape[1]) * _MIN_SAMPLE_RESIDUAL_SD**2
        )
        return cls(JointRegression.fit(rows, prior_covariance))

    def score(self, features: WindowFeatures) -> Floats:
        is_missing, signal = features.is_missing, features.signal
        _, channel_count, steps = signal.shape
        if is_missing.any():
            signal = np.where(is_missing[..., None], np.float32(0), signal)
        rms = np.empty(is_missing.shape, np.float32)
        for pattern, rows in group_by_missing_channels(is_missing):
            weights = self.regression.get_weights(np.concatenate([pattern, pattern]))[
                :, :channel_count
            ].T
            residuals = weights[:, :channel_count] @ signal[rows, :, 1:]
            residuals += weights[:, channel_count:] @ signal[rows, :, :-1]
            residuals -= (weights @ self.regression.mean)[:, None]
            rms[rows] = np.sqrt(np.vecdot(residuals, residuals) / (steps - 1))
        return np.asarray(_RMS_SCORE * steps**0.5 * rms[..., None])


def _sample_windows(reference: WindowFeatures) -> WindowFeatures:
    max_window_count = max(_MAX_FITTED_VALUES // reference.signal[0].size, 8)
    return reference[subsample_evenly(len(reference), max_window_count)]


def _to_rows(signal: Floats) -> Floats:
    """Reshape (windows, channels, steps) to one row for each step of each window."""
    return signal.transpose(0, 2, 1).reshape(-1, signal.shape[1])
