"""A short soak with every kind of failure, and the failure modes that the soak does not cover."""

import json
import subprocess
import sys

import pytest

from experiments.soak import run_files
from experiments.soak.disks import MOUNT_NAMESPACE_COMMAND, can_mount
from experiments.soak.run import run_soak
from experiments.soak.schedule import SoakSchedule
from experiments.testbed.launcher import FOGWARD_COMMAND
from fognode.wire.state_directory import PeerRole, create_state_directory
from orchestrator.history.database import HISTORY_FILE_NAME, open_history
from orchestrator.serving.peer_registry import PeerRegistry

TASK_COUNT, FAILURE_COUNT = 4000, 20
FULL_DISK_SCRIPT = """
mkdir full && mount -t tmpfs -o size=2m tmpfs full && cp -a state full/
cat /dev/zero 2>/dev/null >full/filler
exec "$@"
"""


@pytest.fixture
def require_mount_namespace():
    if not can_mount():
        pytest.skip("filling a disk needs Linux, and root or user namespaces")


@pytest.mark.usefixtures("require_mount_namespace")
def test_soak_with_every_failure_kind_loses_no_task(task_generators, tmp_path):
    run_soak(
        tmp_path, SoakSchedule.from_seed(0, TASK_COUNT, FAILURE_COUNT), task_generators.values()
    )
    command = [sys.executable, "-P", "-m", "experiments.soak", tmp_path, "--again"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout + process.stderr
    verdict = json.loads((tmp_path / run_files.VERDICT_FILE).read_text())
    figures, errors = verdict["tasks"]["figures"], verdict["tasks"]["errors"]
    assert figures["results"] + sum(errors["recorded errors"].values()) == TASK_COUNT
    assert sum(verdict["faults"].values()) == FAILURE_COUNT
    assert figures["results held against their input"] > 0.9 * TASK_COUNT
    assert figures["results from the cloud"] > 0
    assert errors["passing errors"]["history_unwritable"] > 0


@pytest.mark.usefixtures("require_mount_namespace")
@pytest.mark.parametrize(
    "arguments", [["serve", "plant.yaml"], ["token", "--state", "full/state", "--name", "pi"]]
)
def test_command_on_full_disk_reports_error(task_generator, tmp_path, arguments):
    create_state_directory(state := tmp_path / "state", PeerRole.OPERATOR)
    open_history(state / HISTORY_FILE_NAME, create=True).close()
    (state / "public-address").write_text("127.0.0.1:1")
    with PeerRegistry(state):
        machines = {"press": {"bundle": str(task_generator.bundle.directory)}}
    plant = {"listen": "127.0.0.1:0", "state": "full/state", "machines": machines}
    (tmp_path / "plant.yaml").write_text(json.dumps(plant))
    command = [
        *MOUNT_NAMESPACE_COMMAND,
        "sh",
        "-c",
        FULL_DISK_SCRIPT,
        "sh",
        *FOGWARD_COMMAND,
        *arguments,
    ]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (process.returncode, process.stderr) == (
        2,
        "fogward: the disk is full: free some disk space and retry\n",
    )


def test_submit_duplicate_with_other_timeout_returns_same_result(deployment, batch):
    submit_task = deployment.client.submit_task
    futures = [submit_task("press", batch.windows, task_id="again", timeout_s=s) for s in (30, 60)]
    assert len({future.result().probabilities.tobytes() for future in futures}) == 1
