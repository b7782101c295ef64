import platform
import subprocess
import sys

import pytest

PROGRAM = """
import ctypes, sys, threading
from fognode.malloc_tuning import limit_malloc_arenas
if sys.argv[1] == "limited":
    limit_malloc_arenas()
barrier = threading.Barrier(4)
threads = [threading.Thread(target=lambda: (bytes(9999), barrier.wait())) for _ in range(4)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
ctypes.CDLL(None).malloc_stats()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has malloc arenas")
def test_limit_malloc_arenas_makes_threads_share_one_arena(monkeypatch):
    monkeypatch.delenv("MALLOC_ARENA_MAX", raising=False)

    def count_arenas(mode):
        command = [sys.executable, "-c", PROGRAM, mode]
        return subprocess.run(command, capture_output=True, check=True).stderr.count(b"Arena")

    assert count_arenas("limited") == 1 < count_arenas("default")
