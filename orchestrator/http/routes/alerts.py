"""Alarms, incidents, and the timelines of `fogward explain`."""

import heapq
import math
import sqlite3
import time
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query

from orchestrator.history import alerts
from orchestrator.history.database import open_directory_history
from orchestrator.history.operator_actions import read_alarm_handling
from orchestrator.http.concurrency import limit_concurrency
from orchestrator.http.context import Plant
from orchestrator.http.schemas import Limit, Name, RecordId, TimeRange
from orchestrator.monitoring.serializers import (
    JsonObject,
    serialize_alarm_handling,
    serialize_alert,
)
from orchestrator.monitoring.timeline import build_timeline, serialize_timeline
from pipelines.alarms import Alarm

router = APIRouter(tags=["alarms and incidents"], dependencies=[limit_concurrency("query")])


@dataclass
class _AlertQuery:
    time_range: TimeRange
    state: Literal["open", "closed", "all"] = "all"
    limit: Limit = 100

    def select_alerts(
        self, database: sqlite3.Connection, alert_type: alerts.AlertType, subject: str | None
    ) -> list[alerts.Alert]:
        since, until = self.time_range
        # An open alert matches any start, and the index then skips the closed ones.
        start = math.inf if self.state == "open" else since
        matches = (
            alert
            for alert in alerts.iter_alerts_in_range(database, alert_type, start, until, subject)
            if alert.details.opened_at < until
            and (self.state != "closed" or alert.details.closed_at is not None)
        )
        return heapq.nlargest(self.limit, matches, key=lambda alert: alert.details.opened_at)


_Query = Annotated[_AlertQuery, Depends()]


@router.get("/alarms")
def list_alarms(
    plant: Plant, query: _Query, machine: Annotated[Name | None, Query()] = None
) -> list[JsonObject]:
    """Return the alarms that were open at any time in the range, newest first."""
    with open_directory_history(plant.state_directory) as database:
        return [
            serialize_alert(alert)
            | serialize_alarm_handling(read_alarm_handling(database, alert.details, time.time()))
            for alert in query.select_alerts(database, "alarm", machine)
            if isinstance(alert.details, Alarm)
        ]


@router.get("/incidents")
def list_incidents(
    plant: Plant,
    query: _Query,
    subject: Annotated[Name | None, Query(description="A machine or a node.")] = None,
) -> list[JsonObject]:
    """Return the incidents that were open at any time in the range, newest first."""
    with open_directory_history(plant.state_directory) as database:
        return [
            serialize_alert(alert, alerts.list_incident_mitigations(database, alert.details.id))
            for alert in query.select_alerts(database, "incident", subject)
        ]


@router.get("/explanation")
def get_explanation(plant: Plant, record_id: Annotated[RecordId, Query(alias="id")]) -> JsonObject:
    """Return the document of `fogward explain ID --json`."""
    return serialize_timeline(build_timeline(plant.state_directory, record_id))
