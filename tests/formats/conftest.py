import datetime as dt
import shutil
import socket
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fognode.wire.state_directory import get_address_path
from fogward.cli import app
from orchestrator.serving.bundle_archive import BundleMetadata
from orchestrator.serving.peer_registry import PeerRegistry
from pipelines.bundle import Bundle

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture(params=sorted(path.name for path in SAMPLES.iterdir()))
def samples(request, tmp_path):
    """A copy of one generation of samples, with new plant keys and an unreachable gateway."""
    directory = shutil.copytree(SAMPLES / request.param, tmp_path / "samples")
    state_directory = directory / "plant"
    with PeerRegistry(state_directory) as peers:
        peers.ensure_operator_certificate(dt.datetime.now(dt.UTC))
    BundleMetadata.create_archive(Bundle.open(directory / "bundle"), state_directory)
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        get_address_path(state_directory).write_text(
            f"127.0.0.1:{unlistening_socket.getsockname()[1]}"
        )
        yield directory


@pytest.fixture
def run_cli(samples, monkeypatch):
    """Return a function that runs a command in-process in `samples`, and returns its stdout."""
    monkeypatch.chdir(samples)

    def run_command(*arguments, exit_code=0):
        result = CliRunner().invoke(app, arguments, env={"COLUMNS": "400"}, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result.stdout

    return run_command
