"""Computes each window's anomaly score and its most deviant channels."""

import numpy as np

from pipelines.arrays import Floats
from pipelines.features import FeatureBatch
from pipelines.guard.answer import TOP_CHANNEL_COUNT, Deviations, Statistic
from pipelines.guard.isolation import ChannelIsolation
from pipelines.guard.sensor_defects import SensorDefects
from pipelines.guard.window_features import MIN_SIGNAL_STEPS

_MAX_SCORE = 1e6


def build_deviations(
    batch: FeatureBatch, isolation: ChannelIsolation, defects: SensorDefects
) -> tuple[Floats, Deviations]:
    """Return the anomaly scores and the deviations. A window with no channel scores 1."""
    has_defect = defects.scores > 0
    scores = np.where(has_defect, np.maximum(defects.scores, isolation.scores), isolation.scores)
    channels = np.argsort(-scores, 1, kind="stable")[:, :TOP_CHANNEL_COUNT]
    top = np.arange(len(scores))[:, None], channels
    top_scores = np.minimum(scores[top], _MAX_SCORE).astype(np.float32)

    extractor = batch.extractor
    centre, spread = extractor.centre[channels, 0], extractor.spread[channels, 0]
    # The standardized features are clipped, so `observed` comes from the readings.
    readings = extractor("raw", extractor.unwrap_angles(batch.windows)[top])
    observed = readings.mean(2, float).astype(np.float32)
    expected = centre + spread * isolation.expected_levels[top]
    is_sd = np.where(has_defect, defects.has_spikes, isolation.is_signal_check)[top]
    is_sd &= batch.windows.shape[2] >= MIN_SIGNAL_STEPS
    observed[is_sd] = readings[is_sd].std(1, float)
    expected = np.where(is_sd, spread * isolation.expected_sds[top], expected)
    has_data = top_scores >= 0
    return np.where(has_data[:, 0], top_scores[:, 0], np.float32(1)), Deviations(
        np.where(has_data, channels, -1),
        top_scores.clip(0),
        np.select([defects.is_stuck[top], is_sd], [Statistic.STUCK, Statistic.SD], Statistic.MEAN),
        observed,
        expected,
    )
