"""A memory leak: this process's resident memory grows at a constant rate, up to a cap.

The cap protects the host. It ignores the limit of the process's cgroup, so under a lower limit the
leak ends as a real one does: with a restart or an out-of-memory kill.
"""

import mmap
import os
import time

import psutil

from fognode.hazards.lease import Lease

MAX_LEAK_BYTES = 1_000_000_000
MIN_AVAILABLE_FRACTION = 0.25
"""The leak pauses while less than this fraction of the host's memory is available."""
_BLOCK_BYTES = 128 << 10
_STEP_INTERVAL_S = 0.05
_MAX_STEP_S = 0.5
"""Bounds the allocation that follows a pause of the process."""


def leak_memory(lease: Lease, max_bytes: int = MAX_LEAK_BYTES) -> None:
    """Allocate the strength of `lease` in MB/s, up to `max_bytes`. Free it all when it ends."""
    blocks: list[mmap.mmap] = []
    content = os.urandom(_BLOCK_BYTES)
    target_bytes, previous_time = 0.0, time.monotonic()
    while rate_mb_per_s := lease.get_strength():
        now, memory = time.monotonic(), psutil.virtual_memory()
        step_bytes = rate_mb_per_s * 1e6 * min(now - previous_time, _MAX_STEP_S)
        spare_bytes = max(memory.available - MIN_AVAILABLE_FRACTION * memory.total, 0)
        target_bytes = min(target_bytes + min(step_bytes, spare_bytes), max_bytes)
        while (len(blocks) + 1) * _BLOCK_BYTES <= target_bytes:
            blocks.append(mmap.mmap(-1, _BLOCK_BYTES, mmap.MAP_PRIVATE))
            blocks[-1].write(content)
        previous_time = now
        lease.sleep(_STEP_INTERVAL_S)
    for block in blocks:
        block.close()
