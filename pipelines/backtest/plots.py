"""Plots one machine's anomaly score and its most deviant sensors on the data's clock."""

import textwrap
from functools import partial

import numpy as np
from matplotlib import dates, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pipelines.angles import compute_circular_mean, wrap_angles
from pipelines.arrays import Bools, Floats, Ints, Windows
from pipelines.backtest.machine_replay import MachineReplay
from pipelines.bundle import Bundle
from pipelines.guard.answer import Statistic
from pipelines.guard.guard import Guard
from pipelines.reporting.document import Plot
from pipelines.reporting.plots import COLORS, PRIMARY_COLOR, render_plot

_BIN_COUNT = 700
"""Windows are reduced to this many intervals of time, which bounds the size of a plot."""
_SENSOR_COUNT = 3
_TITLE_CHARACTERS_PER_IN = 11
_DAY_S = 86_400
_SCORE_LIMITS = (0.1, 1000.0)
_EXPECTED_COLOR, _TRUE_ALARM_COLOR, _FALSE_ALARM_COLOR = COLORS[1:4]
_EVENT_COLOR, _RANGE_COLOR = "#f6dcb4", "#e3efe8"


def render_machine_plot(guard: Guard, replay: MachineReplay) -> Plot:
    channels = _select_channels(replay)
    caption = (
        "The anomaly score, whose threshold is 1, and below it the sensors that deviated most. An "
        "expected value is drawn where its sensor deviated in a flagged window."
    )
    if replay.machine is not None:
        caption = f"{replay.machine}: {caption[0].lower()}{caption[1:]}"
    draw = partial(_draw, guard, replay, channels)
    return render_plot(caption, draw, 2.8 + 1.4 * len(channels), responsive=True)


def _select_channels(replay: MachineReplay) -> list[int]:
    """Return the channels that ranked first most often in the flagged windows, or else in all."""
    assert replay.answer.deviations is not None
    first_channels = replay.answer.deviations.channels[:, 0]
    if replay.is_flagged.any():
        first_channels = first_channels[replay.is_flagged]
    totals = np.bincount(first_channels[first_channels >= 0])
    return [int(index) for index in np.argsort(-totals)[:_SENSOR_COUNT] if totals[index]]


class _TimeBins:
    """Groups windows into equal intervals of the horizontal axis: days, or window indices."""

    def __init__(self, replay: MachineReplay) -> None:
        timeline = replay.timeline
        self._unit = _DAY_S if timeline.has_dates else 1
        self.start = float(timeline.first_times[0]) / self._unit
        self.end = float(timeline.last_times.max() + (timeline.step or 1)) / self._unit
        self.width = (self.end - self.start) / _BIN_COUNT
        self._starts = timeline.first_times / self._unit
        self._ends = self._starts + timeline.durations / self._unit
        bins = ((self._starts - self.start) / self.width).astype(int)
        self._first_indices: Ints = np.flatnonzero(np.diff(bins, prepend=-1))
        self.positions: Floats = self._starts[self._first_indices]

    def compute_extremes(self, values: Floats) -> tuple[Floats, Floats]:
        """Return each bin's minimum and maximum, ignoring NaN."""
        return np.fmin.reduceat(values, self._first_indices), np.fmax.reduceat(
            values, self._first_indices
        )

    def draw_line(self, axes: Axes, values: Floats, label: str) -> None:
        """Draw a line through each bin's extremes, interrupted at gaps in the data."""
        x = np.repeat(self.positions, 2)
        y = np.column_stack(self.compute_extremes(values)).ravel()
        intervals = np.diff(self.positions)
        if len(intervals):
            gaps = 2 * (1 + np.flatnonzero(intervals > 5 * np.median(intervals)))
            x, y = np.insert(x, gaps, np.nan), np.insert(y, gaps, np.nan)
        marker = "." if len(self.positions) < 30 else ""
        axes.plot(x, y, color=PRIMARY_COLOR, linewidth=0.7, marker=marker, label=label)

    def find_spans(self, mask: Bools) -> list[tuple[float, float]]:
        """Return the start and width of each run of bins that hold a window of `mask`."""
        is_set = np.logical_or.reduceat(mask, self._first_indices)
        edges = np.flatnonzero(np.diff(is_set, prepend=False, append=False)).reshape(-1, 2)
        bin_ends = np.maximum.reduceat(self._ends, self._first_indices)
        return [
            (self.positions[first], max(bin_ends[end - 1] - self.positions[first], self.width))
            for first, end in edges
        ]


def _draw(guard: Guard, replay: MachineReplay, channels: list[int], figure: Figure) -> None:
    bins, width_in = _TimeBins(replay), figure.get_figwidth()
    alarm_axes, score_axes, *sensor_axes = figure.subplots(
        2 + len(channels), sharex=True, height_ratios=[0.22, 1.6, *[1] * len(channels)]
    )
    _draw_alarms(alarm_axes, bins, replay)
    _draw_scores(score_axes, bins, replay)
    for axes, channel in zip(sensor_axes, channels, strict=True):
        _draw_sensor(axes, bins, guard, replay, channel, width_in)
    if event_spans := bins.find_spans(replay.is_in_event):
        for axes in (score_axes, *sensor_axes):
            axes.broken_barh(
                event_spans,
                (0, 1),
                transform=axes.get_xaxis_transform(),
                color=_EVENT_COLOR,
                linewidth=0,
                zorder=0.5,
                label="Event",
            )
    for axes in figure.axes[1:]:
        axes.tick_params(labelbottom=True)
    score_axes.set_xlim(bins.start, bins.end)
    if replay.timeline.has_dates:
        locator = dates.AutoDateLocator(minticks=2, maxticks=round(3 + width_in))  # type: ignore[no-untyped-call]
        score_axes.xaxis.set_major_locator(locator)
        formatter = dates.ConciseDateFormatter(locator)  # type: ignore[no-untyped-call]
        score_axes.xaxis.set_major_formatter(formatter)
        for axes in figure.axes[:-1]:
            axes.xaxis.get_offset_text().set_visible(False)
    else:
        figure.axes[-1].set_xlabel("Window")
    handles = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    column_count = min(len(handles), round(0.75 * width_in))
    figure.legend(handles.values(), handles.keys(), loc="outside upper left", ncols=column_count)


def _draw_alarms(axes: Axes, bins: _TimeBins, replay: MachineReplay) -> None:
    is_false = np.zeros(len(replay.x), bool)
    for alarm in replay.false_alarms:
        is_false[alarm.opened_index : alarm.closed_index] = True
    for mask, color, label in [
        (replay.is_in_alarm & ~is_false, _TRUE_ALARM_COLOR, "Alarm for an event"),
        (is_false, _FALSE_ALARM_COLOR, "False alarm"),
    ]:
        if spans := bins.find_spans(mask):
            axes.broken_barh(spans, (0, 1), color=color, linewidth=0, label=label)
    axes.set_title("Alarms" if replay.alarms else "Alarms: none", loc="left")
    axes.set(yticks=[], ylim=(0, 1), facecolor="#f4f6f8")
    axes.tick_params(bottom=False)
    axes.spines[:].set_visible(False)


def _draw_scores(axes: Axes, bins: _TimeBins, replay: MachineReplay) -> None:
    assert replay.answer.anomaly_score is not None
    scores = replay.answer.anomaly_score.clip(*_SCORE_LIMITS)
    bins.draw_line(axes, scores, "_score")
    axes.axhline(1, color=COLORS[5], linestyle="--", linewidth=0.8, label="Threshold")
    axes.set(yscale="log", ylim=(0.9 * _SCORE_LIMITS[0], max(1.3 * scores.max(), 3)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(ticker.NullFormatter())
    axes.set_title("Anomaly score", loc="left")


def _draw_sensor(
    axes: Axes, bins: _TimeBins, guard: Guard, replay: MachineReplay, channel: int, width_in: float
) -> None:
    """Draw the statistic in which `channel` deviated most often."""
    deviations = replay.answer.deviations
    assert deviations is not None
    is_deviant = (deviations.scores >= 1) | (deviations.channels == deviations.channels[:, :1])
    is_listed = (deviations.channels == channel) & is_deviant & replay.is_flagged[:, None]
    statistic = Statistic(int(np.bincount(deviations.statistics[is_listed], minlength=1).argmax()))
    windows, ranks = np.nonzero(is_listed & (deviations.statistics == statistic))
    observed = _compute_statistic(guard.bundle, replay.x, channel, statistic)
    expected = np.full(len(observed), np.nan)
    observed[windows] = deviations.observed[windows, ranks]
    expected[windows] = deviations.expected[windows, ranks]
    bins.draw_line(axes, observed, "Observed")
    if len(windows):
        middles = np.mean(bins.compute_extremes(expected), 0)
        axes.plot(
            bins.positions, middles, ".", color=_EXPECTED_COLOR, markersize=3, label="Expected"
        )
    low, high = (limits[channel] for limits in guard.get_normal_ranges())
    if statistic is not Statistic.SD and np.isfinite([low, high]).all():
        axes.axhspan(low, high, color=_RANGE_COLOR, linewidth=0, zorder=0, label="Normal range")
    axes.ticklabel_format(axis="y", useOffset=False)
    name = "window mean" if statistic is not Statistic.SD else "window SD"
    title = f"{guard.bundle.channels[channel][:60]}: {name}"
    axes.set_title(textwrap.fill(title, round(_TITLE_CHARACTERS_PER_IN * width_in)), loc="left")
    _limit_to_bulk(axes, observed, expected)


def _limit_to_bulk(axes: Axes, observed: Floats, expected: Floats) -> None:
    """Let the rarest 0.2% of `observed` run off the plot if they would flatten the rest."""
    if not len(finite := observed[np.isfinite(observed)]):
        return
    bulk = np.append(np.quantile(finite, [0.002, 0.998]), expected)
    low, high = np.nanmin(bulk), np.nanmax(bulk)
    if 0 < 3 * (high - low) < np.ptp(finite):
        axes.set_ylim(low - 0.2 * (high - low), high + 0.2 * (high - low))


def _compute_statistic(bundle: Bundle, x: Windows, channel: int, statistic: Statistic) -> Floats:
    readings = bundle.manifest.audit.mask_sentinels(x)[:, channel].astype(float)
    if period := bundle.manifest.audit.angles.get(bundle.channels[channel]):
        centre = float(bundle.features.centre[channel, 0])
        means = wrap_angles(compute_circular_mean(readings, period), centre, period)
        readings = wrap_angles(readings, means, period)
    masked = np.ma.masked_invalid(readings)
    values = masked.mean(1) if statistic is not Statistic.SD else masked.std(1)
    return np.asarray(values.filled(np.nan))
