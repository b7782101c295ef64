"""`MqttConnector` against a real mosquitto broker."""

import contextlib
import itertools
import json
import os
import resource
import sqlite3
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from paho.mqtt.client import Client
from paho.mqtt.publish import multiple

from fognode.sources.spool import Spool
from fognode.tls import create_client_context
from tests.fognode.sources.servers import Mosquitto, create_certificate, create_plain_ca
from tests.waiting import wait_until

CHANNELS = ["temp", "pressure", "flow"]


def start_subscription(harness, broker, topic="plant/press-1", **options):
    harness.start({"mqtt": {"url": broker.url, "topic": topic}}, **options)
    broker.await_subscriber(topic)


def _to_tag_messages(rows, encode_payload):
    return [
        (f"plant/press-1/{name}", encode_payload(row[name], row["timestamp"]))
        for row in rows
        for name in CHANNELS
    ]


def _to_json_messages(payloads):
    return [("plant/press-1", json.dumps(payload)) for payload in payloads]


def _to_unix_ms(timestamp):
    return pd.Timestamp(timestamp).value // 10**6


PAYLOAD_FORMATS = {
    "rows": _to_json_messages,
    "lists of rows": lambda rows: _to_json_messages(
        rows[n : n + 7] for n in range(0, len(rows), 7)
    ),
    "newest first": lambda rows: _to_json_messages([rows[::-1]]),
    "nested": lambda rows: _to_json_messages(
        {
            "ts": _to_unix_ms(row["timestamp"]),
            "d": {n.upper(): {"v": str(row[n])} for n in CHANNELS},
        }
        for row in rows
    ),
    "columns": lambda rows: _to_json_messages([pd.DataFrame(rows).to_dict("list")]),
    "list of tags": lambda rows: _to_json_messages(
        {"values": [{"id": f"L1.P1.{n}", "v": row[n], "t": row["timestamp"]} for n in CHANNELS]}
        for row in rows
    ),
    "one topic per tag": lambda rows: _to_tag_messages(
        rows, lambda v, t: json.dumps({"value": v, "time": t})
    ),
    "bare values": lambda rows: _to_tag_messages(rows, lambda value, _: str(value)),
    "by position": lambda rows: _to_json_messages([row[name] for name in CHANNELS] for row in rows),
}


@pytest.mark.parametrize("payload_format", PAYLOAD_FORMATS)
def test_mqtt_payload_format_yields_file_windows(harness, broker, frame, payload_format):
    if payload_format not in ("bare values", "by position"):
        frame = frame.drop(index=[22, 23, 24, 61])
    start_subscription(harness, broker, "plant/press-1/#")
    broker.publish(
        [
            ("plant/press-1/status", "online"),
            *PAYLOAD_FORMATS[payload_format](frame.to_dict("records")),
        ]
    )
    expected = harness.load_file_windows(frame)
    if "tag" in payload_format:  # Resampling fills in the single missing row.
        expected = harness.load_file_windows(frame.melt("timestamp", var_name="tag"))
    assert_array_equal(harness.wait_for_windows(len(expected)), expected)
    assert not harness.states[0].rejected


def test_mqtt_retained_duplicate_and_invalid_messages_are_ignored(
    harness, broker, frame, to_messages
):
    broker.publish(to_messages(frame[:1].assign(temp=-1)), retain=True)
    start_subscription(harness, broker)
    valid_messages = to_messages(frame)
    invalid_payloads = [
        b"\xff\xfe\0",
        '{"temp": 1',
        '{"temp": "12 bar"}',
        "[" * 5000,
        '{"speed": 3}',
    ]
    broker.publish(
        [
            *valid_messages[:33],
            *(("plant/press-1", payload) for payload in invalid_payloads),
            *valid_messages[30:],
        ]
    )
    assert_array_equal(harness.wait_for_windows(20), harness.load_file_windows(frame))
    assert "plant/press-1: it holds none of 'temp'" in harness.wait_for_rejections()
    harness.wait_for_row_counts(108, 100, duplicate=3, invalid=5)
    with contextlib.closing(sqlite3.connect(harness.directory / "spool.sqlite")) as spool:
        assert len(spool.execute("SELECT payload FROM rejects").fetchall()) == len(invalid_payloads)


def test_mqtt_with_restarts_lost_acks_and_full_disk_delivers_exactly_once(
    harness, broker, frame, to_messages, monkeypatch
):
    frame = frame[CHANNELS].copy()
    # Equal rows without timestamps are not duplicates.
    frame.iloc[1:60:2] = frame.iloc[0:60:2].to_numpy()
    messages = to_messages(frame)
    start_subscription(harness, broker)
    with monkeypatch.context() as patch:
        patch.setattr(Client, "ack", lambda *_: None)
        broker.publish(messages[:12])
        harness.wait_for_windows(2)
        harness.stop()
    broker.publish(messages[12:33])
    harness.restart()
    harness.wait_for_windows(6)
    broker.stop()
    broker.start()
    broker.publish(messages[33:61])
    harness.wait_for_windows(12)
    with monkeypatch.context() as patch:
        failures = []

        def raise_disk_full(*_):
            failures.append(1)
            raise sqlite3.OperationalError("database or disk is full")

        patch.setattr(Spool, "_write_offsets", raise_disk_full)
        broker.publish(messages[61:])
        wait_until(lambda: failures)
    assert_array_equal(harness.wait_for_windows(20), harness.load_file_windows(frame))


def test_mqtt_with_stops_other_machines_and_groups_matches_file(
    harness, broker, frame, to_messages
):
    harness.layout |= {"running": "state!=stopped", "group": "lot"}
    state = np.repeat(["auto", "Stopped", "auto"], [23, 20, 57])
    frame = frame.assign(state=state, lot=np.repeat([7, 8], [71, 29]), machine="press-1")
    two_machines = pd.concat([frame, frame.assign(machine="press-2", temp=0)]).sort_index(
        kind="stable"
    )
    start_subscription(harness, broker)
    broker.publish(to_messages(two_machines))
    expected = harness.load_file_windows(frame)
    assert_array_equal(harness.wait_for_windows(len(expected)), expected)


def test_mqtt_swapped_rows_yield_file_windows_and_held_rows_count_as_waiting(
    harness, broker, frame, to_messages
):
    messages = to_messages(frame)
    for index in 0, 39, 72:
        messages[index : index + 2] = messages[index + 1], messages[index]
    start_subscription(harness, broker)
    broker.publish(messages[:73])
    harness.wait_for_row_counts(73, 70)
    harness.stop()
    broker.publish(messages[73:])
    harness.restart()
    assert_array_equal(harness.wait_for_windows(20), harness.load_file_windows(frame))
    harness.wait_for_row_counts(100, 100)


def test_mqtt_repeated_message_and_stuck_flag_are_silence_but_stop_is_not(
    harness, broker, frame, to_messages
):
    harness.layout["running"] = "running"
    start_subscription(harness, broker, silence_s=1)

    def publish_until(condition, **columns):
        wait_until(
            condition,
            on_poll=lambda: broker.publish(to_messages(frame[:20].assign(**columns))),
        )

    publish_until(lambda: "only repeats earlier messages" in harness.get_error(), running=1)
    seconds = itertools.count(1.8e9)

    def get_timestamps(rows):
        return list(itertools.islice(seconds, len(rows)))

    stopped = {"running": 0, "timestamp": get_timestamps}
    publish_until(
        lambda: "but the sensors show a running machine" in harness.get_error(), **stopped
    )
    publish_until(lambda: not harness.get_error(), **stopped, pressure=0)


def test_mqtt_client_id_satisfies_broker_and_session_follows_topic(
    harness, frame, to_messages, tmp_path
):
    settings = "clientid_prefixes hall-\nretain_available false"
    with Mosquitto(tmp_path / "broker", settings=settings) as broker:
        mqtt = {"url": broker.url, "topic": "plant/press-2"}
        harness.start({"mqtt": mqtt}, silence_s=0.05)
        wait_until(lambda: "`client_id`" in harness.get_error())
        harness.stop()
        harness.start({"mqtt": mqtt | {"client_id": "hall-1"}})
        broker.await_subscriber("plant/press-2")
        harness.stop()
        other_messages = to_messages(frame.assign(temp=0), "plant/press-2")
        broker.publish(other_messages, client_id="hall-2")
        harness.start({"mqtt": mqtt | {"client_id": "hall-1", "topic": "plant/press-1"}})
        broker.await_subscriber("plant/press-1")
        broker.publish(to_messages(frame), client_id="hall-2")
        assert_array_equal(harness.wait_for_windows(20), harness.load_file_windows(frame))


def test_mqtt_with_byte_order_mark_and_many_open_files_yields_windows(
    harness, broker, frame, to_messages
):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limits[1] < 2048:
        pytest.skip("this process may not open that many files")
    with contextlib.ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(2048, limits[0]), limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(1024):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        start_subscription(harness, broker, "plant/#")
    broker.publish([(topic, row.encode("utf-8-sig")) for topic, row in to_messages(frame)])
    assert_array_equal(harness.wait_for_windows(20), harness.load_file_windows(frame))


def test_mqtt_samples_over_resampling_limit_are_rejected(harness, broker):
    harness.layout["step_s"] = 1e-4
    start_subscription(harness, broker)
    broker.publish(_to_json_messages([[{"time": 1.7e9 + 20 * n, "temp": 1} for n in range(1000)]]))
    assert "over the limit of 4,000,000 values" in harness.wait_for_rejections()


def test_mqtt_wildcard_matching_two_machines_is_rejected(harness, broker, frame, to_messages):
    start_subscription(harness, broker, "plant/#")
    two_machines = zip(
        to_messages(frame), to_messages(frame.assign(temp=0), "plant/press-2"), strict=True
    )
    broker.publish([message for pair in two_machines for message in pair])
    assert "Narrow `topic` to one machine" in harness.wait_for_rejections()
    assert not harness.batches


def test_mqtt_rows_at_wrong_rate_are_rejected_until_resampled(harness, broker, frame, to_messages):
    harness.layout["step_s"] = 4.0
    start_subscription(harness, broker)
    broker.publish(_to_json_messages([frame.to_dict("records")]))
    assert "add period_s: 4 to resample" in wait_until(harness.get_error)
    assert not harness.batches
    harness.stop()
    start_subscription(harness, broker, period_s=4)
    broker.publish(to_messages(frame))
    harness.layout["period_s"] = 4
    assert_array_equal(harness.wait_for_windows(5), harness.load_file_windows(frame))


def test_mqtt_tls_login_connects_or_reports_cause_without_password(
    harness, frame, to_messages, tmp_path, monkeypatch, caplog
):
    certificate, key = create_certificate(tmp_path, "broker")
    (password_path := tmp_path / "secret").write_bytes(b"\xef\xbb\xbfs3cret word\r\n")
    monkeypatch.setenv("WRONG", "s3cret")
    tls = f"certfile {certificate}\nkeyfile {key}"
    with Mosquitto(tmp_path / "broker", ("line", "s3cret word"), tls) as broker:
        mqtt = {"url": broker.url.replace("mqtt", "mqtts"), "topic": "plant/+", "user": "line"}
        mqtt_with_ca = mqtt | {"ca_file": certificate}
        for invalid_config, cause in [
            (mqtt, "certificate verify failed"),
            (mqtt_with_ca | {"password_env": "WRONG"}, "Not authorized"),
            (mqtt_with_ca | {"password_env": "UNSET"}, "UNSET, which is not set"),
        ]:
            harness.start({"mqtt": invalid_config}, silence_s=0.05)
            wait_until(lambda cause=cause: cause in harness.get_error())
            harness.stop()
        harness.start({"mqtt": mqtt_with_ca | {"password_file": password_path}})
        broker.await_subscriber("plant/+")
        login = {"username": "line", "password": "s3cret word"}
        broker.publish(to_messages(frame), auth=login, tls={"ca_certs": str(certificate)})
        assert_array_equal(harness.wait_for_windows(20), harness.load_file_windows(frame))
    assert "yields no data" in caplog.text
    assert "s3cret" not in caplog.text


def test_tls_accepts_plain_ca_and_verifies_chain_and_host_name(
    harness, frame, to_messages, tmp_path
):
    ca_file, certificate, key = create_plain_ca(tmp_path / "plant")
    other_ca_file, _, _ = create_plain_ca(tmp_path / "other")
    settings = f"certfile {certificate}\nkeyfile {key}"
    with Mosquitto(tmp_path / "broker", settings=settings) as broker:
        mqtt = {"url": f"mqtts://localhost:{broker.port}", "topic": "plant/+", "ca_file": ca_file}
        for override, expected_error in [
            ({"ca_file": other_ca_file}, "certificate verify failed"),
            ({"url": f"mqtts://127.0.0.1:{broker.port}"}, "not valid for '127.0.0.1'"),
        ]:
            harness.start({"mqtt": mqtt | override}, silence_s=0.05)
            wait_until(lambda expected_error=expected_error: expected_error in harness.get_error())
            harness.stop()
        harness.start({"mqtt": mqtt})
        broker.await_subscriber("plant/+")
        messages = [(topic, payload, 1, False) for topic, payload in to_messages(frame)]
        multiple(messages, "localhost", broker.port, tls=create_client_context(ca_file))
        assert_array_equal(harness.wait_for_windows(20), harness.load_file_windows(frame))


def test_proxy_variable_is_ignored(harness, broker, monkeypatch):
    socks = Mock(**{"create_connection.side_effect": ConnectionRefusedError})
    with monkeypatch.context() as patch:
        patch.setattr("paho.mqtt.client.socks", socks)  # As if PySocks were installed.
        patch.setenv("mqtt_proxy", broker.url.replace("mqtt", "http"))
        patch.setenv("no_proxy", "")
        start_subscription(harness, broker)
    socks.create_connection.assert_not_called()
