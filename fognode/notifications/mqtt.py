"""Publishes messages to the user's MQTT broker, at least once each."""

import json
import logging
import threading
from collections.abc import Sequence
from typing import Any, Self
from urllib.parse import quote

from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from fognode.notifications.config import MqttReceiverSettings
from fognode.notifications.sender import DeliveryError, NotificationRejectedError

log = logging.getLogger(__name__)

_OFFLINE_STATUS_TIMEOUT_S = 0.5
_FIX_HINT_BY_REASON = {
    "Unsupported protocol version": "Set `v5: false`",
    "Client identifier not valid": "Set `client_id` to one that the broker accepts",
    "Not authorized": "Check `user`, the password and `client_id`",
    "Session taken over": "Give each process a different `client_id`",
}


def escape_topic_level(name: str) -> str:
    """Percent-encode `name` as one topic level. `urllib.parse.unquote` reverses it."""
    return "".join(
        character
        if character.isprintable() and character not in "/+#%"
        else quote(character, safe="")
        for character in name
    )


class MqttPublisher:
    """One broker connection. paho reconnects, and resends unacknowledged messages."""

    def __init__(
        self,
        settings: MqttReceiverSettings,
        *,
        publishes_status: bool,
        client_id_suffix: str = "",
        timeout_s: float | None = None,
    ) -> None:
        """`client_id_suffix` extends `settings.client_id`, which only one connection may use.

        A publication fails if there is no connection for `timeout_s`. By default it waits.
        """
        self._settings, self._timeout_s, self._retain = settings, timeout_s, settings.retain
        self._is_connected = False
        self._status_topic = f"{settings.topic}/status" if publishes_status else None
        self._condition = threading.Condition()
        self._acks: dict[int, ReasonCode] = {}
        self._status_message_ids: set[int] = set()
        self._is_closed = self._has_logged_rejection = False
        self._connection_error = ""
        client_id = settings.client_id + client_id_suffix if settings.client_id else ""
        client = self._client = settings.create_client(client_id, v5=settings.v5)
        self._set_will()
        client.on_connect = lambda _client, _data, _flags, *response: self._handle_connect(
            *response
        )
        client.on_connect_fail = lambda *_: self._handle_disconnect(
            "it is unreachable, or its certificate is not trusted"
        )
        client.on_disconnect = lambda _client, _data, _flags, reason, _: self._handle_disconnect(
            reason
        )
        client.on_publish = lambda _client, _data, mid, reason, _: self._handle_ack(mid, reason)

    def __enter__(self) -> Self:
        self._client.loop_start()
        return self

    def __exit__(self, *_: object) -> None:
        """Disconnect without joining paho's thread, which may be blocked in `connect`."""
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
        if self._status_topic and self._client.is_connected():
            message_id = self._publish_message(self._status_topic, "offline", retain=True)
            with self._condition:
                self._condition.wait_for(
                    lambda: message_id in self._acks, _OFFLINE_STATUS_TIMEOUT_S
                )
        self._client.disconnect()

    def send_notification(self, notification: dict[str, Any]) -> None:
        levels = [f"{notification['type']}s", notification["subject"]]
        if "incident" in notification:
            levels.append(notification["incident"]["topic"])
        retain = notification["type"] != "rollout" and not notification["drill"]
        if rejections := self.publish_messages([(levels, notification)], retain=retain):
            raise NotificationRejectedError(f"the broker returned: {rejections[0]}")

    def publish_messages(
        self, messages: Sequence[tuple[list[str], dict[str, Any]]], *, retain: bool = False
    ) -> list[ReasonCode]:
        """Publish each pair of topic levels and body, and return the broker's failure codes.

        Blocks until every message is acknowledged. Raises `DeliveryError` if the publisher is
        closed first.
        """
        with self._condition:  # Whether a message may be retained is known only once connected.
            self._condition.wait_for(lambda: self._is_connected or self._is_closed, self._timeout_s)
            if not self._is_connected:
                raise DeliveryError("there is no connection to the MQTT broker")
        message_ids = []
        for levels, body in messages:
            prefix = f"{self._settings.topic}/drills" if body["drill"] else self._settings.topic
            topic = "/".join([prefix, *map(escape_topic_level, levels)])
            message_ids.append(self._publish_message(topic, json.dumps(body), retain=retain))
        with self._condition:
            while any(message_id not in self._acks for message_id in reversed(message_ids)):
                if self._is_closed:
                    raise DeliveryError("Fogward is stopping")
                self._condition.wait()
            return [reason for reason in map(self._acks.pop, message_ids) if reason.is_failure]

    def _publish_message(self, topic: str, payload: str, *, retain: bool) -> int:
        """Queue a message with QoS 1, and return its message id."""
        return self._client.publish(topic, payload, 1, retain and self._retain).mid

    def _handle_ack(self, message_id: int, reason: ReasonCode) -> None:
        if reason.is_failure and not self._has_logged_rejection:
            self._has_logged_rejection = True
            log.error(
                "the MQTT broker rejected a message",
                extra={"topic": f"{self._settings.topic}/#", "cause": str(reason)},
            )
        if message_id in self._status_message_ids:
            self._status_message_ids.remove(message_id)
            if reason.is_failure:  # The broker may disconnect for it, which would block alarms.
                self._status_topic = None
            return
        with self._condition:
            self._acks[message_id] = reason
            self._condition.notify_all()

    def _set_will(self) -> None:
        if self._status_topic:
            self._client.will_set(self._status_topic, "offline", qos=1, retain=self._retain)

    def _handle_connect(self, reason: ReasonCode, properties: Properties | None) -> None:
        forbids_retention = not getattr(properties, "RetainAvailable", True)
        if self._retain and (forbids_retention or reason == "Retain not supported"):
            log.warning("the MQTT broker forbids retained messages, so none is retained")
            self._retain = False
            self._set_will()
        if reason.is_failure:
            self._handle_disconnect(f"it returned: {_describe_reason(reason)}")
            return
        self._connection_error = ""
        log.info("connected to the MQTT broker", extra={"broker": self._settings.url})
        if self._status_topic:
            self._status_message_ids.add(
                self._publish_message(self._status_topic, "online", retain=True)
            )
        with self._condition:
            self._is_connected = True
            self._condition.notify_all()

    def _handle_disconnect(self, cause: str | ReasonCode) -> None:
        """Log each distinct `cause` once. A reason code does not replace a more specific error."""
        self._is_connected = False
        description = cause if isinstance(cause, str) else _describe_reason(cause)
        if (
            self._is_closed
            or description == self._connection_error
            or (self._connection_error and not isinstance(cause, str))
        ):
            return
        self._connection_error = description
        log.warning(
            "no connection to the MQTT broker",
            extra={"broker": self._settings.url, "cause": self._connection_error},
        )


def _describe_reason(reason: ReasonCode) -> str:
    fix_hint = _FIX_HINT_BY_REASON.get(str(reason))
    return f"{reason}. {fix_hint}" if fix_hint else str(reason)
