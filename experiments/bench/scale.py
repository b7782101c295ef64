"""Measures small-task throughput with 1 to 200 agents, and a plant with a very long history."""

import contextlib
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Generator, Iterator
from pathlib import Path

from experiments.bench import fogward_target
from experiments.bench.resource_monitor import ResourceMonitor, measure_command
from experiments.bench.synthetic_history import RESULTS_PER_ALERT, format_task_id, write_history
from experiments.bench.workloads import SMALL, PreparedWorkload, prepare_workload
from experiments.reproduce.experiment_report import (
    ExperimentReport,
    Measurement,
    RunOptions,
    build_results_table,
)
from experiments.testbed.launcher import (
    FOGWARD_COMMAND,
    RUN_MODULE_COMMAND,
    LocalDeployment,
    stop_process,
)
from orchestrator.history.database import HISTORY_FILE_NAME
from orchestrator.serving.peer_registry import PeerRegistry
from pipelines.reporting.document import Section

AGENT_COUNTS = (1, 2, 5, 50, 200)
_WINDOWS_PER_RESULT = 4


def run_benchmark(options: RunOptions) -> ExperimentReport:
    prepared = prepare_workload(SMALL, options.output_directory)
    duration_s = 2.0 if options.quick else 4.0
    rates: dict[int, list[float]] = defaultdict(list)
    with fogward_target.start_fogward([prepared], fogward_target.AGENT_NAMES[:1]) as system:
        for agent_count in AGENT_COUNTS * (1 if options.quick else 3):
            with _start_agents(system.deployment, agent_count):
                result = system.run_load(prepared, SMALL.in_flight, duration_s)
            result.check_predictions()
            rates[agent_count].append(result.tasks_per_s)
            options.report_progress(f"{agent_count} agents: {result.tasks_per_s:,.0f} tasks/s")
        rows = [
            Measurement(f"agents/{agent_count}", statistics.median(round_rates), None, "tasks/s")
            for agent_count, round_rates in rates.items()
        ]
        eviction_count = fogward_target.count_history_rows(
            system.deployment, "node_states WHERE state = 'silent'"
        )
        rows.append(Measurement("false_evictions", eviction_count, None, "evictions"))
    rows += _measure_long_history(prepared, 10**5 if options.quick else 10**7, duration_s, options)
    table = build_results_table("Scale", rows)
    summary = (
        f"All but {fogward_target.WORKER_COUNT} of the agents are simulated, and all run on this "
        "host. The long history is generated, with an alarm and an incident every "
        f"{RESULTS_PER_ALERT:,} results. The data is simulated."
    )
    return ExperimentReport(
        "Scale", [summary], rows, [Section("Medians of the rounds", [table])], ()
    )


@contextlib.contextmanager
def _start_agents(deployment: LocalDeployment, agent_count: int) -> Generator[None]:
    """Run `agent_count` agents in total until the context exits. The first is already running."""
    process_count = fogward_target.WORKER_COUNT
    simulated_names = [f"peer-{index}" for index in range(process_count, agent_count)]
    with contextlib.ExitStack() as stack:
        for name in fogward_target.AGENT_NAMES[1:agent_count]:
            stack.callback(stop_process, deployment.start_agent(name))
        for offset in range(min(process_count, len(simulated_names))):
            command = [
                *RUN_MODULE_COMMAND,
                "experiments.bench.simulated_agents",
                str(deployment.state_directory),
                *simulated_names[offset::process_count],
            ]
            stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))
        deployment.wait_until_ready(*fogward_target.AGENT_NAMES[:agent_count], *simulated_names)
        yield
    # Otherwise the gateway would keep tracking them as missing nodes.
    with PeerRegistry(deployment.state_directory) as registry:
        for name in simulated_names:
            registry.revoke_peer(name)


def _measure_long_history(
    prepared: PreparedWorkload, result_count: int, duration_s: float, options: RunOptions
) -> list[Measurement]:
    """Start a plant on a history of `result_count` results, and time commands and tasks on it."""
    with (
        tempfile.TemporaryDirectory(prefix="fogward-") as directory,
        contextlib.ExitStack() as stack,
    ):
        deployment = LocalDeployment(
            Path(directory), {"machines": {SMALL.name: {"bundle": prepared.bundle_directory}}}
        )
        write_history(
            deployment.state_directory, [SMALL.name], result_count, _WINDOWS_PER_RESULT, time.time()
        )
        options.report_progress(f"wrote a history of {result_count:,} results")
        rows = [
            Measurement("history/results", result_count, None, "results"),
            Measurement(
                "history/size",
                (deployment.state_directory / HISTORY_FILE_NAME).stat().st_size / 1e6,
                None,
                "MB",
            ),
        ]
        with ResourceMonitor() as monitor:
            stack.enter_context(deployment)
        rows.append(Measurement("history/serve_ready", monitor.usage.wall_s, None, "s"))
        rows += _measure_history_commands(deployment, options)
        with fogward_target.start_agents_and_client(deployment) as system:
            result = system.run_load(prepared, SMALL.in_flight, duration_s)
        result.check_predictions()
        return [*rows, Measurement("history/rate", result.tasks_per_s, None, "tasks/s")]


def _measure_history_commands(
    deployment: LocalDeployment, options: RunOptions
) -> Iterator[Measurement]:
    state_option, since_option = ("--state", deployment.state_directory), ("--since", "1h")
    for name, round_count, arguments in (
        ("status", 3, ("status", *state_option)),
        ("explain", 3, ("explain", format_task_id(1), *state_option)),
        (
            "results_of_an_hour",
            1,
            ("results", *state_option, *since_option, "--out", "results.csv"),
        ),
        ("report_of_an_hour", 1, ("report", deployment.state_directory, *since_option)),
        ("report_of_all", 1, ("report", deployment.state_directory)),
        ("backup", 1, ("backup", *state_option, "--out", "backup.zip")),
    ):
        usages = [
            measure_command([*FOGWARD_COMMAND, *arguments], cwd=deployment.directory)
            for _ in range(round_count)
        ]
        wall_s = statistics.median(usage.wall_s for usage in usages)
        options.report_progress(f"{name}: {wall_s:.2f} s, {usages[0].cpu_s:.2f} s of CPU")
        yield Measurement(f"history/{name}", wall_s, None, "s")
        yield Measurement(
            f"history/{name}_memory", max(usage.peak_mb for usage in usages), None, "MB"
        )
