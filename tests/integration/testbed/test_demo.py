"""Runs `fogward demo` end to end, and checks its output files."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from experiments.campaign.scoring.run_history import RunHistory
from orchestrator.core.shadow_names import format_shadow_name
from pipelines.kinds import FAIR_KINDS, Kind, Layer

FOGWARD = Path(sys.executable).with_name("fogward")
NAMESPACE_COMMAND = ["unshare", "--net", "--map-root-user"]
CAN_ISOLATE = (
    all(map(shutil.which, ("unshare", "ip", "ss", "nstat")))
    and subprocess.run([*NAMESPACE_COMMAND, "true"], capture_output=True, check=False).returncode
    == 0
)
# The namespace has only loopback, so the kernel counts each connection or packet to another address
# as unroutable. A tracer would stop the agents so often that they are diagnosed as throttled.
MONITOR_SCRIPT = """
ip link set lo up
while sleep 0.25; do ss --all --numeric --no-header --tcp --udp; done >sockets 2>/dev/null &
trap "kill $!" EXIT
"$@"
nstat --json --zeros --ignore --noupdate IpOutNoRoutes Ip6OutNoRoutes >unrouted
"""
MONITOR_COMMAND = [*NAMESPACE_COMMAND, "sh", "-ec", MONITOR_SCRIPT, "sh"]
requires_namespace = pytest.mark.skipif(
    not (CAN_ISOLATE or os.environ.get("CI")), reason="needs iproute2 and unshare"
)


@pytest.fixture(scope="module")
def ajp_run(user_directory):
    """Run the demo with a minimal environment, in a network namespace if possible."""
    command = [FOGWARD, "demo", "--out", "run", "--budget", "1"]
    if CAN_ISOLATE:
        command = [*MONITOR_COMMAND, *command]
    environment = {
        k: value for k, value in os.environ.items() if re.match("PATH$|OMP_|OPENBLAS_", k)
    }
    environment["HOME"] = str(user_directory / "home")
    process = subprocess.run(
        command, cwd=user_directory, env=environment, capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return user_directory / "run"


@pytest.fixture(scope="module")
def hydraulic_run(public_data, run_fogward, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("hydraulic")
    process = run_fogward(
        "demo", "--data", "hydraulic", "--out", run_directory, "--budget", 1, "--json"
    )
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == json.loads((run_directory / "summary.json").read_text())
    return run_directory


@pytest.fixture(params=["ajp", "hydraulic"])
def run(request):
    return request.getfixturevalue(f"{request.param}_run")


@pytest.fixture
def summary(run):
    return json.loads((run / "summary.json").read_text())


def test_demo_diagnoses_and_mitigates_each_layer(summary):
    incidents = summary["incidents"]
    assert {kind for incident in incidents for kind in incident["kinds"]} == set(FAIR_KINDS)
    handled = [
        i for i in incidents if i["layer"] in i["diagnosed_layers"] and i["mitigation"] != "none"
    ]
    assert {incident["layer"] for incident in handled} == set(Layer)
    recovered = [incident for incident in incidents if incident["outcome"] != "absorbed"]
    assert recovered
    assert None not in [
        incident[name] for incident in recovered for name in ("fd", "re", "pr", "rr")
    ]


def test_demo_every_task_has_one_result(run, summary):
    tasks = pd.read_csv(run / "tasks.csv")
    default_tasks = tasks[tasks.policy == "default"]
    assert tasks.task_id.is_unique
    assert len(default_tasks) == default_tasks.status.count() == summary["tasks"]["submitted"] > 100
    assert summary["tasks"]["answered"] == len(default_tasks)
    assert summary["policies"]["none"]["tasks"]["unrecorded"] == 0


def test_demo_without_mitigation_performance_stays_low_until_hazard_ends(run):
    history = RunHistory.from_directory(run)
    harmful_kinds = (
        Kind.SENSOR_FAILURE,
        Kind.SINGULAR_PIPELINE,
        Kind.NODE_FAILURE,
        Kind.LINK_FAILURE,
    )
    intervals = [
        interval for interval in history.intervals.values() if interval.kinds[0] in harmful_kinds
    ]
    # How soon congestion builds up depends on the host. `test_hazards.py` waits for it.
    intervals = [
        interval for interval in intervals if "bulk" not in interval.injections[0].description
    ]
    assert len(intervals) == 5
    for interval in intervals:
        start, end = (interval.started_at + interval.ended_at) / 2, interval.ended_at
        control_curve = history.curves[format_shadow_name(interval.machine, "none")].slice_interval(
            start, end
        )
        # Score by task, because the curve also includes the delays of a loaded host.
        mitigated_scores = [
            t.macro_f1
            for t in history.get_affected_tasks(interval, "default")
            if t.context.submitted_at >= start
        ]
        assert control_curve.values.max() < 0.75 <= np.mean(mitigated_scores), interval


def test_demo_every_mitigation_is_undone(run):
    history = RunHistory.from_directory(run)
    last_end = max(interval.ended_at for interval in history.intervals.values())
    assert all(m.undone_at for m in history.mitigations if m.applied_at < last_end)


def test_demo_report_is_self_contained_and_annotates_each_curve(run, summary):
    page = (run / "report.html").read_text("utf-8")
    assert not re.findall(r'(?:src|href)="(?!#|data:)|url\((?!#)|@import|<script', page)
    assert (
        page.count('<svg class="curve"')
        == page.count(">P_S</text>")
        == 2 * len(summary["incidents"])
    )
    for name in ("t1", "t2", "t3"):
        assert page.count(f">{name}</text>") >= sum(bool(i[name]) for i in summary["incidents"]) > 0
    assert ElementTree.parse(run / "junit.xml").getroot().get("failures") == "0"


def test_report_from_history_only_reproduces_demo_files(ajp_run, run_fogward, tmp_path):
    for file in ajp_run.glob("history.sqlite*"):
        shutil.copy(file, tmp_path)
    assert run_fogward("report", tmp_path).returncode == 0
    for name in ("summary.json", "tasks.csv", "incidents.csv"):
        assert (tmp_path / name).read_bytes() == (ajp_run / name).read_bytes()


def count_unroutable_packets(directory):
    return sum(json.loads((directory / "unrouted").read_text())["kernel"].values())


@requires_namespace
def test_demo_connects_only_to_loopback(ajp_run, user_directory):
    lines = (user_directory / "sockets").read_text().splitlines()
    addresses = {line.split()[4].rpartition(":")[0].strip("[]") for line in lines}
    assert "127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert count_unroutable_packets(user_directory) == 0


@requires_namespace
@pytest.mark.parametrize("socket_type", ["SOCK_STREAM", "SOCK_DGRAM"])
def test_namespace_counts_a_connection_to_another_address(tmp_path, socket_type):
    program = f"from socket import *; socket(type={socket_type}).connect_ex(('192.0.2.1', 9))"
    subprocess.run([*MONITOR_COMMAND, sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert count_unroutable_packets(tmp_path) == 1


def test_demo_leaves_no_keys_or_ray_files(ajp_run, user_directory):
    assert not list(ajp_run.rglob("*.pem"))
    assert not list((user_directory / "home").glob("*ray*"))


def test_demo_non_empty_output_directory_is_rejected_unchanged(run_fogward, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    process = run_fogward("demo", "--out", tmp_path)
    assert (process.returncode, [file.name for file in tmp_path.iterdir()]) == (2, ["notes.txt"])
    assert "new or empty" in process.stderr
