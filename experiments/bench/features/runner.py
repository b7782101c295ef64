"""Runs each case at each of its sizes. A failure is recorded, and does not stop the other cases."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from experiments.bench.features import (
    bundle_cases,
    campaign_cases,
    data_cases,
    ingestion_cases,
    operator_cases,
    plant_cases,
)
from experiments.bench.features.case import BenchmarkCase, BenchmarkContext
from experiments.bench.features.report import SCALE_FACTORS, CaseMeasurements, build_report
from experiments.reproduce.experiment_report import ExperimentReport, RunOptions
from pipelines.data.name_matching import format_list
from pipelines.errors import InputError

CASE_GROUPS = (
    bundle_cases.CASES,
    data_cases.CASES,
    (
        *plant_cases.CASES_BEFORE_TRAFFIC,
        *ingestion_cases.CASES,
        *operator_cases.CASES,
        *plant_cases.CASES_AFTER_TRAFFIC,
    ),
    campaign_cases.CASES,
)
EXCLUSION_REASONS = {
    "reproduce": "its inputs are fixed by the papers",
    "bench": "its inputs are fixed",
    "data fetch": "its duration depends on the publisher's server",
    "notify": "its duration depends on the receivers",
    "OPC UA": "it is polled, so the polling interval sets its rate",
}


def run_cases(
    options: RunOptions, groups: Sequence[Sequence[BenchmarkCase]] = CASE_GROUPS
) -> ExperimentReport:
    names = [case.name for group in groups for case in group]
    for prefix in options.case_prefixes:
        if not any(name.startswith(prefix) for name in names):
            raise InputError(
                f"no case starts with {prefix!r}. The cases are {format_list(names, len(names))}."
            )
    all_measurements: list[CaseMeasurements] = []
    for group in groups:
        group_measurements = [
            CaseMeasurements(case)
            for case in group
            if case.name.startswith(options.case_prefixes or "")
        ]
        for scale_factor in SCALE_FACTORS:
            with tempfile.TemporaryDirectory(prefix="fogward-") as directory:
                context = BenchmarkContext(
                    Path(directory),
                    options.output_directory / "bundles" / "press",
                    scale_factor,
                    options.quick,
                )
                with context.exit_stack:
                    for measurements in group_measurements:
                        _measure_case(measurements, context, options)
        all_measurements += group_measurements
    return build_report(all_measurements, EXCLUSION_REASONS)


def _measure_case(
    measurements: CaseMeasurements, context: BenchmarkContext, options: RunOptions
) -> None:
    case = measurements.case
    size = context.get_input_size(case.sizes) if case.sizes else int(context.scale_factor == 1)
    if not size or measurements.error_message or (case.is_slow and options.quick):
        return
    label = f"{case.name}, {size:,} {case.sizes.unit}" if case.sizes else case.name
    try:
        usage = measurements.usages[context.scale_factor] = case.measure(context, size)
    except Exception as error:
        measurements.error_message = f"{label} failed: {type(error).__name__}: {error}"
        options.report_progress(measurements.error_message)
    else:
        measurements.sizes[context.scale_factor] = size
        options.report_progress(
            f"{label}: {usage.wall_s:.2f} s, {usage.cpu_s:.2f} s of CPU, {usage.peak_mb:,.0f} MB"
        )
