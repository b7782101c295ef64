"""Tells lost samples from those that a channel with a lower sampling rate never has."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pipelines.arrays import Floats, Ints, Windows


@dataclass(frozen=True)
class SamplingRates:
    """In an array, a channel that is sampled more slowly than the others has NaN in between."""

    sample_counts: Ints
    """By channel: how many readings a complete window has at least."""

    @classmethod
    def fit(cls, windows: Windows) -> Self | None:
        """Return None if every channel has a reading at every step of most `windows`."""
        steps = windows.shape[2]
        counts = np.quantile(np.count_nonzero(~np.isnan(windows), 2), 0.5, 0, method="higher")
        if not (is_slow := (counts > 0) & (counts < steps)).any():
            return None
        # A sampling period that does not divide `steps` gives some windows one reading less.
        return cls(np.where(is_slow, np.maximum(counts - 1, 1), steps))


def measure_lost_fraction(windows: Windows, rates: SamplingRates | None) -> Floats:
    """Return the fraction of each channel's expected readings that are NaN, (windows, channels)."""
    if not (is_nan := np.isnan(windows)).any():
        return np.zeros(windows.shape[:2])
    expected_counts = windows.shape[2] if rates is None else rates.sample_counts
    return np.asarray(np.maximum(1 - np.count_nonzero(~is_nan, 2) / expected_counts, 0))
