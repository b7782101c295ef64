"""Enrolment by service-account token, against a mock API server and a real gateway.

`make check-kubernetes` repeats it against a real API server.
"""

import contextlib
import json
import sqlite3
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from fognode.wire import kubernetes_enrolment
from fognode.wire.errors import PlantError
from fognode.wire.gateway_connection import GatewayConnection
from fognode.wire.identity import PeerIdentity
from fognode.wire.state_directory import PeerRole
from orchestrator.kubernetes.enrolment_server import serve_enrolment
from orchestrator.kubernetes.settings import KubernetesSettings
from orchestrator.serving.peer_registry import PeerRegistry
from tests.fognode.sources.servers import create_certificate
from tests.waiting import wait_until

NODE = "k3s-1"


def build_review(node=NODE, account="plant:agent", audience="fogward", claims=("name", "uid")):
    extra = {f"authentication.kubernetes.io/node-{claim}": [node] for claim in claims}
    user = {"username": f"system:serviceaccount:{account}", "extra": extra}
    return {"authenticated": True, "audiences": [audience], "user": user}


class ApiHandler(BaseHTTPRequestHandler):
    """A token is the JSON of its own review. A patch is written to the pod's directory."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        for name, content in body.get("data", {}).items():
            (self.server.directory / "partial").write_text(content)
            (self.server.directory / "partial").replace(self.server.directory / name)
        self.send_response(self.server.statuses.pop() if self.server.statuses else 200)
        self.end_headers()
        self.wfile.write(b'{"status": %b}' % body.get("spec", {}).get("token", "0").encode())

    do_PATCH = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def cluster(deployment, tmp_path, monkeypatch):
    certificate, key = create_certificate(tmp_path, "api")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    certificate.rename(tmp_path / "ca.crt")
    (tmp_path / "namespace").write_text("plant")
    (tmp_path / "token").write_text("orchestrator")
    api_server = ThreadingHTTPServer(("127.0.0.1", 0), ApiHandler)
    api_server.socket = tls.wrap_socket(api_server.socket, server_side=True)
    api_server.directory, api_server.statuses = tmp_path / "pod", []
    api_server.directory.mkdir()
    threading.Thread(target=api_server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(api_server.server_port))
    monkeypatch.setattr(kubernetes_enrolment, "RETRY_INTERVAL_S", 0.01)
    settings = KubernetesSettings(
        listen="127.0.0.1:0",
        gateway=deployment.address,
        service_account="agent",
        config_map="authority",
        credentials=tmp_path,
    )

    def enrol_pod(state_name, review):
        (tmp_path / "pod" / "token").write_text(json.dumps(review))
        kubernetes_enrolment.enrol_pod(f"127.0.0.1:{port}", tmp_path / "pod", tmp_path / state_name)
        connection = GatewayConnection(tmp_path / state_name)
        with connection.open_channel() as channel:
            connection.perform_handshake(channel)
        return PeerIdentity.load(tmp_path / state_name)

    with (
        api_server,
        serve_enrolment(deployment.state_directory, settings) as port,
        PeerRegistry(deployment.state_directory) as registry,
    ):
        wait_until((tmp_path / "pod" / "authority.pem").exists)
        yield SimpleNamespace(enrol_pod=enrol_pod, registry=registry, statuses=api_server.statuses)
        registry.revoke_peer(NODE)
        api_server.shutdown()
    wait_until(lambda: NODE not in [node.name for node in deployment.get_status().nodes])


def test_pod_enrols_as_its_node_and_stays_revoked_until_readmitted(cluster, deployment):
    cluster.statuses += [503, 503]
    identity = cluster.enrol_pod("first", build_review())
    assert NODE in cluster.registry.list_names(PeerRole.AGENT)
    cluster.statuses.append(503)
    assert cluster.enrol_pod("first", build_review()) == identity
    for _ in range(5):
        assert cluster.enrol_pod("first", build_review()) != identity
    with contextlib.closing(sqlite3.connect(deployment.state_directory / "roster.sqlite")) as file:
        assert file.execute("SELECT count(*) FROM peers WHERE name = ?", [NODE]).fetchone() == (3,)

    cluster.registry.revoke_peer(NODE)
    deployment.create_token(NODE, PeerRole.CLIENT)
    for state_name in ("first", "empty"):
        with pytest.raises(PlantError, match=f"the node {NODE} was revoked"):
            cluster.enrol_pod(state_name, build_review())
    deployment.create_token(NODE)
    assert cluster.enrol_pod("first", build_review()) != identity


def test_token_of_other_account_audience_or_binding_is_refused(cluster):
    names = cluster.registry.list_names(PeerRole.BOOTSTRAP)
    for review, expected_message in (
        ({"authenticated": False}, "rejected the token"),
        (build_review(audience="api"), "rejected the token"),
        (build_review(account="plant:default"), "only system:serviceaccount:plant:agent"),
        (build_review(account="other:agent"), "only system:serviceaccount:plant:agent"),
        (build_review(claims=()), "not bound to a node"),
        (build_review(claims=("name",)), "not bound to a node"),
        (build_review(node="cloud"), "is reserved"),
    ):
        with pytest.raises(PlantError, match=f"forbidden.*{expected_message}"):
            cluster.enrol_pod("refused", review)
    assert cluster.registry.list_names(PeerRole.BOOTSTRAP) == names
