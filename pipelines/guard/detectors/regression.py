"""Predicts each of several variables from all the others, with any of them missing."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

import numpy as np

from pipelines.arrays import Bools, Floats, Ints
from pipelines.guard.robust_statistics import compute_mean

_MIN_SHRINKAGE, _SHRINKAGE_PER_VARIABLE = 0.001, 0.02
"""The ridge, as a fraction of each variance. The second is divided by the row count."""
_MAX_TRIM_ITERATIONS, _MIN_TRIMMED_FRACTION = 4, 0.001
_MAX_CACHED_VALUES = 20_000
_OUTLIER_FACTOR = 3
"""A row whose largest residual is this many times the 90th percentile is left out of the fit."""


@dataclass(frozen=True)
class JointRegression:
    """All the ridge regressions at once, as the precision matrix of a Gaussian."""

    mean: Floats
    precision: Floats

    @classmethod
    def fit(cls, values: Floats, prior_covariance: Floats) -> Self:
        """Fit to `values`, (rows, variables). `prior_covariance` is added to their covariance."""
        is_missing = np.isnan(values)
        is_complete = ~(is_missing & (is_missing.mean(0) < 0.5)).any(1)
        if is_complete.mean() > 0.5:  # An imputed value would weaken the relations.
            values = values[is_complete]
        regression, is_inlier = (
            cls.fit_all_rows(values, prior_covariance),
            np.ones(len(values), bool),
        )
        # Outliers inflate the covariance that is used to find them, so each pass finds more.
        for _ in range(_MAX_TRIM_ITERATIONS):
            centred = np.nan_to_num(values - regression.mean)
            largest = np.abs(centred @ _normalize_columns(regression.precision)).max(1)
            was_inlier, is_inlier = (
                is_inlier,
                largest <= _OUTLIER_FACTOR * np.quantile(largest, 0.9),
            )
            if np.mean(is_inlier != was_inlier) < _MIN_TRIMMED_FRACTION:
                break
            regression = cls.fit_all_rows(values[is_inlier], prior_covariance)
        return regression

    @classmethod
    def fit_all_rows(cls, values: Floats, prior_covariance: Floats) -> Self:
        row_count, variable_count = values.shape
        mean = compute_mean(values)
        centred = np.nan_to_num(values - mean).astype(float)
        covariance = centred.T @ centred / row_count + prior_covariance
        shrinkage = _MIN_SHRINKAGE + _SHRINKAGE_PER_VARIABLE * variable_count / row_count
        covariance += np.diag(covariance.diagonal() * shrinkage)
        return cls(mean, np.linalg.inv(covariance).astype(np.float32))

    def marginalize(self, is_missing: Bools) -> Floats:
        """Return the precision of the other variables, with 0 for those in `is_missing`."""
        return _marginalize_missing(self.precision, is_missing)

    def impute(self, values: Floats, is_missing: Bools) -> Floats:
        """Return `values`, (rows, variables), with the missing ones' conditional means."""
        centred, rows = np.where(is_missing, 0, values - self.mean), self.precision[is_missing]
        centred[:, is_missing] = -np.linalg.solve(rows[:, is_missing], rows @ centred.T).T
        return np.asarray(centred + self.mean)

    def get_weights(self, is_missing: Bools) -> Floats:
        """Return the matrix that maps centred values to standardized residuals."""
        return self._get_cached_weights(is_missing.tobytes())

    @cached_property
    def _get_cached_weights(self) -> Callable[[bytes], Floats]:
        """A failed channel stays missing, and one window is scored several times."""
        precision = self.precision

        @lru_cache(max(_MAX_CACHED_VALUES // precision.size, 1))
        def compute_weights(pattern: bytes) -> Floats:
            return _normalize_columns(_marginalize_missing(precision, np.frombuffer(pattern, bool)))

        return compute_weights


def _marginalize_missing(precision: Floats, is_missing: Bools) -> Floats:
    if is_missing.any():
        rows = precision[is_missing].astype(float)
        precision = precision - rows.T @ np.linalg.solve(rows[:, is_missing], rows)
        precision[is_missing] = precision[:, is_missing] = 0
    return precision


def _normalize_columns(precision: Floats) -> Floats:
    return np.asarray(precision / np.sqrt(np.maximum(precision.diagonal(), 1e-12)), np.float32)


def group_by_missing_channels(is_missing: Bools) -> list[tuple[Bools, Ints | slice]]:
    """Return each distinct row of `is_missing`, (windows, channels), with its windows."""
    if (is_missing == is_missing[0]).all():
        return [(is_missing[0], slice(None))]
    rows_by_pattern = defaultdict(list)
    for row, pattern in enumerate(is_missing):  # Several times faster than `np.unique` by rows.
        rows_by_pattern[pattern.tobytes()].append(row)
    return [(is_missing[rows[0]], np.array(rows)) for rows in rows_by_pattern.values()]
