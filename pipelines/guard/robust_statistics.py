"""Robust estimators for reference data that has missing values and some bad windows."""

import numpy as np

from pipelines.arrays import Floats, Ints

TAIL_FRACTION = 0.005
"""The fraction of the reference that lies beyond each end of a channel's normal range."""
_OUTLIER_FENCE = 3.0
"""A value this many widths beyond the central 90% of the reference does not extend the range."""


def compute_quantiles(values: Floats, fractions: list[float]) -> Floats:
    """Return the quantiles of `values` along axis 0, ignoring NaN, or 0 where all are NaN.

    `np.nanquantile` loops over the columns in Python, which is too slow for thousands of them.
    """
    last_indices = np.maximum((~np.isnan(values)).sum(0) - 1, 0)
    indices = np.rint(np.multiply.outer(fractions, last_indices)).astype(np.intp)
    quantiles = np.take_along_axis(np.sort(values, 0), indices, 0)
    return quantiles if np.isfinite(quantiles).all() else np.nan_to_num(quantiles)


def compute_mean(values: Floats) -> Floats:
    """Return the mean of `values` along axis 0, ignoring NaN, or 0 where all are NaN."""
    counts = np.maximum((~np.isnan(values)).sum(0), 1)
    return np.asarray(np.nansum(values, 0, float) / counts, np.float32)


def compute_normal_range(values: Floats) -> tuple[Floats, Floats]:
    """Return the (low, high) bounds of `values` along axis 0, without their tails and outliers."""
    low, inner_low, inner_high, high = compute_quantiles(
        values, [TAIL_FRACTION, 0.05, 0.95, 1 - TAIL_FRACTION]
    )
    # A channel that is nearly always constant keeps its rare states, such as a standby pump's.
    fence = np.where(inner_high > inner_low, _OUTLIER_FENCE * (inner_high - inner_low), np.inf)
    return np.maximum(low, inner_low - fence), np.minimum(high, inner_high + fence)


def compute_excess(values: Floats, low: Floats, high: Floats) -> Floats:
    """Return how far `values` are above `high` (positive) or below `low` (negative); 0 for NaN."""
    return np.asarray(np.fmax(values - high, 0) + np.fmin(values - low, 0))


def subsample_evenly(row_count: int, max_row_count: int) -> Ints:
    return np.linspace(0, row_count - 1, min(row_count, max_row_count), dtype=np.intp)
