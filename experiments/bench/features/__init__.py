"""Benchmarks every command and interface at a typical input size and at ten times that size."""

from experiments.reproduce.experiment_report import ExperimentReport, RunOptions


def run_benchmark(options: RunOptions) -> ExperimentReport:
    # Imported lazily, so that `client_program` starts as fast as a user's program.
    from experiments.bench.features.runner import run_cases

    return run_cases(options)
