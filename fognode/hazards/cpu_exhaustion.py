"""CPU exhaustion: busy threads compete with this process's other threads for one core.

Confining the process makes the slowdown independent of the host's core count, and caps the load
that the hazard adds at one core.
"""

import contextlib
import hashlib
import os
import threading

import psutil

from fognode.hazards.lease import Lease

_POLL_INTERVAL_S = 0.05
_HASH_ITERATIONS = 5000
"""About 2 ms of work, during which the GIL is released."""


def exhaust_cpu(lease: Lease) -> None:
    """Run as many busy threads as the strength of `lease`, until it ends or changes."""
    thread_count, allowed_cores = lease.get_strength(), os.sched_getaffinity(0)
    stop = threading.Event()
    threads = [
        threading.Thread(target=_run_busy_loop, args=(stop,), daemon=True)
        for _ in range(int(thread_count))
    ]
    try:
        set_process_affinity({sorted(allowed_cores)[os.getpid() % len(allowed_cores)]})
        for thread in threads:
            thread.start()
        while thread_count and lease.get_strength() == thread_count:
            lease.sleep(_POLL_INTERVAL_S)
    finally:
        stop.set()
        set_process_affinity(allowed_cores)


def set_process_affinity(cores: set[int]) -> None:
    """Set the affinity of every thread of this process and of its descendants, which inherit it."""
    process = psutil.Process()
    # The second pass covers a thread that started during the first.
    for _ in range(2):
        for member in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                for thread in member.threads():
                    with contextlib.suppress(ProcessLookupError):
                        os.sched_setaffinity(thread.id, cores)


def _run_busy_loop(stop: threading.Event) -> None:
    while not stop.is_set():
        hashlib.pbkdf2_hmac("sha256", b"", b"", _HASH_ITERATIONS)
