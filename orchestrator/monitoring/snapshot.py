"""Reads a plant's current state from its gateway and its history.

The cost grows with the number of machines and nodes, not with the length of the history.
"""

import sqlite3
import time
from dataclasses import dataclass
from pathlib import Path

from fognode.notifications.outbox import ReceiverBacklog, read_backlogs
from fognode.wire.errors import PlantError
from fognode.wire.task_client import TaskClient
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.injections import HazardInjection
from orchestrator.core.shadow_names import is_shadow_name
from orchestrator.history import alerts, results
from orchestrator.history.database import HISTORY_FILE_NAME, open_directory_history
from orchestrator.history.operator_actions import (
    AlarmHandling,
    OperatorAction,
    list_disabled_channels,
    read_alarm_handling,
)
from orchestrator.history.reader import MitigationRow
from pipelines.alarms import Alarm

STATUS_TIMEOUT_S = 2.0

# One index seek per node, however many state changes are recorded.
_LAST_NODE_STATES_QUERY = """
WITH RECURSIVE names (name) AS (
    SELECT min(node) FROM node_states
    UNION ALL
    SELECT (SELECT min(node) FROM node_states WHERE node > name) FROM names WHERE name IS NOT NULL
)
SELECT node, state, at FROM names JOIN node_states
ON node_states.rowid = (SELECT max(rowid) FROM node_states WHERE node = name)
"""


@dataclass(frozen=True)
class HistorySnapshot:
    machines: list[pb.MachineStatus]
    nodes: dict[str, tuple[str, float]]
    """By node name, its last recorded state and the time of that change."""
    alarms: list[alerts.Alert]
    incidents: list[tuple[alerts.Alert, list[MitigationRow]]]
    rollouts: list[alerts.RolloutRow]
    injections: list[HazardInjection]
    backlogs: dict[str, ReceiverBacklog]
    last_result_at: float | None
    alarm_handlings: dict[str, AlarmHandling]
    """By the id of each of `alarms`."""
    disabled_channels: list[OperatorAction]


@dataclass(frozen=True)
class PlantSnapshot:
    taken_at: float
    gateway_status: pb.PlantStatus | None
    gateway_error: str
    history: HistorySnapshot | None
    """None for a client's state directory, which has no history."""


def take_snapshot(state_directory: Path, client: TaskClient) -> PlantSnapshot:
    try:
        gateway_status, gateway_error = client.get_plant_state(timeout_s=STATUS_TIMEOUT_S), ""
    except PlantError as error:
        if error.code != "unreachable":
            raise
        gateway_status, gateway_error = None, error.message
    now = time.time()
    if not (state_directory / HISTORY_FILE_NAME).exists():
        return PlantSnapshot(now, gateway_status, gateway_error, None)
    with open_directory_history(state_directory) as database:
        return PlantSnapshot(
            now,
            gateway_status,
            gateway_error,
            _read_history_snapshot(state_directory, database, now),
        )


def _read_history_snapshot(
    state_directory: Path, database: sqlite3.Connection, now: float
) -> HistorySnapshot:
    machines = database.execute("SELECT name, home, policy, bundle FROM machines ORDER BY name")
    injections = database.execute(
        "SELECT subject, on_node, kind, started_at, ends_at FROM drills WHERE ends_at > ?",
        (now,),
    )
    time_range = results.get_time_range(database)
    alarms = alerts.list_open_alerts(database, "alarm")
    return HistorySnapshot(
        [
            pb.MachineStatus(name=name, preferred_node=node, policy=policy, bundle=digest)
            for name, node, policy, digest in machines
            if not is_shadow_name(name)
        ],
        {
            node: (state, changed_at)
            for node, state, changed_at in database.execute(_LAST_NODE_STATES_QUERY)
        },
        alarms,
        [
            (incident, alerts.list_incident_mitigations(database, incident.details.id))
            for incident in alerts.list_open_alerts(database, "incident")
        ],
        alerts.list_latest_rollouts(database),
        [HazardInjection(*row) for row in injections if not is_shadow_name(row[0])],
        read_backlogs(state_directory),
        time_range[1] if time_range else None,
        {
            alert.details.id: read_alarm_handling(database, alert.details, now)
            for alert in alarms
            if isinstance(alert.details, Alarm)
        },
        list_disabled_channels(database),
    )
