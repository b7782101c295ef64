"""Estimates a batch's macro-F1 without labels, from each window's calibrated confidence.

As in confidence-based performance estimation (CBPE, NannyML), it builds the expected confusion
matrix. Unlike there, the confidence is calibrated with the guard's evidence, `unknown` counts as an
error, and only the classes that are likely to be present are averaged, as with labels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipelines.arrays import Bools, Floats, Ints

_MIN_PROBABILITY = 1e-3
_LOGIT_SHIFTS = np.array([[0.0], [-1.0], [1.0]])
"""No error in the calibration, and the errors that all windows of a batch may share."""
_INTERVAL_Z = 1.645
_MIN_HIDDEN_CLASS_FRACTION = 0.2
"""A class that is never predicted counts if it is expected in this fraction of the windows."""
_PRIOR_WINDOW_COUNT = 20
_BIAS_GRID = np.linspace(-8, 8, 161)


class PerformanceEstimate(NamedTuple):
    macro_f1: float
    low: float
    high: float
    """`low` and `high` bound a nominal 90% interval."""


def to_logit(probabilities: Floats) -> Floats:
    bounded = np.minimum(np.maximum(probabilities, _MIN_PROBABILITY), 1 - _MIN_PROBABILITY)
    return np.asarray(np.log(bounded / (1 - bounded)))


def to_probability(logits: Floats) -> Floats:
    return (1 + np.tanh(logits / 2)) / 2


def estimate_performance(
    classes: Ints, probabilities: Floats, confidence: Floats, label_bias: float = 0.0
) -> PerformanceEstimate:
    """Return the estimate for windows whose delivered `classes` may be `UNKNOWN_CLASS`.

    `confidence` is the probability that the largest of a window's `probabilities` is right.
    `label_bias`, from `fit_label_bias`, is added to its logit.
    """
    (row,) = estimate_batches(classes, probabilities, confidence, [len(classes)], label_bias)
    return PerformanceEstimate(*row.tolist())


def estimate_batches(
    classes: Ints,
    probabilities: Floats,
    confidence: Floats,
    batch_sizes: Sequence[int],
    label_bias: float = 0.0,
) -> Floats:
    """Return (batches, 3): `estimate_performance` for consecutive batches of the windows."""
    sizes, class_indices = np.array(batch_sizes), np.arange(probabilities.shape[1])
    starts = np.cumsum(sizes) - sizes
    is_likeliest = probabilities.argmax(1)[:, None] == class_indices
    is_predicted = classes[:, None] == class_indices
    alternatives = np.where(is_likeliest, 0, np.fmax(probabilities, 0) + 0.01)
    alternatives /= alternatives.sum(1, keepdims=True) + 1e-9
    correct = to_probability(to_logit(confidence.astype(float)) + label_bias + _LOGIT_SHIFTS)
    truth = alternatives + correct[..., None] * (is_likeliest - alternatives)
    true_counts = np.add.reduceat(truth, starts, 1)
    correct_counts = np.add.reduceat(truth * is_predicted, starts, 1)
    predicted_counts = np.add.reduceat(is_predicted, starts, 0, float)
    min_counts = np.maximum(_MIN_HIDDEN_CLASS_FRACTION * sizes, 0.5)[:, None]
    is_present = true_counts >= np.minimum(min_counts, true_counts.max(2, keepdims=True))
    is_present |= correct_counts >= 0.5
    class_f1 = 2 * correct_counts / (true_counts + predicted_counts + 1e-9)
    scores = (class_f1 * is_present).sum(2) / is_present.sum(2)
    margins = _INTERVAL_Z * np.sqrt(np.add.reduceat(correct[0] * (1 - correct[0]), starts)) / sizes
    return np.array([scores[0], scores.min(0) - margins, scores.max(0) + margins]).T.clip(0, 1)


def fit_label_bias(confidence: Floats, is_correct: Bools) -> float:
    """Return the offset to the logit of `confidence` that matches the labels' error count.

    `_PRIOR_WINDOW_COUNT` more windows with the expected error rate keep a few labels from
    moving it far.
    """
    if not len(confidence):
        return 0.0
    logits = to_logit(confidence.astype(float))
    prior_sum = _PRIOR_WINDOW_COUNT * to_probability(logits).mean()
    accuracy = (is_correct.sum() + prior_sum) / (len(logits) + _PRIOR_WINDOW_COUNT)
    expected_accuracies = to_probability(logits + _BIAS_GRID[:, None]).mean(1)
    return float(np.interp(accuracy, expected_accuracies, _BIAS_GRID))
