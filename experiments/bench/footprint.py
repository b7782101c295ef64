"""Measures an agent's memory, start-up time, idle CPU usage and installed size."""

import importlib.metadata
import statistics
import subprocess
import time
import timeit
from pathlib import Path

import psutil
from packaging.requirements import Requirement

from experiments.bench import fogward_target
from experiments.bench.workloads import WORKLOADS, PreparedWorkload, prepare_workload
from experiments.reproduce.experiment_report import (
    ExperimentReport,
    Measurement,
    RunOptions,
    build_results_table,
)
from experiments.testbed.launcher import FOGWARD_COMMAND, stop_process, wait_until
from fognode.malloc_tuning import TRIM_INTERVAL_S
from pipelines.reporting.document import Section

_AGENT = fogward_target.AGENT_NAMES[0]
_BYTES_PER_MB = 1e6


def run_benchmark(options: RunOptions) -> ExperimentReport:
    rows = []
    for workload in WORKLOADS:
        rows += _measure_agent(
            prepare_workload(workload, options.output_directory), 2.0 if options.quick else 6.0
        )
        options.report_progress(f"measured an agent with the {workload.name} bundle")
    help_command = [*FOGWARD_COMMAND, "--help"]
    help_times_s = timeit.repeat(
        lambda: subprocess.run(help_command, check=True, stdout=subprocess.DEVNULL),
        repeat=7,
        number=1,
    )
    rows += [
        Measurement("installed", _compute_installed_bytes("fogward") / _BYTES_PER_MB, None, "MB"),
        Measurement("help", statistics.median(help_times_s), None, "s"),
    ]
    section = Section("Footprint", [build_results_table("An agent", rows)])
    summary = (
        "Resident memory counts the pages of shared libraries, and private memory does not. "
        "The data is simulated."
    )
    return ExperimentReport("Footprint", [summary], rows, [section], ())


def _measure_agent(prepared: PreparedWorkload, duration_s: float) -> list[Measurement]:
    """Measure an agent that has already joined and has cached its one bundle."""
    with fogward_target.start_fogward([prepared], [_AGENT]) as system:
        deployment, startup_times_s = system.deployment, []

        def get_agent_state() -> str:
            return next(node.state for node in deployment.get_status().nodes if node.name == _AGENT)

        for _ in range(3):
            stop_process(deployment.agent_processes[_AGENT])
            wait_until(lambda: get_agent_state() == "gone", "the agent's disconnection")
            started_at = time.perf_counter()
            agent = psutil.Process(deployment.start_agent(_AGENT).pid)
            wait_until(lambda: get_agent_state() == "ready", "the agent's start")
            startup_times_s.append(time.perf_counter() - started_at)
        deployment.wait_until_ready()
        if system.client.predict(prepared.workload.name, prepared.tasks[0]).node != _AGENT:
            raise RuntimeError(f"the task did not run on {_AGENT}")
        time.sleep(TRIM_INTERVAL_S)
        idle_percent, idle_memory = agent.cpu_percent(duration_s), agent.memory_full_info()
        system.run_load(prepared, prepared.workload.in_flight, duration_s / 2).check_predictions()
        values = (
            ("ready", statistics.median(startup_times_s), "s"),
            ("idle_cpu", idle_percent, "%"),
            ("resident", idle_memory.rss / _BYTES_PER_MB, "MB"),
            ("private", idle_memory.uss / _BYTES_PER_MB, "MB"),
            ("peak_resident_under_load", read_peak_rss_bytes(agent.pid) / _BYTES_PER_MB, "MB"),
        )
    return [
        Measurement(f"{prepared.workload.name}/{name}", value, None, unit)
        for name, value, unit in values
    ]


def read_peak_rss_bytes(pid: int) -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])


def _compute_installed_bytes(distribution_name: str) -> int:
    """Return the size of the distribution and its transitive dependencies, without extras."""
    pending_names = [distribution_name]
    file_sizes: dict[Path, int] = {}
    while pending_names:
        distribution = importlib.metadata.distribution(pending_names.pop())
        paths = (Path(str(file.locate())) for file in distribution.files or ())
        file_sizes |= {path: path.stat().st_size for path in paths if path.is_file()}
        requirements = map(Requirement, distribution.requires or ())
        pending_names += [
            requirement.name
            for requirement in requirements
            if not requirement.marker or requirement.marker.evaluate({"extra": ""})
        ]
    return sum(file_sizes.values())
