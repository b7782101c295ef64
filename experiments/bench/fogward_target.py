"""Fogward as a benchmark target: `serve`, agents and a `Client`, with default settings."""

import contextlib
import importlib
import multiprocessing
import os
import tempfile
import time
from collections.abc import Generator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from experiments.bench.load_generator import (
    WARM_UP_FRACTION,
    LoadResult,
    generate_load_with_futures,
)
from experiments.bench.workloads import PreparedWorkload
from experiments.testbed.launcher import LocalDeployment, wait_until
from fognode.malloc_tuning import set_malloc_thresholds
from orchestrator.history.database import open_directory_history
from pipelines.bundle import Bundle
from pipelines.guard.guard import Guard

_POLL_INTERVAL_S = 0.1
"""Polling the gateway more often would use a significant fraction of a core."""
WORKER_COUNT = 2
"""The number of agents, replicas or worker processes. It is the same for every system."""
AGENT_NAMES = tuple(f"agent-{number}" for number in range(1, WORKER_COUNT + 1))


@dataclass(frozen=True)
class FogwardTarget:
    deployment: LocalDeployment
    client: Any
    """A `fogward.Client`. It is imported dynamically, because `fogward` is a higher layer."""

    def run_load(self, prepared: PreparedWorkload, in_flight: int, duration_s: float) -> LoadResult:
        submit = partial(self.client.submit, prepared.workload.name)
        return generate_load_with_futures(submit, LoadResult(prepared, duration_s), in_flight)

    def measure_gateway_cpu_s(self, prepared: PreparedWorkload, duration_s: float) -> float:
        """Return the gateway's CPU time per task at full load, which bounds the plant's
        throughput.
        """
        gateway = wait_until(
            partial(self.deployment.find_actor_process, "GatewayActor"), "the gateway's start"
        )
        initial_cpu_s = sum(gateway.cpu_times()[:2])
        task_count = len(self.run_load(prepared, prepared.workload.in_flight, duration_s).spans)
        return (sum(gateway.cpu_times()[:2]) - initial_cpu_s) / task_count


@contextlib.contextmanager
def start_plant(machines: dict[str, Any]) -> Generator[LocalDeployment]:
    with (
        tempfile.TemporaryDirectory(prefix="fogward-") as directory,
        LocalDeployment(Path(directory), {"machines": machines}) as deployment,
    ):
        yield deployment


@contextlib.contextmanager
def start_fogward(
    workloads: Sequence[PreparedWorkload], agent_names: Sequence[str] = AGENT_NAMES
) -> Generator[FogwardTarget]:
    machines = {
        prepared.workload.name: {"bundle": prepared.bundle_directory} for prepared in workloads
    }
    with (
        start_plant(machines) as deployment,
        start_agents_and_client(deployment, agent_names) as target,
    ):
        yield target


@contextlib.contextmanager
def start_agents_and_client(
    deployment: LocalDeployment, agent_names: Sequence[str] = AGENT_NAMES
) -> Generator[FogwardTarget]:
    for name in agent_names:
        deployment.start_agent(name)
    deployment.wait_until_ready()
    with importlib.import_module("fogward").Client.from_state(deployment.state_directory) as client:
        yield FogwardTarget(deployment, client)


def count_history_rows(deployment: LocalDeployment, from_clause: str) -> int:
    with open_directory_history(deployment.state_directory) as history:
        return int(history.execute(f"SELECT count(*) FROM {from_clause}").fetchone()[0])


def measure_in_process_rate(prepared: PreparedWorkload, duration_s: float) -> float:
    """Return the upper bound in tasks/s: only the guard, on the largest batch that an
    agent gets.
    """
    with ProcessPoolExecutor(WORKER_COUNT, multiprocessing.get_context("spawn")) as pool:
        list(
            pool.map(
                partial(_measure_guard_rate, prepared),
                [duration_s * WARM_UP_FRACTION] * WORKER_COUNT,
            )
        )
        return sum(pool.map(partial(_measure_guard_rate, prepared), [duration_s] * WORKER_COUNT))


def _measure_guard_rate(prepared: PreparedWorkload, duration_s: float) -> float:
    set_malloc_thresholds()  # As an agent does.
    guard, task_count = Guard(Bundle.open(prepared.bundle_directory)), 0
    batch_size = prepared.workload.in_flight // WORKER_COUNT
    tasks = prepared.tasks * (2 + batch_size // len(prepared.tasks))
    start = time.perf_counter()
    while (elapsed_s := time.perf_counter() - start) < duration_s:
        offset = task_count % (len(prepared.tasks) - 1)  # Consecutive batches differ.
        task_count += len(guard.answer(tasks[offset : offset + batch_size]))
    return task_count / elapsed_s


def measure_source_rate(prepared: PreparedWorkload, task_count: int) -> float:
    """Return the tasks/s when each agent reads its own directory source, timed at the gateway."""
    windows_per_task, tasks_per_file = prepared.workload.shape[0], len(prepared.tasks)
    with tempfile.TemporaryDirectory(prefix="fogward-") as temp_directory:
        machines = {}
        for agent in AGENT_NAMES:
            (directory := Path(temp_directory, agent)).mkdir()
            for index in range(task_count // WORKER_COUNT // tasks_per_file + 1):
                np.save(
                    directory / f"{index}.npy", np.concatenate(np.roll(prepared.tasks, index, 0))
                )
            source = {"folder": directory, "agent": agent, "batch": windows_per_task}
            machines[agent] = {"bundle": prepared.bundle_directory, "source": source}
        os.sync()  # Otherwise each commit would wait for these files to be written back.
        with start_plant(machines) as deployment:
            for agent in AGENT_NAMES:
                deployment.start_agent(agent)

            def poll_progress(fraction: float) -> tuple[float, int] | None:
                time.sleep(_POLL_INTERVAL_S)
                completed_count = (
                    sum(sum(machine.window_counts) for machine in deployment.get_status().machines)
                    // windows_per_task
                )
                return (
                    (time.perf_counter(), completed_count)
                    if completed_count >= fraction * task_count
                    else None
                )

            start, end = (
                wait_until(partial(poll_progress, fraction), "the processing of the files")
                for fraction in (0.2, 0.9)
            )
            return (end[1] - start[1]) / (end[0] - start[0])
