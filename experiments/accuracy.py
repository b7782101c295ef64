"""Measures the accuracy of default bundles on held-out public data.

Usage: `python -m experiments.accuracy OUT [CASE...]`. Each case trains one
bundle and writes its metrics to OUT, so cases can be run separately.
"""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Generator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import psutil
import typer
from sklearn.model_selection import StratifiedKFold

from experiments.diagnosis import split_train_test
from orchestrator.serving.ray_runtime import parallel_map, start_local_ray
from pipelines.arrays import UNKNOWN_CLASS, Bools, Ints
from pipelines.bundle import Bundle
from pipelines.data.dataset import Dataset, ReadOptions
from pipelines.data.loader import load_dataset
from pipelines.guard.batches import predict_batches
from pipelines.guard.guard import Guard
from pipelines.metrics import compute_macro_f1
from pipelines.training import DEFAULT_BUDGET_S
from pipelines.training.train import train_bundles

type PredictFunction = Callable[[Dataset], Ints]
type TrainFunction = Callable[[Dataset], PredictFunction]
type Metrics = dict[str, float]

_TEST_FRACTION = 0.25
_BATCH_SIZE = 40
_CWRU_FAULT_SIZES = ("0.007 in", "0.021 in")


def _load_train_test_split(dataset_name: str) -> tuple[Dataset, Dataset]:
    return split_train_test(load_dataset(dataset_name), _TEST_FRACTION, np.random.default_rng(0))


def _score_predictions(test: Dataset, predicted_classes: Ints) -> Metrics:
    assert test.y is not None
    return {
        "windows": len(test),
        "accuracy": np.mean(predicted_classes == test.y).item(),
        "macro-F1": compute_macro_f1(test.y, predicted_classes),
        "unknown": np.mean(predicted_classes == UNKNOWN_CLASS).item(),
    }


def _evaluate_holdout(dataset_name: str, train: TrainFunction) -> Metrics:
    training_data, test = _load_train_test_split(dataset_name)
    return _score_predictions(test, train(training_data)(test))


def _evaluate_steel_plates_fold(fold_index: int, train: TrainFunction) -> Metrics:
    """Evaluate one of five shuffled, stratified folds, the usual protocol for this data set."""
    data = load_dataset("steel-plates", ReadOptions())
    splits = list(StratifiedKFold(5, shuffle=True, random_state=0).split(data.x, data.y))
    training_data, test = map(data.take, splits[fold_index])
    return _score_predictions(test, train(training_data)(test))


def _evaluate_cwru_with_noise(train: TrainFunction) -> Metrics:
    """Evaluate with added white noise, at SNRs relative to each recording's power."""
    training_data, test = _load_train_test_split("cwru")
    predict, rng = train(training_data), np.random.default_rng(1)
    assert test.group is not None
    signal_sd = np.array([test.x[test.group == group].std() for group in test.group])[:, None, None]
    metrics = _score_predictions(test, predict(test))
    for snr_db in (3, 0, -5):
        noise = rng.standard_normal(test.x.shape, np.float32) * signal_sd * 10 ** (-snr_db / 20)
        predicted_classes = predict(replace(test, x=test.x + noise))
        metrics[f"accuracy at {snr_db} dB"] = np.mean(predicted_classes == test.y).item()
    return metrics


def _evaluate_unseen_fault(dataset_name: str, fault: str | None, train: TrainFunction) -> Metrics:
    """Train without `fault`, or without any fault if None, and score all excluded windows."""
    training_data, test = _load_train_test_split(dataset_name)
    full_data = load_dataset(dataset_name, ReadOptions())
    faults = [index for index in range(len(full_data.classes)) if index != full_data.healthy]
    excluded_classes = faults if fault is None else [full_data.classes.index(fault)]

    def is_unseen(data: Dataset) -> Bools:
        assert data.y is not None
        return np.isin(data.y, excluded_classes)

    predict = train(training_data.take(~is_unseen(training_data)))
    unseen_predictions, test = (
        predict(full_data.take(is_unseen(full_data))),
        test.take(~is_unseen(test)),
    )
    return _score_predictions(test, predict(test)) | {
        "unseen as unknown": np.mean(unseen_predictions == UNKNOWN_CLASS).item(),
        "unseen as healthy": np.mean(unseen_predictions == full_data.healthy).item(),
    }


def _evaluate_cwru_across_sizes(training_fault_size: str, train: TrainFunction) -> Metrics:
    """Train on faults of `training_fault_size`, and test on those of the other size."""
    data = load_dataset("cwru", ReadOptions())
    is_other_size = np.asarray(
        data.regime == _CWRU_FAULT_SIZES[1 - _CWRU_FAULT_SIZES.index(training_fault_size)]
    )
    test = data.take(is_other_size)
    predicted_classes = train(data.take(~is_other_size))(test)
    return _score_predictions(test, predicted_classes) | {
        "as healthy": np.mean(predicted_classes == data.healthy).item()
    }


_CWRU_FAULTS = ("ball", "inner race", "outer race")
CASES: dict[str, Callable[[TrainFunction], Metrics]] = {
    "hydraulic": partial(_evaluate_holdout, "hydraulic"),
    "tep": partial(_evaluate_holdout, "tep"),
    **{f"steel-plates-{fold + 1}": partial(_evaluate_steel_plates_fold, fold) for fold in range(5)},
    "steel-plates-blocks": partial(_evaluate_holdout, "steel-plates"),
    "cwru": _evaluate_cwru_with_noise,
    **{
        f"cwru-without-{fault.split()[0]}": partial(_evaluate_unseen_fault, "cwru", fault)
        for fault in _CWRU_FAULTS
    },
    **{
        f"{name}-healthy-alone": partial(_evaluate_unseen_fault, name, None)
        for name in ("cwru", "tep", "hydraulic")
    },
    **{
        f"cwru-from-{size.split()[0]}": partial(_evaluate_cwru_across_sizes, size)
        for size in _CWRU_FAULT_SIZES
    },
}


@contextlib.contextmanager
def _measure_resource_usage(metrics: Metrics) -> Generator[None]:
    """Add to `metrics` the wall time, and the peak PSS memory of this process and its children."""
    stop_event, start, memory_samples = threading.Event(), time.monotonic(), [0]

    def sample_memory() -> None:
        while not stop_event.wait(0.5):
            with contextlib.suppress(psutil.Error):
                processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
                memory_samples.append(sum(process.memory_full_info().pss for process in processes))

    threading.Thread(target=sample_memory, daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()
    metrics |= {"seconds": time.monotonic() - start, "GB": max(memory_samples) / 1e9}


def _train_predictor(
    bundle_directory: Path, resource_usage: Metrics, data: Dataset
) -> PredictFunction:
    start = time.monotonic()
    with (
        _measure_resource_usage(resource_usage),
        start_local_ray(),
    ):
        budget_s = DEFAULT_BUDGET_S - (time.monotonic() - start)
        (trained,) = train_bundles(
            [data],
            [bundle_directory],
            budget_s=budget_s,
            map=parallel_map,
        )
    resource_usage["configurations"] = trained.configurations_tried
    return partial(_predict_classes, Guard(Bundle.open(bundle_directory)))


def _predict_classes(guard: Guard, data: Dataset) -> Ints:
    """Predict in the same batches as `fogward predict` does by default."""
    predicted_classes = np.empty(len(data), int)
    for batch in predict_batches(guard, data, _BATCH_SIZE):
        predicted_classes[batch.window_indices] = batch.answer.classes
    return predicted_classes


def main(
    output_directory: Annotated[Path, typer.Argument(metavar="OUT")],
    cases: Annotated[list[str] | None, typer.Argument()] = None,
) -> None:
    if unknown_cases := set(cases or ()) - set(CASES):
        raise typer.BadParameter(
            f"unknown case {', '.join(unknown_cases)}: choose from {', '.join(CASES)}"
        )
    for case in cases or CASES:
        resource_usage: Metrics = {}
        metrics = (
            CASES[case](partial(_train_predictor, output_directory / case, resource_usage))
            | resource_usage
        )
        (output_directory / f"{case}.json").write_text(json.dumps(metrics))
        print(f"{case}: " + ", ".join(f"{name} {value:.4g}" for name, value in metrics.items()))


if __name__ == "__main__":
    typer.run(main)
