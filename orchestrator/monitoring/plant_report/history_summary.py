"""Aggregates a time range of the history, in one pass over its results."""

import heapq
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from orchestrator.core.incidents import Incident, Topic
from orchestrator.core.shadow_names import is_shadow_name
from orchestrator.history.alerts import (
    ALERT_TYPES,
    Alert,
    AlertType,
    RolloutRow,
    iter_alerts_in_range,
    query_rollouts,
)
from orchestrator.history.results import (
    HistoryResultRow,
    ResultFilter,
    get_time_range,
    iter_result_pages,
)
from orchestrator.monitoring.plant_report.incident_curves import (
    IncidentCurve,
    IncidentCurveBuilder,
    compute_curve_step,
    read_lost_attempts,
)
from orchestrator.monitoring.plant_report.machine_totals import (
    TIMELINE_COLUMN_COUNT,
    MachineTotals,
    MachineTotalsAccumulator,
)
from pipelines.errors import InputError

MAX_LISTED_ALERTS = 100
"""The report lists this many alarms (the latest) and incidents (open first, then longest)."""


@dataclass
class AlertStatistics:
    """Totals over one subject's alarms, or over its incidents on one topic."""

    count: int = 0
    total_duration_s: float = 0.0
    max_duration_s: float = 0.0
    timeline_columns: set[int] = field(default_factory=set)


@dataclass(frozen=True)
class HistorySummary:
    start: float
    stop: float
    includes_injected: bool
    machines: dict[str, MachineTotals]
    alert_statistics: dict[tuple[str, str], AlertStatistics]
    """By subject and topic, where an alarm's topic is "alarm"."""
    alarms: list[Alert]
    incident_curves: list[IncidentCurve]
    rollouts: list[RolloutRow]


def summarize_history(
    database: sqlite3.Connection, result_filter: ResultFilter, now: float | None = None
) -> HistorySummary:
    """Return the summary of the time range of `result_filter`.

    Pass `now` for a running plant, so that open alerts count as lasting until then.
    """
    start, stop = _get_report_period(database, result_filter, now)
    alert_statistics: defaultdict[tuple[str, str], AlertStatistics] = defaultdict(AlertStatistics)

    def get_duration_s(alert: Alert) -> float:
        return min(alert.details.closed_at or stop, stop) - max(alert.details.opened_at, start)

    def iter_and_count_alerts(alert_type: AlertType) -> Iterator[Alert]:
        for alert in iter_alerts_in_range(database, alert_type, start, stop):
            if alert.drill and not result_filter.include_drills:
                continue
            topic = alert.details.topic if isinstance(alert.details, Incident) else alert_type
            statistics = alert_statistics[alert.subject, topic]
            duration_s = get_duration_s(alert)
            statistics.count += 1
            statistics.total_duration_s += duration_s
            statistics.max_duration_s = max(statistics.max_duration_s, duration_s)
            start_offset_s = max(alert.details.opened_at, start) - start
            first_column, last_column = (
                min(
                    int(offset_s / (stop - start) * TIMELINE_COLUMN_COUNT),
                    TIMELINE_COLUMN_COUNT - 1,
                )
                for offset_s in (start_offset_s, start_offset_s + duration_s)
            )
            statistics.timeline_columns.update(range(first_column, last_column + 1))
            if topic is not Topic.BALANCE:
                yield alert

    alarms = heapq.nlargest(
        MAX_LISTED_ALERTS, iter_and_count_alerts("alarm"), key=lambda alert: alert.details.opened_at
    )
    listed_incidents = heapq.nlargest(
        MAX_LISTED_ALERTS,
        iter_and_count_alerts("incident"),
        key=lambda alert: (alert.details.closed_at is None, get_duration_s(alert)),
    )
    builders = [IncidentCurveBuilder(database, alert, stop) for alert in listed_incidents]
    accumulator = MachineTotalsAccumulator(start, stop)
    # An incident that crosses the period's boundary is still measured in full.
    earliest = min([start, *(builder.start for builder in builders)])
    latest = max([stop, *(builder.stop for builder in builders)])
    for since, until in pairwise([earliest, start, stop, latest]):
        for page in iter_result_pages(
            database, ResultFilter((), since, until, result_filter.include_drills)
        ):
            _update_curve_builders(database, page, builders)
            if since == start:
                accumulator.add_results(page)

    machine_rows = database.execute("SELECT name FROM machines")
    machines = {
        name: MachineTotals() for (name,) in machine_rows if not is_shadow_name(name)
    } | accumulator.machines

    rollouts = query_rollouts(
        database,
        "at BETWEEN ? AND ? ORDER BY number DESC LIMIT ?",
        result_filter.since,
        result_filter.until,
        MAX_LISTED_ALERTS,
    )
    return HistorySummary(
        start,
        stop,
        result_filter.include_drills,
        dict(sorted(machines.items())),
        alert_statistics,
        alarms,
        [builder.build_incident_curve(database) for builder in builders],
        rollouts,
    )


def _get_report_period(
    database: sqlite3.Connection, result_filter: ResultFilter, now: float | None
) -> tuple[float, float]:
    """Return the span of the recorded results and alerts, clipped to `result_filter`."""
    timestamps = [*(get_time_range(database) or ())]
    for alert_type in ALERT_TYPES:
        opened_at = f"json_extract({alert_type}, '$.opened_at')"
        query = f"SELECT min({opened_at}), max(coalesce(closed_at, {opened_at})) FROM {alert_type}s"
        timestamps += filter(None, database.execute(query).fetchone())
    if timestamps and now:
        timestamps.append(now)
    start, stop = (
        max(min(timestamps, default=0), result_filter.since),
        min(max(timestamps, default=-1) + 0.001, result_filter.until),
    )
    if start >= stop:
        raise InputError(
            "the history holds no results or incidents" + (" in that period" if timestamps else "")
        )
    return start, stop


def _update_curve_builders(
    database: sqlite3.Connection,
    result_rows: list[HistoryResultRow],
    builders: Iterable[IncidentCurveBuilder],
) -> None:
    active_builders = [
        builder
        for builder in builders
        if builder.machine
        and builder.start <= result_rows[-1].at
        and result_rows[0].at < builder.stop
    ]
    if not active_builders:
        return
    steps: dict[str | None, list[tuple[float, ...]]] = {
        builder.machine: [] for builder in active_builders
    }
    for result_row in result_rows:
        if result_row.machine in steps:
            steps[result_row.machine].append(compute_curve_step(result_row))
    arrays = {machine: np.array(rows).reshape(-1, 4) for machine, rows in steps.items()}
    lost_attempts = read_lost_attempts(database, result_rows)
    for builder in active_builders:
        builder.add_steps(arrays[builder.machine], lost_attempts)
