"""Publishes the history's results to the user's MQTT broker, at least once each."""

import logging
import sqlite3
import time

from fognode.notifications.mqtt import MqttPublisher
from fognode.notifications.outbox import NotificationOutbox
from orchestrator.history import results
from orchestrator.monitoring import serializers

log = logging.getLogger(__name__)

RESULTS_CHECKPOINT_NAME = "results"
RESULTS_PER_BATCH = 500


class ResultPublisher:
    """Publishes results from the history. With no checkpoint, it starts at the next result."""

    def __init__(
        self, history: sqlite3.Connection, outbox: NotificationOutbox, publisher: MqttPublisher
    ) -> None:
        self._history, self._outbox, self._publisher = history, outbox, publisher
        last_result_number = results.get_last_result_number(history)
        self._published_offset = min(
            int(outbox.get_checkpoint(RESULTS_CHECKPOINT_NAME) or last_result_number),
            last_result_number,
        )
        self._saved_offset: int | None = None

    def publish_next_batch(self) -> bool:
        """Publish up to `RESULTS_PER_BATCH` results, and return whether there may be more."""
        if self._saved_offset != self._published_offset:
            self._outbox.enqueue_notifications(
                {RESULTS_CHECKPOINT_NAME: str(self._published_offset)}, [], time.time()
            )
            self._saved_offset = self._published_offset
        if not (
            page := results.list_results_after(
                self._history, self._published_offset, RESULTS_PER_BATCH
            )
        ):
            return False
        messages = [
            (["results", body["machine"]], body) for body in serializers.serialize_results(page)
        ]
        if rejections := self._publisher.publish_messages(messages):
            log.error(
                "the MQTT broker rejected results",
                extra={"count": len(rejections), "cause": str(rejections[0])},
            )
        self._published_offset = page[-1].result_number
        return True
