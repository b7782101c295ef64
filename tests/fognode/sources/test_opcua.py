"""`OpcUaConnector` against asyncua's server."""

import asyncio
import re
import subprocess
from datetime import UTC, datetime
from pathlib import Path
from unittest.mock import AsyncMock

import numpy as np
import pytest
from asyncua import Client, ua
from asyncua.common.utils import ServiceError
from asyncua.crypto.permission_rules import User, UserRole
from asyncua.crypto.security_policies import SecurityPolicyBasic256Sha256
from asyncua.crypto.truststore import TrustStore
from asyncua.crypto.validator import CertificateValidator, CertificateValidatorOptions
from numpy.testing import assert_array_equal

from fognode.sources.config import OpcUaSourceConfig
from fognode.sources.opcua_client import create_client
from fognode.sources.opcua_clock import SourceClock
from tests.fognode.sources.servers import OpcUaServer, create_certificate
from tests.waiting import wait_until

VALUES = {"temp": 61.5, "pressure": 1500, "flow": True, "count": 0, "state": 2}


class FakeUserManager:
    def get_user(self, _server, username=None, password=None, certificate=None):
        return (
            User(UserRole.User) if (username, password) in [(None, None), ("line", "pw")] else None
        )


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    key_directory = tmp_path_factory.mktemp("keys")
    return {name: create_certificate(key_directory, name) for name in ("plc", "agent")}


@pytest.fixture(scope="module")
def plc(keys):
    async def configure_server(server):
        await server.load_certificate(keys["plc"][0])
        await server.load_private_key(keys["plc"][1], format="pem")
        policies = ua.SecurityPolicyType
        server.set_security_policy([policies.NoSecurity, policies.Basic256Sha256_SignAndEncrypt])
        limit = ua.ObjectIds.Server_ServerCapabilities_OperationLimits_MaxNodesPerRead
        await server.write_attribute_value(ua.NodeId(limit), ua.DataValue.from_python(ua.UInt32(2)))
        names = [ua.LocalizedText(name) for name in ("Off", "Manual", "Auto")]
        await server.get_node(ua.NodeId("state", 2)).add_property(
            0, "EnumStrings", names, ua.VariantType.LocalizedText
        )
        read = server.iserver.attribute_service.read

        def read_with_limit(request, **kwargs):
            if len(request.NodesToRead) > 2:
                raise ServiceError(ua.StatusCodes.BadTooManyOperations)
            return read(request, **kwargs)

        server.iserver.attribute_service.read = read_with_limit

    with OpcUaServer(VALUES, configure_server, user_manager=FakeUserManager()) as server:
        yield server


def get_latest_window(harness):
    return list(harness.batches.values())[-1].windows[-1] if harness.batches else np.zeros((3, 5))


def test_opcua_masks_bad_statuses_and_recovers_from_server_restart(harness, plc):
    harness.layout["step_s"] = 0.02
    nodes = plc.nodes | {"temp": "nsu=urn:test:plc;s=temp"}
    harness.start({"opcua": {"url": plc.url, "nodes": nodes}}, silence_s=0.2)
    assert (harness.wait_for_windows(2) == np.array([61.5, 1500, 1])[:, None]).all()
    plc.write("BadSensorFailure", temp=0.0)
    wait_until(
        lambda: (
            np.isnan(get_latest_window(harness)[0]).all()
            and (get_latest_window(harness)[1] == 1500).all()
        )
    )
    plc.write("UncertainLastUsableValue", flags=0x700, pressure=1500, flow=True)
    wait_until(lambda: "has status UncertainLastUsableValue" in harness.get_error())
    plc.write("UncertainInitialValue", temp=1.0, pressure=1500, flow=True)
    wait_until(lambda: "has status UncertainInitialValue" in harness.get_error())
    wait_until(lambda: harness.states[0].rows.dropped["no_values"])
    plc.stop()
    wait_until(lambda: harness.get_error().startswith(plc.url))
    plc.write(**VALUES | {"temp": 70.0})
    plc.start()
    wait_until(lambda: (get_latest_window(harness)[0] == 70).all() and not harness.get_error())


def test_opcua_enumerated_flag_gives_results_stop_or_stuck_flag_incident(harness, plc):
    harness.layout |= {"step_s": 0.02, "running": "state=auto"}
    plc.write(**VALUES)
    harness.start({"opcua": {"url": plc.url, "nodes": plc.nodes}}, silence_s=0.5)
    harness.wait_for_windows(1)
    plc.write(state=0)
    wait_until(lambda: "but the sensors show a running machine" in harness.get_error())
    plc.write(pressure=0)
    wait_until(lambda: not harness.get_error())
    assert harness.states[0].rows.dropped["stopped"]
    assert not harness.states[0].rejected
    plc.write(**VALUES)


def test_opcua_rows_have_source_time(harness, plc):
    harness.layout["step_s"] = 0.02
    harness.start({"opcua": {"url": plc.url, "nodes": plc.nodes}})
    harness.wait_for_windows(1)
    source_time = datetime(2090, 1, 1, tzinfo=UTC)
    plc.write(source_time=source_time, temp=70.0)
    wait_until(lambda: (get_latest_window(harness)[0] == 70).all())
    assert 0 <= list(harness.batches.values())[-1].observed_at - source_time.timestamp() < 600
    plc.write(**VALUES)


@pytest.mark.parametrize(
    ("source_times_s", "expected_times_s"),
    [
        ([5, 5, 5, 5], [100, 101, 102, 103]),
        ([5, 6, 7.1, 7.1, 7.1], [100, 6, 7.1, 8.1, 9.1]),
        ([99.5, 99.5, 101.5, 101.5], [100, 101, 102, 103]),
        ([100, 101, 42, 43], [100, 101, 42, 43]),
    ],
)
def test_source_clock_follows_changes_and_extrapolates(source_times_s, expected_times_s):
    clock = SourceClock(period_s=1)
    row_times_s = [
        clock.get_row_time_us((100 + index) * 10**6, {0: round(time_s * 1e6)}) / 1e6
        for index, time_s in enumerate(source_times_s)
    ]
    assert row_times_s == expected_times_s


@pytest.mark.parametrize(
    ("url", "port"), [("opc.tcp://[::1]/ua", 4840), ("opc.tcp://127.0.0.1:9", 9)]
)
def test_opcua_port_has_default(url, port):
    client = asyncio.run(create_client(OpcUaSourceConfig(url=url, nodes={"temp": "i=1"})))
    assert client.server_url.port == port


def test_opcua_encrypted_login_connects_or_reports_cause(harness, plc, keys, monkeypatch):
    harness.layout["step_s"] = 0.02
    monkeypatch.setenv("VALID_PASSWORD", "pw")
    monkeypatch.setenv("INVALID_PASSWORD", "wp")
    certificate, key = keys["agent"]
    server = {"url": plc.url, "nodes": plc.nodes, "user": "line", "password_env": "VALID_PASSWORD"}
    server |= {"certificate": certificate, "key": key, "server_certificate": keys["plc"][0]}
    for override, cause in [
        ({"password_env": "INVALID_PASSWORD"}, "BadUserAccessDenied"),
        ({"server_certificate": certificate}, "the server's certificate is not"),
        ({"security": "sign"}, "offers no supported policy"),
        ({"nodes": {"temp": "ns=2;s=temp"}}, "needs 'pressure', 'flow'"),
    ]:
        harness.start({"opcua": server | override}, silence_s=0.05)
        wait_until(lambda cause=cause: cause in harness.get_error())
        harness.stop()
    harness.start({"opcua": server | {"nodes": plc.nodes | {"flow": "ns=2;s=flwo"}}})
    windows = harness.wait_for_windows(1)
    assert (windows[:, 1] == 1500).all()
    assert np.isnan(windows[:, 2]).all()
    assert "flow: its node has status BadNodeIdUnknown" in harness.wait_for_rejections()


def test_validating_server_accepts_documented_certificate(harness, keys, tmp_path):
    manual = (Path(__file__).parents[3] / "docs/opc-ua.md").read_text()
    (recipe,) = re.findall(r"\$ (openssl req -x509 [^`]+)```", manual)
    subprocess.run(recipe, shell=True, cwd=tmp_path, check=True, capture_output=True)
    documented = {"certificate": tmp_path / "fogward.pem", "key": tmp_path / "fogward.key"}
    without_key_usages = dict(zip(documented, keys["agent"], strict=True))
    (trusted_directory := tmp_path / "trusted").mkdir()
    for identity in (documented, without_key_usages):
        identity["certificate"].copy_into(trusted_directory)

    async def enable_validation(server):
        await server.load_certificate(keys["plc"][0])
        await server.load_private_key(keys["plc"][1], format="pem")
        server.set_security_policy([ua.SecurityPolicyType.Basic256Sha256_SignAndEncrypt])
        trust_store = TrustStore([trusted_directory], [])
        await trust_store.load()
        options = CertificateValidatorOptions.TRUSTED_VALIDATION
        options |= CertificateValidatorOptions.PEER_CLIENT
        server.set_certificate_validator(CertificateValidator(options, trust_store))

    harness.layout["step_s"] = 0.02
    with OpcUaServer(VALUES, enable_validation) as plc:
        server = {"url": plc.url, "nodes": plc.nodes, "server_certificate": keys["plc"][0]}
        harness.start({"opcua": server | without_key_usages}, silence_s=0.05)
        wait_until(lambda: "BadCertificateInvalid" in harness.get_error())
        harness.stop()
        harness.start({"opcua": server | documented})
        assert (harness.wait_for_windows(1) == np.array([61.5, 1500, 1])[:, None]).all()
        harness.stop()


def test_opcua_sign_mode_never_sends_plaintext_password(harness, keys, monkeypatch):
    plaintext_policy = ua.UserTokenPolicy(TokenType=ua.UserTokenType.UserName)
    endpoint = ua.EndpointDescription(
        SecurityMode=ua.MessageSecurityMode.Sign,
        SecurityPolicyUri=SecurityPolicyBasic256Sha256.URI,
        UserIdentityTokens=[plaintext_policy],
    )
    monkeypatch.setattr(
        Client, "connect_and_get_server_endpoints", AsyncMock(return_value=[endpoint])
    )
    monkeypatch.setattr(Client, "connect", connect := AsyncMock())
    certificate, key = keys["agent"]
    nodes = dict.fromkeys(VALUES, "i=1")
    server = {"url": "opc.tcp://127.0.0.1:1", "nodes": nodes, "user": "line", "security": "sign"}
    server |= {"certificate": certificate, "key": key, "server_certificate": keys["plc"][0]}
    harness.start({"opcua": server}, silence_s=0.05)
    wait_until(lambda: "passwords in plaintext" in harness.get_error())
    connect.assert_not_called()


def test_opcua_trigger_across_restart_yields_file_windows_once(harness, plc, frame):
    plc.replay_rows(frame.to_dict("records"))
    server = {"url": plc.url, "nodes": plc.nodes, "trigger": plc.nodes["count"]}
    harness.start({"opcua": server}, period_s=0.005)
    assert_array_equal(harness.wait_for_windows(20), harness.load_file_windows(frame))
    harness.stop()
    arrays = frame[:12].drop(columns="timestamp")
    plc.replay_rows([arrays.to_dict("list")] * 2)
    harness.restart()
    assert_array_equal(
        harness.wait_for_windows(24)[20:], np.tile(harness.load_file_windows(arrays), (2, 1, 1))
    )
    harness.stop()
    harness.restart()
    wait_until(lambda: harness.states)
    assert len(harness.wait_for_windows(24)) == 24
