"""Polls the history for alerts and rollouts, logs each, and enqueues the due notifications."""

import logging
import sqlite3
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field, TypeAdapter

from fognode.notifications.config import NotificationSettings
from fognode.notifications.debouncer import AlertGroup, Debouncer, PendingNotification
from fognode.notifications.outbox import Notification, NotificationOutbox
from orchestrator.core.incidents import Incident, Topic
from orchestrator.history.alerts import (
    ALERT_TYPES,
    Alert,
    RolloutRow,
    get_relay_offset,
    list_agent_notifications,
    list_alerts_after,
    list_incident_mitigations,
    list_open_alerts,
    query_rollouts,
)
from orchestrator.history.operator_actions import encode_shelving, list_shelvings
from orchestrator.monitoring import formatting
from orchestrator.notifications import messages

log = logging.getLogger(__name__)

PAGE_ROWS = 500
_CHECKPOINT_NAME = "follower"
_RELAY_TABLE = "agent_notification"
_RELAY_REPLAY_S = 600
"""Without a checkpoint, relayed notifications of this age are sent: the gateway starts first."""


# The aliases are the JSON keys of the checkpoint in notices.sqlite.
@dataclass
class _Checkpoint:
    offsets: Annotated[dict[str, int], Field(alias="read")] = field(default_factory=dict)
    """By table, the last revision or sequence number that was read."""
    groups: Annotated[dict[str, AlertGroup], Field(alias="episodes")] = field(default_factory=dict)
    failed_rollouts: Annotated[dict[str, str], Field(alias="refused")] = field(default_factory=dict)
    """By machine, the last failure notified. Each start of `serve` may record it again."""


_CHECKPOINT_ADAPTER = TypeAdapter(_Checkpoint)


class HistoryPoller:
    def __init__(
        self,
        history: sqlite3.Connection,
        outbox: NotificationOutbox,
        settings: NotificationSettings,
    ) -> None:
        self._history, self._outbox, self._settings = history, outbox, settings
        self._load_checkpoint()

    def poll_history(self, now: float) -> bool:
        """Process one page, and return whether there may be more. An error rolls back."""
        try:
            return self._process_page(now)
        except Exception:
            self._load_checkpoint()
            raise

    def _load_checkpoint(self) -> None:
        """Load the checkpoint. Without one, open alerts are notified and closed ones skipped."""
        checkpoint_json = self._outbox.get_checkpoint(_CHECKPOINT_NAME)
        checkpoint = self._checkpoint = (
            _CHECKPOINT_ADAPTER.validate_json(checkpoint_json) if checkpoint_json else _Checkpoint()
        )
        for table in (*ALERT_TYPES, "rollout", _RELAY_TABLE):
            query = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = ?"
            (last_offset,) = self._history.execute(query, (f"{table}s",)).fetchone()
            initial_offset = (
                get_relay_offset(self._history, _RELAY_REPLAY_S)
                if table == _RELAY_TABLE
                else last_offset
            )
            offset = checkpoint.offsets.get(table, initial_offset)
            checkpoint.offsets[table] = min(offset, last_offset)
        self._debouncer = Debouncer(
            checkpoint.groups, self._settings.incident_after_s, self._settings.resolve_after_s
        )
        self._is_reconciled = False

    def _process_page(self, now: float) -> bool:
        history, offsets = self._history, self._checkpoint.offsets
        initial_state = self._summarize_state()
        with history:
            history.execute("BEGIN")  # One snapshot, so that open alerts match the revisions read.
            self._debouncer.shelvings = list(map(encode_shelving, list_shelvings(history, now)))
            updated_alerts = [
                alert
                for alert_type in ALERT_TYPES
                for alert in list_alerts_after(history, alert_type, offsets[alert_type], PAGE_ROWS)
            ]
            rollouts = query_rollouts(
                history, "number > ? ORDER BY number LIMIT ?", offsets["rollout"], PAGE_ROWS
            )
            relayed = list_agent_notifications(history, offsets[_RELAY_TABLE], PAGE_ROWS)
            if relayed:
                offsets[_RELAY_TABLE] = relayed[-1][0]
            pending_notifications = [
                pending for alert in updated_alerts for pending in self._observe_alert(alert, now)
            ]
            offsets.update({alert.alert_type: alert.revision for alert in updated_alerts})
            has_more = len(updated_alerts) + len(rollouts) + len(relayed) >= PAGE_ROWS
            if not (has_more or self._is_reconciled):
                pending_notifications += self._reconcile_open_alerts(now)
        if not has_more:
            pending_notifications += self._debouncer.collect_due_notifications(now)
        notifications = [
            messages.build_alert_notification(
                pending, list_incident_mitigations(history, pending.latest_alert.id), now
            )
            for pending in pending_notifications
            if not messages.is_notified_by_agent(pending)
        ]
        notifications += [
            messages.build_rollout_notification(rollout, now)
            for rollout in rollouts
            if self._should_notify_rollout(rollout)
        ]
        if notifications or initial_state != self._summarize_state():
            checkpoint_json = _CHECKPOINT_ADAPTER.dump_json(
                self._checkpoint, by_alias=True
            ).decode()
            deliveries = [
                (receiver, notification)
                for notification in notifications
                for receiver in self._select_receivers(notification)
            ]
            deliveries += [
                (receiver, messages.parse_agent_notification(body))
                for _, receiver, body in relayed
                if receiver in self._settings.list_receiver_names()
            ]
            self._outbox.enqueue_notifications({_CHECKPOINT_NAME: checkpoint_json}, deliveries, now)
        _log_events(updated_alerts, rollouts)
        return has_more

    def _summarize_state(self) -> object:
        """Return a value that changes whenever the checkpoint must be stored."""
        groups = self._checkpoint.groups
        shelved_keys = [key for key, group in groups.items() if group.shelved]
        return dict(self._checkpoint.offsets), len(groups), shelved_keys, self._is_reconciled

    def _observe_alert(self, alert: Alert, now: float) -> list[PendingNotification]:
        if _is_advisory(alert):
            return []
        # An incident that outlasts its injection moves from the injected group to the real one.
        self._debouncer.withdraw_alerts(
            messages.build_group_key(alert, injected=not alert.drill), [alert.details.id], now
        )
        return self._debouncer.observe_alert(messages.build_alert_state(alert), now)

    def _reconcile_open_alerts(self, now: float) -> list[PendingNotification]:
        """Align the checkpoint with the history's open alerts: either may be new or restored."""
        self._is_reconciled = True
        open_alerts = [
            alert
            for alert_type in ALERT_TYPES
            for alert in list_open_alerts(self._history, alert_type)
        ]
        open_ids = {alert.details.id for alert in open_alerts}
        for group_key, group in self._checkpoint.groups.items():
            self._debouncer.withdraw_alerts(group_key, group.open_since.keys() - open_ids, now)
        return [pending for alert in open_alerts for pending in self._observe_alert(alert, now)]

    def _should_notify_rollout(self, rollout: RolloutRow) -> bool:
        self._checkpoint.offsets["rollout"] = rollout.sequence_number
        last_failure = self._checkpoint.failed_rollouts.pop(rollout.machine, None)
        if not rollout.failed:
            return False
        self._checkpoint.failed_rollouts[rollout.machine] = f"{rollout.state} {rollout.bundle}"
        return self._checkpoint.failed_rollouts[rollout.machine] != last_failure

    def _select_receivers(self, notification: Notification) -> list[str]:
        names = self._settings.list_receiver_names()
        return [name for name in names if name == "mqtt" or not notification.injected]


def _is_advisory(alert: Alert) -> bool:
    return isinstance(alert.details, Incident) and alert.details.topic is Topic.BALANCE


def _log_events(updated_alerts: list[Alert], rollouts: list[RolloutRow]) -> None:
    for alert in updated_alerts:
        details = alert.details
        is_informational = alert.drill or _is_advisory(alert) or details.closed_at is not None
        log.log(
            logging.INFO if is_informational else logging.WARNING,
            f"{alert.alert_type} {'open' if details.closed_at is None else 'closed'}",
            extra={
                "id": details.id,
                "subject": alert.subject,
                "summary": formatting.describe_alert(details),
                "drill": alert.drill,
            },
        )
    for rollout in rollouts:
        log.log(
            logging.WARNING if rollout.failed else logging.INFO,
            "rollout",
            extra={"subject": rollout.machine, "summary": formatting.describe_rollout(rollout)},
        )
