"""Opens the console in Chromium, on a written history and with the gateway down."""

import datetime as dt
import socket
import time
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from fognode.wire.state_directory import get_address_path
from fognode.wire.task_client import TaskClient
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.http.server import serve_http
from orchestrator.http.settings import HttpSettings
from orchestrator.serving.api_keys import ApiKeyStore, Role
from orchestrator.serving.bundle_archive import BundleMetadata
from orchestrator.serving.peer_registry import PeerRegistry
from pipelines.bundle import Bundle
from pipelines.kinds import Kind
from tests.formats.names import CHANNELS, MACHINE, NODE
from tests.integration.console.console_user import check_page, create_key, follow_link, log_in
from tests.orchestrator.history.history_builder import HistoryBuilder
from tests.pipelines.backtest.conftest import BUNDLE_DIRECTORY


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """`MACHINE` has an alarm and a dip that was mitigated, and `lathe` has an open incident."""
    state_directory = tmp_path_factory.mktemp("state")
    builder, start = HistoryBuilder(state_directory, ()), time.time() - 600
    digest = BundleMetadata.create_archive(Bundle.open(BUNDLE_DIRECTORY), state_directory).digest
    for name in ("idle", "lathe", MACHINE):
        builder.insert_row("machines", name=name, home=NODE, policy="default", bundle=digest)
    builder.insert_row("node_states", at=start, node=NODE, state="ready")
    for second in range(40):
        is_wrong, status = 10 <= second < 14, pb.REPAIRED if 10 <= second <= 20 else pb.OK
        options = {"machine": MACHINE, "truth": [0]}
        builder.add_result(f"lot-{second}", start + second, [int(is_wrong)], status, **options)
    incident = builder.save_alert(builder.add_incident(MACHINE, start + 10), closed_at=start + 21)
    builder.add_mitigation(incident, "use_standby", start + 13, start + 21)
    builder.add_alarm(MACHINE, start + 30)
    builder.add_incident("lathe", start)
    builder.add_incident(NODE, start, Kind.NODE_FAILURE)
    yield builder
    builder.database.close()


@pytest.fixture(scope="module")
def url(history):
    state_directory = history.state_directory
    with PeerRegistry(state_directory) as peers:
        peers.ensure_operator_certificate(dt.datetime.now(dt.UTC))
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        port = unlistening_socket.getsockname()[1]
        get_address_path(state_directory).write_text(f"127.0.0.1:{port}")
        with (
            TaskClient(state_directory) as client,
            serve_http(state_directory, HttpSettings(listen="127.0.0.1:0"), client) as url,
        ):
            yield url


def test_viewer_reads_every_page_while_the_gateway_is_down(page, history, url):
    page.goto(url)
    log_in(page, create_key(history.state_directory, "viewer", Role.VIEWER))
    check_page(page, "Fleet")
    expect(page.locator("#notices")).to_contain_text("The gateway does not respond")
    expect(page.locator("#machines tbody th")).to_have_text([MACHINE, "lathe", "idle", NODE])
    expect(page.locator(".layers > section")).to_contain_text(["lathe", "None open", NODE])
    assert page.locator("[data-dialog], dialog").count() == 0

    follow_link(page.get_by_role("link", name="Timeline"))
    check_page(page, f"Alarm on {MACHINE}")
    follow_link(page.get_by_role("link", name="Charts of this alarm"))
    check_page(page, MACHINE)
    expect(page.locator(".sensor h3")).to_have_text(list(CHANNELS))
    follow_link(page.get_by_role("link", name="Hour"))
    expect(page.locator(".short .legend > span")).to_have_text(["29 ok", "11 repaired"])

    follow_link(page.get_by_role("link", name="Incident on"))
    check_page(page, f"Incident on {MACHINE}")
    expect(page.locator(".tile .value")).to_have_text(["4.0 s", "0.25", "0.00", "1.00"])
    expect(page.locator("#incident")).to_contain_text(f"switched {MACHINE} to its standby source")

    for path, heading, text in (
        (f"/node?{urlencode({'name': NODE})}", NODE, "There is no current sample"),
        ("/machine?name=idle", "idle", "idle has no result yet"),
        ("/?search=<marquee>x", "Fleet", "No machine's name contains <marquee>x"),
        ("/log", "Log", f"Incident on {MACHINE}"),
        ("/drills", "Drills", "needs a key with the operator role"),
        ("/reports", "Reports", "No report is stored"),
        ("/machine?name=<marquee>", "Not Found", "no machine '<marquee>'"),
        ("/incident?id=1", "Not Found", "no incident '1'"),
        ("/machine?name=idle&period=year", "Unprocessable Content", "period"),
    ):
        response = page.goto(url + path)
        assert "unsafe" not in response.headers["content-security-policy"]
        check_page(page, heading)
        expect(page.locator("main")).to_contain_text(text)


def test_failed_action_shows_its_cause_and_revocation_ends_the_session(page, history, url):
    page.goto(f"{url}/log")
    log_in(page, "wrong")
    expect(page.locator("main")).to_contain_text("That key is unknown")
    log_in(page, create_key(history.state_directory, "operator", Role.OPERATOR))
    check_page(page, "Log")

    follow_link(page.get_by_role("link", name="Fleet"))
    page.get_by_role("button", name="Acknowledge").click()
    page.get_by_role("dialog").get_by_role("button", name="Acknowledge").click()
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("Failed: ")

    with ApiKeyStore(history.state_directory) as key_store:
        key_store.revoke_key("operator", time.time())
    expect(page.locator("h1")).to_have_text("Log in")
