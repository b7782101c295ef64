"""Builds the JSON body of a notification, and converts alarms to debouncer input."""

import html
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from fognode.notifications.debouncer import AlertState, PendingNotification
from fognode.notifications.outbox import Notification
from pipelines.alarms import Alarm, describe_alarm
from pipelines.formatting import format_iso_timestamp

_HEADINGS = {
    "opened": "{} on {}",
    "updated": "{} on {}, updated",
    "resolved": "{} on {} is resolved",
}


def serialize_alarm(alarm: Alarm) -> dict[str, Any]:
    return {
        "id": alarm.id,
        "opened_at": format_iso_timestamp(alarm.opened_at),
        "closed_at": format_iso_timestamp(alarm.closed_at),
        "drill": alarm.drill,
        "summary": describe_alarm(alarm),
        "machine": alarm.machine,
        "faults": list(alarm.faults),
        "sensors": [asdict(sensor) for sensor in alarm.sensors],
        "observed_at": format_iso_timestamp(alarm.observed_at),
        "observed_until": format_iso_timestamp(alarm.observed_until),
        "trusted": alarm.trusted,
        "task_id": alarm.task_id,
    }


def build_group_key(topic: str, subject: str, *, injected: bool) -> str:
    """Return the debouncing key. It depends on `injected`, so a drill prolongs no real group."""
    return f"{'drill' if injected else 'real'}/{topic}/{subject}"


def build_alarm_state(alarm: Alarm) -> AlertState:
    """Return the debouncer's input. A change of sensors is no new fact, so it pages nobody."""
    facts = {f"fault {fault}" for fault in alarm.faults} | ({"trusted"} if alarm.trusted else set())
    return AlertState(
        alarm.id,
        build_group_key("alarm", alarm.machine, injected=alarm.drill),
        urgent=True,
        facts=frozenset(facts),
        duration_s=None if alarm.closed_at is None else alarm.closed_at - alarm.opened_at,
        details={"type": "alarm", "subject": alarm.machine, "alarm": serialize_alarm(alarm)},
        sensor_facts=frozenset(
            f"sensor {sensor.channel}"
            for index, sensor in enumerate(alarm.sensors)
            if "unknown" in alarm.faults and (index == 0 or sensor.score >= 1)
        ),
    )


def list_alarm_facts(alarm: Alarm) -> frozenset[str]:
    """Return what identifies the fault of `alarm`, for an operator's shelving or closing."""
    state = build_alarm_state(alarm)
    return state.facts | state.sensor_facts


def build_alert_notification(
    pending: PendingNotification,
    now: float,
    extra_details: Mapping[str, Any] | None = None,
    actions: Sequence[str] = (),
) -> Notification:
    """Return the notification of an alarm, or of an incident with its mitigating `actions`."""
    alert = pending.latest_alert
    alert_type, subject = alert.details["type"], alert.details["subject"]
    details = {**alert.details[alert_type], **(extra_details or {})}
    heading = _HEADINGS[pending.event].format(alert_type.capitalize(), subject)
    sentences = [f"{heading}: {details['summary']}"]
    if actions and pending.event != "resolved":
        sentences.append(f"Fogward {' and '.join(actions)}")
    if pending.alert_count > 1:
        sentences.append(f"It has occurred {pending.alert_count} times")
    return build_notification(
        f"{alert.group_key}/{pending.group_id}/{pending.sequence_number}",
        pending.group_id,
        alert.id,
        pending.event,
        injected=details["drill"],
        summary=("Drill. " if details["drill"] else "") + ". ".join(sentences) + ".",
        extra_fields=alert.details
        | {alert_type: details, "episode": pending.group_id, "occurrences": pending.alert_count},
        now=now,
    )


def build_test_notification(event: str, now: float) -> Notification:
    """Return the notification of `fogward notify`. All tests are one episode."""
    state = "is resolved" if event == "resolved" else "has arrived"
    return build_notification(
        f"test/{event}/{now}",
        "test",
        "test",
        event,
        injected=False,
        summary=f"A test notification from Fogward {state}. No machine is affected.",
        extra_fields={"type": "test", "subject": "Fogward", "episode": "test"},
        now=now,
    )


def escape_summary(summary: str) -> str:
    """Return the `text` field. Chat services parse an unescaped `<...>` as a link or a mention."""
    return html.escape(summary, quote=False)


def build_notification(
    deduplication_key: str,
    group_id: str,
    alert_id: str,
    event: str,
    injected: bool,
    summary: str,
    extra_fields: dict[str, Any],
    now: float,
) -> Notification:
    """Return a notification whose id is derived from `deduplication_key`."""
    notification_id = str(uuid.uuid5(uuid.NAMESPACE_URL, f"fogward:{deduplication_key}"))
    body = {
        "id": notification_id,
        "event": event,
        "at": format_iso_timestamp(now),
        "drill": injected,
        "summary": summary,
        "text": escape_summary(summary),
    }
    return Notification(notification_id, group_id, alert_id, event, injected, body | extra_fields)
