"""Runs a plant on two Ray nodes, disconnects the worker under load, and prints a JSON report.

    unshare --net --pid --mount-proc --kill-child python cluster_session.py BUNDLE WINDOWS.npy

The head runs in this network namespace, which has no external route. The worker has its own
network, PID and mount namespaces. The plant has no agent, so the worker runs every task until it is
disconnected.
"""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from experiments.testbed.launcher import WAIT_TIMEOUT_S, LocalDeployment, stop_process, wait_until
from fogward import Client
from orchestrator.history import reader
from orchestrator.history.database import HISTORY_FILE_NAME, open_history

RAY_NODE = Path(__file__).resolve().parents[3] / "deploy" / "ray-node"
HEAD, WORKER = "192.0.2.1", "192.0.2.2"
CLUSTER = f"{HEAD}:6379"
RESOURCE_OPTIONS = "--num-cpus 0 --object-store-memory 100000000"
UNSHARE_COMMAND = ["unshare", "--pid", "--mount-proc", "--kill-child"]
TASKS_PER_S = 20
MAX_PENDING_TASKS = 100
CONNECT_SCRIPT = """
import sys
from orchestrator.serving.ray_runtime import connect_to_ray
with connect_to_ray(sys.argv[1]): pass
"""
PARALLEL_MAP_SCRIPT = """
import sys
from orchestrator.serving.ray_runtime import connect_to_ray, parallel_map
with connect_to_ray(sys.argv[1]): print(list(parallel_map(abs, [-1, -2])))
"""
SECOND_PLANT_SCRIPT = """
import runpy, sys
runpy.run_path(sys.argv[1])["run_second_plant"](*sys.argv[2:])
"""


def build_deployment(directory, bundle):
    settings = {"machines": {"press": {"bundle": bundle}}}
    return LocalDeployment(directory, settings, serve_options=["--ray-address", CLUSTER])


def run_shell(script):
    subprocess.run(["sh", "-ec", script], check=True)


def is_listening(port):
    return any(
        connection.laddr.port == port and connection.status == "LISTEN"
        for connection in psutil.net_connections()
    )


def start_cluster(temp_directory):
    """Return the head's and the worker's processes, which end with this PID namespace."""
    os.environ.update(
        HOME=f"{temp_directory}/home",
        RAY_AUTH_TOKEN_PATH=f"{temp_directory}/token",
        RAY_TMPDIR=f"{temp_directory}/private",
        PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    )
    Path(temp_directory, "token").write_text(secrets.token_hex(32))
    Path(temp_directory, "private").mkdir()
    script = f"""
        mount -t tmpfs private {temp_directory}/private; echo; read wired
        ip link set lo up; ip address add {WORKER}/24 dev worker; ip link set worker up
        exec {RAY_NODE} --address {CLUSTER} --node-ip-address {WORKER} {RESOURCE_OPTIONS} >&2"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    worker = subprocess.Popen([*UNSHARE_COMMAND, "--net", "sh", "-ec", script], **pipes)
    worker.stdout.readline()
    run_shell(f"""
        ip link set lo up; ip link add head type veth peer worker netns {worker.pid}
        ip address add {HEAD}/24 dev head; ip link set head up""")
    options = f"--head --node-ip-address {HEAD} --port 6379 {RESOURCE_OPTIONS}"
    head = subprocess.Popen([RAY_NODE, *options.split()], stdout=sys.stderr)
    wait_until(lambda: is_listening(6379), "the head's start")
    worker.stdin.write(b"\n")
    for node in (head, worker):
        list_children = psutil.Process(node.pid).children
        wait_until(
            lambda list_children=list_children: any(
                process.name() == "raylet" for process in list_children(True)
            ),
            "a node's start",
        )
    return head, worker


def get_actor_niceness(node):
    niceness_by_actor = {}
    for process in psutil.Process(node.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            name = "".join(process.cmdline()).removeprefix("ray::").partition(".")[0].strip()
            if name.endswith("Actor"):
                niceness_by_actor[name] = process.nice()
    return dict(sorted(niceness_by_actor.items()))


def get_connection_error(address, command_prefix=(), **environment):
    command = [*command_prefix, sys.executable, "-c", CONNECT_SCRIPT, address]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    return process.stderr.strip().splitlines()[-1]


def generate_load(client, windows, latencies_s, is_done):
    """Submit tasks at `TASKS_PER_S` until `is_done(futures)`, appending to `latencies_s`."""
    futures = []

    def submit_task():
        started_at = time.monotonic()
        # The limit keeps a busy host from building a backlog.
        if sum(not future.done() for future in futures) < MAX_PENDING_TASKS:
            futures.append(client.submit("press", windows, timeout_s=WAIT_TIMEOUT_S))
            futures[-1].add_done_callback(
                lambda _: latencies_s.append(time.monotonic() - started_at)
            )
        time.sleep(1 / TASKS_PER_S)
        return is_done(futures)

    wait_until(submit_task, "the end of the load")
    return futures


def run_second_plant(bundle, temp_directory):
    """Print the result count of a plant on the worker that reuses the machine name."""
    with build_deployment(Path(temp_directory, "private", "second"), bundle) as deployment:
        with Client(deployment.state_directory) as client:
            windows = np.load(Path(temp_directory, "windows.npy"))
            client.predict("press", windows, task_id="second", timeout_s=WAIT_TIMEOUT_S)
        print(
            len(reader.read_results(open_history(deployment.state_directory / HISTORY_FILE_NAME)))
        )


def count_second_plant_results(worker, bundle, windows, temp_directory):
    np.save(Path(temp_directory, "windows.npy"), windows)
    (worker_init,) = psutil.Process(worker.pid).children()
    nsenter_command = ["nsenter", "--target", str(worker_init.pid), "--net", "--pid", "--mount"]
    command = [
        *nsenter_command,
        sys.executable,
        "-c",
        SECOND_PLANT_SCRIPT,
        Path(__file__).resolve(),
        bundle,
        temp_directory,
    ]
    return int(subprocess.check_output(command))


def main(bundle, windows, temp_directory):
    nodes = dict(zip(("head", "worker"), start_cluster(temp_directory), strict=True))
    report = {
        "connection_errors": {
            "port": get_connection_error(f"{HEAD}:6380"),
            "token": get_connection_error(CLUSTER, RAY_AUTH_TOKEN="another cluster's"),
            "host": get_connection_error(CLUSTER, UNSHARE_COMMAND),
        }
    }
    command = [sys.executable, "-c", PARALLEL_MAP_SCRIPT, CLUSTER]
    report["mapped"] = json.loads(subprocess.check_output(command, timeout=WAIT_TIMEOUT_S))
    stuck_windows = windows.copy()
    stuck_windows[:, 0] = stuck_windows[0, 0, 0]
    deployment = build_deployment(Path(temp_directory, "private", "plant"), bundle)
    with deployment, Client(deployment.state_directory) as client:
        history = open_history(deployment.state_directory / HISTORY_FILE_NAME)
        deployment.wait_until_ready()
        report["before"] = {name: list(get_actor_niceness(node)) for name, node in nodes.items()}
        report["niceness"] = list(
            {niceness for node in nodes.values() for niceness in get_actor_niceness(node).values()}
        )
        report["second_plant"] = count_second_plant_results(
            nodes["worker"], bundle, windows, temp_directory
        )
        latencies_s = []
        futures = generate_load(
            client, windows, latencies_s, lambda submitted: len(submitted) >= TASKS_PER_S
        )
        # Simulates a power cut: the head receives no FIN or RST.
        run_shell(f"nsenter --target {nodes['worker'].pid} --net ip address flush dev worker")
        disconnected_at = time.time()
        nodes["worker"].kill()

        def get_diagnosed_kinds():
            incidents = (
                incident
                for incident in reader.read_incidents(history)
                if incident.opened_at > disconnected_at
            )
            return sorted({finding.kind for incident in incidents for finding in incident.findings})

        futures += generate_load(
            client, stuck_windows, latencies_s, lambda _: "sensor_failure" in get_diagnosed_kinds()
        )
        report["diagnosis_resumed_s"] = time.time() - disconnected_at
        report["errors"] = [str(future.exception()) for future in futures if future.exception()]
        deployment.wait_until_ready()
        wait_until(lambda: reader.read_mitigations(history), "a mitigation")
        report["after"] = {"head": list(get_actor_niceness(nodes["head"]))}
        report |= {
            "diagnosed_after": get_diagnosed_kinds(),
            "submitted": len(futures),
            "recorded": len(reader.read_results(history)),
            "attempts_lost": sum(
                bool(attempt.failure_reason) for attempt in reader.read_attempts(history)
            ),
            "max_latency_s": max(latencies_s),
        }
        stop_process(deployment.serve_process)
        print(deployment.read_log("serve"), file=sys.stderr)
    wait_until(lambda: not get_actor_niceness(nodes["head"]), "the end of the actors")
    return report | {
        "status": deployment.serve_process.returncode,
        "head_runs": nodes["head"].poll() is None,
    }


if __name__ == "__main__":
    if os.getpid() != 1 or list(psutil.net_if_addrs()) not in ([], ["lo"]):
        sys.exit(__doc__)
    # Ray's socket paths must be short.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as temp_directory:
        print(
            json.dumps(main(str(Path(sys.argv[1]).resolve()), np.load(sys.argv[2]), temp_directory))
        )
