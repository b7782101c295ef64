"""Deduplicates, orders and assembles the samples of a message source. The clock is an argument."""

import time
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fognode.sources.mqtt_payload_parser import PayloadParser, RowGroup
from fognode.sources.recent_keys import RecentKeys
from fognode.sources.row_counts import DropReason
from pipelines.arrays import Bools, Floats
from pipelines.data.audit import overrides
from pipelines.data.dataset import ReadOptions
from pipelines.data.reorder_buffer import CLOCK_STEP_ROWS, ReorderBuffer
from pipelines.data.row_assembler import RowAssembler
from pipelines.data.stream_windowing import RowBatch
from pipelines.data.tag_samples import TagSamples
from pipelines.errors import InputError

_RATE_TOLERANCE = 1.8
_MAX_SHARED_TIMESTAMPS = 3


@dataclass(frozen=True)
class StreamSettings:
    channels: tuple[str, ...]
    steps: int
    read_options: ReadOptions
    period_s: float | None
    """The expected interval between rows."""
    silence_s: float
    stamps_on_arrival: bool = False
    """If true, a row without a timestamp gets the time of its arrival, and all are resampled."""


@dataclass
class _TimestampRun:
    """The latest timestamp of a channel, with its first row."""

    time_us: int = 0
    x: bytes = b""
    is_shared: bool = False
    shared_count: int = 0
    """The number of consecutive time steps that had different rows."""


@dataclass
class SequencedRows:
    rows: list[RowBatch] = field(default_factory=list)
    stopped_rows: list[Floats] = field(default_factory=list)
    dropped_counts: Counter[str] = field(default_factory=Counter)
    """By `DropReason`."""
    has_new_values: bool = False
    """Whether a usable value of the running machine has arrived."""
    confirms_stop: bool = False
    """Whether the publisher has shown that it is alive, while the machine is stopped."""
    silence_hint: str = ""
    """Why the latest samples were not usable."""


class RowSequencer:
    def __init__(self, settings: StreamSettings, parser: PayloadParser, now: float) -> None:
        self._settings, self._parser = settings, parser
        read_options, channels = settings.read_options, settings.channels
        self._resample = settings.stamps_on_arrival or bool(read_options.period_s)
        self._assembler = RowAssembler(
            len(channels),
            settings.period_s,
            self._resample,
            max_hold_s=settings.silence_s,
            is_optional=parser.is_optional,
            angle_periods=overrides.parse_angle_columns(read_options, channels),
        )
        self.held_values = self._assembler.held_values
        self._reorder_buffer = ReorderBuffer(settings.period_s)
        self.seen_rows = RecentKeys()
        self._clock_step_count = 0
        self.is_stopped = False
        """The running flag's latest state, which is ahead of the assembler's."""
        self._has_flag_in_rows = False
        self._last_row_at = now
        self._timestamp_runs: dict[int, _TimestampRun] = {}
        self._array_times_us: dict[int, int] = {}
        self._output = SequencedRows()

    @property
    def waiting_row_count(self) -> int:
        return self._assembler.waiting_row_count + self._reorder_buffer.waiting_row_count

    def check_row_group(self, row_group: RowGroup) -> None:
        """Raise `InputError` if `row_group` must not be added."""
        samples, period_s = row_group.samples, self._settings.period_s
        if period_s is None:
            return
        if len(samples.x) > 1 and self._assembler.uses_grid(samples, row_group.from_tags):
            assert samples.time_us is not None
            # Resampling fills in every interval that is shorter than `silence_s`.
            intervals_s = np.diff(samples.time_us) / 1e6
            filled_s = intervals_s[intervals_s <= self._settings.silence_s].sum()
            self._parser.check_row_count(filled_s / period_s)
        if samples.time_us is not None and samples.channel_mask.any() and not self._resample:
            self._check_rows_per_timestamp(samples, period_s)
        if (time_us := row_group.array_time_us) is not None and len(samples.x) > 1:
            key = int(samples.channel_mask.argmax())
            period_count = (time_us - self._array_times_us.get(key, time_us)) / 1e6 / period_s
            self._array_times_us[key] = time_us
            if 1 / _RATE_TOLERANCE < period_count < _RATE_TOLERANCE:
                raise InputError(
                    f"it has {len(samples.x)} values for one time step. "
                    f"{self._parser.format_element_hint(key)}"
                )

    def _check_rows_per_timestamp(self, samples: TagSamples, period_s: float) -> None:
        """Raise `InputError` while each time step has several different rows.

        That is the only trace of two machines that a key unknown to the parser tells apart.
        """
        assert samples.time_us is not None
        run = self._timestamp_runs.setdefault(int(samples.channel_mask.argmax()), _TimestampRun())
        for time_us, x in zip(samples.time_us.tolist(), map(bytes, samples.x), strict=True):
            if time_us != run.time_us:
                is_next_step = 0 < time_us - run.time_us < _RATE_TOLERANCE * period_s * 1e6
                run.shared_count *= is_next_step and run.is_shared
                run.time_us, run.x, run.is_shared = time_us, x, False
            elif x != run.x and not run.is_shared:
                run.is_shared, run.shared_count = True, run.shared_count + 1
        if run.shared_count >= _MAX_SHARED_TIMESTAMPS:
            raise InputError(
                "each timestamp has several different rows. If they are of different machines, "
                "select one under `tags`, as in 'MACHINE.CHANNEL'. Otherwise add `period_s` to "
                "average them"
            )

    def seed_values(self, samples: TagSamples, now: float) -> None:
        """Use `samples`, which are old, only as the initial values and state."""
        self.held_values.seed_values(samples.x[-1], samples.channel_mask)
        # A retained row's own flag is as old as the row. A flag's own topic holds its state.
        if samples.stopped is not None and not samples.channel_mask.all():
            self.is_stopped = samples.stopped
            no_channels = np.zeros_like(samples.channel_mask)
            self._add_flag(replace(samples, channel_mask=no_channels, time_us=None), now)

    def add_row_group(self, row_group: RowGroup, now: float, *, is_new_message: bool) -> None:
        """`is_new_message` is false if the message repeats an earlier one byte for byte."""
        samples = self._drop_duplicate_rows(self._resolve_flag(row_group))
        if len(samples.x) and samples.stopped is not None:
            self.is_stopped = samples.stopped
        # A gateway may repeat a stopped machine's last samples in messages that are new.
        self._output.confirms_stop |= self.is_stopped and (is_new_message or len(samples.x) > 0)
        if not len(samples.x):
            self._output.silence_hint = "it only repeats earlier messages"
            return
        if not samples.channel_mask.any():
            self._add_flag(samples, now)
            return
        samples = self._mark_segment(samples, row_group.from_arrays, now)
        late_count = self._assembler.late_sample_count
        self._route_samples(samples, row_group.from_tags, now)
        self._forget_previous_clock(samples)
        if self._assembler.late_sample_count > late_count and len(samples.x) == 1:
            self._output.silence_hint = "its timestamps do not advance"
        elif not np.isfinite(samples.x).any():
            self._output.silence_hint = "its values are missing, or have a bad quality"
        elif not self.is_stopped:
            self._output.has_new_values = True

    def end_segment(self, now: float) -> None:
        self._reorder_buffer.flush()
        self._assemble_released(now)
        self._assembler.end_segment()

    def invalidate_values(self, channel_mask: Bools, has_flag: bool, now: float) -> None:
        """End the segment, and stop holding the values in `channel_mask`."""
        self.end_segment(now)
        self.held_values.values[channel_mask] = np.nan
        if has_flag:
            self.is_stopped = self._assembler.is_stopped = False

    def pop_rows(self, now: float) -> SequencedRows:
        """Return the output since the last call, including the rows that time out at `now`."""
        self._assemble_released(now)
        output, self._output = self._output, SequencedRows()
        assembler, reorder_buffer = self._assembler, self._reorder_buffer
        output.rows = assembler.pop_completed_rows(now)
        output.stopped_rows = assembler.pop_stopped_rows()
        output.dropped_counts += Counter[str](
            {
                DropReason.STOPPED: sum(map(len, output.stopped_rows)),
                DropReason.LATE: assembler.late_sample_count + reorder_buffer.late_row_count,
            }
        )
        assembler.late_sample_count = reorder_buffer.late_row_count = 0
        return output

    def export_state(self) -> dict[str, Any]:
        """Return the JSON-serializable state for `restore_state`. Spools store these keys."""
        return {
            "rows": self._assembler.export_state(),
            "reorder": self._reorder_buffer.export_state(),
            "flag": [self.is_stopped, self._has_flag_in_rows],
            "said": {"stopped": self._assembler.is_stopped, "group": self._assembler.group},
        }

    def restore_state(self, state: dict[str, Any], now: float) -> None:
        self._assembler.restore_state(state["rows"], now)
        self._assembler.is_stopped = state["said"].get("stopped", False)
        self._assembler.group = state["said"].get("group")
        self.is_stopped, self._has_flag_in_rows = state.get(
            "flag", (self._assembler.is_stopped, False)
        )
        if "reorder" in state:
            self._reorder_buffer.restore_state(state["reorder"], now)

    def _resolve_flag(self, row_group: RowGroup) -> TagSamples:
        """Return the samples. As in a file, a row that lacks its usual flag counts as running."""
        samples = row_group.samples
        is_row = bool(samples.channel_mask.all()) and not row_group.from_tags
        if samples.stopped is not None:
            self._has_flag_in_rows = is_row
        elif is_row and self._has_flag_in_rows:
            return replace(samples, stopped=False)
        return samples

    def _drop_duplicate_rows(self, samples: TagSamples) -> TagSamples:
        """Drop rows whose timestamp and values were seen before, as when a publisher retries."""
        if samples.time_us is None:
            return samples
        suffix = samples.channel_mask.tobytes() + bytes([bool(samples.stopped)])
        is_new = [
            self.seen_rows.add_content(time_us.tobytes() + x.tobytes() + suffix)
            for time_us, x in zip(samples.time_us, samples.x, strict=True)
        ]
        if all(is_new):
            return samples
        if samples.channel_mask.any():
            self._output.dropped_counts[DropReason.DUPLICATE] += is_new.count(False)
        return samples.select_rows(np.array(is_new))

    def _forget_previous_clock(self, latest: TagSamples) -> None:
        """After a clock step, a sample that equals one from before the step is no duplicate."""
        step_count = self._assembler.clock_step_count + self._reorder_buffer.clock_step_count
        if step_count != self._clock_step_count:
            keys_per_row = 1 if latest.channel_mask.all() else len(latest.channel_mask) + 1
            key_count = (CLOCK_STEP_ROWS + len(latest.x)) * keys_per_row
            self.seen_rows = RecentKeys(self.seen_rows.to_bytes(key_count))
            self._clock_step_count = step_count

    def _add_flag(self, samples: TagSamples, now: float) -> None:
        if samples.stopped != self._assembler.is_stopped:
            self._reorder_buffer.flush()
            self._assemble_released(now)
        self._assembler.add_samples(samples, now)

    def _mark_segment(self, samples: TagSamples, from_arrays: bool, now: float) -> TagSamples:
        """Return `samples`, after separating them from earlier ones if no timestamp can."""
        is_paused, self._last_row_at = now - self._last_row_at > self._settings.silence_s, now
        if samples.time_us is not None:
            return samples
        if from_arrays and len(samples.x) >= self._settings.steps:
            samples = replace(samples, starts_segment=True)
        elif is_paused:
            self.end_segment(now)
        if self._settings.stamps_on_arrival and len(samples.x) == 1:
            samples = replace(samples, time_us=np.array([time.time_ns() // 1000]))
        return samples

    def _route_samples(self, samples: TagSamples, from_tags: bool, now: float) -> None:
        settings = self._settings
        if self._assembler.uses_grid(samples, from_tags):  # It averages, which hides a sentinel.
            x = overrides.mask_missing_values(samples.x, settings.channels, settings.read_options)
            samples = replace(samples, x=x)
        elif samples.time_us is not None and samples.channel_mask.all() and settings.steps > 1:
            self._reorder_buffer.add_samples(samples, now)
            self._assemble_released(now)
            return
        self._reorder_buffer.flush(None if samples.time_us is None else int(samples.time_us[-1]))
        self._assemble_released(now)
        self._assembler.add_samples(samples, now, from_tags=from_tags)

    def _assemble_released(self, now: float) -> None:
        for samples in self._reorder_buffer.pop_released(now):
            self._assembler.add_samples(samples, now)
