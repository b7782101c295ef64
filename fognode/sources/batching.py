"""Batches the windows of a primary source and its standby into tasks. The clock is an argument.

While the primary is healthy, each of its batches is paired with the standby's windows of the same
time, in case the guard finds the primary corrupt. While the primary is silent, the standby's
windows are sent alone, starting at the watermark. Every primary window is batched, however late it
arrives.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from xxhash import xxh3_128_digest

from fognode.sources.row_counts import DropReason
from fognode.sources.window_buffer import BufferHead, WindowBuffer
from pipelines.arrays import Bools, Floats, Windows


@dataclass(frozen=True)
class SourceBatch:
    windows: Windows
    standby: Windows | None
    from_standby: bool
    window_observed_at: Floats
    """The Unix time of each window's last step, or NaN if the source has no timestamps."""
    origin: str
    context: Windows
    """The latest earlier windows of the source that `windows` are from."""
    standby_context: Windows | None
    """The same for `standby`."""

    @property
    def observed_at(self) -> float:
        """The Unix time of the last step, or 0 if the source has no timestamps."""
        return float(np.nan_to_num(self.window_observed_at[-1]))

    def count_rows(self) -> tuple[int, int]:
        """Return the number of rows from the primary source and from the standby."""
        row_count = len(self.windows) * self.windows.shape[2]
        if self.from_standby:
            return 0, row_count
        return row_count, 0 if self.standby is None else row_count

    def compute_digest(self) -> bytes:
        return xxh3_128_digest(np.ascontiguousarray(self.windows).data)

    def build_task_id(self, machine: str, sequence_number: int, digest: bytes) -> str:
        """Return a deterministic id, with the file name and window index if there is a file."""
        parts = machine[:80], self.origin[-80:], f"{sequence_number}-{digest[:4].hex()}"
        return ":".join(filter(None, parts))


@dataclass(frozen=True)
class SourceQueue:
    buffer: WindowBuffer
    batch_size: int
    wait_s: float
    silence_s: float


class Batcher:
    def __init__(
        self, primary: SourceQueue, standby: SourceQueue | None, watermark_s: float = math.nan
    ) -> None:
        self.watermark_s = watermark_s
        """The source timestamp up to which the primary's windows have been batched."""
        self._primary, self._standby = primary, standby
        self._primary_arrived_at = -math.inf
        self._failed_over = False
        self._last_failover_arrival_at: float | None = None
        """When the last untimed failover window arrived. None once the primary recovers."""

    def take_batch(
        self, now: float, primary_silent: bool, standby_silent: bool
    ) -> SourceBatch | None:
        if head := self._primary.buffer.peek_windows(self._primary.batch_size):
            return (
                self._take_primary_batch(head, now, standby_silent)
                if _is_batch_ready(self._primary, head, now)
                else None
            )
        if self._standby is None:
            return None
        if not (primary_silent and self._failed_over):
            self._drop_before_watermark(self._standby)
        self._failed_over = primary_silent
        return self._take_standby_batch(self._standby, now) if primary_silent else None

    def _take_primary_batch(
        self, head: BufferHead, now: float, standby_silent: bool
    ) -> SourceBatch | None:
        count, standby_windows, standby_context = len(head), None, None
        if (standby := self._standby) and (deadline := self._get_pairing_deadline(standby, head)):
            if now < deadline:
                return None
        elif standby:
            matched_windows, more_may_match = self._match_standby_windows(standby, head)
            paired_count = 0 if matched_windows is None else len(matched_windows)
            can_wait = now < head.arrived_at[0] + self._primary.wait_s and not standby_silent
            if paired_count < count and more_may_match and can_wait:
                return None
            if paired_count:
                count, standby_windows = paired_count, matched_windows
                standby_context = standby.buffer.context.windows
                standby.buffer.consume_windows(paired_count)
        self._last_failover_arrival_at = None
        self.watermark_s = float(head.last_s[count - 1])
        self._primary_arrived_at = float(head.arrived_at[count - 1])
        batch = _consume_batch(self._primary.buffer, head, count, from_standby=False)
        return replace(batch, standby=standby_windows, standby_context=standby_context)

    def _get_pairing_deadline(self, standby: SourceQueue, primary_head: BufferHead) -> float | None:
        """Return when a recovered primary's window can be sent unpaired, or None to pair it now.

        Without timestamps, its counterpart is the standby window with the nearest arrival time. If
        none arrives by the deadline, the counterpart was already sent during the failover.
        """
        if self._last_failover_arrival_at is None:
            return None
        delay_s = float(primary_head.arrived_at[0]) - self._last_failover_arrival_at
        deadline, standby_head = (
            self._last_failover_arrival_at + 2 * delay_s,
            standby.buffer.peek_windows(1),
        )
        has_nearer_window = standby_head is not None and standby_head.arrived_at[0] < deadline
        return None if has_nearer_window or delay_s > self._primary.wait_s else deadline

    def _match_standby_windows(
        self, standby: SourceQueue, primary_head: BufferHead
    ) -> tuple[Windows | None, bool]:
        """Return the matches for a prefix of `primary_head`, and whether more may arrive."""
        while standby_head := standby.buffer.peek_windows(len(primary_head), across_files=True):
            count = len(standby_head)
            spans_s = (primary_head.last_s - primary_head.first_s)[:count]
            waited_s = primary_head.arrived_at[0] - standby_head.arrived_at
            if (spans_s > 0).all() and not np.isnan(standby_head.last_s).any():
                stale = (standby_head.last_s < primary_head.first_s[0]) | (
                    waited_s > self._primary.silence_s
                )
                matches = abs(standby_head.last_s - primary_head.last_s[:count]) <= spans_s
            else:  # Without timestamps, windows are paired in arrival order.
                stale = waited_s > self._primary.wait_s + standby.wait_s
                matches = np.ones(count, bool)
            if not stale[0]:
                paired_count = _count_leading_true(matches)
                return standby_head.get_windows(
                    paired_count
                ) if paired_count else None, paired_count == count
            standby.buffer.consume_windows(
                _count_leading_true(stale), DropReason.COVERED_BY_PRIMARY
            )
        return None, True

    def _drop_before_watermark(self, standby: SourceQueue) -> None:
        """Drop standby windows that the primary covered, by timestamp or else arrival time."""
        while head := standby.buffer.peek_windows(1024, across_files=True):
            covered = head.last_s <= self.watermark_s
            untimed = np.isnan(head.last_s) | math.isnan(self.watermark_s)
            stale = head.arrived_at < self._primary_arrived_at - np.where(
                untimed, self._primary.wait_s + standby.wait_s, self._primary.silence_s
            )
            if not (count := _count_leading_true(covered | stale)):
                return
            standby.buffer.consume_windows(count, DropReason.COVERED_BY_PRIMARY)

    def _take_standby_batch(self, standby: SourceQueue, now: float) -> SourceBatch | None:
        # A late file may start before the watermark. The condition exempts a standby whose clock
        # lags, since it never passes the watermark and would lose every window.
        if standby.buffer.get_latest_time_s() > self.watermark_s:
            self._drop_before_watermark(standby)
        head = standby.buffer.peek_windows(standby.batch_size)
        if head is None or not _is_batch_ready(standby, head, now):
            return None
        untimed = np.isnan(head.last_s[-1]) or math.isnan(self.watermark_s)
        self._last_failover_arrival_at = float(head.arrived_at[-1]) if untimed else None
        return _consume_batch(standby.buffer, head, len(head), from_standby=True)


def _is_batch_ready(source_queue: SourceQueue, head: BufferHead, now: float) -> bool:
    return (
        len(head) == source_queue.batch_size
        or bool(head.origin)
        or not source_queue.buffer.has_capacity()
        or bool(now >= head.arrived_at[0] + source_queue.wait_s)
    )


def _count_leading_true(flags: Bools) -> int:
    return len(flags) if flags.all() else int(flags.argmin())


def _consume_batch(
    buffer: WindowBuffer, head: BufferHead, count: int, from_standby: bool
) -> SourceBatch:
    """Return the first `count` windows of `head` as an unpaired batch, and consume them."""
    batch = SourceBatch(
        head.get_windows(count),
        standby=None,
        from_standby=from_standby,
        window_observed_at=head.last_s[:count],
        origin=head.origin,
        context=buffer.context.windows,
        standby_context=None,
    )
    buffer.consume_windows(count)
    return batch
