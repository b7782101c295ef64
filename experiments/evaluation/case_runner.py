"""The command line of an evaluation: it runs named cases, and prints a table for each."""

import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated

import typer

from experiments.evaluation.measurements import Measurement, format_markdown_table
from experiments.evaluation.workspace import Workspace
from pipelines.errors import InputError
from pipelines.training import DEFAULT_BUDGET_S

type Case = Callable[[Workspace], list[Measurement]]


def run_evaluation_command(cases_by_name: Mapping[str, Case]) -> None:
    def run_cases(
        data_directory: Annotated[
            Path, typer.Argument(exists=True, file_okay=False, description="The public data sets.")
        ],
        output_directory: Annotated[
            Path, typer.Argument(description="Receives the bundles, and one JSON file per case.")
        ],
        cases: Annotated[list[str] | None, typer.Argument(description="By default, all.")] = None,
        reuse: Annotated[
            bool, typer.Option("--reuse", description="Keep the bundles of an earlier run.")
        ] = False,
        budget_s: Annotated[
            float,
            typer.Option("--budget", ge=0, description="Training time per bundle, in seconds."),
        ] = DEFAULT_BUDGET_S,
    ) -> None:
        """Print a Markdown table per case. Exit with status 1 if a target is missed."""
        if unknown_cases := sorted(set(cases or ()) - set(cases_by_name)):
            raise typer.BadParameter(
                f"unknown case {', '.join(unknown_cases)}: choose from {', '.join(cases_by_name)}"
            )
        output_directory.mkdir(parents=True, exist_ok=True)
        workspace = Workspace(data_directory, output_directory, budget_s, reuse)
        missed_count = 0
        for case in cases or cases_by_name:
            try:
                measurements = cases_by_name[case](workspace)
            except (InputError, FileNotFoundError) as error:
                raise typer.BadParameter(f"case {case}: {error}") from error
            records = [measurement.serialize() for measurement in measurements]
            (output_directory / f"{case}.json").write_text(json.dumps(records, indent=1), "utf-8")
            print(f"### {case}\n\n{format_markdown_table(measurements)}\n", flush=True)
            missed_count += sum(measurement.is_missed for measurement in measurements)
        print(f"Targets missed: {missed_count}", file=sys.stderr)
        raise typer.Exit(1 if missed_count else 0)

    typer.run(run_cases)
