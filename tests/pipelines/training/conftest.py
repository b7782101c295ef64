import numpy as np
import pytest

from pipelines.bundle import Bundle
from pipelines.data.dataset import Dataset, ReadOptions
from pipelines.training import train

TONES = {"healthy": 0.0, "rub": 0.11, "knock": 0.31, "whine": 0.43}


def simulate_dataset(classes=("healthy", "rub", "knock"), windows_per_class=60, steps=128, seed=0):
    """Return a simulated dataset: a fault is a tone on `shaft`, and `spare` is irrelevant."""
    rng = np.random.default_rng(seed)
    y = np.repeat(np.arange(len(classes)), windows_per_class)
    t, phases = np.arange(steps), rng.uniform(0, 7, (3, len(y), 1))
    tone = np.array([TONES[name] for name in classes])[y, None]
    x = 0.05 * rng.standard_normal((len(y), 2, steps))
    x[:, 0] += np.sin(0.25 * t + phases[0]) + (tone > 0) * np.sin(2 * np.pi * tone * t + phases[1])
    x[:, 1] += 20 + np.sin(0.2 * t + phases[2])
    return Dataset(x.astype("f4"), ("shaft", "spare"), ReadOptions(), "simulated", y, classes, 0)


@pytest.fixture(scope="session")
def simulate_machine():
    return simulate_dataset


@pytest.fixture(scope="session")
def train_uncalibrated(tmp_path_factory):
    """Trains the default candidates only, and skips guard calibration and the model card."""

    def train_bundle(dataset, directory=None, **options):
        directory = directory or tmp_path_factory.mktemp("bundle")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(train, "calibrate_guard", lambda *_, **__: None)
            patch.setattr(train, "write_model_card", lambda *_: train.BundleEvaluation())
            (result,) = train.train_bundles([dataset], [directory], **{"budget_s": 1} | options)
        return Bundle.open(directory), result

    return train_bundle


@pytest.fixture(scope="session")
def bundle(train_uncalibrated):
    return train_uncalibrated(simulate_dataset())[0]
