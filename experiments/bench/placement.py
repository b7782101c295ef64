"""Measures a plant whose bundles exceed an agent's memory budget: start-up, memory and failover."""

import contextlib
import itertools
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import psutil

from experiments.bench.footprint import read_peak_rss_bytes
from experiments.bench.workloads import PreparedWorkload, Workload, prepare_workload
from experiments.reproduce.experiment_report import (
    ExperimentReport,
    Measurement,
    RunOptions,
    build_results_table,
)
from experiments.testbed.launcher import WAIT_TIMEOUT_S, LocalDeployment
from fognode.wire.result import Result
from orchestrator.core.dispatch import CLOUD_NODE
from pipelines.bundle import MANIFEST_FILE_NAME
from pipelines.reporting.document import Section

WORKLOAD = Workload("placement", (32, 10, 64), "CNN", 3, 1)
"""Its bundle has the pipeline count and about the size of one from `fogward train`."""
MACHINE_COUNT, AGENT_COUNT = 500, 10
_QUICK_MACHINE_COUNT, _QUICK_AGENT_COUNT = 100, 3
_TASK_WINDOW_COUNT = 4
_TASKS_PER_S = 50.0
_BYTES_PER_MB = 1e6


def run_benchmark(options: RunOptions) -> ExperimentReport:
    prepared = prepare_workload(WORKLOAD, options.output_directory)
    machine_count = _QUICK_MACHINE_COUNT if options.quick else MACHINE_COUNT
    agent_count = _QUICK_AGENT_COUNT if options.quick else AGENT_COUNT
    with tempfile.TemporaryDirectory(prefix="fogward-") as directory:
        template = shutil.copytree(prepared.bundle_directory, Path(directory, "template"))
        machines = {
            f"machine-{index}": {"bundle": copy_with_new_digest(template, path, os.link)}
            for index in range(machine_count)
            for path in [Path(directory, "bundles", str(index))]
        }
        deployment = LocalDeployment(Path(directory), {"machines": machines})
        rows = _measure_plant(deployment, prepared, list(machines), agent_count, options)
    summary = (
        f"{machine_count} machines and {agent_count} agents run on this host, from empty state "
        "directories. Each machine has a hard-linked copy of one bundle with its own digest, "
        "which is validated, archived, transferred and loaded separately. The data is simulated."
    )
    section = Section("A large plant", [build_results_table("Bundle placement", rows)])
    return ExperimentReport("Bundle placement", [summary], rows, [section], ())


def copy_with_new_digest(
    bundle_directory: Path,
    output_directory: Path,
    copy_file: Callable[[str, str], object] = shutil.copy2,
) -> Path:
    """Copy a bundle, with the name of `output_directory` as its manifest's `source`."""
    shutil.copytree(bundle_directory, output_directory, copy_function=copy_file)
    manifest_path = output_directory / MANIFEST_FILE_NAME
    manifest = json.loads(manifest_path.read_bytes()) | {"source": output_directory.name}
    manifest_path.unlink()  # It may be a hard link.
    manifest_path.write_text(json.dumps(manifest))
    return output_directory


def _measure_plant(
    deployment: LocalDeployment,
    prepared: PreparedWorkload,
    machines: list[str],
    agent_count: int,
    options: RunOptions,
) -> list[Measurement]:
    rows = []

    def add_row(name: str, value: float, unit: str) -> None:
        rows.append(Measurement(name, value, None, unit))
        options.report_progress(f"{name}: {value:,.2f} {unit}")

    started_at = time.perf_counter()
    with deployment:
        add_row("start/serve_ready", time.perf_counter() - started_at, "s")
        agents = [deployment.start_agent(f"agent-{index}") for index in range(agent_count)]
        first_round = _TaskRound(deployment, prepared)
        for machine in machines:
            first_round.submit_task(machine, WAIT_TIMEOUT_S)
        first_round.wait_for_results()
        add_row("start/every_machine_answered", time.perf_counter() - started_at, "s")
        add_row("start/failed_tasks", first_round.error_count, "tasks")
        deployment.wait_until_ready()
        for name in ("replicating", "steady", "failover"):
            task_round = _TaskRound(deployment, prepared)
            for index, machine in enumerate(machines):
                task_round.submit_task(machine)
                if name == "failover" and index == len(machines) // 10:
                    killed_agent_bytes = read_peak_rss_bytes(agents[0].pid)
                    agents[0].kill()
                time.sleep(1 / _TASKS_PER_S)
            task_round.wait_for_results()
            add_row(f"{name}/failed_tasks", task_round.error_count, "tasks")
            add_row(f"{name}/cloud_tasks", task_round.cloud_count, "tasks")
            add_row(f"{name}/median_latency", float(np.median(task_round.latencies_s)), "s")
            add_row(f"{name}/max_latency", max(task_round.latencies_s), "s")
        peak_bytes = max(killed_agent_bytes, *(read_peak_rss_bytes(a.pid) for a in agents[1:]))
        add_row("memory/agent_peak_resident", peak_bytes / _BYTES_PER_MB, "MB")
        serve = psutil.Process(deployment.serve_process.pid)
        add_row("memory/serve_peak_resident", read_peak_rss_bytes(serve.pid) / _BYTES_PER_MB, "MB")
        add_row("memory/serve_with_ray_proportional", _sum_pss_bytes(serve) / _BYTES_PER_MB, "MB")
    return rows


class _TaskRound:
    """Submits tasks, and checks their classes against those of the in-process guard."""

    def __init__(self, deployment: LocalDeployment, prepared: PreparedWorkload) -> None:
        self._client = deployment.client
        self._windows = prepared.tasks[0][:_TASK_WINDOW_COUNT]
        self._expected_classes = prepared.expected_classes[0][:_TASK_WINDOW_COUNT]
        self._futures: list[Future[Result]] = []
        self.latencies_s: list[float] = []
        self.error_count = self.cloud_count = 0

    def submit_task(self, machine: str, timeout_s: float = 30.0) -> None:
        submitted_at = time.perf_counter()
        future = self._client.submit_task(machine, self._windows, timeout_s=timeout_s)
        future.add_done_callback(
            lambda _: self.latencies_s.append(time.perf_counter() - submitted_at)
        )
        self._futures.append(future)

    def wait_for_results(self) -> None:
        for future in self._futures:
            if future.exception():
                self.error_count += 1
                continue
            result = future.result()
            self.cloud_count += result.node == CLOUD_NODE
            if not np.array_equal(result.classes, self._expected_classes):
                raise RuntimeError(f"{result.node} predicted other classes than the guard")


def _sum_pss_bytes(process: psutil.Process) -> int:
    """Return the memory of a process tree, in which a shared page counts once."""
    total_bytes = 0
    for member in itertools.chain([process], process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total_bytes += member.memory_full_info().pss
    return total_bytes
