"""The paper's two tabular data sets, scaled to [0, 1] and split for training and testing."""

from dataclasses import dataclass

import numpy as np

from pipelines.arrays import Bools, Ints, Predictor, Windows
from pipelines.data.dataset import Dataset, ReadOptions
from pipelines.data.loader import load_dataset

_TEST_FRACTION = 0.3


def load_datasets() -> tuple[Dataset, Dataset]:
    """Return tep and steel-plates, with one row per window."""
    return load_dataset("tep:", ReadOptions(window=1)), load_dataset("steel-plates:")


@dataclass(frozen=True)
class TabularSplit:
    """A training set and a test set. Each x has shape (rows, variables, 1)."""

    name: str
    variables: tuple[str, ...]
    classes: tuple[str, ...]
    healthy: int | None
    train_x: Windows
    train_y: Ints
    test_x: Windows
    test_y: Ints

    @classmethod
    def from_shuffled_rows(cls, name: str, dataset: Dataset, seed: int) -> TabularSplit:
        """Return the paper's split: scale all rows together, then split them 70/30 at random.

        Rows that the publisher holds out are not used.
        """
        dataset = dataset if dataset.held_out is None else dataset.take(~dataset.held_out)
        test_mask = np.random.default_rng(seed).permutation(len(dataset)) < _TEST_FRACTION * len(
            dataset
        )
        return cls._from_masks(name, dataset, test_mask, np.ones_like(test_mask))

    @classmethod
    def from_held_out_runs(cls, name: str, dataset: Dataset) -> TabularSplit:
        """Return the publisher's split, scaled by the range of its training runs."""
        assert dataset.held_out is not None
        return cls._from_masks(name, dataset, dataset.held_out, ~dataset.held_out)

    @classmethod
    def _from_masks(
        cls, name: str, dataset: Dataset, test_mask: Bools, scaling_mask: Bools
    ) -> TabularSplit:
        assert dataset.y is not None
        low, span = dataset.x[scaling_mask].min(0), np.ptp(dataset.x[scaling_mask], axis=0)
        x, y = (dataset.x - low) / np.where(span > 0, span, 1), dataset.y.astype(np.int64)
        arrays = x[~test_mask], y[~test_mask], x[test_mask], y[test_mask]
        return cls(name, dataset.channels, dataset.classes, dataset.healthy, *arrays)

    def sample_attack_rows(
        self, is_correct: Bools, max_rows: int | None, seed: int
    ) -> tuple[Windows, Ints]:
        """Return (x, y) for random test rows where `is_correct`: `max_rows` of them, or all."""
        indices = np.random.default_rng(seed).permutation(np.flatnonzero(is_correct))[:max_rows]
        return self.test_x[indices], self.test_y[indices]

    def find_correct_rows(self, model: Predictor) -> Bools:
        """Return a mask of the test rows that `model` classifies correctly."""
        return np.asarray(model(self.test_x).argmax(1) == self.test_y)
