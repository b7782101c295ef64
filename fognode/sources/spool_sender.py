"""Sends a spool's messages in order, a bounded number at a time, until each is acknowledged."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from fognode.sources.spool import Spool, SpooledMessage

_MAX_IN_FLIGHT_MESSAGES = 256
_MAX_IN_FLIGHT_BYTES = 16 << 20
_ACK_TIMEOUT_S = 30.0
"""After this long without an acknowledgement, all messages are resent. The gateway deduplicates."""


class SpoolSender:
    """`enqueue_acks` and `resend_messages` may be called from any thread."""

    def __init__(self) -> None:
        self.acks: dict[int, bool] = {}
        """Whether the task failed, by the sequence number of each message to delete from the spool.

        The caller clears it after that commit.
        """
        self.task_error = ""
        """The error of the latest acknowledged task, or ""."""
        self._in_flight: dict[str, tuple[int, int]] = {}
        self._last_sent_sequence_number = 0
        self._pending_acks: deque[tuple[str, str]] = deque()
        self._resend_at: float | None = None
        self._last_activity_at = 0.0

    def enqueue_acks(self, task_ids: Iterable[str], task_error: str = "") -> None:
        self._pending_acks.extend((task_id, task_error) for task_id in task_ids)

    def resend_messages(self, delay_s: float = 0.0) -> None:
        """Treat all in-flight messages as lost, and resend them after `delay_s`."""
        self._resend_at = time.monotonic() + delay_s

    def process_acks(self) -> None:
        while self._pending_acks:
            task_id, task_error = self._pending_acks.popleft()
            if in_flight := self._in_flight.pop(task_id, None):
                self.acks[in_flight[0]], self.task_error = bool(task_error), task_error
                self._last_activity_at = time.monotonic()

    def send_pending_messages(
        self, spool: Spool, send_messages: Callable[[Sequence[SpooledMessage]], bool]
    ) -> None:
        """Pass the next messages to `send_messages`, which returns whether it accepted them."""
        if not self._in_flight:
            self._last_activity_at = time.monotonic()
        elif self._resend_at is None and time.monotonic() > self._last_activity_at + _ACK_TIMEOUT_S:
            self.resend_messages()
        if (resend_at := self._resend_at) is not None:
            if time.monotonic() < resend_at:
                return
            self._resend_at, self._last_sent_sequence_number = None, 0
            self._in_flight.clear()
            self._last_activity_at = time.monotonic()
        if (
            spool.message_count <= len(self._in_flight) + len(self.acks)
            and self._last_sent_sequence_number
        ):
            return
        max_bytes = _MAX_IN_FLIGHT_BYTES - sum(
            size_bytes for _, size_bytes in self._in_flight.values()
        )
        max_count = _MAX_IN_FLIGHT_MESSAGES - len(self._in_flight)
        messages = spool.read_messages_after(self._last_sent_sequence_number, max_count, max_bytes)
        if messages and send_messages(messages):
            self._last_sent_sequence_number = messages[-1].sequence_number
            self._in_flight |= {
                message.task_id: (message.sequence_number, len(message.content))
                for message in messages
            }
