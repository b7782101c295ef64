"""Predicts without some channels, and says whether a prediction can do without them."""

from collections.abc import Sequence

import numpy as np

from pipelines.arrays import Bools, Floats, Predictor, Windows
from pipelines.bundle import Bundle
from pipelines.features import FeatureBatch
from pipelines.inference import predict_unguarded

CRITICAL_F1_LOSS = 0.05
"""Channels are critical if both the fallback and the pipelines lose more macro-F1 without them."""
MIN_FALLBACK_CONFIDENCE = 0.8
"""A channel's loss is measured on few windows, so a prediction without it must be confident."""
_RELIED_ON_F1_LOSS = 0.1
_SPARE_FRACTION = 0.3


def predict_with_fallback(
    bundle: Bundle,
    pipelines: Sequence[Predictor],
    windows: Windows | FeatureBatch,
    is_masked: Bools,
    is_noisy: Bools | bool = False,
) -> Floats:
    """Return the probabilities for `windows` without the (windows, channels) of `is_masked`.

    The fallback joins the ensemble for a window that is noisy or has a masked channel. It predicts
    alone if the pipelines rely on that channel.
    """
    batch = bundle.features.to_batch(windows)
    batch = batch.get_variant(np.where(is_masked[..., None], np.float32(np.nan), batch.windows))
    fallback, is_alone = bundle.fallback(batch), is_relied_on(bundle, is_masked)
    if is_alone.all() or not pipelines:
        return fallback
    ensemble = predict_unguarded(pipelines, batch)
    weight = np.where(is_alone, 1, (is_masked.any(1) | is_noisy) / (len(pipelines) + 1))[:, None]
    return np.asarray(weight * fallback + (1 - weight) * ensemble, np.float32)


def is_relied_on(bundle: Bundle, is_masked: Bools) -> Bools:
    """Return whether the pipelines rely on the masked channels, which are the last axis."""
    return np.asarray(is_masked @ bundle.channel_reliance > _RELIED_ON_F1_LOSS)


def is_critical(bundle: Bundle, is_masked: Bools) -> Bools:
    """Return whether no pipeline can predict without the masked channels, the last axis."""
    loss = np.minimum(is_masked @ bundle.channel_cost, is_masked @ bundle.channel_reliance)
    return np.asarray(
        (loss > CRITICAL_F1_LOSS) | (is_masked.sum(-1) > count_spare_channels(bundle))
    )


def count_spare_channels(bundle: Bundle) -> int:
    """Return how many channels may be masked. Without a fault class, none is known to be spare."""
    channel_count = len(bundle.channels)
    if len(bundle.classes) == 1:
        return 0
    return min(channel_count - 1, max(2, round(_SPARE_FRACTION * channel_count)))
