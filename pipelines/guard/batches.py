"""Runs the guard on a whole data set, in the batches and with the context of a live source."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
from numpy.typing import NDArray

from pipelines.arrays import Ints
from pipelines.data.dataset import Dataset
from pipelines.guard.answer import CONTEXT_WINDOWS, Answer, Deviations
from pipelines.guard.guard import Guard

_BATCHES_PER_CALL = 256


@dataclass(frozen=True)
class Batch:
    window_indices: Ints
    """Indices into the data set, in time order."""
    answer: Answer


def split_into_batches(dataset: Dataset, batch_size: int) -> list[Ints]:
    """Return the window indices of each batch, ordered by first window.

    A batch has at most `batch_size` windows, all of one machine and one file.
    """
    batches = [
        indices[start : start + batch_size]
        for indices in _group_windows(dataset, dataset.machine, dataset.file)
        for start in range(0, len(indices), batch_size)
    ]
    return sorted(batches, key=lambda indices: int(indices[0]))


def get_context_indices(dataset: Dataset, batches: Sequence[Ints]) -> list[Ints]:
    """Return, for each of `batches`, the indices of the same machine's preceding windows.

    There are at most `CONTEXT_WINDOWS`, oldest first. They continue across gaps and files.
    """
    machine_indices = _group_windows(dataset, dataset.machine)
    machine_ids, positions = np.empty((2, len(dataset)), int)
    for machine_id, indices in enumerate(machine_indices):
        machine_ids[indices], positions[indices] = machine_id, np.arange(len(indices))
    return [
        machine_indices[machine_ids[batch[0]]][: positions[batch[0]]][-CONTEXT_WINDOWS:]
        for batch in batches
    ]


def predict_batches(
    guard: Guard, dataset: Dataset, batch_size: int, disabled_channels: Collection[str] = ()
) -> list[Batch]:
    """Return the guard's answer for each batch of `split_into_batches`, given its context."""
    batches = split_into_batches(dataset, batch_size)
    inputs = zip(batches, get_context_indices(dataset, batches), strict=True)
    answers: list[Answer] = []
    for chunk in batched(inputs, _BATCHES_PER_CALL, strict=False):
        answers += guard.answer(
            [dataset.x[indices] for indices, _ in chunk],
            context=[dataset.x[indices] for _, indices in chunk],
            disabled_channels=disabled_channels,
        )
    return [Batch(*pair) for pair in zip(batches, answers, strict=True)]


def merge_batches(batches: Sequence[Batch]) -> Answer:
    """Return the per-window fields of `batches` in data set order, without notes or findings."""
    order = np.argsort(np.concatenate([batch.window_indices for batch in batches]))
    answers = [batch.answer for batch in batches]
    classes, probabilities, status, anomaly_score = (
        np.concatenate([getattr(answer, name) for answer in answers])[order]
        for name in ("classes", "probabilities", "status", "anomaly_score")
    )
    deviations = Deviations.concatenate([each.deviations for each in answers if each.deviations])
    return Answer(
        classes, probabilities, status, anomaly_score=anomaly_score, deviations=deviations[order]
    )


def _group_windows(dataset: Dataset, *keys: NDArray[np.str_] | None) -> list[Ints]:
    """Return the window indices of each distinct combination of `keys`, in time order."""
    window_count, positions = len(dataset), dataset.stream_position
    group_ids = np.zeros(window_count, int)
    for names in keys:
        if names is not None:
            group_ids = group_ids * window_count + np.unique(names, return_inverse=True)[1]
    order = np.lexsort([np.arange(window_count) if positions is None else positions, group_ids])
    return np.split(order, np.flatnonzero(np.diff(group_ids[order])) + 1)
