"""Describes alarms and incidents for the console, with what operators and mitigators did."""

import sqlite3
from dataclasses import dataclass
from enum import Enum

from orchestrator.core.incidents import Topic
from orchestrator.history.alerts import Alert, AlertType, find_alert, list_incident_mitigations
from orchestrator.history.operator_actions import AlarmHandling, read_alarm_handling
from orchestrator.history.reader import MitigationRow
from pipelines.alarms import Alarm


class Condition(Enum):
    """The state of a machine, a node or an alert, worst first. Its severity selects its icon."""

    ALARM = "Alarm", "critical"
    OFFLINE = "Offline", "critical"
    QUARANTINED = "Quarantined", "critical"
    INCIDENT = "Incident", "warning"
    AVOIDED = "Avoided", "warning"
    ACKNOWLEDGED = "Alarm, acknowledged", "warning"
    SHELVED = "Alarm, shelved", "info"
    DRILL = "Drill", "info"
    LOADING = "Loading", "info"
    UNKNOWN = "Unknown", "none"
    IDLE = "Waiting for data", "none"
    NORMAL = "Normal", "ok"
    ADVICE = "Advice", "info"
    CLOSED = "Closed", "ok"
    RETIRED = "Retired", "none"

    def __init__(self, text: str, severity: str) -> None:
        self.text, self.severity = text, severity
        self.rank = len(type(self).__members__)


@dataclass(frozen=True)
class AlertView:
    alert: Alert
    handling: AlarmHandling | None
    """None for an incident."""
    mitigations: list[MitigationRow]

    @property
    def is_node_incident(self) -> bool:
        return not isinstance(details := self.alert.details, Alarm) and details.topic is Topic.NODE

    @property
    def condition(self) -> Condition:
        details = self.alert.details
        if details.closed_at is not None:
            return Condition.CLOSED
        if self.alert.drill:
            return Condition.DRILL
        if not isinstance(details, Alarm):
            return Condition.ADVICE if details.topic is Topic.BALANCE else Condition.INCIDENT
        if self.handling and self.handling.shelving:
            return Condition.SHELVED
        if self.handling and self.handling.acknowledgement:
            return Condition.ACKNOWLEDGED
        return Condition.ALARM


def build_alert_view(database: sqlite3.Connection, alert: Alert, now: float) -> AlertView:
    if isinstance(alert.details, Alarm):
        return AlertView(alert, read_alarm_handling(database, alert.details, now), [])
    return AlertView(alert, None, list_incident_mitigations(database, alert.details.id))


def list_closed_alerts(
    database: sqlite3.Connection, alert_type: AlertType, subject: str | None, limit: int, now: float
) -> list[AlertView]:
    """Return the `limit` alerts that closed last, newest first. None selects every subject."""
    # An id starts with its subject, so the index of ids finds a subject's alerts.
    condition = "id > ?1 || '/' AND id < ?1 || '0'" if subject else "?1 IS NULL"
    rows = database.execute(
        f"SELECT id FROM {alert_type}s WHERE closed_at IS NOT NULL AND {condition}"
        " ORDER BY closed_at DESC LIMIT ?2",
        (subject, limit),
    ).fetchall()
    alerts = (find_alert(database, alert_id) for (alert_id,) in rows)
    return [
        build_alert_view(database, alert, now)
        for alert in alerts
        if alert and subject in (None, alert.subject)
    ]
