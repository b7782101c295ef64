"""Benchmark cases for each way of sending data to a plant. They count the plant's processes too."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
from paho.mqtt import publish

from experiments.bench.features import synthetic_data
from experiments.bench.features.case import BenchmarkCase, BenchmarkContext, InputSizes
from experiments.bench.features.shared_plant import (
    DIRECTORY_MACHINE,
    FIRST_MACHINE,
    MQTT_MACHINE,
    get_plant,
)
from experiments.bench.resource_monitor import ResourceMonitor, ResourceUsage, measure_command
from experiments.testbed.launcher import RUN_MODULE_COMMAND, wait_until

_WINDOWS_PER_TASK = 10
_WINDOWS_PER_BATCH = 40
"""A source's default batch size. The source would wait for more data after a partial batch."""


def measure_task_submission(
    context: BenchmarkContext, interface: str, task_count: int, windows_per_task: int
) -> ResourceUsage:
    """Measure a separate client process that cycles through at most 100 distinct tasks."""
    plant, tasks_path = get_plant(context), context.directory / "tasks.npy"
    np.save(
        tasks_path,
        np.split(
            synthetic_data.simulate_windows(min(task_count, 100) * windows_per_task),
            min(task_count, 100),
        ),
    )
    command = [
        *RUN_MODULE_COMMAND,
        "experiments.bench.features.client_program",
        interface,
        plant.deployment.state_directory,
        FIRST_MACHINE,
        tasks_path,
        task_count,
    ]
    return measure_command(
        command,
        expected_output=f"{task_count * windows_per_task} predictions",
        included_pids=plant.pids,
    )


def _measure_ingestion(
    context: BenchmarkContext, machine: str, window_count: int, send_data: Callable[[], object]
) -> ResourceUsage:
    plant = get_plant(context)

    def count_windows() -> int:
        machines = plant.deployment.get_status().machines
        return sum(next(status for status in machines if status.name == machine).window_counts)

    expected_count = count_windows() + window_count
    with ResourceMonitor(plant.pids) as monitor:
        send_data()
        wait_until(
            lambda: count_windows() >= expected_count, f"the processing of {window_count:,} windows"
        )
    return monitor.usage


def _measure_directory_source(context: BenchmarkContext, file_count: int) -> ResourceUsage:
    """All files appear at once, as when a network share is reconnected."""
    rows_per_file, export_directory = (
        _WINDOWS_PER_BATCH * synthetic_data.STEPS,
        context.directory / "exports",
    )
    frame = synthetic_data.simulate_table(file_count * rows_per_file).drop(columns="fault")
    export_directory.mkdir()
    for index in range(file_count):
        synthetic_data.write_csv(
            frame.iloc[index * rows_per_file : (index + 1) * rows_per_file],
            export_directory / f"{index}.csv",
        )
    source_directory, window_count = (
        get_plant(context).source_directory,
        file_count * _WINDOWS_PER_BATCH,
    )
    return _measure_ingestion(
        context,
        DIRECTORY_MACHINE,
        window_count,
        lambda: export_directory.rename(source_directory / export_directory.name),
    )


def _measure_log_append(context: BenchmarkContext, row_count: int) -> ResourceUsage:
    """Measure one batch that is appended to a log of `row_count` rows: 30 days at the most."""
    appended_count = _WINDOWS_PER_BATCH * synthetic_data.STEPS
    frame = synthetic_data.simulate_table(row_count + appended_count).drop(columns="fault")
    frame["timestamp"] += np.timedelta64(365, "D")  # After the files of the other case.
    log_path = synthetic_data.write_csv(frame.iloc[:row_count], context.directory / "log.csv")
    rows_path = synthetic_data.write_csv(frame.iloc[row_count:], context.directory / "rows.csv")
    watched_path = get_plant(context).source_directory / log_path.name
    window_count = row_count // synthetic_data.STEPS
    _measure_ingestion(
        context, DIRECTORY_MACHINE, window_count, lambda: log_path.rename(watched_path)
    )

    def append_rows() -> None:
        with watched_path.open("ab") as file:
            file.write(rows_path.read_bytes().partition(b"\n")[2])

    return _measure_ingestion(context, DIRECTORY_MACHINE, _WINDOWS_PER_BATCH, append_rows)


def _measure_mqtt_source(context: BenchmarkContext, row_count: int) -> ResourceUsage:
    """Publish one row per message at QoS 1. The broker and the publisher are not measured."""
    if not (port := get_plant(context).broker_port):
        raise FileNotFoundError("this case needs an MQTT broker: install mosquitto")
    records = synthetic_data.simulate_table(row_count).drop(columns="fault").to_dict("records")
    messages: list[Any] = [
        (MQTT_MACHINE, json.dumps(record, default=str), 1, False) for record in records
    ]
    return _measure_ingestion(
        context,
        MQTT_MACHINE,
        row_count // synthetic_data.STEPS,
        lambda: publish.multiple(messages, "127.0.0.1", port),
    )


CASES = (
    BenchmarkCase(
        "Client/many tasks",
        lambda context, tasks: measure_task_submission(context, "client", tasks, _WINDOWS_PER_TASK),
        InputSizes("tasks", 1, 500, quick=100),
    ),
    BenchmarkCase(
        "Client/one task",
        lambda context, windows: measure_task_submission(context, "client", 1, windows),
        InputSizes("windows", 1, 1_000, quick=200),
    ),
    BenchmarkCase(
        "Open Inference Protocol",
        lambda context, requests: measure_task_submission(
            context, "open_inference", requests, _WINDOWS_PER_TASK
        ),
        InputSizes("requests", 1, 200, quick=50),
    ),
    BenchmarkCase("watched folder", _measure_directory_source, InputSizes("files", 1, 30, quick=5)),
    BenchmarkCase(
        "growing log", _measure_log_append, InputSizes("rows", None, 259_200, quick=4_800)
    ),
    BenchmarkCase("MQTT", _measure_mqtt_source, InputSizes("messages", None, 4_800, quick=2_400)),
)
