"""Computes the SVG coordinates of a resilience curve, for `resilience_chart.jinja` to draw.

A campaign has thousands of these charts, which would take minutes with a plotting library.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from orchestrator.history.reader import MitigationRow
from orchestrator.monitoring.resilience import PerformanceCurve, ResilienceMetrics

_TICK_STEPS_BY_UNIT = {
    "s": (1, (0.5, 1, 2, 5, 10, 30, 60)),
    "min": (60, (5, 15, 30)),
    "h": (3600, (1, 3, 12)),
}
_MIN_LABEL_SPACING = 20
"""In SVG units. t1, t2 and t3 can be milliseconds apart, and their labels must not overlap."""


@dataclass(frozen=True)
class ChartLayout:
    left: ClassVar[int] = 34
    right: ClassVar[int] = 430
    top: ClassVar[int] = 28
    bottom: ClassVar[int] = 138

    path: str
    hazard_interval: tuple[int, int]
    mitigation_intervals: list[tuple[int, int]]
    threshold_y: int
    ticks: list[tuple[int, str]]
    markers: list[tuple[str, int, int]]
    """For each of t1, t2 and t3: its name, the x of its line, and the x of its label."""


def compute_chart_layout(
    curve: PerformanceCurve,
    time_range: tuple[float, float],
    hazard_interval: tuple[float, float],
    resilience: ResilienceMetrics | None,
    mitigations: Sequence[MitigationRow],
    threshold: float,
    origin: float,
) -> ChartLayout:
    """Return the layout of `curve` over `time_range`, with tick labels relative to `origin`."""
    start, stop = time_range

    def scale_x(timestamp: float) -> int:
        offset_s = min(max(timestamp, start), stop) - start
        width = ChartLayout.right - ChartLayout.left
        return round(ChartLayout.left + width * offset_s / (stop - start))

    def scale_y(performance: float) -> int:
        return round(ChartLayout.bottom - (ChartLayout.bottom - ChartLayout.top) * performance)

    visible = curve.slice_interval(start, stop)
    changed = np.diff(visible.values, prepend=-1) != 0
    steps = zip(visible.times[changed].tolist(), visible.values[changed].tolist(), strict=True)
    path = "".join(
        f"{'H' if index else 'M'}{scale_x(timestamp)}{'V' if index else ' '}{scale_y(value)}"
        for index, (timestamp, value) in enumerate(steps)
    )
    markers: list[tuple[str, int, int]] = []
    for name in ("t1", "t2", "t3"):
        if (timestamp := getattr(resilience, name, None)) is not None and timestamp <= stop:
            min_label_x = markers[-1][2] + _MIN_LABEL_SPACING if markers else 0
            markers.append((name, scale_x(timestamp), max(scale_x(timestamp), min_label_x)))
    ticks = _compute_ticks(start - origin, stop - origin)
    return ChartLayout(
        f"{path}H{scale_x(visible.end)}" if path else "",
        (scale_x(hazard_interval[0]), scale_x(hazard_interval[1])),
        [(scale_x(row.applied_at), scale_x(row.undone_at or stop)) for row in mitigations],
        scale_y(threshold),
        [(scale_x(origin + offset_s), label) for offset_s, label in ticks],
        markers,
    )


def _compute_ticks(start_s: float, stop_s: float) -> list[tuple[float, str]]:
    """Return the offset in seconds and the label of at most 8 ticks from `start_s` to `stop_s`."""
    choices = [
        (unit, unit_s, step)
        for unit, (unit_s, steps) in _TICK_STEPS_BY_UNIT.items()
        for step in steps
    ]
    choices.append(("d", 86_400, math.ceil((stop_s - start_s) / 86_400 / 7)))
    unit, unit_s, step = next(
        choice for choice in choices if (stop_s - start_s) / (choice[1] * choice[2]) < 8
    )
    values = np.arange(math.ceil(start_s / unit_s / step), stop_s / unit_s / step) * step
    return [(value * unit_s, f"{value:g} {unit}") for value in values.tolist()]
