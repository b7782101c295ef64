"""Feature sets, shared by training and inference.

Every set has shape (windows, channels, features), and a channel's features depend on that channel
only. A missing channel is therefore NaN in its own features and does not affect the others.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np

from pipelines.angles import compute_circular_mean, wrap_angles
from pipelines.arrays import Bools, Floats, Predictor, Windows

FeatureSet = Literal["raw", "signal", "statistics", "spectrum", "envelope", "summary", "kernels"]

VARIATION_FLOOR = 1e-3
"""A floor on variation, as a fraction of a channel's scale, which bounds the logarithms."""
STATISTICS_SPLIT_INDICES = (1, 2, 3, 6, 7, 12)
"""Splits `statistics` into mean, SD, roughness, shape, trend, quantiles and segment means."""
KERNEL_TAPS = 9
_MAX_STANDARDIZED_VALUE = 1e4
_MAX_BANDS = 64
_MIN_ENVELOPE_STEPS = 512
_MAX_SEGMENTS = 6
_MAX_KERNEL_POSITIONS = 256
_CHUNK_VALUES = 1 << 16
_MAX_BATCH_VALUES = 1 << 20


@dataclass
class FeatureExtractor:
    """Computes feature sets, with the channel scales and kernels that were fitted in training."""

    centre: Floats
    spread: Floats
    """Each channel's scale. Like `centre`, its median, it has shape (channels, 1)."""
    kernels: Floats
    """Shape (dilations, kernels, taps), for the dilations 1, 2, 4 and so on."""
    biases: Floats
    """Shape (dilations, kernels, channels)."""
    angle_periods: Floats = field(default_factory=lambda: np.zeros(0, np.float32))
    """Each channel's period if it is an angle, else 0. It may be empty if none is an angle."""

    @classmethod
    def fit(
        cls,
        windows: Windows,
        rng: np.random.Generator,
        angle_periods: Floats | None = None,
        is_unused: Bools | None = None,
    ) -> Self:
        """Fit channel scales to `windows`, and draw kernels with biases at output quantiles.

        A channel for which `is_unused` is true gets a NaN `centre`, so it is always missing.
        """
        _, channel_count, steps = windows.shape
        periods = np.zeros(channel_count, np.float32) if angle_periods is None else angle_periods
        centre, spread = np.empty((2, channel_count), np.float32)
        for channel in range(channel_count):
            centre[channel], spread[channel] = _estimate_center_and_scale(
                windows[:, channel], float(periods[channel])
            )
        if is_unused is not None:
            centre[is_unused] = np.nan
        dilation_count = int(np.clip(np.log2(steps / KERNEL_TAPS) + 1, 0, 4))
        kernel_count = int(np.clip(600 // (channel_count * max(dilation_count, 1)), 4, 48))
        kernels = rng.standard_normal((dilation_count, kernel_count, KERNEL_TAPS), np.float32)
        # Low-pass half of the kernels, for slow signals.
        kernels[:, ::2] = kernels[:, ::2].cumsum(-1) / 2
        kernels -= kernels.mean(-1, keepdims=True)
        biases = np.zeros((dilation_count, kernel_count, channel_count), np.float32)
        extractor = cls(centre[:, None].copy(), spread[:, None].copy(), kernels, biases, periods)
        sample = np.nan_to_num(
            extractor._standardize_signal(windows[rng.integers(len(windows), size=32)])
        )
        for dilation_index in range(dilation_count):
            output = (
                extractor._apply_kernels(sample, dilation_index)
                .swapaxes(1, 2)
                .reshape(kernel_count, channel_count, -1)
            )
            ranks = (
                rng.uniform(0.1, 0.9, (kernel_count, channel_count, 1)) * output.shape[-1]
            ).astype(int)
            biases[dilation_index] = (
                np.take_along_axis(np.sort(output), ranks, -1)[..., 0] + VARIATION_FLOOR / 10
            )
        return extractor

    def to_arrays(self) -> dict[str, Floats]:
        return dict(vars(self))

    def unwrap_angles(self, windows: Windows) -> Windows:
        """Return `windows` with each angle unwrapped about its circular mean in each window.

        That mean is within half a period of `centre`. Without angles, `windows` is not copied.
        """
        channels = np.flatnonzero(self.angle_periods)
        if not len(channels):
            return windows
        angles, periods = windows[:, channels], self.angle_periods[channels, None]
        means = wrap_angles(compute_circular_mean(angles, periods), self.centre[channels], periods)
        unwrapped = windows.copy()
        unwrapped[:, channels] = wrap_angles(angles, means, periods)
        return unwrapped

    def __call__(self, name: FeatureSet, windows: Windows) -> Floats:
        """Compute one feature set. To share work between several, use `to_batch`."""
        return self.to_batch(windows)[name]

    def to_batch(self, windows: Windows | FeatureBatch) -> FeatureBatch:
        """Return `windows` as a batch of this extractor, reusing it if it already is one."""
        if not isinstance(windows, FeatureBatch):
            return FeatureBatch(self, windows)
        return windows if windows.extractor is self else FeatureBatch(self, windows.windows)

    def compute_feature_set(self, name: FeatureSet, batch: FeatureBatch) -> Floats:
        """Compute the feature set `name`, taking the sets that it depends on from `batch`."""
        if name == "raw":
            return _interpolate_gaps(batch.windows)
        if name == "signal":
            return self._standardize_signal(batch.windows)
        if name == "summary":
            return np.concatenate([batch[part] for part in _SUMMARY_EXTRACTORS], -1)
        signal = batch["signal"]
        values = map_chunks(
            self._compute_ppv if name == "kernels" else _SUMMARY_EXTRACTORS[name], signal
        )
        values[np.isnan(signal[..., 0])] = np.nan
        return values

    def _standardize_signal(self, windows: Windows) -> Floats:
        readings = _interpolate_gaps(self.unwrap_angles(windows))
        with np.errstate(over="ignore"):
            signal = np.subtract(readings, self.centre, dtype=np.float32)
            signal /= self.spread
        return signal.clip(-_MAX_STANDARDIZED_VALUE, _MAX_STANDARDIZED_VALUE, out=signal)

    def _apply_kernels(self, signal: Floats, dilation_index: int) -> Floats:
        """Return the convolution output, with shape (kernels, windows, channels, positions)."""
        dilation = 2**dilation_index
        positions = signal.shape[-1] - (KERNEL_TAPS - 1) * dilation
        stride = -(-positions // _MAX_KERNEL_POSITIONS)
        starts = range(0, KERNEL_TAPS * dilation, dilation)
        taps = np.stack([signal[..., start : start + positions : stride] for start in starts])
        return np.tensordot(self.kernels[dilation_index], taps, 1)

    def _compute_ppv(self, signal: Floats) -> Floats:
        """Return the mean, and the proportion of each kernel's output above its bias (PPV).

        Follows MiniRocket (Dempster, Schmidt and Webb, 2021). Departures: ROCKET's Gaussian
        weights, far fewer kernels, and no cross-channel kernels.
        """
        columns = [signal.mean(-1)[None]]
        for dilation_index, biases in enumerate(self.biases):
            is_above = self._apply_kernels(signal, dilation_index) > biases[:, None, :, None]
            counts = np.einsum("...i->...", is_above.view(np.uint8), dtype=np.uint16)
            columns.append(counts / np.float32(is_above.shape[-1]))
        return np.concatenate(columns).transpose(1, 2, 0)


class FeatureBatch:
    """Windows and their feature sets, each of which is computed once, on first use.

    Pass one batch to every consumer of the same windows. Neither the windows nor a returned
    feature set may be modified while the batch is in use.
    """

    def __init__(self, extractor: FeatureExtractor, windows: Windows) -> None:
        self.extractor = extractor
        self.windows: Windows = np.ascontiguousarray(windows, np.float32)
        self._feature_sets: dict[FeatureSet, Floats] = {}
        self._variants: list[FeatureBatch] = []

    def __getitem__(self, name: FeatureSet) -> Floats:
        if name not in self._feature_sets:
            self._feature_sets[name] = self.extractor.compute_feature_set(name, self)
        return self._feature_sets[name]

    def iter_chunks(self) -> Iterator[FeatureBatch]:
        """Yield this batch or, above `_MAX_BATCH_VALUES`, temporary batches of its chunks."""
        chunks = split_into_chunks(self.windows, _MAX_BATCH_VALUES)
        return iter([self]) if len(chunks) == 1 else map(self.extractor.to_batch, chunks)

    def get_variant(self, windows: Windows) -> FeatureBatch:
        """Return the batch for `windows`, a masked or repaired copy of this batch's windows.

        A repair often changes nothing, or masks the same channels as an earlier step. This batch
        or the earlier variant is then returned, with the feature sets that it already has.
        """
        variant = FeatureBatch(self.extractor, windows)
        for batch in (self, *self._variants):
            if np.array_equal(batch.windows.view(np.uint32), variant.windows.view(np.uint32)):
                return batch
        self._variants.append(variant)
        return variant


class BatchPredictor(ABC):
    """A `Predictor` that also accepts a `FeatureBatch`, and then reuses its feature sets."""

    @abstractmethod
    def __call__(self, windows: Windows | FeatureBatch, /) -> Floats: ...


def run_predictor(predictor: Predictor, windows: Windows | FeatureBatch) -> Floats:
    """Return the class probabilities. Only a `BatchPredictor` is passed a `FeatureBatch`."""
    if isinstance(predictor, BatchPredictor):
        return predictor(windows)
    return predictor(windows.windows if isinstance(windows, FeatureBatch) else windows)


def split_into_chunks(windows: Windows, max_values: int) -> list[Windows]:
    """Split `windows` into one or more chunks of at most `max_values` values, or of one window."""
    windows_per_chunk = max(1, max_values // max(1, windows.shape[1] * windows.shape[2]))
    return [
        windows[start : start + windows_per_chunk]
        for start in range(0, len(windows) or 1, windows_per_chunk)
    ]


def map_chunks(compute: Callable[[Floats], Floats], values: Floats) -> Floats:
    """Apply `compute` to chunks of `values` that fit the CPU cache, which also bounds memory."""
    return np.concatenate(
        list(map(compute, split_into_chunks(values, _CHUNK_VALUES))), dtype=np.float32
    )


def _estimate_center_and_scale(values: Floats, angle_period: float) -> tuple[float, float]:
    """Return the median and a quantile-based scale, which are robust to outliers such as -9999."""
    values = values[np.isfinite(values)].astype(float)
    if not values.size:
        return np.nan, 1.0  # A channel with no training data is always treated as missing.
    if angle_period:
        mean = compute_circular_mean(values, angle_period)
        values = wrap_angles(values, mean % angle_period, angle_period)
    low, median, high = np.quantile(values, [0.025, 0.5, 0.975])
    return median, max(float((high - low) / 4 or values.std() or abs(median) or 1.0), 1e-30)


def _interpolate_gaps(windows: Windows) -> Windows:
    """Interpolate non-finite values linearly. A channel with no finite value in a window is NaN."""
    is_finite = np.isfinite(windows)
    if is_finite.all():
        return windows
    interpolated = np.where(is_finite, windows, np.float32(np.nan))
    has_gap = is_finite.any(-1) & ~is_finite.all(-1)
    rows, is_finite = interpolated[has_gap].astype(float), is_finite[has_gap]
    step, steps = np.arange(windows.shape[-1]), windows.shape[-1]
    left_indices = np.maximum.accumulate(np.where(is_finite, step, -1), -1)
    right_indices = np.minimum.accumulate(np.where(is_finite, step, steps)[:, ::-1], -1)[:, ::-1]
    left_indices, right_indices = (
        np.where(left_indices < 0, right_indices, left_indices),
        np.where(right_indices == steps, left_indices, right_indices),
    )
    left, right = (
        np.take_along_axis(rows, left_indices, -1),
        np.take_along_axis(rows, right_indices, -1),
    )
    interpolated[has_gap] = left + (right - left) * (step - left_indices) / np.maximum(
        right_indices - left_indices, 1
    )
    return interpolated


def _compute_statistics(signal: Floats) -> Floats:
    """Return the mean, SD, roughness, skewness, kurtosis, trend, quantiles and segment means."""
    steps = signal.shape[-1]
    if steps == 1:
        return signal
    mean = signal.mean(-1)
    centred = signal - mean[..., None]
    deviation = np.sqrt(np.vecdot(centred, centred) / steps) + VARIATION_FLOOR
    z_scores = centred / deviation[..., None]
    square, differences, sorted_values = z_scores * z_scores, np.diff(signal), np.sort(signal)
    roughness = np.sqrt(np.vecdot(differences, differences) / (steps - 1)) + VARIATION_FLOOR
    columns = [
        mean,
        np.log(deviation),
        np.log(roughness),
        np.log(roughness / deviation),
        np.vecdot(square, z_scores) / steps,
        np.log1p(np.vecdot(square, square) / steps),
        np.vecdot(centred, _build_ramp(steps)) / steps,
    ]
    quantiles = sorted_values[..., [0, steps // 4, steps // 2, 3 * steps // 4, -1]]
    segments = _compute_band_means(centred, min(_MAX_SEGMENTS, steps // 4))
    return np.concatenate([np.stack(columns, -1), quantiles, segments], -1)


def _compute_spectrum(signal: Floats) -> Floats:
    return _compute_log_bands(signal, min(_MAX_BANDS, signal.shape[-1] // 8))


def _compute_envelope_spectrum(signal: Floats) -> Floats:
    """Return the spectrum of the normalized amplitude envelope, which shows periodic impacts."""
    steps = signal.shape[-1]
    if steps < _MIN_ENVELOPE_STEPS:
        return signal[..., :0]
    amplitude = _compute_band_means(np.abs(signal - signal.mean(-1, keepdims=True)), steps // 8)
    amplitude /= amplitude.mean(-1, keepdims=True) + VARIATION_FLOOR
    return _compute_log_bands(amplitude, min(_MAX_BANDS // 2, steps // 64))


def _compute_log_bands(signal: Floats, band_count: int) -> Floats:
    """Return the log amplitude in `band_count` equal frequency bands, using a Hann window."""
    if not band_count:
        return signal[..., :0]
    tapered = signal - signal.mean(-1, keepdims=True)
    tapered *= _build_hann_window(signal.shape[-1])
    # Without `norm`, numpy computes in float64, which takes three times as long.
    power = np.square(np.abs(np.fft.rfft(tapered, norm="ortho")[..., 1:]))
    return np.asarray(np.log(_compute_band_means(power, band_count) + VARIATION_FLOOR**2) / 2)


@functools.cache
def _build_hann_window(steps: int) -> Floats:
    """Return a Hann window of length `steps`, scaled to a mean square of 1."""
    taper = np.hanning(steps + 2)[1:-1]
    return np.asarray(taper * steps**0.5 / np.linalg.norm(taper), np.float32)


@functools.cache
def _build_ramp(steps: int) -> Floats:
    return np.linspace(-1, 1, steps, dtype=np.float32)


def _compute_band_means(values: Floats, band_count: int) -> Floats:
    if not band_count:
        return values[..., :0]
    width, remainder = divmod(values.shape[-1], band_count)
    if remainder:
        edges = np.linspace(0, values.shape[-1], band_count + 1).astype(int)
        return np.asarray(np.add.reduceat(values, edges[:-1], -1) / np.diff(edges).astype("f"))
    means = values.reshape(-1, width) @ np.full(width, 1 / width, np.float32)
    return np.asarray(means.reshape(*values.shape[:-1], band_count))


_SUMMARY_EXTRACTORS: dict[FeatureSet, Callable[[Floats], Floats]] = {
    "statistics": _compute_statistics,
    "spectrum": _compute_spectrum,
    "envelope": _compute_envelope_spectrum,
}
