from dataclasses import dataclass

import numpy as np
import pytest

from pipelines.bundle import Bundle
from pipelines.data.dataset import Dataset, ReadOptions
from pipelines.data.splitting import split_dataset
from pipelines.guard.guard import Guard
from pipelines.hazards.imbalance import draw_batch
from pipelines.training.guard.simulation import simulate_dataset
from pipelines.training.train import train_bundles


@dataclass
class GuardedMachine:
    """A calibrated guard, and held-out windows for its bundle."""

    guard: Guard
    data: Dataset

    @property
    def bundle(self):
        return self.guard.bundle

    @property
    def channel_statistics(self):
        return self.bundle.reference.compute_channel_statistics()

    def sample_task(self, seed=0, imbalance=0, size=40):
        rng = np.random.default_rng(seed)
        rows = draw_batch(self.data.y, self.bundle.healthy, imbalance, size, rng)
        return self.data.x[rows], self.data.y[rows]

    def predict(self, windows, *args, **options):
        return self.guard.answer([windows], *args, **options)[0]

    def get_hazard_findings(self, answer):
        """Return the findings by kind, except the imbalance advisory."""
        return {
            str(finding.kind): finding for finding in answer.findings if finding.kind != "imbalance"
        }


def _train_machines(datasets, root):
    splits = [split_dataset(data, 0.3, np.random.default_rng(0)) for data in datasets]
    directories = [root / str(index) for index in range(len(splits))]
    train_bundles([training_data for training_data, _ in splits], directories, budget_s=0)
    return [
        GuardedMachine(Guard(Bundle.open(directory)), test_data)
        for directory, (_, test_data) in zip(directories, splits, strict=True)
    ]


def _simulate_pump(rng):
    """Simulate a pump. A rub doubles `shaft`, a jam holds `valve` at 100, and `oil_*` are
    redundant.
    """
    count, steps = 900, 32
    y = np.tile(np.repeat([0, 1, 0, 2], 15), count // 60)
    x = 0.05 * rng.standard_normal((count, 8, steps))
    x[:, 0] += np.sin(np.arange(steps) + rng.uniform(0, 7, (count, 1))) * (1 + (y == 1))[:, None]
    x[:, 1] = np.where(y[:, None] == 2, 100, 50 + 40 * x[:, 1])
    x[:, 2:5] += 60 + 3 * rng.standard_normal((count, 1, 1))
    x[:, 5] = 7
    x[:, 6] += 0.3 * np.sin(0.7 * np.arange(steps) + rng.uniform(0, 7, (count, 1)))
    x[:, 7] += 12 - 2.0 * (y == 2)[:, None]
    channels = ("shaft", "valve", "oil_1", "oil_2", "oil_3", "setpoint", "casing", "flow")
    return Dataset(x.astype("f4"), channels, ReadOptions(), "pump", y, ("healthy", "rub", "jam"), 0)


def _simulate_sine(rng):
    """Simulate one channel with only healthy windows."""
    x = np.sin(0.3 * np.arange(128) + rng.uniform(0, 7, (300, 1, 1)))
    x += 0.02 * rng.standard_normal(x.shape)
    return Dataset(
        x.astype("f4"), ("shaft",), ReadOptions(), "hum", np.zeros(300, int), ("healthy",), 0
    )


def _simulate_table(rng):
    """Simulate tabular rows of 120 columns, with no healthy class."""
    y = rng.integers(3, size=900)
    x = rng.standard_normal((900, 120, 1)) + rng.standard_normal((3, 120, 1))[y]
    channels = tuple(f"c{index}" for index in range(120))
    return Dataset(x.astype("f4"), channels, ReadOptions(), "table", y, ("a", "b", "c"))


@pytest.fixture(scope="session")
def printer(task_generators):
    task_generator = task_generators["machine-1"]
    return GuardedMachine(Guard(task_generator.bundle), task_generator.holdout)


@pytest.fixture(scope="session")
def simulated_machines(tmp_path_factory):
    """Bundles with three input shapes."""
    rng = np.random.default_rng(0)
    datasets = [_simulate_pump(rng), _simulate_sine(rng), _simulate_table(rng)]
    machines = _train_machines(datasets, tmp_path_factory.mktemp("simulated_machines"))
    return {data.source: machine for data, machine in zip(datasets, machines, strict=True)}


@pytest.fixture(scope="session")
def simulate_samples(simulated_machines):
    """Return a function that gives `count` diagnoser samples from the pump."""
    pump = simulated_machines["pump"]
    return lambda count, rng: simulate_dataset(pump.guard, pump.data.x, pump.data.y, count, rng)


@pytest.fixture
def pump(simulated_machines):
    return simulated_machines["pump"]
