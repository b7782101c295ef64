"""Channels that are sampled more slowly than the others, with NaN between their readings."""

import numpy as np
import pytest

from pipelines.bundle import Bundle
from pipelines.data.dataset import Dataset, ReadOptions
from pipelines.guard.answer import Status
from pipelines.guard.guard import Guard
from pipelines.training.train import train_bundles

STEPS = 20


def simulate_windows(count, seed):
    """Channel 1 has a reading at every second step, and channel 2 at every seventh."""
    x = 50 + np.random.default_rng(seed).normal(size=(count, 3, STEPS)).astype("f4")
    rows = np.arange(count * STEPS).reshape(count, 1, STEPS)
    return np.where(rows % np.array([[1], [2], [7]]), np.float32(np.nan), x)


@pytest.fixture(scope="module")
def guard(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bundle")
    dataset = Dataset(simulate_windows(400, 0), ("fast", "half", "slow"), ReadOptions(), "rates")
    train_bundles([dataset], [directory], budget_s=0)
    return Guard(Bundle.open(directory))


def test_guard_slow_channels_are_ok(guard):
    (answer,) = guard.answer([simulate_windows(200, 1)])
    assert np.mean(answer.status == Status.OK) >= 0.98
    assert not answer.findings


@pytest.mark.parametrize(
    ("corrupt", "status", "evidence"),
    [
        (lambda signal: np.where(np.arange(STEPS) < 4, np.nan, signal), Status.REPAIRED, "missing"),
        (lambda signal: signal * np.nan, Status.UNTRUSTED, "is missing 100.0%"),
        (lambda signal: 0 * signal + 50, Status.UNTRUSTED, "constant at 50 for 40 windows"),
    ],
)
def test_guard_failure_of_slow_channel_is_reported(guard, corrupt, status, evidence):
    x = simulate_windows(40, 1)
    x[:, 1] = corrupt(x[:, 1])
    (answer,) = guard.answer([x])
    assert np.median(answer.status) == status
    assert answer.findings[0].channels == ("half",)
    assert evidence in answer.findings[0].evidence
