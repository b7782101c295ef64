"""A lock that accounts for its holders' wall time, CPU time and wait for a core."""

import contextlib
import math
import os
import threading
import time
import weakref
from typing import NamedTuple


class ThreadTimes(NamedTuple):
    wall_s: float = 0.0
    cpu_s: float = 0.0
    wait_s: float = 0.0
    """The time for which the thread was runnable, but waited for a core."""

    def add_interval(self, start: ThreadTimes, end: ThreadTimes) -> ThreadTimes:
        return ThreadTimes(*(total + b - a for total, a, b in zip(self, start, end, strict=True)))


class ThreadClock:
    """Times the thread that created it. Without Linux's scheduler statistics, `wait_s` is NaN."""

    def __init__(self) -> None:
        self._thread_id, self._descriptor = threading.get_ident(), -1
        with contextlib.suppress(OSError):
            self._descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)

    def read_times(self) -> ThreadTimes:
        """Return the cumulative times. Another thread gets a `cpu_s` up to a kernel tick old."""
        cpu_ns, wait_ns = 0.0, math.nan
        with contextlib.suppress(OSError):
            cpu_ns, wait_ns, _ = map(float, os.pread(self._descriptor, 96, 0).split())
        is_own_thread = threading.get_ident() == self._thread_id
        cpu_s = time.thread_time() if is_own_thread else cpu_ns / 1e9
        return ThreadTimes(time.monotonic(), cpu_s, wait_ns / 1e9)


class _ThreadLocalClock(threading.local):
    def __init__(self) -> None:
        self.clock = ThreadClock()


_current_thread = _ThreadLocalClock()


class TimedLock:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._state: tuple[ThreadTimes, tuple[ThreadClock, ThreadTimes] | None] = (
            ThreadTimes(),
            None,
        )
        """The totals of the completed holds; the current holder's clock, and its start."""

    def __enter__(self) -> None:
        clock = _current_thread.clock
        self._lock.acquire()
        self._state = self._state[0], (clock, clock.read_times())

    def __exit__(self, *_: object) -> None:
        self._state = self.read_totals(), None
        self._lock.release()

    def read_totals(self) -> ThreadTimes:
        """Return the total times for which the lock was held, including the current hold."""
        totals, hold = self._state
        if hold is None:
            return totals
        clock, start = hold
        return totals.add_interval(
            start, ThreadTimes(*map(max, start, clock.read_times(), strict=True))
        )
