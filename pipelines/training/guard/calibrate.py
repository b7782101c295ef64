"""Calibrates the confidence that a repaired prediction needs, on a bundle's reference windows."""

from dataclasses import replace

import numpy as np

from pipelines.arrays import Ints, Windows
from pipelines.bundle import Bundle
from pipelines.guard.confidence import UNCALIBRATED_WEIGHTS
from pipelines.guard.fallback import is_critical, predict_with_fallback
from pipelines.guard.settings import UNREACHABLE_CONFIDENCE, GuardSettings, read_default_diagnoser
from pipelines.hazards.data_hazards import NoiseHazard
from pipelines.training.augmentation import sample_balanced_rows
from pipelines.training.guard.confidence_fitting import fit_confidence_weights

_MAX_WINDOWS = 160
_MAX_VALUES = 200_000
_MAX_MASKS = 8
_NOISE_DRAWS = 4
_TOLERATED_ERROR_RATE = 0.005
_MIN_REPAIR_ACCURACY = 0.85
"""A repair below this accuracy may not change a fault prediction to healthy."""


def calibrate_guard(bundle: Bundle, rng: np.random.Generator) -> None:
    """Write the guard's settings to `bundle`."""
    x, y = sample_reference_windows(bundle, rng)
    settings = GuardSettings(
        default_class=get_default_class(bundle),
        min_noisy_confidence=_calibrate_noisy_confidence(bundle, rng),
        min_healthy_confidence=_calibrate_healthy_confidence(bundle, x, y, rng),
        confidence_weights=UNCALIBRATED_WEIGHTS,
        diagnoser=read_default_diagnoser(),
    )
    weights = fit_confidence_weights(bundle, settings, rng)
    replace(settings, confidence_weights=weights).write(bundle.directory)


def get_default_class(bundle: Bundle) -> int:
    healthy = bundle.healthy
    return int(np.bincount(bundle.reference.y).argmax()) if healthy is None else healthy


def sample_reference_windows(
    bundle: Bundle, rng: np.random.Generator, noisy: bool = False
) -> tuple[Windows, Ints]:
    """Return a balanced sample of holdout windows, and training ones for a class that has none.

    The holdout covers only one or two blocks. With `noisy`, the caller adds noise that makes every
    window unseen, so all windows are eligible.
    """
    reference = bundle.reference
    lacks_holdout = ~np.isin(reference.y, reference.y[reference.unseen])
    rows = np.flatnonzero(reference.unseen | lacks_holdout | noisy)
    max_rows = int(np.clip(_MAX_VALUES // reference.x[0].size, 40, _MAX_WINDOWS))
    rows = rows[sample_balanced_rows(reference.y[rows], max_rows, rng)]
    return reference.x[rows], reference.y[rows]


def _calibrate_noisy_confidence(bundle: Bundle, rng: np.random.Generator) -> float:
    """Return the confidence above which noise causes errors at `_TOLERATED_ERROR_RATE`."""
    noise = NoiseHazard.draw(2, *bundle.reference.compute_channel_statistics(), rng)
    pipelines, error_confidences = list(bundle.pipelines.values()), []
    for _ in range(_NOISE_DRAWS):
        x, y = sample_reference_windows(bundle, rng, noisy=True)
        probabilities = predict_with_fallback(
            bundle, pipelines, noise(x, rng), np.zeros(x.shape[:2], bool), is_noisy=True
        )
        is_new_error = (bundle.bare(x).argmax(1) == y) & (probabilities.argmax(1) != y)
        error_confidences.append(probabilities.max(1) * is_new_error)
    return float(np.quantile(np.concatenate(error_confidences), 1 - _TOLERATED_ERROR_RATE))


def _calibrate_healthy_confidence(
    bundle: Bundle, x: Windows, y: Ints, rng: np.random.Generator
) -> float:
    """Return the confidence above which a repaired `healthy` is trusted.

    It is measured with each of up to `_MAX_MASKS` non-critical channels masked in turn.
    """
    if bundle.healthy is None or (y == bundle.healthy).all():
        return UNREACHABLE_CONFIDENCE
    single_masks = np.eye(len(bundle.channels), dtype=bool)
    masks = rng.permutation(single_masks[~is_critical(bundle, single_masks)])[:_MAX_MASKS]
    if not len(masks):
        masks = np.zeros_like(single_masks[:1])
    true_classes = np.tile(y, len(masks))
    probabilities = predict_with_fallback(
        bundle,
        list(bundle.pipelines.values()),
        np.tile(x, (len(masks), 1, 1)),
        np.repeat(masks, len(x), 0),
    )
    if np.mean(probabilities.argmax(1) == true_classes) < _MIN_REPAIR_ACCURACY:
        return UNREACHABLE_CONFIDENCE
    fault_confidences = probabilities[true_classes != bundle.healthy, bundle.healthy]
    return max(float(np.quantile(fault_confidences, 0.99)), 0.6)
