"""Measures task latency at a constant arrival rate, before and after one worker becomes slow.

The worker is slowed from outside with SIGSTOP and SIGCONT, which treats every system alike.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Generator
from functools import partial
from typing import NamedTuple

import numpy as np

from experiments.bench import fogward_target
from experiments.bench.baselines import ray_serve
from experiments.bench.load_generator import LoadResult, generate_load_with_futures
from experiments.bench.workloads import PreparedWorkload
from experiments.reproduce.experiment_report import Measurement
from pipelines.reporting.document import Cell, Table

DUTY_CYCLES = {"ten times slower": (0.001, 0.009), "runs 20 ms in 270": (0.02, 0.25)}
"""By fault, how long the worker runs and then is stopped, in seconds."""
TASKS_PER_S, TASK_TIMEOUT_S, SETTLING_S = 100, 1.5, 5.0
_WARM_UP_S, _NORMAL_DURATION_S, _MEASURED_DURATION_S = 2.0, 4.0, 8.0
_MAX_IN_FLIGHT = 256


class SlowdownResult(NamedTuple):
    normal_p99_ms: float
    p99_ms: float
    """Of the tasks that were due at least `SETTLING_S` after the fault began."""
    max_latency_ms: float
    failed_count: int


def measure_fogward(prepared: PreparedWorkload) -> dict[str, SlowdownResult]:
    """Return a result per fault. The slowed agent is the machine's preferred node."""
    name, agent = prepared.workload.name, fogward_target.AGENT_NAMES[0]
    results = {}
    for fault, duty_cycle in DUTY_CYCLES.items():
        with (
            fogward_target.start_plant(
                {name: {"bundle": prepared.bundle_directory, "node": agent}}
            ) as deployment,
            fogward_target.start_agents_and_client(deployment) as system,
        ):
            submit = partial(system.client.submit, name, timeout_s=TASK_TIMEOUT_S)
            results[fault] = _run_trial(
                partial(generate_load_with_futures, submit, in_flight=_MAX_IN_FLIGHT),
                prepared,
                deployment.agent_processes[agent].pid,
                duty_cycle,
            )
    return results


def measure_ray_serve(prepared: PreparedWorkload) -> dict[str, SlowdownResult]:
    """Return a result per fault. The result is empty if Ray Serve is not installed."""
    results = {}
    for fault, duty_cycle in DUTY_CYCLES.items() if ray_serve.is_installed() else ():
        with ray_serve.start_ray_serve([prepared], tuned=True, fast_health_checks=True) as system:
            results[fault] = _run_trial(
                partial(system.generate_load, in_flight=_MAX_IN_FLIGHT, timeout_s=TASK_TIMEOUT_S),
                prepared,
                system.get_replica_pid(),
                duty_cycle,
            )
    return results


def _run_trial(
    generate_load: Callable[[LoadResult], LoadResult],
    prepared: PreparedWorkload,
    pid: int,
    duty_cycle: tuple[float, float],
) -> SlowdownResult:
    def run_load(duration_s: float) -> LoadResult:
        return generate_load(LoadResult(prepared, duration_s, interval_s=1 / TASKS_PER_S))

    normal = run_load(_WARM_UP_S + _NORMAL_DURATION_S)
    with _slow_down_process(pid, *duty_cycle):
        slowed = run_load(SETTLING_S + _MEASURED_DURATION_S)
    return SlowdownResult(
        _compute_p99_ms(normal, _WARM_UP_S),
        _compute_p99_ms(slowed, SETTLING_S),
        1000 * slowed.max_latency_s,
        slowed.failed_count,
    )


def _compute_p99_ms(result: LoadResult, skipped_s: float) -> float:
    start = result.started_at + skipped_s
    latencies = [ended - sent for sent, ended in result.spans if sent >= start]
    return 1000 * float(np.percentile(latencies, 99))


@contextlib.contextmanager
def _slow_down_process(pid: int, run_s: float, stop_s: float) -> Generator[None]:
    stop_event = threading.Event()

    def send_signals() -> None:
        with contextlib.suppress(ProcessLookupError):  # The system may replace the worker.
            while not stop_event.wait(run_s):
                os.kill(pid, signal.SIGSTOP)
                time.sleep(stop_s)
                os.kill(pid, signal.SIGCONT)

    thread = threading.Thread(target=send_signals)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def build_table(
    results: dict[str, SlowdownResult], ray_serve_results: dict[str, SlowdownResult]
) -> Table:
    rows: list[list[Cell]] = [
        [fault, system, *system_results[fault]]
        for fault in results
        for system, system_results in (("Fogward", results), ("Ray Serve", ray_serve_results))
        if system_results
    ]
    settled_p99 = f"p99 after {SETTLING_S:g} s, ms"
    header = "Fault", "System", "Normal p99, ms", settled_p99, "Longest wait, ms", "Failed"
    return Table(f"One slow worker, at {TASKS_PER_S} tasks/s", header, rows, headline=True)


def build_measurements(
    results: dict[str, SlowdownResult], ray_serve_results: dict[str, SlowdownResult]
) -> list[Measurement]:
    rows = []
    for fault, result in results.items():
        peer = ray_serve_results.get(fault)
        rows += [
            Measurement(f"{fault}/{field}", value, getattr(peer, field, None), unit)
            for (field, value), unit in zip(
                result._asdict().items(), ("ms", "ms", "ms", "tasks"), strict=True
            )
        ]
    return rows
