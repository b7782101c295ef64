"""`fogward status` on an agent's state directory."""

import json
import os
import subprocess
import sys

from typer.testing import CliRunner

from fognode import agent_status
from fognode.sources.spool import get_spool_path
from fognode.wire.state_directory import PeerRole, acquire_process_lock, create_state_directory
from fognode.wire.v1 import fogward_pb2 as pb
from fogward.cli import app
from tests.waiting import wait_until

BASE_INSTALL_SCRIPT = """
import sys
sys.modules |= dict.fromkeys(
    ["ray", "pandas", "scipy", "jinja2", "onnx", "prometheus_client", "sklearn", "torch"]
)
import fognode.agent, fognode.agent_settings, fognode.notifications.agent_notifier
from fogward.cli import main
main()
"""


def run_status(state_directory):
    result = CliRunner().invoke(app, ["status", "--state", str(state_directory), "--json"])
    document = json.loads(result.stdout)
    return result.exit_code, document["agent"], document["gateway"]


def test_exit_status_follows_process_and_link(tmp_path):
    create_state_directory(tmp_path, PeerRole.AGENT)
    path = tmp_path / agent_status.STATUS_FILE_NAME
    assert run_status(tmp_path) == (3, "stopped", "unknown")
    with acquire_process_lock(tmp_path, "agent"):
        path.write_bytes(pb.AgentStatus(link_error="refused").SerializeToString())
        assert run_status(tmp_path) == (3, "running", "down")
        os.utime(path, (0, 0))
        assert run_status(tmp_path) == (3, "unresponsive", "unknown")
        with agent_status.publish_agent_status(tmp_path, lambda: pb.AgentStatus(connected=True)):
            wait_until(lambda: run_status(tmp_path) == (0, "running", "up"))
    assert run_status(tmp_path) == (3, "stopped", "unknown")


def test_base_install_reports_stopped_agent_and_corrupt_spool(tmp_path):
    create_state_directory(tmp_path, PeerRole.AGENT)
    assignment = pb.Assignment(source_assignments=[pb.SourceAssignment(machine="[b]press")])
    (tmp_path / "duties.pb").write_bytes(assignment.SerializeToString())
    (spool_path := get_spool_path(tmp_path, "[b]press")).parent.mkdir()
    spool_path.write_text("not a database" * 100)
    command = [sys.executable, "-c", BASE_INSTALL_SCRIPT, "status", "--state", tmp_path]
    completed = subprocess.run(command, capture_output=True, text=True)
    assert (completed.returncode, completed.stderr) == (3, "")
    assert completed.stdout.startswith("The agent is stopped.")
    assert "[b]press's source: the spool" in completed.stdout
