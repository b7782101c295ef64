"""Detects a running flag that says "stopped" while the sensors show a running machine.

A bundle has no stopped rows to compare with, so the test uses what stopping does: it takes a speed,
a current, a flow or a vibration towards zero. A machine fault rarely does that, so a faulty machine
still counts as running.
"""

import warnings
from collections.abc import Collection

import numpy as np

from pipelines.arrays import Floats, Windows
from pipelines.data.sentinel_values import replace_sentinels_with_nan

_LOW_QUANTILE = 0.1
_COLLAPSED_RMS_RATIO = 0.5
_COLLAPSED_SD_RATIO = 0.25
"""A channel has collapsed below these fractions of its `_LOW_QUANTILE` while running."""
_MIN_WINDOW_COUNT = 3
_MIN_ROW_COUNT = 10
_MIN_STEPS_FOR_SD = 5


class RunningProfile:
    def __init__(self, reference: Windows, excluded_channels: Collection[int] = ()) -> None:
        """`reference` holds windows of the running machine. `excluded_channels` are not tested."""
        self._steps = reference.shape[2]
        self.row_count = self._steps * max(_MIN_WINDOW_COUNT, -(-_MIN_ROW_COUNT // self._steps))
        """The number of rows that `matches_rows` needs."""
        quantiles = [0.01, _LOW_QUANTILE, 0.99]
        rms, sd = _compute_quantiles(reference, quantiles)
        margin = (rms[2] - rms[0]) / 4
        self._min_rms, self._max_rms = rms[0] - margin, rms[2] + margin
        self._collapsed_rms = _COLLAPSED_RMS_RATIO * rms[1]
        self._collapsed_sd = _COLLAPSED_SD_RATIO * sd[1] * (self._steps >= _MIN_STEPS_FOR_SD)
        self._is_tested = np.isfinite(rms[0])
        self._is_tested[list(excluded_channels)] = False

    def matches_rows(self, rows: Floats) -> bool:
        """Return whether the last `row_count` of `rows`, (rows, channels), look like running."""
        if len(rows) < self.row_count:
            return False
        windows = rows[-self.row_count :].reshape(-1, self._steps, rows.shape[1]).transpose(0, 2, 1)
        (rms,), (sd,) = _compute_quantiles(replace_sentinels_with_nan(windows), [0.5])
        is_tested = self._is_tested & np.isfinite(rms)
        # A constant is a held or coarsely rounded value, which says nothing about motion.
        is_varying = sd > 1e-9 * rms
        has_collapsed = (rms < self._collapsed_rms) | (is_varying & (sd < self._collapsed_sd))
        is_low, is_high = (rms < self._min_rms)[is_tested], (rms > self._max_rms)[is_tested]
        return not (
            has_collapsed[is_tested].any()
            or 2 * is_low.sum() > len(is_low)
            or (is_low | is_high).all()
        )


def _compute_quantiles(windows: Windows, quantiles: list[float]) -> tuple[Floats, Floats]:
    """Return `quantiles` of the windows' RMS and SD, each of shape (quantiles, channels)."""
    values = windows.astype(float)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # An empty channel.
        rms, sd = np.sqrt(np.nanmean(values**2, axis=2)), np.nanstd(values, axis=2)
        return np.nanquantile(rms, quantiles, axis=0), np.nanquantile(sd, quantiles, axis=0)
