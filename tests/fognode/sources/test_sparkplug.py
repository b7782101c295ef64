"""Sparkplug B: births, aliases, report by exception, deaths and lost messages."""

import struct

import numpy as np
import pytest
from numpy import nan
from numpy.testing import assert_array_equal
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from fognode.sources.sparkplug_session import RebirthThrottle
from tests.fognode.sources import sparkplug_node
from tests.fognode.sources.message_replay import MessageReplay
from tests.fognode.sources.sparkplug_node import EdgeNode, encode_field, encode_metric
from tests.waiting import wait_until

DEVICE_TOPIC = "spBv1.0/hall/DDATA/edge/mixer"
REBIRTH_TOPIC = "spBv1.0/hall/NCMD/edge"


class SparkplugReplay(MessageReplay):
    def __init__(self, topic=DEVICE_TOPIC, **options):
        super().__init__(("temp", "flow"), topic=topic, **options)

    def deliver(self, *messages):
        for topic, payload in messages:
            self.publish(payload, topic)

    def list_rebirth_topics(self):
        return self.stream.sparkplug.list_rebirth_topics()


@pytest.fixture
def node():
    return EdgeNode()


@pytest.fixture
def replay(node):
    """Return a replay in which the device `mixer` was born with (60, -3) at second 0."""
    born_replay = SparkplugReplay()
    born_replay.deliver(
        node.publish_node_birth(), node.publish_birth("mixer", 0, temp=60.0, flow=-3)
    )
    return born_replay


@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "topic": "spBv1.0/#",
            "tags": {"temp": "mixer/Inputs/temp", "flow": "edge/mixer/Inputs/flow"},
        },
    ],
)
def test_changes_with_swaps_repeats_and_restarts_yield_held_rows(node, options):
    rng, replay = np.random.default_rng(0), SparkplugReplay(**options)
    expected = np.column_stack([np.arange(300) // 2, -(np.arange(300) // 2).clip(0, 30)])
    messages = [node.publish_node_birth(), node.publish_birth("oven", 0, temp=200.0, flow=9)]
    messages.append(node.publish_birth("mixer", 0, temp=0.0, flow=0))
    for second in range(2, 300, 2):
        temp, flow = expected[second].tolist()
        changes = {"temp": float(temp)} | ({"flow": flow} if second <= 60 else {})
        messages.append(node.publish_data("mixer", second, **changes))
        messages.append(node.publish_data("oven", second, temp=200.0 + second))
    for index in range(5, 290, 17):
        messages[index : index + 2] = messages[index + 1], messages[index]
    for index, message in enumerate(messages):
        replay.deliver(message, *[message] * (index == 50))
        if rng.random() < 0.1:
            replay.restart()
    assert_array_equal(replay.get_rows(), expected[:299])
    assert replay.dropped == {"duplicate": 1}
    assert not replay.problems
    assert not replay.list_rebirth_topics()


def test_two_devices_without_selection_are_ambiguous(node):
    replay = SparkplugReplay("spBv1.0/hall/#")
    replay.deliver(node.publish_node_birth())
    replay.deliver(*(node.publish_birth(name, 0, temp=1.0, flow=1) for name in ("mixer", "oven")))
    replay.deliver(node.publish_data("mixer", 1, temp=2.0))
    assert "'temp' is ambiguous" in replay.problems["hall/edge/mixer"]


def test_null_and_bad_quality_are_missing_until_next_good_value(node, replay):
    replay.deliver(
        node.publish_data("mixer", 1, temp=None),
        node.publish_data("mixer", 2, quality=0, flow=5),
        node.publish_data("mixer", 3, quality=192, temp=61.0, flow=6),
        node.publish_data("mixer", 4, quality=500, temp=61.0),
        node.publish_data("mixer", 5, flow=7),
    )
    expected = [[60, -3], [nan, -3], [nan, nan], [61, 6], [nan, 6], [nan, 7]]
    assert_array_equal(replay.get_rows(), expected)


def test_lost_message_invalidates_held_values_until_rebirth(node, replay):
    node.publish_data("mixer", 1, flow=99)
    replay.deliver(node.publish_data("mixer", 2, temp=62.0))
    replay.advance_clock(3)
    assert "sequence number skips 1" in replay.problems["hall/edge/mixer"]
    assert replay.list_rebirth_topics() == [REBIRTH_TOPIC]
    replay.deliver(node.publish_node_birth(3), node.publish_birth("mixer", 3, flow=99, temp=63.0))
    replay.deliver(node.publish_data("mixer", 4, temp=64.0))
    assert_array_equal(replay.get_rows(), [[60, -3], [62, nan], [63, 99], [64, 99]])
    assert not replay.problems


def test_rebirth_requests_back_off_while_they_recur():
    throttle = RebirthThrottle()
    seconds = [*range(100), *range(1000, 1020)]
    due_seconds = [second for second in seconds if throttle.select_due_topics(["a"], second)]
    assert due_seconds == [0, 10, 30, 70, 1000, 1010]


def test_aliases_are_not_trusted_after_missing_messages_while_offline(node, replay):
    node.publish_node_birth(1)
    node.publish_birth("mixer", 1, flow=1, temp=61.0)
    node.publish_data("mixer", 2, temp=62.0)
    replay.restart()
    replay.deliver(node.publish_data("mixer", 3, flow=2))
    assert_array_equal(replay.get_rows(), [[60, -3]])
    assert "no received birth defines" in replay.problems["hall/edge/mixer"]
    assert replay.dropped == {"invalid": 1}


@pytest.mark.parametrize("death", ["NDEATH", "DDEATH"])
def test_death_is_reported_and_no_value_is_held_across_it(node, replay, death):
    message = node.publish_node_death() if death == "NDEATH" else node.publish(death, "mixer", 1)
    replay.deliver(message)
    assert replay.stream.offline_cause == f"hall/edge/mixer: it is offline ({death})"
    replay.deliver(node.publish_node_birth(5), node.publish_birth("mixer", 5, temp=65.0))
    assert_array_equal(replay.get_rows(), [[60, -3], [65, nan]])
    assert not replay.stream.offline_cause


def test_death_of_earlier_session_or_other_device_is_ignored(node, replay):
    node.session_number = 255
    replay.deliver(node.publish_node_death(), node.publish("DDEATH", "oven", 1))
    replay.deliver(node.publish_data("mixer", 1, temp=61.0))
    assert_array_equal(replay.get_rows(), [[60, -3], [61, -3]])


def test_historical_value_does_not_replace_current_one(node, replay):
    replay.deliver(
        node.publish_data("mixer", -50, other_fields=encode_field(5, True), flow=99),
        node.publish_data("mixer", 1, temp=61.0),
    )
    assert_array_equal(replay.get_rows(), [[60, -3], [61, -3]])
    assert replay.dropped == {"late": 1}


def test_template_members_and_array_elements_of_node_match(node):
    replay = SparkplugReplay("spBv1.0/hall/+/edge", tags={"flow": "Phases[1]"})

    def encode_motor(temp, other_fields=b"", **identity):
        return encode_metric(
            encode_field(18, encode_metric(temp, "temp") + other_fields), **identity
        )

    phases = encode_field(16, struct.pack("<3f", 1, 2, 3))
    birth_metrics = [
        encode_motor(0.0, encode_field(5, True), name="MotorType"),
        encode_motor(60.0, name="Motor", alias=1, datatype=sparkplug_node.TEMPLATE),
        encode_metric(phases, "Phases", datatype=sparkplug_node.FLOAT_ARRAY),
    ]
    replay.deliver(node.publish("NBIRTH", "", 0, birth_metrics))
    replay.deliver(node.publish("NDATA", "", 1, [encode_motor(61.0, alias=1)]))
    assert_array_equal(replay.get_rows(), [[60, 2], [61, 2]])


def test_stopped_machine_is_alive_only_while_its_node_is_online(node):
    replay = SparkplugReplay(running="running")
    birth = (
        node.publish_node_birth(),
        node.publish_birth("mixer", 0, temp=20.0, flow=0, running=False),
    )
    replay.deliver(*birth)
    replay.advance_clock(100)
    assert replay.active_at == replay.now
    replay.deliver(node.publish_node_death())
    replay.advance_clock(100)
    assert replay.active_at < replay.now


def test_late_subscriber_requests_rebirth_and_reports_death(harness, broker, node, frame):
    rows, requests = frame.drop(columns="timestamp").to_dict("records"), []
    listener = Client(CallbackAPIVersion.VERSION2)
    listener.on_message = lambda _client, _data, message: requests.append(message.payload)
    listener.connect("127.0.0.1", broker.port)
    listener.subscribe(REBIRTH_TOPIC)
    broker.await_subscriber(REBIRTH_TOPIC)
    harness.start({"mqtt": {"url": broker.url, "topic": DEVICE_TOPIC}}, silence_s=3)
    wait_until(lambda: requests, on_poll=lambda: listener.loop(0.02))
    listener.disconnect()
    for field in (1, "Node Control/Rebirth"), (4, sparkplug_node.BOOLEAN), (14, True):
        assert encode_field(*field) in requests[0]
    messages = [node.publish_node_birth(), node.publish_birth("mixer", 0, **rows[0])]
    messages += [node.publish_data("mixer", second, **rows[second]) for second in range(1, 100)]
    broker.publish([*messages, node.publish_node_death()], qos=0)
    assert_array_equal(harness.wait_for_windows(20), harness.load_file_windows(frame))
    wait_until(lambda: "hall/edge/mixer: it is offline (NDEATH)" in harness.get_error())
