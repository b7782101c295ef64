"""Runs the detectors on windows and attempts the repairs. `decision` then sets each status."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from pipelines.arrays import Bools, Floats, Ints, Predictor
from pipelines.bundle import Bundle
from pipelines.features import FeatureBatch
from pipelines.guard.answer import Deviations
from pipelines.guard.attack import find_attacked_channels, find_unconfirmed_channels
from pipelines.guard.class_model import add_persistent_residuals
from pipelines.guard.deviations import build_deviations
from pipelines.guard.fallback import is_critical, predict_with_fallback
from pipelines.guard.isolation import ChannelIsolation
from pipelines.guard.scores import SIGNAL_CHECKS, Check, Scores
from pipelines.guard.sensor_defects import SensorDefects
from pipelines.guard.shift import get_locations
from pipelines.guard.spans import STREAM_SPAN, Spans
from pipelines.guard.window_features import WindowFeatures

HAZARD_FRACTION = 0.3
"""What affects this fraction of a span's windows is a hazard, and may affect the others too."""


@dataclass(frozen=True)
class Assessment:
    """What the detectors found in each window, and the best prediction for it."""

    probabilities: Floats
    """After the repairs."""
    unrepaired_classes: Ints
    defects: SensorDefects
    is_masked: Bools
    """Shape (windows, channels): the lost and the disabled channels."""
    scores: Scores
    """Against the predicted class, before a shift is removed."""
    isolation: ChannelIsolation
    is_deviant: Bools
    """Unlike the predicted class, even after noise and a shift are allowed for."""
    is_excluded: Bools
    """Shape (windows, channels): suspect channels without which a window is a known fault."""
    is_noisy: Bools
    shift_offsets: Floats
    """Shape (windows, channels), in channel scales: what was subtracted from a shifted window."""
    is_near_deviations: Bools
    """Many windows of the span deviate, so an error may be too small to see in this one."""
    is_attacked: Bools
    """Shape (windows, channels)."""
    is_unconfirmed: Bools
    """Shape (windows, channels): often unusual channels on which the prediction depends."""
    is_tampered: Bools
    """The span's channels move together as they never did in the reference."""
    anomaly_score: Floats
    deviations: Deviations

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(*(value[rows] for value in vars(self).values()))

    def __len__(self) -> int:
        return len(self.probabilities)

    @property
    def is_shifted(self) -> Bools:
        return np.asarray(self.shift_offsets.any(1))


class Assessor:
    """Assesses one array of windows. Each repair updates `_probabilities` for its windows."""

    def __init__(
        self,
        bundle: Bundle,
        pipelines: Sequence[Predictor],
        batch: FeatureBatch,
        spans: Spans,
        is_disabled: Bools,
    ) -> None:
        self._bundle, self._model, self._pipelines = bundle, bundle.reference_model, pipelines
        self._batch, self._spans = batch, spans
        features = WindowFeatures.from_batch(batch, spans)
        self._defects = SensorDefects.from_windows(bundle, batch.windows, features, is_disabled)
        self._windows, self._is_masked = self._defects.windows, self._defects.is_lost | is_disabled
        if self._defects.has_spikes.any():
            features = WindowFeatures.from_batch(bundle.features.to_batch(self._windows), spans)
        self._features = features.mask_channels(self._is_masked | self._defects.is_coarse)
        self._is_noisy = np.zeros(len(features), bool)

    def assess_windows(self, unrepaired_probabilities: Floats) -> Assessment:
        self._probabilities = unrepaired_probabilities.copy()
        self._predict_again((self._is_masked | self._defects.has_spikes).any(1))
        scores = self._score_tolerating_noise()
        classes = self._probabilities.argmax(1)
        # A window's effect on its span must not depend on its own span.
        is_deviant_alone = scores.by_window > 1
        is_attacked, is_unconfirmed, is_tampered = self._find_intrusions(scores)
        shift_offsets, is_separated = self._estimate_shifts()
        add_persistent_residuals(scores, self._spans)
        scores.values[is_separated, :, Check.PERSISTENT_RESIDUAL] = 0
        is_deviant = scores.by_window > 1
        isolation = ChannelIsolation.from_scores(
            self._model, self._features, classes, scores, is_deviant
        )
        anomaly_score, deviations = build_deviations(
            self._batch,
            self._compare_with_healthy(classes, isolation, is_deviant & ~is_separated),
            self._defects,
        )

        if (is_shifted := shift_offsets.any(1)).any():
            is_deviant[is_shifted] = self._remove_shifts(is_shifted, shift_offsets)
        is_near_deviations = self._spans.compute_mean(is_deviant_alone) >= HAZARD_FRACTION
        is_near_deviations &= ~is_separated & (len(self._bundle.classes) > 1)
        is_excluded = isolation.is_suspect & (isolation.is_explained & ~is_shifted)[:, None]
        if is_near_deviations.any():
            fractions = self._spans.compute_mean(isolation.is_suspect & is_deviant_alone[:, None])
            is_excluded |= (fractions >= HAZARD_FRACTION / 2) & is_near_deviations[:, None]
        is_excluded &= self._confirm_faults(is_excluded)[:, None]
        is_near_deviations &= ~is_excluded.any(1)
        return Assessment(
            self._probabilities,
            unrepaired_probabilities.argmax(1),
            self._defects,
            self._is_masked,
            scores,
            isolation,
            is_deviant,
            is_excluded,
            self._is_noisy,
            shift_offsets,
            is_near_deviations,
            is_attacked,
            is_unconfirmed & ~is_excluded.any(1, keepdims=True),
            is_tampered & ~is_excluded.any(1) & ~is_separated,
            anomaly_score,
            deviations,
        )

    def _predict_rows(self, rows: Bools, windows: Floats, is_masked: Bools) -> Floats:
        # Features that the pipelines have computed for the same windows are reused.
        batch = self._batch.get_variant(windows) if rows.all() else windows
        return predict_with_fallback(
            self._bundle, self._pipelines, batch, is_masked, self._is_noisy[rows]
        )

    def _predict_again(self, rows: Bools) -> None:
        if rows.any():
            self._probabilities[rows] = self._predict_rows(
                rows, self._windows[rows], self._is_masked[rows]
            )

    def _score_tolerating_noise(self) -> Scores:
        classes = self._probabilities.argmax(1)
        scores = self._model.score(self._features, classes)
        # Noise that makes many windows deviate is in their neighbours too.
        is_span_noisy = self._spans.compute_mean(scores.is_noisy) >= HAZARD_FRACTION
        self._is_noisy = scores.is_noisy | is_span_noisy
        self._predict_again(self._is_noisy)
        new_classes = self._probabilities.argmax(1)
        if (has_changed := new_classes != classes).any():
            scores[has_changed] = self._model.score(
                self._features[has_changed], new_classes[has_changed]
            )
        return scores

    def _find_intrusions(self, scores: Scores) -> tuple[Bools, Bools, Bools]:
        """Return `is_attacked`, `is_unconfirmed` and `is_tampered`, which need no deviant window.

        They matter only where they can turn one class into another, and show only between channels.
        """
        is_attacked, is_tampered = np.zeros_like(self._is_masked), np.zeros_like(self._is_noisy)
        if (
            min(len(self._bundle.classes), len(self._bundle.channels)) == 1
            or self._spans.size.max() < STREAM_SPAN
        ):
            return is_attacked, is_attacked, is_tampered
        is_unusual = self._model.find_unusual_channels(scores, self._probabilities.argmax(1))
        is_unconfirmed = find_unconfirmed_channels(
            self._bundle,
            self._windows,
            self._is_masked,
            self._probabilities,
            is_unusual,
            self._spans,
        )
        is_unusual &= ~self._is_noisy[:, None]
        is_attacked = find_attacked_channels(
            self._bundle,
            self._windows,
            self._features,
            self._probabilities,
            scores,
            is_unusual,
            self._spans,
        )
        is_screened = (self._spans.compute_mean(is_unusual) >= HAZARD_FRACTION).sum(1) > 1
        is_screened &= self._spans.compute_mean(scores.by_window > 1) < HAZARD_FRACTION
        for span, rows in self._spans.iter_distinct(is_screened):
            signal, is_masked = self._features.signal[span], self._features.is_missing[span].any(0)
            is_tampered[rows] = self._model.tampering.measure_coherence_excess(
                signal, is_masked
            ).any()
        return is_attacked, is_unconfirmed, is_tampered

    def _compare_with_healthy(
        self, classes: Ints, isolation: ChannelIsolation, is_deviant: Bools
    ) -> ChannelIsolation:
        """Return `isolation`, with the windows that are predicted faulty scored as healthy ones."""
        healthy = self._bundle.healthy
        if healthy not in self._model.class_models or not len(
            rows := np.flatnonzero(classes != healthy)
        ):
            return isolation
        features, healthy_classes = self._features[rows], np.full(len(rows), healthy)
        scores = self._model.score(features, healthy_classes)
        comparison = isolation[np.arange(len(classes))]
        comparison[rows] = ChannelIsolation.from_scores(
            self._model, features, healthy_classes, scores, is_deviant[rows]
        )
        return comparison

    def _estimate_shifts(self) -> tuple[Floats, Bools]:
        """Return each window's offset, and whether its span separates into shifted and others."""
        offsets = np.zeros_like(self._features.level)
        is_separated = np.zeros(len(offsets), bool)
        if not self._model.shift:
            return offsets, is_separated
        is_jump = self._model.shift.find_jumps(self._features.level)
        is_screened = self._spans.compute_mean(is_jump) >= HAZARD_FRACTION / 2
        if not is_screened.any():
            return offsets, is_separated
        locations = np.where(
            self._features.is_missing[..., None], np.nan, get_locations(self._batch)
        )
        for span, rows in self._spans.iter_distinct(is_screened):
            if shift := self._model.shift.estimate_shift(locations[span]):
                is_shifted, offset = shift
                offsets[rows[is_shifted[rows - span.start]]], is_separated[rows] = offset, True
        return offsets, is_separated

    def _remove_shifts(self, rows: Bools, offsets: Floats) -> Bools:
        """Predict the shifted `rows` without their offsets. Return which are still deviant.

        The offset is only an estimate, so the checks of the level are left out.
        """
        windows = self._windows[rows] - offsets[rows][..., None] * self._bundle.features.spread
        self._probabilities[rows] = self._predict_rows(rows, windows, self._is_masked[rows])
        scores = self._model.score(self._features[rows], self._probabilities[rows].argmax(1))
        return np.asarray(scores.values[..., SIGNAL_CHECKS].max((1, 2)) > 1)

    def _confirm_faults(self, is_suspect: Bools) -> Bools:
        """Predict windows without their suspect channels, and keep each known fault.

        A healthy result is dropped, because the suspect channel may show a new fault. Without a
        healthy class, only `unknown` raises an alarm, so every result is dropped.
        """
        is_unused, is_confirmed = self._is_masked | is_suspect, np.zeros(len(is_suspect), bool)
        rows = is_suspect.any(1) & ~is_critical(self._bundle, is_unused)
        if self._bundle.healthy is not None and rows.any():
            probabilities = self._predict_rows(rows, self._windows[rows], is_unused[rows])
            classes = probabilities.argmax(1)
            scores = self._model.score(self._features[rows].mask_channels(is_unused[rows]), classes)
            is_confirmed[rows] = (classes != self._bundle.healthy) & (scores.by_window <= 1)
            self._probabilities[is_confirmed] = probabilities[is_confirmed[rows]]
        return is_confirmed
