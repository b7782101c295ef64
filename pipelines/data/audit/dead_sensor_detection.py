"""Detects sensors that measure nothing for the whole history, or from some time to its end.

A constant channel may also be a setpoint, a flag or a standby pump, whose first change matters. So
it stays monitored unless its name and value show that it should have varied.
"""

from collections.abc import Sequence

import numpy as np

from pipelines.data.audit.history import History, drop_nan
from pipelines.data.audit.name_hints import NameHint, is_temperature
from pipelines.data.audit.sentinel_detection import is_error_code

_DAY_S = 86_400
_MIN_UNDATED_ROWS = 2000
_MIN_PEER_TEMPERATURES = 3


def is_constant(history: History, channel: int) -> bool:
    readings = drop_nan(history.values[channel])
    return bool(len(readings) and readings.min() == readings.max())


def find_dead_sensors(history: History, channels: Sequence[int]) -> list[int]:
    """Return those of `channels` that are dead."""
    dead = {
        channel
        for channel in channels
        if _has_stopped_reporting(history, channel)
        or (is_constant(history, channel) and _should_vary(history, channel))
    }
    remaining = [channel for channel in channels if channel not in dead]
    return sorted({*dead, *_find_railed_temperatures(history, remaining)})


def _has_stopped_reporting(history: History, channel: int) -> bool:
    """Return whether `channel` has no reading, or none in the second half of any machine's time."""
    is_missing = np.isnan(history.values[channel])
    if history.step_s is None or history.is_series_start.sum() > len(history.machine_slices):
        return bool(is_missing.all())
    return all(
        is_missing[(rows.start + rows.stop) // 2 : rows.stop].all()
        for rows in history.machine_slices
    )


def _should_vary(history: History, channel: int) -> bool:
    name, value = history.names[channel], drop_nan(history.values[channel])[0]
    if is_error_code(value):
        return True
    if NameHint.SETTING.matches(name) or not NameHint.MEASUREMENT.matches(name):
        return False
    if is_temperature(name):
        return bool(value <= -40) or _lasts_at_least(history, _DAY_S)
    # A speed, a valve position or a level may be held by a controller. No measurement is negative.
    return bool(value < 0) and _lasts_at_least(history, _DAY_S)


def _lasts_at_least(history: History, duration_s: float) -> bool:
    row_count: int = max(rows.stop - rows.start for rows in history.machine_slices)
    if history.step_s is None:
        return row_count >= _MIN_UNDATED_ROWS * duration_s / _DAY_S
    return row_count * history.step_s >= duration_s


def _find_railed_temperatures(history: History, channels: Sequence[int]) -> list[int]:
    """Return the temperatures that flicker at the end of their scale, as with a broken wire.

    For a week or more, such a channel stays within two steps of its resolution, beyond every other
    temperature. It does so even while the machine stops, unlike that of a regulated oven.
    """
    temperatures = [channel for channel in channels if is_temperature(history.names[channel])]
    if not _lasts_at_least(history, 7 * _DAY_S) or len(temperatures) <= _MIN_PEER_TEMPERATURES:
        return []
    zero_shares = np.array([np.mean(history.values[channel] == 0) for channel in channels])
    if np.count_nonzero((zero_shares > 0.01) & (zero_shares < 0.7)) < 2:
        return []
    flat_levels, live_ranges = {}, []
    for channel in temperatures:
        readings = drop_nan(history.values[channel])
        low, high = np.quantile(readings, [0.002, 0.998], method="nearest")
        if len(np.unique(readings[(low <= readings) & (readings <= high)])) <= 3:
            flat_levels[channel] = low
        else:
            live_ranges.append((low, high))
    if len(live_ranges) < _MIN_PEER_TEMPERATURES:
        return []
    low, high = np.min(live_ranges), np.max(live_ranges)
    return [channel for channel, level in flat_levels.items() if not low <= level <= high]
