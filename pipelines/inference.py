"""Runs a pipeline: a feature set, a scaler and an ONNX classifier."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from pipelines.arrays import Floats, Predictor, Windows
from pipelines.features import (
    BatchPredictor,
    FeatureBatch,
    FeatureExtractor,
    FeatureSet,
    map_chunks,
    run_predictor,
)
from pipelines.onnx_runtime import open_session


@dataclass(frozen=True)
class FeatureScaler:
    """Standardizes features. Each array broadcasts to (channels, features)."""

    fill: Floats
    """The values imputed for a missing channel."""
    centre: Floats
    scale: Floats
    squash: bool = False
    """Whether to compress outliers with asinh."""

    def __call__(self, features: Floats) -> Floats:
        is_missing = np.isnan(features)
        scaled: Floats = (
            np.where(is_missing, self.fill, features) if is_missing.any() else features
        ) - self.centre
        scaled /= self.scale
        return np.arcsinh(scaled) if self.squash else scaled


@dataclass(frozen=True)
class StoredModel:
    """The serialized parts of a pipeline.

    The graph has one float input, with shape (windows, channels, features) or flattened to two
    axes. Its last output is the probabilities, with shape (windows, classes). With the feature set
    `raw`, the input is the unscaled windows, as an imported model expects.
    """

    feature_set: FeatureSet
    scaler: FeatureScaler
    onnx: bytes


class Pipeline(BatchPredictor):
    """A `Predictor` backed by ONNX Runtime. Non-finite output becomes uniform probabilities."""

    def __init__(self, model: StoredModel, extractor: FeatureExtractor) -> None:
        self._feature_set, self._scaler = model.feature_set, model.scaler
        self._extractor = extractor
        self._session = open_session(model.onnx)
        (self._input,) = self._session.get_inputs()
        self._output_name = self._session.get_outputs()[-1].name

    def __call__(self, windows: Windows | FeatureBatch, /) -> Floats:
        batch = self._extractor.to_batch(windows)
        if not len(batch.windows):
            return self(np.zeros((1, *batch.windows.shape[1:]), np.float32))[:0]
        return np.concatenate(
            [self.classify_features(chunk[self._feature_set]) for chunk in batch.iter_chunks()]
        )

    def classify_features(self, features: Floats) -> Floats:
        """Return class probabilities for precomputed, unscaled `features`."""
        probabilities = map_chunks(self._run_session, features)
        if not (is_finite := np.isfinite(probabilities)).all():
            probabilities[~is_finite.all(1)] = 1 / probabilities.shape[1]
        return probabilities

    def _run_session(self, features: Floats) -> Floats:
        scaled = self._scaler(features).astype(np.float32, copy=False)
        if len(self._input.shape) == 2:
            scaled = scaled.reshape(len(scaled), -1)
        return np.asarray(self._session.run([self._output_name], {self._input.name: scaled})[0])


def average_probabilities(probabilities: Iterable[Floats]) -> Floats:
    """Return the ensemble output: the mean of several (windows, classes) arrays."""
    mean: Floats = np.mean(list(probabilities), axis=0)
    return mean


def predict_unguarded(pipelines: Iterable[Predictor], batch: FeatureBatch) -> Floats:
    """Return the mean probabilities of `pipelines`, without the guard's checks and repairs."""
    return average_probabilities(run_predictor(pipeline, batch) for pipeline in pipelines)
