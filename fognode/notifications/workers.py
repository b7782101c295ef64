"""Runs a notifier's steps, each on its own thread, so that a dead receiver blocks no other."""

import logging
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import tenacity

from fognode.notifications.outbox import Notification, NotificationOutbox
from fognode.notifications.sender import DeliveryError, NotificationSender, SendFunction
from fognode.wire.retry import run_until_stopped

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.1
RETRY_BACKOFF_RANGE_S = 0.5, 30.0
"""The initial and the maximum delay after a failure."""
_STOP_TIMEOUT_S = 1.0

type StepFunction = Callable[[], bool]
"""Does one unit of work, and returns whether more may be ready. It is retried if it raises."""


class NotificationWorkers:
    """A context manager whose threads stop on exit. One blocked on a receiver is not joined."""

    def __init__(self, state_directory: Path) -> None:
        self._state_directory = state_directory
        self._threads: list[threading.Thread] = []
        self.stop_event = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_event.set()
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def start_worker(
        self, name: str, build_step: Callable[[NotificationOutbox, ExitStack], StepFunction]
    ) -> None:
        """Start a thread that repeats a step, and closes the outbox and the stack when it ends."""
        with ExitStack() as resources:
            outbox = resources.enter_context(NotificationOutbox(self._state_directory))
            arguments = name, build_step(outbox, resources), resources.pop_all()
        thread = threading.Thread(
            target=self._run_with_backoff, args=arguments, name=name, daemon=True
        )
        self._threads.append(thread)
        thread.start()

    def start_sender(
        self, receiver_name: str, send: SendFunction, overflow_queue: deque[Notification]
    ) -> None:
        """Start a thread that passes the notifications queued for `receiver_name` to `send`."""

        def build_step(outbox: NotificationOutbox, _: ExitStack) -> StepFunction:
            sender = NotificationSender(receiver_name, send, outbox, overflow_queue)
            return sender.deliver_next_notification

        self.start_worker(receiver_name, build_step)

    def _run_with_backoff(self, name: str, step: StepFunction, resources: ExitStack) -> None:
        """Call `step` until the exit, then close `resources`. A repeated error is logged once."""
        logged_error = ""

        def run_step() -> None:
            nonlocal logged_error
            has_more = step()
            logged_error = ""
            self.stop_event.wait(0 if has_more else POLL_INTERVAL_S)

        def log_error(error: Exception) -> None:
            nonlocal logged_error
            if str(error) != logged_error and not self.stop_event.is_set():
                logged_error = str(error)
                log.warning(
                    "notifications are delayed, and will be retried",
                    extra={"part": name, "cause": logged_error},
                    exc_info=not isinstance(error, DeliveryError | sqlite3.Error),
                )

        backoff = tenacity.wait_exponential(*RETRY_BACKOFF_RANGE_S)
        with resources:
            run_until_stopped(run_step, self.stop_event, log_error, backoff)
