"""Sends an agent's alarms to its own receivers, and relays them to the plant's.

Each receiver gets a notification once, from one sender. The agent sends it directly to its own
receivers, whatever the state of the gateway. The gateway is asked for the plant's other receivers,
and for a receiver of both that the agent cannot reach.
"""

import json
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from fognode.notifications.alarm_poller import GATEWAY_RECEIVER, OWN_RECEIVERS_KEY, AlarmPoller
from fognode.notifications.config import NotificationSettings
from fognode.notifications.mqtt import MqttPublisher
from fognode.notifications.outbox import NotificationOutbox
from fognode.notifications.sender import DeliveryError, NotificationRejectedError, SendFunction
from fognode.notifications.url_receivers import open_url_receivers
from fognode.notifications.workers import NotificationWorkers, StepFunction
from fognode.sources.alarm_tracker import AlarmFeed
from fognode.wire.errors import PlantError
from fognode.wire.v1 import fogward_pb2 as pb

_BROKER_TIMEOUT_S = 5.0
_LINK_POLL_INTERVAL_S = 0.2

type RelayFunction = Callable[[pb.RelayRequest], pb.RelayResponse]
"""Calls the gateway, or raises `PlantError`."""


@contextmanager
def run_agent_notifier(
    state_directory: Path,
    settings: NotificationSettings,
    feed: AlarmFeed,
    relay: RelayFunction,
    is_connected: Callable[[], bool],
) -> Iterator[None]:
    """Send the notifications of the alarms in `feed` during the block."""
    receiver_ids = settings.compute_receiver_ids()
    with NotificationOutbox(state_directory) as outbox:
        outbox.discard_unused_state([*receiver_ids, GATEWAY_RECEIVER], [], time.time())

    def relay_to_other_receivers(queued_body: dict[str, Any]) -> None:
        while not is_connected():  # Unlike a retry's backoff, this ends as the link is restored.
            if workers.stop_event.wait(_LINK_POLL_INTERVAL_S):
                raise DeliveryError("Fogward is stopping")
        body = dict(queued_body)
        own_ids = [receiver_ids.get(name, "") for name in body.pop(OWN_RECEIVERS_KEY)]
        try:
            relay(pb.RelayRequest(body=json.dumps(body), excluded_receiver_ids=own_ids))
        except PlantError as error:
            is_rejected = error.code == "bad_notification"
            raise (NotificationRejectedError if is_rejected else DeliveryError)(
                error.message
            ) from None

    def try_relay(receiver_name: str, body: dict[str, Any]) -> bool:
        request = pb.RelayRequest(body=json.dumps(body), receiver_id=receiver_ids[receiver_name])
        try:
            return is_connected() and relay(request).receiver_count > 0
        except PlantError:
            return False

    def start_sender(receiver_name: str, send: SendFunction) -> None:
        route = _FailoverRoute(send, partial(try_relay, receiver_name))
        workers.start_sender(receiver_name, route.send_notification, deque())

    def build_poll_step(outbox: NotificationOutbox, _: ExitStack) -> StepFunction:
        poller = AlarmPoller(feed, outbox, settings)
        return lambda: poller.poll_alarms(feed.clock())

    with ExitStack() as publishers, NotificationWorkers(state_directory) as workers:
        for receiver_name, send in open_url_receivers(settings, publishers).items():
            start_sender(receiver_name, send)
        if settings.mqtt:
            publisher = MqttPublisher(
                settings.mqtt, publishes_status=False, timeout_s=_BROKER_TIMEOUT_S
            )
            start_sender("mqtt", publishers.enter_context(publisher).send_notification)
        workers.start_sender(GATEWAY_RECEIVER, relay_to_other_receivers, deque())
        workers.start_worker("alarm poller", build_poll_step)
        yield


class _FailoverRoute:
    """Sends to one receiver directly or, if that fails, through the gateway."""

    def __init__(self, send: SendFunction, try_relay: Callable[[dict[str, Any]], bool]) -> None:
        self._send, self._try_relay = send, try_relay
        self._relayed_episodes: dict[str, str] = {}
        """By machine. The rest of the episode is relayed too, so that it stays in order."""

    def send_notification(self, body: dict[str, Any]) -> None:
        if self._relayed_episodes.get(body["subject"]) == body["episode"] and self._try_relay(body):
            return
        try:
            self._send(body)
        except DeliveryError as error:
            if isinstance(error, NotificationRejectedError) or not self._try_relay(body):
                raise
            self._relayed_episodes[body["subject"]] = body["episode"]
