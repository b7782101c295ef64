"""Checks that no child process survives the process that started a plant."""

import contextlib
import os
import signal
import subprocess
import sys
import uuid

import psutil
import pytest

from tests.waiting import wait_until

FROZEN_AGENT_SCRIPT = """
import sys
from pathlib import Path
import numpy as np
from experiments.testbed.ground_truth import RunParameters
from experiments.testbed.datasets import MachineDatasets
from experiments.testbed.hazards.inject import inject_hazards
from experiments.testbed.hazards.spec import HazardSpec
from experiments.testbed.local_testbed import start_local_testbed
from orchestrator.mitigation.policy_registry import resolve_policy
from pipelines.data.dataset import ReadOptions

datasets = MachineDatasets.from_source("ajp", ReadOptions(), 0, Path(sys.argv[1]), machine_count=1)
generators = datasets.build_task_generators(Path("bundles"), 1, 0)
policies, rng = [resolve_policy("default")], np.random.default_rng(0)
with start_local_testbed(generators, policies, RunParameters("ajp"), Path("run")) as testbed:
    with inject_hazards(testbed, "machine-1", [HazardSpec("node_failure", 1)], rng):
        testbed.send_load(200, 0.1, rng)
"""


@pytest.fixture
def run_and_signal(tmp_path):
    """Start a command, signal it once `trigger` is true for a process in its tree, and wait."""
    processes = {}

    def list_live_processes():
        return [
            p
            for p in processes.values()
            if query_process(p, lambda p: p.status() != psutil.STATUS_ZOMBIE)
        ]

    def query_process(process, query):
        with contextlib.suppress(psutil.Error):
            return query(process)

    def run_and_signal(command, trigger, signal_number):
        marker = uuid.uuid4().hex
        parent = subprocess.Popen(
            [sys.executable, *command],
            cwd=tmp_path,
            env=os.environ | {"FOGWARD_TEST_MARK": marker},
            stderr=(tmp_path / "stderr").open("w"),
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        root = processes[parent.pid] = psutil.Process(parent.pid)

        def is_triggered():
            assert parent.poll() is None, (tmp_path / "stderr").read_text()
            processes.update({child.pid: child for child in root.children(recursive=True)})
            return any(query_process(process, trigger) for process in list_live_processes())

        def list_marked_processes():
            """Include the processes that started after the last poll."""
            all_processes = psutil.process_iter()
            marked_processes = [
                p
                for p in all_processes
                if query_process(p, lambda p: marker in p.environ().values())
            ]
            processes.update({process.pid: process for process in marked_processes})
            return list_live_processes()

        wait_until(is_triggered, timeout_s=120)
        # A terminal sends SIGINT to the process group. SIGKILL goes only to the parent.
        (os.killpg if signal_number == signal.SIGINT else os.kill)(parent.pid, signal_number)
        parent.wait(60)
        wait_until(lambda: not list_marked_processes())
        return parent.returncode, (tmp_path / "stderr").read_text()

    yield run_and_signal
    for process in list_live_processes():
        process.kill()


def match_command(name):
    return lambda process: any(name in part for part in process.cmdline()[:1])


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize(
    "trigger", ["gcs_server", "ray::_call_function"], ids=["starting", "training"]
)
def test_demo_on_signal_leaves_no_process(run_and_signal, trigger, signal_number):
    status, stderr = run_and_signal(
        ["-m", "fogward", "demo"], match_command(trigger), signal_number
    )
    assert status != 0
    assert "Traceback" not in stderr


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_testbed_with_frozen_agent_on_signal_leaves_no_process(
    run_and_signal, task_generators, signal_number
):
    command = ["-c", FROZEN_AGENT_SCRIPT, task_generators["machine-1"].bundle.directory]
    status, _ = run_and_signal(
        command, lambda p: p.status() == psutil.STATUS_STOPPED, signal_number
    )
    assert status != 0
