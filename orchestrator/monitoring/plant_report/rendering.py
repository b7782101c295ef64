"""Renders a `HistorySummary` as a self-contained HTML page, and as JSON."""

from collections import Counter
from collections.abc import Collection
from dataclasses import asdict
from itertools import groupby

import numpy as np

from fognode.wire.result import STATUS_NAMES
from orchestrator.core.incidents import Incident, Topic
from orchestrator.history.alerts import Alert
from orchestrator.monitoring import formatting
from orchestrator.monitoring.plant_report.history_summary import MAX_LISTED_ALERTS, HistorySummary
from orchestrator.monitoring.plant_report.incident_curves import IncidentCurve
from orchestrator.monitoring.plant_report.machine_totals import TIMELINE_COLUMN_COUNT, MachineTotals
from orchestrator.monitoring.resilience import DEFAULT_DELTA_S, DEFAULT_THRESHOLD
from orchestrator.monitoring.resilience_chart import compute_chart_layout
from orchestrator.monitoring.serializers import (
    JsonObject,
    serialize_alert,
    serialize_rollout,
)
from pipelines.alarms import Alarm
from pipelines.arrays import Ints
from pipelines.formatting import format_count, format_iso_timestamp
from pipelines.reporting.document import MISSING_VALUE
from pipelines.reporting.html import create_environment

EXPANDED_INCIDENT_COUNT = 6
BAR_HEIGHT = 24


def render_plant_report(history_summary: HistorySummary) -> str:
    """Return the page. Its template reads only dictionaries and the keys of the JSON summary."""
    environment = create_environment(__package__)
    environment.filters.update(
        time=formatting.format_local_time,
        source_time=_format_source_time,
        duration=formatting.format_duration,
        count=format_count,
        percent=_format_percent,
    )
    task_counts_by_node = sum(
        (totals.task_counts_by_node for totals in history_summary.machines.values()), Counter[str]()
    )
    return environment.get_template("plant.html.jinja").render(
        summary=serialize_plant_report(history_summary),
        start=history_summary.start,
        stop=history_summary.stop,
        includes_drills=history_summary.includes_injected,
        machines={
            name: _build_machine_view(history_summary, name) for name in history_summary.machines
        },
        alert_statistics=[
            {
                "subject": subject,
                "topic": topic,
                "count": statistics.count,
                "total_s": statistics.total_duration_s,
                "longest_s": statistics.max_duration_s,
            }
            for (subject, topic), statistics in history_summary.alert_statistics.items()
        ],
        incidents=list(map(_build_incident_view, history_summary.incident_curves)),
        alarms=list(map(_build_alert_view, history_summary.alarms)),
        rollouts=[
            (rollout.at, rollout.machine, rollout.failed, formatting.describe_rollout(rollout))
            for rollout in history_summary.rollouts
        ],
        nodes=dict(sorted(task_counts_by_node.items())),
        time_zone=formatting.get_timezone_name(),
        statuses=STATUS_NAMES,
        column_count=TIMELINE_COLUMN_COUNT,
        bar_height=BAR_HEIGHT,
        max_listed=MAX_LISTED_ALERTS,
        expanded_count=EXPANDED_INCIDENT_COUNT,
        threshold=DEFAULT_THRESHOLD,
        delta_s=DEFAULT_DELTA_S,
    )


def serialize_plant_report(history_summary: HistorySummary) -> JsonObject:
    completed_count = sum(
        totals.completed_task_count for totals in history_summary.machines.values()
    )
    failed_count = sum(totals.error_counts.total() for totals in history_summary.machines.values())
    counts_by_topic: Counter[str] = Counter()
    for (_, topic), statistics in history_summary.alert_statistics.items():
        counts_by_topic[topic] += statistics.count

    return {
        "since": format_iso_timestamp(history_summary.start),
        "until": format_iso_timestamp(history_summary.stop),
        "tasks": {"submitted": completed_count + failed_count, "answered": completed_count},
        "alarm_count": counts_by_topic["alarm"],
        "incident_count": counts_by_topic.total()
        - counts_by_topic["alarm"]
        - counts_by_topic[Topic.BALANCE],
        "machines": {
            name: _serialize_machine_totals(totals)
            for name, totals in history_summary.machines.items()
        },
        "alarms": [serialize_alert(alarm) for alarm in history_summary.alarms],
        "incidents": [
            _serialize_incident_curve(curve) for curve in history_summary.incident_curves
        ],
        "rollouts": [serialize_rollout(rollout) for rollout in history_summary.rollouts],
    }


def _serialize_machine_totals(totals: MachineTotals) -> JsonObject:
    return {
        "answered": totals.completed_task_count,
        "errors": dict(totals.error_counts),
        "windows": dict(zip(STATUS_NAMES, totals.timeline.sum(0).tolist(), strict=True)),
        "classes": dict(totals.class_counts),
        "labelled_windows": totals.label_pair_counts.total(),
        "macro_f1": totals.macro_f1,
        "trusted_but_wrong": totals.trusted_error_count if totals.label_pair_counts else None,
        "max_anomaly_score": totals.max_anomaly_score and round(totals.max_anomaly_score, 4),
        "deviant_channels": dict(totals.deviant_channel_counts.most_common()),
        "first_observed_at": format_iso_timestamp(totals.source_timeline.start),
        "last_observed_at": format_iso_timestamp(totals.source_timeline.stop),
    }


def _serialize_incident_curve(incident_curve: IncidentCurve) -> JsonObject:
    """Return the incident and its metrics, with t1, t2 and t3 in seconds from its opening."""
    metrics = dict.fromkeys(("t1", "t2", "t3", "fd", "re", "pr", "rr"))
    metrics |= asdict(incident_curve.resilience) if incident_curve.resilience else {}
    opened_at = incident_curve.alert.details.opened_at
    metrics |= {
        name: timestamp - opened_at
        for name in ("t1", "t2", "t3")
        if (timestamp := metrics[name]) is not None
    }
    return {
        **serialize_alert(incident_curve.alert, incident_curve.mitigations),
        "machine": incident_curve.machine,
        "outcome": incident_curve.outcome,
        "estimated": incident_curve.is_estimated,
        **metrics,
    }


def _format_percent(fraction: float | None) -> str:
    """Return `fraction` as a percentage that is 0% or 100% only if it is exactly so."""
    if fraction is None:
        return MISSING_VALUE
    return (
        "<0.1%" if 0 < fraction < 0.001 else ">99.9%" if 0.999 < fraction < 1 else f"{fraction:.1%}"
    )


def _build_machine_view(history_summary: HistorySummary, name: str) -> JsonObject:
    totals = history_summary.machines[name]
    alarms = history_summary.alert_statistics.get((name, "alarm"))
    return _serialize_machine_totals(totals) | {
        "window_count": int(totals.timeline.sum()),
        "class_counts": totals.class_counts.most_common(),
        "error_counts": totals.error_counts.most_common(),
        "status_paths": _build_status_paths(totals.timeline),
        "source_timeline": _build_source_timeline_view(history_summary, name),
        "alarm_path": _build_band_path(alarms.timeline_columns if alarms else ()),
        "failure_path": _build_band_path(totals.failure_columns),
    }


def _format_source_time(unix_time: float | None) -> str:
    """Format in UTC, in which a timestamp without an offset reads as its source wrote it."""
    text = format_iso_timestamp(unix_time)
    return text[:19].replace("T", " ") if text else MISSING_VALUE


def _build_source_timeline_view(history_summary: HistorySummary, name: str) -> JsonObject | None:
    """Return the statuses and listed alarms of the machine `name` on its source's clock."""
    if not (timeline := history_summary.machines[name].source_timeline):
        return None
    column_count, alarm_columns = timeline.get_column_count(TIMELINE_COLUMN_COUNT), set[int]()
    for alert in history_summary.alarms:
        alarm = alert.details
        if isinstance(alarm, Alarm) and alarm.machine == name and alarm.observed_at:
            until = timeline.stop if alarm.closed_at is None else alarm.observed_until
            times = np.array([alarm.observed_at, until or alarm.observed_at])
            first_column, last_column = timeline.find_columns(times, column_count).tolist()
            alarm_columns.update(range(first_column, last_column + 1))
    return {
        "start": timeline.start,
        "stop": timeline.stop,
        "column_count": column_count,
        "status_paths": _build_status_paths(timeline.count_by_column(column_count)),
        "alarm_path": _build_band_path(alarm_columns),
    }


def _build_alert_view(alert: Alert) -> JsonObject:
    return {
        "id": alert.details.id,
        "subject": alert.subject,
        "is_drill": alert.drill,
        "opened_at": alert.details.opened_at,
        "closed_at": alert.details.closed_at,
        "observed_at": alert.details.observed_at if isinstance(alert.details, Alarm) else None,
        "description": formatting.describe_alert(alert.details),
    }


def _build_incident_view(incident_curve: IncidentCurve) -> JsonObject:
    incident = incident_curve.alert.details
    assert isinstance(incident, Incident)
    hazard_interval = incident.opened_at, incident.closed_at or incident_curve.time_range[1]
    return _build_alert_view(incident_curve.alert) | {
        "topic": incident.topic,
        "layer": incident.layer,
        "modes": sorted({finding.mode for finding in incident.findings if finding.mode}),
        "machine": incident_curve.machine,
        "outcome": incident_curve.outcome,
        "is_estimated": incident_curve.is_estimated,
        "metrics": incident_curve.resilience,
        "task_counts": incident_curve.task_counts,
        "mitigations": [
            (
                formatting.describe_mitigation(mitigation.mitigation),
                mitigation.applied_at,
                mitigation.undone_at,
            )
            for mitigation in incident_curve.mitigations
        ],
        "chart": incident_curve.curve
        and compute_chart_layout(
            incident_curve.curve,
            incident_curve.time_range,
            hazard_interval,
            incident_curve.resilience,
            incident_curve.mitigations,
            DEFAULT_THRESHOLD,
            incident.opened_at,
        ),
    }


def _build_status_paths(timeline: Ints) -> dict[str, str]:
    """Return the SVG path of each status, for stacked bars that each fill `BAR_HEIGHT`."""
    paths = dict.fromkeys(STATUS_NAMES, "")
    for column, counts in enumerate(timeline.tolist()):
        top = 0.0
        for name, count in reversed(list(zip(STATUS_NAMES, counts, strict=True))):
            if count:
                height = min(max(BAR_HEIGHT * count / sum(counts), 1.5), BAR_HEIGHT - top)
                paths[name] += f"M{column} {top:.1f}h1v{height:.1f}h-1z"
                top += height
    return paths


def _build_band_path(columns: Collection[int]) -> str:
    """Return an SVG path with one horizontal line for each consecutive run of `columns`."""
    runs = (
        list(run)
        for is_included, run in groupby(range(TIMELINE_COLUMN_COUNT), columns.__contains__)
        if is_included
    )
    return "".join(f"M{run[0]} 0h{len(run)}" for run in runs)
