"""The routes that read the history, and the commands that use them. The gateway is down."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from fognode.wire.errors import PlantError
from fogward.api_client import ApiClient
from fogward.cli import app
from pipelines.errors import InputError
from pipelines.formatting import format_iso_timestamp
from tests.orchestrator.history.history_builder import T0, HistoryBuilder
from tests.orchestrator.http.http_plant import (
    MACHINE,
    create_key,
    open_client,
    run_command,
    serve_without_gateway,
)


@pytest.fixture(scope="module")
def plant(tmp_path_factory):
    history = HistoryBuilder(tmp_path_factory.mktemp("queries") / "state", [MACHINE, "press"])
    for index in range(7):  # Results that are committed together have the same time.
        history.add_result(f"task-{index}", T0 + index // 3 * 0.1, (0, 1), machine=MACHINE)
    history.add_result("=other\u2028", T0 + 5)
    history.add_result("drilled", T0 + 6, drill=True)
    history.save_alert(history.add_alarm(MACHINE, T0), closed_at=T0 + 10)
    history.add_alarm(MACHINE, T0 + 20)
    history.add_alarm("press", T0 + 30)
    history.add_incident(MACHINE)
    key = create_key(history.state_directory, "viewer", "viewer")
    with serve_without_gateway(history.state_directory) as url:
        yield SimpleNamespace(
            url=url, key=key, client=open_client(url, key), state=history.state_directory
        )


def test_cursor_returns_each_result_once(plant):
    pages, query = [], {"machine": MACHINE, "limit": 2}
    while (page := plant.client.get("/api/v1/results", params=query).json())["results"]:
        pages.append([result["task_id"][-1] for result in page["results"]])
        query["cursor"] = page["cursor"]
    assert pages == [["0", "1"], ["2", "3"], ["4", "5"], ["6"]]


@pytest.mark.parametrize(
    ("query", "expected_offsets"),
    [
        ({}, [30, 20, 0]),
        ({"limit": 1}, [30]),
        ({"state": "open", "machine": MACHINE}, [20]),
        ({"state": "closed"}, [0]),
        ({"since": format_iso_timestamp(T0 + 15), "until": format_iso_timestamp(T0 + 30)}, [20]),
    ],
)
def test_alarms_are_filtered(plant, query, expected_offsets):
    alarms = plant.client.get("/api/v1/alarms", params=query).json()
    expected = [format_iso_timestamp(T0 + offset) for offset in expected_offsets]
    assert [alarm["opened_at"] for alarm in alarms] == expected


def test_incidents_equal_those_of_the_status(plant):
    (incident,) = plant.client.get("/api/v1/incidents", params={"subject": MACHINE}).json()
    assert [incident] == plant.client.get("/api/v1/status").json()["incidents"]
    assert plant.client.get("/api/v1/incidents?subject=press").json() == []


@pytest.mark.parametrize(
    "arguments",
    [
        ("results",),
        ("results", "--format", "jsonl", "--drills"),
        ("results", "--machine", MACHINE, "--since", format_iso_timestamp(T0 + 0.15)),
        ("results", "--since", "1960-01-01", "--until", format_iso_timestamp(T0 + 1)),
        ("explain", "task-1"),
        ("explain", "task-1", "--json"),
    ],
)
def test_remote_command_prints_the_same_as_the_local_one(plant, arguments):
    local_output = run_command(*arguments, "--state", plant.state)
    assert "task-" in local_output
    assert run_command(*arguments, FOGWARD_URL=plant.url, FOGWARD_API_KEY=plant.key) == local_output


def test_remote_status_exits_with_3_while_the_gateway_is_down(plant):
    environment = {"FOGWARD_API_KEY": plant.key, "FOGWARD_STATE": "overridden-by-the-option"}
    result = CliRunner().invoke(app, ["status", "--json", "--url", plant.url], env=environment)
    assert (result.exit_code, json.loads(result.stdout)["gateway"]) == (3, "down")


def test_remote_commands_need_only_the_base_install(plant):
    script = """
import sys
extras = "fastapi jinja2 onnx open_inference pandas prometheus_client ray scipy sklearn starlette"
sys.modules.update(dict.fromkeys(extras.split()))
from fognode.wire.errors import PlantError
from fogward.cli import app
for command in ("status", "results", "explain task-1", "inject noise --for 1", "reload"):
    try:
        app(command.split(), standalone_mode=False)
    except PlantError as error:
        assert error.code == "forbidden", error
"""
    environment = os.environ | {"FOGWARD_URL": plant.url, "FOGWARD_API_KEY": plant.key}
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_remote_error_has_the_servers_message(plant, tmp_path):
    environment = {"FOGWARD_URL": plant.url, "FOGWARD_API_KEY": plant.key}
    with pytest.raises(PlantError, match="no machine 'pres'"):
        run_command("results", "--machine", "pres", "--out", tmp_path / "a.csv", **environment)
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(PlantError, match="needs the operator role"):
        run_command("reload", **environment)


@pytest.mark.parametrize(
    ("options", "key", "message"),
    [
        ((), "secret", "give --state"),
        (("--url", "http://127.0.0.1:1", "--state", "state"), "secret", "only one"),
        (("--url", "http://127.0.0.1:1"), None, "FOGWARD_API_KEY"),
        (("--url", "http://127.0.0.1:1"), "secret\nline", "one line"),
        (("--url", "http://me:secret@127.0.0.1:1"), "secret", "no credentials"),
        (("--url", "http://127.0.0.1:1/?key=secret"), "secret", "no credentials"),
        (("--url", "127.0.0.1:1"), "secret", "must be https"),
    ],
)
def test_invalid_remote_options_are_rejected_without_the_key(options, key, message):
    with pytest.raises(InputError, match=message) as raised:
        run_command("status", *options, FOGWARD_API_KEY=key)
    assert "secret" not in str(raised.value)


def test_key_is_not_sent_unencrypted_beyond_loopback():
    with pytest.raises(InputError, match="unencrypted"):
        ApiClient("http://plant.invalid", "secret", None)  # Construction opens no connection.
