"""Joins each runtime sample of an agent with what the gateway measured since the previous one.

An observation holds the node's baselines and its peers' figures. So the diagnoser needs no state
beyond the last few observations, and stored observations can be diagnosed again.
"""

import itertools
import math
import statistics
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from orchestrator.core.events import ProbeCompleted
from pipelines.arrays import Floats
from pipelines.runtime_metrics import (
    OBSERVED_METRICS,
    RUNTIME_METRICS,
    GatewaySample,
    RuntimeSample,
    pad_columns,
)

BASELINE_HORIZON_S = 2 * 3600.0
"""A change that lasts this long becomes the node's normal."""
_BASELINE_BLOCK_SIZE = 5
_MAX_PEERS = 9
_MAX_AGE_S = 3.0
"""An older observation of a peer, or an older failed probe, is ignored."""
_MAX_PROBE_BASELINES = 1000


class Baseline:
    """The lowest median of a few consecutive values in the last `BASELINE_HORIZON_S`."""

    def __init__(self) -> None:
        self._block: list[float] = []
        self._minima: deque[tuple[float, float]] = deque()
        """Each block's time and median, with increasing medians."""

    def add_value(self, value: float, now: float) -> float:
        """Record `value`, and return the baseline."""
        self._block.append(value)
        if len(self._block) == _BASELINE_BLOCK_SIZE:
            median, self._block = statistics.median(self._block), []
            while self._minima and self._minima[-1][1] >= median:
                self._minima.pop()
            self._minima.append((now, median))
            while self._minima[0][0] < now - BASELINE_HORIZON_S:
                self._minima.popleft()
        return self._minima[0][1] if self._minima else min(self._block)


@dataclass(slots=True)
class _NodeMeasurements:
    round_trip_baseline: Baseline = field(default_factory=Baseline)
    probe_baselines: defaultdict[str, Baseline] = field(
        default_factory=lambda: defaultdict(Baseline)
    )
    failed_probes: dict[str, ProbeCompleted] = field(default_factory=dict)
    """By machine, the latest probe if it failed."""
    pending: GatewaySample = field(default_factory=GatewaySample)
    """What has been measured since the last observation."""
    observed_at: float = -math.inf
    peer_view: tuple[float, float, float] = math.nan, math.nan, math.nan
    """What other nodes are compared with: the three `peer_` fields of `GatewaySample`."""


class NodeObserver:
    def __init__(self) -> None:
        self._nodes: defaultdict[str, _NodeMeasurements] = defaultdict(_NodeMeasurements)
        self._lags: deque[tuple[float, float]] = deque(maxlen=64)
        """The time and length of the gateway's latest intervals between two `record_tick` calls."""

    def remove_node(self, node: str) -> None:
        """Forget the baselines of `node`, whose next stream may take another route."""
        self._nodes.pop(node, None)

    def record_tick(self, now: float) -> None:
        """Call this on a fast timer. A long gap between two calls is a stall of the gateway."""
        self._lags.append((now, now - self._lags[-1][0] if self._lags else 0.0))

    def record_round_trip(
        self, node: str, round_trip_s: float, queued_s: float, now: float
    ) -> None:
        measurements = self._nodes[node]
        pending = measurements.pending
        # With NaN as their second argument, `min` and `max` return the first.
        measurements.pending = pending._replace(
            min_round_trip_s=min(round_trip_s, pending.min_round_trip_s),
            max_round_trip_s=max(round_trip_s, pending.max_round_trip_s),
            normal_round_trip_s=measurements.round_trip_baseline.add_value(round_trip_s, now),
            queued_s=max(queued_s, pending.queued_s),
        )

    def record_probe(self, probe: ProbeCompleted) -> None:
        measurements = self._nodes[probe.node]
        baselines, failures = measurements.probe_baselines, measurements.failed_probes
        if probe.duration_s:
            if len(baselines) > _MAX_PROBE_BASELINES:
                baselines.clear()
            normal_s = baselines[probe.bundle].add_value(probe.duration_s, probe.at)
            slowdown = probe.duration_s / normal_s
            measurements.pending = measurements.pending._replace(probe_slowdown=slowdown)
        if not (probe.failed_pipelines or probe.fallback_failed):
            failures.pop(probe.machine, None)
        elif probe.machine:
            failures[probe.machine] = probe

    def build_observations(
        self, node: str, samples: Floats, latency_ratio: float, now: float
    ) -> Floats:
        """Return one observation for each of `samples`. Both are oldest first.

        Only the last gets the gateway's measurements. The others were delayed on their way.
        """
        measurements, observations = self._nodes[node], pad_columns(samples, len(OBSERVED_METRICS))
        runtime = RuntimeSample(*observations[-1, : len(RUNTIME_METRICS)].tolist())
        pending = measurements.pending
        peer_views = (
            peer.peer_view
            for name, peer in self._nodes.items()
            if name != node and now - peer.observed_at < _MAX_AGE_S
        )
        columns = zip(*itertools.islice(peer_views, _MAX_PEERS), strict=True)
        delay_s, slowdown, temperature_c = [*map(_compute_median, columns)] or [math.nan] * 3
        since = min(measurements.observed_at, now - pending.max_round_trip_s)
        lags_s = [lag_s for at, lag_s in self._lags if at > since]
        failures = measurements.failed_probes = {
            machine: probe
            for machine, probe in measurements.failed_probes.items()
            if now - probe.at < _MAX_AGE_S
        }
        observations[:, len(RUNTIME_METRICS) :] = np.nan
        observations[-1, len(RUNTIME_METRICS) :] = pending._replace(
            gateway_lag_s=max([*lags_s, now - self._lags[-1][0]]) if self._lags else 0.0,
            latency_ratio=latency_ratio,
            failed_pipeline_fraction=max(
                (len(p.failed_pipelines) / max(p.pipeline_count, 1) for p in failures.values()),
                default=0.0,
            ),
            fallback_failed=any(probe.fallback_failed for probe in failures.values()),
            peer_delay_s=delay_s,
            peer_probe_slowdown=slowdown,
            peer_temperature_c=temperature_c,
        )
        measurements.observed_at = now
        measurements.peer_view = (
            pending.max_round_trip_s - pending.normal_round_trip_s,
            pending.probe_slowdown,
            runtime.temperature_c,
        )
        measurements.pending = pending._replace(
            min_round_trip_s=math.nan, max_round_trip_s=math.nan, queued_s=math.nan
        )
        return observations


def _compute_median(values: Iterable[float]) -> float:
    """Return the median of the finite `values`, or NaN if there is none."""
    return statistics.median([value for value in values if math.isfinite(value)] or [math.nan])
