"""Tests the private Ray cluster that training uses."""

import json
import os
import subprocess
import sys

import pytest

SCRIPT = """
import json, os, time
from orchestrator.serving.ray_runtime import start_local_ray, parallel_map, ray

def run_task(index):
    started_at = time.monotonic()
    time.sleep(0.2)
    return {"index": index, "span": [started_at, time.monotonic()], "home": os.environ["HOME"]}

before = dict(os.environ)
with start_local_ray():
    print(json.dumps({
        "cpu_count": ray.cluster_resources().get("CPU", 0),
        "tasks": list(parallel_map(run_task, range(2))),
        "changed": [k for k in before if os.environ.get(k) != before[k]],
        "has_token": "RAY_AUTH_TOKEN" in os.environ,
    }))
"""


@pytest.fixture(scope="module")
def user_home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def observations(user_home):
    """Run `SCRIPT` on a Ray with 0 CPUs, which is what a CPU quota below 1 gives."""
    environment = os.environ | {"HOME": str(user_home), "RAY_OVERRIDE_RESOURCES": '{"CPU": 0}'}
    command = [sys.executable, "-c", SCRIPT]
    return json.loads(subprocess.check_output(command, env=environment, timeout=180))


def test_parallel_map_without_cpus_runs_tasks_one_at_a_time(observations):
    first, second = observations["tasks"]
    assert (observations["cpu_count"], first["index"], second["index"]) == (0, 0, 1)
    assert first["span"][1] <= second["span"][0]


def test_local_ray_leaves_user_environment_and_home_untouched(observations, user_home):
    assert (observations["changed"], observations["has_token"]) == ([], False)
    assert observations["tasks"][0]["home"].startswith(os.path.realpath("/tmp/fogward-"))
    assert list(user_home.iterdir()) == []
