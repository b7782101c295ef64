"""Everything that the guard learns from a machine's reference windows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from pipelines.arrays import Bools, Floats, Ints, Windows
from pipelines.features import FeatureBatch, FeatureExtractor
from pipelines.guard.calibration import FOLD_COUNT, CalibratedDetector, calibrate_detector
from pipelines.guard.class_model import CHECK_RATE_FRACTION, ClassModel
from pipelines.guard.detectors.integrity import IntegrityDetector
from pipelines.guard.resolution import Resolution
from pipelines.guard.sample_range import SampleRange
from pipelines.guard.sampling import SamplingRates
from pipelines.guard.scores import Check, Scores
from pipelines.guard.shift import ShiftEstimator, get_locations
from pipelines.guard.spans import Spans
from pipelines.guard.tampering import TamperingModel
from pipelines.guard.window_features import WindowFeatures

MAX_FITTED_VALUES = 4_000_000
_MAX_FITTED_WINDOWS = 9000
_MIN_CLASS_WINDOWS = 40
"""A class is not subsampled below this."""
_MAX_FAULT_REGRESSION_VALUES = 2_000_000
"""Limit on the class count times the square of the channel count, for a regression per fault."""
_RUN_COUNT = 24


@dataclass(frozen=True)
class ReferenceModel:
    class_models: Mapping[int, ClassModel]
    """By class index. With under `FOLD_COUNT` windows, a fault has no model, and any other class
    has one of all the windows.
    """
    integrity: CalibratedDetector[IntegrityDetector]
    sample_range: SampleRange
    sampling_rates: SamplingRates | None
    resolution: Resolution
    tampering: TamperingModel
    shift: ShiftEstimator | None
    """None without a fault class: a shift is then reported as `unknown`, and never removed."""

    @classmethod
    def fit(
        cls,
        extractor: FeatureExtractor,
        windows: Windows,
        y: Ints,
        groups: Ints,
        healthy: int | None,
        false_alarm_rate: float,
        max_values: int = MAX_FITTED_VALUES,
    ) -> Self:
        """Fit to at most `max_values` values of `windows`, in time order.

        `y` holds their classes, and `groups` their recordings or blocks of time.
        """
        rows = _select_rows(y, min(max_values // windows[0].size, _MAX_FITTED_WINDOWS))
        batch, y, groups = extractor.to_batch(windows[rows]), y[rows], groups[rows]
        features = WindowFeatures.from_batch(batch, Spans.from_stream(len(rows)))
        labels, counts = np.unique(y, return_counts=True)
        has_few_channels = len(labels) * windows.shape[1] ** 2 <= _MAX_FAULT_REGRESSION_VALUES
        class_models = {}
        for label, count in zip(labels.tolist(), counts.tolist(), strict=True):
            is_fault = healthy not in (label, None)
            if count >= FOLD_COUNT or not is_fault:
                is_selected = (y == label) | (count < FOLD_COUNT)
                class_models[label] = ClassModel.fit(
                    features[is_selected],
                    groups[is_selected],
                    false_alarm_rate,
                    is_fault=is_fault,
                    has_residual=has_few_channels or label == healthy,
                )
        return cls(
            class_models,
            calibrate_detector(IntegrityDetector, features, false_alarm_rate * CHECK_RATE_FRACTION)[
                0
            ],
            SampleRange.fit(batch.windows),
            SamplingRates.fit(batch.windows),
            Resolution.fit(batch.windows, extractor),
            TamperingModel.fit(batch.windows, batch["signal"], y),
            ShiftEstimator.fit(get_locations(batch)) if len(labels) > 1 else None,
        )

    def score(self, features: WindowFeatures, classes: Ints) -> Scores:
        """Return each window's scores against its class in `classes`; 0 if that has no model.

        Without a known fault, nothing shows that added noise is harmless, so it is not tolerated.
        """
        scores = Scores.from_shape(*features.level.shape)
        for label in self.class_models.keys() & set(classes.tolist()):
            is_in_class = classes == label
            rows = slice(None) if is_in_class.all() else is_in_class
            scores[rows] = self.class_models[label].score(
                features[rows], tolerates_noise=len(self.class_models) > 1
            )
        return scores

    def score_windows(self, batch: FeatureBatch, classes: Ints, healthy: int | None) -> Floats:
        """Return one score for each window, on its own, against its class in `classes`.

        A window that is like the `healthy` class is known, whatever it was classified as.
        """
        chunks = list(batch.iter_chunks())
        stops = np.cumsum([len(chunk.windows) for chunk in chunks])
        scores = []
        for chunk, chunk_classes in zip(chunks, np.split(classes, stops[:-1]), strict=True):
            features = WindowFeatures.from_batch(
                chunk, Spans.from_unrelated_windows(len(chunk_classes))
            )
            score = self.score(features, chunk_classes).by_window
            if (
                healthy in self.class_models
                and (rows := (score > 1) & (chunk_classes != healthy)).any()
            ):
                as_healthy = self.score(features[rows], np.full(rows.sum(), healthy)).by_window
                score[rows] = np.minimum(score[rows], as_healthy)
            scores.append(np.where(features.is_missing.all(1), np.inf, score))
        return np.concatenate(scores)

    def find_unusual_channels(self, scores: Scores, classes: Ints) -> Bools:
        """Return a mask, (windows, channels), of the scores that are high for their class."""
        limits = np.ones_like(scores.values)
        for label, model in self.class_models.items():
            limits[classes == label] = model.unusual_scores
        is_unusual = scores.values > limits
        # A channel's own residual counts, and not its share of the window's highest one.
        residuals = np.abs(scores.residuals) / scores.residual_limits[..., 0]
        is_unusual[..., Check.RESIDUAL] = residuals > limits[..., Check.RESIDUAL]
        is_unusual[..., Check.DYNAMICS] = False
        return np.asarray(is_unusual.any(2))

    def predict_channels(self, features: WindowFeatures, classes: Ints) -> tuple[Floats, Floats]:
        """Return the level and the SD that each window's class leads one to expect."""
        levels, sds = np.full((2, *features.level.shape), np.nan, np.float32)
        for label in self.class_models.keys() & set(classes.tolist()):
            model, rows = self.class_models[label], classes == label
            predicted = features.level[rows]
            if model.residual:
                predicted = model.residual.detector.predict_levels(features[rows])
            normal_range = model.level_range.detector
            middle = (normal_range.low + normal_range.high) / 2
            predicted = np.where(np.isnan(predicted), middle, predicted)
            levels[rows] = predicted.clip(normal_range.low, normal_range.high)
            sds[rows] = model.typical_sd
        return levels, sds


def _select_rows(y: Ints, max_row_count: int) -> Ints:
    """Return about `max_row_count` rows at most, in runs that are spread over each class."""
    if len(y) <= max_row_count:
        return np.arange(len(y))
    labels = np.unique(y)
    class_row_count = max(max_row_count // len(labels), _MIN_CLASS_WINDOWS)
    run_length = -(-class_row_count // _RUN_COUNT)
    selected = []
    for label in labels:
        rows = np.flatnonzero(y == label)
        if len(rows) > run_length * _RUN_COUNT:
            starts = np.linspace(0, len(rows) - run_length, _RUN_COUNT, dtype=int)
            rows = rows[(starts[:, None] + np.arange(run_length)).ravel()]
        selected.append(rows)
    return np.unique(np.concatenate(selected))
