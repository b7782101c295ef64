"""Scores a calibrated bundle through its guard: classification, and flagged healthy windows."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.stats import binomtest

from pipelines.arrays import UNKNOWN_CLASS, Bools, Ints
from pipelines.data.dataset import Dataset
from pipelines.guard.answer import CONTEXT_WINDOWS, Answer, Status
from pipelines.guard.batches import merge_batches, predict_batches
from pipelines.guard.guard import Guard
from pipelines.metrics import compute_confusion_matrix, compute_macro_f1

TRAINING_TITLE = "Training"
"""The title of the part of the data that the detectors were fitted to."""
_BATCH_SIZE = 40


@dataclass(frozen=True)
class Assessment:
    title: str
    caveat: str
    accuracy: float
    macro_f1: float
    unknown: float | None
    """The fraction predicted `unknown`, or None if the guard was not applied."""
    confusion: list[list[int]]
    """Counts by true class and predicted class. The last column is `unknown`."""

    @classmethod
    def from_predictions(
        cls,
        title: str,
        caveat: str,
        true_classes: Ints,
        predicted_classes: Ints,
        class_count: int,
        is_guarded: bool = True,
    ) -> Self:
        return cls(
            title,
            caveat,
            float(np.mean(predicted_classes == true_classes)),
            compute_macro_f1(true_classes, predicted_classes),
            float(np.mean(predicted_classes == UNKNOWN_CLASS)) if is_guarded else None,
            compute_confusion_matrix(true_classes, predicted_classes, class_count).tolist(),
        )

    @property
    def class_counts(self) -> list[int]:
        """The number of scored windows of each true class."""
        return [sum(row) for row in self.confusion]

    @property
    def window_count(self) -> int:
        return sum(self.class_counts)


@dataclass(frozen=True)
class FalseAlarmMeasurement:
    title: str
    window_count: int
    """The healthy windows or, in a bundle with no healthy class, all windows."""
    flagged_count: int
    """Those that are `unknown` or `untrusted`."""

    @classmethod
    def from_answer(cls, title: str, answer: Answer, is_healthy: Bools) -> Self:
        is_flagged = (answer.classes == UNKNOWN_CLASS) | (answer.status == Status.UNTRUSTED)
        return cls(title, int(is_healthy.sum()), int(is_flagged[is_healthy].sum()))

    @property
    def rate(self) -> float:
        return self.flagged_count / self.window_count

    def compute_rate_interval(self) -> tuple[float, float]:
        """Return the 95% Wilson interval of `rate`, which assumes independent windows."""
        low, high = binomtest(self.flagged_count, self.window_count).proportion_ci(method="wilson")
        return float(low), float(high)


def predict_sample(
    guard: Guard, dataset: Dataset, is_selected: Bools, max_values: int
) -> tuple[Ints, Answer]:
    """Return the indices and the predictions of the windows of `is_selected`, which has some.

    Each window has the preceding ones of its recording as context. If they hold over `max_values`
    readings, only evenly spaced runs of each class are predicted.
    """
    indices = np.flatnonzero(is_selected)
    if (stride := 1 + len(indices) * dataset.x[0].size // max_values) > 1:
        y = np.zeros(len(indices), int) if dataset.y is None else dataset.y[indices]
        run_length = int(np.clip(len(indices) // (10 * stride), 1, _BATCH_SIZE))
        is_kept = np.zeros(len(indices), bool)
        for label in np.unique(y):
            is_kept[y == label] = np.arange(np.sum(y == label)) // run_length % stride == 0
        indices = indices[is_kept]
    with_context = np.unique((indices[:, None] - np.arange(CONTEXT_WINDOWS + 1)).clip(min=0))
    is_stream_start = np.diff(with_context, prepend=-2) > 1
    for series in (dataset.group, dataset.machine):
        if series is not None:
            is_stream_start[1:] |= series[with_context[1:]] != series[with_context[:-1]]
    streams = replace(dataset.take(with_context), machine=is_stream_start.cumsum().astype(str))
    answer = merge_batches(predict_batches(guard, streams, _BATCH_SIZE))
    rows = np.searchsorted(with_context, indices)
    return indices, Answer(answer.classes[rows], answer.probabilities[rows], answer.status[rows])
