"""The range of each channel's readings in the reference, over all classes."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pipelines.arrays import Floats, Windows
from pipelines.guard.robust_statistics import compute_excess, compute_normal_range

_GROSS_EXCESS = 0.75
"""In widths of the range. No known class and no simulated sensor failure goes this far."""


@dataclass(frozen=True)
class SampleRange:
    low: Floats
    high: Floats
    """With `low`, in each channel's own unit."""

    @classmethod
    def fit(cls, windows: Windows) -> Self:
        low, _ = compute_normal_range(np.fmin.reduce(windows, 2))
        _, high = compute_normal_range(np.fmax.reduce(windows, 2))
        return cls(low, high)

    def score(self, windows: Windows) -> Floats:
        """Return how far each channel's mean is out of range, where 1.0 is a gross excess.

        A channel that reads exactly 0, as a dead sensor does, scores 0.
        """
        counts = np.maximum(np.count_nonzero(~np.isnan(windows), 2), 1)
        means = np.nansum(windows, 2, float) / counts
        widths = np.maximum(self.high - self.low, 0.1 * np.abs(self.high)) + 1e-30
        excess = np.abs(compute_excess(means, self.low, self.high)) * (means != 0)
        return np.asarray(excess / (_GROSS_EXCESS * widths))
