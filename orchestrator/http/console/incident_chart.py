"""Builds one incident's resilience curve from a bounded number of results."""

import sqlite3
from dataclasses import replace

import numpy as np

from orchestrator.history.alerts import Alert
from orchestrator.history.machine_results import sample_results
from orchestrator.monitoring.plant_report.incident_curves import (
    IncidentCurve,
    IncidentCurveBuilder,
    compute_curve_step,
    read_lost_attempts,
)
from orchestrator.monitoring.resilience import DEFAULT_THRESHOLD
from orchestrator.monitoring.resilience_chart import ChartLayout, compute_chart_layout

MAX_TASKS = 1000
_EDGE_TASK_COUNT = 350
"""A longer incident keeps this many tasks at each end, where P falls and recovers."""


def build_incident_chart(
    database: sqlite3.Connection, alert: Alert, now: float
) -> tuple[IncidentCurve, ChartLayout | None]:
    """Return the curve, and its layout if it has any result. A sampled curve is an estimate."""
    builder = IncidentCurveBuilder(database, alert, now)
    rows, is_partial = sample_results(
        database, builder.machine or "", builder.start, builder.stop, MAX_TASKS, _EDGE_TASK_COUNT
    )
    if not alert.drill:
        rows = [real_row for row in rows if (real_row := row.get_real_row())]
    steps = np.array(sorted(map(compute_curve_step, rows))).reshape(-1, 4)
    builder.add_steps(steps, read_lost_attempts(database, rows))
    incident_curve = builder.build_incident_curve(database)
    if is_partial:
        incident_curve = replace(incident_curve, is_estimated=True, task_counts={})
    if incident_curve.curve is None:
        return incident_curve, None
    incident = alert.details
    return incident_curve, compute_chart_layout(
        incident_curve.curve,
        (builder.start, min(builder.stop, now)),
        (incident.opened_at, incident.closed_at or now),
        incident_curve.resilience,
        incident_curve.mitigations,
        DEFAULT_THRESHOLD,
        incident.opened_at,
    )
