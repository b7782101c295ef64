"""Two thresholds on a node's trace, which find CPU exhaustion and pauses that MMSLA never saw."""

import numpy as np

from pipelines.arrays import Bools, Floats
from pipelines.guard.diagnoser import NODE_MODES
from pipelines.kinds import Mode
from pipelines.node_trace import TRACE_FEATURES

_RECENT_ROWS = 8
_MIN_OTHER_CPU, _MIN_OTHER_SHARE = 0.4, 2 / 3
"""The CPU time outside inference and sources: in cores, and as a share of the process's."""
_MIN_PAUSE_FEATURE = 0.5
"""Pauses of 9 ms, or a stall of 1.7 times the time for which inference was runnable."""


def compute_recent_medians(traces: Floats) -> dict[str, Floats]:
    """Return each feature's median over the last two seconds of each of `traces`."""
    return dict(zip(TRACE_FEATURES, np.median(traces[:, -_RECENT_ROWS:], 1).T, strict=True))


def find_exhausted_and_paused(medians: dict[str, Floats]) -> tuple[Bools, Bools]:
    """A thread that holds the interpreter lock pauses the others, so exhaustion comes first."""
    other_cpu = medians["other_cpu"] / 2
    is_exhausted = other_cpu > np.maximum(_MIN_OTHER_CPU, _MIN_OTHER_SHARE * medians["cpu"])
    is_paused = np.maximum(medians["pause"], medians["inference_stall"]) > _MIN_PAUSE_FEATURE
    return is_exhausted, is_paused & (other_cpu < _MIN_OTHER_CPU / 2)


def apply_trace_rules(traces: Floats, probabilities: Floats) -> Floats:
    """Return `probabilities`, (traces, `NODE_MODES`), overridden where a threshold is exceeded.

    Pauses delay pongs as loss does, so they exclude it.
    """
    is_exhausted, is_paused = find_exhausted_and_paused(compute_recent_medians(traces))
    result = probabilities.copy()
    for is_found, mode, excluded_mode in (
        (is_exhausted, Mode.CPU_EXHAUSTION, Mode.THROTTLE),
        (is_paused, Mode.THROTTLE, Mode.LOSS),
    ):
        result[is_found, NODE_MODES.index(mode)] = 1
        result[is_found, NODE_MODES.index(excluded_mode)] = 0
    return result
