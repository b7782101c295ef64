"""Adds up the CPU time of the threads that read sources, so that it is not taken for a failure."""

import contextlib
import threading
import time
from collections.abc import Generator


class ThreadGroup:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._start_times_s: dict[int, float] = {}
        """By the id of a member's CPU clock, its reading when the thread joined."""
        self._former_cpu_s = 0.0

    @contextlib.contextmanager
    def include_thread(self) -> Generator[None]:
        """Count the calling thread's CPU time during the block, or the decorated function."""
        clock_id = time.pthread_getcpuclockid(threading.get_ident())
        with self._lock:
            self._start_times_s[clock_id] = time.thread_time()
        try:
            yield
        finally:
            with self._lock:
                self._former_cpu_s += time.thread_time() - self._start_times_s.pop(clock_id)

    def read_cpu_s(self) -> float:
        with self._lock:
            return self._former_cpu_s + sum(
                time.clock_gettime(clock_id) - start_s
                for clock_id, start_s in self._start_times_s.items()
            )


SOURCE_THREADS = ThreadGroup()
