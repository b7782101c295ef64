"""Holds each channel's last value between its reports, until the value is stale."""

import math
from collections import deque
from typing import Any

import numpy as np

from pipelines.arrays import Bools, Floats
from pipelines.data.tables.resampling import estimate_sampling_interval
from pipelines.data.windowing import GAP_PERIODS

_INTERVAL_SAMPLE_COUNT = 12


class HeldValues:
    def __init__(self, channel_count: int) -> None:
        self.values = np.full(channel_count, np.nan)
        self.is_report_by_exception = False
        """If true, the source reports every change, so that no value becomes stale."""
        self.clear_reports()

    def clear_reports(self) -> None:
        self._report_steps = [deque[int](maxlen=_INTERVAL_SAMPLE_COUNT) for _ in self.values]
        self._hold_steps: dict[int, float] = {}

    def seed_values(self, values: Floats, channel_mask: Bools) -> None:
        """Set the values of the channels in `channel_mask` that have not reported yet."""
        unreported = channel_mask & np.array([not steps for steps in self._report_steps])
        self.values[unreported] = values[unreported]

    def record_report(self, step: int, values: Floats, channel_mask: Bools) -> None:
        self.values[channel_mask] = values[channel_mask]
        for channel in np.flatnonzero(channel_mask).tolist():
            self._report_steps[channel].append(step)
            self._hold_steps.pop(channel, None)

    def get_values(self, step: int) -> Floats:
        """Return the values at `step`, with NaN for a regular channel that stopped reporting."""
        is_stale = [
            bool(steps)
            and step > steps[-1] + 2
            and step >= steps[-1] + self._get_hold_steps(channel)
            for channel, steps in enumerate(self._report_steps)
        ]
        return np.where(is_stale, np.nan, self.values)

    def has_regular_channel(self) -> bool:
        return any(self._get_hold_steps(channel) < math.inf for channel in range(len(self.values)))

    def export_state(self) -> dict[str, Any]:
        """Return the JSON-serializable state for `restore_state`. Spools store these keys."""
        if np.isnan(self.values).all() and not any(self._report_steps):
            return {"held": [], "reported": []}
        return {
            "held": self.values.tolist(),
            "reported": [list(steps) for steps in self._report_steps],
        }

    def restore_state(self, state: dict[str, Any]) -> None:
        self.values[: len(state["held"])] = state["held"]
        for report_steps, steps in zip(self._report_steps, state["reported"], strict=False):
            report_steps.extend(steps)

    def _get_hold_steps(self, channel: int) -> float:
        """Return the number of steps that `channel` holds its value: infinite if irregular."""
        if self.is_report_by_exception:
            return math.inf
        if channel not in self._hold_steps:
            steps = np.array(self._report_steps[channel], int)
            interval = estimate_sampling_interval(np.zeros_like(steps), steps)
            self._hold_steps[channel] = (
                GAP_PERIODS * interval.interval_us if interval and interval.is_regular else math.inf
            )
        return self._hold_steps[channel]
