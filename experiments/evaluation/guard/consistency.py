"""Checks that a window's result does not depend on the batch size, and that repeats are marked."""

import math
from dataclasses import replace
from itertools import combinations

import numpy as np

from experiments.evaluation.measurements import Measurement
from experiments.evaluation.workspace import predict_windows
from pipelines.arrays import Bools
from pipelines.data.dataset import Dataset
from pipelines.guard.answer import CONTEXT_WINDOWS, Status
from pipelines.guard.guard import Guard

_BATCH_SIZES = (1, 7, 40)
_MAX_COMPARED_WINDOWS = 2000
_REPEAT_COUNT = 80


def measure_batch_agreement(guard: Guard, dataset: Dataset, detail: str = "") -> Measurement:
    """Return the fraction of windows with the same class and status at every batch size."""
    dataset = dataset.take(np.arange(min(len(dataset), _MAX_COMPARED_WINDOWS)))
    answers = [predict_windows(guard, dataset, batch_size) for batch_size in _BATCH_SIZES]
    is_equal = np.logical_and.reduce(
        [
            (first.classes == second.classes) & (first.status == second.status)
            for first, second in combinations(answers, 2)
        ]
    )
    name = "Same result in batches of 1, 7 and 40"
    return Measurement.from_mask(name, is_equal, (">=", 0.99), detail)


def measure_repeat_delay(guard: Guard, dataset: Dataset, is_healthy: Bools) -> Measurement:
    """Repeat an `ok` window, and return the copy from which all are marked at every batch size.

    The value is NaN if the last copy is `ok`, or if no healthy window is `ok`.
    """
    name, target = "Repeated buffer marked from copy", 3
    answer = predict_windows(guard, dataset)
    is_candidate = is_healthy & (answer.status == Status.OK) & (answer.classes >= 0)
    if not len(candidates := np.flatnonzero(is_candidate)):
        return Measurement(name, math.nan, 0, ("<=", target))
    index = int(candidates[len(candidates) // 2])
    indices = np.arange(max(index - CONTEXT_WINDOWS, 0), index + 1 + _REPEAT_COUNT).clip(max=index)
    stream = replace(dataset.take(indices), machine=None, file=None)
    is_ok = np.logical_or.reduce(
        [
            predict_windows(guard, stream, batch_size).status[-_REPEAT_COUNT:] == Status.OK
            for batch_size in _BATCH_SIZES
        ]
    )
    first_marked_copy = int(np.flatnonzero(is_ok).max(initial=-1)) + 2
    return Measurement(
        name, math.nan if is_ok[-1] else first_marked_copy, _REPEAT_COUNT, ("<=", target)
    )
