"""Decides whether a machine's few faults are a class imbalance, or its normal condition.

Imbalance is a fall in the fraction of faulty windows of a mixed workload, such as a test batch. A
machine that is healthy, apart from a few wrong predictions, has no such workload.
"""

import math

BASELINE_LIFETIME_S = 600.0
"""After this long without mixed batches, the new class mix is the machine's normal one."""
_MAX_MIXED_MAJORITY_FRACTION, _MIN_UNIFORM_MAJORITY_FRACTION = 0.75, 0.96
_MIN_STREAK = 3


class ClassBalanceTracker:
    def __init__(self) -> None:
        self._mixed_streak = self._uniform_streak = 0
        self._baseline_at = -math.inf

    def add_batch(self, at: float, majority_fraction: float, *, is_flagged: bool) -> bool:
        """Return whether the batch is imbalanced, given whether the guard flagged it as such."""
        is_mixed = majority_fraction <= _MAX_MIXED_MAJORITY_FRACTION and not is_flagged
        is_uniform = majority_fraction >= _MIN_UNIFORM_MAJORITY_FRACTION
        self._mixed_streak = self._mixed_streak + 1 if is_mixed else 0
        self._uniform_streak = self._uniform_streak + 1 if is_uniform else 0
        if self._mixed_streak >= _MIN_STREAK:
            self._baseline_at = at
        elif self._uniform_streak >= _MIN_STREAK:
            self._baseline_at = -math.inf
        return is_flagged and not is_uniform and at - self._baseline_at < BASELINE_LIFETIME_S
