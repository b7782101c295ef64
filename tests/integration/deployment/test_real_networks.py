"""A peer behind an HTTP proxy, and the server name that a middlebox sees."""

import base64
import subprocess

import pytest

from experiments.testbed.launcher import FOGWARD_COMMAND, stop_process
from fognode.wire.errors import PlantError
from fognode.wire.identity import GATEWAY_HOST_NAME
from fognode.wire.proxy import PROXY_VARIABLE, read_proxy_url
from fognode.wire.state_directory import PeerRole
from fognode.wire.task_client import TaskClient
from fogward import Client
from orchestrator.serving.peer_registry import PeerRegistry
from tests.fake_proxy import FakeProxy
from tests.waiting import wait_until


@pytest.fixture
def proxy(deployment, monkeypatch):
    """Yield the only route to the gateway at port 1 of `localhost` and `alias.localhost`."""
    monkeypatch.setenv("no_grpc_proxy", "localhost")
    monkeypatch.setenv("no_proxy", "localhost")
    port = int(deployment.address.rpartition(":")[2])
    with FakeProxy({"localhost:1": port, "alias.localhost:1": port}) as proxy:
        yield proxy
    with PeerRegistry(deployment.state_directory) as registry:
        registry.revoke_peer("remote")
    wait_until(lambda: "remote" not in [node.name for node in deployment.get_status().nodes])


def create_token(deployment, role, address):
    with PeerRegistry(deployment.state_directory) as registry:
        return registry.create_join_token(role, "remote", address, 600)


def test_agent_joins_and_serves_through_proxy_with_real_server_name(deployment, proxy, tmp_path):
    token = create_token(deployment, PeerRole.AGENT, "localhost:1")
    options = "--join", token, "--proxy", proxy.url.replace("//", "//me:s3%2Fcr3t@"), "--tether"
    agent = subprocess.Popen(
        [*FOGWARD_COMMAND, "agent", "--state", tmp_path, *options], stdin=subprocess.PIPE
    )
    try:
        deployment.wait_until_ready("remote")
    finally:
        stop_process(agent)
    tunnels = [tunnel for tunnel in proxy.tunnels if tunnel.first_bytes]
    assert len(tunnels) >= 2
    for tunnel in tunnels:
        assert base64.b64decode(tunnel.authorization.split()[1]) == b"me:s3/cr3t"
        assert b"localhost" in tunnel.first_bytes
        assert GATEWAY_HOST_NAME.encode() not in tunnel.first_bytes


def test_name_absent_from_certificate_connects_also_after_outage(
    deployment, proxy, batch, tmp_path, monkeypatch
):
    monkeypatch.setenv(PROXY_VARIABLE, proxy.url)
    token = create_token(deployment, PeerRole.CLIENT, "alias.localhost:1")
    Client.join(token, tmp_path).close()
    routes, proxy.routes = proxy.routes, {}
    with Client.from_state(tmp_path) as client:
        proxy.routes = routes
        assert client.predict("press", batch.windows).labels
    assert any(b"alias.localhost" in tunnel.first_bytes for tunnel in proxy.tunnels)


def test_operator_ignores_named_proxy_and_peer_ignores_other_variables(
    deployment, proxy, tmp_path, monkeypatch
):
    for name in ("grpc_proxy", "https_proxy", "http_proxy"):
        monkeypatch.setenv(name, proxy.url)
    Client.join(create_token(deployment, PeerRole.CLIENT, deployment.address), tmp_path).close()
    monkeypatch.setenv(PROXY_VARIABLE, proxy.url)
    with TaskClient(deployment.state_directory) as client:
        assert client.get_plant_state().nodes
    assert proxy.tunnels == []


@pytest.mark.parametrize(
    "url", ["s3cr3t:3128", "https://s3cr3t:1", "http://s3cr3t", "http://me:s3cr3t%40@127.0.0.1:1"]
)
def test_proxy_url_that_grpc_would_ignore_is_rejected_unquoted(url, monkeypatch):
    monkeypatch.setenv(PROXY_VARIABLE, url)
    with pytest.raises(PlantError, match="bad_proxy") as raised:
        read_proxy_url()
    assert "s3cr3t" not in str(raised.value)
