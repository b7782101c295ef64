"""`History`, the view of a data set that the audit's checks read: one time series per channel."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Self

import numpy as np

from pipelines.arrays import Bools, Floats, Ints, Windows
from pipelines.data.audit.name_hints import NameHint
from pipelines.data.dataset import Dataset
from pipelines.data.windowing import find_value_changes

_MAX_COMPARED_ROWS = 1000
_MAX_COMPARED_CHANNELS = 128


@dataclass(frozen=True)
class History:
    values: Floats
    """Shape (channels, rows), in time order within each machine. The audit writes NaN into it."""
    names: tuple[str, ...]
    steps: int
    is_series_start: Bools
    """True for a row that does not follow the previous one in time on the same machine."""
    is_healthy: Bools
    """True for the training rows of the healthy class, which are the only ones to be removed."""
    machine_slices: tuple[slice, ...]
    step_s: float | None
    """The typical interval between rows, or None if the data has no dates."""

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        window_count, channel_count, steps = dataset.x.shape
        machine = np.zeros(window_count, int) if dataset.machine is None else dataset.machine
        starts_machine = np.append(True, machine[1:] != machine[:-1])
        is_series_start = np.zeros((window_count, steps), bool)
        step_s = None
        if dataset.time is not None and window_count > 1:
            intervals_s = np.diff(dataset.time) / np.timedelta64(1, "s")
            is_series_start[:, 0] = starts_machine | np.append(True, intervals_s < 0)
            step_s = dataset.read_options.step_s or float(np.median(intervals_s)) / steps
        elif dataset.is_contiguous is not None:
            is_series_start[:, 0] = starts_machine | ~dataset.is_contiguous
        else:
            is_series_start[:, 0] = True
        is_healthy = np.ones(window_count, bool)
        if dataset.y is not None:
            is_healthy &= dataset.y == dataset.healthy
        if dataset.held_out is not None:
            is_healthy &= ~dataset.held_out
        edges = np.append(np.flatnonzero(starts_machine), window_count) * steps
        return cls(
            np.array(dataset.x.swapaxes(0, 1), order="C").reshape(channel_count, -1),
            dataset.channels,
            steps,
            is_series_start.ravel(),
            is_healthy.repeat(steps),
            tuple(starmap(slice, pairwise(edges.tolist()))),
            step_s,
        )

    def to_windows(self) -> Windows:
        by_channel = self.values.reshape(len(self.names), -1, self.steps)
        return np.ascontiguousarray(by_channel.swapaxes(0, 1))

    def find_runs(self, is_repeat: Bools) -> tuple[Ints, Ints]:
        """Return the first row and the length of each run of healthy rows.

        `is_repeat` has an entry for each row but the first: true if it equals the previous row.
        """
        is_start = np.append(True, ~is_repeat) | self.is_series_start
        starts = np.flatnonzero(is_start | find_value_changes(self.is_healthy))
        lengths = np.diff(starts, append=len(is_start))
        return starts[self.is_healthy[starts]], lengths[self.is_healthy[starts]]

    def is_machine_state(self, channel: int, rows: Ints, ignored: Collection[int]) -> bool:
        """Return whether the machine is in a distinct state in `rows`, such as idle.

        It is if a channel other than `channel` and `ignored` is beyond its range in the remaining
        rows, or rests at 0. A failure of the sensor `channel` would affect no other channel.
        """
        is_remaining = self.is_healthy.copy()
        is_remaining[rows] = False
        if not is_remaining.any():
            return False
        inside, outside = (
            indices[:: 1 + len(indices) // _MAX_COMPARED_ROWS]
            for indices in (rows, np.flatnonzero(is_remaining))
        )
        nearest = np.argsort(abs(np.arange(len(self.names)) - channel))[1:_MAX_COMPARED_CHANNELS]
        resting_count = int(self.values[channel, rows[0]] == 0)
        for other in set(nearest.tolist()).difference(ignored):
            during, otherwise = (drop_nan(self.values[other, part]) for part in (inside, outside))
            if len(during) < len(inside) / 2 or not len(otherwise):
                continue
            low, high = np.quantile(otherwise.astype(float), [0.005, 0.995])
            if abs(np.median(during) - (low + high) / 2) > 0.65 * (high - low):
                return True
            if np.mean(during == 0) >= 0.9 and np.mean(otherwise == 0) < 0.7:
                resting_count += 2 if NameHint.RESTS_AT_ZERO.matches(self.names[other]) else 1
        return resting_count >= 2


def drop_nan(values: Floats) -> Floats:
    return values[~np.isnan(values)]


def compute_increments(values: Floats, is_series_start: Bools) -> Floats:
    """Return the differences between consecutive readings of each series, skipping NaN."""
    is_reading = ~np.isnan(values)
    series = is_series_start.cumsum()[is_reading]
    return np.diff(values[is_reading].astype(float))[series[1:] == series[:-1]]
