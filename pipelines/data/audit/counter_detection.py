"""Detects cumulative channels, whose later values are always beyond the training range."""

import numpy as np

from pipelines.arrays import Floats
from pipelines.data.audit.history import History, compute_increments, drop_nan
from pipelines.data.audit.name_hints import NameHint

_MIN_RISES = 20
_MIN_RISES_IF_NAMED = 3
_MAX_FALL_RATIO = 0.05
"""Resets and corrections per rise. Measurement noise gives a ratio near 1."""
_MIN_CYCLES = 5
"""From this many resets on, the history covers the channel's range."""


def is_counter(history: History, channel: int) -> bool:
    """Return whether `channel` only rises, apart from resets, roll-overs and dropouts to 0."""
    name, values = history.names[channel], history.values[channel]
    is_named = NameHint.TOTAL.matches(name) or (
        NameHint.COUNT.matches(name) and not NameHint.MEASUREMENT.matches(name)
    )
    if NameHint.SETTING.matches(name) or (not is_named and NameHint.MEASUREMENT.matches(name)):
        return False
    values = np.where(values == 0, np.nan, values)
    if not len(readings := drop_nan(values)):
        return False
    extent = float(readings.max()) - float(readings.min())
    if not extent:
        return NameHint.RUNNING_TOTAL.matches(name) and bool(readings[0] > 1)
    is_series_start = history.is_series_start
    if is_named and is_series_start.all():  # Undated rows, which are normally in time order.
        is_series_start = np.zeros_like(is_series_start)
    increments = compute_increments(values, is_series_start)
    if is_named:
        return (
            _is_cumulative(increments, _MIN_RISES_IF_NAMED)
            or _is_cumulative(-increments, _MIN_RISES)
            or _is_modular(increments, extent)
        )
    if not _is_cumulative(increments, _MIN_RISES):
        return False
    # A sawtooth may be a stroke or a tool's wear, which a classifier can use.
    cycle_count = increments[increments > 0].sum() / extent / len(history.machine_slices)
    return bool(
        cycle_count < _MIN_CYCLES
        or (history.is_healthy.all() and len(values) / cycle_count > 4 * history.steps)
    )


def _is_cumulative(increments: Floats, min_rise_count: int) -> bool:
    """Return whether falls are rare and take one step each, unlike those of a draining tank."""
    changes = increments[increments != 0]
    is_fall = changes < 0
    rise_count, fall_count = np.count_nonzero(~is_fall), np.count_nonzero(is_fall)
    return bool(
        rise_count >= min_rise_count
        and fall_count <= _MAX_FALL_RATIO * rise_count
        and np.count_nonzero(is_fall[1:] & is_fall[:-1]) <= fall_count / 4
    )


def _is_modular(increments: Floats, extent: float) -> bool:
    """Return whether nearly every fall spans most of `extent`, as a counter of minutes does."""
    falls, rises = -increments[increments < 0], increments[increments > 0]
    return bool(
        len(rises) >= max(_MIN_RISES, 2 * len(falls))
        and len(falls)
        and np.mean(falls > extent / 2) >= 0.95
        and np.mean(rises < extent / 2) >= 0.95
    )
