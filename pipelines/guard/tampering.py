"""Recognizes physical tampering from how the channels move together within a window.

A loose part or an added weight shakes several sensors with one waveform, and a tilted sensor's
axes leak into each other. Noise, a shift and separate sensor failures can only lower the coherence
between channels, so only a coherence above any in the reference counts.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pipelines.arrays import Bools, Floats, Ints, Windows

_MAX_CHANNELS = 64
_MIN_STEPS = 16
_MAX_BANDS = 16
_BLOCK_WINDOWS = 20
_MAX_BLOCKS = 60
_MIN_COHERENCE_EXCESS = 0.3
_CHANCE_COHERENCE = 0.85
"""Divided by the root of the window count, the coherence that can arise by chance."""
_GRAVITY = np.array([1, 9.81, 1000])
"""In g, m/s² and mg."""
_MIN_TILT_DEGREES = 5.0


@dataclass(frozen=True)
class TamperingModel:
    coherence_low: Floats
    coherence_high: Floats
    """With `coherence_low`, the reference range. Empty if the windows are too short or too wide."""
    axes: Ints
    """Shape (accelerometers, 3): adjacent channels whose means are steady and add up to gravity."""
    gravity: Floats
    """Those means."""

    @classmethod
    def fit(cls, windows: Windows, signal: Floats, y: Ints) -> Self:
        """Fit to `windows` in time order, their feature set `signal`, and their classes `y`."""
        _, channel_count, steps = signal.shape
        if not 1 < channel_count <= _MAX_CHANNELS or steps < _MIN_STEPS:
            return cls(np.zeros(0), np.zeros(0), np.zeros((0, 3), int), np.zeros((0, 3)))
        blocks = [
            block
            for rows in (np.flatnonzero(y == label) for label in np.unique(y))
            for block in np.array_split(rows, max(len(rows) // _BLOCK_WINDOWS, 1))
        ]
        low = high = np.zeros((), np.float32)
        for block in blocks[:: 1 + len(blocks) // _MAX_BLOCKS]:
            coherence = _compute_coherence(signal[block])
            low, high = np.minimum(low, coherence), np.maximum(high, coherence)
        return cls(low, high, *_find_accelerometers(windows))

    def measure_tilt(self, windows: Windows, is_masked: Bools) -> tuple[Bools, float] | None:
        """Return the axes of an accelerometer whose gravity vector has rotated, and the degrees."""
        for axes, reference in zip(self.axes, self.gravity, strict=True):
            means = np.nan_to_num(windows[:, axes]).mean(2, float)
            gravity = np.median(means, 0)
            has_same_norm = abs(np.linalg.norm(gravity) / np.linalg.norm(reference) - 1) < 0.03
            is_steady = np.median(_compute_angle_degrees(means, gravity)) < _MIN_TILT_DEGREES
            degrees = float(_compute_angle_degrees(gravity, reference))
            is_tilted = has_same_norm and is_steady and degrees > _MIN_TILT_DEGREES
            if is_tilted and not is_masked[axes].any():
                return np.isin(np.arange(len(is_masked)), axes), degrees
        return None

    def measure_coherence_excess(self, signal: Floats, is_masked: Bools) -> Floats:
        """Return by how much each channel's coherence with another exceeds the reference, or 0."""
        window_count, channel_count, _ = signal.shape
        if not self.coherence_low.size:
            return np.zeros(channel_count)
        coherence = _compute_coherence(np.where(is_masked[:, None], 0, signal))
        both_signs = np.stack([coherence, -coherence])  # Reversed wires only change the sign.
        excess = both_signs - both_signs.clip(self.coherence_low, self.coherence_high)
        largest = np.linalg.norm(excess, axis=1).min(0).max((0, 1))
        threshold = _MIN_COHERENCE_EXCESS + _CHANCE_COHERENCE / window_count**0.5
        return np.asarray(np.where(largest > threshold, largest, 0))


def _find_accelerometers(windows: Windows) -> tuple[Ints, Floats]:
    """Return their axes and gravity. Each axis must vibrate by more than its mean varies."""
    filled = np.nan_to_num(windows)
    means, amplitudes = filled.mean(2, float), np.median(filled.std(2, float), 0)
    median = np.median(means, 0)
    vibrates = amplitudes > 4 * np.median(np.abs(means - median), 0)
    found = [
        axes
        for axes in np.arange(len(median) - 2)[:, None] + np.arange(3)
        if vibrates[axes].all()
        and (np.abs(np.linalg.norm(median[axes]) / _GRAVITY - 1) < 0.1).any()
        and np.quantile(_compute_angle_degrees(means[:, axes], median[axes]), 0.75)
        < _MIN_TILT_DEGREES
    ]
    triples = np.array(found, int).reshape(-1, 3)
    return triples, median[triples]


def _compute_angle_degrees(vectors: Floats, other: Floats) -> Floats:
    sines = np.linalg.norm(np.cross(vectors, other), axis=-1)
    return np.asarray(np.degrees(np.arctan2(sines, vectors @ other)))


def _compute_coherence(signal: Floats) -> Floats:
    """Return the real and imaginary coherency, (2, bands, channels, channels).

    Each window has the same weight.
    """
    differences = np.nan_to_num(np.diff(signal))  # Otherwise a slow trend leaks into every band.
    differences -= differences.mean(2, keepdims=True)
    window_count, channel_count, steps = differences.shape
    spectra = np.fft.rfft(differences * np.hanning(steps + 2)[1:-1].astype(np.float32))[..., 1:]
    spectra /= np.linalg.norm(spectra, axis=2, keepdims=True) + 1e-6
    band_count = min(_MAX_BANDS, spectra.shape[2] // 3)
    width = spectra.shape[2] // band_count
    split = spectra[..., : band_count * width].reshape(window_count, channel_count, -1, width)
    bands = split.transpose(2, 1, 0, 3).reshape(band_count, channel_count, -1)
    bands /= np.linalg.norm(bands, axis=2, keepdims=True) + 1e-6
    cross = bands @ bands.conj().transpose(0, 2, 1) * ~np.eye(channel_count, dtype=bool)
    return np.stack([cross.real, cross.imag])
