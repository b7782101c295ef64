"""Finds windows whose readings also occur in a bundle's reference windows."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from pipelines.arrays import Bools, Windows
from pipelines.bundle import Bundle

_MIN_SEQUENCE_VALUES = 48
_MIN_CHANGED_VALUES = 16
"""A sequence with fewer changes between rows, such as an idle period, can recur by chance."""


def find_training_windows(bundle: Bundle, x: Windows) -> Bools:
    """Return a mask of the windows of `x` in which a sequence of reference rows starts.

    Rows are compared by value, so the data needs no timestamps, and its windows may start at other
    rows than in training. The mask is a lower bound, since a bundle stores only a sample of a
    large training set.
    """
    window_count, channel_count, step_count = x.shape
    sequence_length = 1 + math.ceil(_MIN_SEQUENCE_VALUES / channel_count)
    is_compared = np.isfinite(bundle.reference.x).all((0, 2))
    reference_rows, rows = (
        windows[:, is_compared].transpose(0, 2, 1).reshape(len(windows) * step_count, -1)
        for windows in (bundle.reference.x, x)
    )
    mask = np.zeros(window_count, bool)
    if min(len(reference_rows), len(rows)) < sequence_length:
        return mask
    change_counts = (reference_rows[1:] != reference_rows[:-1]).sum(1)
    is_varied = (
        sliding_window_view(change_counts, sequence_length - 1).sum(1) >= _MIN_CHANGED_VALUES
    )
    hashes, counts = np.unique(
        _hash_sequences(reference_rows, sequence_length)[is_varied], return_counts=True
    )
    is_match = np.isin(_hash_sequences(rows, sequence_length), hashes[counts == 1])
    mask[np.flatnonzero(is_match) // step_count] = True
    return mask


def _hash_sequences(rows: Windows, length: int) -> NDArray[np.uint64]:
    """Return a hash of the `length` rows that start at each row."""
    rng = np.random.default_rng(0)
    column_weights, row_weights = (
        rng.integers(2**64, size=size, dtype=np.uint64) | 1 for size in (rows.shape[1], length)
    )
    row_hashes = np.ascontiguousarray(rows, np.float32).view(np.uint32) @ column_weights
    return np.asarray(sliding_window_view(row_hashes, length) @ row_weights)
