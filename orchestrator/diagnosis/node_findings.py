"""Builds a node's findings from MMSLA's diagnosis, and from limits that the node itself reports."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from pipelines.arrays import Floats
from pipelines.guard.answer import Finding
from pipelines.kinds import TRACED_MODES, Mode
from pipelines.node_trace import find_delay_spikes
from pipelines.runtime_metrics import ThrottlingFlag, split_columns

MIN_PROBABILITY = 0.5
UNCONFIRMED_CONFIDENCE = 0.6
"""The most that a mode gets without its defining sign: it keeps a finding, but opens none."""
_MIN_OTHER_CPU_PERCENT = 10.0
_GROWTH_ROWS, _MIN_GROWING_ROWS, _MIN_GROWTH_BYTES = 6, 4, 0.2e6
_MAX_WORKING_SET_BYTES = 64e6
"""A rise in load grows a process in a few steps, by up to this. A leak grows it continuously."""
_MIN_SLOWDOWN, _MIN_PAUSE_S, _MIN_STALL_FRACTION = 4.0, 0.005, 0.25
_MIN_OVERLOAD_LAG_S, _MIN_SHARED_FRACTION = 0.1, 0.5
_MIN_SPIKE_COUNT = 2
"""One late pong is an outage or its end, and not loss."""

HOT_TEMPERATURE_C, PEER_TEMPERATURE_MARGIN_C = 85.0, 10.0
"""A node is not hot if its peers are nearly as hot, as on a shared host."""
MAX_CGROUP_THROTTLED_PERCENT = 50.0
MAX_GROWTH_TO_HEADROOM = 4.0
MAX_GROWTH_FRACTION = 1 / 3
"""A leak is severe once it is this fraction of the process's memory, or will soon exhaust it."""
MIN_TIME_TO_EXHAUSTION_S = 60.0
_MIN_LEAKED_BYTES = 32e6
_RECENT_ROWS = 8
_ROWS_PER_S = 4
_SLOWING_FLAGS = ~ThrottlingFlag.UNDER_VOLTAGE


def build_node_findings(
    node: str, window: Floats, probabilities: Mapping[Mode, float]
) -> tuple[Finding, ...]:
    """Return the findings for `window`, the node's latest observations.

    A limit that the node reports is a finding whatever the `probabilities` are. No model can learn
    those from this project's recordings, whose host has no temperature sensor and no quota.
    """
    summary = _WindowSummary(window)
    confidences = {
        mode: min(probabilities[mode], 1 if summary.has_sign(mode) else UNCONFIRMED_CONFIDENCE)
        for mode in TRACED_MODES
        if probabilities[mode] > MIN_PROBABILITY
    }
    if any(summary.iter_throttling_signs()):
        confidences[Mode.THROTTLE] = 1.0
    if summary.has_consumed_headroom():
        confidences[Mode.MEMORY_LEAK] = 1.0
    return tuple(
        Finding(
            mode.kind,
            2 if mode is Mode.MEMORY_LEAK and summary.is_leak_severe() else 1,
            round(confidence, 3),
            f"{node} {summary.describe_mode(mode)}",
            mode=mode.value,
        )
        for mode, confidence in confidences.items()
    )


class _WindowSummary:
    def __init__(self, window: Floats) -> None:
        self._columns, self._latest = split_columns(window), split_columns(window[-1])

    def has_sign(self, mode: Mode) -> bool:
        """Return whether the window has what `mode` must cause. A missing metric denies nothing."""
        columns = self._columns
        match mode:
            case Mode.CPU_EXHAUSTION:
                other_cpu = columns["cpu_percent"] - columns["inference_cpu_percent"]
                other_cpu -= columns["source_cpu_percent"]
                return not _compute_finite_median(other_cpu[-_ROWS_PER_S:]) < _MIN_OTHER_CPU_PERCENT
            case Mode.MEMORY_LEAK:
                growth_bytes = columns["memory_growth_bytes"]
                is_growing = ~(np.diff(growth_bytes)[-_GROWTH_ROWS:] < _MIN_GROWTH_BYTES)
                is_large = growth_bytes[-1] > _MAX_WORKING_SET_BYTES
                return bool(is_growing.sum() >= (1 if is_large else _MIN_GROWING_ROWS))
            case Mode.THROTTLE:
                return self._is_slow_without_contention()
            case Mode.LATENCY | Mode.LOSS if self._is_delay_shared():
                return False
            case Mode.LOSS:
                # The sampler sees only the end of a pause, which may delay a pong for longer.
                is_paused = np.convolve(columns["pause_s"] > _MIN_PAUSE_S, [1, 1, 1], "same") > 0
                return bool((find_delay_spikes(columns) & ~is_paused).sum() >= _MIN_SPIKE_COUNT)
        return True

    def _is_delay_shared(self) -> bool:
        """Return whether the gateway stalls and the peers are late too: its host is overloaded."""
        columns = self._columns
        delay_s = _compute_finite_median(
            columns["max_round_trip_s"] - columns["normal_round_trip_s"]
        )
        return (
            _compute_finite_median(columns["gateway_lag_s"]) > _MIN_OVERLOAD_LAG_S
            and _compute_finite_median(columns["peer_delay_s"]) > _MIN_SHARED_FRACTION * delay_s
        )

    def _is_slow_without_contention(self) -> bool:
        """Return whether the process pauses, stalls, or is slow beyond its wait for a core."""
        wall, cpu, wait = (
            float(np.nansum(self._columns[f"inference{part}_percent"][-_RECENT_ROWS:]))
            for part in ("", "_cpu", "_wait")
        )
        slowdown = np.fmax(*map(self._compute_median, ("probe_slowdown", "latency_ratio")))
        return bool(
            (self._columns["pause_s"][-_RECENT_ROWS:] > _MIN_PAUSE_S).sum() > 1
            or wall - cpu - wait > _MIN_STALL_FRACTION * wall
            or slowdown * (wall - wait) > _MIN_SLOWDOWN * wall
        )

    def iter_throttling_signs(self) -> Iterator[str]:
        temperature_c = self._latest["temperature_c"]
        peer_c = np.fmax.reduce(self._columns["peer_temperature_c"][-_RECENT_ROWS:])
        if temperature_c >= HOT_TEMPERATURE_C and not (
            peer_c > temperature_c - PEER_TEMPERATURE_MARGIN_C
        ):
            suffix = " (simulated)" if self._latest["temperature_is_simulated"] == 1 else ""
            yield f"its processor is at {temperature_c:.0f} °C{suffix}"
        flags = ThrottlingFlag(int(np.nan_to_num(self._latest["throttling_flags"])) % 16)
        if flags & _SLOWING_FLAGS:
            names = ", ".join(str(flag.name).lower().replace("_", " ") for flag in flags)
            yield f"its firmware reports: {names}"
        if (
            self._latest["cgroup_throttled_percent"] > 0
            and (percent := self._compute_median("cgroup_throttled_percent"))
            > MAX_CGROUP_THROTTLED_PERCENT
        ):
            yield f"its CPU quota stops it for {min(percent, 100):.0f}% of the time"

    def has_consumed_headroom(self) -> bool:
        """Return whether the process has grown into most of its headroom, however slowly."""
        limit_bytes = MAX_GROWTH_TO_HEADROOM * float(self._latest["memory_headroom_bytes"])
        return bool(self._latest["memory_growth_bytes"] > max(limit_bytes, _MIN_LEAKED_BYTES))

    def is_leak_severe(self) -> bool:
        latest = self._latest
        return bool(
            self.has_consumed_headroom()
            or latest["memory_growth_bytes"] > MAX_GROWTH_FRACTION * latest["memory_bytes"]
            or latest["memory_headroom_bytes"] < MIN_TIME_TO_EXHAUSTION_S * self._get_leak_rate()
        )

    def describe_mode(self, mode: Mode) -> str:
        """Return the evidence for `mode`, as the predicate of a sentence about the node."""
        normal_ms = 1000 * self._compute_median("normal_round_trip_s")
        match mode:
            case Mode.CPU_EXHAUSTION:
                cpu = self._compute_median("cpu_percent")
                summary = "exhausts its CPU"
                clauses = [
                    f"its process uses {cpu:.0f}% of a core",
                    f"inference accounts for {self._compute_median('inference_cpu_percent'):.0f}%",
                ]
            case Mode.MEMORY_LEAK:
                summary = "leaks memory"
                clauses = [
                    f"its process grows by {self._get_leak_rate() / 1e6:.1f} MB/s",
                    f"it has grown by {self._latest['memory_growth_bytes'] / 1e6:,.0f} MB",
                    f"{self._latest['memory_headroom_bytes'] / 1e6:,.0f} MB are left",
                ]
            case Mode.THROTTLE:
                summary = "is slowed down"
                clauses = [*self.iter_throttling_signs(), *self._iter_slowness_signs()]
            case Mode.LATENCY:
                round_trip_ms = 1000 * self._compute_median("min_round_trip_s")
                summary = "has a slow link"
                clauses = [f"a ping takes {round_trip_ms:.0f} ms, and normally {normal_ms:.0f} ms"]
            case _:
                longest_ms = 1000 * np.fmax.reduce(self._columns["max_round_trip_s"])
                summary = "has a lossy link"
                clauses = [f"some pings take {longest_ms:.0f} ms, and normally {normal_ms:.0f} ms"]
        measured_clauses = [clause for clause in clauses if "nan" not in clause]
        return ": ".join(filter(None, [summary, "; ".join(measured_clauses)]))

    def _iter_slowness_signs(self) -> Iterator[str]:
        if (slowdown := self._compute_median("probe_slowdown")) > 2:
            yield f"its probes take {slowdown:.0f} times as long as normal"
        if (ratio := self._compute_median("latency_ratio")) > 2:
            yield f"its tasks take {ratio:.0f} times as long as normal"
        if (pause_s := np.fmax.reduce(self._columns["pause_s"][-_RECENT_ROWS:])) > 0.01:
            yield f"its process pauses for {1000 * pause_s:.0f} ms or more"

    def _get_leak_rate(self) -> float:
        """Return the recent growth of the process, in bytes per second."""
        changes = np.diff(self._columns["memory_bytes"][-_RECENT_ROWS:])
        return _ROWS_PER_S * _compute_finite_median(changes)

    def _compute_median(self, name: str) -> float:
        return _compute_finite_median(self._columns[name][-_RECENT_ROWS:])


def _compute_finite_median(values: Floats) -> float:
    finite_values = values[np.isfinite(values)]
    return float(np.median(finite_values)) if len(finite_values) else math.nan
