"""Joins an agent from another network namespace, takes its link down, and prints a JSON report.

    unshare --net --mount python namespaces_session.py DIRECTORY BUNDLE WINDOWS.npy

Neither namespace has an external route.
"""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from experiments.testbed.launcher import LocalDeployment
from fogward import Client
from orchestrator.history.database import HISTORY_FILE_NAME, open_history

GATEWAY_ADDRESS, AGENT_ADDRESS = "192.0.2.1", "192.0.2.2"


def run_shell(script):
    subprocess.run(["sh", "-ec", script], check=True)


def run_scenario(deployment, client, windows):
    def get_agent_status():
        return next(node for node in deployment.get_status().nodes if node.name == "pi")

    def submit_burst():
        return [client.submit("press", windows) for _ in range(30)]

    def collect_result_nodes(futures):
        results.extend(future.result() for future in futures)
        return sorted({result.node for result in results[-len(futures) :]})

    results, report = [], {}
    agent = deployment.start_agent("pi", command_prefix=["ip", "netns", "exec", "pi"])
    deployment.wait_until_ready("pi")
    report["peers"] = subprocess.check_output(["ss", "-Htn", "sport", ":7443"], text=True)
    report["before"] = collect_result_nodes(submit_burst())

    run_shell("ip link set uplink down")
    report["down"] = collect_result_nodes(submit_burst())
    report["state_while_down"] = get_agent_status().state

    run_shell("ip link set uplink up")
    deployment.wait_until_ready("pi")
    report["after"] = collect_result_nodes(submit_burst())
    report["same_process"] = agent.poll() is None
    with contextlib.closing(
        open_history(deployment.state_directory / HISTORY_FILE_NAME)
    ) as history:
        query = "SELECT id FROM tasks JOIN outcomes ON task = tasks.number ORDER BY id"
        report["recorded"] = [task for (task,) in history.execute(query)]
        (report["attempts_lost"],) = history.execute("SELECT count(lost) FROM attempts").fetchone()
    report["returned"] = sorted(result.task_id for result in results)
    return report


def main(directory, bundle, windows):
    run_shell(f"""
        ip link set lo up
        mount -t tmpfs tmpfs /run
        ip netns add pi
        ip link add name uplink type veth peer name eth0 netns pi
        ip address add {GATEWAY_ADDRESS}/24 dev uplink
        ip link set uplink up
        ip -n pi address add {AGENT_ADDRESS}/24 dev eth0
        ip -n pi link set eth0 up
    """)
    settings = {"listen": f"{GATEWAY_ADDRESS}:7443", "machines": {"press": {"bundle": bundle}}}
    with (
        LocalDeployment(Path(directory), settings) as deployment,
        Client.from_state(deployment.state_directory) as client,
    ):
        print(json.dumps(run_scenario(deployment, client, np.load(windows)[:4])))


if __name__ == "__main__":
    main(*sys.argv[1:])
