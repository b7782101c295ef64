"""The per-channel features that the detectors share, derived from the pipelines' feature sets."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from pipelines.arrays import Bools, Floats, Ints
from pipelines.features import STATISTICS_SPLIT_INDICES, FeatureBatch, map_chunks
from pipelines.guard.spans import Spans

MIN_SIGNAL_STEPS = 4
"""A window with fewer steps has only a level."""
_MAX_POWER_BANDS = 8
_MIN_SPECTRUM_BANDS = 4
MANY_BANDS = 16
_MIN_LOG_BAND_RATIO = -2.0
"""A band 17 dB below the mean counts as empty, so that a trace of noise in it is not novel."""
VARIANCE, NOISE_FLOOR = 0, 1
"""The first two columns of `WindowFeatures.power`."""


LOG_SD, LOG_FLOOR, SPECTRUM_GROUP = 0, 1, 3
"""The first two columns of `WindowFeatures.shape`, and the index of its spectrum's group."""
STRAIGHT_FRACTION, MAX_CURVATURE, REPEAT_COUNT = range(3)
"""The columns of `WindowFeatures.continuity`."""
_RELATIVE_ROUNDING_ERROR = 4 * np.finfo(np.float32).eps


@dataclass(frozen=True)
class WindowFeatures:
    """Each array starts with the axes (windows, channels), and is NaN for a missing channel.

    The unit is the channel's scale, `FeatureExtractor.spread`.
    """

    signal: Floats
    level: Floats
    """The mean over the window. It is 0 for an angle, whose level jumps where it wraps."""
    power: Floats
    """The variance, the variance of the white noise floor, and the power in a few bands."""
    shape: Floats
    """Columns that do not depend on the level, in groups that start at `shape_groups`."""
    continuity: Floats
    """The fraction of samples on a line through their neighbours, the largest second difference,
    and the number of adjacent windows in which the channel has the same samples.
    """
    noise_variance: Floats
    """The variance of added white noise that a detector must tolerate. It is normally 0."""
    shape_groups: tuple[int, ...]

    @classmethod
    def from_batch(cls, batch: FeatureBatch, spans: Spans) -> Self:
        signal, level = batch["signal"], batch["statistics"][..., 0]
        continuity = _compute_continuity(batch, spans)
        power = shape = signal[..., :0]
        shape_groups: tuple[int, ...] = ()
        if signal.shape[2] >= MIN_SIGNAL_STEPS:
            power = _compute_power(batch)
            groups = _compute_shape_groups(batch, power[..., NOISE_FLOOR, None])
            widths = [group.shape[-1] for group in groups]
            shape_groups = tuple((np.cumsum(widths) - widths).tolist())
            shape = np.concatenate(groups, -1)
        if batch.extractor.angle_periods.any():
            angle_level = level * (batch.extractor.angle_periods > 0)
            signal, level = signal - angle_level[..., None], level - angle_level
        return cls(signal, level, power, shape, continuity, np.zeros_like(level), shape_groups)

    def __len__(self) -> int:
        return len(self.level)

    def __getitem__(self, rows: slice | Ints | Bools) -> Self:
        return type(self)(
            self.signal[rows],
            self.level[rows],
            self.power[rows],
            self.shape[rows],
            self.continuity[rows],
            self.noise_variance[rows],
            self.shape_groups,
        )

    @property
    def is_missing(self) -> Bools:
        return np.isnan(self.level)

    @property
    def level_noise_variance(self) -> Floats:
        """The variance that `noise_variance` adds to the level."""
        return np.asarray(self.noise_variance / self.signal.shape[2])

    def mask_channels(self, is_masked: Bools) -> Self:
        """Return a copy in which the (windows, channels) of `is_masked` are missing."""
        if not is_masked.any():
            return self
        factor = np.where(is_masked, np.float32(np.nan), np.float32(1))
        arrays: dict[str, Any] = {
            name: (array.T * factor.T).T for name, array in self._get_arrays().items()
        }
        arrays["noise_variance"] = self.noise_variance
        return replace(self, **arrays)

    def _get_arrays(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "shape_groups"}


def _compute_power(batch: FeatureBatch) -> Floats:
    _, log_sd, log_roughness, _ = np.split(batch["statistics"], STATISTICS_SPLIT_INDICES[:3], -1)
    band_power = np.exp(2 * batch["spectrum"])
    band_count = band_power.shape[-1]
    noise_floor = np.exp(2 * log_roughness) / 2
    if band_count >= _MIN_SPECTRUM_BANDS:  # Unlike the roughness, the weakest bands ignore a tone.
        weak_count = band_count // (4 if band_count >= MANY_BANDS else 2)
        # By chance, the weakest bands of white noise are about this far below its mean power.
        bin_count = batch.windows.shape[2] / 2 / band_count
        log_bias = (1.9 if band_count >= MANY_BANDS else 1.0) / bin_count**0.5
        noise_floor = math.exp(log_bias) * np.sort(band_power)[..., :weak_count].mean(
            -1, keepdims=True
        )
    if band_count > _MAX_POWER_BANDS:
        starts = np.arange(_MAX_POWER_BANDS) * band_count // _MAX_POWER_BANDS
        widths = np.diff(starts, append=band_count).astype(np.float32)
        band_power = np.add.reduceat(band_power, starts, -1) / widths
    return np.concatenate([np.exp(2 * log_sd), noise_floor, band_power], -1)


def _compute_shape_groups(batch: FeatureBatch, noise_floor: Floats) -> list[Floats]:
    """Return the amplitude, noise floor, waveform, spectrum and envelope, where they exist.

    The last three do not depend on the amplitude.
    """
    level, log_sd, _, moments, trend, quantiles, segments = np.split(
        batch["statistics"], STATISTICS_SPLIT_INDICES, -1
    )
    outline = np.concatenate([trend, quantiles - level, segments], -1) / np.exp(log_sd)
    waveform = np.arcsinh(np.concatenate([moments, outline], -1))
    spectrum = batch["spectrum"] - log_sd
    log_floor = np.log(noise_floor) / 2
    if spectrum.shape[-1] >= MANY_BANDS:
        spectrum = np.maximum(spectrum, _MIN_LOG_BAND_RATIO)
        log_floor = np.maximum(log_floor, log_sd + _MIN_LOG_BAND_RATIO)
    spectra = [
        each for each in (spectrum, batch["envelope"]) if each.shape[-1] >= _MIN_SPECTRUM_BANDS
    ]
    return [log_sd, log_floor, waveform, *spectra]


def _compute_continuity(batch: FeatureBatch, spans: Spans) -> Floats:
    signal, extractor = batch["signal"], batch.extractor
    continuity = np.zeros((*signal.shape[:2], 3), np.float32)
    if signal.shape[2] >= MIN_SIGNAL_STEPS:
        measure = partial(_measure_curvature, np.abs(extractor.centre / extractor.spread) + 1)
        continuity[..., :REPEAT_COUNT] = map_chunks(measure, signal)
    repeats_previous = np.zeros(signal.shape[:2], bool)
    repeats_previous[1:] = (signal[1:] == signal[:-1]).all(-1)
    continuity[..., REPEAT_COUNT] = spans.count_repeats(repeats_previous)
    continuity[np.isnan(signal[..., 0])] = np.nan
    return continuity


def _measure_curvature(magnitude: Floats, signal: Floats) -> Floats:
    """Return `STRAIGHT_FRACTION` and `MAX_CURVATURE`. `magnitude` sets the rounding error."""
    curvature = np.abs(np.diff(signal, 2))
    rounding_error = _RELATIVE_ROUNDING_ERROR * (magnitude + np.abs(signal[..., :1]))
    straight_fraction = np.count_nonzero(curvature <= rounding_error, -1) / curvature.shape[-1]
    return np.stack([straight_fraction, curvature.max(-1)], -1)
