"""`fogward reproduce` and `fogward bench`: compare Fogward with papers and other systems."""

import importlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from experiments.bench import BENCHMARKS
from experiments.reproduce import PAPERS
from fogward.options import JsonOption, SeedOption
from pipelines.errors import InputError

if TYPE_CHECKING:
    from experiments.reproduce.experiment_report import ExperimentReport, RunOptions

OutputDirectoryOption = Annotated[
    Path,
    typer.Option(
        "--out", metavar="DIR", description="The directory for results.json and report.html."
    ),
]
QuickOption = Annotated[
    bool, typer.Option("--quick", description="Run a smaller, less precise version.")
]


def run_reproduce(
    paper: Annotated[
        str, typer.Argument(metavar="PAPER", description=f"One of {', '.join(PAPERS)}.")
    ],
    output_directory: OutputDirectoryOption,
    quick: QuickOption = False,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Run a paper's experiments, and compare the results with its published tables."""
    if paper not in PAPERS:
        raise InputError(f"unknown paper {paper!r}. Choose from: {', '.join(PAPERS)}.")
    run = importlib.import_module(PAPERS[paper]).reproduce_paper
    _run_experiment(
        run, f"reproduce {paper} --seed {seed}", output_directory, quick, as_json, seed, paper=paper
    )


def run_bench(
    name: Annotated[
        str, typer.Argument(metavar="NAME", description=f"One of {', '.join(BENCHMARKS)}.")
    ],
    output_directory: OutputDirectoryOption,
    quick: QuickOption = False,
    case_prefixes: Annotated[
        list[str] | None,
        typer.Option(
            "--only",
            metavar="CASE",
            description="For features: run only cases with this prefix. Repeatable.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Benchmark Fogward against comparable systems on this host."""
    if name not in BENCHMARKS:
        raise InputError(f"unknown benchmark {name!r}. Choose from: {', '.join(BENCHMARKS)}.")
    if case_prefixes and name != "features":
        raise InputError(f"--only applies only to `bench features`, not to `bench {name}`.")
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Match the agent's setting in every system.
    run = importlib.import_module(f"experiments.bench.{name}").run_benchmark
    _run_experiment(
        run,
        f"bench {name}",
        output_directory,
        quick,
        as_json,
        0,
        *case_prefixes or (),
        benchmark=name,
    )


def _run_experiment(
    run: Callable[[RunOptions], ExperimentReport],
    command_arguments: str,
    output_directory: Path,
    quick: bool,
    as_json: bool,
    seed: int,
    *case_prefixes: str,
    **metadata: str,
) -> None:
    """Call `run`, write and print its report, and exit with status 1 if it failed.

    `command_arguments` is the command line to record in the report, and `metadata` is added to
    results.json.
    """
    start_time = time.monotonic()

    from rich.console import Console

    from experiments.reproduce import artifacts
    from experiments.reproduce.experiment_report import RunOptions
    from pipelines.reporting.console import print_document

    log_console = Console(stderr=True, markup=False, highlight=False)

    def log_progress(text: str) -> None:
        log_console.print(f"{time.monotonic() - start_time:4.0f} s  {text}", soft_wrap=True)

    artifacts.prepare_output_directory(output_directory)
    report = run(RunOptions(output_directory.resolve(), quick, seed, log_progress, case_prefixes))
    duration_s = time.monotonic() - start_time
    document = artifacts.write_results(
        output_directory,
        report.measurements,
        **metadata,
        quick=quick,
        seed=seed,
        seconds=round(duration_s, 1),
        summary=report.summary,
        departures=report.deviations,
    )
    flags = ["--quick"] if quick else []
    flags += [f"--only {prefix!r}" for prefix in case_prefixes]
    command = " ".join(["fogward", command_arguments, *flags])
    artifacts.write_html_report(output_directory, report, command, duration_s)
    console = log_console if as_json else Console(markup=False, highlight=False)
    print_document(report.to_document(), console)
    console.print(f"\nReport: {output_directory / artifacts.REPORT_FILE_NAME}", soft_wrap=True)
    if as_json:
        print(document)
    raise typer.Exit(int(report.failed))
