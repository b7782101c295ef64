"""Computes the coordinates of the console's time charts, for `charts.jinja` to draw as SVG.

Coordinates are percentages of the plot's width and height, so a chart fits any screen with no
script and no inline style.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np

from pipelines.arrays import Bools, Floats, Ints

_MAX_TIME_TICKS = 4
_SECONDS_PER_DAY = 86_400
_TIME_STEPS_S_BY_FORMAT = {
    "%H:%M:%S": (1, 2, 5, 10, 15, 30),
    "%H:%M": (60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600),
    "%d %b %H:%M": (43_200,),
    "%d %b": tuple(days * _SECONDS_PER_DAY for days in (1, 2, 5, 10, 20, 50)),
}
_EDGE_PERCENT = 6
"""A time label closer than this to the plot's edge would be cut off."""
_GAP_FACTOR, _MIN_GAP_PERCENT = 8, 3
"""A line is broken at a step of this many median steps, if it is at least this wide."""
_MIN_BAR_SHARE = 0.12

Tick = tuple[float, str]


@dataclass(frozen=True)
class TimeAxis:
    """From `start` to `stop`, in Unix seconds, with labels in UTC."""

    start: float
    stop: float

    @classmethod
    def from_times(cls, times: Floats) -> TimeAxis:
        start, stop = float(times.min()), float(times.max())
        margin_s = (stop - start) / 200 or 1
        return cls(start - margin_s, stop + margin_s)

    def scale_times(self, times: Floats) -> Floats:
        return np.clip((times - self.start) / (self.stop - self.start) * 100, 0, 100)

    def find_bins(self, times: Floats, bin_count: int) -> Ints:
        return np.minimum(self.scale_times(times) / 100 * bin_count, bin_count - 1).astype(int)

    def scale_intervals(self, intervals: Iterable[tuple[float, float]]) -> list[list[float]]:
        """Return the left and right edge of each of `intervals` that overlaps the axis."""
        return [
            self.scale_times(np.array([start, stop])).round(2).tolist()
            for start, stop in intervals
            if start <= self.stop and stop >= self.start
        ]

    def list_ticks(self) -> list[Tick]:
        min_step_s = (self.stop - self.start) / _MAX_TIME_TICKS
        step_s, time_format = next(
            (
                (step_s, time_format)
                for time_format, steps_s in _TIME_STEPS_S_BY_FORMAT.items()
                for step_s in steps_s
                if step_s >= min_step_s
            ),
            (math.ceil(min_step_s), "%b %Y"),
        )
        times = np.arange(math.ceil(self.start / step_s) * step_s, self.stop, step_s, dtype=float)
        return [
            (round(x, 2), datetime.fromtimestamp(time, UTC).strftime(time_format))
            for time, x in zip(times.tolist(), self.scale_times(times).tolist(), strict=True)
            if _EDGE_PERCENT < x < 100 - _EDGE_PERCENT
        ]


@dataclass(frozen=True)
class ValueAxis:
    low: float
    high: float
    tick_values: Sequence[float]
    is_logarithmic: bool = False
    """The position is then linear in log(1 + value)."""

    @classmethod
    def from_values(cls, *arrays: Floats) -> ValueAxis:
        """Return a linear axis that covers the finite values of `arrays`, with round ticks."""
        values = np.concatenate(arrays, dtype=float)
        values = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
        low, high = float(values.min()), float(values.max())
        margin = max((high - low) * 0.08, abs(high) * 1e-5) if high > low else abs(high) / 20 or 1
        low, high = max(low - margin, 0 if low >= 0 else -math.inf), high + margin
        magnitude = 10 ** math.floor(math.log10((high - low) / 5))
        step = next(n * magnitude for n in (1, 2, 5, 10) if n * magnitude >= (high - low) / 5)
        indices = range(math.ceil(low / step), math.floor(high / step) + 1)
        return cls(low, high, [index * step for index in indices])

    @classmethod
    def from_scores(cls, scores: Floats) -> ValueAxis:
        """Return a logarithmic axis, on which the threshold 1 stays visible beside gross scores."""
        high = float(np.nanmax(scores, initial=1.6)) * 1.25
        exponent = math.floor(math.log10(high))
        upper_ticks = [10.0**n for n in range(exponent, 0, -math.ceil(exponent / 3) or -1)]
        lower_ticks = [0.0, 1.0, 2.0, 5.0] if high < 10 else [0.0, 1.0] if high < 500 else [1.0]
        return cls(0, high, [tick for tick in lower_ticks + upper_ticks if tick <= high], True)

    def scale_values(self, values: Floats) -> Floats:
        values, low, high = np.asarray(values, float), self.low, self.high
        if self.is_logarithmic:
            values, low, high = np.log1p(values), math.log1p(low), math.log1p(high)
        return np.clip((high - values) / (high - low) * 100, 0, 100)

    def list_ticks(self) -> list[Tick]:
        positions = self.scale_values(np.array(self.tick_values)).round(2).tolist()
        return list(zip(positions, map(_format_tick, self.tick_values), strict=True))


def _format_tick(value: float) -> str:
    return f"{value:.7g}" if 1e-3 <= abs(value) < 1e7 else f"{value:.3g}"


@dataclass(frozen=True)
class LineChart:
    """Each `_path` is SVG path data."""

    time_ticks: list[Tick]
    value_ticks: list[Tick]
    line_path: str
    point_path: str
    """The values that have no neighbour to join."""
    band_path: str
    marker_path: str
    threshold_y: float | None
    readouts: list[tuple[float, int, str]]
    """For the pointer: each point's x, its Unix time, and its value as text."""


def build_line_chart(
    time_axis: TimeAxis,
    value_axis: ValueAxis,
    times: Floats,
    values: Floats,
    *,
    band: tuple[Floats, Floats] | None = None,
    is_marked: Bools | None = None,
    threshold: float | None = None,
) -> LineChart:
    """Return the chart of `values` at the ascending `times`. A value of NaN leaves a gap.

    `band` has the lower and upper limit at each time.
    """
    low, high = band or np.full((2, len(times)), np.nan)
    x = time_axis.scale_times(times)
    y, low_y, high_y = map(value_axis.scale_values, (values, low, high))
    is_finite = np.isfinite(values)
    runs, band_paths = _split_runs(x, is_finite), []
    for run in _split_runs(x, np.isfinite(low + high)):
        outline_x = np.concatenate([x[run], x[run][::-1]])
        outline_y = np.concatenate([high_y[run], low_y[run][::-1]])
        band_paths.append(f"M{_format_points(outline_x, outline_y)}Z")
    marked_indices = np.flatnonzero(is_finite & (False if is_marked is None else is_marked))
    columns = (array[is_finite].tolist() for array in (x, times, values, low, high))
    return LineChart(
        time_axis.list_ticks(),
        value_axis.list_ticks(),
        "".join(f"M{_format_points(x[run], y[run])}" for run in runs if len(run) > 1),
        "".join(f"M{_format_points(x[run], y[run])}h0" for run in runs if len(run) == 1),
        "".join(band_paths),
        "".join(f"M{x[index]:.1f} {y[index]:.1f}h0" for index in marked_indices),
        None
        if threshold is None
        else round(float(value_axis.scale_values(np.array(threshold))), 2),
        [
            (round(point_x, 1), int(time), _format_readout(*limits))
            for point_x, time, *limits in zip(*columns, strict=True)
        ],
    )


def build_stacked_bars(counts: Ints) -> list[list[tuple[float, ...]]]:
    """Return the x, y, width and height of each category's bars, for `counts`, (bins, categories).

    A bin's bars show its shares, with the last category on top. A rare one gets a visible height.
    """
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    shares = np.where(counts > 0, np.maximum(shares, _MIN_BAR_SHARE), 0)
    heights = 100 * shares / np.maximum(shares.sum(1, keepdims=True), _MIN_BAR_SHARE)
    tops, width = 100 - heights.cumsum(1), 100 / len(counts)
    return [
        [
            (round(index * width, 2), round(top, 1), round(width * 0.92, 2), round(height, 1))
            for index, (top, height) in enumerate(zip(category_tops, category_heights, strict=True))
            if height
        ]
        for category_tops, category_heights in zip(tops.T.tolist(), heights.T.tolist(), strict=True)
    ]


def _split_runs(x: Floats, is_present: Bools) -> list[Ints]:
    """Return the indices of each run of present points that has no gap in time."""
    steps = np.diff(x, prepend=x[:1])
    max_step = max(_GAP_FACTOR * float(np.median(steps)), _MIN_GAP_PERCENT)
    starts = np.flatnonzero((steps > max_step) | (is_present != np.roll(is_present, 1)))
    return [run for run in np.split(np.arange(len(x)), starts) if len(run) and is_present[run[0]]]


def _format_points(x: Floats, y: Floats) -> str:
    return " ".join(f"{a:.2f} {b:.1f}" for a, b in zip(x.tolist(), y.tolist(), strict=True))


def _format_readout(value: float, low: float, high: float) -> str:
    """Return `value` and its range, with enough digits to give the range's width two."""
    if not math.isfinite(low + high):
        return f"{value:.4g}"
    ratio = max(abs(low), abs(high)) / (high - low) if high > low else 1
    digits = min(3 + int(math.log10(max(ratio, 1))), 7)
    value, low, high = (float(f"{number:.{digits}g}") for number in (value, low, high))
    return f"{value:.9g} (range {low:.9g} to {high:.9g})"
