"""Reads cumulative counters, and turns two readings into a runtime sample."""

import math
import resource
import time

import numpy as np
import psutil

from fognode.malloc_tuning import TRIM_INTERVAL_S
from fognode.telemetry.cgroup import Cgroup
from fognode.telemetry.kernel_files import read_pressure_s
from fognode.telemetry.thread_group import SOURCE_THREADS
from fognode.telemetry.timed_lock import TimedLock
from pipelines.runtime_metrics import RuntimeSample

_CGROUP_LOOKUP_INTERVAL_S = 2.0
"""A process can be moved to another cgroup, and a limit can be changed."""
_LOAD_SETTLING_S = TRIM_INTERVAL_S + 0.5
"""The memory of a replaced bundle is returned to the kernel within this time."""

type _TrafficCounters = dict[str, tuple[int, int]]


class CounterReader:
    """Use it on one thread only, because psutil keeps its CPU baseline for each thread.

    Traffic is not counted per process, so it is the network namespace's.
    """

    def __init__(self, inference_lock: TimedLock, load_lock: TimedLock) -> None:
        self._inference_lock, self._load_lock = inference_lock, load_lock
        self._process, self._cgroup = psutil.Process(), Cgroup.find_current()
        self._read_at = self._cgroup_found_at = time.monotonic()
        self._loaded_at = -math.inf
        self._totals_s, self._traffic = self._read_totals_s(), _read_traffic_counters()
        self._memory_bytes, self._memory_growth_bytes = self._process.memory_info().rss, 0
        psutil.cpu_percent()  # The first call only sets the baseline.

    def read_sample(self) -> RuntimeSample:
        """Return the metrics for the interval since the previous call."""
        now, previous_cgroup = time.monotonic(), self._cgroup
        if now - self._cgroup_found_at > _CGROUP_LOOKUP_INTERVAL_S:
            self._cgroup, self._cgroup_found_at = Cgroup.find_current(), now
        totals_s, traffic = self._read_totals_s(), _read_traffic_counters()
        interval_s = now - self._read_at
        percentages = {
            name: 100 * (total_s - self._totals_s[name]) / interval_s
            for name, total_s in totals_s.items()
        }
        if self._cgroup.cpu_s != previous_cgroup.cpu_s:  # The counters are another cgroup's.
            del percentages["cgroup_cpu_percent"], percentages["cgroup_throttled_percent"]
        if percentages["loading_percent"] > 0:
            self._loaded_at = now
        received_bytes, sent_bytes = compute_traffic_delta(self._traffic, traffic)
        self._read_at, self._totals_s, self._traffic = now, totals_s, traffic
        return RuntimeSample(
            **percentages,
            **self._read_memory(is_loading=now < self._loaded_at + _LOAD_SETTLING_S),
            download_bytes_per_s=received_bytes / interval_s,
            upload_bytes_per_s=sent_bytes / interval_s,
            transferred_bytes=received_bytes + sent_bytes,
            host_cpu_percent=psutil.cpu_percent(),
        )

    def _read_totals_s(self) -> dict[str, float]:
        """Return the cumulative time behind each percentage of `RuntimeSample`, by field name."""
        inference = self._inference_lock.read_totals()
        return {
            "cpu_percent": time.process_time(),
            "inference_percent": inference.wall_s,
            "inference_cpu_percent": inference.cpu_s,
            "loading_percent": self._load_lock.read_totals().wall_s,
            "inference_wait_percent": inference.wait_s,
            "source_cpu_percent": SOURCE_THREADS.read_cpu_s(),
            "cgroup_cpu_percent": self._cgroup.cpu_s.read_value(),
            "cgroup_throttled_percent": self._cgroup.throttled_s.read_value(),
            "cpu_pressure_percent": read_pressure_s("cpu"),
            "memory_pressure_percent": read_pressure_s("memory"),
            "io_pressure_percent": read_pressure_s("io"),
        }

    def _read_memory(self, is_loading: bool) -> dict[str, float]:
        process, host = self._process.memory_info(), psutil.virtual_memory()
        if not is_loading:
            change_bytes = process.rss - self._memory_bytes
            self._memory_growth_bytes = max(self._memory_growth_bytes + change_bytes, 0)
        self._memory_bytes = process.rss
        working_set_bytes = self._cgroup.read_working_set_bytes()
        headrooms_bytes = [host.available, self._cgroup.memory_limit_bytes - working_set_bytes]
        if (address_limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            headrooms_bytes.append(address_limit - process.vms)
        return {
            "memory_bytes": process.rss,
            "memory_percent": 100 * process.rss / host.total,
            "memory_growth_bytes": self._memory_growth_bytes,
            "memory_headroom_bytes": float(np.nanmin(headrooms_bytes)),
            "host_memory_percent": host.percent,
            "cgroup_memory_percent": 100 * working_set_bytes / self._cgroup.memory_limit_bytes,
        }


def _read_traffic_counters() -> _TrafficCounters:
    counters = psutil.net_io_counters(pernic=True)
    return {name: (counter.bytes_recv, counter.bytes_sent) for name, counter in counters.items()}


def compute_traffic_delta(
    previous: _TrafficCounters, current: _TrafficCounters
) -> tuple[float, float]:
    """Return the bytes received and sent, summed per interface since one may vanish or reset."""
    if not (interfaces := previous.keys() & current.keys()):
        return math.nan, math.nan
    received_bytes, sent_bytes = (
        sum(max(current[name][direction] - previous[name][direction], 0) for name in interfaces)
        for direction in (0, 1)
    )
    return received_bytes, sent_bytes
