"""Finds the defects for which a channel is masked or interpolated."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pipelines.arrays import Bools, Floats, Ints, Windows
from pipelines.bundle import Bundle
from pipelines.guard.sampling import measure_lost_fraction
from pipelines.guard.window_features import (
    MAX_CURVATURE,
    REPEAT_COUNT,
    STRAIGHT_FRACTION,
    WindowFeatures,
)

_MAX_GAP_FRACTION = 0.25
"""A channel that lacks more of a window's samples is masked, and not interpolated."""
_MAX_SPIKE_FRACTION = 0.15
_MIN_SPIKE_RATIO = 8
"""A spike is this many times the window's median step, which noise never is."""


@dataclass(frozen=True)
class SensorDefects:
    """Masks of shape (windows, channels). An unmonitored or disabled channel is in none of them."""

    is_missing: Bools
    has_gap: Bools
    is_stuck: Bools
    """Constant, a straight line, held, clipped or repeated, beyond what the reference shows."""
    has_spikes: Bools
    is_coarse: Bools
    """Rounded so coarsely that only its range can be checked. That is no failure."""
    is_out_of_range: Bools
    """Missing or stuck, with readings far beyond the reference, as when a hot sensor saturates."""
    scores: Floats
    """The score of a channel that is stuck, has spikes or is out of range, and otherwise 0."""
    windows: Windows
    """The windows with NaN for each spike, so that it is interpolated like a gap."""

    @classmethod
    def from_windows(
        cls, bundle: Bundle, windows: Windows, features: WindowFeatures, is_disabled: Bools
    ) -> Self:
        model = bundle.reference_model
        is_monitored = ~np.isnan(bundle.features.centre[:, 0]) & ~is_disabled
        lost_fraction = measure_lost_fraction(windows, model.sampling_rates) * is_monitored
        is_missing = lost_fraction > _MAX_GAP_FRACTION
        is_coarse = model.resolution.find_coarse_channels(windows, model.sample_range)
        scores = (
            model.integrity.score(features) * (is_monitored & ~is_missing & ~is_coarse)[..., None]
        )
        # An interpolated gap is a straight line, and no sign of a stuck sensor.
        scores[..., STRAIGHT_FRACTION] *= lost_fraction == 0
        stuck_scores = np.maximum(scores[..., STRAIGHT_FRACTION], scores[..., REPEAT_COUNT])
        is_stuck, has_spikes = stuck_scores > 1, np.zeros_like(is_missing)
        if (is_candidate := (scores[..., MAX_CURVATURE] > 1) & ~is_stuck).any():
            min_heights = model.integrity.detector.min_spike_heights[is_candidate.nonzero()[1]]
            is_spike = _find_spikes(features.signal[is_candidate], min_heights)
            has_spikes[is_candidate] = is_spike.any(1)
            windows = windows.copy()
            windows[is_candidate] = np.where(is_spike, np.float32(np.nan), windows[is_candidate])
        defect_scores = np.select(
            [is_stuck, has_spikes], [stuck_scores, scores[..., MAX_CURVATURE]]
        )
        has_gap = (lost_fraction > 0) & ~is_missing
        is_out_of_range = np.zeros_like(is_missing)
        if (is_lost := is_missing | is_stuck).any():
            range_scores = model.sample_range.score(windows) * is_lost
            is_out_of_range = range_scores > 1
            defect_scores = np.maximum(defect_scores, range_scores * is_out_of_range)
        return cls(
            is_missing,
            has_gap,
            is_stuck,
            has_spikes,
            is_coarse,
            is_out_of_range,
            defect_scores,
            windows,
        )

    def __getitem__(self, rows: slice | Ints) -> Self:
        return type(self)(*(array[rows] for array in vars(self).values()))

    @property
    def is_lost(self) -> Bools:
        return self.is_missing | self.is_stuck

    @property
    def is_interpolated(self) -> Bools:
        return self.has_gap | self.has_spikes

    @property
    def is_ambiguous(self) -> Bools:
        """A machine cannot make readings go missing, but a stuck valve or a knock looks so."""
        return self.is_stuck | self.has_spikes


def _find_spikes(signals: Floats, min_heights: Floats) -> Bools:
    """Return a mask of the isolated samples of `signals` that stand out from their neighbours."""
    padded = np.pad(signals, [(0, 0), (2, 2)], "reflect")
    medians = np.sort(np.lib.stride_tricks.sliding_window_view(padded, 5, -1))[..., 2]
    min_heights = np.maximum(min_heights, _MIN_SPIKE_RATIO * np.median(np.abs(np.diff(signals)), 1))
    is_spike = np.abs(signals - medians) > min_heights[:, None]
    max_spike_count = max(_MAX_SPIKE_FRACTION * signals.shape[1], 1)
    return np.asarray(is_spike & (is_spike.sum(1, keepdims=True) <= max_spike_count))
