"""Loads the data sets, and trains or reopens their bundles, with the product's own code."""

import gzip
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

import numpy as np

from pipelines.arrays import UNKNOWN_CLASS, Bools, Ints
from pipelines.bundle import MANIFEST_FILE_NAME, Bundle
from pipelines.data import ajp_simulator
from pipelines.data.dataset import Dataset, ReadOptions
from pipelines.data.loader import load_dataset
from pipelines.data.splitting import split_dataset
from pipelines.guard.answer import Answer, Status
from pipelines.guard.batches import merge_batches, predict_batches
from pipelines.guard.guard import Guard
from pipelines.training.train import train_bundles

DEFAULT_BATCH_SIZE = 40
_TEST_FRACTION = 0.25

type Detector = Callable[[Dataset], Answer]
"""Predicts every window of a data set, in order: the guard, or a baseline."""


@dataclass
class Workspace:
    data_directory: Path
    output_directory: Path
    budget_s: float
    reuse: bool
    """Whether a bundle that an earlier run left in `output_directory` is used without training."""
    _trained_names: set[str] = field(default_factory=set)

    def train_guard(self, name: str, dataset: Dataset) -> Guard:
        return self.train_guards({name: dataset})[0]

    def prepare_labelled_case(self, name: str) -> tuple[Guard, Dataset, Ints]:
        """Return a labelled bundle's guard, its test windows in time order, and their classes."""
        is_simulated = name == ajp_simulator.DATASET_NAME
        data = load_dataset(name if is_simulated else f"{name}:{self.data_directory}")
        training, test = split_dataset(data, _TEST_FRACTION, np.random.default_rng(0))
        assert test.y is not None
        return self.train_guard(f"{name}-labelled", training), test, test.y

    def train_guards(self, datasets: Mapping[str, Dataset]) -> list[Guard]:
        """Return a guard for each of `datasets`, whose keys name the bundle directories."""
        directories = {name: self.output_directory / "bundles" / name for name in datasets}
        names = [
            name
            for name, directory in directories.items()
            if name not in self._trained_names
            and not (self.reuse and (directory / MANIFEST_FILE_NAME).exists())
        ]
        if names:
            print(f"Training {', '.join(names)}", file=sys.stderr)
            train_bundles(
                [datasets[name] for name in names],
                [directories[name] for name in names],
                budget_s=self.budget_s,
            )
            self._trained_names.update(names)
        return [Guard(Bundle.open(directory)) for directory in directories.values()]


def load_rows(
    path: Path, is_selected: Bools, read_options: ReadOptions, bundle: Bundle | None = None
) -> Dataset:
    """Load the data rows of the CSV file `path` that `is_selected` marks, with unchanged text.

    The rows are read for training or, with `bundle`, for prediction. The loader sees no other row,
    so nothing that it infers can leak from the test period into training.
    """
    content = path.read_bytes()
    is_compressed = path.suffix == ".gz"
    header, *lines = (gzip.decompress(content) if is_compressed else content).splitlines(True)
    content = b"".join([header, *compress(lines, is_selected)])
    with tempfile.TemporaryDirectory() as directory:
        copy = Path(directory, path.name)
        copy.write_bytes(gzip.compress(content, 1) if is_compressed else content)
        if bundle is None:
            return load_dataset(str(copy), read_options)
        return load_dataset(
            str(copy), read_options.merge_with_defaults(bundle.read_options), bundle.channels
        )


def predict_windows(guard: Guard, dataset: Dataset, batch_size: int = DEFAULT_BATCH_SIZE) -> Answer:
    """Return what `fogward predict` returns for `dataset`."""
    return merge_batches(predict_batches(guard, dataset, batch_size))


def find_flagged_windows(answer: Answer) -> Bools:
    """Return a mask of the windows that are `unknown` or `untrusted`."""
    return np.asarray((answer.classes == UNKNOWN_CLASS) | (answer.status == Status.UNTRUSTED))
