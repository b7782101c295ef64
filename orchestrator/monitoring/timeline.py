"""Builds the timeline of a task, an alarm, an incident or a machine, for `fogward explain`."""

import sqlite3
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from fognode.notifications.outbox import read_deliveries
from fognode.serde import decode_deviations, finding_from_proto
from fognode.wire.result import Result
from orchestrator.core.incidents import Incident, Topic
from orchestrator.history.alerts import (
    ALERT_TYPES,
    Alert,
    find_alert,
    iter_alerts_in_range,
    list_incident_mitigations,
)
from orchestrator.history.database import open_directory_history
from orchestrator.history.operator_actions import OperatorAction, list_actions, read_alarm_handling
from orchestrator.history.reader import read_active_digests
from orchestrator.history.results import HistoryResultRow, find_task_result, get_time_range
from orchestrator.monitoring import formatting, serializers
from orchestrator.monitoring.machine_summary import MachineSummary, summarize_machine
from pipelines.alarms import Alarm, describe_sensors, list_window_sensors
from pipelines.data.name_matching import format_list
from pipelines.errors import InputError
from pipelines.formatting import format_count, format_iso_timestamp

MAX_RELATED_ALERTS = 10
_INCIDENT_LAG_S = 1.0
"""An incident opens up to this long after the task or the node state change that caused it."""
_TOPIC_DESCRIPTIONS = {
    Topic.SOURCE: "the data of {}",
    Topic.BALANCE: "the class balance on {}. It is advisory: no prediction is affected",
    Topic.PIPELINES: "the pipelines of {}",
    Topic.NODE: "the node {} or its link",
    Topic.SILENCE: "the source of {}, which produces no data",
    Topic.STANDBY: "the standby source of {}, which produces no data",
    Topic.REJECTED: "files or messages of {} that cannot be used",
    Topic.LABELS: "trusted predictions for {} that labels contradict",
    Topic.ALARMS: "the alarms of {}, which no known class raises",
}
_RECEIVER_DESCRIPTIONS = {"webhook": "the webhook", "mqtt": "the MQTT broker"}

TimelineEvent = tuple[float, str]


@dataclass(frozen=True)
class Timeline:
    type: str
    headline: str
    events: list[TimelineEvent]
    related_alerts: list[Alert]
    document: serializers.JsonObject | None


def build_timeline(state_directory: Path, requested_id: str) -> Timeline:
    with open_directory_history(state_directory) as database:
        query = "SELECT number, machine, accepted_at, deadline FROM tasks WHERE id = ?"
        if alert := find_alert(database, requested_id):
            return _build_alert_timeline(state_directory, database, alert)
        if task := database.execute(query, (requested_id,)).fetchone():
            return _build_task_timeline(database, requested_id, *task)
        digests = read_active_digests(database)
        if requested_id in digests:
            summary = summarize_machine(
                state_directory, database, requested_id, digests[requested_id]
            )
            return _build_machine_timeline(requested_id, summary)
        time_range = get_time_range(database)
    range_note = (
        f" Its results start at {formatting.format_local_time(time_range[0])}."
        if time_range
        else ""
    )
    raise InputError(
        f"the history has no task, alarm or incident {requested_id[:300]!r}.{range_note} "
        "A rejected task is not recorded. `fogward status` and `fogward results` show ids. "
        f"The machines are {format_list(sorted(digests))}."
    )


def _build_machine_timeline(machine: str, summary: MachineSummary) -> Timeline:
    events = [
        (alert.details.opened_at, f"The {alert.alert_type} {alert.details.id} opened.")
        for alert in summary.open_alerts
    ]
    events += map(_build_action_event, summary.actions)
    alert_counts = Counter(alert.alert_type for alert in summary.open_alerts)
    alert_text = " and ".join(
        format_count(count, f"open {alert_type}") for alert_type, count in alert_counts.items()
    )
    headline = f"Machine {machine} has {alert_text or 'no open alarm or incident'}."
    if row := summary.latest_row:
        window = summary.document["latest_window"]
        headline += f" Its latest window is {window['label']}, with the status {window['status']}"
        if (score := window["anomaly_score"]) is not None:
            headline += f" and the anomaly score {score:,.2f}, where 1 is the threshold"
        headline += "."
        note_text = f": {window['note']}" if window["note"] else ""
        events.append((row.at, f"Task {row.task_id} gave the latest prediction{note_text}."))
    else:
        headline += " It has no recent prediction."
    events.sort(key=lambda event: event[0])
    return Timeline("machine", headline, events, summary.open_alerts, summary.document)


def _build_action_event(action: OperatorAction) -> TimelineEvent:
    return action.at, f"{action.summary} Note: {action.note}" if action.note else action.summary


def _build_task_timeline(
    database: sqlite3.Connection,
    task_id: str,
    sequence_number: int,
    machine: str,
    accepted_at: float,
    deadline: float,
) -> Timeline:
    result_row = find_task_result(database, sequence_number)
    attempts = database.execute(
        "SELECT node, mitigated, sent_at, ended_at, lost FROM attempts WHERE task = ?"
        " ORDER BY sent_at",
        (sequence_number,),
    ).fetchall()
    is_from_agent = result_row and result_row.result.HasField("prediction") and not attempts
    arrival_text = (
        "An agent answered it from a local source, and uploaded the result."
        if is_from_agent
        else "The gateway accepted it."
    )
    events = [(accepted_at, arrival_text)]
    for node, mitigated, sent_at, ended_at, failure_reason in attempts:
        events.append((sent_at, f"It went to {node}{', under a mitigation' if mitigated else ''}."))
        if failure_reason:
            duration = formatting.format_duration(ended_at - sent_at)
            events.append(
                (ended_at, f"That attempt was given up after {duration}: {failure_reason}.")
            )
    if result_row:
        outcome_text = _describe_result(result_row)
        events += _iter_result_events(database, result_row)
    else:
        outcome_text = (
            f"has no outcome yet. Its deadline is {formatting.format_local_time(deadline)}"
        )
    subjects = dict.fromkeys([machine, *(attempt[0] for attempt in attempts)])
    end_time = result_row.at if result_row else deadline
    related_alerts = _find_related_alerts(
        database, subjects, accepted_at, end_time + _INCIDENT_LAG_S
    )
    drill_note = " It was part of a drill." if result_row and result_row.drill else ""
    return Timeline(
        "task",
        f"Task {task_id} of {machine} {outcome_text}.{drill_note}",
        events,
        related_alerts,
        result_row and serializers.serialize_result(result_row),
    )


def _describe_result(result_row: HistoryResultRow) -> str:
    if result_row.result.HasField("error"):
        return f"ended with the error {result_row.result.error.code}"
    return f"was answered, with the status {Result.from_proto(result_row.result).status}"


def _iter_result_events(
    database: sqlite3.Connection, result_row: HistoryResultRow
) -> Iterator[TimelineEvent]:
    result, recorded_at = result_row.result, result_row.at
    if result.HasField("error"):
        yield recorded_at, f"It failed: {result.error.message}."
        return
    prediction = Result.from_proto(result)
    window_count = format_count(len(prediction.labels), "window")
    yield (
        recorded_at,
        f"{prediction.node} answered {window_count}: {_format_value_counts(prediction.labels)}.",
    )
    if prediction.anomaly_score is not None and (
        deviations := decode_deviations(result.prediction)
    ):
        peak_index = int(prediction.anomaly_score.argmax())
        if (peak_score := prediction.anomaly_score[peak_index]) > 1:
            names = result.prediction.deviation_channels[:]
            sensors = describe_sensors(list_window_sensors(deviations, names, peak_index))
            yield recorded_at, f"Window {peak_index} scored highest, {peak_score:,.2f}: {sensors}."
    if real_result := prediction.real_result:
        yield recorded_at, f"Without the drill: {_format_value_counts(real_result.labels)}."
    if findings := [finding_from_proto(finding) for finding in result.prediction.findings]:
        yield recorded_at, f"The guard found {formatting.describe_findings(findings)}."
    if prediction.status != "ok":
        yield (
            recorded_at,
            f"They were marked {_format_value_counts(prediction.window_status)}: "
            f"{prediction.note}.",
        )
    if true_labels := result_row.labels:
        (labelled_at,) = database.execute(
            "SELECT at FROM labels WHERE task = ?", (result_row.task_number,)
        ).fetchone()
        correct_count = sum(
            predicted == true
            for predicted, true in zip(prediction.labels, true_labels, strict=False)
        )
        yield (
            labelled_at,
            f"Labels arrived: {_format_value_counts(true_labels)}. "
            f"The prediction was right on {correct_count} of {len(true_labels)} windows.",
        )


def _format_value_counts(names: list[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in Counter(names).most_common())


def _build_alert_timeline(
    state_directory: Path, database: sqlite3.Connection, alert: Alert
) -> Timeline:
    details, mitigations = (
        alert.details,
        list_incident_mitigations(database, alert.details.id),
    )
    end_time = float("inf") if details.closed_at is None else details.closed_at
    document = serializers.serialize_alert(alert, mitigations)
    if isinstance(details, Alarm):
        handling = read_alarm_handling(database, details, time.time())
        document |= serializers.serialize_alarm_handling(handling)
        description = f"a fault in {details.machine}"
        events = [
            (
                details.opened_at,
                f"Task {details.task_id} raised it: {formatting.describe_alert(details)}.",
            )
        ]
        events += map(_build_action_event, reversed(list_actions(database, alarm_id=details.id)))
    else:
        description = _TOPIC_DESCRIPTIONS[details.topic].format(details.subject)
        events = list(_iter_incident_events(database, details, end_time))
    for mitigation in mitigations:
        action = formatting.describe_mitigation(mitigation.mitigation)
        events.append((mitigation.applied_at, f"Fogward {action}."))
        if mitigation.undone_at is not None:
            events.append((mitigation.undone_at, f"Fogward reverted this action: {action}."))
    if details.closed_at is None:
        outcome_text = "It is still open."
    else:
        outcome_text = f"It lasted {formatting.format_duration(end_time - details.opened_at)}."
        events.append((end_time, "It closed."))
    if isinstance(details, Alarm) and details.notified_by_agent:
        outcome_text += f" The agent {details.node} notifies its own receivers, and logs that."
    deliveries = read_deliveries(state_directory, details.id)
    if deliveries and deliveries[0].group_id != details.id:
        outcome_text += f" It is grouped with the episode that began with {deliveries[0].group_id}."
    for delivery in deliveries:
        receiver = _RECEIVER_DESCRIPTIONS.get(delivery.receiver, delivery.receiver)
        notification_text = f"The notification '{delivery.event}' for {receiver}"
        status_text = (
            f"was {delivery.delivery_status}"
            if delivery.delivery_status
            else "has been pending since then"
        )
        events.append(
            (delivery.ended_at or delivery.queued_at, f"{notification_text} {status_text}.")
        )
    related_alerts = [
        other
        for other in _find_related_alerts(database, [alert.subject], details.opened_at, end_time)
        if other.details.id != details.id
    ]
    drill_note = " It is a drill, and is not sent to the webhook." if alert.drill else ""
    headline = (
        f"{alert.alert_type.capitalize()} {details.id} is about {description}. "
        f"{outcome_text}{drill_note}"
    )
    events.sort(key=lambda event: event[0])
    return Timeline(alert.alert_type, headline, events, related_alerts, document)


def _iter_incident_events(
    database: sqlite3.Connection, incident: Incident, end_time: float
) -> Iterator[TimelineEvent]:
    flap_note = (
        f" It had reopened immediately {format_count(incident.flap_count, 'time')}."
        if incident.flap_count
        else ""
    )
    yield (
        incident.opened_at,
        f"It opened. The latest diagnosis is {formatting.describe_alert(incident)}.{flap_note}",
    )
    if incident.topic is Topic.NODE:
        changes = database.execute(
            "SELECT at, state FROM node_states WHERE node = ? AND at BETWEEN ? AND ? LIMIT ?",
            (incident.subject, incident.opened_at, end_time, 2 * MAX_RELATED_ALERTS),
        )
        yield from (
            (changed_at, f"{incident.subject} was {state}.") for changed_at, state in changes
        )


def _find_related_alerts(
    database: sqlite3.Connection, subjects: Iterable[str], start_time: float, end_time: float
) -> list[Alert]:
    matches = (
        alert
        for subject in subjects
        for alert_type in ALERT_TYPES
        for alert in iter_alerts_in_range(database, alert_type, start_time, end_time, subject)
    )
    return list(islice(matches, MAX_RELATED_ALERTS))


def serialize_timeline(timeline: Timeline) -> serializers.JsonObject:
    """Return the document of `fogward explain --json`."""
    return {
        "type": timeline.type,
        "summary": timeline.headline,
        timeline.type: timeline.document,
        "events": [
            {"at": format_iso_timestamp(timestamp), "text": text}
            for timestamp, text in timeline.events
        ],
        "related": [
            {
                "type": alert.alert_type,
                "id": alert.details.id,
                "summary": formatting.describe_alert(alert.details),
            }
            for alert in timeline.related_alerts
        ],
    }
