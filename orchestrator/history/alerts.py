"""Queries alarms, incidents and rollouts. No query's cost grows with the number of results."""

import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from fognode.machine_alarms import ALARM_ADAPTER
from orchestrator.core.incidents import Incident
from orchestrator.history.reader import INCIDENT_ADAPTER, MitigationRow, read_mitigations
from pipelines.alarms import Alarm

AlertType = Literal["alarm", "incident"]
ALERT_TYPES: tuple[AlertType, ...] = ("alarm", "incident")


@dataclass(frozen=True, slots=True)
class Alert:
    """The latest revision of an alarm or an incident."""

    alert_type: AlertType
    revision: int
    drill: bool
    details: Alarm | Incident

    @property
    def subject(self) -> str:
        return self.details.machine if isinstance(self.details, Alarm) else self.details.subject


@dataclass(frozen=True, slots=True)
class RolloutRow:
    sequence_number: int
    at: float
    machine: str
    bundle: str
    state: str
    detail: str

    @property
    def failed(self) -> bool:
        return self.state != "in_service"


def list_open_alerts(database: sqlite3.Connection, alert_type: AlertType) -> list[Alert]:
    return sorted(
        _query_alerts(database, alert_type, "closed_at IS NULL"),
        key=lambda alert: alert.details.opened_at,
    )


def list_alerts_after(
    database: sqlite3.Connection, alert_type: AlertType, revision: int, limit: int
) -> list[Alert]:
    return list(
        _query_alerts(
            database, alert_type, "revision > ? ORDER BY revision LIMIT ?", revision, limit
        )
    )


def find_alert(database: sqlite3.Connection, alert_id: str) -> Alert | None:
    return next(
        (
            alert
            for alert_type in ALERT_TYPES
            for alert in _query_alerts(database, alert_type, "id = ?", alert_id)
        ),
        None,
    )


def iter_alerts_in_range(
    database: sqlite3.Connection,
    alert_type: AlertType,
    start: float,
    stop: float,
    subject: str | None = None,
) -> Iterator[Alert]:
    """Yield the alerts that were open at any time from `start` to `stop`, in Unix seconds."""
    subject_key = "machine" if alert_type == "alarm" else "subject"
    condition = (
        "(closed_at IS NULL OR closed_at >= ?1)"
        f" AND json_extract({alert_type}, '$.opened_at') <= ?2"
        f" AND (?3 IS NULL OR json_extract({alert_type}, '$.{subject_key}') = ?3)"
    )
    return _query_alerts(database, alert_type, condition, start, stop, subject)


def _query_alerts(
    database: sqlite3.Connection, alert_type: AlertType, condition: str, *values: object
) -> Iterator[Alert]:
    rows = database.execute(
        f"SELECT revision, drill, {alert_type} FROM {alert_type}s WHERE {condition}", values
    )
    for revision, drill, text in rows:
        details = (ALARM_ADAPTER if alert_type == "alarm" else INCIDENT_ADAPTER).validate_json(text)
        yield Alert(alert_type, revision, bool(drill), details)


def list_incident_mitigations(
    database: sqlite3.Connection, incident_id: str
) -> list[MitigationRow]:
    return read_mitigations(database, "incident = ?", incident_id)


def query_rollouts(
    database: sqlite3.Connection, condition: str, *values: object
) -> list[RolloutRow]:
    query = f"SELECT number, at, machine, bundle, state, detail FROM rollouts WHERE {condition}"
    return [RolloutRow(*row) for row in database.execute(query, values)]


def list_latest_rollouts(database: sqlite3.Connection) -> list[RolloutRow]:
    """Return the latest rollout of each machine that has one, sorted by machine."""
    condition = "number IN (SELECT max(number) FROM rollouts GROUP BY machine) ORDER BY machine"
    return query_rollouts(database, condition)


def list_agent_notifications(
    database: sqlite3.Connection, after_number: int, limit: int
) -> list[tuple[int, str, str]]:
    """Return the number, receiver and JSON body of the notifications that agents have relayed."""
    query = "SELECT number, receiver, body FROM agent_notifications WHERE number > ?"
    return database.execute(f"{query} ORDER BY number LIMIT ?", (after_number, limit)).fetchall()


def get_relay_offset(database: sqlite3.Connection, age_s: float) -> int:
    """Return the number of the last notification that was relayed over `age_s` ago, or 0."""
    query = "SELECT max(number) FROM agent_notifications WHERE at < strftime('%s') - ?"
    return int(database.execute(query, (age_s,)).fetchone()[0] or 0)
