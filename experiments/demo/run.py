"""Trains a bundle for each of five machines, runs the demo scenario and records its history."""

from pathlib import Path

import numpy as np
from rich.console import Console

from experiments.demo.live_view import show_live_view
from experiments.demo.scenario import run_scenario
from experiments.testbed.datasets import MachineDatasets
from experiments.testbed.gate import Gate
from experiments.testbed.ground_truth import RunParameters
from experiments.testbed.local_testbed import start_local_testbed
from experiments.testbed.task_generator import TaskGenerator
from fognode.wire.version import VERSION
from orchestrator.mitigation.policy_registry import resolve_policy
from orchestrator.serving.ray_runtime import start_local_ray
from pipelines.reporting.progress import show_progress_bar

GATES = (
    Gate(metric="lost_tasks", max=0, name="Every task has exactly one result"),
    Gate(metric="layers_mitigated", min=3, name="Each layer has a hazard diagnosed and mitigated"),
    Gate(
        metric="outlasted",
        max=0,
        name="Performance recovers to the threshold before each hazard ends",
    ),
)


def run_demo(
    datasets: MachineDatasets,
    output_directory: Path,
    console: Console,
    *,
    budget_s: float,
    seed: int,
    threshold: float,
) -> dict[str, TaskGenerator]:
    """Run the demo, and return each machine's task generator, which has its bundle."""
    parameters = RunParameters(
        datasets.source,
        threshold,
        has_standby=True,
        gates=GATES,
        notes=datasets.notes,
        seed=seed,
        version=VERSION,
    )
    console.print(f"Training {len(datasets.datasets)} bundles on {datasets.source}", markup=False)
    with start_local_ray():
        with show_progress_bar(console) as progress:
            task_generators = datasets.build_task_generators(
                output_directory / "bundles", budget_s, seed, progress
            )
        console.print(f"Starting the orchestrator and {len(task_generators)} agents")
        policies = [resolve_policy("none"), resolve_policy("default")]
        with (
            start_local_testbed(task_generators, policies, parameters, output_directory) as testbed,
            show_live_view(testbed, console) as view,
        ):
            run_scenario(testbed, view, np.random.default_rng(seed))
    return task_generators
