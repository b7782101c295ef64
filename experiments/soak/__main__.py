"""The soak's command line: `python -m experiments.soak OUT`."""

import json
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from experiments.soak import run_files
from experiments.soak.disks import can_mount
from experiments.soak.schedule import MIN_TASKS_PER_FAILURE, PREFERRED_NODES, SoakSchedule
from experiments.soak.verdict import SoakVerdict, evaluate_run

_EXIT_STATUSES = {"pass": 0, "fail": 1, "inconclusive": 3}


def main(
    out: Annotated[
        Path, typer.Argument(help="A new or empty directory for the run.", file_okay=False)
    ],
    tasks: Annotated[int, typer.Option(min=1)] = 100_000,
    faults: Annotated[int, typer.Option(min=0)] = 200,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    bundles: Annotated[
        Path | None, typer.Option(help="Cache the trained bundles in this directory.")
    ] = None,
    again: Annotated[
        bool, typer.Option("--again", help="Only evaluate the stored run in OUT.")
    ] = False,
) -> None:
    """Send tasks to a real plant while injecting faults, and check that no task is lost."""
    if not again:
        if out.exists() and any(out.iterdir()):
            raise typer.BadParameter(f"{out} is not empty: pass a new directory, or --again")
        if tasks < faults * MIN_TASKS_PER_FAILURE:
            raise typer.BadParameter(
                f"--tasks is {tasks:,}, and {faults} faults need at least "
                f"{faults * MIN_TASKS_PER_FAILURE:,} ({MIN_TASKS_PER_FAILURE} per fault)"
            )
        if not can_mount():
            raise typer.BadParameter("filling a disk needs Linux, and root or user namespaces")
        _train_and_run_soak(out, SoakSchedule.from_seed(seed, tasks, faults), bundles)
    if not (out / run_files.CLIENT_LOG).exists():
        raise typer.BadParameter(
            f"{out} has no {run_files.CLIENT_LOG}: no run has sent a task there"
        )
    verdict = evaluate_run(out)
    (out / run_files.VERDICT_FILE).write_text(json.dumps(asdict(verdict), indent=1))
    print(_format_verdict(verdict))
    raise typer.Exit(_EXIT_STATUSES[verdict.verdict])


def _train_and_run_soak(
    output_directory: Path, schedule: SoakSchedule, bundles_directory: Path | None
) -> None:
    from experiments.soak.run import run_soak
    from experiments.testbed.datasets import MachineDatasets
    from orchestrator.serving.ray_runtime import start_local_ray
    from pipelines.data.dataset import ReadOptions

    with tempfile.TemporaryDirectory() as temp_directory:
        with start_local_ray():
            datasets = MachineDatasets.from_source(
                "ajp", ReadOptions(), 0, machine_count=len(PREFERRED_NODES)
            )
            task_generators = datasets.build_task_generators(
                bundles_directory or Path(temp_directory), 1, 0
            )
        run_soak(output_directory, schedule, task_generators.values())


def _format_verdict(verdict: SoakVerdict) -> str:
    sections = {"tasks": verdict.tasks.figures, **verdict.tasks.errors, "faults": verdict.faults}
    lines = [
        f"{title}: {', '.join(f'{name} {count:,}' for name, count in counts.items()) or 'none'}"
        for title, counts in sections.items()
    ]
    lines += [
        f"{growth.name}, over {growth.tasks:,} tasks: {growth.early_megabytes} to "
        f"{growth.late_megabytes} MB, {growth.bytes_a_task:+.0f} bytes per task, "
        f"{growth.more_threads:+g} threads, {growth.more_files:+g} files"
        for growth in verdict.memory
    ] or ["memory: the run is too short to detect a leak"]
    return "\n".join([*lines, *verdict.failures, *verdict.doubts, verdict.verdict])


if __name__ == "__main__":
    typer.run(main)
