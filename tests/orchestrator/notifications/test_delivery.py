"""Tests the notifier against an HTTP server and a mosquitto broker on loopback."""

import base64
import json
import logging
import sqlite3
import ssl
import subprocess
from urllib.parse import unquote

import pytest

from fognode.notifications import sender, workers
from fognode.notifications.config import NotificationSettings
from fognode.notifications.outbox import NotificationOutbox, read_backlogs, read_deliveries
from fognode.yaml_loader import read_settings_file
from orchestrator.notifications import notifier
from orchestrator.notifications.notifier import run_notifier
from pipelines.errors import InputError
from tests.fognode.sources.servers import Mosquitto, create_plain_ca, find_free_port
from tests.orchestrator.history.history_builder import SPECIAL_CHARACTER_NAME, T0, HistoryBuilder
from tests.orchestrator.notifications.receivers import FakeWebhookServer, Subscriber
from tests.waiting import wait_until

SECRET = "s3cr3t"


@pytest.fixture
def history(tmp_path, monkeypatch, caplog):
    """Yield a `HistoryBuilder`, with short notifier delays. Fails if `SECRET` is logged."""
    caplog.set_level(logging.DEBUG)
    monkeypatch.setattr(workers, "RETRY_BACKOFF_RANGE_S", (0.01, 0.05))
    monkeypatch.setattr(workers, "POLL_INTERVAL_S", 0.01)
    monkeypatch.setattr(workers, "_STOP_TIMEOUT_S", 0.1)
    yield HistoryBuilder(tmp_path / "state")
    assert SECRET not in str([vars(record) for record in caplog.get_records("call")])


def get_logged_causes(caplog):
    return " ".join(getattr(record, "cause", "") for record in caplog.records)


def test_webhook_outage_and_restart_redeliver_with_same_id(history, tmp_path):
    (tmp_path / "key").write_text(f"\ufeff{SECRET}\r\n")
    with FakeWebhookServer(503) as server:
        url = server.url.replace("//", f"//me:{SECRET}%40@") + f"/hooks/{SECRET}?key={SECRET}"
        settings = NotificationSettings(
            webhook={"url": url, "header_files": {"X-Key": tmp_path / "key"}}
        )
        with run_notifier(history.state_directory, settings):
            history.add_alarm(SPECIAL_CHARACTER_NAME)
            history.add_alarm("second")
            wait_until(lambda: len(server.requests) > 2)
        server.status = 200
        with run_notifier(history.state_directory, settings):
            wait_until(lambda: not read_backlogs(history.state_directory)["webhook"].pending_count)
        with run_notifier(history.state_directory, settings):
            history.add_alarm("third")
            wait_until(lambda: len(server.notifications) > 2)
    assert [notification["subject"] for notification in server.notifications] == [
        SPECIAL_CHARACTER_NAME,
        "second",
        "third",
    ]
    path, headers, first = server.requests[0]
    assert first == server.notifications[0]
    assert headers["Idempotency-Key"] == first["id"]
    assert (path, headers["X-Key"]) == (f"/hooks/{SECRET}?key={SECRET}", SECRET)
    assert base64.b64decode(headers["Authorization"].split()[1]).decode() == f"me:{SECRET}@"
    assert not any(
        SECRET.encode() in path.read_bytes() for path in history.state_directory.iterdir()
    )


def test_webhook_redirect_and_proxy_variables_are_ignored(history, monkeypatch, caplog):
    with (
        FakeWebhookServer() as other_server,
        FakeWebhookServer(307, location=f"{other_server.url}/{SECRET}") as server,
    ):
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, other_server.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        with run_notifier(history.state_directory, NotificationSettings(webhook=server.url)):
            history.add_alarm()
            wait_until(lambda: len(server.requests) > 2)
    assert other_server.requests == []
    assert get_logged_causes(caplog).count("redirects are not followed") == 1


def test_webhook_rejected_notification_does_not_block_next(history):
    with (
        FakeWebhookServer(400) as server,
        run_notifier(history.state_directory, NotificationSettings(webhook=server.url)),
    ):
        history.add_alarm("first")
        wait_until(
            lambda: server.requests and read_backlogs(history.state_directory)["webhook"].lost_at
        )
        server.status = 200
        history.add_alarm("second")
        assert wait_until(lambda: server.notifications)[0]["subject"] == "second"


def test_webhook_https_requires_trusted_certificate(history, tmp_path, caplog):
    request = "openssl req -x509 -newkey ed25519 -nodes -keyout k.pem -out c.pem -subj /CN=server"
    alternative_names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(
        [*request.split(), *alternative_names], cwd=tmp_path, check=True, capture_output=True
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "c.pem", tmp_path / "k.pem")
    history.add_alarm()
    with FakeWebhookServer(tls=tls) as server:
        webhook = {"url": f"{server.url}/{SECRET}"}
        with run_notifier(history.state_directory, NotificationSettings(webhook=webhook)):
            wait_until(lambda: "not trusted" in get_logged_causes(caplog))
        assert server.requests == []
        with run_notifier(
            history.state_directory,
            NotificationSettings(webhook=webhook | {"ca_file": tmp_path / "c.pem"}),
        ):
            assert wait_until(lambda: server.notifications)[0]["subject"] == "press"


@pytest.mark.parametrize(
    ("host", "trusted_ca", "is_accepted"),
    [("localhost", "plant", True), ("127.0.0.1", "plant", False), ("localhost", "other", False)],
    ids=["valid", "wrong-host-name", "wrong-ca"],
)
def test_webhook_under_plain_ca_verifies_chain_and_host_name(
    history, tmp_path, caplog, host, trusted_ca, is_accepted
):
    ca_file, certificate, key = create_plain_ca(tmp_path / "plant")
    if trusted_ca != "plant":
        ca_file, _, _ = create_plain_ca(tmp_path / trusted_ca)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    history.add_alarm()
    with FakeWebhookServer(tls=tls) as server:
        webhook = {"url": server.url.replace("127.0.0.1", host), "ca_file": ca_file}
        with run_notifier(history.state_directory, NotificationSettings(webhook=webhook)):
            wait_until(lambda: server.notifications or "not trusted" in get_logged_causes(caplog))
    assert [notification["subject"] for notification in server.notifications] == (
        ["press"] if is_accepted else []
    )


def test_checkpoint_is_stored_under_released_keys(history):
    history.add_alarm()
    with (
        FakeWebhookServer() as server,
        run_notifier(history.state_directory, NotificationSettings(webhook=server.url)),
    ):
        wait_until(lambda: server.notifications)
    with NotificationOutbox(history.state_directory) as outbox:
        checkpoint = json.loads(outbox.get_checkpoint("follower"))
    assert set(checkpoint) == {"read", "episodes", "refused"}
    (group,) = checkpoint["episodes"].values()
    assert set(group) == {
        *("id", "latest", "caution", "signs", "open_since", "lasted_s", "changed_at"),
        *("notices", "told", "told_at", "resolved", "shelved"),
    }
    assert set(group["latest"]) == {
        *("id", "matter", "urgent", "facts", "lasted_s", "details", "sensor_facts")
    }


def test_mqtt_with_hung_webhook_publishes_to_escaped_topics(history, tmp_path):
    (tmp_path / "password").write_text(SECRET)
    login = "plant", SECRET
    with Mosquitto(tmp_path / "m", login) as broker, Subscriber(broker, login) as subscriber:
        mqtt = {"url": broker.url, "user": "plant", "password_file": tmp_path / "password"}
        with FakeWebhookServer(None) as server:
            settings = NotificationSettings(webhook=server.url, mqtt=mqtt, incident_after_s=0)
            with run_notifier(history.state_directory, settings):
                history.add_alarm(SPECIAL_CHARACTER_NAME)
                wait_until(lambda: server.requests)
                history.add_incident(drill=True)
                history.add_rollout("rolled_back")
                wait_until(
                    lambda: (
                        subscriber.get_messages("fogward/rollouts/press")
                        and subscriber.get_messages("fogward/drills")
                    )
                )
        wait_until(lambda: subscriber.get_statuses() == ["online", "offline"])
        ((topic, alarm),) = subscriber.get_messages("fogward/alarms/")
        assert [unquote(level) for level in topic.split("/")] == [
            "fogward",
            "alarms",
            SPECIAL_CHARACTER_NAME,
        ]
        assert alarm["id"] == server.requests[0][2]["id"]
        assert subscriber.get_messages("fogward/drills/incidents/press/source")[0][1]["drill"]
        with Subscriber(broker, login) as late_subscriber:
            assert wait_until(lambda: late_subscriber.get_messages("fogward/alarms/")) == [
                (topic, alarm)
            ]


def test_mqtt_broker_outage_loses_nothing_and_does_not_block_webhook(history, tmp_path):
    history.add_result("before-enabling", T0)
    with (
        Mosquitto(tmp_path / "m") as broker,
        Subscriber(broker) as subscriber,
        FakeWebhookServer() as server,
    ):
        settings = NotificationSettings(
            webhook=server.url, mqtt={"url": broker.url, "results": True}
        )
        with run_notifier(history.state_directory, settings):
            history.add_result("t0", T0, (0, 1))
            wait_until(lambda: subscriber.get_messages("fogward/results/press"))
            broker.stop()
            for index in range(1, 600):
                history.add_result(f"t{index}", T0 + index, drill=index == 7)
            history.add_alarm()
            wait_until(lambda: server.notifications)
        with run_notifier(history.state_directory, settings):
            broker.start()
            wait_until(
                lambda: (
                    subscriber.get_messages("fogward/alarms")
                    and b'"t599"' in subscriber.messages[-1].payload
                )
            )
        results = [result for _, result in subscriber.get_messages("fogward/results/press")]
        task_ids = list(dict.fromkeys(result["task_id"] for result in results))
        assert task_ids == [f"t{index}" for index in range(600) if index != 7]
        assert results[0]["labels"] == ["healthy", "=wear<i>"]
        assert subscriber.get_messages("fogward/drills/results/press")[0][1]["task_id"] == "t7"


def test_mqtt_denied_topic_is_recorded_as_refused_and_does_not_block_next(
    history, tmp_path, monkeypatch
):
    monkeypatch.setattr(sender, "MAX_REJECTIONS", 1)
    (tmp_path / "acl").write_text("topic read #\ntopic readwrite fogward/alarms/allowed\n")
    with (
        Mosquitto(tmp_path / "m", settings=f"acl_file {tmp_path / 'acl'}") as broker,
        Subscriber(broker) as subscriber,
        run_notifier(history.state_directory, NotificationSettings(mqtt={"url": broker.url})),
    ):
        denied = history.add_alarm("denied")
        history.add_alarm("allowed")
        wait_until(lambda: subscriber.get_messages("fogward/alarms/allowed"))
    assert [
        delivery.delivery_status for delivery in read_deliveries(history.state_directory, denied.id)
    ] == ["refused"]


@pytest.mark.parametrize("protocol", [{}, {"v5": False, "retain": False}], ids=["v5", "v3"])
def test_mqtt_broker_that_restricts_client_ids_and_retention_receives_everything(
    history, tmp_path, protocol
):
    restrictions = "clientid_prefixes t\nretain_available false"
    with (
        Mosquitto(tmp_path / "m", settings=restrictions) as broker,
        Subscriber(broker) as subscriber,
    ):
        mqtt = {"url": broker.url, "client_id": "tower", "results": True}
        with run_notifier(history.state_directory, NotificationSettings(mqtt=mqtt | protocol)):
            history.add_alarm()
            history.add_result("t0", T0)
            wait_until(lambda: subscriber.get_messages("fogward/results/press"))
            wait_until(lambda: subscriber.get_messages("fogward/alarms/press"))
        wait_until(lambda: subscriber.get_statuses() == ["online", "offline"])


def test_outage_with_unwritable_outbox_is_notified_once(history, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise sqlite3.OperationalError("database or disk is full")

    monkeypatch.setattr(notifier, "OUTAGE_POLL_INTERVAL_S", 0.01)
    with (
        Mosquitto(tmp_path / "m") as broker,
        Subscriber(broker) as subscriber,
        FakeWebhookServer(503) as server,
    ):
        settings = NotificationSettings(
            webhook=server.url, mqtt={"url": broker.url}, resolve_after_s=0
        )
        with monkeypatch.context() as patch:
            patch.setattr(NotificationOutbox, "enqueue_notifications", raise_disk_full)
            with run_notifier(history.state_directory, settings, lambda: "the disk is full"):
                wait_until(
                    lambda: server.requests and subscriber.get_messages("fogward/outages/history")
                )
                server.status = 200
                wait_until(lambda: server.notifications)
                patch.undo()
                with NotificationOutbox(history.state_directory) as outbox:
                    wait_until(lambda: outbox.get_checkpoint("outage"))
        with run_notifier(history.state_directory, settings, lambda: ""):
            wait_until(
                lambda: (
                    len(server.notifications) > 1
                    and len(subscriber.get_messages("fogward/outages")) > 1
                )
            )
    opened, resolved = server.notifications
    assert (opened["event"], resolved["event"]) == ("opened", "resolved")
    assert "cannot be written (the disk is full)" in opened["summary"]
    assert opened["episode"] == resolved["episode"]
    assert [
        notification for _, notification in subscriber.get_messages("fogward/outages")
    ] == server.notifications


def test_webhook_connection_refused_is_logged_without_url(history, caplog):
    history.add_alarm()
    with run_notifier(
        history.state_directory,
        NotificationSettings(webhook=f"http://127.0.0.1:{find_free_port()}/{SECRET}"),
    ):
        wait_until(lambda: "connection refused" in get_logged_causes(caplog))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"webhook: ftp://127.0.0.1/{SECRET}", "https://HOST/PATH"),
        (f"webhook: http://127.0.0.1:99999/{SECRET}", "https://HOST/PATH"),
        (f"webhook: {{uri: 'http://127.0.0.1/{SECRET}'}}", "Did you mean url"),
        ("webhook: {url_file: absent}", "cannot read"),
        ("webhook: {url_env: FOGWARD_NOT_SET}", "not set"),
        (f'webhook: {{url: "http://127.0.0.1:1", headers: {{K: "a\\n{SECRET}"}}}}', "one line"),
        ("mqtt: {url: 'mqtt://127.0.0.1:1', topic: 'plant/#'}", "no \\+, #"),
    ],
)
def test_notifier_invalid_setting_raises_without_quoting_secret(history, tmp_path, text, cause):
    (tmp_path / "notify.yaml").write_text(text)
    with (
        pytest.raises(InputError, match=cause) as error_info,
        run_notifier(
            history.state_directory,
            read_settings_file(tmp_path / "notify.yaml", NotificationSettings),
        ),
    ):
        pass
    assert SECRET not in str(error_info.value)
