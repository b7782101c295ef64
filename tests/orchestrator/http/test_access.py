"""Keys, roles, sessions, and the checks that precede every route."""

import contextlib
import json
import re
import socket
import ssl
import zipfile
from types import SimpleNamespace

import httpx
import limits
import pytest
from pydantic import ValidationError

from fognode.wire.errors import PlantError
from orchestrator.http import access, concurrency, protocol
from orchestrator.http.settings import HttpSettings
from orchestrator.serving import api_keys
from orchestrator.serving.api_keys import ApiKeyStore, Role
from orchestrator.serving.backup import create_backup
from orchestrator.serving.certificate_authority import CertificateAuthority
from pipelines.errors import InputError
from tests.integration.deployment.legacy_certificates import create_legacy_state
from tests.orchestrator.history.history_builder import T0, HistoryBuilder
from tests.orchestrator.http.http_plant import (
    MACHINE,
    create_key,
    open_client,
    run_command,
    serve_without_gateway,
)

CLIENT_PATHS = {"/v2/models/x/infer", "/v2/models/x/versions/1/infer", "/api/v1/task-labels"}


@pytest.fixture(scope="module")
def plant(tmp_path_factory):
    history = HistoryBuilder(tmp_path_factory.mktemp("access") / "state", [MACHINE])
    state_directory = history.state_directory
    with pytest.MonkeyPatch.context() as patch, serve_without_gateway(state_directory) as url:
        patch.setattr(access, "FAILURE_RATE", limits.parse("10000/minute"))
        patch.setattr(access, "REQUEST_RATE", limits.parse("10000/second"))
        keys = {role: create_key(state_directory, role, role) for role in Role}
        yield SimpleNamespace(url=url, state_directory=state_directory, history=history, keys=keys)


@pytest.fixture(scope="module")
def operations(plant):
    """The method and path of every operation that needs a key."""
    schema = open_client(plant.url, plant.keys["viewer"]).get("/openapi.json").json()
    documented = [
        (method.upper(), re.sub(r"\{\w+\}", "x", path))
        for path, methods in schema["paths"].items()
        for method in methods
        if path != "/healthz"
    ]
    assert len(documented) > 25
    return [*documented, ("POST", "/v2/models/x/versions/1/infer")]


def log_in(url, key):
    browser = open_client(url)
    assert browser.post("/login", data={"key": key}).status_code == 303
    return browser


def test_missing_unknown_and_revoked_keys_get_nothing(plant, operations):
    revoked_key = create_key(plant.state_directory, "former", "operator")
    browser = log_in(plant.url, revoked_key)
    browser.headers["Origin"] = plant.url
    assert browser.get("/api/v1/status").status_code == 200
    run_command("api-key", "revoke", "former", "--state", plant.state_directory)
    clients = [browser, *(open_client(plant.url, key) for key in (None, "guess", revoked_key))]
    others = [("GET", path) for path in ("/", "/openapi.json", "/absent", "/assets%2F..%2Fx/../y")]
    bodies = set()
    for client in clients:
        for method, path in (*operations, *others, ("POST", "/logout")):
            response = client.request(method, path)
            assert response.status_code == 401, path
            bodies.add(response.text)
    assert len(bodies) == 1
    assert open_client(plant.url).post("/login", data={"key": revoked_key}).status_code == 401


def test_key_is_accepted_only_as_a_bearer_token(plant):
    key, client = plant.keys["operator"], open_client(plant.url)
    query = dict.fromkeys(("key", "api_key", "access_token"), key)
    assert client.get("/api/v1/status", params=query).status_code == 401
    assert client.post("/login", params=query).status_code == 401
    for headers in ({"Cookie": f"{access.SESSION_COOKIE}={key}"}, {"Authorization": key}):
        assert client.get("/api/v1/status", headers=headers).status_code == 401
    assert client.get("/healthz").json() == {"status": "ok"}


@pytest.mark.parametrize("role", ["viewer", "client"])
def test_role_limits_every_operation(plant, operations, role):
    client = open_client(plant.url, plant.keys[role])
    for method, path in operations:
        is_allowed = method == "GET" or (role == "client" and path in CLIENT_PATHS)
        status = client.request(method, path, json={}).status_code
        assert (status not in (401, 403)) if is_allowed else status == 403, (method, path)


def test_keys_and_sessions_are_stored_hashed_and_backed_up(plant, tmp_path):
    state_option = "--state", plant.state_directory
    output = run_command("api-key", "create", *state_option, "--name", "mes", "--role", "client")
    (key,) = output.splitlines()
    session_token = log_in(plant.url, key).cookies[access.SESSION_COOKIE]
    store_path = plant.state_directory / api_keys.FILE_NAME
    assert store_path.stat().st_mode & 0o777 == 0o600
    listing = run_command("api-key", "list", *state_option, "--json")
    stored = store_path.read_bytes().decode("latin-1") + listing
    assert key[-20:] not in stored
    assert session_token not in stored
    assert ("mes", "client") in [(key["name"], key["role"]) for key in json.loads(listing)["keys"]]
    with pytest.raises(InputError, match="'mes' exists"):
        run_command("api-key", "create", *state_option, "--name", "mes")
    with pytest.raises(InputError, match="'mess'"):
        run_command("api-key", "revoke", "mess", *state_option)
    create_backup(plant.state_directory, tmp_path / "backup.zip")
    zipfile.ZipFile(tmp_path / "backup.zip").extract(api_keys.FILE_NAME, tmp_path)
    with ApiKeyStore(tmp_path) as restored:
        assert restored.find_key(key).name == "mes"


def test_sessions_expire_are_bounded_and_belong_to_one_key(tmp_path, monkeypatch):
    monkeypatch.setattr(api_keys, "MAX_SESSIONS_PER_KEY", 2)
    with ApiKeyStore(tmp_path) as store:
        key = store.find_key(store.create_key("shift", Role.VIEWER, T0))
        tokens = [store.create_session(key, T0) for _ in range(3)]
        assert [store.find_session_key(token, T0) for token in tokens] == [None, key, key]
        assert store.find_session_key(tokens[2], T0 + api_keys.SESSION_LIFETIME_S) is None
        store.revoke_key("shift", T0)
        store.create_key("shift", Role.OPERATOR, T0)
        assert store.find_session_key(tokens[2], T0) is None


def test_cookie_needs_the_same_origin_and_ends_at_logout(plant):
    browser = open_client(plant.url)
    foreign_login = browser.post(
        "/login", data={"key": plant.keys["operator"]}, headers={"Origin": "http://127.0.0.1:1"}
    )
    assert foreign_login.status_code == 403
    cookie = browser.post("/login", data={"key": plant.keys["operator"]}).headers["set-cookie"]
    assert {"HttpOnly", "SameSite=lax"} <= set(cookie.split("; "))
    for headers in ({}, {"Origin": "null"}, {"Origin": "http://127.0.0.1:1"}):
        assert browser.post("/api/v1/drills", json={}, headers=headers).status_code == 403
    same_origin = {"Origin": plant.url}
    assert browser.post("/api/v1/drills", json={}, headers=same_origin).status_code == 422
    assert browser.post("/logout", headers=same_origin).status_code == 303
    replay = browser.get("/api/v1/status", headers={"Cookie": cookie.partition(";")[0]})
    assert replay.status_code == 401


def test_login_redirects_only_to_this_server(plant):
    browser = open_client(plant.url)
    response = browser.get("/api/v1/alarms?limit=1", headers={"Accept": "text/html"})
    assert response.headers["location"] == "/login?next=%2Fapi%2Fv1%2Falarms%3Flimit%3D1"
    foreign_targets = "//a.invalid", "/\\a.invalid", "/\t/a.invalid", "https://a.invalid"
    for target, expected in {"/log?x=1": "/log?x=1", **dict.fromkeys(foreign_targets, "/")}.items():
        response = browser.post("/login", data={"key": plant.keys["viewer"], "next": target})
        assert response.headers["location"] == expected


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:1", 200), ("[::1]", 200), ("a.invalid", 400), ("localhost.a.invalid:80", 400)],
)
def test_host_header_is_checked(plant, host, status):
    client = open_client(plant.url, plant.keys["viewer"])
    assert client.get("/api/v1/status", headers={"Host": host}).status_code == status


def test_revocation_aborts_a_download(plant, monkeypatch):
    monkeypatch.setattr("orchestrator.history.results.MAX_PAGE_BYTES", 1)
    for index in range(40):  # More than the socket's buffers hold.
        plant.history.add_result(f"task-{index}", T0 + index, machine=MACHINE, note="x" * (1 << 20))
    client = open_client(plant.url, create_key(plant.state_directory, "reader", "viewer"))
    with client.stream("GET", "/api/v1/results/export?format=jsonl") as response:
        chunks = response.iter_bytes()
        assert b"task-0" in next(chunks)
        run_command("api-key", "revoke", "reader", "--state", plant.state_directory)
        with pytest.raises(httpx.RemoteProtocolError):
            list(chunks)


def start_request(plant, key):
    """Return a connection that has sent the headers of a request with a 2-byte body."""
    connection = socket.create_connection(("127.0.0.1", httpx.URL(plant.url).port), 60)
    connection.sendall(
        f"POST /api/v1/drills HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\n"
        "Content-Length: 2\r\nExpect: 100-continue\r\n\r\n".encode()
    )
    return connection


def test_revocation_rejects_a_request_whose_body_is_still_arriving(plant):
    key = create_key(plant.state_directory, "uploader", "operator")
    with start_request(plant, key) as connection, connection.makefile("rb") as lines:
        assert next(lines).startswith(b"HTTP/1.1 100")
        run_command("api-key", "revoke", "uploader", "--state", plant.state_directory)
        connection.sendall(b"{}")
        assert next(line for line in lines if line.strip()).startswith(b"HTTP/1.1 401")


def test_stalled_body_times_out(plant, monkeypatch):
    monkeypatch.setattr(access, "BODY_STALL_TIMEOUT_S", 0.01)
    with start_request(plant, plant.keys["operator"]) as connection:
        assert any(line.startswith(b"HTTP/1.1 408") for line in connection.makefile("rb"))


def test_bodies_are_bounded(plant):
    client = open_client(plant.url, plant.keys["operator"])
    for path, size in (("/login", 9 << 10), ("/api/v1/drills", 2 << 20)):
        headers = {"Content-Type": "application/x-www-form-urlencoded"}
        for content in (b"x" * size, iter([b"x" * size])):  # With a declared length, and chunked.
            assert client.post(path, content=content, headers=headers).status_code == 413
    assert client.post("/v2/models/x/infer", content=bytes(17 << 20)).status_code == 413


def test_rates_are_bounded_for_each_key_and_for_failures(plant, monkeypatch):
    monkeypatch.setattr(access, "REQUEST_RATE", limits.parse("2/hour"))
    monkeypatch.setattr(access, "FAILURE_RATE", limits.parse("2/hour"))
    for key, status in (("guess", 401), (plant.keys["viewer"], 200), (plant.keys["client"], 200)):
        responses = [open_client(plant.url, key).get("/api/v1/reports") for _ in range(3)]
        assert [response.status_code for response in responses] == [status, status, 429]
        assert "retry-after" in responses[2].headers


def test_concurrent_requests_are_bounded(plant, monkeypatch):
    monkeypatch.setitem(concurrency.MAX_CONCURRENT_REQUESTS, "task", 0)
    monkeypatch.setattr(concurrency, "QUEUE_TIMEOUT_S", 0.01)
    with serve_without_gateway(plant.state_directory) as url:
        client = open_client(url, plant.keys["client"])
        assert client.post("/v2/models/x/infer", json={}).status_code == 429
        assert client.get("/api/v1/status").status_code == 200


def test_connection_without_a_complete_request_is_closed(plant, monkeypatch):
    monkeypatch.setattr(protocol, "IDLE_TIMEOUT_S", 0.05)
    with (
        socket.create_connection(("127.0.0.1", httpx.URL(plant.url).port), 60) as connection,
        contextlib.suppress(ConnectionError),  # A reset also closes it.
    ):
        connection.sendall(b"GET /healthz HTTP/1.1\r\n")
        assert connection.recv(1) == b""


def test_markup_is_returned_as_json_that_is_never_sniffed(plant):
    client = open_client(plant.url, plant.keys["viewer"])
    status = client.get("/api/v1/status")
    assert status.json()["machines"][0]["name"] == MACHINE
    for response in (status, client.get("/api/v1/results", params={"machine": "<script>"})):
        assert response.headers["content-type"] == "application/json"
        assert response.headers["x-content-type-options"] == "nosniff"


def test_reports_are_served_by_id_in_a_sandbox(plant):
    run_directory = plant.state_directory / "reports" / "<b>run"
    run_directory.mkdir(parents=True)
    (run_directory / "report.html").write_text("<p>result")
    (run_directory.parent / "link.html").symlink_to(plant.state_directory / "key.pem")
    client = open_client(plant.url, plant.keys["viewer"])
    (report,) = client.get("/api/v1/reports").json()
    assert report["name"] == "<b>run"
    response = client.get(f"/api/v1/reports/{report['id']}")
    assert response.text == "<p>result"
    policy = response.headers["content-security-policy"]
    assert policy.startswith("sandbox allow-scripts; default-src 'none';")
    for name in ("link", "link.html", "..%2Fkey.pem"):
        assert client.get(f"/api/v1/reports/{name}").status_code == 404


@pytest.mark.parametrize(
    ("listen", "uses_tls"),
    [
        (":80", False),
        ("localhost:80", False),
        ("[::1]:80", False),
        ("0.0.0.0:80", True),
        ("[::]:80", True),
        ("192.0.2.1:80", True),
        ("127.0.0.1.a.invalid:80", True),
    ],
)
def test_only_loopback_is_served_without_tls(listen, uses_tls):
    assert HttpSettings.model_validate(listen).uses_tls is uses_tls


def test_invalid_settings_are_rejected(plant):
    for settings in ({"hosts": ["a.invalid:443"]}, {"hosts": ["*"]}, {"key_file": "key.pem"}):
        with pytest.raises(ValidationError):
            HttpSettings.model_validate({"listen": ":80", **settings})
    files = dict.fromkeys(("certificate_file", "key_file"), plant.state_directory / "absent.pem")
    with (
        pytest.raises(InputError, match="cannot load"),
        serve_without_gateway(plant.state_directory, **files),
    ):
        pass


def test_tls_uses_the_certificate_authority_of_a_released_plant(tmp_path, monkeypatch):
    monkeypatch.setattr(HttpSettings, "uses_tls", True)  # As beyond loopback.
    create_legacy_state(state_directory := tmp_path / "state")
    (key_path := tmp_path / "key").write_text(create_key(state_directory, "a", "viewer") + "\n")
    with serve_without_gateway(state_directory) as url:
        assert url.startswith("https://")
        HistoryBuilder(state_directory)
        arguments = "results", "--url", url, "--key-file", key_path
        assert "task_id" in run_command(*arguments, "--ca-file", state_directory / "authority.pem")
        with pytest.raises(PlantError, match="--ca-file"):
            run_command(*arguments)


def test_tls_uses_the_configured_certificate(tmp_path):
    state_directory = HistoryBuilder(tmp_path / "state").state_directory
    identity = CertificateAuthority(tmp_path).issue_gateway_identity(["127.0.0.1"])
    identity.save(tmp_path)
    files = {"certificate_file": tmp_path / "certificate.pem", "key_file": tmp_path / "key.pem"}
    with serve_without_gateway(state_directory, hosts=["Plant.invalid"], **files) as url:
        context = ssl.create_default_context(cafile=tmp_path / "authority.pem")
        response = open_client(url, verify=context).post(
            "/login",
            data={"key": create_key(state_directory, "a", "viewer")},
            headers={"Host": "plant.invalid"},
        )
        assert "Secure" in response.headers["set-cookie"].split("; ")
