"""Prepares a run directory, and runs the soak in a subprocess with its own mount namespace."""

import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from experiments.soak import run_files
from experiments.soak.disks import MOUNT_NAMESPACE_COMMAND
from experiments.soak.schedule import PREFERRED_NODES, SoakSchedule
from experiments.testbed.launcher import RUN_MODULE_COMMAND
from experiments.testbed.task_generator import TaskGenerator
from pipelines.arrays import Floats

_BATCH_COUNT = 50
_MIN_RELATIVE_DIFFERENCE = 0.02


def run_soak(
    run_directory: Path, schedule: SoakSchedule, task_generators: Iterable[TaskGenerator]
) -> None:
    _prepare_run(run_directory, schedule, task_generators)
    command = [
        *MOUNT_NAMESPACE_COMMAND,
        *RUN_MODULE_COMMAND,
        "experiments.soak.failure_runner",
        run_directory.resolve(),
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as runner:
        try:
            runner.wait()
        except KeyboardInterrupt:  # The runner got SIGINT too, and is saving the history.
            runner.wait()


def _prepare_run(
    run_directory: Path, schedule: SoakSchedule, task_generators: Iterable[TaskGenerator]
) -> None:
    """Write the schedule, the bundles, the input windows and their expected probabilities."""
    rng = np.random.default_rng(schedule.seed)
    inputs, expected = {}, {}
    for machine, generator in zip(PREFERRED_NODES, task_generators, strict=True):
        shutil.copytree(
            generator.bundle.directory, run_directory / run_files.BUNDLES_DIRECTORY / machine
        )
        windows = np.concatenate([generator.sample_batch(rng).windows for _ in range(_BATCH_COUNT)])
        probabilities = generator.bundle.bare(windows)
        rows = _select_distinct_rows(probabilities)
        inputs[machine], expected[machine] = windows[rows], probabilities[rows]
    np.savez(run_directory / run_files.INPUTS_FILE, allow_pickle=False, **inputs)
    np.savez(run_directory / run_files.EXPECTED_PROBABILITIES_FILE, allow_pickle=False, **expected)
    (run_directory / run_files.SCHEDULE_FILE).write_text(schedule.model_dump_json(indent=1))


def _select_distinct_rows(probabilities: Floats) -> list[int]:
    """Return the indices of pairwise distinct rows, so that mixed-up results are detectable."""
    indices: list[int] = []
    for index, row in enumerate(probabilities):
        is_close = np.isclose(probabilities[indices], row, rtol=_MIN_RELATIVE_DIFFERENCE, atol=1e-9)
        if not is_close.all(1).any():
            indices.append(index)
    return indices
