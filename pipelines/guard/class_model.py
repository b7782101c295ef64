"""The calibrated detectors of one class of reference windows."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pipelines.arrays import Floats, Ints
from pipelines.guard.calibration import (
    CalibratedDetector,
    assign_group_folds,
    assign_time_folds,
    calibrate_detector,
    estimate_threshold,
)
from pipelines.guard.detectors.novelty import NoveltyDetector
from pipelines.guard.detectors.protocol import Detector
from pipelines.guard.detectors.range import LevelRangeDetector, PowerRangeDetector
from pipelines.guard.detectors.residual import DynamicsDetector, ResidualDetector
from pipelines.guard.drift import estimate_unseen_fraction
from pipelines.guard.noise import NoiseEstimator
from pipelines.guard.robust_statistics import (
    compute_mean,
    compute_quantiles,
)
from pipelines.guard.scores import SIGNAL_CHECKS, Check, Scores, attribute_to_largest
from pipelines.guard.spans import STREAM_SPAN, Spans
from pipelines.guard.window_features import MIN_SIGNAL_STEPS, VARIANCE, WindowFeatures

CHECK_RATE_FRACTION = 1 / 3
"""Each check's share of the false-alarm rate. They add up to over 1, as the checks overlap."""
_FAULT_RATE_FRACTION, _FAULT_MARGIN = 0.3, 1.1
"""A fault class has wider limits: a fault grows, and calling it unknown raises no other alarm.

They are bounded by its held-out scores, or a varied fault would accept every new one.
"""
_MARGIN_WINDOWS, _PERSISTENT_MARGIN_SPANS = 6, 22
"""A threshold that was estimated from this many windows, or spans, is doubled."""
_UNSEEN_SHAPE_MARGIN = 3
"""A slow channel's signal looks different in transitions that a short reference lacks."""
_LOAD_MARGIN = 1.25
"""A spectrum and a fault's levels move with the load, and the reference has only some loads."""
_MIN_PERSISTENT_SCALE = 0.4
_MIN_OWN_RESIDUAL = 0.4
"""For the persistent check, a window's residual must be this fraction of its span's mean."""
_MAX_DYNAMICS_CHANNELS = 128
_UNUSUAL_QUANTILE = 0.975
_MIN_UNUSUAL_SCORE = 0.05


@dataclass(frozen=True)
class ClassModel:
    """The last three detectors need a signal, so they are None for very short windows."""

    level_range: CalibratedDetector[LevelRangeDetector]
    residual: CalibratedDetector[ResidualDetector] | None
    power_range: CalibratedDetector[PowerRangeDetector] | None
    novelty: CalibratedDetector[NoveltyDetector] | None
    dynamics: CalibratedDetector[DynamicsDetector] | None
    noise: NoiseEstimator | None
    persistent_limit: Floats
    """By channel: the threshold of the mean residual over a span."""
    unusual_scores: Floats
    """Shape (channels, checks): the score that one held-out window in forty exceeds."""
    typical_sd: Floats
    """By channel: the SD within a window."""

    @classmethod
    def fit(
        cls,
        reference: WindowFeatures,
        groups: Ints,
        false_alarm_rate: float,
        *,
        is_fault: bool,
        has_residual: bool,
    ) -> Self:
        """Fit to one class's windows in time order. All checks share `false_alarm_rate`."""
        window_count, channel_count, steps = reference.signal.shape
        rate = false_alarm_rate * CHECK_RATE_FRACTION * (_FAULT_RATE_FRACTION if is_fault else 1)
        # Thresholds that are estimated from few windows are uncertain.
        margin = (1 + _MARGIN_WINDOWS / window_count) * (_FAULT_MARGIN if is_fault else 1)
        # A fault's severities come one after another, and each must be in every fold.
        fold = assign_group_folds(groups) if is_fault else assign_time_folds(window_count)
        held_out_scores: dict[type[Detector], Floats] = {}
        unusual_scores = np.full((channel_count, len(Check)), np.inf, np.float32)

        def calibrate[T: Detector](
            detector_type: type[T], check: Check, factor: Floats | float = 1
        ) -> CalibratedDetector[T]:
            calibrated, scores = calibrate_detector(
                detector_type, reference, rate, margin * factor, fold, is_bounded=is_fault
            )
            held_out_scores[detector_type] = scores
            (limits,) = compute_quantiles(calibrated.normalize(scores).max(2), [_UNUSUAL_QUANTILE])
            unusual_scores[:, check] = np.maximum(limits, _MIN_UNUSUAL_SCORE)
            return calibrated

        has_signal = steps >= MIN_SIGNAL_STEPS
        has_dynamics = has_signal and not is_fault and 1 < channel_count <= _MAX_DYNAMICS_CHANNELS
        typical_sd: Floats = np.zeros(channel_count, np.float32)
        if has_signal:
            typical_sd = compute_mean(np.sqrt(reference.power[..., VARIANCE]))
        level_variance = compute_mean(np.square(reference.level - compute_mean(reference.level)))
        level_variance_fraction = level_variance / (level_variance + np.square(typical_sd) + 1e-9)
        shape_factor = (
            1
            + _UNSEEN_SHAPE_MARGIN
            * (level_variance_fraction * estimate_unseen_fraction(reference.level, steps))[:, None]
        )
        level_factor = _LOAD_MARGIN if is_fault else 1
        level_range = calibrate(LevelRangeDetector, Check.RANGE, level_factor)
        residual = (
            calibrate(ResidualDetector, Check.RESIDUAL, level_factor) if has_residual else None
        )
        # A known fault's recordings differ by small offsets, which must not make it unknown.
        persistent_limit: Floats = np.full(channel_count, np.inf, np.float32)
        if residual and not is_fault:
            limit = residual.threshold[:, 0]
            residuals = held_out_scores[ResidualDetector][..., 0].clip(-limit, limit)
            means = Spans.from_stream(window_count).compute_mean(residuals)
            persistent_limit = estimate_threshold(np.abs(means), rate, _MIN_PERSISTENT_SCALE)
            persistent_limit *= 1 + _PERSISTENT_MARGIN_SPANS * STREAM_SPAN / window_count
        return cls(
            level_range,
            residual,
            calibrate(PowerRangeDetector, Check.POWER, shape_factor) if has_signal else None,
            calibrate(NoveltyDetector, Check.NOVELTY, _LOAD_MARGIN * shape_factor)
            if has_signal
            else None,
            calibrate(DynamicsDetector, Check.DYNAMICS) if has_dynamics else None,
            NoiseEstimator.fit(reference) if has_signal else None,
            persistent_limit,
            unusual_scores,
            typical_sd,
        )

    def score(self, features: WindowFeatures, *, tolerates_noise: bool) -> Scores:
        """Return the scores, with 0 for `Check.PERSISTENT_RESIDUAL`, which needs a span.

        With `tolerates_noise`, a deviant window that has common white noise is scored again,
        without the checks that such noise invalidates.
        """
        scores = self._run_detectors(features, has_noise=False)
        if tolerates_noise and self.noise and len(rows := np.flatnonzero(scores.by_window > 1)):
            top_channels = scores.values[rows][..., SIGNAL_CHECKS].max(2).argmax(1)
            variance = self.noise.estimate_variance(features[rows], top_channels)
            if (is_noisy := variance.any(1)).any():
                noisy = replace(features[rows[is_noisy]], noise_variance=variance[is_noisy])
                scores[rows[is_noisy]] = self._run_detectors(noisy, has_noise=True)
        return scores

    def _run_detectors(self, features: WindowFeatures, *, has_noise: bool) -> Scores:
        scores = Scores.from_shape(*features.level.shape)
        values = scores.values
        scores.noise_variance[:] = features.noise_variance
        values[..., Check.RANGE] = self.level_range.score(features)[..., 0]
        if self.residual:
            statistics = self.residual.detector.score(features)
            residual, extrapolation = np.moveaxis(self.residual.normalize(statistics), -1, 0)
            scores.residuals[:] = statistics[..., 0]
            scores.residual_limits[..., 0] = self.residual.threshold[:, 0]
            scores.residual_limits[..., 1] = self.persistent_limit
            values[..., Check.RESIDUAL] = attribute_to_largest(residual, np.abs(scores.residuals))
            values[..., Check.RANGE] = np.maximum(values[..., Check.RANGE], extrapolation)
        if self.power_range:
            values[..., Check.POWER] = self.power_range.score(features).max(2)
        if self.novelty:
            values[..., Check.NOVELTY] = self.novelty.score(features).max(2)
        if self.dynamics and not has_noise:
            rms = self.dynamics.detector.score(features)
            normalized = self.dynamics.normalize(rms).max(2)
            values[..., Check.DYNAMICS] = attribute_to_largest(normalized, rms[..., 0])
        return scores


def add_persistent_residuals(scores: Scores, spans: Spans) -> None:
    """Set `Check.PERSISTENT_RESIDUAL`, which sees an offset that is too small for one window.

    The window's own residual must agree with the span's, so the score falls when the offset ends.
    """
    limit, persistent_limit = np.moveaxis(scores.residual_limits, -1, 0)
    mean = spans.compute_mean(scores.residuals.clip(-limit, limit))
    own = scores.residuals * np.sign(mean)
    agrees = own >= _MIN_OWN_RESIDUAL * np.abs(mean)
    persistent = np.minimum(np.abs(mean), 2 * own) * agrees / persistent_limit
    # A gross error saturates every channel's clipped residual, so the unclipped ones name it.
    magnitudes = np.abs(spans.compute_mean(scores.residuals))
    scores.values[..., Check.PERSISTENT_RESIDUAL] = attribute_to_largest(persistent, magnitudes)
