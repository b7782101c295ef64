"""Names a node's runtime metrics, and keeps their recent values for its page's charts.

The history stores no runtime samples, so the values are those that open pages have fetched.
"""

import math
import threading
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from orchestrator.http.console.charts import LineChart, TimeAxis, ValueAxis, build_line_chart
from orchestrator.http.console.fleet_view import NodeView

MAX_SAMPLES = 200
_MIN_SAMPLE_INTERVAL_S, _MAX_SAMPLE_AGE_S = 2.0, 900.0


class Metric(NamedTuple):
    title: str
    unit: str
    scale: float = 1
    """Converts the stored value to `unit`."""


CHARTED_METRICS = {
    "cpu_percent": Metric("CPU", "% of a core"),
    "memory_bytes": Metric("Memory", "MB", 1e-6),
    "temperature_c": Metric("Temperature", "°C"),
    "simulated_temperature_c": Metric("Temperature, simulated by a drill", "°C"),
    "round_trip_s": Metric("Round trip", "ms", 1e3),
    "download_bytes_per_s": Metric("Download", "kB/s", 1e-3),
    "upload_bytes_per_s": Metric("Upload", "kB/s", 1e-3),
}
METRIC_GROUPS = {
    "The process": {
        "inference_percent": Metric("Time on inference", "%"),
        "inference_wait_percent": Metric("Time waiting for a core", "%"),
        "source_cpu_percent": Metric("CPU of its sources", "%"),
        "loading_percent": Metric("Time loading bundles", "%"),
        "memory_percent": Metric("Share of the host's memory", "%"),
        "memory_growth_bytes": Metric("Memory growth", "MB", 1e-6),
        "memory_headroom_bytes": Metric("Memory left", "MB", 1e-6),
        "pause_s": Metric("Pause", "ms", 1e3),
    },
    "Its cgroup and network": {
        "cgroup_cpu_percent": Metric("CPU", "%"),
        "cgroup_throttled_percent": Metric("Time stopped by the CPU quota", "%"),
        "cgroup_memory_percent": Metric("Share of the memory limit", "%"),
        "transferred_bytes": Metric("Data transferred", "MB", 1e-6),
    },
    "The host": {
        "host_cpu_percent": Metric("CPU", "%"),
        "host_memory_percent": Metric("Memory", "%"),
        "cpu_pressure_percent": Metric("CPU pressure", "%"),
        "memory_pressure_percent": Metric("Memory pressure", "%"),
        "io_pressure_percent": Metric("I/O pressure", "%"),
        "cpu_frequency_mhz": Metric("CPU frequency", "MHz"),
    },
}


class MetricChart(NamedTuple):
    metric: Metric
    latest_value: float
    chart: LineChart


class RuntimeRecorder:
    """Keeps each node's last `MAX_SAMPLES` samples. It is thread-safe."""

    def __init__(self) -> None:
        self._samples_by_node: dict[str, deque[tuple[float, ...]]] = {}
        self._recorded_at = -math.inf
        self._lock = threading.Lock()

    def record_samples(self, nodes: Mapping[str, NodeView], now: float) -> None:
        with self._lock:
            if abs(now - self._recorded_at) < _MIN_SAMPLE_INTERVAL_S:
                return
            self._recorded_at = now
            self._samples_by_node = {
                name: self._samples_by_node.get(name) or deque(maxlen=MAX_SAMPLES) for name in nodes
            }
            for name, node in nodes.items():
                self._samples_by_node[name].append(_build_sample(node, now))

    def build_charts(self, node: NodeView, now: float) -> list[MetricChart]:
        """Return a chart for each metric that `node` has measured recently."""
        with self._lock:
            samples = list(self._samples_by_node.get(node.status.name, ()))
        recent_samples = [each for each in samples if now - _MAX_SAMPLE_AGE_S < each[0] < now]
        times, *columns = np.array([*recent_samples, _build_sample(node, now)]).T
        axis = TimeAxis.from_times(np.append(times, now - 60))
        return [
            MetricChart(
                metric,
                values[-1],
                build_line_chart(axis, ValueAxis.from_values(values, np.zeros(1)), times, values),
            )
            for metric, values in zip(CHARTED_METRICS.values(), columns, strict=True)
            if np.isfinite(values).any()
        ]


def _build_sample(node: NodeView, now: float) -> tuple[float, ...]:
    values = node.runtime
    if values and node.status.round_trip_s:
        values = values | {"round_trip_s": node.status.round_trip_s}
    return now, *(values.get(key, math.nan) * each.scale for key, each in CHARTED_METRICS.items())
