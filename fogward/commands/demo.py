import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from fogward.commands.report import run_report
from fogward.options import (
    DATA_HELP,
    JsonOption,
    ParsedReadOptions,
    SeedOption,
    add_all_read_options,
    build_duration_option,
    reject_non_finite,
)
from pipelines.errors import InputError


@add_all_read_options
def run_demo_command(
    read_options: ParsedReadOptions,
    data: Annotated[str, typer.Option("--data", metavar="DATA", description=DATA_HELP)] = "ajp",
    output_directory: Annotated[
        Path | None,
        typer.Option(
            "--out",
            metavar="RUN",
            description="A new or empty directory. By default, a new one under runs/.",
        ),
    ] = None,
    budget_s: Annotated[
        float,
        build_duration_option("--budget", "Total training time for the five machines.", min_s=1),
    ] = 40,
    threshold: Annotated[
        float,
        typer.Option(
            metavar="P",
            ge=0,
            le=1,
            callback=reject_non_finite,
            description="The minimum acceptable macro-F1 (P_S).",
        ),
    ] = 0.75,
    seed: SeedOption = 0,
    serve: Annotated[
        bool,
        typer.Option(
            "--serve",
            description="Then run the plant with its web console, on loopback, until Ctrl-C.",
        ),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Train, inject hazards and mitigate them on a local plant, and write a report."""
    output_directory = output_directory or Path("runs", time.strftime("demo-%Y%m%d-%H%M%S"))
    if output_directory.exists() and (
        not output_directory.is_dir() or any(output_directory.iterdir())
    ):
        raise InputError(f"{output_directory} is in use: give --out a new or empty directory")

    from rich.console import Console

    from experiments.demo.live_plant import serve_live_plant
    from experiments.demo.run import run_demo
    from experiments.testbed.datasets import MachineDatasets

    datasets = MachineDatasets.from_source(data, read_options, seed)
    console = Console(stderr=True, highlight=False)
    for note in datasets.notes:
        console.print(note, markup=False)
    output_directory.mkdir(parents=True, exist_ok=True)
    task_generators = run_demo(
        datasets, output_directory, console, budget_s=budget_s, seed=seed, threshold=threshold
    )
    try:
        run_report(output_directory, as_json=as_json)
    except typer.Exit:  # It has the verdict's exit status.
        if serve:
            sys.stdout.flush()
            serve_live_plant(
                task_generators, output_directory, Console(stderr=as_json, highlight=False), seed
            )
        raise
