"""Tests `serve --ray-address` on two Ray nodes, through the scenario in cluster_session.py."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

SCENARIO_SCRIPT = Path(__file__).with_name("cluster_session.py")
UNSHARE_COMMAND = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
RELOCATABLE_ACTORS = [
    "CloudNodeActor",
    "DataMitigatorActor",
    "DiagnoserActor",
    "NodeMitigatorActor",
    "PipelineMitigatorActor",
]


@pytest.fixture(scope="module")
def report(task_generator, tmp_path_factory):
    has_tools = all(map(shutil.which, ("ip", "unshare", "nsenter")))
    if (
        os.geteuid()
        or not has_tools
        or subprocess.run([*UNSHARE_COMMAND, "true"], check=False).returncode
    ):
        pytest.skip("creating the namespaces needs root, ip, unshare and nsenter")
    windows = tmp_path_factory.mktemp("cluster") / "windows.npy"
    np.save(windows, task_generator.sample_batch(np.random.default_rng(0)).windows)
    command = [
        *UNSHARE_COMMAND,
        sys.executable,
        SCENARIO_SCRIPT,
        task_generator.bundle.directory,
        windows,
    ]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr[-4000:]
    return json.loads(process.stdout)


def test_placement_with_worker_keeps_only_gateway_on_head(report):
    assert report["before"] == {"head": ["GatewayActor"], "worker": RELOCATABLE_ACTORS}


def test_second_plant_on_worker_has_separate_history(report):
    assert report["second_plant"] == 1


def test_parallel_map_runs_on_cluster_without_cpus(report):
    assert report["mapped"] == [1, 2]


def test_actors_on_cluster_keep_default_niceness(report):
    assert report["niceness"] == [os.nice(0)]


def test_worker_loss_loses_no_task(report):
    assert report["attempts_lost"] > 0
    assert report["errors"] == []
    assert report["recorded"] == report["submitted"]


def test_worker_loss_restarts_actors_on_head_and_resumes_diagnosis(report):
    assert report["after"]["head"] == sorted([*RELOCATABLE_ACTORS, "GatewayActor"])
    assert "sensor_failure" in report["diagnosed_after"]


def test_serve_sigterm_exits_zero_and_leaves_cluster_running(report):
    assert (report["status"], report["head_runs"]) == (0, True)


@pytest.mark.parametrize(
    ("misconfiguration", "cause"),
    [
        ("port", "no Ray head is listening there"),
        ("token", "rejected this host's token"),
        ("host", "this host is not one of its nodes"),
    ],
)
def test_connect_to_ray_unusable_cluster_reports_cause(report, misconfiguration, cause):
    assert cause in report["connection_errors"][misconfiguration]


@pytest.mark.parametrize("address", ["", "auto", "ray://192.0.2.1:10001", "192.0.2.1"])
def test_connect_to_ray_malformed_address_raises(address):
    from orchestrator.serving.ray_runtime import connect_to_ray
    from pipelines.errors import InputError

    with pytest.raises(InputError, match="HOST:PORT"), connect_to_ray(address):
        pass
