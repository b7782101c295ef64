"""Resamples sensors with different timestamps and rates to one grid. Depends only on numpy.

Values are forward-filled and never interpolated, so no row depends on later samples. A sensor with
a regular interval becomes NaN when it stops reporting. One that reports on change holds its value.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pipelines.angles import wrap_angles
from pipelines.arrays import Floats, Ints
from pipelines.data import limits
from pipelines.data.windowing import GAP_PERIODS, find_value_changes
from pipelines.errors import InputError, Setting


@dataclass(frozen=True)
class SamplingInterval:
    interval_us: float
    is_regular: bool


def estimate_sampling_interval(series: Ints, time_us: Ints) -> SamplingInterval | None:
    """Return the median interval within each `series`, or None with fewer than two intervals."""
    order = np.lexsort([time_us, series])
    intervals_us = np.diff(time_us[order])[np.diff(series[order]) == 0]
    intervals_us = intervals_us[intervals_us > 0]
    if len(intervals_us) < 2:
        return None
    median_us = float(np.quantile(intervals_us, 0.5, method="lower"))
    is_regular = np.mean(abs(intervals_us - median_us) <= 0.25 * median_us) >= 0.75
    return SamplingInterval(
        median_us if np.mean(intervals_us == median_us) > 0.5 else float(f"{median_us:.2g}"),
        bool(is_regular),
    )


class TimeGrid:
    """Evenly spaced rows for each series (a machine or a group), with no rows inside gaps."""

    def __init__(
        self,
        series: Ints,
        time_us: Ints,
        intervals: Sequence[SamplingInterval | None],
        period_s: float | None,
    ) -> None:
        """`series` and `time_us` have one entry per file row, and `intervals` one per sensor."""
        known_intervals = [interval for interval in intervals if interval is not None]
        if not known_intervals and period_s is None:
            raise InputError(
                t"no sensor has enough samples to infer a period. "
                t"Add {Setting('period_s')} SECONDS."
            )
        regular_intervals_us = [
            interval.interval_us for interval in known_intervals if interval.is_regular
        ]
        intervals_us = (
            regular_intervals_us or [interval.interval_us for interval in known_intervals] or [0]
        )
        self.period_us = max(1, round(min(intervals_us) if period_s is None else period_s * 1e6))
        origin = np.full(series.max() + 1, time_us.max())
        np.minimum.at(origin, series, time_us)
        jitter_us = int(min(*intervals_us, self.period_us)) // 2
        step = (time_us - origin[series] + jitter_us) // self.period_us
        stride = int(step.max()) + 1
        self._row_keys = series * stride + step

        occupied_keys = np.unique(self._row_keys)
        key_gaps = np.diff(occupied_keys, append=occupied_keys[-1] + 1)
        median_steps = np.quantile(intervals_us, 0.5, method="lower") / self.period_us
        max_gap_steps = GAP_PERIODS * max(
            1, median_steps if regular_intervals_us else np.quantile(key_gaps, 0.95)
        )
        ends_segment = (key_gaps > max_gap_steps) | np.roll(
            find_value_changes(occupied_keys // stride), -1
        )
        counts = np.where(ends_segment, 1, key_gaps)
        limits.check_shape(
            int(counts.sum()), len(intervals), t"Use a longer {Setting('period_s')}."
        )
        offsets = counts.cumsum() - counts
        self._keys = np.repeat(occupied_keys - offsets, counts) + np.arange(counts.sum())
        self.series: Ints = self._keys // stride
        self.time: NDArray[np.datetime64] = (
            origin[self.series] + self._keys % stride * self.period_us
        ).astype("datetime64[us]")
        self._row_grid_indices = np.searchsorted(self._keys, self._row_keys)

    def resample_values(
        self,
        rows: Ints,
        values: Floats,
        interval: SamplingInterval | None,
        angle_period: float = 0,
    ) -> Floats:
        """Return the mean of `values` per grid step, forward-filled until the last one is stale.

        With an `angle_period`, the mean is circular.
        """
        grid_indices, is_finite = self._row_grid_indices[rows], np.isfinite(values)
        means = self._compute_means(grid_indices[is_finite], values[is_finite], angle_period)
        last_indices = self._find_last_sample_indices(grid_indices)
        is_current = last_indices >= 0
        if interval is not None and interval.is_regular:
            is_current &= (
                self._keys - self._keys[last_indices]
            ) * self.period_us < GAP_PERIODS * interval.interval_us
        return np.where(is_current, means[last_indices], np.nan)

    def resample_states(self, rows: Ints, codes: Ints, initial_code: int) -> Ints:
        """Return `codes` forward-filled with no time limit, starting from `initial_code`."""
        grid_indices = self._row_grid_indices[rows]
        grid_codes = np.full(len(self._keys), initial_code)
        grid_codes[grid_indices] = codes
        last_indices = self._find_last_sample_indices(grid_indices)
        return np.asarray(np.where(last_indices >= 0, grid_codes[last_indices], initial_code))

    def _compute_means(self, grid_indices: Ints, values: Floats, angle_period: float) -> Floats:
        """Return the mean of the finite `values` in each grid step, or NaN if it has none."""

        def average_samples(samples: Floats) -> Floats:
            sums = np.bincount(grid_indices, samples, minlength=len(self._keys))
            return np.where(counts > 0, sums / np.maximum(counts, 1), np.nan)

        counts = np.bincount(grid_indices, minlength=len(self._keys))
        if not angle_period or counts.max() <= 1:
            return average_samples(values)
        radians = values * (math.tau / angle_period)
        means = np.arctan2(average_samples(np.sin(radians)), average_samples(np.cos(radians)))
        # Keep the sensor's convention: from 0 to one period, or centred on 0.
        centre = 0 if values.min() < 0 else angle_period / 2
        return wrap_angles(means * (angle_period / math.tau), centre, angle_period)

    def _find_last_sample_indices(self, grid_indices: Ints) -> Ints:
        """Return, per grid row, the latest of `grid_indices` up to it in its series, or -1."""
        last_indices = np.full(len(self._keys), -1)
        last_indices[grid_indices] = grid_indices
        last_indices = np.maximum.accumulate(last_indices)
        return np.asarray(np.where(self.series[last_indices] == self.series, last_indices, -1))
