"""The ten models of "Machine Learning Framework for Fault Detection and Diagnosis".

`experiment.list_deviations` lists how they differ from the paper's. scikit-learn and torch are
imported on first use, so a worker loads only the library that it needs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from experiments.reproduce.rotating import representations
from pipelines.arrays import Floats, Ints

type ScalingMethod = Literal["standard", "min-max", "none"]
type LabelledExamples = tuple[Floats, Ints]

_LONG_INPUT_WIDTH = 768


@dataclass(frozen=True)
class ClassifierBudget:
    """The amounts of data and of training."""

    window_stride: int
    """One window in this many is used."""
    tree_count: int
    max_epochs: int

    def compute_epoch_count(self, width: int) -> int:
        """Return `max_epochs`, scaled down in proportion for a `width` over `_LONG_INPUT_WIDTH`."""
        return max(1, self.max_epochs * _LONG_INPUT_WIDTH // max(width, _LONG_INPUT_WIDTH))


FULL_BUDGET, QUICK_BUDGET = ClassifierBudget(1, 240, 12), ClassifierBudget(4, 60, 8)


@dataclass(frozen=True)
class ClassPredictions:
    """Predicted labels, and probabilities in shape (windows, classes)."""

    classes: Ints
    probabilities: Floats


@dataclass(frozen=True)
class ClassifierSpec:
    title: str
    family: Literal["forest", "svm", "cnn"]
    fit_representation: Callable[[Floats], representations.Representation]
    """Takes the training signals, and returns the function that computes the model's input."""


MODELS = {
    "rf": ClassifierSpec("RF", "forest", lambda _: representations.get_raw_signal),
    "rf-statistics": ClassifierSpec(
        "RF + FeatExt", "forest", lambda _: representations.compute_statistics
    ),
    "rf-fft": ClassifierSpec("RF + FFT", "forest", lambda _: representations.compute_spectrum),
    "svm": ClassifierSpec("SVM", "svm", lambda _: representations.get_raw_signal),
    "svm-statistics": ClassifierSpec(
        "SVM + FeatExt", "svm", lambda _: representations.compute_statistics
    ),
    "svm-fft": ClassifierSpec("SVM + FFT", "svm", lambda _: representations.compute_spectrum),
    "cnn1d-time": ClassifierSpec("CNN 1D, time", "cnn", representations.fit_standardization),
    "cnn1d-frequency": ClassifierSpec(
        "CNN 1D, frequency", "cnn", lambda _: representations.compute_spectrum
    ),
    "cnn2d-time": ClassifierSpec("CNN 2D, time", "cnn", representations.fit_waveform_image),
    "cnn2d-frequency": ClassifierSpec(
        "CNN 2D, frequency", "cnn", representations.fit_spectrogram_image
    ),
}


def build_scaler(scaling: ScalingMethod) -> Any:
    from sklearn.preprocessing import FunctionTransformer, MinMaxScaler, StandardScaler

    return {"standard": StandardScaler, "min-max": MinMaxScaler, "none": FunctionTransformer}[
        scaling
    ]()


def build_forest(tree_count: int, seed: int, criterion: str = "gini") -> Any:
    from sklearn.ensemble import RandomForestClassifier

    return RandomForestClassifier(tree_count, criterion=criterion, max_depth=40, random_state=seed)


def fit_forest(
    x: Floats, y: Ints, tree_count: int, seed: int
) -> Callable[[Floats], ClassPredictions]:
    estimator = build_forest(tree_count, seed).fit(x, y)
    return lambda x: _build_predictions(estimator.predict_proba(x))


def fit_svm(x: Floats, y: Ints) -> Callable[[Floats], ClassPredictions]:
    """Fit an RBF SVM with C = 100 and `gamma="scale"`, and return its prediction function.

    Classes come from one-vs-one voting, and probabilities from Platt scaling. The kernel is
    precomputed, since a matrix product is many times faster than libsvm's loop.
    """
    from sklearn.calibration import CalibratedClassifierCV
    from sklearn.metrics.pairwise import rbf_kernel
    from sklearn.svm import SVC

    gamma = 1 / (x.shape[1] * float(x.var()))
    calibrated = CalibratedClassifierCV(SVC(C=100, kernel="precomputed"), ensemble=False)
    calibrated.fit(rbf_kernel(x, gamma=gamma), y)
    svm = calibrated.calibrated_classifiers_[0].estimator

    def predict(inputs: Floats) -> ClassPredictions:
        kernel = rbf_kernel(inputs, x, gamma=gamma)
        return ClassPredictions(svm.predict(kernel), calibrated.predict_proba(kernel))

    return predict


def fit_model(
    name: str,
    training: LabelledExamples,
    validation: LabelledExamples,
    scaling: ScalingMethod,
    budget: ClassifierBudget,
    seed: int,
) -> Callable[[Floats], ClassPredictions]:
    """Fit `MODELS[name]` to signals of shape (windows, samples); return its prediction function.

    As in the paper, only a CNN holds `validation` out; the other models train on it too. `scaling`
    applies only to forests and SVMs.
    """
    spec = MODELS[name]
    represent = spec.fit_representation(training[0])
    if spec.family == "cnn":
        from experiments.reproduce.rotating.cnn import CnnClassifier

        model_inputs = (
            (represent(training[0]), training[1]),
            (represent(validation[0]), validation[1]),
        )
        network = CnnClassifier(
            *model_inputs, budget.compute_epoch_count(model_inputs[0][0].shape[-1]), seed
        )
        return lambda x: _build_predictions(network(represent(x)))
    x, y = (
        np.concatenate([training[0], validation[0]]),
        np.concatenate([training[1], validation[1]]),
    )
    feature_scaler = build_scaler(scaling)
    x = feature_scaler.fit_transform(represent(x))
    predict = fit_svm(x, y) if spec.family == "svm" else fit_forest(x, y, budget.tree_count, seed)
    return lambda x: predict(feature_scaler.transform(represent(x)))


def _build_predictions(probabilities: Floats) -> ClassPredictions:
    return ClassPredictions(probabilities.argmax(1), probabilities)
