"""Ingests an MQTT subscription. A message is acknowledged only once its rows are in the spool.

The session is persistent, so the broker queues messages of QoS 1 and 2 while the connector is
offline. A message that was spooled but not acknowledged is redelivered with the DUP flag, and is
recognized by its packet id.
"""

import contextlib
import hashlib
import json
import re
import socket
import time
from typing import Any

import numpy as np
from paho.mqtt.client import Client, ConnectFlags, MQTTMessage, topic_matches_sub
from paho.mqtt.enums import MQTTErrorCode
from paho.mqtt.reasoncodes import ReasonCode

from fognode.sources.config import MqttSourceConfig
from fognode.sources.connector import SourceContext
from fognode.sources.machine_filter import MachineFilter
from fognode.sources.mqtt_stream import MqttStream, StreamUpdate
from fognode.sources.recent_keys import RecentKeys
from fognode.sources.row_counts import DropReason
from fognode.sources.row_sequencer import StreamSettings
from fognode.sources.sparkplug_payload import encode_rebirth_request
from fognode.sources.sparkplug_session import RebirthThrottle, SparkplugFilter
from fognode.sources.spool import DeadLetter
from fognode.sources.spooled_connector import SpooledConnector
from pipelines.errors import InputError

_IDLE_TIMEOUT_S = 0.2
_BURST_GAP_S = 0.005
_BROKER_MAX_IN_FLIGHT = 20
"""The number of messages that brokers commonly send before they wait for acknowledgements."""
_MAX_MESSAGES_PER_COMMIT = 256
_MAX_BYTES_PER_COMMIT = 1 << 20


class MqttConnector(SpooledConnector):
    def __init__(self, context: SourceContext, config: MqttSourceConfig) -> None:
        super().__init__(context)
        self._config = config
        self._offset_key = f"{context.role}/mqtt"
        sparkplug_filter = SparkplugFilter.from_topic(config.topic)
        self._subscription = sparkplug_filter.subscription if sparkplug_filter else config.topic
        self._inbox: list[MQTTMessage] = []
        self._waiting_row_count = 0
        self._rebirth_throttle = RebirthThrottle()

    @property
    def name(self) -> str:
        return f"{self._config.topic} at {self._config.url}"

    def _count_uncommitted_rows(self) -> int:
        return super()._count_uncommitted_rows() + self._waiting_row_count

    def _read_until_stopped(self) -> None:
        self.context.spool.check_row_capacity()
        self._restore_state()
        client = self._config.create_client(self._get_client_id(), durable=True)
        client.on_connect, client.on_subscribe = self._handle_connect, self._handle_subscribe
        client.on_message = lambda _client, _user, message: self._inbox.append(message)
        client.on_socket_open = _set_tcp_nodelay
        self._is_subscribed = False
        try:
            client.reconnect()
            while not self._stopping.is_set():
                self._receive_burst(client)
                self._spool_inbox()
                for message in self._inbox:
                    client.ack(message.mid, message.qos)
                self._inbox.clear()
                if self._config.rebirth and self._is_subscribed:
                    topics = self._stream.sparkplug.list_rebirth_topics()
                    for topic in self._rebirth_throttle.select_due_topics(topics, time.monotonic()):
                        client.publish(topic, encode_rebirth_request(time.time_ns() // 10**6))
        finally:
            client.disconnect()

    def _get_client_id(self) -> str:
        session_key = f"{self.context.spool.spool_id} {self.context.role} {self._config.topic}"
        digest = hashlib.sha256(session_key.encode()).hexdigest()
        return self._config.client_id or f"fogward{digest[:16]}"

    def _restore_state(self) -> None:
        """Load the state of the last spool commit. The broker redelivers all later messages."""
        context, source, now = self.context, self.context.source, time.monotonic()
        self._inbox.clear()
        settings = StreamSettings(
            context.manifest.channels,
            context.manifest.steps,
            context.read_options,
            self._period_s,
            self.silence_s,
            stamps_on_arrival=bool(source.period_s),
        )
        machine_filter = MachineFilter(source.machine or context.machine, bool(source.machine))
        self._stream = MqttStream(settings, self._config, machine_filter, now)
        self._stream.restore_state(self._read_offset, now)
        self._waiting_row_count = self._stream.waiting_row_count
        self._seen_packets = RecentKeys(self._read_offset("/packets"))
        released_state = json.loads(self._read_offset("") or b"{}").get("said", {})
        self._session = json.loads(self._read_offset("/session") or b"null") or {
            "qos": released_state.get("qos")
        }
        """The session's subscription, and the QoS of its latest message."""

    def _read_offset(self, suffix: str) -> bytes:
        return self.context.spool.get_offset(self._offset_key + suffix)

    def _handle_connect(
        self, client: Client, _: Any, flags: ConnectFlags, code: ReasonCode, __: Any
    ) -> None:
        if code.is_failure:
            raise InputError(
                f"the broker rejected the connection ({code}): check user and password, and set "
                "`client_id` if the broker restricts client ids"
            )
        if not (flags.session_present and self._session["qos"]):
            self._stream.end_segment(time.monotonic())
        self._stream.sparkplug.handle_connect()
        # With a fixed `client_id`, the session outlives a change of `topic`.
        if (previous := self._session.get("topic", self._subscription)) != self._subscription:
            client.unsubscribe(previous)
        self._session["topic"] = self._subscription
        client.subscribe(self._subscription, qos=1)

    def _handle_subscribe(
        self, _: Client, __: Any, mid: int, codes: list[ReasonCode], ___: Any
    ) -> None:
        if codes[0].is_failure:
            raise InputError("the broker rejected the subscription: check the user's permissions")
        self._is_subscribed = True

    def _receive_burst(self, client: Client) -> None:
        """Receive into `_inbox` until the traffic pauses, so that a burst costs one disk write."""
        deadline, size_bytes = time.monotonic() + _IDLE_TIMEOUT_S, 0
        while len(self._inbox) < _MAX_MESSAGES_PER_COMMIT and size_bytes < _MAX_BYTES_PER_COMMIT:
            message_count = len(self._inbox)
            timeout_s = (
                0
                if message_count >= _BROKER_MAX_IN_FLIGHT
                else _BURST_GAP_S
                if message_count
                else _IDLE_TIMEOUT_S
            )
            if client.loop(timeout_s) != MQTTErrorCode.MQTT_ERR_SUCCESS:
                if self._inbox:
                    self._spool_inbox()  # The broker does not redeliver messages of QoS 0.
                raise ConnectionError(self._format_disconnection())
            size_bytes += sum(len(message.payload) for message in self._inbox[message_count:])
            if message_count == len(self._inbox) > 0 or time.monotonic() > deadline:
                return

    def _format_disconnection(self) -> str:
        cause = "the broker closed the connection"
        if not self._is_subscribed:
            return f"{cause}. If it restricts client ids, set an allowed `client_id`"
        return (
            f"{cause}. Check that no other client uses this `client_id`"
            if self._config.client_id
            else cause
        )

    def _spool_inbox(self) -> None:
        now = time.monotonic()
        if self._inbox:
            self.context.spool.check_row_capacity()
        for message in self._inbox:
            topic = None
            with contextlib.suppress(UnicodeError):
                topic = message.topic
            if topic and self._is_subscribed_to(topic) and not self._is_redelivered(topic, message):
                data_message_count = self._stream.data_message_count
                self._stream.process_message(topic, bytes(message.payload), message.retain, now)
                if self._stream.data_message_count > data_message_count:
                    self._session["qos"] = message.qos
        update = self._stream.pop_update(now)
        self._report_update(update)
        for reason, row_count in update.output.dropped_counts.items():
            self._count_dropped_rows(DropReason(reason), row_count)
        if self._inbox or update.output.rows or update.output.dropped_counts:
            state = self._stream.export_state() | {
                "/packets": self._seen_packets.to_bytes(_MAX_MESSAGES_PER_COMMIT),
                "/session": json.dumps(self._session).encode(),
            }
            dead_letters = [
                DeadLetter(time.time(), problem.input_name, problem.cause, problem.payload or b"")
                for problem in update.rejected_messages
            ]
            offsets = {self._offset_key + suffix: value for suffix, value in state.items()}
            self._spool_rows(update.output.rows, offsets, dead_letters)
            self._waiting_row_count = self._stream.waiting_row_count

    def _is_subscribed_to(self, topic: str) -> bool:
        """Return false for a message that the broker queued for an earlier `topic` setting."""
        topic_filter = re.sub(r"^\$(?:share/[^/]+|queue)/", "", self._subscription)
        return not self._config.client_id or topic_matches_sub(topic_filter, topic)

    def _is_redelivered(self, topic: str, message: MQTTMessage) -> bool:
        if not message.qos:
            return False
        packet = f"{message.mid} {topic} ".encode() + message.payload
        return not self._seen_packets.add_key(hashlib.sha256(packet).digest()) and bool(message.dup)

    def _report_update(self, update: StreamUpdate) -> None:
        output = update.output
        if output.has_new_values:
            self._record_running_rows()
        if output.confirms_stop or output.stopped_rows:
            no_rows = np.zeros((0, len(self.context.manifest.channels)))
            self._record_stopped_rows(np.concatenate([no_rows, *output.stopped_rows]))
        elif output.silence_hint and not output.has_new_values:
            self._silence_hint = output.silence_hint
        for input_name, problem in update.problems.items():
            if problem:
                self._record_rejection(input_name, problem.cause, problem.grace_s)
            else:
                self._rejections.pop(input_name, None)
        if self._stream.offline_cause:
            self._record_failure(InputError(self._stream.offline_cause))
        elif self._is_subscribed:
            self._failure = None


def _set_tcp_nodelay(_: Client, __: Any, connection: Any) -> None:
    """Disable Nagle's algorithm, or each burst of acknowledgements waits for a delayed TCP ACK."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
