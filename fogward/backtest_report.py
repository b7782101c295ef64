"""Words a backtest's results as a `Document`, for the console and for the HTML page."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from orchestrator.monitoring.formatting import format_duration
from pipelines.alarms import describe_sensors
from pipelines.backtest.backtest import Backtest
from pipelines.backtest.sensor_report import build_sensor_table, describe_confusions
from pipelines.backtest.summary import Totals, serialize_alarms, serialize_events
from pipelines.formatting import format_count
from pipelines.reporting.document import (
    BulletList,
    Cell,
    Document,
    KeyFigure,
    Plot,
    Quantity,
    Section,
    SectionPart,
    Table,
)

MAX_TABLE_ROWS = 500
_VISIBLE_ROW_COUNT = 10
MAX_PLOTTED_MACHINES = 8
_MAX_OVERLAP_FRACTION = 0.05
"""A few windows overlap wherever a clock is set back."""


def build_backtest_report(backtest: Backtest, with_plots: bool) -> Document:
    totals = Totals.from_machines(backtest.machines)
    sections: dict[str, Sequence[SectionPart]] = {
        "Timeline": _render_plots(backtest) if with_plots else [],
        "Machines": _build_machine_table(backtest),
        "Events": [*_build_class_table(backtest), *_build_event_table(backtest)],
        "Alarms": _build_alarm_table(backtest),
        "Detectable changes": [build_sensor_table(backtest.guard, backtest.sensitivity)],
        "Method": [BulletList([*_describe_method(backtest), *backtest.notes])],
    }
    return Document(
        f"Backtest: {backtest.source}",
        _summarize_backtest(backtest, totals),
        [Section(title, parts) for title, parts in sections.items() if parts],
        _build_key_figures(backtest, totals),
        _list_warnings(backtest),
    )


def _list_warnings(backtest: Backtest) -> list[str]:
    """Return the reasons, if any, for which the figures may mislead."""
    warnings = []
    overlaps = [
        (replay, np.flatnonzero(mask))
        for replay, mask in zip(backtest.machines, backtest.training_masks, strict=True)
        if mask.any()
    ]
    if overlaps:
        (replay, indices), *_ = overlaps
        first, last = (
            _format_time(replay.timeline.serialize_time(time))
            for time in replay.timeline.first_times[indices[[0, -1]]]
        )
        count = sum(len(indices) for _, indices in overlaps)
        warnings.append(
            f"Warning: the data overlaps the training period, so these figures are too good. The "
            f"bundle's reference data holds {format_count(count, 'window')} of it, from "
            f"{first} to {last}{'' if replay.machine is None else f' on {replay.machine}'}. "
            "Replay only a later period."
        )
    count = sum(
        int((each.timeline.first_times[1:] < each.timeline.last_times[:-1]).sum())
        for each in backtest.machines
    )
    if count > _MAX_OVERLAP_FRACTION * sum(len(each.x) for each in backtest.machines):
        warnings.append(
            f"Warning: windows overlap in time ({count:,} of them). If they "
            "come from different machines, name the column with --machine-column."
        )
    return warnings


def _build_key_figures(backtest: Backtest, totals: Totals) -> list[KeyFigure]:
    healthy_windows = format_count(totals.healthy_window_count, "healthy window")
    figures = [KeyFigure(f"{totals.false_alarm_count:,}", "false alarms", f"in {healthy_windows}")]
    if totals.false_alarms_per_week is not None and totals.healthy_duration_s:
        figures[0] = KeyFigure(
            str(Quantity(totals.false_alarms_per_week, 2)),
            "false alarms a week" + (" per machine" if len(backtest.machines) > 1 else ""),
            f"{totals.false_alarm_count:,} in {format_duration(totals.healthy_duration_s)} "
            "without an event",
        )
    if totals.event_count:
        figures.append(
            KeyFigure(
                f"{totals.events_caught:,} of {totals.event_count:,}",
                "events caught",
                f"by {format_count(totals.alarm_count, 'alarm')} in all",
            )
        )
    if totals.median_delay_windows is not None:
        delay_count = sum(
            outcome.delay is not None for each in backtest.machines for outcome in each.outcomes
        )
        figures.append(
            KeyFigure(
                _format_delay(totals.median_delay_s, totals.median_delay_windows),
                "median delay",
                f"of {format_count(delay_count, 'event')}",
            )
        )
    if totals.healthy_window_count:
        figures.append(
            KeyFigure(
                f"{totals.flagged_window_count / totals.healthy_window_count:.1%}",
                "healthy windows flagged",
                f"{totals.flagged_window_count:,} of {totals.healthy_window_count:,}",
            )
        )
    return figures


def _summarize_backtest(backtest: Backtest, totals: Totals) -> list[str]:
    machines, rule = backtest.machines, backtest.settings.alarm_rule
    sentences = [f"Replayed {format_count(totals.window_count, 'window')}"]
    sentences[0] += f" of {len(machines):,} machines" if len(machines) > 1 else ""
    if backtest.has_dates:
        start = min(each.timeline.first_times[0] for each in machines)
        end = max(each.timeline.last_times[-1] for each in machines)
        first, last = (_format_time(machines[0].timeline.serialize_time(x)) for x in (start, end))
        sentences[0] += f", from {first} to {last}."
    else:
        sentences[0] += ". The data has no dates, so times are window indices."
    if not backtest.has_events:
        sentences.append(
            "It has no labels, so it is taken as healthy and every alarm counts as false. "
            "Give known faults with --events or --label."
        )
    elif not totals.event_count:
        sentences.append("No event overlaps a window.")
    if totals.alarm_window_count:
        alarm_fraction = totals.alarm_window_count / totals.healthy_window_count
        sentences.append(f"An alarm was open during {alarm_fraction:.1%} of the healthy windows.")
    if untrusted_count := sum(
        int((each.is_flagged & ~each.is_faulty & ~each.is_in_event).sum()) for each in machines
    ):
        sentences.append(
            f"Of the flagged healthy windows, {untrusted_count:,} were only untrusted, which "
            "raises no alarm. The command fogward check gives the causes."
        )
    outcomes = [outcome for each in machines for outcome in each.outcomes]
    event_counts = {
        "Missed events shorter than the "
        f"{format_count(rule.min_faulty_windows, 'window')} that open an alarm": sum(
            not each.alarm and 0 < len(each.window_indices) < rule.min_faulty_windows
            for each in outcomes
        ),
        "Events caught only by an alarm that was already open": sum(
            each.alarm is not None and each.delay is None for each in outcomes
        ),
        "Events during a gap or a stop, which are not counted": totals.events_without_data,
    }
    event_sentences = [f"{title}: {count:,}." for title, count in event_counts.items() if count]
    paragraphs = [" ".join(sentences), " ".join(event_sentences)]
    return [*filter(None, paragraphs), *describe_confusions(backtest.sensitivity)]


def _describe_method(backtest: Backtest) -> list[str]:
    settings, rule = backtest.settings, backtest.settings.alarm_rule
    lines = [
        f"An alarm opens when {rule.min_faulty_windows} of the latest {rule.lookback_windows} "
        f"windows are unknown or a known fault, and closes after {rule.clear_after_windows} "
        "trusted healthy ones. It is a false alarm if none of the windows that opened it overlaps "
        "an event.",
        "An event is caught if one of its windows opens an alarm or keeps one open. The delay runs "
        "from the event's start to the last sample of the window that opens the alarm.",
        "A healthy window overlaps no event. It is flagged if it is unknown, a known fault or "
        "untrusted.",
    ]
    if settings.lead_time_s:
        lines.append(f"Each event includes the {format_duration(settings.lead_time_s)} before it.")
    if settings.disabled_channels:
        lines.append(f"Disabled channels: {', '.join(settings.disabled_channels)}.")
    return lines


def _render_plots(backtest: Backtest) -> list[str | Plot]:
    from pipelines.backtest.plots import render_machine_plot

    ranked = sorted(backtest.machines, key=lambda each: -len(each.alarms))
    parts: list[str | Plot] = [
        render_machine_plot(backtest.guard, each) for each in ranked[:MAX_PLOTTED_MACHINES]
    ]
    if len(parts) < len(ranked):
        parts.insert(0, f"The {len(parts)} machines with the most alarms, of {len(ranked):,}.")
    return parts


def _build_machine_table(backtest: Backtest) -> list[Table]:
    if len(backtest.machines) == 1:
        return []
    rows: list[list[Cell]] = []
    for replay in backtest.machines:
        totals = Totals.from_machines([replay])
        flagged_percent = (
            100 * totals.flagged_window_count / (totals.healthy_window_count or np.nan)
        )
        rows.append(
            [
                replay.machine,
                totals.window_count,
                flagged_percent,
                totals.false_alarm_count,
                totals.false_alarms_per_week,
                totals.event_count,
                totals.events_caught,
            ]
        )
    header = ["Machine", "Windows", "Flagged, %", "False alarms", "A week", "Events", "Caught"]
    return [Table("Each machine has its own context and alarms.", header, rows, headline=True)]


def _build_class_table(backtest: Backtest) -> list[Table]:
    """Return the events' totals by class, if there are too many events to read one by one."""
    outcomes_by_class = defaultdict(list)
    for replay in backtest.machines:
        for outcome in replay.outcomes:
            if outcome.window_indices:
                outcomes_by_class[outcome.event.name].append(outcome)
    if sum(map(len, outcomes_by_class.values())) <= _VISIBLE_ROW_COUNT:
        return []
    min_windows = backtest.settings.alarm_rule.min_faulty_windows
    rows: list[list[Cell]] = []
    for name, outcomes in sorted(outcomes_by_class.items(), key=lambda pair: -len(pair[1])):
        long_outcomes = [each for each in outcomes if len(each.window_indices) >= min_windows]
        counts = [
            f"{sum(each.alarm is not None for each in part):,} of {len(part):,}"
            for part in (outcomes, long_outcomes)
        ]
        rows.append([name, *counts])
    header = ["Class", "All events", f"Events of {min_windows} or more windows"]
    caption = "The events caught, by class."
    return [Table(caption, header, rows, headline=True, visible_row_count=_VISIBLE_ROW_COUNT)]


def _build_event_table(backtest: Backtest) -> list[Table]:
    def describe_outcome(event: dict[str, Any]) -> str:
        if event["delay_windows"] is not None:
            return f"Caught, delay {_format_delay(event['delay_s'], event['delay_windows'])}"
        if event["caught"]:
            return "Alarm already open"
        return "Missed" if event["window_count"] else "No data"

    rows = [
        [
            _format_time(event["start"]),
            event["machine"],
            describe_outcome(event),
            event["class"],
            event["window_count"],
            event["flagged_window_count"],
        ]
        for replay in backtest.machines
        for event in serialize_events(replay)
    ]
    header = ["Start", "Machine", "Outcome", "Class", "Windows", "Flagged"]
    return _build_listing("Each event, and how many of its windows were flagged.", header, rows)


def _build_alarm_table(backtest: Backtest) -> list[Table]:
    rows: list[list[Cell]] = [
        [
            _format_time(record["opened_at"]),
            replay.machine,
            "False alarm" if record["is_false"] else "Event",
            "Still open" if alarm.closed_index is None else _format_time(record["closed_at"]),
            ", then ".join(alarm.faults) + ("" if alarm.trusted else " (untrusted)"),
            describe_sensors(alarm.sensors),
        ]
        for replay in backtest.machines
        for alarm, record in zip(replay.alarms, serialize_alarms(replay), strict=True)
    ]
    header = ["Opened", "Machine", "Match", "Closed", "Prediction", "Sensors"]
    return _build_listing("Each alarm, with the sensors that it named on opening.", header, rows)


def _build_listing(caption: str, header: list[str], rows: Sequence[list[Cell]]) -> list[Table]:
    """Return a table of the first `rows`, if any. Its second column is the machine, if named."""
    if not rows:
        return []
    if len(rows) > MAX_TABLE_ROWS:
        caption += f" The first {MAX_TABLE_ROWS} of {len(rows):,}; --json lists all."
    rows = rows[:MAX_TABLE_ROWS]
    if rows[0][1] is None:
        header, rows = [header[0], *header[2:]], [[row[0], *row[2:]] for row in rows]
    return [Table(caption, header, rows, headline=True, visible_row_count=_VISIBLE_ROW_COUNT)]


def _format_time(time: str | int) -> str:
    """Format an ISO timestamp or a window index."""
    if isinstance(time, int):
        return f"window {time:,}"
    return time.removesuffix(":00").replace("T", " ")


def _format_delay(delay_s: float | None, delay_windows: float) -> str:
    if delay_s is None:
        return f"{delay_windows:g} window{'' if delay_windows == 1 else 's'}"
    if delay_s == 0:
        return "0 s"
    return format_duration(abs(delay_s)) + (" early" if delay_s < 0 else "")
