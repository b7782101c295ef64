"""Tunes glibc's allocator, whose defaults waste memory on a gateway and CPU time on a Pi."""

import ctypes
import os
import platform
import threading
import time

TRIM_INTERVAL_S = 2.0

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def limit_malloc_arenas() -> None:
    """Limit this process and its children to one arena. Call it before any thread starts.

    By default new threads get separate arenas, each of which retains its peak allocation. Every
    reconnection starts new threads, so an unreliable link would grow one arena after another.
    """
    if _GLIBC:
        os.environ["MALLOC_ARENA_MAX"] = "1"
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def set_malloc_thresholds() -> None:
    """Reuse freed memory, since mapping a new task buffer costs more than filling it.

    A background thread returns unused memory to the kernel every `TRIM_INTERVAL_S`.
    """

    def run_trim_loop(libc: ctypes.CDLL) -> None:
        while True:
            time.sleep(TRIM_INTERVAL_S)
            libc.malloc_trim(0)

    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        threading.Thread(target=run_trim_loop, args=(_GLIBC,), name="trim", daemon=True).start()
