"""What is measured about a node, four times per second. NaN means that a value is missing.

An observation is a `RuntimeSample` followed by a `GatewaySample`. Histories store observations,
so the order of the columns is part of their format. Version 0.1.0 has only `FAIR_METRICS`.
A rate or a percentage of time covers the interval since the previous sample.
"""

from enum import IntFlag
from math import nan
from typing import NamedTuple

import numpy as np

from pipelines.arrays import Floats


class RuntimeSample(NamedTuple):
    cpu_percent: float = nan
    """The process's CPU time. 100 is one core."""
    temperature_c: float = nan
    """The processor's."""
    memory_percent: float = nan
    """The process's resident memory, relative to the host's memory."""
    download_bytes_per_s: float = nan
    upload_bytes_per_s: float = nan
    transferred_bytes: float = nan

    memory_bytes: float = nan
    memory_growth_bytes: float = nan
    """The change in `memory_bytes` since the process started, excluding bundle loads."""
    memory_headroom_bytes: float = nan
    """What the process can still allocate, within the limits of the host and of its cgroup."""
    inference_percent: float = nan
    """The wall time spent on tasks and probes."""
    inference_cpu_percent: float = nan
    """The CPU time spent on them."""
    inference_wait_percent: float = nan
    """The time for which their thread was runnable, but waited for a core."""
    loading_percent: float = nan
    """The wall time spent loading bundles."""
    pause_s: float = nan
    """How late the sampler's timer fired, excluding its wait for a core."""

    host_cpu_percent: float = nan
    """100 is all cores."""
    host_memory_percent: float = nan
    cgroup_cpu_percent: float = nan
    """100 is one core."""
    cgroup_throttled_percent: float = nan
    """The time for which the cgroup's CPU quota stopped it."""
    cgroup_memory_percent: float = nan
    """The cgroup's working set, relative to its memory limit."""
    cpu_pressure_percent: float = nan
    """The time for which some process on the host was stalled on this resource (Linux PSI)."""
    memory_pressure_percent: float = nan
    io_pressure_percent: float = nan
    cpu_frequency_mhz: float = nan
    throttling_flags: float = nan
    """A Raspberry Pi's current `ThrottlingFlag` values."""
    temperature_is_simulated: float = nan
    """1 if an injected hazard set `temperature_c`. MMSLA never sees a temperature."""
    source_cpu_percent: float = nan
    """The CPU time of the threads that run the node's own sources, with their inference."""


class GatewaySample(NamedTuple):
    min_round_trip_s: float = nan
    max_round_trip_s: float = nan
    normal_round_trip_s: float = nan
    queued_s: float = nan
    """The longest that the node's tasks in flight could have delayed a ping."""
    gateway_lag_s: float = nan
    """The longest stall of the gateway itself."""
    latency_ratio: float = nan
    """The latency of the node's tasks, relative to its normal."""
    probe_slowdown: float = nan
    """The duration of its latest probe, relative to its normal for that bundle."""
    failed_pipeline_fraction: float = nan
    fallback_failed: float = nan
    peer_delay_s: float = nan
    """The other agents' median round trip in excess of their normal."""
    peer_probe_slowdown: float = nan
    peer_temperature_c: float = nan


RUNTIME_METRICS = RuntimeSample._fields
OBSERVED_METRICS = RUNTIME_METRICS + GatewaySample._fields
FAIR_METRICS = RUNTIME_METRICS[:6]
"""The six metrics of the paper."""


def pad_columns(rows: Floats, width: int) -> Floats:
    """Return `rows` with exactly `width` columns. Added columns are NaN."""
    padded = np.full((len(rows), width), nan, np.float32)
    padded[:, : rows.shape[1]] = rows[:, :width]
    return padded


def split_columns(observations: Floats) -> dict[str, Floats]:
    """Return the columns of `observations`, its last axis, by the names in `OBSERVED_METRICS`."""
    return dict(zip(OBSERVED_METRICS, np.moveaxis(observations, -1, 0), strict=True))


class ThrottlingFlag(IntFlag):
    """The bits of `vcgencmd get_throttled` that describe the present state."""

    UNDER_VOLTAGE = 1
    FREQUENCY_CAPPED = 2
    THROTTLED = 4
    SOFT_TEMPERATURE_LIMIT = 8
