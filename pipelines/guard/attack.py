"""Detects an evasion attack that keeps every window below the thresholds.

Such an attack must change the channels that decide the prediction, and change each window in the
way that suits that window. Another day, a failing sensor and a new fault move all windows alike.
An attack may do that too, so such a change is not reported, but its predictions need confirmation.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pipelines.arrays import Bools, Floats, Ints, Windows
from pipelines.bundle import Bundle
from pipelines.guard.fallback import MIN_FALLBACK_CONFIDENCE, predict_with_fallback
from pipelines.guard.scores import Check, Scores
from pipelines.guard.spans import STREAM_SPAN, Spans
from pipelines.guard.window_features import WindowFeatures

_MAX_ATTACKED_CHANNELS = 3
_MIN_RELIANCE = 0.05
_CHANCE_UNUSUAL_FRACTION = 0.12
"""Without an attack, a channel is unusual in at most this fraction of the windows, on average."""
_MIN_AFFECTED_FRACTION = 0.15
_MIN_INCONSISTENT_FRACTION = 0.18
_NEIGHBOUR_COUNT = 4
_MAX_DEVIANT_FRACTION = 0.5
_MIN_INFLUENCED_FRACTION = 0.075


def find_unconfirmed_channels(
    bundle: Bundle,
    windows: Windows,
    is_masked: Bools,
    probabilities: Floats,
    is_unusual: Bools,
    spans: Spans,
) -> Bools:
    """Return a mask of the often unusual channels without which a prediction is not confirmed.

    It is empty unless the span's unusual windows are often near a class boundary, where a small
    change decides the class. The fallback must then give the same class from the other channels.
    """
    is_uncertain = is_unusual.any(1) & (probabilities.max(1) < MIN_FALLBACK_CONFIDENCE)
    is_suspect = _find_often_unusual_channels(is_unusual, spans)
    is_suspect &= (spans.compute_mean(is_uncertain) >= _MIN_AFFECTED_FRACTION)[:, None]
    is_unused = is_suspect | is_masked
    if len(rows := np.flatnonzero(is_suspect.any(1) & ~is_unused.all(1))):
        without = predict_with_fallback(bundle, [], windows[rows], is_unused[rows])
        confidence = without[np.arange(len(rows)), probabilities[rows].argmax(1)]
        is_suspect[rows[confidence >= MIN_FALLBACK_CONFIDENCE]] = False
    return is_suspect


def find_attacked_channels(
    bundle: Bundle,
    windows: Windows,
    features: WindowFeatures,
    probabilities: Floats,
    scores: Scores,
    is_unusual: Bools,
    spans: Spans,
) -> Bools:
    """Return a mask, (windows, channels), of the channels under attack in each window's span.

    `is_unusual` marks the scores that are high for their class, though below the threshold.
    """
    is_attacked = np.zeros(features.level.shape, bool)
    classes, reliance = probabilities.argmax(1), bundle.channel_reliance
    is_candidate = _find_often_unusual_channels(is_unusual, spans)
    is_decisive = reliance >= min(_MIN_RELIANCE, float(reliance.max()))
    is_screened = (is_candidate & is_decisive).any(1)
    is_screened &= spans.compute_mean(scores.by_window > 1) < _MAX_DEVIANT_FRACTION
    for span, rows in spans.iter_distinct(is_screened):
        channels = is_candidate[rows[0]]
        is_inconsistent = _find_inconsistent_channels(
            bundle, features[span], classes[span], scores[span]
        )
        is_altered = is_inconsistent[:, channels] & is_unusual[span][:, channels]
        if is_altered.mean(0).max() < _MIN_INCONSISTENT_FRACTION:
            continue
        is_masked = features.is_missing[span] | channels
        without = predict_with_fallback(bundle, [], windows[span], is_masked)
        is_influenced = without.argmax(1) != classes[span]
        is_influenced |= probabilities[span].max(1) < MIN_FALLBACK_CONFIDENCE
        is_attacked[rows] = channels & (
            np.mean(is_influenced & is_altered.any(1)) >= _MIN_INFLUENCED_FRACTION
        )
    return is_attacked


def _find_often_unusual_channels(is_unusual: Bools, spans: Spans) -> Bools:
    """Return the channels that are often unusual in a span where one is so beyond chance."""
    fractions = spans.compute_mean(is_unusual)
    # What the other channels have too, as on another day, does not count.
    background = np.sort(fractions)[:, :-_MAX_ATTACKED_CHANNELS].max(1, keepdims=True, initial=0)
    # The second term is about three standard errors of the fraction.
    is_significant = (fractions - background).max(1) >= _CHANCE_UNUSUAL_FRACTION + spans.size**-0.5
    is_significant &= spans.size >= STREAM_SPAN
    is_often_unusual = fractions - background / 2 >= _MIN_AFFECTED_FRACTION
    return np.asarray(is_often_unusual & is_significant[:, None])


def _find_inconsistent_channels(
    bundle: Bundle, features: WindowFeatures, classes: Ints, scores: Scores
) -> Bools:
    """Return a mask of the channels that stay unusual without what their neighbours share."""
    models = bundle.reference_model.class_models
    models_with_rows = [
        (models[label], classes == label) for label in models.keys() & set(classes.tolist())
    ]
    shape_residuals = np.zeros_like(features.shape)
    for model, rows in models_with_rows:
        if model.novelty:
            shape_residuals[rows] = model.novelty.detector.compute_residuals(features.shape[rows])
    shape_residuals = _subtract_local_median(shape_residuals)
    level_scores = np.abs(_subtract_local_median(scores.residuals)) / scores.residual_limits[..., 0]
    is_inconsistent = np.zeros(features.level.shape, bool)
    for model, rows in models_with_rows:
        is_inconsistent[rows] = level_scores[rows] > model.unusual_scores[:, Check.RESIDUAL]
        if model.novelty:
            distances = model.novelty.detector.compute_distances(shape_residuals[rows])
            is_inconsistent[rows] |= (
                model.novelty.normalize(distances).max(2) > model.unusual_scores[:, Check.NOVELTY]
            )
    return is_inconsistent


def _subtract_local_median(values: Floats) -> Floats:
    widths = [(_NEIGHBOUR_COUNT, _NEIGHBOUR_COUNT)] + [(0, 0)] * (values.ndim - 1)
    neighbours = sliding_window_view(np.pad(values, widths, "reflect"), 2 * _NEIGHBOUR_COUNT + 1, 0)
    return np.asarray(values - np.median(neighbours, -1))
