"""Delivers one receiver's notifications in order, retrying each until it is acknowledged."""

import logging
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from fognode.notifications.outbox import DeliveryStatus, Notification, NotificationOutbox

log = logging.getLogger(__name__)

MAX_REJECTIONS = 5
REJECTION_STATUS_CODES = 400, 413, 422
"""The HTTP statuses with which a receiver rejects one notification."""

type SendFunction = Callable[[dict[str, Any]], None]
"""Delivers a notification's body, or raises `DeliveryError`."""


class DeliveryError(Exception):
    """The receiver is unavailable. The message holds no secret, so it can be logged."""


class NotificationRejectedError(DeliveryError):
    """The receiver rejects this notification. It is abandoned after `MAX_REJECTIONS` tries."""


class NotificationSender:
    def __init__(
        self,
        receiver_name: str,
        send: SendFunction,
        outbox: NotificationOutbox,
        overflow_queue: deque[Notification],
    ) -> None:
        """`overflow_queue` holds notifications that `outbox` could not store. They go first."""
        self._receiver_name, self._send = receiver_name, send
        self._outbox, self._overflow_queue = outbox, overflow_queue
        self._rejection_count = 0
        self._unrecorded_statuses: dict[int, DeliveryStatus] = {}
        """Statuses not yet stored, so that a full disk does not cause repeated deliveries."""

    def deliver_next_notification(self) -> bool:
        """Deliver the next notification, and return whether there may be more."""
        if self._overflow_queue:
            self._attempt_delivery(self._overflow_queue[0].body)
            self._overflow_queue.popleft()
            return True
        pending = self._outbox.get_next_notification(
            self._receiver_name, max(self._unrecorded_statuses, default=0)
        )
        if pending:
            self._unrecorded_statuses[pending[0]] = self._attempt_delivery(pending[1])
        if self._unrecorded_statuses:
            self._outbox.record_delivery_statuses(self._unrecorded_statuses, time.time())
            self._unrecorded_statuses.clear()
        return pending is not None

    def _attempt_delivery(self, notification: dict[str, Any]) -> DeliveryStatus:
        log_context = {
            "receiver": self._receiver_name,
            "notice": notification["id"],
            "summary": notification["summary"],
        }
        try:
            self._send(notification)
        except NotificationRejectedError as error:
            self._rejection_count = (self._rejection_count + 1) % MAX_REJECTIONS
            if self._rejection_count:
                raise
            log.error(
                "abandoned a rejected notification", extra=log_context | {"cause": str(error)}
            )
            return "refused"
        self._rejection_count = 0
        log.info("notification delivered", extra=log_context)
        return "delivered"
