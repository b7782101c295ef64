"""Arithmetic on circular quantities, such as a wind direction, in any unit."""

import math

import numpy as np

from pipelines.arrays import Floats


@np.errstate(invalid="ignore", over="ignore")
def wrap_angles(angles: Floats, centre: Floats | float, period: Floats | float) -> Floats:
    """Return `angles`, each moved by whole periods to within `period / 2` of `centre`."""
    return np.asarray(angles - period * np.round((angles - centre) / period))


@np.errstate(invalid="ignore", over="ignore")
def compute_circular_mean(angles: Floats, period: Floats | float) -> Floats:
    """Return the mean direction of the finite `angles` along the last axis, which is kept."""
    radians = angles * (math.tau / period)
    sine, cosine = (np.nansum(part(radians), -1, keepdims=True) for part in (np.sin, np.cos))
    return np.asarray(np.arctan2(sine, cosine) * (period / math.tau))
