"""Converts a scikit-learn classifier or pipeline to ONNX. Errors name the unsupported step."""

import copy
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from skl2onnx import to_onnx, update_registered_converter
from skl2onnx.common.shape_calculator import calculate_linear_classifier_output_shapes
from skl2onnx.sklapi import CastTransformer
from sklearn.base import BaseEstimator, is_classifier
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import Pipeline

from fogward.exporting.conversion import (
    Array,
    ConvertedModel,
    ExportError,
    InputShapeError,
    format_root_cause,
)

type Precision = Literal["single", "mixed", "double"]
"""`mixed` matches scikit-learn's trees: float64 preprocessing and float32 thresholds."""

_OPSETS = {"": 18, "ai.onnx.ml": 3}


def get_column_names(model: Any) -> list[str]:
    """Return the column names that `model` was fitted to, or an empty list."""
    return [str(name) for name in getattr(_get_inference_model(model), "feature_names_in_", ())]


def validate_classifier(model: Any) -> None:
    if not is_classifier(model):
        raise ExportError(f"{type(model).__name__} is not a classifier, and a bundle requires one.")
    if not hasattr(model, "classes_"):
        raise ExportError("the model is not fitted. Call its fit() first.")
    if np.ndim(model.classes_[0]):
        raise ExportError("the model predicts several labels per window. Export one per model.")


def list_precisions(model: Any) -> list[Precision]:
    """Return the precisions to try, starting with the likeliest to reproduce `model`'s outputs."""
    inference_model = _get_inference_model(model)
    if not isinstance(inference_model, Pipeline) or len(inference_model) == 1:
        return ["single", "double"]
    ends_in_trees = hasattr(inference_model[-1], "apply")
    return ["mixed", "single"] if ends_in_trees else ["single", "mixed", "double"]


def convert_estimator(
    model: Any, windows: Array, precision: Precision = "single"
) -> ConvertedModel:
    """Convert `model`, and evaluate it on `windows`, each flattened in C order."""
    rows = windows.reshape(len(windows), -1).astype(np.float32 if precision == "single" else float)
    names = get_column_names(model)
    try:
        table = pd.DataFrame(rows, columns=names).astype(float) if names else rows.astype(float)
        predicted_classes = (np.reshape(model.predict(table), (-1, 1)) == model.classes_).argmax(1)
        scores = model.predict_proba(table) if hasattr(model, "predict_proba") else None
    except Exception as error:
        raise InputShapeError(
            f"the model fails on the reference, whose windows have the shape {windows.shape[1:]} "
            f"({format_root_cause(error)}). Check window= and channels=."
        ) from error
    inference_model = copy.deepcopy(_get_inference_model(model))
    if precision == "mixed":
        inference_model.steps.insert(-1, ("to single", CastTransformer(dtype=np.float32)))
    selects_by_name = names and any(
        isinstance(estimator, ColumnTransformer)
        for estimator in _get_nested_estimators(inference_model).values()
    )
    sample = (
        pd.DataFrame(rows[:1], columns=_alias_columns(inference_model, names))
        if selects_by_name
        else rows[:1]
    )
    _register_xgboost_converter(inference_model)
    try:
        with warnings.catch_warnings(action="ignore"):
            graph = to_onnx(inference_model, sample, target_opset=_OPSETS)
    except Exception as error:
        raise ExportError(
            f"{_find_unconvertible_step(inference_model, str(error))} cannot be exported to ONNX "
            f"({format_root_cause(error)}). "
            "Replace it with one that skl2onnx supports, or register a converter for it there."
        ) from error
    return ConvertedModel(graph.SerializeToString(), scores, predicted_classes)


def _get_inference_model(model: Any) -> Any:
    """Return `model` without its hyperparameter search and training-only samplers."""
    model = getattr(model, "best_estimator_", model)
    if isinstance(model, Pipeline):
        return Pipeline([step for step in model.steps if not hasattr(step[1], "fit_resample")])
    return model


def _get_nested_estimators(model: Any) -> dict[str, Any]:
    """Return `model` and its nested estimators by `get_params` name, outermost first."""
    nested = {name: value for name, value in model.get_params().items() if hasattr(value, "fit")}
    return {"": model} | dict(sorted(nested.items(), key=lambda item: item[0].count("__")))


def _alias_columns(model: Any, column_names: Sequence[str]) -> list[str]:
    """Replace `column_names` with aliases in `model`'s column selectors, and return the aliases.

    skl2onnx names an input after its column, and rejects names that are empty or hold brackets.
    The inputs keep the order of `column_names`, by which the worker matches them to channels.
    """
    aliases = {name: f"fogward_column_{index}" for index, name in enumerate(column_names)}

    def alias_selector(selector: Any) -> Any:
        if isinstance(selector, str):
            return aliases.get(selector, selector)
        return list(map(alias_selector, selector)) if np.ndim(selector) else selector

    for estimator in _iter_estimators(model):
        if isinstance(estimator, ColumnTransformer) and hasattr(estimator, "transformers_"):
            estimator.transformers_ = [
                (name, transformer, alias_selector(selector))
                for name, transformer, selector in estimator.transformers_
            ]
    return list(aliases.values())


def _iter_estimators(value: Any) -> Iterator[Any]:
    """Yield each estimator in `value`, including the fitted clones that `get_params` omits."""
    if isinstance(value, BaseEstimator):
        yield value
        value = list(vars(value).values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _iter_estimators(item)


def _find_unconvertible_step(model: Any, message: str) -> str:
    descriptions = [
        f"the step {name!r} ({type(estimator).__name__})"
        for name, estimator in _get_nested_estimators(model).items()
        if name and re.search(rf"\b{type(estimator).__name__}\b", message)
    ]
    return " or ".join(descriptions) or type(model).__name__


def _register_xgboost_converter(model: Any) -> None:
    """Register onnxmltools' XGBoost converter, and clear the feature names that it rejects."""
    if "xgboost" in sys.modules:
        from onnxmltools.convert.xgboost.operator_converters.XGBoost import convert_xgboost
        from xgboost.sklearn import XGBClassifier

        update_registered_converter(
            XGBClassifier,
            "XGBoostXGBClassifier",
            calculate_linear_classifier_output_shapes,
            convert_xgboost,
            options={"nocl": [True, False], "zipmap": [True, False, "columns"]},
        )
        for estimator in _get_nested_estimators(model).values():
            if isinstance(estimator, XGBClassifier) and estimator.__sklearn_is_fitted__():
                estimator.get_booster().feature_names = None
