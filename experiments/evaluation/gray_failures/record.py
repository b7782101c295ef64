"""Replaces the recording of real agents on which the default diagnoser is trained.

Usage: `python -m experiments.evaluation.gray_failures.record`, or `make node-recording`.
"""

import tempfile
from pathlib import Path

import numpy as np

from experiments.evaluation.gray_failures.faults import OUTAGES, TRAINING_FAULTS
from experiments.evaluation.gray_failures.plant import AgentSetup, start_plant
from experiments.evaluation.gray_failures.session import run_session
from pipelines.training.guard.recorded_traces import (
    RECORDING_PATH,
    NodeRecording,
    write_recordings,
)
from pipelines.training.guard.synthetic_plants import simulate_plant
from pipelines.training.train import train_bundles

_MACHINE_SHAPES = ((10, 64, 2), (3, 128, 3), (24, 20, 3), (12, 1, 2), (6, 48, 3))
"""The channel count, the steps and the class count of each agent's simulated machine."""
_LINKS = ((0.0, 12.5e6), (0.0, 1e9), (0.002, 2.5e6), (0.04, 12.5e6), (0.3, 5e6))
"""The round trip in seconds, and the bytes per second, of each agent's link."""
_AGENT_COUNTS, _SESSION_S = (5, 3, 2, 4, 2), 300.0
"""Each session's agents. Their faults load the host, so fewer agents give a quieter one."""


def train_simulated_bundles(directory: Path) -> list[Path]:
    rng = np.random.default_rng(0)
    bundle_directories = [directory / f"bundle-{index}" for index in range(len(_MACHINE_SHAPES))]
    for shape, bundle_directory in zip(_MACHINE_SHAPES, bundle_directories, strict=True):
        train_bundles([simulate_plant(*shape, False, rng)], [bundle_directory], budget_s=0)
    return bundle_directories


def record_session(
    bundle_directories: list[Path], directory: Path, seed: int, duration_s: float = _SESSION_S
) -> list[NodeRecording]:
    """Return each agent's recording. `seed` selects the agent count, the machines and the links."""
    setups = [
        AgentSetup(
            bundle_directories[(index + 2 * seed) % len(bundle_directories)],
            *_LINKS[(index + 3 * seed) % len(_LINKS)],
        )
        for index in range(_AGENT_COUNTS[seed % len(_AGENT_COUNTS)])
    ]
    with start_plant(directory, setups) as plant:
        log = run_session(plant, (*TRAINING_FAULTS, *TRAINING_FAULTS, *OUTAGES), duration_s, seed)
    return list(log.recordings.values())


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="fogward-") as name:
        bundle_directories = train_simulated_bundles(Path(name))
        recordings = [
            recording
            for seed in range(len(_AGENT_COUNTS))
            for recording in record_session(bundle_directories, Path(name, str(seed)), seed)
        ]
    write_recordings(recordings, RECORDING_PATH)


if __name__ == "__main__":
    main()
