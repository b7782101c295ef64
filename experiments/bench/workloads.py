"""Three task sizes on simulated data, and the bundles that every system under test runs."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipelines.arrays import Ints, Windows
from pipelines.bundle import Bundle
from pipelines.data.dataset import Dataset, ReadOptions
from pipelines.data.name_matching import build_channel_names
from pipelines.guard.guard import Guard

CLASSES = ("healthy", "wear", "imbalance", "leak")
_CLASS_PROBABILITIES = (0.55, 0.15, 0.15, 0.15)
_DISTINCT_TASK_COUNT = 16


@dataclass(frozen=True)
class Workload:
    name: str
    shape: tuple[int, int, int]
    """The shape of a task: (windows, channels, steps)."""
    classifier: str
    pipeline_count: int
    in_flight: int

    def simulate_windows(self, window_count: int, seed: int) -> tuple[Windows, Ints]:
        """Return windows and classes. The class sets the correlated channels' means or
        frequencies.
        """
        _, channels, steps = self.shape
        design_rng, rng = np.random.default_rng(0), np.random.default_rng([1, seed])
        y = rng.choice(len(CLASSES), window_count, p=_CLASS_PROBABILITIES)
        mixing = np.eye(channels) + design_rng.normal(0, channels**-0.5 / 2, (channels, channels))
        x = mixing @ rng.standard_normal((window_count, channels, steps))
        if steps == 1:
            x += design_rng.normal(0, 0.8, (len(CLASSES), channels, 1))[y]
        else:
            cycles = design_rng.uniform(0.03, 0.3, (len(CLASSES), channels, 1))[y] * np.arange(
                steps
            )
            x += 2 * np.sin(2 * np.pi * (cycles + rng.random((window_count, channels, 1))))
        return x.astype(np.float32), y

    def build_dataset(self, window_count: int, seed: int) -> Dataset:
        x, y = self.simulate_windows(window_count, seed)
        source = f"{self.name} (simulated)"
        return Dataset(
            x, build_channel_names(self.shape[1]), ReadOptions(), source, y, CLASSES, healthy=0
        )


WORKLOADS = SMALL, MEDIUM, LARGE = (
    Workload("small", (32, 52, 1), "MLP", 1, 128),
    Workload("medium", (32, 10, 128), "CNN", 3, 32),
    Workload("large", (256, 1, 2048), "CNN", 1, 8),
)


@dataclass(frozen=True)
class PreparedWorkload:
    workload: Workload
    bundle_directory: Path
    tasks: list[Windows]
    """Sent round-robin. They are not in the bundle's training data."""
    expected_classes: list[Ints]
    """The in-process guard's classes for each task, which every system must reproduce."""


def prepare_workload(workload: Workload, output_directory: Path) -> PreparedWorkload:
    """Train the bundle under `output_directory` unless it exists, and generate the tasks."""
    bundle_directory = output_directory / "bundles" / workload.name
    if not bundle_directory.exists():
        _train_bundle(workload, bundle_directory)
    tasks = np.split(
        workload.simulate_windows(_DISTINCT_TASK_COUNT * workload.shape[0], 1)[0],
        _DISTINCT_TASK_COUNT,
    )
    expected_classes = [
        prediction.classes for prediction in Guard(Bundle.open(bundle_directory)).answer(tasks)
    ]
    return PreparedWorkload(workload, bundle_directory, tasks, expected_classes)


def _train_bundle(workload: Workload, bundle_directory: Path) -> None:
    from pipelines.training.bundle_writer import stage_directories, write_bundle
    from pipelines.training.guard.calibrate import calibrate_guard
    from pipelines.training.search_space import PipelineConfig, select_classifiers
    from pipelines.training.training_data import TrainingData
    from pipelines.training.trials import ExportSpec, export_pipeline

    rng = np.random.default_rng(0)
    training_data = TrainingData.from_dataset(
        workload.build_dataset(6000 if workload is SMALL else 1200, 0), rng
    )
    classifiers, prior = select_classifiers(training_data.examples), np.zeros(len(CLASSES))
    main_spec = ExportSpec(
        PipelineConfig("none", "z-score", classifiers[workload.classifier]), prior
    )
    specs = [
        *[main_spec] * workload.pipeline_count,
        ExportSpec(PipelineConfig("dropout", "z-score", classifiers["MLP"]), prior),
    ]
    *models, fallback = (
        export_pipeline(training_data.examples, training_data.features, spec, 0.5, seed).model
        for seed, spec in enumerate(specs)
    )
    models_by_name = {
        f"{workload.classifier} {number}": model for number, model in enumerate(models, 1)
    }
    with stage_directories([bundle_directory]) as staging_directories:
        write_bundle(
            staging_directories[0], training_data, models_by_name, ("fallback", fallback), rng
        )
        calibrate_guard(Bundle.open(staging_directories[0]), rng)
