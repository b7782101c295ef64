"""Detects circular channels, such as a wind direction that wraps from 359 to 0 degrees."""

import math

import numpy as np

from pipelines.angles import wrap_angles
from pipelines.arrays import Bools, Floats
from pipelines.data.audit.history import compute_increments, drop_nan
from pipelines.data.audit.name_hints import NameHint

_DEGREES = 360.0
_MIN_DISTINCT_VALUES = 8
_MIN_UNNAMED_WRAPS = 2


def infer_angle_period(values: Floats) -> float:
    """Return the period of a known angle: 2 pi if its range suggests radians, else 360."""
    extent = np.abs(drop_nan(values)).max(initial=0)
    return math.tau if math.pi * 0.9 < extent <= math.tau * 1.001 else _DEGREES


def detect_angle_period(name: str, values: Floats, is_series_start: Bools) -> float:
    """Return the period of the channel, or 0 if it is not an angle.

    A direction is known by its `name`, since it may first wrap after training. Any other channel
    must wrap between the ends of a range of 360 or 2 pi, as smoothly as it moves elsewhere.
    """
    readings = drop_nan(values)
    if not len(readings) or NameHint.TEMPERATURE.matches(name):
        return 0
    low, high, period = float(readings.min()), float(readings.max()), infer_angle_period(values)
    end_margin = min(low, period - high) if low >= 0 else period / 2 - max(-low, high)
    if NameHint.DIRECTION.matches(name):
        # A vibration "in the x direction" is no angle, and neither is a forward/reverse flag.
        is_plausible = high - low > math.tau or (period != _DEGREES and end_margin > -0.01)
        is_other = NameHint.MEASUREMENT.matches(name.casefold().replace("position", ""))
        if is_plausible and not is_other and len(np.unique(readings)) >= _MIN_DISTINCT_VALUES:
            return period
    if end_margin < -1e-3 * period or high - low < 0.85 * period:
        return 0
    if len(np.unique(readings)) < _MIN_DISTINCT_VALUES:
        return 0
    if NameHint.ANGLE.matches(name) and high - low > 0.97 * period:
        return period
    increments = compute_increments(values, is_series_start)
    increments = increments[increments != 0]
    steps, is_wrap = abs(wrap_angles(increments, 0, period)), abs(increments) > period / 2
    if is_wrap.sum() < _MIN_UNNAMED_WRAPS or is_wrap.all():
        return 0
    usual_step = float(np.quantile(steps[~is_wrap], 0.9))
    is_smooth = np.median(steps[is_wrap]) <= min(2 * usual_step, period / 8)
    return period if is_smooth and period - (high - low) <= 2 * usual_step else 0
