"""Debounces an agent's alarms, and enqueues the due notifications."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from pydantic import TypeAdapter

from fognode.notifications.config import NotificationSettings
from fognode.notifications.debouncer import AlertGroup, Debouncer, PendingNotification
from fognode.notifications.messages import (
    build_alarm_state,
    build_alert_notification,
    build_group_key,
)
from fognode.notifications.outbox import Notification, NotificationOutbox
from fognode.sources.alarm_tracker import AlarmFeed, AlarmLog, get_open_alarm
from fognode.wire.v1 import fogward_pb2 as pb

GATEWAY_RECEIVER = "gateway"
"""The queue of the notifications to relay to the plant's other receivers."""
OWN_RECEIVERS_KEY = "own_receivers"
"""In that queue's bodies: the names of the agent's receivers for which it was also queued."""
_CHECKPOINT_NAME = "agent alarms"


@dataclass
class _Checkpoint:
    offsets: dict[str, tuple[str, int]] = field(default_factory=dict)
    """By machine, the spool id and the last revision that was read."""
    groups: dict[str, AlertGroup] = field(default_factory=dict)


_CHECKPOINT_ADAPTER = TypeAdapter(_Checkpoint)


class AlarmPoller:
    def __init__(
        self, feed: AlarmFeed, outbox: NotificationOutbox, settings: NotificationSettings
    ) -> None:
        self._feed, self._outbox, self._settings = feed, outbox, settings
        self._checkpoint_json = outbox.get_checkpoint(_CHECKPOINT_NAME) or "{}"

    def poll_alarms(self, now: float) -> bool:
        """Process all new revisions, and return False. An error changes nothing."""
        if (assignments := self._feed.assignments) is None:
            return False
        checkpoint = _CHECKPOINT_ADAPTER.validate_json(self._checkpoint_json)
        debouncer = Debouncer(checkpoint.groups, 0, self._get_resolve_delay_s(assignments))
        debouncer.shelvings = [
            shelving
            for assignment in assignments.values()
            for shelving in assignment.operator_overrides.shelvings
        ]
        pending_notifications: list[PendingNotification] = []
        for machine, alarm_log in self._feed.logs.copy().items():
            pending_notifications += _observe_log(machine, alarm_log, checkpoint, debouncer, now)
        # The orchestrator notifies the rest of an alarm whose machine has left this agent.
        for key, group in list(checkpoint.groups.items()):
            if group.open_since and group.latest.details["subject"] not in assignments:
                del checkpoint.groups[key]
        pending_notifications = [
            pending
            for pending in pending_notifications + debouncer.collect_due_notifications(now)
            if pending.latest_alert.group_key in checkpoint.groups
        ]
        checkpoint_json = _CHECKPOINT_ADAPTER.dump_json(checkpoint, by_alias=True).decode()
        if pending_notifications or checkpoint_json != self._checkpoint_json:
            deliveries = [
                delivery
                for pending in pending_notifications
                for delivery in self._iter_deliveries(build_alert_notification(pending, now))
            ]
            self._outbox.enqueue_notifications({_CHECKPOINT_NAME: checkpoint_json}, deliveries, now)
            self._checkpoint_json = checkpoint_json
        return False

    def _get_resolve_delay_s(self, assignments: Mapping[str, pb.SourceAssignment]) -> float:
        if "resolve_after_s" not in self._settings.model_fields_set:
            for assignment in assignments.values():
                if assignment.HasField("resolve_after_s"):
                    return assignment.resolve_after_s
        return self._settings.resolve_after_s

    def _iter_deliveries(self, notification: Notification) -> Iterator[tuple[str, Notification]]:
        receiver_names = self._settings.list_receiver_names()
        yield from ((name, notification) for name in receiver_names)
        body = notification.body | {OWN_RECEIVERS_KEY: receiver_names}
        yield GATEWAY_RECEIVER, replace(notification, body=body)


def _observe_log(
    machine: str, alarm_log: AlarmLog, checkpoint: _Checkpoint, debouncer: Debouncer, now: float
) -> list[PendingNotification]:
    """Feed the new revisions to `debouncer`. Without an offset, only an open alarm is notified."""
    spool_id, offset = checkpoint.offsets.get(machine, ("", 0))
    if spool_id != alarm_log.spool_id:
        offset = alarm_log.restored_revision
    notifications = []
    for revision, alarm in alarm_log.revisions:
        if revision > offset:
            offset = revision
            if alarm.notified_by_agent:
                notifications += debouncer.observe_alert(build_alarm_state(alarm), now)
    checkpoint.offsets[machine] = alarm_log.spool_id, offset
    open_alarm = get_open_alarm(alarm_log.revisions)
    open_ids = {open_alarm.id} if open_alarm and open_alarm.notified_by_agent else set()
    group_key = build_group_key("alarm", machine, injected=False)
    group = checkpoint.groups.get(group_key)
    # Its closing will not be observed here, so the orchestrator takes the alarm over.
    if group and group.open_since.keys() - open_ids:
        del checkpoint.groups[group_key]
        group = None
    if open_alarm and open_ids and not (group and group.open_since):
        notifications += debouncer.observe_alert(build_alarm_state(open_alarm), now)
    return notifications
