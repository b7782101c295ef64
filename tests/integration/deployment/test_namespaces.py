"""Tests an agent across a veth link, through the scenario in namespaces_session.py."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

SCENARIO_SCRIPT = Path(__file__).with_name("namespaces_session.py")
UNSHARE_COMMAND = ["unshare", "--net", "--mount"]


def test_agent_in_other_namespace_fails_over_and_reconnects_after_link_loss(
    task_generator, batch, tmp_path
):
    has_tools = all(map(shutil.which, ("ip", "unshare")))
    if (
        os.geteuid()
        or not has_tools
        or subprocess.run([*UNSHARE_COMMAND, "true"], check=False).returncode
    ):
        pytest.skip("creating a network namespace needs root, ip and unshare")
    np.save(windows := tmp_path / "windows.npy", batch.windows)
    command = [
        *UNSHARE_COMMAND,
        sys.executable,
        SCENARIO_SCRIPT,
        tmp_path,
        task_generator.bundle.directory,
        windows,
    ]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr[-4000:]
    report = json.loads(process.stdout)

    assert "192.0.2.2" in report["peers"]
    assert (report["before"], report["down"], report["after"]) == (["pi"], ["cloud"], ["pi"])
    assert report["state_while_down"] in ("silent", "gone")
    assert report["attempts_lost"] > 0
    assert report["same_process"]
    assert len(report["returned"]) == 90
    assert report["recorded"] == report["returned"]
