"""Runs the notifier of `serve`: the history poller, the outage monitor and the receivers."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fognode.notifications.config import NotificationSettings
from fognode.notifications.mqtt import MqttPublisher
from fognode.notifications.outbox import Notification, NotificationOutbox
from fognode.notifications.url_receivers import open_url_receivers
from fognode.notifications.workers import NotificationWorkers, StepFunction
from orchestrator.history.database import open_directory_history
from orchestrator.notifications.history_poller import HistoryPoller
from orchestrator.notifications.outage_monitor import (
    OUTAGE_POLL_INTERVAL_S,
    HistoryErrorGetter,
    HistoryOutageMonitor,
)
from orchestrator.notifications.result_publisher import RESULTS_CHECKPOINT_NAME, ResultPublisher


@contextmanager
def run_notifier(
    state_directory: Path,
    settings: NotificationSettings,
    get_history_error: HistoryErrorGetter = lambda: None,
) -> Iterator[None]:
    """Send notifications during the block.

    Raises `InputError` on entry if a secret or a certificate cannot be read.
    """
    mqtt = settings.mqtt
    overflow_queues = {name: deque[Notification]() for name in settings.list_receiver_names()}
    with NotificationOutbox(state_directory) as outbox:
        outbox.discard_unused_state(
            used_receivers=overflow_queues,
            checkpoint_names=[] if mqtt and mqtt.results else [RESULTS_CHECKPOINT_NAME],
            now=time.time(),
        )

    def build_history_step(outbox: NotificationOutbox, resources: ExitStack) -> StepFunction:
        history = resources.enter_context(open_directory_history(state_directory))
        poller = HistoryPoller(history, outbox, settings)
        return lambda: poller.poll_history(time.time())

    def build_results_step(outbox: NotificationOutbox, resources: ExitStack) -> StepFunction:
        history = resources.enter_context(open_directory_history(state_directory))
        return ResultPublisher(history, outbox, result_connection).publish_next_batch

    def build_outage_step(outbox: NotificationOutbox, _: ExitStack) -> StepFunction:
        monitor = HistoryOutageMonitor(
            get_history_error, outbox, overflow_queues, settings.resolve_after_s
        )

        def check_for_outage() -> bool:
            monitor.check_history(time.time())
            return workers.stop_event.wait(OUTAGE_POLL_INTERVAL_S)

        return check_for_outage

    with ExitStack() as publishers, NotificationWorkers(state_directory) as workers:
        for receiver_name, send in open_url_receivers(settings, publishers).items():
            workers.start_sender(receiver_name, send, overflow_queues[receiver_name])
        if mqtt:
            publisher = publishers.enter_context(MqttPublisher(mqtt, publishes_status=True))
            workers.start_sender("mqtt", publisher.send_notification, overflow_queues["mqtt"])
        if mqtt and mqtt.results:
            result_connection = publishers.enter_context(
                MqttPublisher(mqtt, publishes_status=False, client_id_suffix="-results")
            )
            workers.start_worker("mqtt results", build_results_step)
        if overflow_queues:
            workers.start_worker("outages", build_outage_step)
        workers.start_worker("history poller", build_history_step)
        yield
