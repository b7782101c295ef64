"""Measures the guard on held-out windows.

Usage: `python -m experiments.diagnosis MEASURE DATA`. Bundles are trained from the
default candidate pipelines, and never on test windows.
"""

import json
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import typer

from experiments.evaluation.guard_metrics import (
    GuardTestSet,
    Scores,
    count_hidden_faults,
    score_attacks,
    score_factorial,
    score_false_alarms,
    score_sensor_faults,
)
from pipelines.bundle import Bundle
from pipelines.data.dataset import Dataset, ReadOptions
from pipelines.data.loader import load_dataset, load_machine_datasets
from pipelines.data.splitting import build_folds, split_dataset
from pipelines.guard.guard import Guard
from pipelines.training.train import train_bundles

type TrainTestSplit = tuple[Dataset, Dataset]
type TrainFunction = Callable[[Sequence[TrainTestSplit]], list[GuardTestSet]]

_TEST_FRACTION = 0.3
_FOLD_COUNT = 3


def split_train_test(
    data: Dataset, test_fraction: float, rng: np.random.Generator
) -> TrainTestSplit:
    """Return the publisher's split if `data` has one, else a random one of `test_fraction`."""
    if data.held_out is not None:
        return data.take(~data.held_out), data.take(data.held_out)
    return split_dataset(data, test_fraction, rng)


def _evaluate_plant(data_source: str, train: TrainFunction, rng: np.random.Generator) -> Scores:
    """Evaluate five machines under FAIR's factorial and under other sensor fault models."""
    datasets = load_machine_datasets(data_source, ReadOptions())
    test_sets = train([split_train_test(data, _TEST_FRACTION, rng) for data in datasets])
    return score_factorial(test_sets, rng) | score_sensor_faults(test_sets, rng)


def _evaluate_false_alarms(
    data_source: str, train: TrainFunction, rng: np.random.Generator
) -> Scores:
    """Evaluate the publisher's test split if there is one, else cross-validate over all windows."""
    data = load_dataset(data_source)
    if data.held_out is not None:
        return score_false_alarms(train([split_train_test(data, _TEST_FRACTION, rng)]))
    splits = [
        (data.take(train_indices), data.take(test_indices))
        for train_indices, test_indices in build_folds(data, _FOLD_COUNT, rng)
    ]
    return score_false_alarms([train([split])[0] for split in splits])


def _evaluate_attacks(data_source: str, train: TrainFunction, rng: np.random.Generator) -> Scores:
    """Evaluate one bundle under each level of `adversarial` and `physical`."""
    return score_attacks(
        train([split_train_test(load_dataset(data_source), _TEST_FRACTION, rng)])[0], rng
    )


def _iter_leave_one_fault_out(data: Dataset) -> Iterator[tuple[int, TrainTestSplit]]:
    """Yield each fault with a split whose test set is its runs, including their healthy start."""
    assert data.y is not None
    for fault in sorted(set(data.y.tolist()) - {data.healthy}):
        group = data.y if data.group is None else data.group
        is_test = np.isin(group, group[data.y == fault])
        yield fault, (data.take(~is_test), data.take(is_test))


def _evaluate_hidden_faults(
    data_source: str, train: TrainFunction, rng: np.random.Generator
) -> Scores:
    """Hold out each fault in turn. The bundles share one diagnoser, to save training time."""
    total: Counter[str] = Counter()
    splits = dict(_iter_leave_one_fault_out(load_dataset(data_source)))
    for fault, test_set in zip(splits, train(list(splits.values())), strict=True):
        counts = count_hidden_faults(test_set, np.flatnonzero(test_set.y == fault), rng)
        print(test_set.data.classes[fault], counts, file=sys.stderr)
        total.update(counts)
    return dict(total)


def main(
    measure: Literal["plant", "alarms", "hidden", "attacks"],
    data: str,
    seed: Annotated[int, typer.Option(ge=0)] = 0,
) -> None:
    with tempfile.TemporaryDirectory() as temp_directory:

        def train_guards(splits: Sequence[TrainTestSplit]) -> list[GuardTestSet]:
            directories = [Path(tempfile.mkdtemp(dir=temp_directory)) for _ in splits]
            train_bundles(
                [training_data for training_data, _ in splits], directories, budget_s=0, seed=seed
            )
            guards = [Guard(Bundle.open(directory)) for directory in directories]
            return [
                GuardTestSet(guard, test) for guard, (_, test) in zip(guards, splits, strict=True)
            ]

        evaluate = {
            "plant": _evaluate_plant,
            "alarms": _evaluate_false_alarms,
            "hidden": _evaluate_hidden_faults,
            "attacks": _evaluate_attacks,
        }[measure]
        scores = evaluate(data, train_guards, np.random.default_rng(seed))
    print(json.dumps({name: round(float(score), 4) for name, score in scores.items()}, indent=1))


if __name__ == "__main__":
    typer.run(main)
