"""Builds the search's training examples: the features of windows, random crops and noisy copies."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from pipelines.arrays import Bools, Floats, Ints, Windows
from pipelines.features import VARIATION_FLOOR, FeatureExtractor, FeatureSet

_MAX_VALUES = 30_000_000
_MAX_ROWS = 120_000
_TARGET_ROWS = 3000
_MAX_CROPS = 4
_CHUNK_VALUES = 1 << 21
MIN_SIGNAL_STEPS = 8
"""A shorter window has no spectrum, and its noise cannot be separated from its signal."""


class ExampleOrigin(IntEnum):
    WINDOW = 0
    CROP = 1
    NOISY = 2


@dataclass(frozen=True)
class AugmentedSet:
    """The examples that all trials share. Each array has one row for each example."""

    features: dict[FeatureSet, Floats]
    y: Ints
    origin: Ints
    folds: Ints
    """Shape (examples, 2): the folds of the two windows that a crop overlaps, or one fold twice."""

    @classmethod
    def from_windows(
        cls,
        x: Windows,
        y: Ints,
        fold: Ints,
        is_contiguous: Bools | None,
        features: FeatureExtractor,
        rng: np.random.Generator,
    ) -> AugmentedSet:
        steps = x.shape[2]
        feature_sets: list[FeatureSet] = ["summary"]
        if steps >= 2 * MIN_SIGNAL_STEPS:
            feature_sets += ["kernels"]
        if steps > 1 and x[0].size * min(len(x), 1000) * 2 <= _MAX_VALUES:
            feature_sets += ["signal"]
        values_per_example = sum(features(name, x[:1]).size for name in feature_sets)
        max_examples = max(min(_MAX_ROWS, _MAX_VALUES // values_per_example) // 2, int(y.max()) + 1)

        first_window = sample_balanced_rows(y, max_examples, rng)
        offset = np.zeros_like(first_window)
        if is_contiguous is not None and steps > 1 and not _is_phase_locked(x, features):
            boundaries = np.flatnonzero(is_contiguous[1:] & (y[1:] == y[:-1]))
            crop_count = min(
                min(max_examples, _TARGET_ROWS) - len(first_window),
                min(_MAX_CROPS, steps - 1) * len(boundaries),
            )
            crop_windows = np.resize(rng.permutation(boundaries), max(crop_count, 0))
            first_window = np.concatenate([first_window, crop_windows])
            offset = np.concatenate([offset, rng.integers(1, steps, len(crop_windows))])
        origin = np.where(offset > 0, ExampleOrigin.CROP, ExampleOrigin.WINDOW)
        copy_count = int(np.clip(min(max_examples, _TARGET_ROWS // 2) // len(first_window), 1, 3))
        origin = np.concatenate(
            [origin, np.full(copy_count * len(first_window), ExampleOrigin.NOISY)]
        )
        first_window, offset = (
            np.tile(first_window, copy_count + 1),
            np.tile(offset, copy_count + 1),
        )
        second_window = first_window + (offset > 0)

        parts: dict[FeatureSet, list[Floats]] = {name: [] for name in feature_sets}
        for rows in np.array_split(
            np.arange(len(first_window)), _count_chunks(len(first_window), x[0].size)
        ):
            pairs = np.concatenate([x[first_window[rows]], x[second_window[rows]]], 2)
            views = np.lib.stride_tricks.sliding_window_view(pairs, steps, axis=2)
            windows = views[np.arange(len(rows)), :, offset[rows]]
            is_noisy = origin[rows] == ExampleOrigin.NOISY
            windows[is_noisy] = add_training_noise(windows[is_noisy], features.spread, rng)
            batch = features.to_batch(windows)
            for name in feature_sets:
                parts[name].append(batch[name])
        feature_arrays = {name: np.concatenate(parts.pop(name)) for name in feature_sets}
        return cls(
            feature_arrays,
            y[first_window],
            origin,
            np.stack([fold[first_window], fold[second_window]], 1),
        )

    def select_training_rows(self, fold: int | None) -> Bools:
        """Return a mask of the examples that overlap no window of `fold`."""
        return np.asarray((self.folds != fold).all(1))

    def select_validation_rows(self, fold: int) -> Bools:
        return np.asarray((self.folds == fold).all(1))


def _is_phase_locked(windows: Windows, features: FeatureExtractor) -> bool:
    """Return whether `windows` all start at one phase of a machine's cycle, unlike their crops."""
    signal = np.nan_to_num(features("signal", windows[:: 1 + windows.size // _CHUNK_VALUES]))
    shapes = signal - signal.mean(-1, keepdims=True)
    shapes /= shapes.std(-1, keepdims=True) + VARIATION_FLOOR
    coherent_power = np.square(shapes.mean(0)).mean(-1)
    return bool(coherent_power.max() > 0.2 + 3 / len(shapes))


def _count_chunks(rows: int, width: int) -> int:
    return min(rows, 1 + rows * width // _CHUNK_VALUES)


def sample_balanced_rows(y: Ints, max_rows: int, rng: np.random.Generator) -> Ints:
    """Return up to `max_rows` sorted row indices, dropping rows from the largest classes first."""
    order = rng.permutation(len(y))
    order = order[np.argsort(y[order], kind="stable")]
    rank = np.arange(len(y)) - np.searchsorted(y[order], y[order])
    return np.sort(order[np.argsort(rank, kind="stable")[:max_rows]])


@np.errstate(invalid="ignore")
def compute_window_std(windows: Windows) -> Floats:
    """Return each channel's standard deviation within each window, or 0 if it has a gap."""
    return np.asarray(np.nan_to_num(windows.std(-1, float, keepdims=True), posinf=0), np.float32)


@np.errstate(over="ignore", invalid="ignore")
def add_noise(
    windows: Windows, deviation: Floats, snr_db: tuple[float, float], rng: np.random.Generator
) -> Windows:
    """Add white noise relative to `deviation`, at an SNR drawn from `snr_db` for each window."""
    gain = 10 ** (-rng.uniform(*snr_db, (len(windows), 1, 1)) / 20)
    noise = rng.standard_normal(windows.shape, np.float32)
    return np.asarray(windows + noise * (gain * deviation).astype(np.float32))


def add_training_noise(
    windows: Windows, channel_scale: Floats, rng: np.random.Generator
) -> Windows:
    """Add noise relative to `channel_scale` or, in half of the windows, to the window's own SD."""
    noisy = add_noise(windows, channel_scale, (6, 20), rng)
    if windows.shape[2] >= MIN_SIGNAL_STEPS:
        uses_window_std = rng.random(len(windows)) < 0.5
        noisy[uses_window_std] = add_noise(
            windows[uses_window_std], compute_window_std(windows[uses_window_std]), (-8, 12), rng
        )
    return noisy


def drop_channels(features: Floats, rng: np.random.Generator) -> Floats:
    """Set random channels of each example to NaN: up to 30% or two, and never all of them."""
    row_count, channel_count, _ = features.shape
    max_dropped = min(channel_count - 1, max(2, round(0.3 * channel_count)))
    dropped_counts = rng.integers(0, max_dropped + 1, (row_count, 1))
    is_dropped = rng.random((row_count, channel_count)).argsort(1) < dropped_counts
    return np.where(is_dropped[..., None], np.float32(np.nan), features)
