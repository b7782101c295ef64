"""Runs the demo's machines as an ordinary plant, with the web console, for `demo --serve`."""

import contextlib
import shutil
import signal
import tempfile
import time
from collections.abc import Generator, Mapping
from concurrent.futures import Future
from pathlib import Path

import numpy as np
from rich.console import Console

from experiments.campaign.report.artifacts import REPORT_FILE_NAME
from experiments.demo.machine_replay import (
    TASK_INTERVAL_S,
    WINDOWS_PER_TASK,
    MachineReplay,
    create_replays,
)
from experiments.testbed.launcher import LocalDeployment
from experiments.testbed.task_generator import TaskGenerator
from fognode.wire.result import Result
from orchestrator.http.server import URL_FILE_NAME
from orchestrator.serving.api_keys import ApiKeyStore, Role

_BACKLOG_TASK_COUNT = 60
"""The replay starts this many tasks in the past, so that the charts are not empty."""


def serve_live_plant(
    task_generators: Mapping[str, TaskGenerator], run_directory: Path, console: Console, seed: int
) -> None:
    """Print the console's address and a new key, and replay data until SIGINT or SIGTERM."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Replaces Ray's handler.
    console.print("\nStarting a plant with the same machines")
    replays = create_replays(task_generators, np.random.default_rng(seed))
    with (
        contextlib.suppress(KeyboardInterrupt),
        start_live_plant(task_generators, run_directory) as deployment,
    ):
        with ApiKeyStore(deployment.state_directory) as key_store:
            key = key_store.create_key("demo", Role.OPERATOR, time.time())
        for index in range(-_BACKLOG_TASK_COUNT, 0):
            submit_tasks(deployment, replays, time.time() + index * TASK_INTERVAL_S)
        console.print(
            f"Console: {(deployment.state_directory / URL_FILE_NAME).read_text()}\n"
            f"Key: {key}\n"
            "The machines replay held-out data, with a simulated sensor error on "
            f"{next(iter(replays))}. Press Ctrl-C to stop.",
            markup=False,
            soft_wrap=True,
        )
        while deployment.serve_process.poll() is None:
            time.sleep(TASK_INTERVAL_S - time.time() % TASK_INTERVAL_S)
            submit_tasks(deployment, replays, time.time())
        raise ChildProcessError(f"serve has stopped: {deployment.read_log('serve')[-2000:]}")


@contextlib.contextmanager
def start_live_plant(
    task_generators: Mapping[str, TaskGenerator], run_directory: Path, agent_count: int = 3
) -> Generator[LocalDeployment]:
    """Yield a ready plant. Its state is temporary, so that `run_directory` gets no key."""
    machines = {
        name: {"bundle": generator.bundle.directory.resolve()}
        for name, generator in task_generators.items()
    }
    with tempfile.TemporaryDirectory(prefix="fogward-") as directory:
        reports_directory = Path(directory, "reports")
        reports_directory.mkdir()
        shutil.copy(run_directory / REPORT_FILE_NAME, reports_directory / "demo.html")
        http_settings = {"listen": "127.0.0.1:0", "reports": reports_directory}
        settings = {"machines": machines, "http": http_settings}
        with LocalDeployment(Path(directory), settings) as deployment:
            for number in range(1, agent_count + 1):
                deployment.start_agent(f"node-{number}", "--allow-chaos")
            deployment.wait_until_ready()
            yield deployment


def submit_tasks(
    deployment: LocalDeployment, replays: Mapping[str, MachineReplay], observed_at: float
) -> list[Future[Result]]:
    """Submit each machine's next task, whose last window ends at `observed_at`."""
    times = observed_at + np.linspace(-TASK_INTERVAL_S, 0, WINDOWS_PER_TASK + 1)[1:]
    return [
        deployment.client.submit_task(
            machine, replay.draw_windows(), observed_at=observed_at, window_observed_at=times
        )
        for machine, replay in replays.items()
    ]
