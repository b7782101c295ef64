"""One classifier trial: fit a model, then predict on clean, noisy and unseen-fault windows."""

import importlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from experiments.reproduce.rotating.datasets import TEST, TRAIN, VALIDATION, BenchmarkDataset
from experiments.reproduce.rotating.models import (
    MODELS,
    ClassifierBudget,
    ClassPredictions,
    ScalingMethod,
    fit_model,
)
from experiments.reproduce.rotating.paper_results import SNR_DB
from experiments.reproduce.timing import measure_cpu_time
from pipelines.arrays import Ints, Windows
from pipelines.training.augmentation import add_noise, compute_window_std

NOISE_MODELS = ("rf-fft", "svm-fft", "cnn2d-frequency")
_PRELOADED_MODULES = {
    "forest": "sklearn.ensemble",
    "svm": "sklearn.calibration",
    "cnn": "torch._dynamo",
}
"""Imported before training is timed. A torch optimizer imports `torch._dynamo` on first use."""


@dataclass(frozen=True)
class ClassifierTrial:
    dataset_name: str
    model: str
    shifted: bool = False
    """Whether to use the data set's `shifted_partition`."""
    held_out_class: int | None = None
    """A class to exclude from training."""
    snr_db: int | None = None
    """The SNR of the noise that is added to the training and validation windows."""
    scaling: ScalingMethod = "standard"


@dataclass(frozen=True)
class ClassifierResult:
    training_time_s: float
    true_labels: Ints
    test_predictions: ClassPredictions
    noisy_predictions: dict[int, ClassPredictions] = field(default_factory=dict)
    """For the test windows, by SNR in dB."""
    unseen_predictions: ClassPredictions | None = None
    """For the held-out class or, if there is none, for `other_machine_faults`."""

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.test_predictions.classes == self.true_labels))

    def compute_noisy_accuracy(self, snr_db: int) -> float:
        return float(np.mean(self.noisy_predictions[snr_db].classes == self.true_labels))


type ClassifierResults = Mapping[ClassifierTrial, ClassifierResult]


def add_white_noise(windows: Windows, snr_db: int, seed: int) -> Windows:
    """Return `windows` plus white noise at `snr_db`, relative to each window's own variance.

    The noise depends only on `seed` and `snr_db`, so every model gets the same sample.
    """
    rng = np.random.default_rng([seed, SNR_DB.index(snr_db)])
    return add_noise(windows, compute_window_std(windows), (snr_db, snr_db), rng)


def get_unseen_windows(dataset: BenchmarkDataset, held_out_class: int | None) -> Windows | None:
    return (
        dataset.other_machine_faults
        if held_out_class is None
        else dataset.data.x[dataset.y == held_out_class]
    )


def run_trial(
    datasets: Mapping[str, BenchmarkDataset],
    budget: ClassifierBudget,
    seed: int,
    trial: ClassifierTrial,
) -> ClassifierResult:
    """Fit the model of `trial` on its data set, and return its predictions and training time."""
    dataset = datasets[trial.dataset_name]
    partition = np.where(
        dataset.y == trial.held_out_class,
        -1,
        dataset.shifted_partition if trial.shifted else dataset.partition,
    )
    training_classes = np.unique(dataset.y[partition == TRAIN])
    x = (
        dataset.data.x
        if trial.snr_db is None
        else add_white_noise(dataset.data.x, trial.snr_db, seed)
    )
    training, validation = (
        (
            x[partition == subset, 0],
            np.searchsorted(training_classes, dataset.y[partition == subset]),
        )
        for subset in (TRAIN, VALIDATION)
    )
    importlib.import_module(_PRELOADED_MODULES[MODELS[trial.model].family])
    model, seconds = measure_cpu_time(
        lambda: fit_model(trial.model, training, validation, trial.scaling, budget, seed),
        time.process_time,
    )

    def predict(windows: Windows) -> ClassPredictions:
        predictions = model(windows[:, 0])
        return ClassPredictions(training_classes[predictions.classes], predictions.probabilities)

    is_default_trial = trial == ClassifierTrial(trial.dataset_name, trial.model)
    snr_levels_db = SNR_DB if is_default_trial and trial.model in NOISE_MODELS else [trial.snr_db]
    noisy = {
        snr_db: predict(add_white_noise(dataset.data.x, snr_db, seed)[partition == TEST])
        for snr_db in snr_levels_db
        if snr_db is not None
    }
    unseen_inputs = (
        get_unseen_windows(dataset, trial.held_out_class)
        if is_default_trial or trial.held_out_class is not None
        else None
    )
    unseen = None if unseen_inputs is None else predict(unseen_inputs)
    return ClassifierResult(
        seconds,
        dataset.y[partition == TEST],
        predict(dataset.data.x[partition == TEST]),
        noisy,
        unseen,
    )
