"""Buffers the windows that a source has read and that are not yet in a task."""

import threading
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fognode.sources.row_counts import RECEIVED, DropReason, RowCounts
from fognode.sources.spool import Offsets
from fognode.sources.window_context import WindowContext
from pipelines.arrays import Floats, Windows

_MAX_BYTES = 4 << 20
_MAX_SEGMENTS = 2048


@dataclass(frozen=True)
class BufferSegment:
    """Windows that arrived together. An empty segment only advances the source's offsets."""

    x: Windows
    first_s: Floats
    last_s: Floats
    """The Unix times of each window's first and last steps by the source's clock, or NaN."""
    arrived_at: float
    get_offsets: Callable[[int], Offsets]
    """Returns the source's offsets after a given number of the windows are consumed."""
    get_row_counts: Callable[[int], RowCounts]
    """Returns the segment's received and dropped rows that those offsets cover."""
    file_name: str = ""
    """A batch never mixes files, and does not wait for a file to grow."""
    first_window_index: int = 0
    """The index of `x[0]` among the file's windows."""

    @classmethod
    def from_offsets(cls, offsets: Offsets, row_counts: RowCounts | None = None) -> BufferSegment:
        no_windows, no_times, counts = np.zeros((0, 0, 0)), np.zeros(0), row_counts or Counter()
        return cls(no_windows, no_times, no_times, 0.0, lambda _: offsets, lambda _: counts)


@dataclass(frozen=True)
class BufferHead:
    """The oldest windows of a `WindowBuffer`. Each time array has one entry per window."""

    parts: list[Windows]
    first_s: Floats
    last_s: Floats
    arrived_at: Floats
    origin: str
    """`FILE:INDEX` of the first window, or "" if it is not from a file."""

    def __len__(self) -> int:
        return len(self.last_s)

    def get_windows(self, count: int) -> Windows:
        return (self.parts[0] if len(self.parts) == 1 else np.concatenate(self.parts))[:count]


def to_unix_seconds(timestamps: NDArray[np.datetime64]) -> Floats:
    return np.asarray((timestamps - np.datetime64(0, "us")) / np.timedelta64(1, "s"))


class WindowBuffer:
    """For one producer thread and one consumer thread."""

    def __init__(self, context: WindowContext) -> None:
        self.context = context
        """The latest consumed windows."""
        self._uncommitted_offsets: dict[str, bytes | None] = {}
        self._uncommitted_counts = Counter[str]()
        self._uncommitted_row_count = 0
        self._collected_counts = Counter[str]()
        """The part of the first segment's counts that `_uncommitted_counts` has received."""
        self._is_collected = True
        self._segments: deque[BufferSegment] = deque()
        self._consumed_count = 0
        self._size_bytes = 0
        self._capacity_condition = threading.Condition()

    def has_capacity(self) -> bool:
        return self._size_bytes < _MAX_BYTES and len(self._segments) < _MAX_SEGMENTS

    def wait_for_capacity(self, timeout_s: float) -> bool:
        with self._capacity_condition:
            return self._capacity_condition.wait_for(self.has_capacity, timeout_s)

    def append_segment(self, segment: BufferSegment) -> None:
        with self._capacity_condition:
            self._segments.append(segment)
            self._size_bytes += segment.x.nbytes
            self._uncommitted_row_count += segment.get_row_counts(len(segment.x))[RECEIVED]

    def count_uncommitted_rows(self) -> int:
        """Return the number of appended rows that the spool does not count as received yet."""
        return self._uncommitted_row_count

    def get_latest_time_s(self) -> float:
        with self._capacity_condition:
            times_s = (segment.last_s[-1] for segment in reversed(self._segments) if len(segment.x))
            return float(next(times_s, np.nan))

    def peek_windows(self, max_count: int, *, across_files: bool = False) -> BufferHead | None:
        self.consume_windows(0)
        selections, start = [], self._consumed_count
        with self._capacity_condition:
            for segment in self._segments:
                if count := min(max_count, len(segment.x) - start):
                    selections.append((segment, slice(start, start + count)))
                max_count, start = max_count - count, 0
                if not max_count or (segment.file_name and not across_files):
                    break
        if not selections:
            return None
        first_segment, first_span = selections[0]
        first_index = first_segment.first_window_index + first_span.start
        return BufferHead(
            [segment.x[span] for segment, span in selections],
            np.concatenate([segment.first_s[span] for segment, span in selections]),
            np.concatenate([segment.last_s[span] for segment, span in selections]),
            np.concatenate(
                [
                    np.full(span.stop - span.start, segment.arrived_at)
                    for segment, span in selections
                ]
            ),
            first_segment.file_name and f"{first_segment.file_name}:{first_index}",
        )

    def consume_windows(self, count: int, drop_reason: DropReason | None = None) -> None:
        """Remove the oldest `count` windows: for a task, unless they have a `drop_reason`."""
        with self._capacity_condition:
            while self._segments:
                segment = self._segments[0]
                windows = segment.x[self._consumed_count : self._consumed_count + count]
                if len(windows):
                    self.context.add_windows(windows)
                    self._consumed_count += len(windows)
                    self._is_collected = False
                    count -= len(windows)
                    if drop_reason:
                        self._uncommitted_counts[drop_reason] += len(windows) * windows.shape[2]
                if self._consumed_count < len(segment.x):
                    return
                self._collect_first_segment()
                self._segments.popleft()
                self._consumed_count, self._collected_counts = 0, Counter()
                self._size_bytes -= segment.x.nbytes
                self._capacity_condition.notify()

    def collect_progress(self) -> tuple[Offsets, RowCounts]:
        """Return the offsets and row counts of all windows consumed since `handle_commit`."""
        if not self._is_collected:
            self._collect_first_segment()
        self._uncommitted_offsets |= self.context.collect_offsets()
        return self._uncommitted_offsets, self._uncommitted_counts

    def handle_commit(self) -> None:
        with self._capacity_condition:
            self._uncommitted_row_count -= self._uncommitted_counts[RECEIVED]
        self._uncommitted_offsets, self._uncommitted_counts = {}, Counter()

    def _collect_first_segment(self) -> None:
        segment = self._segments[0]
        counts = segment.get_row_counts(self._consumed_count)
        self._uncommitted_offsets |= segment.get_offsets(self._consumed_count)
        self._uncommitted_counts += counts - self._collected_counts
        self._collected_counts, self._is_collected = counts, True
