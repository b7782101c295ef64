"""Computes FD, RE, PR and RR, the resilience metrics of the FAIR paper (its Table 1).

For RR, the paper divides two integrals over equal durations. This module divides their means, so
that an interval shortened by an adjacent incident stays comparable.

Removing a hazard is not recovery: a dip that lasts until its hazard ends is unrecovered. Campaigns,
the pytest fixture and plants all get that rule from `compute_resilience_metrics`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from pipelines.arrays import Floats

DEFAULT_THRESHOLD = 0.75
DEFAULT_DELTA_S = 5.0


@dataclass(frozen=True)
class PerformanceCurve:
    """A step function: `values[i]` holds from `times[i]` to the next time, or finally to `end`."""

    times: Floats
    values: Floats
    end: float = math.inf

    def slice_interval(self, start: float, stop: float) -> PerformanceCurve:
        """Return the part of the curve from `start` to `stop`."""
        start_index = max(int(np.searchsorted(self.times, start, "right")) - 1, 0)
        stop_index = int(np.searchsorted(self.times, stop, "left"))
        times = np.maximum(self.times[start_index:stop_index], start)
        return PerformanceCurve(times, self.values[start_index:stop_index], min(stop, self.end))

    def apply_outages(self, outages: Sequence[tuple[float, float]]) -> PerformanceCurve:
        """Return a copy that is 0 during each (start, end) of `outages`."""
        times = np.union1d(self.times, np.ravel(outages))
        values = self.values[np.maximum(np.searchsorted(self.times, times, "right") - 1, 0)]
        for start, end in outages:
            values[np.searchsorted(times, start) : np.searchsorted(times, end)] = 0
        return PerformanceCurve(times, values, self.end)

    def compute_mean(self, start: float, stop: float) -> float | None:
        """Return the time-weighted mean from `start` to `stop`, or None if no step overlaps."""
        segment = self.slice_interval(start, stop)
        widths = np.diff(segment.times, append=segment.end)
        return float(np.average(segment.values, weights=widths)) if widths.sum() > 0 else None

    def compute_level(self, start: float, stop: float) -> float:
        """Return `compute_mean` or, if the interval has no duration, the value at `start`."""
        if (mean := self.compute_mean(start, stop)) is not None:
            return mean
        return float(self.values[max(int(np.searchsorted(self.times, start, "right")) - 1, 0)])


@dataclass(frozen=True)
class DegradationInterval:
    """An interval below the threshold, from `t1` to `t3`. `t3` is None without a recovery."""

    t1: float
    t3: float | None


@dataclass(frozen=True)
class ResilienceMetrics:
    """Times and FD are in seconds. A value is None without its recovery, mitigation or baseline.

    Without a recovery, `fd` and `pr` cover the dip until its hazard ended: `fd` is a lower bound.
    """

    t1: float
    t2: float | None
    t3: float | None
    fd: float | None = None
    re: float | None = None
    pr: float | None = None
    rr: float | None = None


class RecoveryStatus(StrEnum):
    ABSORBED = "absorbed"
    RECOVERED = "recovered"
    UNRECOVERED = "unrecovered"

    @classmethod
    def from_metrics(cls, metrics: ResilienceMetrics | None) -> RecoveryStatus:
        """`metrics` is None if there was no dip."""
        if metrics is None:
            return cls.ABSORBED
        return cls.UNRECOVERED if metrics.t3 is None else cls.RECOVERED


def find_degradations(curve: PerformanceCurve, threshold: float) -> list[DegradationInterval]:
    is_crossing = np.diff(curve.values < threshold, prepend=False)
    times: list[float] = curve.times[is_crossing].tolist()
    return [
        DegradationInterval(t1, t3)
        for t1, t3 in zip(times[::2], [*times[1::2], None], strict=False)
    ]


def compute_resilience_metrics(
    curve: PerformanceCurve,
    degradation: DegradationInterval,
    mitigated_at: float | None,
    adjacent_degradations: Sequence[DegradationInterval],
    delta_s: float,
    hazard_ended_at: float = math.inf,
    steady_performance: float | None = None,
) -> ResilienceMetrics:
    """RR's baseline is `steady_performance`, or else the mean of P since the previous dip."""
    t1, t3 = degradation.t1, degradation.t3
    t2 = None if mitigated_at is None else max(mitigated_at, t1)
    if t3 is None or t3 > hazard_ended_at:
        if math.isinf(hazard_ended_at):
            return ResilienceMetrics(t1, t2, None)
        stop = max(hazard_ended_at, t1)
        return ResilienceMetrics(t1, t2, None, fd=stop - t1, pr=curve.compute_level(t1, stop))
    t2 = None if t2 is None else min(t2, t3)
    baseline_start = max(
        [
            t1 - delta_s,
            *(
                other.t3
                for other in adjacent_degradations
                if other.t3 is not None and other.t3 <= t1
            ),
        ]
    )
    recovered_stop = min(
        [
            t3 + delta_s,
            hazard_ended_at,
            *(other.t1 for other in adjacent_degradations if other.t1 >= t3),
        ]
    )
    baseline_mean = steady_performance or curve.compute_mean(baseline_start, t1)
    return ResilienceMetrics(
        t1,
        t2,
        t3,
        fd=t3 - t1,
        re=None if t2 is None else (t3 - t2) / (t3 - t1),
        pr=curve.compute_mean(t1, t3),
        rr=curve.compute_level(t3, recovered_stop) / baseline_mean if baseline_mean else None,
    )


def compute_all_resilience_metrics(
    curve: PerformanceCurve,
    threshold: float,
    delta_s: float,
    mitigation_times: Sequence[float] = (),
) -> list[ResilienceMetrics]:
    """Return the metrics of each interval in which `curve` is below `threshold`.

    Each of `mitigation_times` is assigned to the nearest interval, which uses its earliest as t2.
    """
    degradations = find_degradations(curve, threshold)
    if not degradations:
        return []
    mitigated_at: dict[DegradationInterval, float] = {}
    for timestamp in sorted(mitigation_times):
        nearest = min(
            degradations,
            key=lambda interval: max(
                interval.t1 - timestamp, 0 if interval.t3 is None else timestamp - interval.t3, 0
            ),
        )
        mitigated_at.setdefault(nearest, timestamp)
    return [
        compute_resilience_metrics(
            curve,
            degradation,
            mitigated_at.get(degradation),
            degradations[max(index - 1, 0) : index + 2],
            delta_s,
        )
        for index, degradation in enumerate(degradations)
    ]
