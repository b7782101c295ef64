"""Notifies that the history is unwritable, which the history itself cannot record.

The outbox is on the same disk, and is then often unwritable too. The notification then waits in an
in-memory overflow queue.
"""

import contextlib
import sqlite3
from collections import deque
from collections.abc import Callable, Mapping

from pydantic import TypeAdapter

from fognode.notifications.debouncer import (
    AlertGroup,
    AlertState,
    Debouncer,
    PendingNotification,
)
from fognode.notifications.outbox import Notification, NotificationOutbox
from orchestrator.notifications import messages

OUTAGE_POLL_INTERVAL_S = 2.0
_CHECKPOINT_NAME = _GROUP_KEY = "outage"
_GROUPS_ADAPTER = TypeAdapter(dict[str, AlertGroup])

HistoryErrorGetter = Callable[[], str | None]
"""Returns why the history is unwritable: "" if it is writable, and None if that is unknown."""


class HistoryOutageMonitor:
    def __init__(
        self,
        get_history_error: HistoryErrorGetter,
        outbox: NotificationOutbox,
        overflow_queues: Mapping[str, deque[Notification]],
        resolve_after_s: float,
    ) -> None:
        """`overflow_queues` has one queue for each configured receiver."""
        self._get_history_error = get_history_error
        self._outbox, self._overflow_queues = outbox, overflow_queues
        self._saved_checkpoint = outbox.get_checkpoint(_CHECKPOINT_NAME) or "{}"
        self._debouncer = Debouncer(
            _GROUPS_ADAPTER.validate_json(self._saved_checkpoint), 0, resolve_after_s
        )

    def check_history(self, now: float) -> None:
        pending_notifications = self._observe_error(
            self._get_history_error(), now
        ) + self._debouncer.collect_due_notifications(now)
        deliveries = [
            (receiver, messages.build_outage_notification(pending, now))
            for pending in pending_notifications
            for receiver in self._overflow_queues
        ]
        checkpoint = _GROUPS_ADAPTER.dump_json(self._debouncer.groups, by_alias=True).decode()
        if deliveries or checkpoint != self._saved_checkpoint:
            with contextlib.suppress(sqlite3.OperationalError):
                self._outbox.enqueue_notifications({_CHECKPOINT_NAME: checkpoint}, deliveries, now)
                self._saved_checkpoint, deliveries = checkpoint, []
        for receiver, notification in deliveries:
            self._overflow_queues[receiver].append(notification)

    def _observe_error(self, history_error: str | None, now: float) -> list[PendingNotification]:
        group = self._debouncer.groups.get(_GROUP_KEY)
        open_ids = list(group.open_since) if group else []
        if history_error and not open_ids:
            alert = AlertState(
                f"history/{now:.3f}", _GROUP_KEY, True, frozenset(), None, {"cause": history_error}
            )
            return self._debouncer.observe_alert(alert, now)
        if history_error == "":
            self._debouncer.withdraw_alerts(_GROUP_KEY, open_ids, now)
        return []
