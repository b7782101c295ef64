"""Detects an amplitude, a waveform or a spectrum unlike those of the nearest reference windows."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from pipelines.arrays import Bools, Floats, Ints
from pipelines.guard.robust_statistics import compute_mean, subsample_evenly
from pipelines.guard.window_features import (
    LOG_FLOOR,
    LOG_SD,
    MANY_BANDS,
    SPECTRUM_GROUP,
    WindowFeatures,
)

_MAX_MEMBER_COUNT = 300
_MAX_STORED_VALUES = 60_000
_NEIGHBOUR_COUNT = 3
_MIN_SCALE = 0.1
"""The columns are logarithms and ratios, so this is about 1 dB."""
_NOISE_BAND_SD = 0.7
_NOISY_SPECTRUM_WEIGHT = 2
"""Noise hides some bands and the fit chooses its strength, so the remaining error counts more."""
_ADJACENT_FRACTION = 0.05
"""Members closer in time than this fraction of the reference are too alike to set the scale."""


@dataclass(frozen=True)
class NoveltyDetector:
    """A nearest-neighbour model of `WindowFeatures.shape`, with one statistic for each group."""

    members: Floats
    """Reference windows, (members, channels, columns), less `centre` and divided by `scale`."""
    centre: Floats
    scale: Floats
    group_starts: Ints

    @classmethod
    def fit(cls, reference: WindowFeatures) -> Self:
        capacity = np.clip(_MAX_STORED_VALUES // reference.shape[0].size, 8, _MAX_MEMBER_COUNT)
        shapes = reference.shape[subsample_evenly(len(reference), int(capacity))]
        centre = compute_mean(shapes)
        centred = np.nan_to_num(shapes - centre)
        scale = np.hypot(centred.std(0), _MIN_SCALE)
        detector = cls(centred / scale, centre, scale, np.array(reference.shape_groups))
        # A class with several modes varies less within each mode than its SD says.
        index = np.arange(len(shapes))
        is_adjacent = np.abs(index[:, None] - index) <= _ADJACENT_FRACTION * len(shapes)
        residuals = detector.compute_residuals(shapes, is_adjacent) * scale
        scale = np.hypot(np.sqrt(np.square(residuals).mean(0)), _MIN_SCALE)
        return replace(detector, members=centred / scale, scale=scale)

    def score(self, features: WindowFeatures) -> Floats:
        if features.noise_variance.any():
            return self._score_under_noise(features)
        return self.compute_distances(self.compute_residuals(features.shape))

    def _score_under_noise(self, features: WindowFeatures) -> Floats:
        """Compare only the spectrum, with each member's spectrum plus the noise that it lacks.

        Short windows have too few bands for this, and score 0.
        """
        scores = np.zeros((*features.level.shape, len(self.group_starts)), np.float32)
        bounds = [*self.group_starts.tolist(), self.members.shape[-1]]
        bands = slice(*bounds[SPECTRUM_GROUP : SPECTRUM_GROUP + 2])
        if len(bounds) < SPECTRUM_GROUP + 2 or bands.stop - bands.start < MANY_BANDS:
            return scores
        members = self.members * self.scale + self.centre
        member_power = np.exp(2 * (members[..., bands] + members[..., LOG_SD, None]))
        member_floor = np.exp(2 * members[..., LOG_FLOOR, None])
        # A band of noise varies by chance, the more so the fewer frequency bins it averages.
        bin_count = features.signal.shape[2] / 2 / member_power.shape[-1]
        scale = np.hypot(self.scale[:, bands], _NOISE_BAND_SD / bin_count**0.5)
        for index, shape in enumerate(features.shape):
            noise = np.maximum(np.exp(2 * shape[:, LOG_FLOOR, None]) - member_floor, 0)
            errors = shape[:, bands] + shape[:, LOG_SD, None] - np.log(member_power + noise) / 2
            powers = np.square(np.square(errors / scale)) @ self._weights[bands]
            scores[index, :, SPECTRUM_GROUP] = np.nan_to_num(np.sqrt(np.sqrt(powers.min(0))))
        return _NOISY_SPECTRUM_WEIGHT * scores

    def compute_distances(self, residuals: Floats) -> Floats:
        """A group's distance is a weighted 4-norm, in which one new tone stands out."""
        powers = np.square(np.square(residuals)) * self._weights
        return np.asarray(np.sqrt(np.sqrt(np.add.reduceat(powers, self.group_starts, -1))))

    def compute_residuals(self, shapes: Floats, is_excluded: Bools | None = None) -> Floats:
        """Return `shapes` less the mean of their nearest members, in units of `scale`.

        `is_excluded`, (windows, members), marks the pairs that may not be matched.
        """
        scaled = (shapes - self.centre) / self.scale
        is_missing = np.isnan(scaled[..., 0])
        scaled[is_missing] = 0
        flat_members = self.members.reshape(len(self.members), -1)
        similarity = (scaled * self._weights).reshape(len(scaled), -1) @ flat_members.T
        similarity -= (~is_missing).astype(np.float32) @ self._half_squared_lengths
        if is_excluded is not None:
            similarity[is_excluded] = -1e30
        neighbour_count = min(_NEIGHBOUR_COUNT, 1 + len(self.members) // 8)
        rows = np.arange(len(scaled))
        for _ in range(neighbour_count):  # Several times faster than a partition.
            nearest = similarity.argmax(1)
            similarity[rows, nearest] = -np.inf
            scaled -= self.members[nearest] / neighbour_count
        scaled[is_missing] = 0
        return np.asarray(scaled)

    @cached_property
    def _weights(self) -> Floats:
        """A group counts with the root of its width."""
        widths = np.diff(self.group_starts, append=self.members.shape[-1])
        return np.repeat(widths**-0.5, widths).astype(np.float32)

    @cached_property
    def _half_squared_lengths(self) -> Floats:
        """Shape (channels, members)."""
        return np.asarray(np.vecdot(self.members * self._weights, self.members).T / 2)
