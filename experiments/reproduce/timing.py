"""CPU time measurement for the papers' training and inference cost tables."""

import time
from collections.abc import Callable

_MIN_DURATION_S = 1e-6


def measure_cpu_time[Result](
    function: Callable[[], Result], clock: Callable[[], float] = time.thread_time
) -> tuple[Result, float]:
    """Return `function()` and the seconds that it took by `clock`.

    The duration is at least one microsecond, so that a caller can divide by it.
    """
    start = clock()
    return function(), max(clock() - start, _MIN_DURATION_S)
