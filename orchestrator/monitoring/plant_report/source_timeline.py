"""Counts windows by status on their source's clock, whose range is not known in advance."""

import math

import numpy as np

from pipelines.arrays import Floats, Ints
from pipelines.guard.answer import Status

_MAX_UNIX_TIME = 2e11


class SourceTimeline:
    """A sparse histogram whose buckets double in width as needed, which bounds its memory."""

    def __init__(self, max_bucket_count: int = 8192) -> None:
        self.start, self.stop = math.inf, -math.inf
        """The earliest and the latest time of a window."""
        self._max_bucket_count, self._bucket_s = max_bucket_count, 2.0**-10
        self._buckets = np.zeros(0, np.int64)
        self._counts: Ints = np.zeros((0, len(Status)), np.int64)

    def __bool__(self) -> bool:
        return self.start <= self.stop

    def add_windows(self, times: Floats, statuses: Ints) -> None:
        """Count each window whose Unix time is known."""
        is_known = (times > 0) & (times < _MAX_UNIX_TIME)
        if not is_known.any():
            return
        times = times[is_known]
        self.start = min(self.start, float(times.min()))
        self.stop = max(self.stop, float(times.max()))
        new_counts = np.eye(len(Status), dtype=np.int64)[statuses[is_known]]
        buckets = np.concatenate([self._buckets, (times // self._bucket_s).astype(np.int64)])
        while len(np.unique(buckets)) > self._max_bucket_count:
            buckets, self._bucket_s = buckets // 2, self._bucket_s * 2
        self._buckets, indices = np.unique(buckets, return_inverse=True)
        counts = np.concatenate([self._counts, new_counts])
        self._counts = _sum_rows(counts, indices, len(self._buckets))

    def get_column_count(self, max_count: int) -> int:
        """Return at most `max_count`, and fewer if evenly spaced windows would leave gaps."""
        if len(self._buckets) < 2:
            return 1
        step_s = float(np.median(np.diff(self._buckets))) * self._bucket_s
        return min(max_count, max(1, int((self.stop - self.start) / step_s)))

    def find_columns(self, times: Floats, column_count: int) -> Ints:
        """Return the index of each of `times` among `column_count` equal parts of the range."""
        fractions = (times - self.start) / (self.stop - self.start or 1)
        return (fractions * column_count).clip(0, column_count - 1).astype(int)

    def count_by_column(self, column_count: int) -> Ints:
        """Return the window counts, with shape (`column_count`, statuses)."""
        columns = self.find_columns((self._buckets + 0.5) * self._bucket_s, column_count)
        return _sum_rows(self._counts, columns, column_count)


def _sum_rows(counts: Ints, indices: Ints, row_count: int) -> Ints:
    sums = [np.bincount(indices, column, row_count) for column in counts.T]
    return np.stack(sums, axis=1).astype(np.int64)
