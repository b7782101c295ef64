"""Computes each case's scaling ratios, and builds the benchmark's report."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from experiments.bench.features.case import BenchmarkCase
from experiments.bench.resource_monitor import ResourceUsage
from experiments.reproduce.experiment_report import ExperimentReport, Measurement
from pipelines.reporting.document import Cell, Section, Table

SCALE_FACTORS = START_UP, TYPICAL, TENFOLD = 0, 1, 10
MAX_SCALING_RATIO = 12
_SIZE_NAMES = {START_UP: "start_up", TYPICAL: "usual", TENFOLD: "tenfold"}
_NOISE_FRACTION = 0.25
"""A net cost below this fraction of the start-up cost is indistinguishable from noise."""


@dataclass(frozen=True)
class ResourceMetric:
    name: str
    title: str
    attribute_name: str
    unit: str


RESOURCE_METRICS = WALL, CPU, MEMORY = (
    ResourceMetric("wall", "Wall time", "wall_s", "s"),
    ResourceMetric("cpu", "CPU time", "cpu_s", "s"),
    ResourceMetric("memory", "Peak memory", "peak_mb", "MB"),
)


@dataclass
class CaseMeasurements:
    case: BenchmarkCase
    sizes: dict[int, int] = field(default_factory=dict)
    usages: dict[int, ResourceUsage] = field(default_factory=dict)
    """Keyed by scale factor, as is `sizes`."""
    error_message: str = ""

    def get_value(self, metric: ResourceMetric, scale_factor: int) -> float | None:
        return (
            getattr(self.usages[scale_factor], metric.attribute_name)
            if scale_factor in self.usages
            else None
        )

    def compute_ratio(self, metric: ResourceMetric) -> float | None:
        typical, tenfold = self.get_value(metric, TYPICAL), self.get_value(metric, TENFOLD)
        return tenfold / typical if typical and tenfold else None

    def compute_net_value(self, metric: ResourceMetric, scale_factor: int) -> float | None:
        start_up, total = self.get_value(metric, START_UP), self.get_value(metric, scale_factor)
        return max(total - start_up, 0.0) if start_up and total else None

    def compute_net_ratio(self, metric: ResourceMetric) -> float | None:
        typical, tenfold = (
            self.compute_net_value(metric, TYPICAL),
            self.compute_net_value(metric, TENFOLD),
        )
        noise = _NOISE_FRACTION * (self.get_value(metric, START_UP) or 0)
        if typical is None or tenfold is None or tenfold <= noise:
            return None
        return tenfold / max(typical, noise)

    @property
    def input_description(self) -> str:
        sizes = self.case.sizes
        return f"{self.sizes[TYPICAL]:,} {sizes.unit}" if sizes and TYPICAL in self.sizes else ""


def build_report(
    all_measurements: Sequence[CaseMeasurements], exclusion_reasons: Mapping[str, str]
) -> ExperimentReport:
    measured = [result for result in all_measurements if result.usages]
    failures = [result.error_message for result in all_measurements if result.error_message]
    skipped = [
        result.case.name
        for result in all_measurements
        if not result.usages and not result.error_message
    ]
    scaled = [result for result in measured if TENFOLD in result.usages]
    superlinear_names = [
        result.case.name
        for result in scaled
        if max(result.compute_ratio(metric) or 0 for metric in RESOURCE_METRICS) > MAX_SCALING_RATIO
    ]
    summary = [
        f"With ten times the input, {len(scaled) - len(superlinear_names)} of {len(scaled)} "
        f"cases took at most {MAX_SCALING_RATIO} times the wall time, the CPU time and the memory."
        + (f" These took more: {', '.join(superlinear_names)}." if superlinear_names else ""),
        *failures,
        "Each figure is from one run on simulated data. Start-up is the cost with a minimal input, "
        "and a net ratio subtracts it at both sizes. A net cost below "
        f"{_NOISE_FRACTION:.0%} of the start-up is noise: at the usual size it is rounded up to "
        "that value, and the net ratio is then a lower bound.",
        "Not measured: "
        + "; ".join(f"{name}, because {reason}" for name, reason in exclusion_reasons.items())
        + "."
        + (f" Too slow for a quick run: {', '.join(skipped)}." if skipped else ""),
    ]
    rows = [row for result in measured for row in _iter_result_rows(result)]
    rows.append(Measurement("failed", len(failures), None, "cases"))
    sections = [
        Section(metric.title, [_build_metric_table(measured, metric)])
        for metric in RESOURCE_METRICS
    ]
    sections.insert(1, Section("Wall time net of start-up", [_build_net_time_table(scaled)]))
    return ExperimentReport("Features", summary, rows, sections, (), failed=bool(failures))


def _iter_result_rows(measurements: CaseMeasurements) -> Iterator[Measurement]:
    for scale_factor, size in measurements.sizes.items():
        name = f"{measurements.case.name}/{_SIZE_NAMES[scale_factor]}"
        if measurements.case.sizes:
            yield Measurement(f"{name}/size", size, None, measurements.case.sizes.unit)
        for metric in RESOURCE_METRICS:
            value = getattr(measurements.usages[scale_factor], metric.attribute_name)
            yield Measurement(f"{name}/{metric.name}", value, None, metric.unit)
    for metric in RESOURCE_METRICS:
        for kind, ratio in (
            ("ratio", measurements.compute_ratio(metric)),
            ("net_ratio", measurements.compute_net_ratio(metric)),
        ):
            if ratio is not None:
                yield Measurement(
                    f"{measurements.case.name}/{kind}/{metric.name}", ratio, None, "times"
                )


def _build_net_time_table(measurements: Sequence[CaseMeasurements]) -> Table:
    rows: list[list[Cell]] = [
        [
            result.case.name,
            result.compute_net_value(WALL, TYPICAL),
            result.compute_net_value(WALL, TENFOLD),
            result.compute_net_ratio(WALL),
        ]
        for result in measurements
        if START_UP in result.usages
    ]
    return Table("In s", ("Case", "Usual", "Tenfold", "Ratio"), rows)


def _build_metric_table(measurements: Sequence[CaseMeasurements], metric: ResourceMetric) -> Table:
    header = "Case", "Usual input", "Start-up", "Usual", "Tenfold", "Ratio", "Net"
    rows: list[list[Cell]] = [
        [
            result.case.name,
            result.input_description,
            *(result.get_value(metric, scale_factor) for scale_factor in SCALE_FACTORS),
            result.compute_ratio(metric),
            result.compute_net_ratio(metric),
        ]
        for result in measurements
    ]
    caption = f"{metric.title}, in {metric.unit}"
    return Table(caption, header, rows, 1 if metric is MEMORY else 2, metric is WALL)
