"""Estimates how far each channel may wander beyond what a short reference has shown."""

import numpy as np

from pipelines.arrays import Floats
from pipelines.guard.robust_statistics import compute_mean, compute_quantiles

_SUFFICIENT_SAMPLE_COUNT = 7
"""With this many independent samples, the drift is as large as the variation in the reference."""
_SHORT_BLOCK_STEPS = 5
_MIN_BLOCK_COUNT, _LONG_BLOCK_COUNT = 20, 80


def estimate_drift_variance(levels: Floats, steps: int) -> Floats:
    """Return the variance of each channel's drift beyond what the reference shows.

    A slow channel in a short reference has few independent samples, and will wander further.
    `levels` is (windows, channels), for windows of `steps`.
    """
    levels = levels.clip(*compute_quantiles(levels, [0.04, 0.96]))
    # Lag-1 autocorrelation undercounts a smooth signal, so long blocks are tried too.
    block_sizes = {
        max(min(_SHORT_BLOCK_STEPS // steps, len(levels) // _MIN_BLOCK_COUNT), 1),
        max(len(levels) // _LONG_BLOCK_COUNT, 1),
    }
    sample_count = np.max([_count_independent_samples(levels, size) for size in block_sizes], 0)
    variance = compute_mean(np.square(levels - compute_mean(levels)))
    return np.asarray(variance * (_SUFFICIENT_SAMPLE_COUNT / sample_count) ** 3, np.float32)


def estimate_unseen_fraction(levels: Floats, steps: int) -> Floats:
    """Return the fraction of each channel's future variation that the reference has not shown."""
    drift_variance = estimate_drift_variance(levels, steps)
    return drift_variance / (1 + drift_variance)


def _count_independent_samples(values: Floats, block_size: int) -> Floats:
    """Return n (1 - r) / (1 + r), at least 1, for n block means with the autocorrelation r."""
    blocks = values[: len(values) // block_size * block_size]
    means = blocks.reshape(-1, block_size, values.shape[1]).mean(1)
    variance = compute_mean(np.square(means - compute_mean(means)))
    step_variance = compute_mean(np.square(np.diff(means, axis=0))) + 1e-9
    fraction = step_variance / np.maximum(4 * variance - step_variance, step_variance)
    return np.asarray(np.maximum(len(means) * fraction, 1))
