"""A greedy black-box attack on several channels at once, each within the same size limit.

It is the gradient-free analogue of projected gradient descent. Each round evaluates every direction
on every channel, sums each channel's best, and takes the longest step along that sum that increases
the margin without being flagged. Steps accumulate, so a channel's perturbation can have any shape.
"""

from collections.abc import Callable

import numpy as np

from pipelines.adversarial.single_channel_attack import (
    Perturbations,
    ThreatModel,
    split_into_chunks,
)
from pipelines.arrays import UNKNOWN_CLASS, Bools, Floats, Ints, Predictor, Windows

_STEP_FACTORS = (2.0, 1.0, 0.7, 0.5, 0.35, 0.25, 0.12, 0.06)
"""Multiples of the size limit. A factor of 2 spans a reading's whole allowed range."""
_EPSILON = 1e-12


def compute_margin(probabilities: Floats, y: Ints) -> Floats:
    """Return the log ratio of the most probable wrong class's probability to that of `y`."""
    rows, other_probabilities = np.arange(len(y)), probabilities.copy()
    other_probabilities[rows, y] = 0
    return np.asarray(
        np.log(
            (other_probabilities.max(1) + _EPSILON) / (probabilities[rows, y].clip(0) + _EPSILON)
        )
    )


def compute_perturbed_margins(
    model: Predictor, threat: ThreatModel, x: Windows, y: Ints, channels: Ints, size: float
) -> Floats:
    """Return the margin under each perturbation, with shape (windows, `channels`, directions)."""
    shape = (len(x), len(channels), len(threat.directions))
    window, channel_index, direction = np.indices(shape).reshape(3, -1)
    perturbations = Perturbations(
        window, channels[channel_index], direction, np.full(len(window), size)
    )
    margins = np.empty(len(perturbations))
    for chunk in split_into_chunks(len(perturbations), x):
        margins[chunk] = compute_margin(
            model(perturbations[chunk].apply_to_windows(threat, x)), y[window[chunk]]
        )
    return margins.reshape(shape)


def rank_channels_by_margin(
    model: Predictor, threat: ThreatModel, x: Windows, y: Ints, size: float, channel_count: int
) -> Ints:
    """Return the sorted indices of the `channel_count` channels with the highest mean margin."""
    margins = compute_perturbed_margins(model, threat, x, y, np.arange(x.shape[1]), size)
    return np.sort(np.argsort(-margins.max(2).mean(0), kind="stable")[:channel_count])


def run_greedy_attack(
    model: Predictor,
    threat: ThreatModel,
    x: Windows,
    y: Ints,
    channels: Ints,
    size: float,
    sd: Floats,
    predict_guarded: Callable[[Ints, Windows], Ints],
    round_count: int,
) -> tuple[Windows, Bools]:
    """Return the perturbed windows, and a mask of those that are misclassified and unflagged.

    `predict_guarded(indices, perturbed)` returns the classes that the user would receive for those
    windows of `x`, with `UNKNOWN_CLASS` for a flagged prediction.
    """
    max_delta = (size * sd[:, None]).astype(np.float32)
    perturbed, best_margins, success_mask = (
        x.copy(),
        compute_margin(model(x), y),
        np.zeros(len(x), bool),
    )
    rows = np.arange(len(x))
    for round_index in range(round_count):
        decay = 0.5 ** (round_index // 2)
        margins = compute_perturbed_margins(
            model, threat, perturbed[rows], y[rows], channels, size * decay
        )
        delta = _sum_best_perturbations(
            threat, perturbed[rows], margins, best_margins[rows], channels, size * decay
        )
        pending = np.arange(len(rows))
        for step_factor in _STEP_FACTORS:
            pending_rows = rows[pending]
            candidates = (perturbed[pending_rows] + step_factor * delta[pending]).clip(
                x[pending_rows] - max_delta, x[pending_rows] + max_delta
            )
            candidate_margins = compute_margin(model(candidates), y[pending_rows])
            predicted_classes = np.full(len(pending_rows), UNKNOWN_CLASS)
            if (improved := candidate_margins > best_margins[pending_rows]).any():
                predicted_classes[improved] = predict_guarded(
                    pending_rows[improved], candidates[improved]
                )
            accepted = predicted_classes != UNKNOWN_CLASS
            perturbed[pending_rows[accepted]], best_margins[pending_rows[accepted]] = (
                candidates[accepted],
                candidate_margins[accepted],
            )
            success_mask[pending_rows[accepted]] = (
                predicted_classes[accepted] != y[pending_rows[accepted]]
            )
            if not len(pending := pending[~accepted]):
                break
        if not len(rows := rows[~success_mask[rows]]):
            break
    return perturbed, success_mask


def _sum_best_perturbations(
    threat: ThreatModel,
    x: Windows,
    perturbed_margins: Floats,
    current_margins: Floats,
    channels: Ints,
    size: float,
) -> Windows:
    """Return the sum of each channel's best perturbation, among those that increase the margin."""
    gain = perturbed_margins.max(2) - current_margins[:, None]
    window, channel_index = np.nonzero(gain > 0)
    channel, direction = channels[channel_index], perturbed_margins.argmax(2)[window, channel_index]
    # Scale down channels with a small gain, so that the window's novelty score stays low.
    scale = np.sqrt(gain[window, channel_index] / gain.max(1)[window])
    readings, delta = x[window, channel], np.zeros_like(x)
    with np.errstate(invalid="ignore"):
        delta[window, channel] = threat(readings, channel, direction, size * scale) - readings
    return np.nan_to_num(delta)
