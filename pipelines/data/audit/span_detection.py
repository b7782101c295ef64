"""Detects spans of healthy rows that hold no measurement: outages, frozen feeds, stuck sensors.

An idle machine also gives zeros and constant values, and must stay in the training data. So a
span counts only on evidence that idling cannot produce.
"""

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np

from pipelines.arrays import Bools, Floats, Ints
from pipelines.data.audit.history import History, compute_increments, drop_nan
from pipelines.data.audit.name_hints import NameHint, is_temperature
from pipelines.data.audit.sentinel_detection import END_STOPS
from pipelines.data.windowing import find_value_changes

_MIN_FROZEN_ROWS = 4
_MIN_STUCK_ROWS = 24
_RUN_LENGTH_FACTOR = 15
"""How many times longer than the 95th percentile of runs a frozen or stuck run is."""
_MIN_RECURRENCES = 3
_MIN_ANALOG_VALUES = 12
_MIN_REVERSALS = 10
_MAX_STUCK_RUNS = 100
"""Bounds the passes over a channel, each of which examines one held value."""
_MAX_UNWITNESSED_OUTAGE_SHARE = 0.05


def drops_to_zero(history: History, channel: int) -> bool:
    """Return whether `channel` reads exactly 0 at times, without ever passing near 0."""
    values = history.values[channel]
    if not (history.is_healthy & (values == 0)).any():
        return False
    values = np.where(values == 0, np.nan, values)
    steps = abs(compute_increments(values, history.is_series_start))
    if not steps.any():
        return False
    return bool(np.quantile(abs(drop_nan(values)), 0.002) > 5 * np.median(steps[steps > 0]))


def find_outage_rows(history: History, channels: Sequence[int], counters: Collection[int]) -> Bools:
    """Return a mask of the rows in which the logger wrote zeros instead of readings.

    Most of `channels` are 0 or missing in such a row, including the temperatures and `counters`,
    which a stop does not bring to 0. Without such channels, all are 0, and only rarely.
    """
    witnesses = [
        channel
        for channel in channels
        if (channel in counters or is_temperature(history.names[channel]))
        and drops_to_zero(history, channel)
    ]
    blank_counts, zero_counts = np.zeros((2, len(history.is_healthy)), np.int32)
    for channel in channels:
        blank_counts += np.isnan(history.values[channel])
        zero_counts += history.values[channel] == 0
    blank_counts += zero_counts
    is_outage = history.is_healthy & (zero_counts >= 2)
    if witnesses:
        is_witnessed = (history.values[witnesses] == 0).mean(0) >= 0.5
        return np.asarray(is_outage & is_witnessed & (blank_counts > len(channels) / 2))
    is_outage &= blank_counts == len(channels)
    if is_outage.any() and not any(drops_to_zero(history, channel) for channel in channels):
        # Signals that cross 0, such as vibrations in counts, are all 0 by chance, but only briefly.
        runs = find_value_changes(is_outage).cumsum()
        is_outage &= np.bincount(runs)[runs] >= _MIN_FROZEN_ROWS
    is_idle = is_outage.sum() > _MAX_UNWITNESSED_OUTAGE_SHARE * history.is_healthy.sum() or all(
        NameHint.RESTS_AT_ZERO.matches(history.names[channel]) for channel in channels
    )
    return np.asarray(is_outage & (not is_idle))


def find_frozen_rows(history: History, channels: Sequence[int]) -> Bools:
    """Return a mask of the rows in which all of `channels` repeat for abnormally long."""
    is_frozen = np.zeros_like(history.is_healthy)
    is_repeat = np.ones(len(is_frozen) - 1, bool)
    for channel in channels:
        values = history.values[channel]
        is_repeat &= (values[1:] == values[:-1]) | (np.isnan(values[1:]) & np.isnan(values[:-1]))
    starts, lengths = history.find_runs(is_repeat)
    if len(channels) < 2 or not len(starts):
        return is_frozen
    min_length = _compute_min_run_length(lengths, _MIN_FROZEN_ROWS)
    if np.quantile(lengths, 0.99, method="lower") == 1:
        min_length = _MIN_FROZEN_ROWS
    starts, lengths = starts[lengths >= min_length], lengths[lengths >= min_length]
    if len(starts):
        is_failure = ~_find_idle_runs(history, channels, starts)
        for start, length in zip(starts[is_failure], lengths[is_failure], strict=True):
            is_frozen[start + 1 : start + length] = True
    return is_frozen


def _find_idle_runs(history: History, channels: Sequence[int], starts: Ints) -> Bools:
    """Return, for each run of equal rows at `starts`, whether an idle machine explains it.

    An idle machine holds its channels at 0, or at the same values in every stop. Any other value
    is evidence of a frozen feed, in proportion to how often its channel normally changes.
    """
    frozen_evidence, named_zero_balance = np.zeros((2, len(starts)))
    for channel in filter(partial(_is_analog, history), channels):
        values = history.values[channel]
        held = values[starts]
        _, inverse, counts = np.unique(held, return_inverse=True, return_counts=True)
        is_resting = (held == 0) | (counts[inverse] >= max(_MIN_RECURRENCES, len(held) / 2))
        change_rate = np.mean(values[1:] != values[:-1])
        frozen_evidence += np.where(is_resting, -1, change_rate) * ~np.isnan(held)
        if NameHint.RESTS_AT_ZERO.matches(history.names[channel]):
            named_zero_balance += np.where(held == 0, 1, -1)
    return np.asarray((frozen_evidence <= 0) | (named_zero_balance > 0))


def find_repeated_windows(history: History) -> Bools:
    """Return a mask of the rows of windows that copy the previous one, as a stale buffer does."""
    steps = history.steps
    windows = history.values.reshape(len(history.names), -1, steps)
    is_copy = np.zeros(windows.shape[1], bool)
    is_copy[1:] = ((windows[:, 1:] == windows[:, :-1]) | np.isnan(windows[:, 1:])).all((0, 2))
    change_counts = (abs(np.diff(windows[:, is_copy])) > 0).sum((0, 2))
    is_copy[is_copy] = change_counts >= _MIN_ANALOG_VALUES
    is_copy &= history.is_healthy[::steps]
    # If most windows repeat, the signal itself is periodic.
    return is_copy.repeat(steps) & bool(is_copy.sum() * steps < history.is_healthy.sum() / 2)


def find_stuck_rows(history: History, channel: int, counters: Collection[int]) -> Bools:
    """Return a mask of the rows in which `channel` holds one value while the machine runs on."""
    name, values = history.names[channel], history.values[channel]
    is_stuck = np.zeros(len(values), bool)
    starts, lengths = history.find_runs(values[1:] == values[:-1])
    starts, lengths = (part[~np.isnan(values[starts])] for part in (starts, lengths))
    if not len(starts) or NameHint.SETTING.matches(name):
        return is_stuck
    is_long = lengths >= _compute_min_run_length(lengths, _MIN_STUCK_ROWS)
    if not is_long.any() or not _is_analog(history, channel):
        return is_stuck
    # A channel that mostly holds its value, and does so often or between ramps, is a setpoint.
    reversal_count = np.count_nonzero(np.diff(values[starts[1:]] > values[starts[:-1]]))
    if lengths[is_long].sum() > lengths.sum() / 2 and (
        is_long.sum() > _MIN_RECURRENCES or reversal_count < _MIN_REVERSALS
    ):
        return is_stuck
    run_values = values[starts]
    longest = np.flatnonzero(is_long)[np.argsort(-lengths[is_long])[:_MAX_STUCK_RUNS]]
    for value in np.unique(run_values[longest]):
        is_same = run_values == value
        if _is_resting_level(name, value, run_values, lengths):
            continue
        is_stuck_value = np.zeros_like(is_stuck)
        for start, length in zip(
            starts[is_same & is_long], lengths[is_same & is_long], strict=True
        ):
            is_stuck_value[start + 1 : start + length] = True
        if not history.is_machine_state(channel, np.flatnonzero(is_stuck_value), counters):
            is_stuck |= is_stuck_value
    return is_stuck


def _is_resting_level(name: str, value: float, run_values: Floats, lengths: Ints) -> bool:
    """Return whether the channel with these runs rests at `value`, as at a limit or when idle."""
    same_lengths = lengths[run_values == value]
    if value in (0, *END_STOPS) and (
        NameHint.RESTS_AT_ZERO.matches(name) or same_lengths.sum() > lengths.sum() / 4
    ):
        return True
    if value not in (run_values.min(), run_values.max()):
        same_lengths = same_lengths[same_lengths >= max(3, int(same_lengths.max()) // 10)]
    return len(same_lengths) >= _MIN_RECURRENCES


def _compute_min_run_length(lengths: Ints, floor: int) -> int:
    """Return the length from which a run is abnormal. A coarse resolution lengthens all runs."""
    return max(floor, _RUN_LENGTH_FACTOR * int(np.quantile(lengths, 0.95, method="lower")))


def _is_analog(history: History, channel: int) -> bool:
    return len(np.unique(drop_nan(history.values[channel]))) >= _MIN_ANALOG_VALUES
