"""Tracks the state of Sparkplug B edge nodes: births, deaths, aliases and sequence numbers.

A node reports only changes, so a value is known only while no message since its last report is
missing. The clock is an argument.
"""

import base64
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fognode.sources import sparkplug_payload
from fognode.sources.mqtt_payload_parser import NamedValue
from pipelines.data.reorder_buffer import MAX_REORDER_DISTANCE, REORDER_TIMEOUT_S

NAMESPACE = "spBv1.0"
REBIRTH_INTERVAL_S = 10.0
"""The minimum interval between requests to one node. It doubles while they recur."""
_MAX_REBIRTH_INTERVAL_S = 600.0
_TOPIC_PATTERN = re.compile(r"spBv1\.0/([^/]+)/([ND](?:BIRTH|DATA|DEATH))/([^/]+)(?:/([^/]+))?")
_SEQUENCE_MODULUS = 256
_MAX_HELD_BYTES = 256 << 10
_MAX_NODES = 256
_MAX_DEVICES_PER_NODE = 4096


class MetricsReceived(NamedTuple):
    path: str
    """`GROUP/NODE` or `GROUP/NODE/DEVICE`."""
    values: list[NamedValue]
    is_birth: bool
    late_count: int
    """The number of stored samples that were omitted, because newer ones have been used."""


class MetricsInvalidated(NamedTuple):
    """The last values of these metrics no longer hold."""

    path: str
    names: list[str]
    cause: str
    is_offline: bool


class BirthMissing(NamedTuple):
    """A message could not be decoded."""

    path: str


type SparkplugEvent = MetricsReceived | MetricsInvalidated | BirthMissing


class _Birth(NamedTuple):
    names_by_alias: dict[int, str]
    datatypes: dict[str, int]
    """By name. Both are empty for a device that has none of the source's channels."""


class _Message(NamedTuple):
    message_type: str
    device: str
    payload: Any
    arrived_at: float


@dataclass
class _Node:
    path: str
    births: dict[str, _Birth] = field(default_factory=dict)
    """By device. The node's own metrics are under ""."""
    session_number: int | None = None
    """The `bdSeq` of its birth."""
    next_sequence_number: int | None = None
    newest_ms: dict[str, int] = field(default_factory=dict)
    """By device, the timestamp of its last live message."""
    held: list[_Message] = field(default_factory=list)
    may_have_missed_birth: bool = False
    needs_rebirth: bool = False

    def get_device_path(self, device: str) -> str:
        return f"{self.path}/{device}" if device else self.path

    def get_distance(self, message: _Message) -> int:
        """Return the number of messages that are missing before `message`."""
        if self.next_sequence_number is None or not message.payload.HasField("seq"):
            return 0
        return int(message.payload.seq - self.next_sequence_number) % _SEQUENCE_MODULUS


class SparkplugFilter(NamedTuple):
    """The levels of a source's topic filter. Each may be `+`."""

    group: str = "+"
    node: str = "+"
    device: str = "+"
    """Empty if the filter selects only the node's own metrics."""

    @classmethod
    def from_topic(cls, topic_filter: str) -> SparkplugFilter | None:
        """Return None unless `topic_filter` is in the Sparkplug B namespace."""
        namespace, *levels = topic_filter.split("/")
        if namespace != NAMESPACE:
            return None
        if len(levels) == 3 and "#" not in levels:
            return cls(levels[0], levels[2], "")
        group, _, node, device = [*("+" if level == "#" else level for level in levels), *"++++"][
            :4
        ]
        return cls(group, node, device)

    @property
    def subscription(self) -> str:
        """Covers every message type and device of the nodes, which share one sequence."""
        return f"{NAMESPACE}/{self.group}/+/{self.node}/#"


def is_sparkplug_topic(topic: str) -> bool:
    return topic.startswith(f"{NAMESPACE}/")


class RebirthThrottle:
    """Limits the requests to each node. It outlives a connection, which a request may end."""

    def __init__(self) -> None:
        self._requests: dict[str, tuple[float, float]] = {}
        """By topic, the time of the last request and the interval until the next."""

    def select_due_topics(self, topics: list[str], now: float) -> list[str]:
        """Return those of `topics` to which a request may be published now, and record them."""
        due_topics = []
        for topic in topics:
            requested_at, interval_s = self._requests.pop(topic, (-math.inf, 0.0))
            if now >= requested_at + interval_s:
                is_recurring = now < requested_at + 2 * interval_s
                interval_s = 2 * interval_s if is_recurring else REBIRTH_INTERVAL_S
                requested_at, interval_s = now, min(interval_s, _MAX_REBIRTH_INTERVAL_S)
                due_topics.append(topic)
            self._requests[topic] = requested_at, interval_s
        while len(self._requests) > _MAX_NODES:
            del self._requests[next(iter(self._requests))]
        return due_topics


class SparkplugSessions:
    def __init__(
        self, topic_filter: SparkplugFilter, has_channel: Callable[[str, list[str]], bool]
    ) -> None:
        """`has_channel` returns whether a device's path and metric names match a channel."""
        self._filter, self._has_channel = topic_filter, has_channel
        self._nodes: dict[str, _Node] = {}
        self._events: list[SparkplugEvent] = []
        self.has_new_births = False
        """Whether `export_births` has changed. The caller resets it."""

    @property
    def has_online_channel(self) -> bool:
        return any(
            birth.datatypes for node in self._nodes.values() for birth in node.births.values()
        )

    def handle_connect(self) -> None:
        if "+" not in (self._filter.group, self._filter.node):
            node = self._get_node(f"{self._filter.group}/{self._filter.node}")
            node.needs_rebirth |= not node.births
        for node in self._nodes.values():
            node.may_have_missed_birth = True

    def handle_message(self, topic: str, content: bytes, is_retained: bool, now: float) -> None:
        """Ignores commands and host states. Raises `InputError` if `content` is malformed."""
        if (match := _TOPIC_PATTERN.fullmatch(topic)) is None:
            return
        payload = sparkplug_payload.decode_payload(content)
        node = self._get_node(f"{match[1]}/{match[3]}")
        message = _Message(match[2], match[4] or "", payload, now)
        if is_retained:  # Its values are old, but a birth still defines the aliases.
            if message.message_type.endswith("BIRTH") and message.device not in node.births:
                self._store_birth(node, message)
                node.needs_rebirth = True
        elif message.message_type == "NDEATH":
            self._handle_node_death(node, message)
        elif message.message_type == "NBIRTH":
            early = [held for held in node.held if held.payload.timestamp >= payload.timestamp]
            node.held = [held for held in node.held if held not in early]
            self._release_held(node, math.inf)
            node.held, node.next_sequence_number = early, None
            self._apply_message(node, message)
        else:
            node.held.append(message)
        self._release_held(node, now - REORDER_TIMEOUT_S)

    def pop_events(self, now: float) -> list[SparkplugEvent]:
        for node in self._nodes.values():
            self._release_held(node, now - REORDER_TIMEOUT_S)
        events, self._events = self._events, []
        return events

    def list_rebirth_topics(self) -> list[str]:
        """Return the command topics of the nodes whose state only a new birth can restore."""
        return [
            f"{NAMESPACE}/{node.path.replace('/', '/NCMD/')}"
            for node in self._nodes.values()
            if node.needs_rebirth
        ]

    def export_births(self) -> dict[str, Any]:
        """Return the state that changes only with a birth or a death. Spools store it."""
        return {
            path: [
                node.session_number,
                {
                    device: [list(birth.names_by_alias.items()), birth.datatypes]
                    for device, birth in node.births.items()
                },
            ]
            for path, node in self._nodes.items()
        }

    def export_sequences(self) -> dict[str, Any]:
        """Return the state that changes with every message. Spools store it."""
        return {
            path: [
                node.next_sequence_number,
                [
                    [*message[:2], base64.b64encode(message.payload.SerializeToString()).decode()]
                    for message in node.held
                ],
            ]
            for path, node in self._nodes.items()
        }

    def restore_state(self, births: dict[str, Any], sequences: dict[str, Any], now: float) -> None:
        for path, (session_number, devices) in births.items():
            node = self._get_node(path)
            node.session_number = session_number
            node.births = {
                device: _Birth(dict(aliases), datatypes)
                for device, (aliases, datatypes) in devices.items()
            }
        for path, (next_sequence_number, held) in sequences.items():
            node = self._get_node(path)
            node.next_sequence_number = next_sequence_number
            node.held = [
                _Message(
                    message_type,
                    device,
                    sparkplug_payload.decode_payload(base64.b64decode(text)),
                    now,
                )
                for message_type, device, text in held
            ]

    def _get_node(self, path: str) -> _Node:
        node = self._nodes.pop(path) if path in self._nodes else _Node(path)
        self._nodes[path] = node
        if len(self._nodes) > _MAX_NODES:
            del self._nodes[next(iter(self._nodes))]
        return node

    def _release_held(self, node: _Node, cutoff: float) -> None:
        """Apply the held messages that are next in sequence, or that arrived before `cutoff`."""
        while node.held:
            message = min(node.held, key=node.get_distance)
            if lost_count := node.get_distance(message):
                if (
                    node.held[0].arrived_at >= cutoff
                    and len(node.held) <= MAX_REORDER_DISTANCE
                    and sum(held.payload.ByteSize() for held in node.held) <= _MAX_HELD_BYTES
                ):
                    return
                self._handle_gap(node, lost_count)
            node.held.remove(message)
            self._apply_message(node, message)

    def _handle_gap(self, node: _Node, lost_count: int) -> None:
        cause = (
            f"its sequence number skips {lost_count}, so messages were lost. Unchanged metrics are "
            "missing until they change, or the node publishes a birth"
        )
        self._invalidate_devices(node, list(node.births), cause, is_offline=False)
        node.needs_rebirth |= any(birth.datatypes for birth in node.births.values())
        if node.may_have_missed_birth:  # A new birth may have reassigned the aliases.
            node.births, self.has_new_births = {}, True

    def _handle_node_death(self, node: _Node, message: _Message) -> None:
        session_number = _get_session_number(message.payload)
        if (
            None not in (session_number, node.session_number)
            and session_number != node.session_number
        ):
            return  # The will of an earlier connection.
        self._release_held(node, math.inf)
        self._invalidate_devices(node, list(node.births), "it is offline (NDEATH)", is_offline=True)
        node.births, self.has_new_births = {}, True
        node.next_sequence_number, node.needs_rebirth = None, False

    def _invalidate_devices(
        self, node: _Node, devices: list[str], cause: str, *, is_offline: bool
    ) -> None:
        for device in devices:
            if (birth := node.births.get(device)) and birth.datatypes:
                path = node.get_device_path(device)
                self._events.append(
                    MetricsInvalidated(path, list(birth.datatypes), cause, is_offline)
                )

    def _apply_message(self, node: _Node, message: _Message) -> None:
        message_type, device, payload, _ = message
        node.may_have_missed_birth = False
        if payload.HasField("seq"):
            node.next_sequence_number = (payload.seq + 1) % _SEQUENCE_MODULUS
        if message_type == "NBIRTH":
            node.births, node.session_number = {}, _get_session_number(payload)
            node.needs_rebirth = False
            node.newest_ms, self.has_new_births = {}, True
        if self._filter.device not in ("+", device):
            return
        if message_type == "DDEATH":
            self._invalidate_devices(node, [device], "it is offline (DDEATH)", is_offline=True)
            self.has_new_births |= node.births.pop(device, None) is not None
            return
        if message_type.endswith("BIRTH"):
            self._store_birth(node, message)
        self._emit_metrics(node, message)

    def _store_birth(self, node: _Node, message: _Message) -> None:
        metrics = list(sparkplug_payload.iter_metrics(message.payload.metrics, {}))
        if not self._has_channel(
            node.get_device_path(message.device), [name for name, _ in metrics]
        ):
            metrics = []
        if message.device in node.births or len(node.births) < _MAX_DEVICES_PER_NODE:
            node.births[message.device] = _Birth(
                {metric.alias: name for name, metric in metrics if metric.HasField("alias")},
                {name: metric.datatype for name, metric in metrics},
            )
        self.has_new_births = True

    def _emit_metrics(self, node: _Node, message: _Message) -> None:
        path, is_birth = (
            node.get_device_path(message.device),
            message.message_type.endswith("BIRTH"),
        )
        birth = node.births.get(message.device)
        node.needs_rebirth |= birth is None
        names_by_alias, datatypes = birth or ({}, {})
        metrics = list(sparkplug_payload.iter_metrics(message.payload.metrics, names_by_alias))
        if not all(name for name, _ in metrics) and (birth is None or datatypes):
            node.needs_rebirth = True
            self._events.append(BirthMissing(path))
        values, late_count = [], 0
        newest_ms = node.newest_ms.get(message.device, 0)
        for name, metric in metrics:
            # In a birth, a metric's timestamp is that of its last change.
            times_ms = message.payload.timestamp, metric.timestamp
            time_ms = times_ms[not is_birth] or max(times_ms) or None
            if not name or metric.HasField("template_value"):
                continue
            if metric.is_historical and (time_ms or 0) < newest_ms:
                late_count += self._has_channel(path, [name])
                continue
            value = sparkplug_payload.get_metric_value(metric, datatypes.get(name, 0))
            values.append(
                NamedValue(name, value, time_ms, sparkplug_payload.get_metric_quality(metric))
            )
            if datatypes and not metric.is_historical:
                node.newest_ms[message.device] = time_ms or 0
        self._events.append(MetricsReceived(path, values, is_birth, late_count))


def _get_session_number(payload: Any) -> int | None:
    metric = next((metric for metric in payload.metrics if metric.name == "bdSeq"), None)
    return None if metric is None else int(metric.long_value or metric.int_value)
