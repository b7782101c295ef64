"""Stores the notifier's checkpoints and each receiver's queue of notifications.

A checkpoint advances in the transaction that enqueues its notifications, and a notification stays
pending until it is acknowledged. A crash can therefore repeat one, with the same id, but not lose
it.
"""

import json
import logging
import threading
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, Self

from fognode.sqlite_schema import DatabaseSchema

log = logging.getLogger(__name__)

FILE_NAME = "notices.sqlite"
FORMAT = DatabaseSchema(
    "notification queue",
    migrations=(files(__package__).joinpath("schema.sql").read_text(),),
    pragmas="PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL",
    fix_hint="remove it; open alarms and incidents will be notified again",
)
MAX_PENDING_NOTIFICATIONS = 10_000
"""Per receiver. Beyond it, injected notifications are dropped first, then the oldest."""
MAX_FINISHED_NOTIFICATIONS = 10_000
_WRITE_LOCK = threading.Lock()
"""Before 3.51.3, SQLite can corrupt a WAL file if one connection commits as another checkpoints."""

DeliveryStatus = Literal["delivered", "refused", "dropped"]


@dataclass(frozen=True)
class Notification:
    id: str
    group_id: str
    alert_id: str
    event: str
    injected: bool
    body: dict[str, Any]


@dataclass(frozen=True)
class DeliveryRecord:
    receiver: str
    group_id: str
    event: str
    queued_at: float
    delivery_status: DeliveryStatus | None
    ended_at: float | None


@dataclass(frozen=True)
class ReceiverBacklog:
    pending_count: int
    oldest_at: float | None
    lost_at: float | None
    """When a notification was last rejected or dropped."""


class NotificationOutbox:
    """A connection to the outbox. Each thread needs its own."""

    def __init__(self, state_directory: Path) -> None:
        self._database = FORMAT.open_database(state_directory / FILE_NAME)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._database.close()

    def get_checkpoint(self, name: str) -> str | None:
        query = "SELECT (SELECT value FROM marks WHERE name = ?)"
        value: str | None = self._database.execute(query, (name,)).fetchone()[0]
        return value

    def enqueue_notifications(
        self,
        checkpoints: Mapping[str, str],
        notifications: Collection[tuple[str, Notification]],
        now: float,
    ) -> None:
        """Save `checkpoints` and enqueue each (receiver, notification), in one transaction."""
        with _WRITE_LOCK, self._database as database:
            database.executemany("REPLACE INTO marks VALUES (?, ?)", checkpoints.items())
            database.executemany(
                "INSERT INTO notices (receiver, id, episode, about, event, drill, body, queued_at)"
                " VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                [
                    (
                        receiver,
                        notification.id,
                        notification.group_id,
                        notification.alert_id,
                        notification.event,
                        notification.injected,
                        json.dumps(notification.body),
                        now,
                    )
                    for receiver, notification in notifications
                ],
            )
            for receiver in {receiver for receiver, _ in notifications}:
                self._drop_excess_notifications(receiver, MAX_PENDING_NOTIFICATIONS, now)

    def discard_unused_state(
        self, used_receivers: Iterable[str], checkpoint_names: Iterable[str], now: float
    ) -> None:
        """Drop the state of disabled features, so that enabling one again sends no backlog."""
        with _WRITE_LOCK, self._database as database:
            database.executemany(
                "DELETE FROM marks WHERE name = ?", [(name,) for name in checkpoint_names]
            )
            rows = database.execute("SELECT DISTINCT receiver FROM notices WHERE fate IS NULL")
            for receiver in {receiver for (receiver,) in rows}.difference(used_receivers):
                self._drop_excess_notifications(receiver, 0, now)

    def get_next_notification(
        self, receiver: str, after_sequence_number: int
    ) -> tuple[int, dict[str, Any]] | None:
        """Return the sequence number and body of the next pending notification, or None."""
        row = self._database.execute(
            "SELECT number, body FROM notices WHERE fate IS NULL AND receiver = ? AND number > ?"
            " ORDER BY number LIMIT 1",
            (receiver, after_sequence_number),
        ).fetchone()
        return row and (row[0], json.loads(row[1]))

    def record_delivery_statuses(self, statuses: Mapping[int, DeliveryStatus], now: float) -> None:
        with _WRITE_LOCK, self._database as database:
            database.executemany(
                "UPDATE notices SET fate = ?, ended_at = ? WHERE number = ?",
                [(status, now, sequence_number) for sequence_number, status in statuses.items()],
            )

    def list_deliveries(self, alert_id: str) -> list[DeliveryRecord]:
        rows = self._database.execute(
            "SELECT receiver, episode, event, queued_at, fate, ended_at FROM notices"
            " WHERE ? IN (episode, about) ORDER BY number",
            (alert_id,),
        )
        return [DeliveryRecord(*row) for row in rows]

    def get_backlogs(self) -> dict[str, ReceiverBacklog]:
        """Return each receiver's backlog, excluding notifications of injected hazards."""
        rows = self._database.execute(
            "SELECT receiver, count(*) FILTER (WHERE fate IS NULL),"
            " min(queued_at) FILTER (WHERE fate IS NULL),"
            " max(ended_at) FILTER (WHERE fate != 'delivered')"
            " FROM notices WHERE NOT drill GROUP BY receiver"
        )
        return {receiver: ReceiverBacklog(*columns) for receiver, *columns in rows}

    def _drop_excess_notifications(self, receiver: str, max_pending: int, now: float) -> None:
        dropped_count = self._database.execute(
            "UPDATE notices SET fate = 'dropped', ended_at = ? WHERE number IN"
            " (SELECT number FROM notices WHERE fate IS NULL AND receiver = ?"
            " ORDER BY drill, number DESC LIMIT -1 OFFSET ?)",
            (now, receiver, max_pending),
        ).rowcount
        if dropped_count:
            log.error(
                "dropped pending notifications",
                extra={"receiver": receiver, "count": dropped_count},
            )
        self._database.execute(
            "DELETE FROM notices WHERE number IN (SELECT number FROM notices"
            " WHERE fate IS NOT NULL ORDER BY drill, number DESC LIMIT -1 OFFSET ?)",
            (MAX_FINISHED_NOTIFICATIONS,),
        )


def read_deliveries(state_directory: Path, alert_id: str) -> list[DeliveryRecord]:
    """Return the deliveries about `alert_id`, and those of the group that it started."""
    if not (state_directory / FILE_NAME).exists():
        return []
    with NotificationOutbox(state_directory) as outbox:
        return outbox.list_deliveries(alert_id)


def read_backlogs(state_directory: Path) -> dict[str, ReceiverBacklog]:
    if not (state_directory / FILE_NAME).exists():
        return {}
    with NotificationOutbox(state_directory) as outbox:
        return outbox.get_backlogs()
