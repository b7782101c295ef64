"""Benchmark cases for the commands that run, inspect and administer a plant."""

import json
import shutil
from functools import partial
from pathlib import Path

from experiments.bench.features.case import BenchmarkCase, BenchmarkContext, InputSizes
from experiments.bench.features.ingestion_cases import measure_task_submission
from experiments.bench.features.shared_plant import (
    AGENT_NAME,
    FIRST_MACHINE,
    MACHINE_COUNTS,
    RESULT_COUNTS,
    get_plant,
)
from experiments.bench.resource_monitor import ResourceUsage
from experiments.bench.synthetic_history import format_task_id
from experiments.testbed.launcher import wait_until
from fognode import window_store
from fognode.wire.state_directory import PeerRole
from pipelines.bundle import MANIFEST_FILE_NAME

_RETAINED_WINDOW_COUNTS = InputSizes("kept windows", 10, 1_000, quick=200)
_PEER_COUNTS = InputSizes("peers", 1, 20, quick=10)


def measure_state_command(
    context: BenchmarkContext, *arguments: object, expected_output: str = ""
) -> ResourceUsage:
    return context.measure_cli(
        *arguments,
        "--state",
        get_plant(context).deployment.state_directory,
        expected_output=expected_output,
    )


def _measure_results_export(
    suffix: str, context: BenchmarkContext, result_count: int
) -> ResourceUsage:
    return measure_state_command(
        context, "results", "--out", f"results{suffix}", expected_output=f"{result_count:,} tasks"
    )


def _measure_report(context: BenchmarkContext, result_count: int) -> ResourceUsage:
    return context.measure_cli(
        "report",
        get_plant(context).deployment.state_directory,
        expected_output=f"of {result_count:,} tasks",
    )


def _measure_backup(context: BenchmarkContext) -> ResourceUsage:
    return measure_state_command(context, "backup", "--out", "backup.zip")


def _measure_restore(context: BenchmarkContext, _: int) -> ResourceUsage:
    context.get_or_create(_measure_backup)
    return context.measure_cli("restore", "backup.zip", "--state", "restored")


def _populate_window_store(context: BenchmarkContext) -> Path:
    """Submit windows, wait until they are stored, and return the state directory."""
    state_directory = get_plant(context).deployment.state_directory
    measure_task_submission(
        context, "client", 1, context.get_input_size(_RETAINED_WINDOW_COUNTS) or 0
    )

    def has_stored_windows() -> bool:
        try:
            return bool(window_store.load_windows(state_directory, FIRST_MACHINE))
        except window_store.NoStoredWindowsError:
            return False

    wait_until(has_stored_windows, "the storage of the windows")
    return state_directory


def _measure_windows_export(context: BenchmarkContext, window_count: int) -> ResourceUsage:
    context.get_or_create(_populate_window_store)
    options = "--windows", "all", "--machine", FIRST_MACHINE, "--out", "kept.npz"
    return measure_state_command(
        context, "results", *options, expected_output=f"{window_count:,} windows"
    )


def measure_deploy(context: BenchmarkContext) -> ResourceUsage:
    """Deploy the same models under a new digest. `deploy` compares them on the stored windows."""
    state_directory, bundle_copy = (
        context.get_or_create(_populate_window_store),
        shutil.copytree(context.trained_bundle, context.directory / "next"),
    )
    manifest = json.loads((bundle_copy / MANIFEST_FILE_NAME).read_text())
    (bundle_copy / MANIFEST_FILE_NAME).write_text(json.dumps(manifest | {"source": "a copy"}))
    plant_file = context.directory / "next.yaml"
    settings = {"state": state_directory, "machines": {FIRST_MACHINE: {"bundle": bundle_copy}}}
    plant_file.write_text(json.dumps(settings, default=str))
    return context.measure_cli(
        "deploy", plant_file, FIRST_MACHINE, included_pids=get_plant(context).pids
    )


def _create_join_tokens(context: BenchmarkContext) -> list[str]:
    names = (f"peer-{number}" for number in range(context.get_input_size(_PEER_COUNTS) or 0))
    return [get_plant(context).deployment.create_token(name, PeerRole.CLIENT) for name in names]


def _measure_peer_command(context: BenchmarkContext, *arguments: object) -> ResourceUsage:
    context.get_or_create(_create_join_tokens)
    return measure_state_command(context, *arguments)


def _measure_join(context: BenchmarkContext, _: int) -> ResourceUsage:
    return context.measure_cli(
        "join", context.get_or_create(_create_join_tokens)[0], "--state", "joined"
    )


def _measure_inject(context: BenchmarkContext, _: int) -> ResourceUsage:
    return measure_state_command(
        context, "inject", "sensor_failure", "--machine", FIRST_MACHINE, "--for", 1
    )


CASES_BEFORE_TRAFFIC = (
    BenchmarkCase(
        "serve", lambda context, _: get_plant(context).serve_startup_usage, MACHINE_COUNTS
    ),
    BenchmarkCase(
        "agent", lambda context, _: get_plant(context).agent_startup_usage, MACHINE_COUNTS
    ),
    BenchmarkCase(
        "status",
        lambda context, _: measure_state_command(context, "status", expected_output=FIRST_MACHINE),
        RESULT_COUNTS,
    ),
    BenchmarkCase(
        "explain",
        lambda context, _: measure_state_command(context, "explain", format_task_id(1)),
        RESULT_COUNTS,
    ),
    BenchmarkCase("results/csv", partial(_measure_results_export, ".csv"), RESULT_COUNTS),
    BenchmarkCase("results/jsonl", partial(_measure_results_export, ".jsonl"), RESULT_COUNTS),
    BenchmarkCase("report/state", _measure_report, RESULT_COUNTS),
    BenchmarkCase(
        "backup", lambda context, _: context.get_or_create(_measure_backup), RESULT_COUNTS
    ),
    BenchmarkCase("restore", _measure_restore, RESULT_COUNTS),
    BenchmarkCase("results/windows", _measure_windows_export, _RETAINED_WINDOW_COUNTS),
    BenchmarkCase(
        "deploy", lambda context, _: context.get_or_create(measure_deploy), _RETAINED_WINDOW_COUNTS
    ),
)
"""These cases depend on the exact number of results and stored windows, so they run first."""
CASES_AFTER_TRAFFIC = (
    BenchmarkCase(
        "token",
        lambda context, _: _measure_peer_command(context, "token", "--name", "late"),
        _PEER_COUNTS,
    ),
    BenchmarkCase("join", _measure_join, _PEER_COUNTS),
    BenchmarkCase(
        "revoke",
        lambda context, _: _measure_peer_command(context, "revoke", "peer-0"),
        _PEER_COUNTS,
    ),
    BenchmarkCase("inject", _measure_inject, MACHINE_COUNTS),
    BenchmarkCase(
        "drain",
        lambda context, _: measure_state_command(context, "drain", AGENT_NAME),
        MACHINE_COUNTS,
    ),
)
