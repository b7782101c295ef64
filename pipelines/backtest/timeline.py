"""The position of each of one machine's windows on the data's clock."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pipelines.arrays import Floats
from pipelines.data.dataset import Dataset

_MAX_COUNTED_GAP_S = 86_400.0
"""A longer gap between windows is not counted as monitored time."""


def convert_to_seconds(times: NDArray[np.datetime64]) -> Floats:
    return np.asarray((times - np.datetime64(0, "us")) / np.timedelta64(1, "s"))


@dataclass(frozen=True)
class Timeline:
    """Times are seconds since 1970 or, if `has_dates` is false, window indices."""

    has_dates: bool
    first_times: Floats
    """The time of each window's first sample, in ascending order."""
    last_times: Floats
    """The time of each window's last sample, at which its prediction can first be made."""
    step: float
    """The interval between samples."""

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        """Return the timeline of `dataset`, which holds one machine's windows in time order."""
        if dataset.time is None or dataset.last_time is None:
            indices = np.arange(len(dataset), dtype=float)
            return cls(False, indices, indices, 1.0)
        first_times, last_times = map(convert_to_seconds, (dataset.time, dataset.last_time))
        steps = (last_times - first_times) / max(dataset.x.shape[2] - 1, 1)
        if not steps.any():  # A window has one timestamp.
            steps = np.diff(first_times)
        step = float(np.median(steps[steps > 0])) if steps.any() else 0.0
        return cls(True, first_times, last_times, step)

    @property
    def durations(self) -> Floats:
        """The monitored time that each window stands for: until the next one, except for a gap."""
        lengths = self.last_times + self.step - self.first_times
        intervals = np.append(np.diff(self.first_times), lengths[-1])
        return np.where(
            intervals - lengths > max(_MAX_COUNTED_GAP_S, self.step), lengths, intervals
        )

    def find_windows(self, starts: Floats, ends: Floats) -> list[range]:
        """Return the indices of the windows that overlap each interval [start, end)."""
        # The margin keeps rounding from extending a window into an interval that it only touches.
        window_ends = np.maximum.accumulate(self.last_times + 0.999 * self.step)
        first_indices = np.searchsorted(window_ends, starts, "left")
        end_indices = np.searchsorted(self.first_times, ends, "left")
        return list(map(range, first_indices.tolist(), end_indices.tolist(), strict=True))

    def serialize_time(self, time: float) -> str | int:
        """Return an ISO timestamp, or a window index."""
        if not self.has_dates:
            return round(time)
        timestamp = np.datetime64(round(time * 1e6), "us")
        return str(np.datetime_as_string(timestamp, "us" if time % 1 else "s"))
