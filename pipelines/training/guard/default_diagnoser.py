"""Trains the MMSLA that Fogward ships, on simulated machines and on traces of real agents.

Usage: `python -m pipelines.training.guard.default_diagnoser`, or `make diagnoser`.
"""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import pipelines.guard
from pipelines.bundle import Bundle
from pipelines.data.splitting import split_dataset
from pipelines.guard.guard import Guard
from pipelines.guard.settings import DIAGNOSER_FILE_NAME
from pipelines.training.guard.dataset import DiagnoserDataset
from pipelines.training.guard.mmsla import MMSLA
from pipelines.training.guard.mmsla_training import WEIGHTS_PATH, export_mmsla, fit_mmsla
from pipelines.training.guard.recorded_traces import TraceDataset, read_recordings
from pipelines.training.guard.simulation import simulate_dataset
from pipelines.training.guard.synthetic_plants import simulate_plant
from pipelines.training.train import train_bundles

_STEADY_PLANTS = (
    *((10, 64, 2), (8, 20, 4), (12, 32, 2), (6, 48, 3), (24, 20, 3), (3, 128, 3), (1, 256, 3)),
    *((20, 1, 3), (30, 6, 1), (12, 1, 1)),
)
_REGIME_PLANTS = ((8, 60, 2), (9, 40, 2), (7, 32, 2), (10, 20, 3), (6, 64, 2), (7, 10, 1))
"""The channel count, the steps and the class count of each simulated machine."""
_PLANTS = (*_STEADY_PLANTS, *_REGIME_PLANTS)
_SAMPLES_PER_PLANT = 600
TRAINING_STEPS = 6000


def _simulate_samples(seed: int) -> DiagnoserDataset:
    rng = np.random.default_rng(seed)
    training, test = split_dataset(
        simulate_plant(*_PLANTS[seed], seed >= len(_STEADY_PLANTS), rng), 0.35, rng
    )
    assert test.y is not None
    with tempfile.TemporaryDirectory() as directory, threadpool_limits(1):
        train_bundles([training], [Path(directory)], budget_s=0, seed=seed)
        guard = Guard(Bundle.open(Path(directory)))
        return simulate_dataset(guard, test.x, test.y, _SAMPLES_PER_PLANT, rng)


def simulate_groups() -> list[DiagnoserDataset]:
    """Return the guard's evidence under random hazards, for each simulated machine."""
    with ProcessPoolExecutor(2) as executor:
        return list(executor.map(_simulate_samples, range(len(_PLANTS))))


def main() -> None:
    path = Path(pipelines.guard.__file__).with_name(DIAGNOSER_FILE_NAME)
    # A guard needs some diagnoser with the current inputs before it can give its evidence.
    path.write_bytes(export_mmsla(MMSLA().eval()))
    groups, traces = simulate_groups(), TraceDataset.from_recordings(read_recordings())
    model = fit_mmsla(groups, steps=TRAINING_STEPS, traces=traces)
    path.write_bytes(export_mmsla(model, groups[0]))
    weights = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    np.savez_compressed(WEIGHTS_PATH, allow_pickle=False, **weights)


if __name__ == "__main__":
    main()
