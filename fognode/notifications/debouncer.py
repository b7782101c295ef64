"""Decides when alerts are notified. It does no I/O and reads no clock.

Consecutive alarms of one machine, or incidents of one subject and topic, form an `AlertGroup` (an
"episode" in the JSON). A group is notified when it opens, when it gains a fact, and when it has
stayed closed. A brief incident is therefore never notified, and a flapping one only once.

Every duration is a difference within one clock, the history's or the caller's, so skew between the
two is harmless.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from fognode.wire.v1 import fogward_pb2 as pb

FLAP_THRESHOLD = 3
"""A group with this many alerts is notified, however short they were."""
RECURRENCE_WINDOW_S = 3600.0
"""A group that opens this soon after its predecessor resolved gets twice its backoff factor."""
MAX_BACKOFF_FACTOR = 16

NotificationEvent = Literal["opened", "updated", "resolved"]


# The aliases are the JSON keys of the checkpoints in notices.sqlite.
@dataclass(frozen=True)
class AlertState:
    """The current state of one alarm or incident."""

    id: str
    group_key: Annotated[str, Field(alias="matter")]
    """Alerts with the same key join the same group."""
    urgent: bool
    """Whether the alert, and each new fact, is notified without delay."""
    facts: frozenset[str]
    duration_s: Annotated[float | None, Field(alias="lasted_s")]
    """None while the alert is open."""
    details: dict[str, Any]
    sensor_facts: frozenset[str] = frozenset()
    """These tell one unknown fault from another, and count only against a shelving."""


@dataclass
class AlertGroup:
    id: str
    """The id of the group's first alert."""
    latest: AlertState
    backoff_factor: Annotated[int, Field(alias="caution")] = 1
    alert_count: Annotated[int, Field(alias="signs")] = 0
    open_since: dict[str, float] = field(default_factory=dict)
    closed_duration_s: Annotated[float, Field(alias="lasted_s")] = 0.0
    """The total duration of the group's closed alerts."""
    changed_at: float = 0.0
    notification_count: Annotated[int, Field(alias="notices")] = 0
    notified_facts: Annotated[frozenset[str], Field(alias="told")] = frozenset()
    notified_at: Annotated[float, Field(alias="told_at")] = 0.0
    resolved: bool = False
    shelved: bool = False
    """Whether a shelving withholds its notifications. It is notified again when that ends."""


@dataclass(frozen=True)
class PendingNotification:
    event: NotificationEvent
    group_id: str
    sequence_number: int
    """The position among the group's notifications, from 1."""
    alert_count: int
    latest_alert: AlertState


class Debouncer:
    def __init__(
        self, groups: dict[str, AlertGroup], notify_after_s: float, resolve_after_s: float
    ) -> None:
        self.groups = groups
        """By group key."""
        self.shelvings: Sequence[pb.AlarmShelving] = ()
        self._notify_after_s, self._resolve_after_s = notify_after_s, resolve_after_s

    def observe_alert(self, alert: AlertState, now: float) -> list[PendingNotification]:
        group = self.groups.get(alert.group_key)
        if group is None or group.resolved:
            backoff_factor = min(2 * group.backoff_factor, MAX_BACKOFF_FACTOR) if group else 1
            group = self.groups[alert.group_key] = AlertGroup(alert.id, alert, backoff_factor)
        group.alert_count += alert.id not in group.open_since
        group.latest, group.changed_at = alert, now
        if alert.duration_s is None:
            group.open_since.setdefault(alert.id, now)
        else:
            group.open_since.pop(alert.id, None)
            group.closed_duration_s += alert.duration_s
        return list(self._iter_group_notifications(group, now, has_changed=True))

    def withdraw_alerts(self, group_key: str, alert_ids: Collection[str], now: float) -> None:
        """Stop counting `alert_ids` as open, for alerts whose closing will never be observed."""
        if group := self.groups.get(group_key):
            for alert_id in group.open_since.keys() & alert_ids:
                del group.open_since[alert_id]
                group.changed_at = now

    def collect_due_notifications(self, now: float) -> list[PendingNotification]:
        notifications: list[PendingNotification] = []
        for group_key, group in list(self.groups.items()):
            _clamp_timestamps(group, now)
            unchanged_s = now - group.changed_at
            if group.resolved:
                if unchanged_s >= RECURRENCE_WINDOW_S:
                    del self.groups[group_key]
            elif group.open_since or unchanged_s < self._resolve_after_s * group.backoff_factor:
                notifications += self._iter_group_notifications(group, now)
            elif group.notification_count:
                group.resolved, group.changed_at = True, now
                notifications.append(_record_notification(group, "resolved", now))
            else:
                del self.groups[group_key]
        return notifications

    def _iter_group_notifications(
        self, group: AlertGroup, now: float, *, has_changed: bool = False
    ) -> Iterator[PendingNotification]:
        latest = group.latest
        if self._is_shelved(latest, now):
            group.shelved = True
        elif group.shelved:
            if group.open_since or has_changed:
                group.shelved = False
                event: NotificationEvent = "updated" if group.notification_count else "opened"
                yield _record_notification(group, event, now)
        elif group.notification_count == 0:
            total_duration_s = group.closed_duration_s + sum(
                now - opened_at for opened_at in group.open_since.values()
            )
            if (
                latest.urgent
                or total_duration_s >= self._notify_after_s
                or group.alert_count >= FLAP_THRESHOLD
            ):
                yield _record_notification(group, "opened", now)
        elif latest.facts - group.notified_facts and (
            latest.urgent or (group.open_since and now - group.notified_at >= self._notify_after_s)
        ):
            yield _record_notification(group, "updated", now)

    def _is_shelved(self, alert: AlertState, now: float) -> bool:
        return any(
            shelving.group_key == alert.group_key
            and now < shelving.until
            and (alert.facts | alert.sensor_facts).issubset(shelving.facts)
            for shelving in self.shelvings
        )


def _record_notification(
    group: AlertGroup, event: NotificationEvent, now: float
) -> PendingNotification:
    group.notification_count += 1
    group.notified_facts, group.notified_at = group.notified_facts | group.latest.facts, now
    return PendingNotification(
        event, group.id, group.notification_count, group.alert_count, group.latest
    )


def _clamp_timestamps(group: AlertGroup, now: float) -> None:
    """Limit the group's timestamps to `now`, so that a clock set back delays no notification."""
    group.changed_at, group.notified_at = min(group.changed_at, now), min(group.notified_at, now)
    group.open_since = {
        alert_id: min(opened_at, now) for alert_id, opened_at in group.open_since.items()
    }
