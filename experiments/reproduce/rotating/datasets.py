"""The two public data sets that stand in for the paper's, and their partitions."""

from dataclasses import dataclass, replace

import numpy as np

from pipelines.arrays import Floats, Ints, Windows
from pipelines.data.dataset import Dataset
from pipelines.data.loader import load_dataset
from pipelines.data.splitting import assign_stratified_group_folds

TRAIN, VALIDATION, TEST = range(3)
_SPLIT_FRACTIONS = (0.7, 0.1, 0.2)
_TRAIN_FRACTION_OF_NON_TEST = _SPLIT_FRACTIONS[TRAIN] / (1 - _SPLIT_FRACTIONS[TEST])


@dataclass(frozen=True)
class BenchmarkDataset:
    name: str
    paper_dataset: str
    """The paper's data set that this one replaces: "I" or "II"."""
    data: Dataset
    """Only the axis with the highest RMS."""
    y: Ints
    axes_rms: dict[str, float]
    partition: Ints
    """`TRAIN`, `VALIDATION` or `TEST` for each window."""
    split_description: str
    shifted_partition: Ints
    """A partition whose test set has an operating condition that is absent from training."""
    shift_description: str
    other_machine_faults: Windows | None = None
    """Another machine's faulty windows, truncated to this data set's window length."""


def load_datasets(stride: int, seed: int) -> list[BenchmarkDataset]:
    """Return fan-unbalance and cwru, keeping one window in `stride`. `seed` splits cwru."""
    fan, cwru = load_dataset("fan-unbalance:"), load_dataset("cwru:")
    faults = cwru.x[cwru.y != cwru.healthy][::stride, :, : fan.x.shape[2]]
    fan, cwru = (data.take(np.arange(0, len(data), stride)) for data in (fan, cwru))
    fan_dataset = _split_fan_data(fan)
    faults += (
        fan_dataset.data.x[fan_dataset.partition == TRAIN].mean() - faults.mean()
    )  # Removes the gravity offset.
    return [
        replace(fan_dataset, other_machine_faults=faults),
        _split_cwru_data(cwru, np.random.default_rng(seed)),
    ]


def _split_fan_data(data: Dataset) -> BenchmarkDataset:
    data = replace(data, classes=tuple(f"layout {name}" for name in data.classes))
    assert data.group is not None
    position = compute_recording_positions(data.group)
    partition = np.searchsorted(np.cumsum(_SPLIT_FRACTIONS), position)
    speed = data.group % (len(np.unique(data.group)) // len(data.classes))
    shifted_partition = np.where(
        speed % 4 == 2, TEST, np.where(position > _TRAIN_FRACTION_OF_NON_TEST, VALIDATION, TRAIN)
    )
    description = "each recording is split by time"
    return _build_dataset(
        "fan-unbalance", "I", data, partition, description, shifted_partition, "unseen speeds"
    )


def _split_cwru_data(data: Dataset, rng: np.random.Generator) -> BenchmarkDataset:
    assert data.group is not None
    non_test_partition = np.where(
        compute_recording_positions(data.group) > _TRAIN_FRACTION_OF_NON_TEST, VALIDATION, TRAIN
    )
    partition = np.where(
        assign_stratified_group_folds(
            data, [1 - _SPLIT_FRACTIONS[TEST], _SPLIT_FRACTIONS[TEST]], rng
        )
        == 1,
        TEST,
        non_test_partition,
    )
    shifted_partition = np.where(data.regime == "0.007 in", non_test_partition, TEST)
    shifted_partition = np.where(data.y == data.healthy, partition, shifted_partition)
    return _build_dataset(
        "cwru",
        "II",
        data,
        partition,
        "whole recordings are held out",
        shifted_partition,
        "larger faults",
    )


def _build_dataset(
    name: str,
    paper_dataset: str,
    data: Dataset,
    partition: Ints,
    split_description: str,
    shifted_partition: Ints,
    shift_description: str,
) -> BenchmarkDataset:
    assert data.y is not None
    rms: Floats = np.sqrt(data.x[partition == TRAIN].var(2).mean(0))
    axis = int(rms.argmax())
    single_axis_data = replace(data, x=data.x[:, [axis]], channels=(data.channels[axis],))
    axes_rms = dict(zip(data.channels, rms.tolist(), strict=True))
    return BenchmarkDataset(
        name,
        paper_dataset,
        single_axis_data,
        data.y,
        axes_rms,
        partition,
        split_description,
        shifted_partition,
        shift_description,
    )


def compute_recording_positions(group: Ints) -> Floats:
    """Return each window's relative position in its recording (`group`), from 0 to 1."""
    _, first_indices, recording, window_counts = np.unique(group, True, True, True)
    return np.asarray(
        (np.arange(len(group)) - first_indices[recording] + 0.5) / window_counts[recording]
    )
