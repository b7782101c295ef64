"""Detects values that mean "no reading": exact, repeated, and far from a channel's readings."""

import re
from dataclasses import dataclass

import numpy as np

from pipelines.arrays import Bools, Floats
from pipelines.data.audit.history import drop_nan
from pipelines.data.audit.name_hints import NameHint, is_temperature

END_STOPS = (90, 100)
"""The limits of a blade's pitch or a valve's travel, in degrees and in percent."""
_MIN_DISTINCT_VALUES = 6
"""A channel with fewer values is a state or a setpoint, in which any value is plausible."""
_MIN_REPEATS = 3
_MAX_SENTINELS_PER_CHANNEL = 4
_REGISTER_LIMITS = {f"{2**bits - offset:.6e}"[:8] for bits in (15, 16, 31, 32) for offset in (0, 1)}
"""The mantissas of the limits of 16-bit and 32-bit registers, which are often scaled by 0.1."""


@dataclass(frozen=True)
class SentinelCandidate:
    value: float
    is_certain: bool
    """False if the value could also be a state of the machine, such as an idle pressure."""


def find_sentinel_candidates(
    name: str, values: Floats, is_healthy: Bools
) -> list[SentinelCandidate]:
    """Return the isolated values of one channel, except 0.

    A value that only labelled faults have is a symptom, unless it is a well-known error code.
    """
    distinct, counts = np.unique(drop_nan(values), return_counts=True)
    if len(distinct) < _MIN_DISTINCT_VALUES:
        return []
    # Quantiles of the distinct values are unaffected by a sentinel that fills most of the rows.
    levels = distinct.astype(float)
    trim = max(min(_MAX_SENTINELS_PER_CHANNEL, len(levels) // 6), len(levels) // 100)
    core = levels[trim:-trim]
    width, resolution = core[-1] - core[0], np.median(np.diff(core))
    distance = np.maximum(core[0] - levels, levels - core[-1])
    outer = np.flatnonzero(distance > max(width / 10, 5 * resolution))
    outer = outer[np.argsort(-counts[outer], kind="stable")[: 2 * _MAX_SENTINELS_PER_CHANNEL]]
    suspects = [i for i in outer if counts[i] >= _MIN_REPEATS or is_error_code(distinct[i])]
    readings = np.delete(levels, suspects)

    candidates = []
    for index in suspects:
        value, is_code = levels[index], is_error_code(distinct[index])
        gap = abs(readings - value).min()
        healthy_count = np.count_nonzero(is_healthy & (values == distinct[index]))
        is_impossible_sign = value < 0 <= readings[0]
        min_gap = width * (0.1 if is_impossible_sign else 0.3 if counts[index] >= 10 else 1)
        # A coarse sensor's extreme levels are isolated too, but are near its other levels.
        is_near = gap < 0.15 * abs(value) or (
            gap < 5 * width and np.count_nonzero(abs(levels - value) < gap / 10) > 1
        )
        is_end_stop = value == 0 or (value in END_STOPS and not is_temperature(name))
        if gap <= max(min_gap, 5 * resolution) or is_near or is_end_stop:
            continue
        is_code |= value < 0 and is_implausible(value, readings)
        if is_code or (healthy_count >= _MIN_REPEATS and not NameHint.SETTING.matches(name)):
            is_certain = is_code or is_temperature(name)
            candidates.append(SentinelCandidate(float(str(distinct[index])), bool(is_certain)))
    return candidates[:_MAX_SENTINELS_PER_CHANNEL]


def is_implausible(value: float, values: Floats) -> bool:
    """Return whether `value` is large, and over twice as far from 0 as any other of `values`."""
    other_values = values[values != np.asarray(value, values.dtype)]
    return abs(value) >= 99 and not (other_values * np.sign(value) > abs(value) / 2).any()


def is_error_code(value: np.floating) -> bool:
    """Return whether `value` is all nines, a register's limit, or beyond any physical quantity."""
    magnitude = abs(float(str(value)))
    mantissa = f"{magnitude:.6e}"[:8]
    is_nines = magnitude > 99 and re.fullmatch(r"9\.99+0*", mantissa)
    return bool(is_nines or (magnitude > 30 and mantissa in _REGISTER_LIMITS) or magnitude > 1e29)
