"""The base class of sources that cannot replay. Rows are spooled first, then cut into windows."""

import time
from collections import Counter
from collections.abc import Sequence

import numpy as np

from fognode.sources.config import format_source_setting
from fognode.sources.connector import SourceConnector, SourceContext
from fognode.sources.row_counts import RECEIVED, DropReason, RowCounts
from fognode.sources.spool import DeadLetter, Offsets, get_row_offset_key
from fognode.sources.window_buffer import BufferSegment, to_unix_seconds
from pipelines.data import windowing
from pipelines.data.stream_windowing import RowBatch, StreamWindower, WindowBatch
from pipelines.errors import InputError

_DEFAULT_SILENCE_S = 30.0
_REFILL_BYTES = 1 << 20
_MAX_DISCARDED_WINDOWS = 3


class SpooledConnector(SourceConnector):
    def __init__(self, context: SourceContext) -> None:
        layout = context.manifest.layout
        self._period_s = context.source.period_s or layout.period_s or layout.step_s
        super().__init__(context, max(_DEFAULT_SILENCE_S, 3 * (self._period_s or 0)))
        self._next_row_index = int.from_bytes(
            context.spool.get_offset(get_row_offset_key(context.role))
        )
        self._windower = StreamWindower(context.manifest.steps, self._next_row_index)
        self._last_window_end_index = self._next_row_index
        self._windowing_error = ""
        """Why incoming rows produce no windows, or ""."""
        self._has_new_rows = True
        self._dropped_counts = Counter[str]()
        """The rows that were dropped since the last `_spool_rows`, by `DropReason`."""

    def refill_buffer(self) -> None:
        while self._has_new_rows and self.buffer.has_capacity():
            self._has_new_rows = False
            if rows := self.context.spool.read_rows(
                self.context.role,
                self._next_row_index,
                self.context.manifest.channels,
                _REFILL_BYTES,
            ):
                self._has_new_rows = True
                self._next_row_index += len(rows)
                first_row_index = self._windower.first_row
                if window_batch := self._windower.add_rows(rows):
                    self._enqueue_windows(window_batch, first_row_index)

    def get_error(self, now: float) -> str:
        return super().get_error(now) or self._windowing_error

    def _count_uncommitted_rows(self) -> int:
        return self.context.spool.count_unconsumed_rows(self.context.role)

    def _count_dropped_rows(self, reason: DropReason, row_count: int = 1) -> None:
        """Count rows that are received and never spooled. The next `_spool_rows` stores that."""
        self._dropped_counts[reason] += row_count

    def _spool_rows(
        self, parts: list[RowBatch], offsets: Offsets, dead_letters: Sequence[DeadLetter] = ()
    ) -> None:
        rows = RowBatch.from_batches(parts) if parts else None
        dropped_counts, self._dropped_counts = self._dropped_counts, Counter()
        role, channels = self.context.role, self.context.manifest.channels
        self.context.spool.add_rows(role, channels, rows, offsets, dead_letters, dropped_counts)
        if rows:
            self._has_new_rows = True
            self.context.wake_worker()

    def _enqueue_windows(self, window_batch: WindowBatch, first_row_index: int) -> None:
        """Buffer the windows that were cut from the rows from `first_row_index`."""
        key, next_row_index = get_row_offset_key(self.context.role), self._windower.first_row
        steps = self.context.manifest.steps

        def count_rows(end_index: int, window_count: int) -> RowCounts:
            row_count = end_index - first_row_index
            remainder_count = row_count - window_count * steps
            return Counter({RECEIVED: row_count, DropReason.INCOMPLETE_WINDOW: remainder_count})

        if len(window_batch.x) and self._check_sampling_rate(window_batch):
            end_indices = [*window_batch.end_rows[:-1].tolist(), next_row_index]
            self.buffer.append_segment(
                BufferSegment(
                    window_batch.x,
                    to_unix_seconds(window_batch.time[:, 0]),
                    to_unix_seconds(window_batch.time[:, -1]),
                    time.monotonic(),
                    lambda window_count: {key: end_indices[window_count - 1].to_bytes(8)},
                    lambda window_count: count_rows(end_indices[window_count - 1], window_count),
                )
            )
            self._last_window_end_index = next_row_index
            return
        counts = count_rows(next_row_index, len(window_batch.x))
        counts[DropReason.WRONG_RATE] = len(window_batch.x) * steps
        self.buffer.append_segment(
            BufferSegment.from_offsets({key: next_row_index.to_bytes(8)}, counts)
        )
        if (
            not self._windowing_error
            and next_row_index - self._last_window_end_index > _MAX_DISCARDED_WINDOWS * steps
        ):
            self._windowing_error = f"{self.name}: no {steps} consecutive rows arrive without a gap"

    def _check_sampling_rate(self, window_batch: WindowBatch) -> bool:
        timestamps = window_batch.time[~np.isnat(window_batch.time).any(axis=1)]
        try:
            if timestamps.size > len(timestamps):
                windowing.measure_step_s(timestamps, self.context.manifest.layout.step_s)
        except InputError as error:
            self._windowing_error = f"{self.name}: {error.message.render(format_source_setting)}"
            return False
        self._windowing_error = ""
        return True
