"""Enrolment, authentication and per-role authorization at the gateway."""

import datetime as dt
import socket
import ssl
import subprocess
from dataclasses import replace

import grpc
import pytest
from cryptography import x509
from hypothesis import given
from hypothesis import strategies as st

from experiments.testbed.launcher import FOGWARD_COMMAND, stop_process
from experiments.testbed.shadow_lease import hold_shadow_machines
from fognode.wire.enrolment import join_plant
from fognode.wire.errors import PlantError
from fognode.wire.framing import create_attach_stub, create_submit_stub
from fognode.wire.identity import PeerIdentity
from fognode.wire.state_directory import PeerRole, create_state_directory, get_address_path
from fognode.wire.token import JoinToken
from fognode.wire.transport import create_channel, translate_rpc_errors
from fognode.wire.v1 import fogward_pb2 as pb
from fognode.wire.v1.fogward_pb2_grpc import GatewayStub
from fogward import Client
from orchestrator.serving.certificate_authority import CERTIFICATE_LIFETIME
from orchestrator.serving.peer_registry import PeerRegistry
from tests.waiting import wait_until


def issue_identity(state_directory, role, name="someone", age=dt.timedelta()):
    with PeerRegistry(state_directory) as registry:
        return registry.issue_identity(role, name, dt.datetime.now(dt.UTC) - age)


def get_node_states(deployment):
    return {node.name: node.state for node in deployment.get_status().nodes}


def test_agent_joins_once_keeps_key_private_and_exits_when_revoked(
    deployment, run_fogward, tmp_path
):
    token = run_fogward("token", "--state", deployment.state_directory, "--name", "<pi '3'>").stdout
    assert len(token.split()) == 1
    command = [*FOGWARD_COMMAND, "agent", "--state", tmp_path / "pi", "--join", token, "--tether"]
    for is_last_start in (False, True):  # A service restarts with the same command line.
        agent = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        wait_until(lambda: get_node_states(deployment).get("<pi '3'>") == "ready")
        if not is_last_start:
            stop_process(agent)
            assert agent.returncode == 0
            wait_until(lambda: get_node_states(deployment)["<pi '3'>"] == "gone")
    with pytest.raises(PlantError, match="must be started with --allow-chaos"):
        deployment.client.inject_hazard(
            pb.Hazard(effect=pb.Hazard.KILL, lease_s=1, node="<pi '3'>")
        )
    second_join = run_fogward("agent", "--state", tmp_path / "other", "--join", token)
    assert (second_join.returncode, "used already" in second_join.stderr) == (2, True)

    assert run_fogward("revoke", "<pi '3'>", "--state", deployment.state_directory).returncode == 0
    assert agent.wait(60) == 2
    logs = (
        agent.stderr.read()
        + deployment.read_log("serve")
        + (deployment.state_directory / "gateway.log").read_text()
    )
    stop_process(agent)
    assert "revoked" in logs
    wait_until(lambda: "<pi '3'>" not in get_node_states(deployment))
    key = (tmp_path / "pi" / "key.pem").read_text().splitlines()[1]
    assert token.strip() not in logs
    assert key not in logs
    assert not any(
        key.encode() in path.read_bytes() for path in deployment.state_directory.glob("*.*")
    )
    secret_paths = [
        *deployment.state_directory.glob("*.pem"),
        *(tmp_path / "pi").glob("*.pem"),
        deployment.state_directory,
    ]
    assert [path for path in secret_paths if path.stat().st_mode & 0o077] == []


def test_join_with_expired_revoked_or_wrong_role_token_reports_cause(
    deployment, run_fogward, tmp_path
):
    expired = run_fogward(
        "token", "--state", deployment.state_directory, "--name", "late", "--valid", 0
    ).stdout
    with pytest.raises(PlantError, match="expired at"):
        join_plant(expired, tmp_path / "a", PeerRole.AGENT)
    with pytest.raises(PlantError, match="--role client"):
        Client.join(deployment.create_token("late"), tmp_path / "b")
    revoked_token = deployment.create_token("late")
    with PeerRegistry(deployment.state_directory) as registry:
        registry.revoke_peer("late")
    with pytest.raises(PlantError, match="revoked"):
        join_plant(revoked_token, tmp_path / "a", PeerRole.AGENT)


def test_client_enrols_renews_certificate_and_is_rejected_when_revoked(deployment, batch, tmp_path):
    with Client.join(deployment.create_token("lab", PeerRole.CLIENT), tmp_path / "lab") as client:
        assert client.predict("press", batch.windows).status == "ok"
        with (
            hold_shadow_machines(deployment.client, ["none"]),
            pytest.raises(PlantError, match="unknown_machine"),
        ):
            client.predict("press@none", batch.windows)

    create_state_directory(tmp_path / "old", PeerRole.CLIENT)
    get_address_path(tmp_path / "old").write_text(deployment.address)
    expiring_identity = issue_identity(
        deployment.state_directory,
        PeerRole.CLIENT,
        "old",
        CERTIFICATE_LIFETIME - dt.timedelta(hours=1),
    )
    expiring_identity.save(tmp_path / "old")
    with Client.from_state(tmp_path / "old") as client:
        client.predict("press", batch.windows)
        renewed = PeerIdentity.load(tmp_path / "old")
        expires_at = x509.load_pem_x509_certificate(renewed.certificate).not_valid_after_utc
        assert expires_at - dt.datetime.now(dt.UTC) > CERTIFICATE_LIFETIME * 0.99
        assert renewed.key == expiring_identity.key
        with PeerRegistry(deployment.state_directory) as registry:
            registry.revoke_peer("old")
        error = wait_until(lambda: client.submit("press", batch.windows).exception())
        assert error.code == "revoked"


@pytest.mark.parametrize("credentials", ["plaintext", "anonymous", "foreign", "expired"])
def test_peer_without_valid_certificate_cannot_connect(deployment, tmp_path, credentials):
    identity = issue_identity(deployment.state_directory, PeerRole.CLIENT)
    if credentials == "plaintext":
        channel = grpc.insecure_channel(deployment.address, [("grpc.enable_http_proxy", 0)])
    elif credentials == "anonymous":
        channel = create_channel(deployment.address, replace(identity, key=None, certificate=None))
    elif credentials == "foreign":
        channel = create_channel(
            deployment.address,
            replace(
                issue_identity(tmp_path, PeerRole.CLIENT), ca_certificate=identity.ca_certificate
            ),
        )
    else:
        channel = create_channel(
            deployment.address,
            issue_identity(
                deployment.state_directory, PeerRole.CLIENT, "stale", 2 * CERTIFICATE_LIFETIME
            ),
        )
    with channel, pytest.raises(grpc.RpcError) as raised:
        GatewayStub(channel).Survey(pb.Empty(), timeout=30)
    assert raised.value.code() is grpc.StatusCode.UNAVAILABLE
    with create_channel(deployment.address, identity) as channel:
        assert GatewayStub(channel).Survey(pb.Empty(), timeout=30).nodes


ALLOWED_METHODS = {
    PeerRole.BOOTSTRAP: {"Enrol"},
    PeerRole.AGENT: {"Greet", "Attach", "FetchBundle", "Bulk", "AwaitRelease", "RelayNotification"},
    PeerRole.CLIENT: {"Greet", "Submit", "Label", "Survey"},
}


@pytest.mark.parametrize("role", ALLOWED_METHODS)
def test_role_is_forbidden_from_other_roles_methods(deployment, role):
    methods = [
        method
        for method in pb.DESCRIPTOR.services_by_name["Gateway"].methods
        if method.name not in ALLOWED_METHODS[role]
    ]
    with create_channel(
        deployment.address, issue_identity(deployment.state_directory, role, "unauthorized")
    ) as channel:
        for method in methods:
            request = getattr(pb, method.input_type.name)()
            call = getattr(GatewayStub(channel), method.name)
            with pytest.raises(PlantError, match="forbidden: only the"), translate_rpc_errors(""):
                next(call(iter([request]) if method.client_streaming else request))
        for name, stream in {"Submit": create_submit_stub, "Attach": create_attach_stub}.items():
            if name not in ALLOWED_METHODS[role]:
                with (
                    pytest.raises(PlantError, match="forbidden: only the"),
                    translate_rpc_errors(""),
                ):
                    next(stream(channel)(iter([])))
    with PeerRegistry(deployment.state_directory) as registry:
        registry.revoke_peer("unauthorized")


def test_handshake_with_protocol_mismatch_reports_both_versions(deployment):
    with (
        create_channel(
            deployment.address, PeerIdentity.load(deployment.state_directory)
        ) as channel,
        pytest.raises(PlantError, match=r"9\.1 with protocol 7.*protocol 1: upgrade the orchestr"),
        translate_rpc_errors(deployment.address),
    ):
        GatewayStub(channel).Greet(pb.HandshakeRequest(protocol=7, version="9.1"), timeout=30)


@pytest.fixture(scope="module")
def token(tmp_path_factory):
    with PeerRegistry(tmp_path_factory.mktemp("state")) as registry:
        identity = registry.create_join_identity(PeerRole.AGENT, "pi", dt.datetime.now(dt.UTC), 60)
    return JoinToken("plant.lan:7443", PeerRole.AGENT, identity)


def test_ca_and_gateway_certificates_are_valid_at_any_date(token, tmp_path):
    with PeerRegistry(tmp_path) as registry:
        gateway = registry.authority.issue_gateway_identity([])
    for pem in (gateway.ca_certificate, gateway.certificate):
        certificate = x509.load_pem_x509_certificate(pem)
        assert certificate.not_valid_before_utc.year < 1970
        assert certificate.not_valid_after_utc.year == 9999


@pytest.mark.parametrize(
    ("holder", "purpose"), [("gateway", "sslserver"), ("agent", "sslclient"), ("ca", "any")]
)
def test_new_certificates_pass_openssl_strict_verification(tmp_path, holder, purpose):
    with PeerRegistry(tmp_path) as registry:
        certificates = {
            "gateway": registry.authority.issue_gateway_identity(["127.0.0.1"]).certificate,
            "agent": registry.issue_identity(
                PeerRole.AGENT, "pi", dt.datetime.now(dt.UTC)
            ).certificate,
            "ca": registry.authority.root_certificate,
        }
    command = f"openssl verify -x509_strict -check_ss_sig -purpose {purpose} -CAfile authority.pem"
    completed = subprocess.run(
        command.split(), input=certificates[holder], cwd=tmp_path, capture_output=True, check=False
    )
    assert completed.returncode == 0, completed.stderr


def test_strict_python_client_verifies_gateway(deployment, tmp_path):
    issue_identity(deployment.state_directory, PeerRole.CLIENT).save(tmp_path)
    context = ssl.create_default_context(cafile=tmp_path / "authority.pem")
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    context.load_cert_chain(tmp_path / "certificate.pem", tmp_path / "key.pem")
    context.set_alpn_protocols(["h2"])
    host, _, port = deployment.address.rpartition(":")
    with (
        socket.create_connection((host, int(port))) as connection,
        context.wrap_socket(connection, server_hostname=host) as tls_connection,
    ):
        assert tls_connection.getpeercert()["subject"] == ((("commonName", "gateway"),),)


def test_token_with_whitespace_and_quotes_decodes(token):
    text = token.encode()
    assert JoinToken.decode(f' "{text[:300]}\r\n  {text[300:]}"\n') == token


@given(st.integers(0, 600), st.integers(0, 600), st.text(max_size=4))
def test_corrupt_token_is_rejected_and_never_quoted(token, start, length, patch):
    text = token.encode()
    try:
        outcome = JoinToken.decode(text[:start] + patch + text[start + length :])
    except PlantError as error:
        outcome = str(error)
    assert outcome == token or (outcome.startswith("bad_token") and text[20:40] not in outcome)
