"""Detects sentinel values such as -9999, which historians and loggers write for no reading.

Treated as a reading, a sentinel makes its window look novel or its machine look stopped.
"""

import numpy as np

from pipelines.arrays import Bools, Floats, Windows

SENTINEL_VALUES = (-9999, -9999.9, -9999.99, -99999, -999999)
_MIN_OVERLOAD_VALUE = 9.89e37
"""SCPI instruments write 9.9e37 for an overload and 9.91e37 for an open input."""


def find_sentinels(values: Floats) -> Bools:
    """Return a mask of the sentinels in `values`, whose last axis holds one channel's readings.

    A value counts only if it is below twice the lowest other reading, so that a channel
    with a wide negative range keeps its readings.
    """
    is_sentinel = np.isin(values, np.array(SENTINEL_VALUES, values.dtype))
    if is_sentinel.any():
        is_reading = ~is_sentinel & np.isfinite(values)
        is_sentinel &= values / 2 < values.min(-1, initial=0, where=is_reading, keepdims=True)
    return np.asarray(is_sentinel | (np.isfinite(values) & (abs(values) >= _MIN_OVERLOAD_VALUE)))


def replace_sentinels_with_nan(x: Windows) -> Windows:
    """Return `x` with NaN for sentinels and infinities, or `x` itself if it has neither.

    A window's result does not depend on the other windows.
    """
    if max(SENTINEL_VALUES) < x.min(initial=0) and x.max(initial=0) < _MIN_OVERLOAD_VALUE:
        return x
    is_invalid = np.isinf(x) | find_sentinels(x)
    return np.where(is_invalid, np.float32(np.nan), x) if is_invalid.any() else x
