"""Input over a limit is rejected before it consumes significant memory or CPU time."""

import datetime as dt
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fognode.wire.errors import PlantError
from fognode.wire.state_directory import PeerRole
from orchestrator.serving import peer_registry

EXPECTED_MESSAGES = {
    "bundle graph": "limit is 512 MiB",
    "bundle packing": "limit is 512 MiB",
    "bundle arrays": "limit is 512 MiB",
    "bundle manifest": "over 4 MiB",
    "archive": "over 512 MiB",
    "model": "256",
    "shape": "does not fill its shape",
    "windows": "too_large",
    "tensor": "too_large",
    "columns": "too_large",
    "unmatched columns": "wrong_shape",
    "Open Inference shape": "too_large",
    "token": "bad_token",
    "message": "limit of 2 MiB",
    "empty rows": "limit of 50,000 entries",
    "long channel": "limit of 4,000,000 values",
    "keys": "over the limit of 30,000 different keys",
    "nesting": "nested too deeply",
    "plant file": "over 1,000,000 bytes",
    "machines": "at most 500",
    "nested settings": "not YAML",
    "table": "limit is 500 MB",
    "arrays": "limit is",
    "aliases": "aliases repeat",
    "merges": "aliases repeat",
}


@pytest.fixture(scope="module")
def raised_errors(tmp_path_factory):
    directory = tmp_path_factory.mktemp("oversize")
    command = [
        sys.executable,
        "-m",
        "tests.input_validation.oversize",
        directory,
        *EXPECTED_MESSAGES,
    ]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE)
    shutil.rmtree(directory)
    return {name: error for name, *error in map(json.loads, process.stdout.splitlines())}


@pytest.mark.parametrize("case", EXPECTED_MESSAGES)
def test_oversized_input_is_rejected_within_resource_limits(raised_errors, case):
    error_type, message = raised_errors.get(
        case, ("nothing", "accepted, or the process hit a resource limit")
    )
    assert error_type in ("InputError", "PlantError"), message
    assert EXPECTED_MESSAGES[case] in message


def test_full_peer_registry_allows_replacement_and_rejects_new_peer(tmp_path, monkeypatch):
    monkeypatch.setattr(peer_registry, "MAX_PEERS", 2)
    now = dt.datetime.now(dt.UTC)
    with peer_registry.PeerRegistry(tmp_path) as registry:
        registry.issue_identity(PeerRole.AGENT, "pi", now)
        registry.issue_identity(PeerRole.CLIENT, "mes", now)
        registry.create_join_identity(PeerRole.AGENT, "pi", now, 60)
        with pytest.raises(PlantError, match="at most 2 agents and clients"):
            registry.create_join_identity(PeerRole.AGENT, "third", now, 60)
        registry.revoke_peer("mes")
        registry.create_join_identity(PeerRole.AGENT, "third", now, 60)
