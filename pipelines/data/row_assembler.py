"""Assembles rows from samples that arrive per tag, by the rules used for historian exports.

Timestamped samples are resampled to a time grid. Other samples are grouped into scans: a scan ends
when every channel has reported, or when one reports twice. In both modes a slower channel holds its
last value, and a channel with a regular interval becomes NaN when it stops reporting.
"""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipelines.angles import wrap_angles
from pipelines.arrays import Bools, Floats, Ints
from pipelines.data.held_values import HeldValues
from pipelines.data.reorder_buffer import (
    CLOCK_STEP_ROWS,
    HOLE_PERIODS,
    MAX_REORDER_DISTANCE,
    REORDER_TIMEOUT_S,
)
from pipelines.data.sentinel_values import SENTINEL_VALUES, find_sentinels
from pipelines.data.stream_windowing import RowBatch
from pipelines.data.tag_samples import TagSamples
from pipelines.data.windowing import GAP_PERIODS

_MAX_PENDING_ROWS = 2048
_INTERVAL_SAMPLE_COUNT = 7


@dataclass
class _PendingRow:
    """An incomplete row or, if channels arrive as arrays, a block of rows."""

    sums: Floats
    counts: Ints
    channel_mask: Bools
    time_us: int | None
    opened_at: float
    updated_at: float
    group: str | None = None


class RowAssembler:
    def __init__(
        self,
        channel_count: int,
        period_s: float | None,
        resample: bool,
        max_hold_s: float,
        is_optional: Bools | None = None,
        angle_periods: Mapping[int, float | None] | None = None,
    ) -> None:
        """With `resample` and `period_s`, complete rows are also resampled to the grid.

        No row waits for a channel that `is_optional` until that channel has reported.
        `angle_periods` has the period of each circular channel, by index.
        """
        self._is_awaited = np.ones(channel_count, bool) if is_optional is None else ~is_optional
        self._angle_periods = {
            index: period for index, period in (angle_periods or {}).items() if period
        }
        self._channel_count, self._resample = channel_count, resample and period_s is not None
        self._period_us = max(1, round(period_s * 1e6)) if period_s else 0
        self._max_hold_steps = max_hold_s / period_s if period_s else 0
        self.held_values = HeldValues(channel_count)
        self._completed_rows: list[RowBatch] = []
        self._stopped_rows: list[Floats] = []
        self._complete_row_count = 0
        """The number of consecutive rows that arrived complete."""
        self.is_stopped = False
        """The running flag's state at the last completed row."""
        self.group: str | None = None
        self.late_sample_count = 0
        """The number of samples dropped because their row was complete. The caller resets it."""
        self.clock_step_count = 0
        self._last_completed_step = -1
        self._starts_segment = True
        self._pending_rows: dict[int, _PendingRow] = {}
        self._pending_flags: dict[int, bool] = {}
        self._reset_grid()

    def _reset_grid(self) -> None:
        self._origin_us: int | None = None
        self._newest_us = np.zeros(self._channel_count, np.int64)
        self._settled_steps = np.full(self._channel_count, -1)
        """Per channel, the last grid step that its newest sample has passed."""
        self._samples_per_step = np.zeros(self._channel_count, int)
        """Per channel, the number of samples to average, or 0 unless it is faster than the grid."""
        self._intervals_us = defaultdict[int, deque[int]](
            lambda: deque(maxlen=_INTERVAL_SAMPLE_COUNT)
        )
        self._past_samples: list[TagSamples] = []
        """Either late, or the first samples after a clock step."""
        self._last_flag_step = -_MAX_PENDING_ROWS

    @property
    def waiting_row_count(self) -> int:
        return len(self._past_samples) + sum(len(row.sums) for row in self._pending_rows.values())

    def uses_grid(self, samples: TagSamples, from_tags: bool) -> bool:
        """Return whether `samples` are resampled. `from_tags` is true if each has its own entry."""
        is_row = not (from_tags or self._resample) and bool(samples.channel_mask.all())
        return samples.time_us is not None and bool(self._period_us) and not is_row

    def add_samples(self, samples: TagSamples, now: float, *, from_tags: bool = False) -> None:
        if not samples.channel_mask.any():
            self._add_flag(samples)
        elif self.uses_grid(samples, from_tags):
            for row in range(len(samples.x)):
                self._add_to_grid(samples.select_rows(slice(row, row + 1)), now)
        elif samples.channel_mask.all():
            self._add_complete_rows(samples)
        elif samples.time_us is None:
            self._add_to_scan(samples, now)
        else:
            for row in range(len(samples.x)):
                self._add_to_scan(samples.select_rows(slice(row, row + 1)), now)

    def end_segment(self) -> None:
        """Complete all pending rows, and mark the next row as the start of a segment."""
        self._complete_all_rows()
        self._starts_segment = True

    def pop_completed_rows(self, now: float) -> list[RowBatch]:
        """Return the rows completed since the last call, including those timed out at `now`."""
        if self._origin_us is not None and self._pending_rows:
            cutoff, settled_step = now - REORDER_TIMEOUT_S, self._get_settled_step()
            expired_steps = [
                step
                for step, row in self._pending_rows.items()
                if row.opened_at < cutoff - self._period_us / 1e6
                or (step <= settled_step and row.updated_at < cutoff)
            ]
            self._complete_rows(max(expired_steps, default=-1))
            self._complete_full_rows(settled_step)
        completed_rows, self._completed_rows = self._completed_rows, []
        return completed_rows

    def pop_stopped_rows(self) -> list[Floats]:
        """Return the rows that were completed since the last call while the machine was stopped."""
        stopped_rows, self._stopped_rows = self._stopped_rows, []
        return stopped_rows

    def export_state(self) -> dict[str, Any]:
        """Return the JSON-serializable state for `restore_state`. Spools store these keys."""
        return self.held_values.export_state() | {
            "grid": [self._origin_us, self._last_completed_step, self._starts_segment],
            "newest": self._newest_us.tolist() if self._origin_us else [],
            "open": [
                [
                    step,
                    row.sums.tolist(),
                    row.counts.tolist(),
                    row.channel_mask.tolist(),
                    row.time_us,
                    row.group,
                ]
                for step, row in self._pending_rows.items()
            ],
            "intervals": [
                [channel, list(values)] for channel, values in self._intervals_us.items()
            ],
            "past": [samples.to_json() for samples in self._past_samples],
            "flags": [list(self._pending_flags.items()), self._last_flag_step],
            "complete": self._complete_row_count,
        }

    def restore_state(self, state: dict[str, Any], now: float) -> None:
        self._origin_us, self._last_completed_step, self._starts_segment = state["grid"]
        self._newest_us[: len(state["newest"])] = state["newest"]
        self.held_values.restore_state(state)
        for step, sums, counts, channel_mask, time_us, *group in state["open"]:
            self._pending_rows[step] = _PendingRow(
                np.array(sums), np.array(counts), np.array(channel_mask), time_us, now, now, *group
            )
        for channel, intervals_us in state.get("intervals", []):
            self._intervals_us[channel].extend(intervals_us)
        self._past_samples = [TagSamples.from_json(fields) for fields in state.get("past", [])]
        flags, self._last_flag_step = state.get("flags", ([], self._last_flag_step))
        self._pending_flags, self._complete_row_count = dict(flags), state.get("complete", 0)

    def _add_complete_rows(self, samples: TagSamples) -> None:
        self._complete_all_rows()
        if self._origin_us is not None:
            self._drop_past_samples(samples.channel_mask)
            self._reset_grid()
        self._last_completed_step = max(self._last_completed_step, 0)
        self._complete_row_count += len(samples.x)
        # If complete rows are the rule, a key that a later row omits is missing, not unchanged.
        self.held_values.values[:] = samples.x[-1] if self._complete_row_count == 1 else np.nan
        self._starts_segment |= samples.starts_segment
        self._set_state(samples.stopped, samples.group)
        self._emit_rows(samples.x, samples.time_us)

    def _add_flag(self, samples: TagSamples) -> None:
        """Apply the running flag of `samples` from its grid step on or, with no grid, now."""
        if samples.time_us is None or self._origin_us is None:
            if samples.stopped != self.is_stopped and self._origin_us is not None:
                self._complete_all_rows()
            self._set_state(samples.stopped, samples.group)
            return
        for time_us in samples.time_us.tolist():
            self._queue_flag(self._get_step(time_us, self._period_us), samples.stopped)

    def _queue_flag(self, step: int, stopped: bool | None) -> None:
        if stopped is None:
            return
        if step > self._last_completed_step:
            self._pending_flags[step] = stopped
        elif step >= self._last_flag_step or not self._pending_flags:
            self._set_state(stopped, None)
        self._last_flag_step = max(self._last_flag_step, step)
        if len(self._pending_flags) > _MAX_PENDING_ROWS:
            self._complete_rows(oldest_step := min(self._pending_flags))
            self._apply_flags(oldest_step)

    def _apply_flags(self, last_step: float) -> None:
        for step in sorted(step for step in self._pending_flags if step <= last_step):
            self._set_state(self._pending_flags.pop(step), None)

    def _set_state(self, stopped: bool | None, group: str | None) -> None:
        if stopped is not None and stopped != self.is_stopped:
            self.is_stopped, self._starts_segment = stopped, True
        if group is not None and group != self.group:
            self.group, self._starts_segment = group, True

    def _add_to_scan(self, samples: TagSamples, now: float) -> None:
        row = self._pending_rows.get(self._last_completed_step + 1)
        if row and (
            len(row.sums) != len(samples.x) or (row.channel_mask & samples.channel_mask).any()
        ):
            self._complete_all_rows()
        self._starts_segment |= samples.starts_segment
        self._set_state(samples.stopped, None)
        time_us = None if samples.time_us is None else int(samples.time_us[0])
        row = self._accumulate_samples(self._last_completed_step + 1, samples, time_us, now)
        if row.channel_mask[self._is_awaited].all() or self.held_values.is_report_by_exception:
            self._complete_all_rows()

    def _add_to_grid(self, samples: TagSamples, now: float) -> None:
        """Add `samples`, which have one row."""
        assert samples.time_us is not None
        time_us, channel_mask = int(samples.time_us[0]), samples.channel_mask
        if self._origin_us is None:
            self._complete_all_rows()
            # A new stream leaves room for earlier samples that are still to arrive.
            first_step = self._last_completed_step + 1 or MAX_REORDER_DISTANCE
            self._origin_us = time_us - first_step * self._period_us
        newest_us = int(self._newest_us[channel_mask].max())
        interval_us = time_us - (newest_us or time_us)
        typical_interval_us = self._measure_interval(channel_mask, interval_us)
        step = self._get_step(time_us, typical_interval_us)
        is_newest = not newest_us or interval_us > 0
        if is_newest:
            self._drop_past_samples(channel_mask)
            self._newest_us[channel_mask] = time_us
            next_us = time_us + (typical_interval_us if newest_us else 0)
            self._settled_steps[channel_mask] = self._get_step(next_us, typical_interval_us) - 1
        elif not self._has_room(step, channel_mask, -interval_us / typical_interval_us):
            self._add_past_sample(samples, interval_us < 0, now)
            return
        self._queue_flag(step, samples.stopped)
        if step > self._last_completed_step:
            self._accumulate_samples(step, samples, self._origin_us + step * self._period_us, now)
        else:  # Its row is complete, but later rows hold its value.
            self.late_sample_count += 1
            self.held_values.record_report(step, samples.x[0], channel_mask)
        settled_step = self._get_settled_step()
        if settled_step - MAX_REORDER_DISTANCE > self._last_completed_step:
            settled_steps = sorted(step for step in self._pending_rows if step <= settled_step)
            for overdue_step in settled_steps[:-MAX_REORDER_DISTANCE]:
                self._complete_row(overdue_step)
        self._complete_full_rows(settled_step)
        if len(self._pending_rows) > _MAX_PENDING_ROWS:
            self._complete_rows(sorted(self._pending_rows)[_MAX_PENDING_ROWS // 8])

    def _measure_interval(self, channel_mask: Bools, interval_us: int) -> int:
        """Return the channels' typical interval, up to the period, after adding `interval_us`."""
        intervals_us = self._intervals_us[int(channel_mask.argmax())]
        if interval_us:
            intervals_us.append(min(abs(interval_us), self._period_us))
        typical_us = statistics.median_low(intervals_us or [self._period_us])
        is_faster = HOLE_PERIODS * typical_us < self._period_us
        self._samples_per_step[channel_mask] = is_faster * round(self._period_us / typical_us)
        return typical_us

    def _get_settled_step(self) -> int:
        return int(self._settled_steps[self._is_awaited].min())

    def _get_step(self, time_us: int, interval_us: int) -> int:
        """Return the grid step of `time_us`, allowing it to be early by half of `interval_us`."""
        assert self._origin_us is not None
        return (time_us - self._origin_us + interval_us // 2) // self._period_us

    def _has_room(self, step: int, channel_mask: Bools, age_intervals: float) -> bool:
        """Return whether `step` can take a sample that is older than its channels' newest."""
        if step <= self._last_completed_step:
            return False
        row = self._pending_rows.get(step)
        if row is None or not row.channel_mask[channel_mask].all():
            return True
        is_averaged = not age_intervals or self._samples_per_step[channel_mask].all()
        return bool(is_averaged) and age_intervals <= MAX_REORDER_DISTANCE

    def _add_past_sample(self, samples: TagSamples, is_earlier: bool, now: float) -> None:
        channel_mask = samples.channel_mask
        count = 1 + sum((past.channel_mask & channel_mask).any() for past in self._past_samples)
        if count == 1 and not is_earlier:
            self.late_sample_count += 1
            return
        self._past_samples.append(samples)
        if count >= CLOCK_STEP_ROWS:
            past_samples = self._past_samples
            self.end_segment()
            self._reset_grid()
            self._last_completed_step = -1
            self.held_values.clear_reports()
            self.clock_step_count += 1
            for past in past_samples:
                self._add_to_grid(past, now)

    def _drop_past_samples(self, channel_mask: Bools) -> None:
        kept = [past for past in self._past_samples if not (past.channel_mask & channel_mask).any()]
        self.late_sample_count += len(self._past_samples) - len(kept)
        self._past_samples = kept

    def _accumulate_samples(
        self, step: int, samples: TagSamples, time_us: int | None, now: float
    ) -> _PendingRow:
        x, self._complete_row_count = samples.x, 0
        if (row := self._pending_rows.get(step)) is None:
            zeros = np.zeros(x.shape), np.zeros(x.shape, int), np.zeros(self._channel_count, bool)
            row = self._pending_rows[step] = _PendingRow(*zeros, time_us, now, now)
        is_valid = np.isfinite(x)
        # Exclude sentinel values here, because they are undetectable after averaging.
        if len(x) == 1 and (x <= max(SENTINEL_VALUES)).any():
            pairs = np.column_stack([x[0], self.held_values.values])
            is_valid[0] &= [not find_sentinels(pair)[0] for pair in pairs]
        for channel, period in self._angle_periods.items():
            if row.counts[0, channel]:
                x, mean = x.copy(), row.sums[0, channel] / row.counts[0, channel]
                x[:, channel] = wrap_angles(x[:, channel], mean, period)
        self._is_awaited |= samples.channel_mask
        np.add(row.sums, x, out=row.sums, where=is_valid)
        row.counts += is_valid
        row.channel_mask |= samples.channel_mask
        row.updated_at, row.group = now, samples.group or row.group
        return row

    def _complete_full_rows(self, settled_step: int) -> None:
        """Complete the next rows, as long as no sample can be missing from them."""
        while (
            (step := self._last_completed_step + 1) <= settled_step
            and (row := self._pending_rows.get(step))
            and row.channel_mask[self._is_awaited].all()
            and (row.counts[0] >= self._samples_per_step).all()
            and (step in self._pending_flags or step > self._last_flag_step + 1)
        ):
            self._complete_row(step)

    def _complete_all_rows(self) -> None:
        self._complete_rows(math.inf)
        self._apply_flags(math.inf)

    def _complete_rows(self, last_step: float) -> None:
        for step in sorted(step for step in self._pending_rows if step <= last_step):
            self._complete_row(step)

    def _complete_row(self, step: int) -> None:
        row = self._pending_rows.pop(step)
        if step > self._last_completed_step + 1 and row.time_us is not None:
            self._fill_missing_steps(step, row.time_us)
        x = np.where(row.counts, row.sums / np.maximum(row.counts, 1), np.nan)
        self.held_values.record_report(step, x[-1], row.channel_mask)
        if len(x) == 1 and not row.channel_mask.all():
            x[0] = self.held_values.get_values(step)
        self._apply_flags(step)
        self._set_state(None, row.group)
        self._emit_rows(x, row.time_us)
        self._last_completed_step = step

    def _fill_missing_steps(self, step: int, time_us: int) -> None:
        """Emit held values for the empty steps before `step` or, after a gap, start a segment."""
        max_steps = 0 if self.held_values.has_regular_channel() else self._max_hold_steps
        gap_steps = step - self._last_completed_step
        is_interrupted = self._starts_segment and not self.is_stopped
        if (
            is_interrupted
            or self._last_completed_step < 0
            or gap_steps > max(GAP_PERIODS, max_steps)
        ):
            self._starts_segment = True
            return
        for empty_step in range(self._last_completed_step + 1, step):
            self._apply_flags(empty_step)
            self._emit_rows(
                self.held_values.get_values(empty_step)[None],
                time_us - (step - empty_step) * self._period_us,
            )

    def _emit_rows(self, x: Floats, time_us: Ints | int | None) -> None:
        if self.is_stopped:
            self._stopped_rows.append(x)
            return
        time = None if time_us is None else np.atleast_1d(time_us)
        self._completed_rows.append(
            RowBatch.from_values(x, time, starts_segment=self._starts_segment)
        )
        self._starts_segment = False
