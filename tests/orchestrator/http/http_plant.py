"""Runs the real HTTP server on a state directory, with or without a gateway."""

import contextlib
import datetime as dt
import json
import shutil
import socket
import time
from pathlib import Path

import httpx
from typer.testing import CliRunner

from fognode.wire.state_directory import get_address_path
from fognode.wire.task_client import TaskClient
from fogward.cli import app
from orchestrator.http.server import serve_http
from orchestrator.http.settings import HttpSettings
from orchestrator.serving.api_keys import ApiKeyStore, Role
from orchestrator.serving.peer_registry import PeerRegistry

SAMPLE_BUNDLE = Path(__file__).parents[2] / "formats" / "samples" / "1" / "bundle"
MACHINE = '<img src=x onerror="alert(1)">/press #1?'


@contextlib.contextmanager
def serve_without_gateway(state_directory, **settings):
    """Yield the URL of a server whose gateway address refuses connections."""
    with PeerRegistry(state_directory) as registry:
        registry.ensure_operator_certificate(dt.datetime.now(dt.UTC))
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        get_address_path(state_directory).write_text(f"127.0.0.1:{reserved.getsockname()[1]}")
        http_settings = HttpSettings.model_validate({"listen": "127.0.0.1:0", **settings})
        with (
            TaskClient(state_directory) as client,
            serve_http(state_directory, http_settings, client) as url,
        ):
            yield url


def create_key(state_directory, name, role):
    with ApiKeyStore(state_directory) as key_store:
        return key_store.create_key(name, Role(role), time.time())


def open_client(url, key=None, *, verify=False):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return httpx.Client(base_url=url, headers=headers, verify=verify, trust_env=False, timeout=120)


def run_command(*arguments, **environment):
    """Run a command in this process, and return its standard output. Errors propagate."""
    result = CliRunner().invoke(
        app, list(map(str, arguments)), env=environment, catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return result.stdout


def copy_bundle(output_directory, **manifest_changes):
    """Copy the sample bundle. Any of `manifest_changes` gives the copy another digest."""
    shutil.copytree(SAMPLE_BUNDLE, output_directory)
    manifest_path = output_directory / "bundle.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | manifest_changes))
    return output_directory
