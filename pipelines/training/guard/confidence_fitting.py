"""Fits a bundle's confidence model, by running its guard on reference windows under hazards."""

from itertools import batched

import numpy as np
from scipy.optimize import minimize

from pipelines.arrays import Bools, Floats, Ints, Windows
from pipelines.bundle import Bundle
from pipelines.guard.chunks import Chunk
from pipelines.guard.confidence import UNCALIBRATED_WEIGHTS
from pipelines.guard.guard_pass import GuardPass
from pipelines.guard.settings import GuardSettings
from pipelines.hazards.data_hazards import NoiseHazard, SensorFailureHazard, ShiftHazard
from pipelines.hazards.imbalance import draw_batch
from pipelines.performance_estimate import to_probability
from pipelines.training.guard.hazard_simulator import HazardSimulator

_CHUNK_WINDOWS = 20
_MIN_CHUNK_COUNT, _MAX_CHUNK_COUNT = 32, 128
_MAX_VALUES = 3_000_000
_CHUNKS_PER_PASS = 16
_CLEAN_FRACTION = 0.15
_REGULARIZATION = 10.0


def fit_confidence_weights(
    bundle: Bundle, settings: GuardSettings, rng: np.random.Generator
) -> Floats:
    """Return the weights of `calibrate_confidence`. With one class, there is nothing to fit."""
    if len(bundle.classes) == 1:
        return UNCALIBRATED_WEIGHTS
    simulator, is_disabled = HazardSimulator(bundle), np.zeros(len(bundle.channels), bool)
    chunk_values = _CHUNK_WINDOWS * bundle.reference.x[0].size
    chunk_count = np.clip(_MAX_VALUES // chunk_values, _MIN_CHUNK_COUNT, _MAX_CHUNK_COUNT)
    samples = (_simulate_chunk(bundle, simulator, rng) for _ in range(chunk_count))
    features, is_correct = [], []
    for group in batched(samples, _CHUNKS_PER_PASS, strict=False):
        chunks = [Chunk(windows, None, None) for windows, _ in group]
        guard_pass = GuardPass(bundle, settings, chunks, bundle.pipelines, is_disabled)
        features.append(guard_pass.confidence_features)
        is_correct.append(guard_pass.likeliest_classes == np.concatenate([y for _, y in group]))
    return _fit_logistic_regression(np.concatenate(features), np.concatenate(is_correct))


def _simulate_chunk(
    bundle: Bundle, simulator: HazardSimulator, rng: np.random.Generator
) -> tuple[Windows, Ints]:
    """Return windows and their classes. The pipelines' errors show only on held-out windows."""
    reference, scales = bundle.reference, (simulator.sd, simulator.mean)
    is_clean = rng.random() < _CLEAN_FRACTION
    lacks_holdout = ~np.isin(reference.y, reference.y[reference.unseen])
    rows = np.flatnonzero(reference.unseen | lacks_holdout | (not is_clean and rng.random() < 0.5))
    rows = rows[draw_batch(reference.y[rows], bundle.healthy, 0, _CHUNK_WINDOWS, rng)]
    windows = reference.x[rows]
    if not is_clean:
        has_failure, has_noise, has_shift = rng.permutation([True, *(rng.random(2) < 0.3)])
        if has_shift:
            shift = ShiftHazard.draw(1, *scales, rng, 2 ** rng.uniform(-3, 3))
            windows = shift(windows, rng)
        if has_noise:
            windows = NoiseHazard(simulator.sd * 2 ** rng.uniform(-3.5, 2))(windows, rng)
        if has_failure or rng.random() < 0.3:
            windows = _fail_channels(bundle, simulator, windows, rng)
    return windows, reference.y[rows]


def _fail_channels(
    bundle: Bundle, simulator: HazardSimulator, windows: Windows, rng: np.random.Generator
) -> Windows:
    """Fail random channels, and more often those that the pipelines rely on."""
    weights = (bundle.channel_reliance.clip(0) + 0.5 / len(simulator.sd)) * (simulator.sd > 0)
    if not weights.any():
        return windows
    count = min(int(rng.geometric(0.6)), int(np.count_nonzero(weights)))
    channels = rng.choice(len(weights), count, replace=False, p=weights / weights.sum())
    if rng.random() < 0.1:
        fraction = rng.uniform(0.3, 1)
        failure = SensorFailureHazard.draw(1, simulator.sd, simulator.mean, rng, strength=fraction)
        return failure(windows, rng)
    simulator.fail_sensors(windows, np.isin(np.arange(len(weights)), channels), False, rng)
    return windows


def _fit_logistic_regression(features: Floats, is_correct: Bools) -> Floats:
    """The penalty pulls the weights towards the uncalibrated ones, and not towards 0."""
    inputs = np.nan_to_num(features).astype(float)

    def compute_loss(weights: Floats) -> tuple[float, Floats]:
        logits, change = inputs @ weights, weights - UNCALIBRATED_WEIGHTS
        loss = (np.logaddexp(0, logits) - is_correct * logits).sum()
        gradient = (to_probability(logits) - is_correct) @ inputs
        return loss + _REGULARIZATION * change @ change, gradient + 2 * _REGULARIZATION * change

    result = minimize(compute_loss, UNCALIBRATED_WEIGHTS.astype(float), jac=True, method="L-BFGS-B")
    return np.asarray(result.x, np.float32)
