"""Converts alerts to debouncer input, and builds the notifications that only `serve` sends."""

import json

from fognode.notifications import messages
from fognode.notifications.debouncer import AlertState, PendingNotification
from fognode.notifications.outbox import Notification
from orchestrator.core.shadow_names import is_shadow_name
from orchestrator.history.alerts import Alert, RolloutRow
from orchestrator.history.reader import MitigationRow
from orchestrator.monitoring import formatting, serializers
from pipelines.alarms import Alarm
from pipelines.kinds import Kind

_MUTED_KEY = "notified_by_agent"


def build_group_key(alert: Alert, *, injected: bool) -> str:
    topic = "alarm" if isinstance(alert.details, Alarm) else alert.details.topic
    return messages.build_group_key(topic, alert.subject, injected=injected)


def build_alert_state(alert: Alert) -> AlertState:
    details = alert.details
    if isinstance(details, Alarm):
        state = messages.build_alarm_state(details)
        if details.notified_by_agent:
            state.details[_MUTED_KEY] = True
        return state
    facts = {f"kind {finding.kind}" for finding in details.findings}
    facts |= {f"mode {finding.mode}" for finding in details.findings if finding.mode}
    # Only failed sensors count: the channels of noise or a shift vary between batches.
    failed_channels = (
        finding.channels for finding in details.findings if finding.kind is Kind.SENSOR_FAILURE
    )
    facts |= {f"channel {channel}" for channels in failed_channels for channel in channels}
    if details.standby_affected:
        facts.add("standby")
    return AlertState(
        details.id,
        build_group_key(alert, injected=alert.drill),
        urgent=False,
        facts=frozenset(facts),
        duration_s=None if details.closed_at is None else details.closed_at - details.opened_at,
        details={
            "type": "incident",
            "subject": alert.subject,
            "incident": serializers.serialize_alert(alert),
        },
    )


def is_notified_by_agent(pending: PendingNotification) -> bool:
    """Such an alarm is still debounced here, so that it is not announced again if taken over."""
    return _MUTED_KEY in pending.latest_alert.details


def build_alert_notification(
    pending: PendingNotification, mitigations: list[MitigationRow], now: float
) -> Notification:
    actions = [
        formatting.describe_mitigation(row.mitigation)
        for row in mitigations
        if row.undone_at is None
    ]
    details = serializers.serialize_mitigations(mitigations) if mitigations else None
    return messages.build_alert_notification(pending, now, details, actions)


def parse_agent_notification(body_json: str) -> Notification:
    body = json.loads(body_json)
    return Notification(
        body["id"], body["episode"], body["alarm"]["id"], body["event"], False, body
    )


def build_rollout_notification(rollout: RolloutRow, now: float) -> Notification:
    rollout_id = f"{rollout.machine}/rollout/{rollout.at:.3f}"
    details = serializers.serialize_rollout(rollout)
    return messages.build_notification(
        deduplication_key=rollout_id,
        group_id=rollout_id,
        alert_id=rollout_id,
        event=rollout.state,
        injected=is_shadow_name(rollout.machine),
        summary=f"Rollout on {rollout.machine}: {details['summary'].removesuffix('.')}.",
        extra_fields={"type": "rollout", "subject": rollout.machine, "rollout": details},
        now=now,
    )


def build_outage_notification(pending: PendingNotification, now: float) -> Notification:
    cause = pending.latest_alert.details["cause"]
    summary = (
        "The history is writable again."
        if pending.event == "resolved"
        else f"The history cannot be written ({cause}): tasks are rejected, and no alarm is sent."
    )
    return messages.build_notification(
        f"{pending.group_id}/{pending.sequence_number}",
        pending.group_id,
        pending.latest_alert.id,
        pending.event,
        injected=False,
        summary=summary,
        extra_fields={
            "type": "outage",
            "subject": "history",
            "outage": {"cause": cause},
            "episode": pending.group_id,
        },
        now=now,
    )
