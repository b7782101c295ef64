"""Simple anomaly detectors, fitted to healthy windows, that the guard is compared with."""

from collections.abc import Callable

import numpy as np
from sklearn.covariance import LedoitWolf

from experiments.evaluation.workspace import Detector
from pipelines.arrays import UNKNOWN_CLASS, Floats, Windows
from pipelines.data.dataset import Dataset
from pipelines.guard.answer import Answer, Deviations, Status

_RIDGE_PENALTY = 0.01
_RESIDUAL_THRESHOLD_FACTOR = 4
_RELATIVE_RESOLUTION = 0.01
"""Relative to a channel's root mean square, so that rounding does not count as a deviation."""
_FOLD_COUNT = 5
_FALSE_ALARM_RATE = 0.01


def fit_ridge_residuals(training: Dataset) -> Detector:
    """Predict each channel's window mean from the other channels by ridge regression.

    A window is `unknown` if a residual exceeds four times its 95th percentile in training. Constant
    channels are left out, as are counters, which rise in most windows and almost never fall.
    """
    means = _compute_window_means(training.x)
    changes = np.diff(means, axis=0)
    is_counter = ((changes < 0).mean(0) < 0.01) & ((changes > 0).mean(0) > 0.5)
    channels = np.flatnonzero((means.std(0).filled(0) > 0) & ~is_counter)
    centre = means.mean(0).filled(0)[channels]
    resolution = _RELATIVE_RESOLUTION * np.hypot(centre, means.std(0).filled(0)[channels])
    sd = np.maximum(means.std(0).filled(0)[channels], resolution)

    def standardize_means(x: Windows) -> Floats:
        return np.asarray(((_compute_window_means(x)[:, channels] - centre) / sd).filled(0))

    z = standardize_means(training.x)
    # Column j of the precision matrix, over its diagonal entry, gives channel j's ridge residual.
    precision = np.linalg.inv(z.T @ z / len(z) + _RIDGE_PENALTY * np.eye(len(channels)))
    weights = precision / precision.diagonal()
    thresholds = _RESIDUAL_THRESHOLD_FACTOR * np.quantile(np.abs(z @ weights), 0.95, axis=0)
    thresholds = np.maximum(thresholds, resolution / sd)

    def detect(dataset: Dataset) -> Answer:
        residuals = np.abs(standardize_means(dataset.x) @ weights)
        scores = residuals / thresholds
        top_scores, top_channels = scores.max(1)[:, None], channels[scores.argmax(1)][:, None]
        missing = np.full(top_scores.shape, np.nan)
        deviations = Deviations(top_channels, top_scores, 0 * top_channels, missing, missing)
        return _build_answer(scores.max(1), deviations)

    return detect


def fit_lagged_mahalanobis(training: Dataset) -> Detector:
    """Average, over a window, the Mahalanobis distance of each row joined with its predecessor."""

    def extract_features(x: Windows) -> Floats:
        return np.concatenate([x[:, :, 1:], x[:, :, :-1]], 1).transpose(0, 2, 1).astype(float)

    return _fit_mahalanobis(training, extract_features)


def fit_summary_mahalanobis(training: Dataset) -> Detector:
    """Measure the Mahalanobis distance of a window's channel means and log SDs."""

    def extract_features(x: Windows) -> Floats:
        return np.concatenate([x.mean(2, float), np.log(x.std(2, float) + 1e-6)], 1)[:, None]

    return _fit_mahalanobis(training, extract_features)


def _fit_mahalanobis(training: Dataset, extract_features: Callable[[Windows], Floats]) -> Detector:
    """Set the threshold on held-out time blocks. Features are (windows, samples, features)."""

    def fit_distance(features: Floats) -> Callable[[Floats], Floats]:
        samples = np.concatenate(features)
        centre, sd = samples.mean(0), samples.std(0) + 1e-12
        precision = LedoitWolf().fit((samples - centre) / sd).precision_

        def compute_distances(features: Floats) -> Floats:
            z = (features - centre) / sd
            return np.asarray((z @ precision * z).sum(2).mean(1))

        return compute_distances

    features = extract_features(training.x)
    fold = np.arange(len(features)) * _FOLD_COUNT // len(features)
    held_out_distances = np.concatenate(
        [
            fit_distance(features[fold != index])(features[fold == index])
            for index in range(_FOLD_COUNT)
        ]
    )
    threshold = np.quantile(held_out_distances, 1 - _FALSE_ALARM_RATE)
    compute_distances = fit_distance(features)
    return lambda dataset: _build_answer(compute_distances(extract_features(dataset.x)) / threshold)


def _compute_window_means(x: Windows) -> np.ma.MaskedArray:
    means: np.ma.MaskedArray = np.ma.masked_invalid(x).mean(2, float)
    return means


def _build_answer(scores: Floats, deviations: Deviations | None = None) -> Answer:
    return Answer(
        np.where(scores > 1, UNKNOWN_CLASS, 0),
        np.ones((len(scores), 1)),
        np.full(len(scores), Status.OK),
        anomaly_score=scores,
        deviations=deviations,
    )
