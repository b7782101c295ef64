"""A bundle stores the data audit, and applies it to later data."""

import numpy as np
import pandas as pd
import pytest

from pipelines.bundle import Bundle
from pipelines.data.dataset import ReadOptions
from pipelines.data.loader import load_dataset
from pipelines.guard.answer import Status
from pipelines.guard.guard import Guard
from pipelines.training.guard.rebaseline import rebaseline_bundle
from pipelines.training.train import train_bundles

STEPS = 10


def simulate_table(seed, direction, start_kwh):
    rng, row_count = np.random.default_rng(seed), len(direction)
    return pd.DataFrame(
        {
            "time": pd.date_range("2031-05-01", periods=row_count, freq="1min"),
            "flow": rng.normal(30, 1, row_count).round(2),
            "power": rng.normal(48, 1, row_count).round(2),
            "vane": (direction + rng.normal(0, 3, row_count)).round(1) % 360,
            "meter": start_kwh + rng.uniform(0.7, 0.9, row_count).cumsum().round(2),
            "inlet_temp": -50,
        }
    )


def load_table(table, path, bundle=None):
    table.to_csv(path, index=False)
    if bundle is None:
        return load_dataset(str(path), ReadOptions(window=STEPS))
    return load_dataset(str(path), bundle.read_options, bundle.channels)


@pytest.fixture(scope="module")
def audited_bundle(tmp_path_factory):
    directory = tmp_path_factory.mktemp("audited")
    table = simulate_table(0, np.linspace(90, 810, 1500), 15_000)
    table.loc[200:1400:40, "flow"] = -200
    dataset = load_table(table, directory / "history.csv")
    train_bundles([dataset], [directory / "bundle"], budget_s=1, false_alarm_rate=0.005)
    return Bundle.open(directory / "bundle")


def test_bundle_keeps_unused_channels_and_no_sentinel(audited_bundle):
    assert audited_bundle.manifest.audit.unused_channels == ("meter", "inlet_temp")
    assert np.isnan(audited_bundle.features.centre[:, 0]).tolist() == [False] * 3 + [True] * 2
    assert np.nanmin(audited_bundle.reference.x[:, 0]) > 20
    assert audited_bundle.manifest.false_alarm_rate == 0.005


@pytest.mark.parametrize("absent_columns", [[], ["meter", "inlet_temp"]])
@pytest.mark.parametrize("direction", [0, 90, 180, 270])
def test_later_healthy_windows_are_trusted(audited_bundle, tmp_path, direction, absent_columns):
    table = simulate_table(1, np.full(400, direction), 90_000).assign(inlet_temp=21)
    dataset = load_table(table.drop(columns=absent_columns), tmp_path / "a.csv", audited_bundle)
    (answer,) = Guard(audited_bundle).answer([dataset.x])
    assert np.mean((answer.classes == 0) & (answer.status == Status.OK)) >= 0.95


def test_angle_features_do_not_depend_on_the_turn(audited_bundle):
    windows = audited_bundle.reference.x[:40].copy()
    windows[:, 2] = np.random.default_rng(0).normal(np.arange(40)[:, None] * 9, 3, (40, STEPS))
    windows[:, 2, 4] = np.nan
    expected = audited_bundle.features("signal", windows)
    windows[:, 2] %= 360
    np.testing.assert_allclose(audited_bundle.features("signal", windows), expected, atol=1e-4)
    assert expected[:, 2].std(-1).max() * audited_bundle.features.spread[2] < 6


def test_rebaseline_adds_its_findings_to_the_bundle(audited_bundle, tmp_path):
    table = simulate_table(2, np.full(400, 120), 90_000).assign(inlet_temp=21)
    table.loc[20:300:30, "power"] = 6553.5
    dataset = load_table(table, tmp_path / "new.csv", audited_bundle)
    rebaseline_bundle(audited_bundle, dataset, tmp_path / "bundle")
    manifest = Bundle.open(tmp_path / "bundle").manifest
    assert manifest.audit.unused_channels == ("meter", "inlet_temp")
    assert (manifest.audit.angles, manifest.false_alarm_rate) == ({"vane": 360}, 0.005)
    assert manifest.layout.missing_values == ("flow=-200.0", "power=6553.5")
