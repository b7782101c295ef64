"""Fits the feature scalers of FAIR's second pipeline step."""

from typing import Literal

import numpy as np

from pipelines.arrays import Floats, Ints
from pipelines.inference import FeatureScaler

Standardisation = Literal["z-score", "robust", "min-max", "asinh", "relevance"]

_MAX_SAMPLE_VALUES = 500_000
_MIN_SAMPLE_ROWS = 200


def fit_scaler(
    features: Floats, y: Ints, method: Standardisation, by_channel: bool
) -> FeatureScaler:
    """Fit a scaler of type `method` to `features` of shape (examples, channels, features).

    With `by_channel`, all columns of a channel share one scale, as the steps of a signal should.
    """
    max_rows = max(_MAX_SAMPLE_VALUES // features[0].size, _MIN_SAMPLE_ROWS)
    subsample = slice(None, None, 1 + len(features) // max_rows)
    sample = features[subsample]
    if by_channel:
        sample = sample[..., :: 1 + sample.size // _MAX_SAMPLE_VALUES]
        sample = sample.swapaxes(1, 2).reshape(-1, sample.shape[1], 1)
    is_missing = np.isnan(sample)
    mean = np.nansum(sample, 0, float) / np.maximum((~is_missing).sum(0), 1)
    sample = np.where(is_missing, mean, sample)
    ranks = (np.array([0, 0.25, 0.5, 0.75, 1]) * (len(sample) - 1)).round().astype(int)
    minimum, lower_quartile, median, upper_quartile, maximum = np.sort(sample, 0)[ranks]
    std = sample.std(0)
    if method == "z-score":
        centre, scale = mean, std
    elif method == "min-max":
        centre, scale = (minimum + maximum) / 2, (maximum - minimum) / 4
    else:
        centre, scale = median, np.maximum((upper_quartile - lower_quartile) / 1.35, std / 20)
    scale = np.where(scale > 1e-5, scale, 1)
    if method == "relevance":
        scale /= _compute_relevance_weights(np.arcsinh((sample - centre) / scale), y[subsample])
    fill, centre, scale = np.array([mean, centre, scale], np.float32)
    return FeatureScaler(fill, centre, scale, squash=method in ("asinh", "relevance"))


def _compute_relevance_weights(features: Floats, y: Ints) -> Floats:
    """Return a weight for each feature from the fraction of its variance that `y` explains.

    Without these, hundreds of irrelevant sensors would dominate any classifier that is not a tree.
    """
    is_class_member = y == np.unique(y)[:, None]
    class_sums = np.tensordot(is_class_member, features - features.mean(0), 1)
    between_class_variance = np.tensordot(1 / is_class_member.sum(1), class_sums**2, 1) / len(y)
    explained = between_class_variance / (features.var(0) + 1e-12) - 3 * len(is_class_member) / len(
        y
    )
    explained = np.maximum(explained, 0) + 1e-4
    return np.asarray(2 * np.sqrt(explained / explained.max()))
