"""Tests delivery to mocks of Teams, Slack, PagerDuty and a mail server, all on loopback.

Slack and PagerDuty have fixed host names, which a proxy on loopback routes to the mocks.
"""

import base64
import json
import logging
import ssl
import subprocess

import pytest

from fognode.notifications import apprise_client, workers
from fognode.notifications.apprise_client import AppriseClient
from fognode.notifications.config import AppriseSettings, NotificationSettings, WebhookSettings
from fognode.notifications.outbox import read_backlogs
from fognode.notifications.sender import DeliveryError, NotificationRejectedError
from fognode.notifications.webhook import WebhookClient
from orchestrator.notifications.notifier import run_notifier
from pipelines.errors import InputError
from tests.fake_proxy import FakeProxy
from tests.orchestrator.history.history_builder import T0, HistoryBuilder
from tests.orchestrator.notifications.receivers import FakeMailServer, FakeWebhookServer
from tests.waiting import wait_until

SECRET = "s3cr3t"
MACHINE = "<!channel> <at>all</at> [pump](http://x.test)"
HOSTS = "plant.logic.azure.test", "hooks.slack.com", "events.pagerduty.com"
TEAMS_URL = f"https://{HOSTS[0]}/workflows/abc/triggers/manual/paths/invoke?sig={SECRET}"
NOTIFICATION = {"id": "1", "type": "alarm", "event": "opened", "subject": "a", "summary": "<b>"}

LOOPBACK_ONLY_HOOK = """
import sys
def check_host(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        raise OSError("tests connect only to loopback")
sys.addaudithook(check_host)
"""


@pytest.fixture(autouse=True)
def restrict_apprise_to_loopback(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(LOOPBACK_ONLY_HOOK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


@pytest.fixture
def services(tmp_path):
    """Yield an HTTPS server for all of `HOSTS`, the proxy before it, and the keys to reach it."""
    command = "openssl req -x509 -newkey ed25519 -nodes -keyout k.pem -out c.pem -subj /CN=mock"
    names = "subjectAltName=" + ",".join(f"DNS:{host}" for host in HOSTS)
    subprocess.run(
        [*command.split(), "-addext", names], cwd=tmp_path, check=True, capture_output=True
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "c.pem", tmp_path / "k.pem")
    with FakeWebhookServer(tls=tls) as server:
        port = int(server.url.rpartition(":")[2])
        with FakeProxy({f"{host}:443": port for host in HOSTS}) as proxy:
            proxy_url = proxy.url.replace("//", f"//me:{SECRET}@")
            yield server, proxy, {"proxy": proxy_url, "ca_file": tmp_path / "c.pem"}


def build_mail_url(server, recipients):
    port = server.server_address[1]
    return f"mailto://127.0.0.1:{port}?from=fogward@plant.test&to={recipients}"


def test_alarm_opens_and_resolves_at_each_service_and_drill_at_none(
    services, tmp_path, monkeypatch, caplog
):
    server, _, route = services
    caplog.set_level(logging.DEBUG)
    monkeypatch.setattr(workers, "POLL_INTERVAL_S", 0.01)
    monkeypatch.setattr(AppriseClient, "validate_url", lambda _: None)  # Saves four processes.
    monkeypatch.setenv("no_proxy", "*")
    history = HistoryBuilder(tmp_path / "state")
    history.add_alarm("drilled", drill=True)
    alarm = history.add_alarm(MACHINE)
    with FakeMailServer() as mail_server:
        receivers = {
            "teams": {"url": TEAMS_URL, **route},
            "slack": {"url": f"https://{HOSTS[1]}/services/T1/B1/{SECRET}", **route},
            "pager": {"url": f"pagerduty://{SECRET}@unused", **route},
            "mail": build_mail_url(mail_server, "on-call@plant.test"),
        }
        settings = NotificationSettings(apprise=receivers, resolve_after_s=0)
        with run_notifier(history.state_directory, settings):
            wait_until(lambda: mail_server.messages)
            history.save_alert(alarm, closed_at=T0 + 1)
            wait_until(lambda: len(server.requests) >= 6 and len(mail_server.messages) >= 2)
    teams, slack, pager = (
        [body for _, headers, body in server.requests if headers["Host"] == host] for host in HOSTS
    )
    (card,) = (attachment["content"] for attachment in teams[0]["attachments"])
    assert (card["type"], "entities" in card["msteams"]) == ("AdaptiveCard", False)
    assert "wear" in card["body"][-1]["text"]
    assert "[pump](" not in json.dumps(teams)
    assert "&lt;!channel&gt;" in slack[0]["attachments"][0]["text"]
    assert "<" not in json.dumps(slack)
    assert [(event["event_action"], event["routing_key"]) for event in pager] == [
        ("trigger", SECRET),
        ("resolve", SECRET),
    ]
    assert pager[0]["dedup_key"] == pager[1]["dedup_key"]
    assert pager[0]["payload"]["severity"] == "critical"
    assert pager[0]["payload"]["summary"].startswith(f"Alarm on {MACHINE}: wear")
    assert [(mail["Subject"], mail.get_content_type()) for mail in mail_server.messages] == [
        (f"Alarm {event}: {MACHINE}", "text/plain") for event in ("opened", "resolved")
    ]
    assert "github" not in json.dumps([teams, slack, pager])
    assert set(read_backlogs(history.state_directory)) == {f"apprise/{key}" for key in receivers}
    assert SECRET not in str([vars(record) for record in caplog.records])


def test_service_outage_is_retried_and_rejection_is_not_resent(services):
    server, _, route = services
    with AppriseClient("teams", AppriseSettings(url=TEAMS_URL, **route)) as client:
        for server.status, expected_type in (
            (503, DeliveryError),
            (307, DeliveryError),
            (400, NotificationRejectedError),
            (400, NotificationRejectedError),
        ):
            with pytest.raises(DeliveryError, match=f"HTTP {server.status}$") as raised:
                client.send_notification(NOTIFICATION)
            assert raised.type is expected_type
    assert len(server.requests) == 3


def test_refused_mail_recipient_does_not_repeat_mail_to_others():
    with FakeMailServer() as server:
        url = build_mail_url(server, "nobody@plant.test,on-call@plant.test")
        with AppriseClient("mail", AppriseSettings(url=url)) as client:
            for _ in range(2):
                with pytest.raises(NotificationRejectedError, match="recipient with SMTP 550"):
                    client.send_notification(NOTIFICATION)
    assert [message["To"] for message in server.messages] == ["on-call@plant.test"]


def test_unresponsive_apprise_is_killed_and_reported(monkeypatch):
    monkeypatch.setattr(apprise_client, "REPLY_TIMEOUT_S", 0.01)
    with FakeWebhookServer(None) as server:
        client = AppriseClient("json", AppriseSettings(url=server.url.replace("http", "json")))
        with pytest.raises(DeliveryError, match="did not reply"):
            client.send_notification(NOTIFICATION)


def test_invalid_service_url_is_reported_at_start_without_quoting_it(tmp_path):
    settings = NotificationSettings(apprise={"chat": f"slak://{SECRET}"})
    with (
        pytest.raises(InputError, match="apprise/chat: Apprise does not accept") as raised,
        run_notifier(HistoryBuilder(tmp_path / "state").state_directory, settings),
    ):
        pass
    assert SECRET not in str(raised.value)


def test_webhook_uses_named_proxy_and_adds_card_for_teams(services):
    server, proxy, route = services
    client = WebhookClient(WebhookSettings(url=TEAMS_URL, **route))
    client.send_notification(NOTIFICATION)
    (attachment,) = server.notifications[0].pop("attachments")
    assert server.notifications == [NOTIFICATION]
    assert attachment["content"]["body"][0]["inlines"] == [{"type": "TextRun", "text": "<b>"}]
    assert base64.b64decode(proxy.tunnels[0].authorization.split()[1]).decode() == f"me:{SECRET}"
    proxy.routes.clear()
    with pytest.raises(DeliveryError, match="the proxy returned HTTP 403"):
        client.send_notification(NOTIFICATION)


def test_notify_command_reports_each_receiver(run_fogward, tmp_path):
    path = tmp_path / "plant.yaml"
    with FakeWebhookServer(401) as webhook_server, FakeMailServer() as mail_server:
        services = {"mail": build_mail_url(mail_server, "on-call@plant.test")}
        notify = {"webhook": webhook_server.url, "apprise": services}
        path.write_text(json.dumps({"machines": {}, "notify": notify}))
        process = run_fogward("notify", path)
    assert (process.returncode, process.stdout.splitlines()) == (
        1,
        ["webhook failed: it returned HTTP 401.", "apprise/mail accepted it."],
    )
    assert [message["Subject"] for message in mail_server.messages] == ["Test opened: Fogward"]
