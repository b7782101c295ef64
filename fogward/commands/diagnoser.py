"""`fogward diagnoser`: trains and evaluates diagnosers on a campaign run."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from fogward.options import JsonOption, SeedOption
from pipelines.reporting.document import Table

app = typer.Typer(description="Train or evaluate diagnosers on a campaign run.")

RunDirectoryArgument = Annotated[
    Path,
    typer.Argument(
        metavar="RUN", description="The run directory of a campaign whose last policy is observe."
    ),
]


@app.command("train")
def train_diagnoser(
    run_directory: RunDirectoryArgument,
    output_directory: Annotated[
        Path | None,
        typer.Option(
            "--out",
            metavar="DIR",
            description="The directory for the new bundles. By default, RUN/refined.",
        ),
    ] = None,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Fine-tune the MMSLA diagnoser on a run's tasks, and write each machine's bundle with it."""
    from experiments.evaluation.diagnosers.dataset import RunDataset
    from experiments.evaluation.diagnosers.fine_tuning import fine_tune_diagnoser
    from experiments.evaluation.diagnosers.scores import build_score_table
    from pipelines.guard.settings import DIAGNOSER_FILE_NAME

    dataset = RunDataset.from_directory(run_directory)
    output_directory = output_directory or run_directory / "refined"
    print(f"Training on {len(dataset.samples):,} tasks, of which 20% are held out", file=sys.stderr)
    result = fine_tune_diagnoser(dataset, output_directory, seed)
    if as_json:
        print(json.dumps(asdict(result), default=str))
        return
    scores = {"As calibrated": result.before, "Fine-tuned": result.after}
    _print_captioned_table(build_score_table("On the held-out tasks, without labels", scores))
    if not result.improved:
        print("Fine-tuning did not improve the score, so the bundles keep their diagnoser.")
    print(f"Wrote {', '.join(dataset.bundle_directories)} under {output_directory}")
    print(f"For nodes and links, set `diagnoser: {output_directory / DIAGNOSER_FILE_NAME}`.")


@app.command("evaluate")
def evaluate_diagnosers(
    run_directory: RunDirectoryArgument, seed: SeedOption = 0, as_json: JsonOption = False
) -> None:
    """Score the run's recorded diagnoses, and cross-validate MMSLA and its baselines."""
    from experiments.evaluation.diagnosers.cross_validation import (
        build_comparison_tables,
        cross_validate_diagnosers,
    )
    from experiments.evaluation.diagnosers.dataset import RunDataset
    from experiments.evaluation.diagnosers.scores import score_predictions
    from orchestrator.serving.ray_runtime import parallel_map, start_local_ray
    from pipelines.training.guard import MMSLA_TRAINING_STEPS

    dataset = RunDataset.from_directory(run_directory)
    folds = [test_indices for _, test_indices in dataset.split_folds()]
    with start_local_ray():
        predictions_by_diagnoser = cross_validate_diagnosers(
            dataset,
            seed,
            MMSLA_TRAINING_STEPS,
            parallel_map,
            lambda message: print(message, file=sys.stderr),
        )
    scores = {
        diagnoser: score_predictions(predictions, dataset.samples, folds)
        for diagnoser, predictions in predictions_by_diagnoser.items()
    }
    if as_json:
        rows = [
            diagnoser._asdict() | asdict(diagnoser_scores)
            for diagnoser, diagnoser_scores in scores.items()
        ]
        print(json.dumps({"tasks": len(dataset.samples), "folds": len(folds), "diagnosers": rows}))
    else:
        for table in build_comparison_tables(str(run_directory), scores):
            _print_captioned_table(table)


def _print_captioned_table(table: Table) -> None:
    from fogward.offline_inference import print_table

    print(table.caption)
    print_table(table.header, table.formatted_rows)
    print()
