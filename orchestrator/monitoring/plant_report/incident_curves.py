"""Builds an incident's performance curve from the results recorded around it.

Performance P is a task's macro-F1 if it has labels. Otherwise it is the label-free estimate, and a
curve with any such step is marked as estimated.

A real hazard's end is not recorded. For a node it is when the incident closed. For a machine it is
the last result that was not `ok`: a mitigation marks every result, so P that returns only with an
`ok` result returned because the hazard ended.
"""

import json
import math
import sqlite3
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fognode.serde import decode_confidence
from fognode.wire.tensors import CLASS_INDEX_DTYPE, from_tensor
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.incidents import Incident, Topic
from orchestrator.history.alerts import Alert, list_incident_mitigations
from orchestrator.history.reader import MitigationRow
from orchestrator.history.results import HistoryResultRow
from orchestrator.monitoring.plant_report.machine_totals import (
    compute_label_macro_f1,
    get_predicted_names,
)
from orchestrator.monitoring.resilience import (
    DEFAULT_DELTA_S,
    DEFAULT_THRESHOLD,
    DegradationInterval,
    PerformanceCurve,
    RecoveryStatus,
    ResilienceMetrics,
    compute_resilience_metrics,
    find_degradations,
)
from pipelines.arrays import Floats
from pipelines.guard.answer import Status
from pipelines.performance_estimate import estimate_performance

MAX_CURVE_STEPS = 2000
"""A curve with more steps is downsampled, and marked as estimated."""
CONTEXT_TASK_COUNT = 5
MAX_CONTEXT_S = 3600.0
"""A curve extends by `CONTEXT_TASK_COUNT` tasks on each side, within this many seconds."""
MAX_OUTAGES = 1000
_LOST_ATTEMPT_SEARCH_S = 60.0
_RESULT_LAG_S = 0.05
"""The result that opens an incident is recorded within this time of it."""
_FAILED_STATUS = len(Status)

_OUTCOMES_JOIN = "outcomes CROSS JOIN tasks ON tasks.number = task"


@dataclass(frozen=True)
class IncidentCurve:
    alert: Alert
    mitigations: list[MitigationRow]
    machine: str | None
    """The curve's machine. For a node incident, the first that lost an attempt on that node."""
    time_range: tuple[float, float]
    curve: PerformanceCurve | None
    is_estimated: bool
    resilience: ResilienceMetrics | None
    task_counts: dict[str, int]
    """Task counts by what happened to the task itself, apart from any mitigation."""

    @property
    def outcome(self) -> str:
        return RecoveryStatus.from_metrics(self.resilience) if self.curve else "no_results"


def compute_curve_step(result_row: HistoryResultRow) -> tuple[float, float, bool, int]:
    """Return a task's time, its P, whether P is measured (not estimated), and its worst status."""
    if result_row.result.HasField("error"):
        return result_row.at, 0.0, True, _FAILED_STATUS
    status = result_row.result.prediction.status
    if result_row.labels:
        performance = compute_label_macro_f1(
            Counter(zip(result_row.labels, get_predicted_names(result_row), strict=True))
        )
    else:
        performance = get_estimated_f1(result_row.result.prediction)
    return result_row.at, performance, bool(result_row.labels), max(status)


def get_estimated_f1(prediction: pb.Prediction) -> float:
    """Return the stored estimate or, if there is none, one from the uncalibrated confidence."""
    if prediction.estimated_f1:
        return prediction.estimated_f1[0]
    classes = np.frombuffer(prediction.classes, CLASS_INDEX_DTYPE)
    probabilities = from_tensor(prediction.probabilities)
    return estimate_performance(classes, probabilities, decode_confidence(prediction)).macro_f1


class LostAttempt(NamedTuple):
    """An attempt that ended without a prediction."""

    machine: str
    node: str
    sent_at: float
    ended_at: float
    answered_at: float
    """When the task reached its outcome, after this attempt."""


def read_lost_attempts(
    database: sqlite3.Connection, result_rows: list[HistoryResultRow]
) -> list[LostAttempt]:
    results_by_task = {result_row.task_number: result_row for result_row in result_rows}
    rows = database.execute(
        "SELECT task, node, sent_at, ended_at FROM attempts"
        " WHERE task IN (SELECT value FROM json_each(?)) AND lost IS NOT NULL",
        (json.dumps(list(results_by_task)),),
    )
    return [
        LostAttempt(
            results_by_task[task].machine, node, sent_at, ended_at, results_by_task[task].at
        )
        for task, node, sent_at, ended_at in rows
    ]


class IncidentCurveBuilder:
    """Accumulates one incident's curve from pages of results, given in time order."""

    def __init__(self, database: sqlite3.Connection, alert: Alert, until: float) -> None:
        incident = alert.details
        assert isinstance(incident, Incident)
        self._alert, self._incident = alert, incident
        self._end = incident.closed_at or max(until, incident.opened_at)
        is_node_incident = incident.topic is Topic.NODE
        self.machine = (
            _find_affected_machine(database, incident) if is_node_incident else incident.subject
        )
        self.start = (
            _find_context_boundary(database, self.machine, incident.opened_at, -1) - DEFAULT_DELTA_S
        )
        self.stop = _find_context_boundary(database, self.machine, self._end, 1) + DEFAULT_DELTA_S
        self._curve = PerformanceCurve(np.zeros(0), np.zeros(0), self.stop)
        self._is_estimated = False
        self._resumed_at, self._last_marked_at = math.inf, -math.inf
        self._status_counts = np.zeros(_FAILED_STATUS + 1, int)
        self._lost_attempts: list[LostAttempt] = []

    def add_steps(self, steps: Floats, lost_attempts: list[LostAttempt]) -> None:
        """Add `steps`, shape (tasks, 4), from `compute_curve_step`. Only changes of P are kept."""
        self._lost_attempts += (
            attempt
            for attempt in lost_attempts
            if attempt.machine == self.machine and self.start <= attempt.answered_at < self.stop
        )
        del self._lost_attempts[MAX_OUTAGES:]
        timestamps, performance, is_measured, worst_status = steps[
            (self.start <= steps[:, 0]) & (steps[:, 0] < self.stop)
        ].T
        self._is_estimated |= not is_measured.all()
        is_after_opening = timestamps >= self._incident.opened_at
        self._resumed_at = min(self._resumed_at, timestamps[is_after_opening].min(initial=math.inf))
        is_marked = (worst_status > Status.OK) & (timestamps <= self._end)
        self._last_marked_at = timestamps[is_marked].max(initial=self._last_marked_at)
        np.add.at(
            self._status_counts,
            worst_status[is_after_opening & (timestamps <= self._end)].astype(int),
            1,
        )
        times, values = (
            np.append(self._curve.times, timestamps),
            np.append(self._curve.values, performance),
        )
        is_change = np.diff(values, prepend=-1) != 0
        self._curve = PerformanceCurve(times[is_change], values[is_change], self.stop)
        if is_change.sum() > MAX_CURVE_STEPS:
            self._downsample_curve()

    def _downsample_curve(self) -> None:
        """Average the steps in each time bin, except the last step, whose duration is unknown."""
        times, values = self._curve.times, self._curve.values
        bins = (times - self.start) // ((self.stop - self.start) / (MAX_CURVE_STEPS // 2))
        bin_starts = np.flatnonzero(np.diff(bins[:-1], prepend=-1))
        widths = np.maximum(np.diff(times), 1e-9)
        means = np.add.reduceat(values[:-1] * widths, bin_starts) / np.add.reduceat(
            widths, bin_starts
        )
        self._curve = PerformanceCurve(
            np.append(times[bin_starts], times[-1]), np.append(means, values[-1]), self.stop
        )
        self._is_estimated = True

    def build_incident_curve(self, database: sqlite3.Connection) -> IncidentCurve:
        incident = self._incident
        mitigations = list_incident_mitigations(database, incident.id)
        common_fields = self._alert, mitigations, self.machine, (self.start, self.stop)
        if not len(self._curve.times):
            return IncidentCurve(
                *common_fields, None, is_estimated=True, resilience=None, task_counts={}
            )
        outages = [(attempt.sent_at, attempt.answered_at) for attempt in self._lost_attempts]
        action_times, end = [mitigation.applied_at for mitigation in mitigations], self._end
        if incident.topic is Topic.NODE:  # Only attempts lost on this node count.
            node_attempts = [
                attempt for attempt in self._lost_attempts if attempt.node == incident.subject
            ]
            action_times += [attempt.ended_at for attempt in node_attempts]
            end = max(
                (attempt.answered_at for attempt in node_attempts), default=incident.opened_at
            )
            task_counts = {"lost on this node": len(node_attempts)}
        else:
            statuses = (Status.REPAIRED, Status.SUBSTITUTED, Status.UNTRUSTED)
            task_counts = {
                f"marked {status!s}": int(self._status_counts[status]) for status in statuses
            }
        if incident.topic is Topic.SILENCE:  # P is 0 until the next result.
            outages.append((incident.opened_at, self._resumed_at))
        curve = self._curve.apply_outages(outages).slice_interval(-math.inf, self.stop)
        hazard_ended_at = self._end
        if incident.topic is not Topic.NODE and incident.closed_at is not None:
            hazard_ended_at = self._find_hazard_end()
        resilience = _compute_incident_metrics(
            curve, incident.opened_at, end, min(action_times, default=None), hazard_ended_at
        )
        is_onset_unknown = resilience is not None and resilience.t1 == curve.times[0]

        return IncidentCurve(
            *common_fields,
            curve,
            self._is_estimated or bool(is_onset_unknown),
            resilience,
            {description: count for description, count in task_counts.items() if count},
        )

    def _find_hazard_end(self) -> float:
        """Return when a machine's hazard ended. It may have affected no result, as in a silence."""
        if self._last_marked_at >= self._incident.opened_at - _RESULT_LAG_S:
            return self._last_marked_at
        return (
            min(self._end, math.nextafter(self._resumed_at, 0))
            if self._incident.topic is Topic.SILENCE
            else self._end
        )


def _compute_incident_metrics(
    curve: PerformanceCurve,
    start: float,
    end: float,
    mitigated_at: float | None,
    hazard_ended_at: float,
) -> ResilienceMetrics | None:
    """Return the metrics of the degradations that overlap `start` to `end`, merged into one."""
    degradations = find_degradations(curve, DEFAULT_THRESHOLD)
    overlapping = [
        interval
        for interval in degradations
        if interval.t1 <= end and (interval.t3 or math.inf) >= start
    ]
    if not overlapping:
        return None
    merged = DegradationInterval(overlapping[0].t1, overlapping[-1].t3)
    return compute_resilience_metrics(
        curve, merged, mitigated_at, degradations, DEFAULT_DELTA_S, hazard_ended_at
    )


def _find_affected_machine(database: sqlite3.Connection, incident: Incident) -> str | None:
    row = database.execute(
        f"SELECT machine FROM {_OUTCOMES_JOIN} JOIN attempts USING (task) WHERE node = ?"
        " AND lost IS NOT NULL AND outcomes.at BETWEEN ? AND ? ORDER BY outcomes.at LIMIT 1",
        (
            incident.subject,
            incident.opened_at,
            min(incident.closed_at or math.inf, incident.opened_at + _LOST_ATTEMPT_SEARCH_S)
            + DEFAULT_DELTA_S,
        ),
    ).fetchone()
    return row[0] if row else None


def _find_context_boundary(
    database: sqlite3.Connection, machine: str | None, timestamp: float, direction: int
) -> float:
    """Return the time of the last context task after (`direction` 1) or before (-1) `timestamp`.

    Returns `timestamp` if there is none.
    """
    if not machine:
        return timestamp
    rows = database.execute(
        f"SELECT outcomes.at FROM {_OUTCOMES_JOIN}"
        " WHERE machine = ? AND outcomes.at BETWEEN ? AND ?"
        f" ORDER BY outcomes.at {'ASC' if direction > 0 else 'DESC'} LIMIT ?",
        (machine, *sorted([timestamp, timestamp + direction * MAX_CONTEXT_S]), CONTEXT_TASK_COUNT),
    ).fetchall()
    return rows[-1][0] if rows else timestamp
