"""Tests the channel statistics and the resume record that a campaign derives from its data."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from experiments.campaign.config import CampaignConfig
from experiments.campaign.runner import _build_resume_record, _prepare_output_directory
from experiments.testbed.datasets import MachineDatasets
from experiments.testbed.task_generator import TaskGenerator
from pipelines.bundle import ReferenceData
from pipelines.data.dataset import Dataset, ReadOptions
from pipelines.errors import InputError
from pipelines.hazards.data_hazards import SensorFailureHazard


@pytest.fixture(scope="module")
def dataset():
    """Simulated data: a pressure in pascals, a constant setpoint, and a flow with one infinity."""
    x = np.random.default_rng(0).normal([101_325, 7.3, 0], [2, 0, 1], (20_000, 3))
    x[5, 2] = np.inf
    y, channels = np.arange(len(x)) % 2, ("pressure", "setpoint", "flow")
    return Dataset(
        x[..., None].astype("f4"), channels, ReadOptions(), "simulated", y, ("ok", "bad"), 0
    )


@pytest.fixture(scope="module")
def task_generator(dataset):
    reference = ReferenceData(dataset.x, dataset.y, dataset.y, dataset.y > 0)
    bundle = SimpleNamespace(reference=reference, classes=dataset.classes, bare=lambda x: x[:, 1])
    return TaskGenerator(bundle, dataset)


def test_task_generator_statistics_match_true_distribution(task_generator):
    assert task_generator.sd == pytest.approx([2, 0, 1], rel=0.02)
    assert task_generator.mean == pytest.approx([101_325, 7.3, 0], abs=0.05)


def test_sensor_failure_always_changes_values(task_generator, dataset):
    for rng in np.random.default_rng(0).spawn(30):
        failure = SensorFailureHazard.draw(1, task_generator.sd, task_generator.mean, rng)
        assert (failure(dataset.x[:4], rng) != dataset.x[:4]).any()


def test_resume_with_relabelled_data_is_rejected(dataset, tmp_path):
    def build_record(data):
        return _build_resume_record(
            CampaignConfig(data="data.csv", factors={}), [MachineDatasets([data], "data", ())]
        )

    _prepare_output_directory(tmp_path, build_record(dataset), resume=False)
    assert _prepare_output_directory(tmp_path, build_record(dataset), resume=True) == set()
    with pytest.raises(InputError, match="another labelling"):
        _prepare_output_directory(
            tmp_path, build_record(replace(dataset, y=1 - dataset.y)), resume=True
        )
