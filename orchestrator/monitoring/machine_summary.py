"""Summarizes one machine for `fogward explain`: its latest window, its sensors and its alerts."""

import math
import sqlite3
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fognode.wire.result import Result, list_window_times
from orchestrator.history.alerts import ALERT_TYPES, Alert, list_open_alerts
from orchestrator.history.machine_results import read_latest_results
from orchestrator.history.operator_actions import (
    OperatorAction,
    list_actions,
    list_disabled_channels,
    read_alarm_handling,
)
from orchestrator.history.results import HistoryResultRow
from orchestrator.monitoring import serializers
from orchestrator.monitoring.expected_ranges import load_range_model
from orchestrator.monitoring.sensor_series import build_sensor_series, rank_channels
from orchestrator.monitoring.serializers import JsonObject
from orchestrator.monitoring.window_series import WindowSeries
from pipelines.alarms import Alarm
from pipelines.formatting import format_iso_timestamp

MAX_LISTED_ACTIONS = 10
_MAX_SEARCHED_TASKS = 50
"""The latest prediction is sought among this many tasks, some of which may have failed."""


@dataclass(frozen=True)
class MachineSummary:
    open_alerts: list[Alert]
    actions: list[OperatorAction]
    latest_row: HistoryResultRow | None
    document: JsonObject


def summarize_machine(
    state_directory: Path, database: sqlite3.Connection, machine: str, digest: str
) -> MachineSummary:
    """Return the summary of `machine`, whose active bundle is `digest`. It ignores drills."""
    rows = read_latest_results(database, machine, math.inf, _MAX_SEARCHED_TASKS)
    real_rows = filter(None, (row.get_real_row() for row in reversed(rows)))
    latest_row = next((row for row in real_rows if row.result.HasField("prediction")), None)
    open_alerts = [
        alert
        for alert_type in ALERT_TYPES
        for alert in list_open_alerts(database, alert_type)
        if alert.subject == machine and not alert.drill
    ]
    actions = list_actions(database, machine=machine, limit=MAX_LISTED_ACTIONS)
    disablings = [each for each in list_disabled_channels(database) if each.machine == machine]
    disabled_names = [action.target for action in disablings]
    document: JsonObject = {
        "name": machine,
        "bundle": digest,
        "latest_window": latest_row and _serialize_latest_window(latest_row),
        "sensors": _list_sensors(state_directory, digest, latest_row, disabled_names)
        if latest_row
        else [],
        "alarms": [
            serializers.serialize_alert(alert)
            | serializers.serialize_alarm_handling(
                read_alarm_handling(database, alert.details, time.time())
            )
            for alert in open_alerts
            if isinstance(alert.details, Alarm)
        ],
        "disabled_channels": list(map(serializers.serialize_action, disablings)),
        "actions": list(map(serializers.serialize_action, actions)),
    }
    return MachineSummary(open_alerts, actions, latest_row, document)


def _serialize_latest_window(row: HistoryResultRow) -> JsonObject:
    result = Result.from_proto(row.result)
    scores = result.anomaly_score
    return {
        "task_id": row.task_id,
        "at": format_iso_timestamp(row.at),
        "observed_at": format_iso_timestamp(list_window_times(row.result)[-1]),
        "label": result.labels[-1],
        "status": result.window_status[-1],
        "note": result.note,
        "anomaly_score": None if scores is None else _round_value(scores[-1]),
    }


def _list_sensors(
    state_directory: Path, digest: str, row: HistoryResultRow, disabled_names: list[str]
) -> list[JsonObject]:
    """Return each channel's value in the last window of `row`. Those that need attention lead."""
    model, series = load_range_model(state_directory, digest), WindowSeries.from_rows([row])
    last_index = np.array([len(series.times) - 1])
    sensors = build_sensor_series(state_directory, model, series, last_index, disabled_names)
    channels = model.manifest.channels
    top_channels = (Result.from_proto(row.result).top_channels or [[]])[-1]
    deviant_names = [name for name in top_channels if name in channels]
    deviant_names = [name for name in deviant_names if sensors.is_deviant[0, channels.index(name)]]
    return [
        {
            "channel": channels[index],
            "statistic": "sd" if sensors.shows_sd[index] else "mean",
            "value": _round_value(sensors.values[0, index]),
            "expected_low": _round_value(sensors.low[0, index]),
            "expected_high": _round_value(sensors.high[0, index]),
            "deviant": bool(sensors.is_deviant[0, index]),
            "disabled": channels[index] in disabled_names,
        }
        for index in rank_channels(channels, sensors, [*deviant_names, *disabled_names])
    ]


def _round_value(value: float) -> float | None:
    return float(f"{value:.6g}") if math.isfinite(value) else None
