"""Measures the throughput and latency of Fogward, Ray Serve, MLServer and the in-process guard."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from experiments.bench import fogward_target
from experiments.bench.baselines import INSTALL_HINT, mlserver, ray_serve
from experiments.bench.load_generator import BenchmarkTarget, LoadResult
from experiments.bench.workloads import SMALL, WORKLOADS, PreparedWorkload, prepare_workload
from experiments.reproduce.experiment_report import ExperimentReport, Measurement, RunOptions
from pipelines.reporting.document import Cell, Section, Table

FOGWARD_SYSTEM, SOURCE_ON_AGENT = "Fogward", "Fogward, source on the agent"
RAY_SERVE_TUNED, RAY_SERVE_BATCHED = "Ray Serve, tuned", "Ray Serve, tuned and batched"
RAY_SERVE_UNGUARDED, RAY_SERVE_DEFAULTS = "Ray Serve, tuned, no guard", "Ray Serve, defaults"
MLSERVER, IN_PROCESS = "MLServer", "In process"
_ROW_SUFFIXES = {
    RAY_SERVE_TUNED: "",
    RAY_SERVE_BATCHED: "/serve_batched",
    RAY_SERVE_UNGUARDED: "/serve_no_guard",
    RAY_SERVE_DEFAULTS: "/serve_defaults",
    MLSERVER: "/mlserver",
    IN_PROCESS: "/in_process",
}
"""By system, the suffix of the name of the measurement that has that system as its reference."""


@dataclass
class DispatchMeasurements:
    """The measurements of each system on each workload, with one list entry for each round."""

    workloads: Sequence[PreparedWorkload]
    duration_s: float
    report_progress: Callable[[str], None]
    rates: dict[tuple[str, str], list[float]] = field(default_factory=lambda: defaultdict(list))
    results: dict[tuple[str, str], list[LoadResult]] = field(
        default_factory=lambda: defaultdict(list)
    )
    gateway_cpu_ms: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    unloaded_p50_ms: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    missing_peers: set[str] = field(default_factory=set)

    def record_rate(self, system_name: str, prepared: PreparedWorkload, rate: float) -> None:
        self.rates[system_name, prepared.workload.name].append(rate)
        self.report_progress(f"{system_name}, {prepared.workload.name}: {rate:,.0f} tasks/s")

    def measure_system(self, system_name: str, system: BenchmarkTarget) -> None:
        """Run each workload under full load after a warm-up, then the first one task at a time."""
        for prepared in self.workloads:
            system.run_load(prepared, prepared.workload.in_flight, self.duration_s / 3)
            result = system.run_load(prepared, prepared.workload.in_flight, self.duration_s)
            if system_name != RAY_SERVE_UNGUARDED:  # Without the guard no window is unknown.
                result.check_predictions()
            self.results[system_name, prepared.workload.name].append(result)
            self.record_rate(system_name, prepared, result.tasks_per_s)
        result = system.run_load(self.workloads[0], 1, self.duration_s / 3)
        self.unloaded_p50_ms[system_name].append(result.compute_latency_ms(50))


def run_benchmark(options: RunOptions) -> ExperimentReport:
    workloads = [prepare_workload(workload, options.output_directory) for workload in WORKLOADS]
    measurements = DispatchMeasurements(
        workloads, 2.0 if options.quick else 4.0, options.report_progress
    )
    steps = [_measure_fogward, measure_ray_serve, measure_mlserver, _measure_upper_bounds]
    for _ in range(1 if options.quick else 3):
        for measure in steps:
            measure(measurements)
        steps.reverse()
    return build_report(measurements)


def _measure_fogward(measurements: DispatchMeasurements) -> None:
    with fogward_target.start_fogward(measurements.workloads) as system:
        measurements.measure_system(FOGWARD_SYSTEM, system)
        for prepared in measurements.workloads:
            cpu_s = system.measure_gateway_cpu_s(prepared, measurements.duration_s / 2)
            measurements.gateway_cpu_ms[prepared.workload.name].append(1000 * cpu_s)


def measure_ray_serve(measurements: DispatchMeasurements) -> None:
    if not ray_serve.is_installed():
        measurements.missing_peers.add("Ray Serve")
        return
    with ray_serve.start_ray_serve(measurements.workloads, tuned=True) as system:
        for system_name, mode in (
            (RAY_SERVE_TUNED, "single"),
            (RAY_SERVE_BATCHED, "batched"),
            (RAY_SERVE_UNGUARDED, "bare"),
        ):
            measurements.measure_system(system_name, replace(system, mode=mode))
    with ray_serve.start_ray_serve(measurements.workloads, tuned=False) as system:
        measurements.measure_system(RAY_SERVE_DEFAULTS, system)


def measure_mlserver(measurements: DispatchMeasurements) -> None:
    if not mlserver.is_installed():
        measurements.missing_peers.add(MLSERVER)
        return
    with mlserver.start_mlserver(measurements.workloads) as system:
        measurements.measure_system(MLSERVER, system)


def _measure_upper_bounds(measurements: DispatchMeasurements) -> None:
    for prepared in measurements.workloads:
        max_rate = fogward_target.measure_in_process_rate(prepared, measurements.duration_s * 0.75)
        measurements.record_rate(IN_PROCESS, prepared, max_rate)
        if prepared.workload is not SMALL:
            task_count = int(max_rate * measurements.duration_s)
            measurements.record_rate(
                SOURCE_ON_AGENT, prepared, fogward_target.measure_source_rate(prepared, task_count)
            )


def build_report(measurements: DispatchMeasurements) -> ExperimentReport:
    """Return the medians of the rounds. A row's `reference` is None if its peer is missing."""
    rows, tables, ratios = [], [], []
    missing_peers = sorted(measurements.missing_peers)
    for workload_name in (prepared.workload.name for prepared in measurements.workloads):
        rates = {
            system_name: statistics.median(values)
            for (system_name, measured_name), values in measurements.rates.items()
            if measured_name == workload_name
        }
        rows += [
            Measurement(
                f"{workload_name}{suffix}", rates[FOGWARD_SYSTEM], rates.get(system_name), "tasks/s"
            )
            for system_name, suffix in _ROW_SUFFIXES.items()
        ]
        gateway_cpu_ms = statistics.median(measurements.gateway_cpu_ms[workload_name])
        rows.append(Measurement(f"{workload_name}/gateway_cpu", gateway_cpu_ms, None, "ms"))
        if SOURCE_ON_AGENT in rates:
            rows.append(
                Measurement(
                    f"{workload_name}/source_on_agent",
                    rates[SOURCE_ON_AGENT],
                    rates[IN_PROCESS],
                    "tasks/s",
                )
            )
        table_rows = [
            _build_table_row(measurements, system_name, workload_name) for system_name in rates
        ]
        table_rows += [[f"{peer}: not installed", *[None] * 5] for peer in missing_peers]
        header = "System", "Tasks per second", "Lowest", "Highest", "p50 ms", "p99 ms"
        tables.append(
            Table(f"{workload_name.capitalize()} tasks", header, table_rows, 1, headline=True)
        )
        if RAY_SERVE_TUNED in rates:
            ratios.append(
                f"{workload_name} {rates[FOGWARD_SYSTEM] / rates[RAY_SERVE_TUNED]:.2f} "
                f"({rates[FOGWARD_SYSTEM] / rates[RAY_SERVE_BATCHED]:.2f})"
            )
    p50_ms = {name: statistics.median(ms) for name, ms in measurements.unloaded_p50_ms.items()}
    reference_ms = min(p50_ms[RAY_SERVE_TUNED], p50_ms[RAY_SERVE_BATCHED]) if ratios else None
    rows.append(Measurement("small/lone_p50", p50_ms[FOGWARD_SYSTEM], reference_ms, "ms"))
    tables.append(
        Table("One small task at a time", ("System", "p50 ms"), [*p50_ms.items()], headline=True)
    )
    summary = [
        "Throughput on simulated data, relative to tuned (and batched) Ray Serve: "
        f"{', '.join(ratios)}."
        if ratios
        else "The data is simulated."
    ]
    if missing_peers:
        summary.append(
            f"Not installed, and so not measured: {', '.join(missing_peers)}. {INSTALL_HINT}"
        )
    return ExperimentReport(
        "Dispatch", summary, rows, [Section("Medians of the rounds", tables)], ()
    )


def _build_table_row(
    measurements: DispatchMeasurements, system_name: str, workload_name: str
) -> list[Cell]:
    rates = measurements.rates[system_name, workload_name]
    results = measurements.results.get((system_name, workload_name))
    latencies = (
        statistics.median(result.compute_latency_ms(percentile) for result in results)
        if results
        else None
        for percentile in (50, 99)
    )
    return [system_name, statistics.median(rates), min(rates), max(rates), *latencies]
