"""Measures the macro-F1 that the loss of each sensor costs, on holdout windows."""

from collections.abc import Sequence

import numpy as np

from pipelines.arrays import Floats
from pipelines.inference import Pipeline, StoredModel, average_probabilities
from pipelines.metrics import compute_macro_f1
from pipelines.training.augmentation import sample_balanced_rows
from pipelines.training.training_data import TrainingData

_MAX_EVALUATED_VALUES = 40_000_000


def measure_channel_losses(
    training_data: TrainingData,
    models: Sequence[StoredModel],
    rng: np.random.Generator,
    *,
    stuck: bool,
) -> Floats:
    """Return, for each channel, the macro-F1 that the ensemble of `models` loses without it.

    The channel is NaN or, with `stuck`, constant within two SDs of its mean, drawn for each window.
    """
    features, channel_count = training_data.features, len(training_data.dataset.channels)
    rows = np.flatnonzero(
        training_data.is_holdout if training_data.is_holdout.any() else ~training_data.is_holdout
    )
    values_per_window = sum(
        features(model.feature_set, training_data.dataset.x[:1]).size for model in models
    )
    max_rows = int(np.clip(_MAX_EVALUATED_VALUES // (channel_count * values_per_window), 40, 1000))
    rows = rows[sample_balanced_rows(training_data.y[rows], max_rows, rng)]
    x, y = training_data.dataset.x[rows], training_data.y[rows]
    failed_windows = np.full_like(x, np.nan)
    if stuck:
        failed_windows[:] = features.centre + features.spread * rng.uniform(
            -2, 2, (len(x), channel_count, 1)
        )

    pipelines = [Pipeline(model, features) for model in models]
    clean_batch, failed_batch = features.to_batch(x), features.to_batch(failed_windows)
    clean_features = [clean_batch[model.feature_set].copy() for model in models]
    failed_features = [failed_batch[model.feature_set] for model in models]

    def score_without_channel(channel: slice) -> float:
        probabilities = []
        for pipeline, values, replacement in zip(
            pipelines, clean_features, failed_features, strict=True
        ):
            original = values[:, channel].copy()
            values[:, channel] = replacement[:, channel]
            probabilities.append(pipeline.classify_features(values))
            values[:, channel] = original
        return compute_macro_f1(y, average_probabilities(probabilities).argmax(1))

    scores = np.array([score_without_channel(slice(c, c + 1)) for c in range(channel_count)])
    return np.asarray(np.maximum(score_without_channel(slice(0)) - scores, 0))
