"""Measures task latency under load when a worker fails or slows, in Fogward and Ray Serve."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Generator
from dataclasses import replace

from experiments.bench import fogward_target, slow_worker
from experiments.bench.baselines import INSTALL_HINT, ray_serve
from experiments.bench.load_generator import BenchmarkTarget, LoadResult
from experiments.bench.workloads import MEDIUM, SMALL, WORKLOADS, PreparedWorkload, prepare_workload
from experiments.reproduce.experiment_report import ExperimentReport, Measurement, RunOptions
from experiments.testbed.launcher import LocalDeployment
from experiments.testbed.network_proxy import ShapingProxy, run_shaping_proxies
from fognode.wire.state_directory import get_address_path
from pipelines.reporting.document import Cell, Section, Table

_INJECTION_DELAY_S, _TRIAL_DURATION_S = 0.8, 2.2
_BUSY_PROCESSES_PER_CORE = 4
_MAX_TRIAL_ATTEMPTS = 10
_MAX_RAY_SERVE_TRIALS = 2
"""Each needs a new cluster."""
_TARGET_AGENT = fogward_target.AGENT_NAMES[0]
_SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}


def run_benchmark(options: RunOptions) -> ExperimentReport:
    workloads = [prepare_workload(workload, options.output_directory) for workload in WORKLOADS]
    trial_count = 1 if options.quick else 5
    fogward_trials: dict[tuple[str, str], list[LoadResult]] = {}
    with fogward_target.start_fogward(workloads, fogward_target.AGENT_NAMES[1:]) as system:
        deployment = system.deployment
        with run_shaping_proxies(deployment.address, [_TARGET_AGENT]) as proxies:
            for fault in ("kill", "freeze", "dark"):
                # Only "dark" uses the proxy, which adds latency and limits the link to 100 Mbit/s.
                _restart_target_agent(
                    deployment,
                    proxies[_TARGET_AGENT].address if fault == "dark" else deployment.address,
                )
                for prepared in workloads:
                    results = [
                        _run_fogward_trial(system, prepared, fault, proxies[_TARGET_AGENT])
                        for _ in range(trial_count)
                    ]
                    fogward_trials[fault, prepared.workload.name] = results
                    options.report_progress(
                        f"{fault}, {prepared.workload.name}: {_get_max_latency_s(results):.2f} s"
                    )
        _restart_target_agent(deployment, deployment.address)
        lost_attempt_count = _count_lost_attempts_under_cpu_load(
            system, workloads, 2.0 * trial_count
        )
    ray_serve_trials = measure_ray_serve(
        workloads[0], min(trial_count, _MAX_RAY_SERVE_TRIALS), options.report_progress
    )
    report = build_report(fogward_trials, ray_serve_trials, lost_attempt_count)
    medium = workloads[WORKLOADS.index(MEDIUM)]
    options.report_progress("one slow worker")
    slowdown_results = slow_worker.measure_fogward(medium), slow_worker.measure_ray_serve(medium)
    return replace(
        report,
        measurements=[*report.measurements, *slow_worker.build_measurements(*slowdown_results)],
        sections=[
            *report.sections,
            Section("A slow worker", [slow_worker.build_table(*slowdown_results)]),
        ],
    )


def measure_ray_serve(
    prepared: PreparedWorkload, trial_count: int, report_progress: Callable[[str], None]
) -> dict[str, list[LoadResult]]:
    """Return Ray Serve's trials by fault name. The result is empty if it is not installed."""
    if not ray_serve.is_installed():
        return {}
    trials = {}
    for fault, signal_number in _SIGNALS.items():
        trials[fault] = [_run_ray_serve_trial(prepared, signal_number) for _ in range(trial_count)]
        report_progress(f"Ray Serve, {fault}: {_get_max_latency_s(trials[fault]):.2f} s")
    return trials


def _restart_target_agent(deployment: LocalDeployment, address: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        get_address_path(deployment.directory / _TARGET_AGENT).write_text(address)
    deployment.start_agent(_TARGET_AGENT, address=address)


def _run_with_failure(
    system: BenchmarkTarget, prepared: PreparedWorkload, inject_failure: Callable[[], None]
) -> LoadResult:
    threading.Timer(_INJECTION_DELAY_S, inject_failure).start()
    return system.run_load(prepared, prepared.workload.in_flight, _TRIAL_DURATION_S)


def _run_fogward_trial(
    system: fogward_target.FogwardTarget,
    prepared: PreparedWorkload,
    failure_name: str,
    proxy: ShapingProxy,
) -> LoadResult:
    """Run one trial. Repeat it if no attempt was lost, because the failure then hit no task."""
    deployment = system.deployment

    def inject_failure() -> None:
        if failure_name == "dark":
            proxy.blackhole_traffic(60)
        else:
            deployment.agent_processes[_TARGET_AGENT].send_signal(_SIGNALS[failure_name])

    for _ in range(_MAX_TRIAL_ATTEMPTS):
        deployment.wait_until_ready()
        initial_lost_count = _count_lost_attempts(deployment)
        result = _run_with_failure(system, prepared, inject_failure)
        proxy.blackhole_traffic(0)
        deployment.agent_processes[_TARGET_AGENT].send_signal(signal.SIGCONT)
        if failure_name == "kill":
            deployment.start_agent(_TARGET_AGENT)
        if _count_lost_attempts(deployment) > initial_lost_count:
            return result
    raise RuntimeError(
        f"the fault {failure_name!r} affected no task in {_MAX_TRIAL_ATTEMPTS} trials"
    )


def _count_lost_attempts(deployment: LocalDeployment) -> int:
    return fogward_target.count_history_rows(deployment, "attempts WHERE lost IS NOT NULL")


def _run_ray_serve_trial(prepared: PreparedWorkload, signal_number: signal.Signals) -> LoadResult:
    with ray_serve.start_ray_serve([prepared], tuned=True, fast_health_checks=True) as system:
        replica_pid = system.get_replica_pid()
        result = _run_with_failure(system, prepared, lambda: os.kill(replica_pid, signal_number))
        with contextlib.suppress(ProcessLookupError):
            os.kill(replica_pid, signal.SIGCONT)
        return result


def _count_lost_attempts_under_cpu_load(
    system: fogward_target.FogwardTarget, workloads: list[PreparedWorkload], duration_s: float
) -> int:
    """Return the number of attempts lost, with no failure, while busy loops saturate the CPUs."""
    system.deployment.wait_until_ready()
    initial_lost_count = _count_lost_attempts(system.deployment)
    with _saturate_cpus(len(workloads) * duration_s + 30):
        for prepared in workloads:
            system.run_load(prepared, prepared.workload.in_flight, duration_s).check_predictions()
    return _count_lost_attempts(system.deployment) - initial_lost_count


@contextlib.contextmanager
def _saturate_cpus(timeout_s: float) -> Generator[None]:
    busy_loop = f"import signal\nsignal.alarm({int(timeout_s)})\nwhile True: pass"
    with contextlib.ExitStack() as stack:
        for _ in range(_BUSY_PROCESSES_PER_CORE * (os.cpu_count() or 1)):
            command = [sys.executable, "-c", busy_loop]
            stack.callback(
                stack.enter_context(subprocess.Popen(command, start_new_session=True)).kill
            )
        yield


def _get_max_latency_s(results: list[LoadResult]) -> float:
    return max(result.max_latency_s for result in results)


def build_report(
    fogward_trials: dict[tuple[str, str], list[LoadResult]],
    ray_serve_trials: dict[str, list[LoadResult]],
    lost_attempt_count: int,
) -> ExperimentReport:
    rows = [Measurement("busy_host/attempts_lost", lost_attempt_count, None, "attempts")]
    table_rows: list[list[Cell]] = []
    for (fault, workload_name), results in fogward_trials.items():
        peer_results = ray_serve_trials.get(fault) if workload_name == SMALL.name else None
        name = fault if workload_name == SMALL.name else f"{fault}/{workload_name}"
        failed_count = sum(result.failed_count for result in results)
        peer_values = (
            (_get_max_latency_s(peer_results), sum(result.failed_count for result in peer_results))
            if peer_results
            else (None, None)
        )
        rows += [
            Measurement(name, _get_max_latency_s(results), peer_values[0], "s"),
            Measurement(f"{name}/failed", failed_count, peer_values[1], "tasks"),
        ]
        peer_cells = peer_values if ray_serve_trials else ("not installed", None)
        table_rows.append(
            [fault, workload_name, _get_max_latency_s(results), failed_count, *peer_cells]
        )
    header = "Fault", "Tasks", "Longest wait, s", "Failed", "Ray Serve, s", "Ray Serve, failed"
    table = Table("The worst of the trials", header, table_rows, headline=True)
    summary = [
        f"On a busy host with no fault, {lost_attempt_count} attempts were lost or hedged. "
        "The data is simulated."
    ]
    if not ray_serve_trials:
        summary.append(f"Not installed, and so not measured: Ray Serve. {INSTALL_HINT}")
    return ExperimentReport("Fail-over", summary, rows, [Section("Fail-over", [table])], ())
