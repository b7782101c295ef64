"""Tests an agent under a Raspberry Pi's conditions: on aarch64, and with the wrong date.

Run by `make check-arm`, which first unpacks an arm64 Python into $FOGWARD_CHECKS/arm.
"""

import datetime as dt
import json
import os
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from experiments.testbed.launcher import stop_process
from tests.waiting import wait_until

CHECKOUT = Path(__file__).parents[2]
NODES = ("x86", "arm", "1970", "2060")


@pytest.fixture(scope="module")
def deployment(create_deployment):
    with create_deployment({f"on-{node}": {"node": node} for node in NODES}) as local_deployment:
        yield local_deployment


def predict_on_node(deployment, node, windows):
    """Return a result from `node`. On a busy host a task may fail over, and is then resubmitted."""
    for _ in range(5):
        deployment.wait_until_ready(node)
        if (result := deployment.client.submit_task(f"on-{node}", windows).result()).node == node:
            return result
    pytest.fail(f"no task ran on {node}: {deployment.read_log(node)}")


def test_agent_on_aarch64_predicts_as_on_x86(deployment, task_generator):
    root = Path(os.environ["FOGWARD_CHECKS"], "arm").resolve()
    qemu = ["qemu-aarch64-static", "-cpu", "cortex-a72", "-L", root, root / "usr/bin/python3.14"]
    python_path = f"PYTHONPATH={CHECKOUT}:{root}/usr/lib/python3/dist-packages"
    # `shift` drops this host's interpreter from the command.
    command_prefix = [
        "env",
        python_path,
        "sh",
        "-c",
        f'shift; exec {" ".join(map(str, qemu))} "$@"',
        "sh",
    ]
    deployment.start_agent("x86")
    emulated_process = psutil.Process(
        deployment.start_agent("arm", command_prefix=command_prefix).pid
    )
    rng, max_difference, statuses, window_count = np.random.default_rng(0), 0.0, set(), 0
    for index in range(24):
        windows = task_generator.sample_batch(rng).windows.copy()
        channel = rng.integers(windows.shape[1])
        if index % 4 == 1:
            windows[:, channel] = windows[0, channel, 0]
        elif index % 4 == 2:
            windows[:, channel] = np.nan
        elif index % 4 == 3:
            windows += rng.normal(0, task_generator.sd[:, None], windows.shape)
        x86, arm = (predict_on_node(deployment, node, windows) for node in ("x86", "arm"))
        assert (arm.labels, arm.window_status) == (x86.labels, x86.window_status)
        max_difference = max(max_difference, np.abs(arm.probabilities - x86.probabilities).max())
        statuses |= set(arm.window_status)
        window_count += len(windows)
    assert any(
        "aarch64-linux-gnu.so" in memory_map.path for memory_map in emulated_process.memory_maps()
    )
    assert len(statuses) > 1
    assert max_difference < 1e-3
    print(
        f"\n{window_count} windows ({', '.join(sorted(statuses))}): "
        f"probabilities within {max_difference:.1e}"
    )
    stop_process(deployment.agent_processes["arm"])
    assert deployment.agent_processes["arm"].returncode == 0


@pytest.mark.parametrize("year", ["1970", "2060"])
def test_agent_with_wrong_date_joins_reconnects_and_restarts(deployment, batch, year, tmp_path):
    def get_connection_years():
        lines = map(json.loads, deployment.read_log(year).splitlines())
        return [line["time"][:4] for line in lines if line["message"] == "reached the gateway"]

    library = tmp_path / "wrong_date.so"
    source = CHECKOUT / "deploy/checks/wrong_date.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    shift_s = dt.datetime(int(year), 1, 1, tzinfo=dt.UTC).timestamp() - time.time()
    command_prefix = ["env", f"LD_PRELOAD={library}", f"DATE_SHIFT_S={shift_s + 1:.0f}"]
    deployment.start_agent(year, command_prefix=command_prefix)
    first_result = predict_on_node(deployment, year, batch.windows)

    connection_count, killed_at = len(get_connection_years()), time.time()
    deployment.find_actor_process("GatewayActor").kill()
    wait_until(lambda: len(get_connection_years()) > connection_count)
    assert deployment.get_status().started_at > killed_at
    assert predict_on_node(deployment, year, batch.windows).labels == first_result.labels

    connection_count = len(get_connection_years())
    deployment.start_agent(year, command_prefix=command_prefix)
    wait_until(lambda: len(get_connection_years()) > connection_count)
    assert predict_on_node(deployment, year, batch.windows).labels == first_result.labels
    assert set(get_connection_years()) == {year}
    stop_process(deployment.agent_processes[year])
