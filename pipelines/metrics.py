"""Classification metrics: macro-F1 and the confusion matrix. Needs only numpy."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipelines.arrays import Floats, Ints


def compute_macro_f1(
    true_labels: ArrayLike, predicted_labels: ArrayLike, weights: ArrayLike | None = None
) -> float:
    """Return the mean F1 over the classes that occur in `true_labels`.

    Labels are class indices or class names. A predicted label that is not a true class, such as
    `UNKNOWN_CLASS`, counts as wrong. `weights` gives the number of occurrences of each label pair.
    """
    true, predicted = np.asarray(true_labels), np.asarray(predicted_labels)
    classes, true_indices = np.unique(true, return_inverse=True)
    predicted_indices = np.searchsorted(classes, predicted).clip(max=len(classes) - 1)
    counts = np.ones(len(true)) if weights is None else np.asarray(weights, float)
    is_known = classes[predicted_indices] == predicted
    return float(
        compute_macro_f1_from_counts(
            np.bincount(true_indices, counts * (true == predicted)),
            np.bincount(true_indices, counts),
            np.bincount(predicted_indices, counts * is_known, len(classes)),
        )
    )


def compute_macro_f1_from_counts(
    correct_counts: NDArray[Any], true_counts: NDArray[Any], predicted_counts: NDArray[Any]
) -> Floats:
    """Return the mean F1 along the last axis, over the classes whose `true_counts` is positive.

    The arrays broadcast against each other. The result is NaN where no class occurs.
    """
    is_present = true_counts > 0
    with np.errstate(invalid="ignore"):
        class_f1 = 2 * correct_counts / (true_counts + predicted_counts)
        macro_f1: Floats = np.where(is_present, class_f1, 0).sum(-1) / is_present.sum(-1)
    return macro_f1


def compute_confusion_matrix(true_labels: Ints, predicted_labels: Ints, class_count: int) -> Ints:
    """Return counts of shape (true class, predicted class), with a last column for `unknown`."""
    cells = true_labels * (class_count + 1) + predicted_labels % (class_count + 1)
    return np.bincount(cells, minlength=class_count * (class_count + 1)).reshape(
        class_count, class_count + 1
    )
