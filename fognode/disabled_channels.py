"""Predicts without the channels that a mitigation has disabled, and lists the candidates.

The guard always runs with every channel too. That prediction supplies the findings, so the
diagnoser sees a sensor recover, and a disabled channel never cancels a fault. In contrast, a
channel that an operator has taken out of service is masked in both predictions.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from pipelines.arrays import Predictor, Windows
from pipelines.bundle import Bundle
from pipelines.formatting import format_count
from pipelines.guard.answer import Answer, Status
from pipelines.guard.fallback import MIN_FALLBACK_CONFIDENCE, is_critical
from pipelines.guard.formatting import format_names
from pipelines.guard.guard import Guard
from pipelines.kinds import Kind

_MIN_DROPOUT_FRACTION = 0.5
"""A channel that lacks this fraction of a window's readings has a dropout."""


def list_maskable_channels(bundle: Bundle, windows: Windows, prediction: Answer) -> list[str]:
    """Return the failed channels with a dropout in `windows`, unless they are critical together.

    A machine cannot make readings go missing. It can cause any other deviation.
    """
    failed_names = [
        name
        for finding in prediction.findings
        if finding.kind is Kind.SENSOR_FAILURE
        for name in finding.channels
    ]
    if not failed_names:
        return []
    is_missing = np.isnan(bundle.manifest.audit.mask_sentinels(windows))
    is_maskable = (is_missing.mean(2) >= _MIN_DROPOUT_FRACTION).any(0)
    is_maskable &= np.isin(bundle.channels, failed_names)
    return [] if is_critical(bundle, is_maskable) else list(compress(bundle.channels, is_maskable))


def apply_disabled_channels(
    guard: Guard,
    pipelines: Mapping[str, Predictor],
    batches: Sequence[Windows],
    contexts: Sequence[Windows | None],
    predictions: Sequence[Answer],
    disabled_channels: Collection[str],
    out_of_service_channels: Collection[str],
) -> list[Answer]:
    """Return `predictions`, which used every channel in service, revised for `disabled_channels`.

    A name that the bundle lacks, as after a rollout, is ignored.
    """
    channels = guard.bundle.channels
    is_disabled = np.array([name in disabled_channels for name in channels])
    if not is_disabled.any():
        return list(predictions)
    masked_predictions = predictions
    if not all(np.isnan(windows[:, is_disabled]).all() for windows in batches):
        masked_predictions = guard.answer(
            batches,
            pipelines,
            context=contexts,
            disabled_channels={*compress(channels, is_disabled), *out_of_service_channels},
        )
    return [
        _merge_predictions(full, masked, guard.bundle.healthy, format_names(channels, is_disabled))
        for full, masked in zip(predictions, masked_predictions, strict=True)
    ]


def has_other_hazard(prediction: Answer, disabled_channels: Collection[str]) -> bool:
    """Return whether `prediction` has a hazard other than a failure of `disabled_channels`."""
    return any(
        finding.kind is not Kind.SENSOR_FAILURE or set(finding.channels) - set(disabled_channels)
        for finding in prediction.findings
        if finding.kind is not Kind.IMBALANCE
    )


def _merge_predictions(full: Answer, masked: Answer, healthy: int | None, names: str) -> Answer:
    """Use `masked` for each trusted window where it agrees with `full`, or is sure of a fault."""
    adds_fault = (full.classes == healthy) & (
        masked.probabilities.max(1) >= MIN_FALLBACK_CONFIDENCE
    )
    uses_masked = np.maximum(full.status, masked.status) < Status.UNTRUSTED
    uses_masked &= (full.classes == masked.classes) | adds_fault
    note = f"disabled {names}"
    if kept_count := np.count_nonzero(~uses_masked & (full.classes != masked.classes)):
        window_text = format_count(int(kept_count), "window")
        note += f", except in {window_text} where that would change the class"
    return replace(
        full,
        classes=np.where(uses_masked, masked.classes, full.classes),
        probabilities=np.where(uses_masked[:, None], masked.probabilities, full.probabilities),
        status=np.maximum(full.status, Status.REPAIRED),
        note="; ".join(filter(None, [note, full.note])),
    )
