"""The signal representations that the paper's models take as input.

Every function takes signals of shape (windows, samples). Each `fit_*` function takes the training
signals, and returns a `Representation` that uses their scale.
"""

from collections.abc import Callable

import numpy as np
from scipy import ndimage, signal, stats

from pipelines.arrays import Floats

type Representation = Callable[[Floats], Floats]

IMAGE_SIZE = 32
STATISTIC_NAMES = (
    *("maximum", "minimum", "peak", "peak to peak", "mean"),
    *("deviation", "crest factor", "RMS", "kurtosis", "skewness"),
)
_MAX_SEGMENT_LENGTH = 256


def get_raw_signal(x: Floats) -> Floats:
    return x


def compute_statistics(x: Floats) -> Floats:
    """Return one column for each of `STATISTIC_NAMES`."""
    peak, rms = np.abs(x).max(1), np.sqrt(np.square(x).mean(1))
    extremes = x.max(1), x.min(1), peak, np.ptp(x, 1)
    shape_moments = stats.kurtosis(x.astype(float), 1), stats.skew(x.astype(float), 1)
    return np.stack([*extremes, x.mean(1), x.std(1), peak / rms, rms, *shape_moments], 1)


def compute_spectrum(x: Floats) -> Floats:
    """Return the FFT magnitudes, without the highest-frequency bin."""
    return np.asarray(np.abs(np.fft.rfft(x))[:, :-1])


def render_waveform(x: Floats) -> Floats:
    """Return an `IMAGE_SIZE` square image of each signal, clipped to [-1, 1].

    A pixel's value is the fraction of it that the trace covers.
    """
    columns = (x.clip(-1, 1).reshape(len(x), 1, IMAGE_SIZE, -1) + 1) * (IMAGE_SIZE - 1) / 2
    rows = np.arange(IMAGE_SIZE)[:, None]
    covered = np.minimum(columns.max(3), rows) + 1 - np.maximum(columns.min(3), rows)
    return np.asarray(covered.clip(0, 1))


def compute_spectrogram(x: Floats) -> Floats:
    """Return the power in dB, in shape (windows, frequency, time), `IMAGE_SIZE` square."""
    segment_length = min(_MAX_SEGMENT_LENGTH, x.shape[1] // 2)
    hop = max(1, (x.shape[1] - segment_length) // IMAGE_SIZE)
    power = signal.spectrogram(
        x, window="hann", nperseg=segment_length, noverlap=segment_length - hop
    )[2][:, 1:]
    bands = power.reshape(len(x), IMAGE_SIZE, -1, power.shape[2]).mean(2)
    resized = ndimage.zoom(bands, (1, 1, IMAGE_SIZE / bands.shape[2]), order=0)
    return np.asarray(10 * np.log10(resized + 1e-12))


def fit_standardization(training: Floats) -> Representation:
    mean, deviation = training.mean(), training.std()
    return lambda x: (x - mean) / deviation


def fit_waveform_image(training: Floats) -> Representation:
    """Return a waveform renderer with one scale for all windows, which preserves amplitude."""
    standardize = fit_standardization(training)
    amplitude_limit = np.quantile(np.abs(standardize(training)), 0.995)
    return lambda x: render_waveform(standardize(x) / amplitude_limit)


def fit_spectrogram_image(training: Floats) -> Representation:
    low, high = np.quantile(compute_spectrogram(training[::4]), [0.001, 1])
    return lambda x: ((compute_spectrogram(x) - low) / (high - low)).clip(0, 1)
