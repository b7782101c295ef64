"""Loads each testbed machine's data, and builds its bundle and its held-out windows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from experiments.testbed.task_generator import WINDOWS_PER_TASK, TaskGenerator
from fognode.wire.limits import MAX_TENSOR_BYTES
from orchestrator.serving.ray_runtime import parallel_map
from pipelines.bundle import Bundle
from pipelines.data.dataset import Dataset, ReadOptions
from pipelines.data.loader import load_dataset, load_machine_datasets
from pipelines.data.name_matching import find_name_index, format_list
from pipelines.data.splitting import split_dataset
from pipelines.errors import InputError
from pipelines.training.bundle_writer import copy_bundle
from pipelines.training.train import train_bundles

DEFAULT_MACHINE_COUNT = 5
HOLDOUT_FRACTION = 0.25

ProgressCallback = Callable[[str, float], None]


@dataclass(frozen=True)
class MachineDatasets:
    """One dataset for each machine. If `bundle` is set, all machines run it and none is trained."""

    datasets: Sequence[Dataset]
    source: str
    notes: tuple[str, ...]
    bundle: Bundle | None = None

    def __post_init__(self) -> None:
        if (task_bytes := WINDOWS_PER_TASK * self.datasets[0].x[:1].nbytes) > MAX_TENSOR_BYTES:
            raise InputError(
                f"a task of {WINDOWS_PER_TASK} windows is {task_bytes >> 20} MiB, and the limit is "
                f"{MAX_TENSOR_BYTES >> 20} MiB: use a shorter window"
            )

    @classmethod
    def from_source(
        cls,
        data: str,
        read_options: ReadOptions,
        seed: int,
        bundle_directory: Path | None = None,
        machine_count: int = DEFAULT_MACHINE_COUNT,
    ) -> MachineDatasets:
        if bundle_directory is None:
            partitions = load_machine_datasets(data, read_options, machine_count, seed)
            # A partition's source ends with ", " and the name of the partition.
            return cls(partitions, partitions[0].source.rpartition(", ")[0], partitions[0].notes)
        bundle = Bundle.open(bundle_directory.resolve())
        dataset = load_dataset(
            data, read_options.merge_with_defaults(bundle.read_options), bundle.channels
        )
        if dataset.y is None and len(bundle.classes) > 1:
            raise InputError(f"{data} has no labels to score the bundle against: name their column")
        if dataset.x.shape[2] != bundle.steps:
            raise InputError(
                f"{bundle_directory} takes windows of {bundle.steps} steps, and {data} has "
                f"{dataset.x.shape[2]}"
            )
        if dataset.held_out is not None:
            dataset = dataset.take(dataset.held_out)
        dataset = _filter_known_classes(bundle, dataset)
        notes = (*dataset.notes, *_check_training_overlap(bundle, dataset))
        return cls([dataset] * machine_count, dataset.source, notes, bundle)

    @property
    def machine_names(self) -> list[str]:
        return [f"machine-{number}" for number in range(1, len(self.datasets) + 1)]

    def build_task_generators(
        self,
        bundles_directory: Path,
        budget_s: float,
        seed: int,
        progress: ProgressCallback | None = None,
    ) -> dict[str, TaskGenerator]:
        """Return a task generator for each machine, by machine name.

        Trains or copies the bundles into `bundles_directory`, unless they all exist. Training needs
        a running Ray.
        """
        names = self.machine_names
        directories = [bundles_directory.resolve() / name for name in names]
        is_bundle_missing = not all(map(Path.is_dir, directories))
        if self.bundle:
            if is_bundle_missing:
                for directory in directories:
                    copy_bundle(self.bundle.directory, directory)
            return dict.fromkeys(
                names, TaskGenerator(Bundle.open(directories[0]), self.datasets[0])
            )
        rng = np.random.default_rng(seed)
        training_sets, holdouts = zip(
            *(split_dataset(d, HOLDOUT_FRACTION, rng) for d in self.datasets), strict=True
        )
        if is_bundle_missing:
            train_bundles(
                training_sets,
                directories,
                budget_s=budget_s,
                seed=seed,
                map=parallel_map,
                progress=progress,
            )
        return {
            name: TaskGenerator(Bundle.open(directory), holdout)
            for name, directory, holdout in zip(names, directories, holdouts, strict=True)
        }


def _filter_known_classes(bundle: Bundle, dataset: Dataset) -> Dataset:
    """Drop the windows whose class `bundle` lacks: it misclassifies them even with no hazard."""
    unknown_classes = [
        name for name in dataset.classes if find_name_index(name, bundle.classes) is None
    ]
    if dataset.y is None or not unknown_classes:
        return dataset
    is_known = ~np.isin(np.array(dataset.classes)[dataset.y], unknown_classes)
    if not is_known.any():
        raise InputError(
            f"{dataset.source} has the classes {format_list(unknown_classes)}, and the bundle has "
            f"{format_list(bundle.classes)}: use the same class names in both"
        )
    note = (
        f"Excluded {np.sum(~is_known):,} windows of classes that the bundle lacks: "
        f"{format_list(unknown_classes)}."
    )
    return replace(dataset.take(is_known), notes=(*dataset.notes, note))


def _check_training_overlap(bundle: Bundle, dataset: Dataset) -> list[str]:
    training_windows = {window.tobytes() for window in bundle.reference.x[~bundle.reference.unseen]}
    overlap_count = sum(window.tobytes() in training_windows for window in dataset.x)
    note = (
        f"The bundle was trained on at least {overlap_count:,} of these {len(dataset):,} windows, "
        "so its scores are optimistic. Use held-out data."
    )
    return [note] if overlap_count else []
