"""The plant that a context's cases share. Its machine count and history size scale together."""

import getpass
import os
import shutil
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from experiments.bench.baselines import find_free_port
from experiments.bench.features.case import BenchmarkContext, InputSizes
from experiments.bench.resource_monitor import ResourceMonitor, ResourceUsage
from experiments.bench.synthetic_history import write_history
from experiments.testbed.launcher import LocalDeployment, stop_process, wait_until

MACHINE_COUNTS = InputSizes("machines", 1, 5)
RESULT_COUNTS = InputSizes("results", 100, 30_000, quick=5_000)
WINDOWS_PER_RESULT = 10
AGENT_NAME = "agent-1"
FIRST_MACHINE, DIRECTORY_MACHINE, MQTT_MACHINE = "press-1", "watched", "subscribed"


@dataclass(frozen=True)
class BenchmarkPlant:
    """Has `MACHINE_COUNTS` machines, plus one with a directory source and one with an MQTT
    source.
    """

    deployment: LocalDeployment
    source_directory: Path
    broker_port: int | None
    """None if mosquitto is not installed."""
    serve_startup_usage: ResourceUsage
    agent_startup_usage: ResourceUsage
    """Measured from the start of the process until it is ready, as is `serve_startup_usage`."""

    @property
    def pids(self) -> tuple[int, int]:
        return self.deployment.serve_process.pid, self.deployment.agent_processes[AGENT_NAME].pid


def get_plant(context: BenchmarkContext) -> BenchmarkPlant:
    return context.get_or_create(_start_plant)


def _start_plant(context: BenchmarkContext) -> BenchmarkPlant:
    names = [f"press-{number + 1}" for number in range(context.get_input_size(MACHINE_COUNTS) or 0)]
    machines: dict[str, dict[str, Any]] = {
        name: {"bundle": context.trained_bundle} for name in names
    }
    (source_directory := context.directory / "inbox").mkdir(exist_ok=True)
    sources: dict[str, dict[str, Any]] = {DIRECTORY_MACHINE: {"folder": source_directory}}
    if port := _start_broker(context):
        sources[MQTT_MACHINE] = {"mqtt": {"url": f"mqtt://127.0.0.1:{port}", "topic": MQTT_MACHINE}}
    for name, source in sources.items():
        machines[name] = {
            "bundle": context.trained_bundle,
            "source": source | {"agent": AGENT_NAME},
        }
    deployment = LocalDeployment(context.directory / "plant", {"machines": machines})
    write_history(
        deployment.state_directory,
        names,
        context.get_input_size(RESULT_COUNTS) or 0,
        WINDOWS_PER_RESULT,
        time.time(),
    )
    with ResourceMonitor() as serve_monitor:
        context.exit_stack.enter_context(deployment)
    deployment.wait_until_ready()
    with ResourceMonitor() as agent_monitor:
        deployment.start_agent(AGENT_NAME, "--allow-chaos")
        deployment.wait_until_ready()
    return BenchmarkPlant(
        deployment, source_directory, port, serve_monitor.usage, agent_monitor.usage
    )


def _start_broker(context: BenchmarkContext) -> int | None:
    if not (program := shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")):
        return None
    port, config_path = find_free_port(), context.directory / "mosquitto.conf"
    config_path.write_text(
        f"user {getpass.getuser()}\nmax_queued_messages 0\nset_tcp_nodelay true\n"
        f"log_dest none\nlistener {port} 127.0.0.1\nallow_anonymous true\n"
    )
    context.exit_stack.callback(stop_process, subprocess.Popen([program, "-c", config_path]))

    def is_listening() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_until(is_listening, "the broker's start")
    return port
