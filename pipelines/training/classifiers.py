"""The scikit-learn and XGBoost classifiers of FAIR's third pipeline step.

Each library is imported inside its fit function, so only the workers that use it load it.
"""

import warnings
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import onnx

from pipelines.arrays import Floats, Ints
from pipelines.training.onnx_export import OPSET, build_constant_graph

_MAX_FOREST_VALUES = 150_000
"""Limit on a forest's leaves times classes, which bounds its size and export time."""


class FittedClassifier(Protocol):
    def __call__(self, x: Floats, /) -> Floats:
        """Return class probabilities for `x` of shape (windows, channels, features)."""

    def to_onnx(self) -> onnx.ModelProto: ...


@dataclass(frozen=True)
class FitInputs:
    """The training examples, budget and seed of one classifier fit."""

    x: Floats
    y: Ints
    """Class indices, consecutive from 0."""
    budget_fraction: float
    """Scales the counts of trees, rounds and steps, which reach their maximum at 1."""
    seed: int

    @property
    def flat_x(self) -> Floats:
        return self.x.reshape(len(self.x), -1)

    @property
    def class_count(self) -> int:
        return int(self.y.max()) + 1

    def scale_to_budget(self, maximum: float, minimum: int) -> int:
        return max(minimum, round(maximum * min(self.budget_fraction, 1)))


class ConstantClassifier:
    """The classifier for data with one class: its probability is always 1."""

    def __call__(self, x: Floats, /) -> Floats:
        return np.ones((len(x), 1), np.float32)

    def to_onnx(self) -> onnx.ModelProto:
        return build_constant_graph()


class SklearnClassifier:
    def __init__(self, estimator: Any, inputs: FitInputs) -> None:
        with warnings.catch_warnings(action="ignore"):  # `max_iter` may stop before convergence.
            self.estimator = estimator.fit(inputs.flat_x, inputs.y)

    def __call__(self, x: Floats, /) -> Floats:
        return np.asarray(self.estimator.predict_proba(x.reshape(len(x), -1)), np.float32)

    def to_onnx(self) -> onnx.ModelProto:
        from skl2onnx import to_onnx

        sample = np.zeros((1, self.estimator.n_features_in_), np.float32)
        opsets = {"": OPSET, "ai.onnx.ml": 3}
        graph: onnx.ModelProto = to_onnx(
            self.estimator, sample, options={"zipmap": False}, target_opset=opsets
        )
        return graph


class XgboostClassifier(SklearnClassifier):
    def to_onnx(self) -> onnx.ModelProto:
        from onnxmltools import convert_xgboost
        from onnxmltools.convert.common.data_types import FloatTensorType

        inputs = [("x", FloatTensorType([None, self.estimator.n_features_in_]))]
        graph: onnx.ModelProto = convert_xgboost(self.estimator, initial_types=inputs)
        return graph


def fit_logistic_regression(inputs: FitInputs) -> FittedClassifier:
    from sklearn.linear_model import LogisticRegression

    inverse_regularization = float(np.clip(300 / inputs.flat_x.shape[1], 0.05, 10))
    return SklearnClassifier(
        LogisticRegression(C=inverse_regularization, max_iter=inputs.scale_to_budget(150, 25)),
        inputs,
    )


def fit_random_forest(inputs: FitInputs) -> FittedClassifier:
    from sklearn.ensemble import RandomForestClassifier

    return SklearnClassifier(RandomForestClassifier(**_get_forest_parameters(inputs, 80)), inputs)


def fit_extra_trees(inputs: FitInputs) -> FittedClassifier:
    from sklearn.ensemble import ExtraTreesClassifier

    feature_count = inputs.flat_x.shape[1]
    max_features = min(max(1, feature_count // 2), round(2.5 * feature_count**0.5))
    return SklearnClassifier(
        ExtraTreesClassifier(max_features=max_features, **_get_forest_parameters(inputs, 100)),
        inputs,
    )


def _get_forest_parameters(inputs: FitInputs, max_trees: int) -> dict[str, int]:
    output_count = inputs.class_count if inputs.class_count > 2 else 3
    max_leaves = max(4 * inputs.class_count, _MAX_FOREST_VALUES // (output_count * 60))
    tree_count = min(
        inputs.scale_to_budget(max_trees, 12),
        max(12, 2 * _MAX_FOREST_VALUES // (max_leaves * output_count)),
    )
    return {"n_estimators": tree_count, "max_leaf_nodes": max_leaves, "random_state": inputs.seed}


def fit_xgboost(inputs: FitInputs, depth: int) -> FittedClassifier:
    from xgboost.sklearn import XGBClassifier

    feature_count = inputs.flat_x.shape[1]
    rounds = inputs.scale_to_budget(min(200, 1400 / inputs.class_count), 8)
    booster = XGBClassifier(
        n_estimators=rounds,
        learning_rate=min(0.5, 14 / rounds),
        max_depth=depth,
        min_child_weight=min(0.5, len(inputs.y) / 200),
        subsample=0.8,
        colsample_bytree=min(0.5, 5 / feature_count**0.5) if feature_count > 4 else 1,
        max_bin=128 if feature_count < 64 else 32,
        n_jobs=1,
        random_state=inputs.seed,
    )
    return XgboostClassifier(booster, inputs)
