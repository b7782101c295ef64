"""Samples a testbed machine's tasks from windows that were held out of its bundle's training."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from pipelines.arrays import DataHazard, Floats, Ints, Windows
from pipelines.bundle import Bundle
from pipelines.data.dataset import Dataset
from pipelines.data.name_matching import find_name_index
from pipelines.hazards.imbalance import draw_batch

WINDOWS_PER_TASK = 40


class DataHazardPlugin(Protocol):
    """The protocol of built-in and user-defined data hazards."""

    @classmethod
    def draw(cls, level: int, sd: Floats, mean: Floats, rng: np.random.Generator) -> Self:
        """Sample the parameters of one injection. `sd` and `mean` have shape (channels,)."""

    def __call__(self, windows: Windows, rng: np.random.Generator) -> Windows:
        """Return `windows`, of shape (windows, channels, steps), with the hazard applied."""


@dataclass(frozen=True)
class LabelledBatch:
    windows: Windows
    standby_windows: Windows
    """The same windows from standby sensors, without the data hazards."""
    true_classes: Ints
    baseline_classes: Ints


class TaskGenerator:
    def __init__(self, bundle: Bundle, holdout: Dataset) -> None:
        self.bundle, self.holdout = bundle, holdout
        self.sd, self.mean = bundle.reference.compute_channel_statistics()
        self._true_classes: Ints = np.zeros(len(holdout), int)
        if holdout.y is not None:
            # A class that the bundle lacks gets an index that is never predicted.
            indices = (find_name_index(name, bundle.classes) for name in holdout.classes)
            class_map = [len(bundle.classes) if index is None else index for index in indices]
            self._true_classes = np.array(class_map)[holdout.y]
        self._baseline_classes = bundle.bare(holdout.x).argmax(1)

    def sample_batch(
        self, rng: np.random.Generator, hazards: Sequence[DataHazard] = (), imbalance: float = 0
    ) -> LabelledBatch:
        """`imbalance` is the share of the normal faulty windows that healthy ones replace."""
        rows = draw_batch(
            self._true_classes, self.bundle.healthy, 0, WINDOWS_PER_TASK, rng, imbalance
        )
        windows = self.holdout.x[rows]
        for hazard in hazards:
            windows = hazard(windows, rng)
        return LabelledBatch(
            windows, self.holdout.x[rows], self._true_classes[rows], self._baseline_classes[rows]
        )
