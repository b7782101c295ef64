"""The pipeline search space: FAIR's three steps of augmentation, standardisation and classifier.

FAIR ranks 128 configurations, all deep networks. This space has at least as many, mostly cheaper
classifiers on fixed features, which are more accurate on a few hundred labelled windows.
"""

import itertools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Literal, get_args

import numpy as np

from pipelines.arrays import Floats, Ints
from pipelines.features import FeatureSet
from pipelines.inference import FeatureScaler
from pipelines.training.augmentation import (
    MIN_SIGNAL_STEPS,
    AugmentedSet,
    ExampleOrigin,
    drop_channels,
    sample_balanced_rows,
)
from pipelines.training.classifiers import ConstantClassifier, FitInputs, FittedClassifier
from pipelines.training.standardisation import Standardisation, fit_scaler

Augmentation = Literal["none", "noise", "oversampling", "SMOTE", "dropout"]

_MAX_GAUSSIAN_WEIGHTS = 400_000
_SCALE_SENSITIVE_FAMILIES = ("linear", "MLP", "kernel", "kernels")
"""The classifier families whose fit depends on the scale of each feature."""


@dataclass(frozen=True)
class CandidateClassifier:
    name: str
    family: str
    """Classifiers of one family tend to make the same errors."""
    fit_function_name: str
    """`module.function` in this package. It is a string so that torch is imported lazily."""
    max_values: float
    """Limit on rows times features at a `budget_fraction` of 1, which bounds the fit time."""
    feature_set: FeatureSet = "summary"
    hyperparameters: Mapping[str, float] = field(default_factory=dict, compare=False)

    def load_fit_function(self) -> Callable[..., FittedClassifier]:
        module, function = self.fit_function_name.split(".")
        fit_function: Callable[..., FittedClassifier] = getattr(
            import_module(f"{__package__}.{module}"), function
        )
        return fit_function

    def fit(self, inputs: FitInputs) -> FittedClassifier:
        return (
            ConstantClassifier()
            if inputs.class_count == 1
            else self.load_fit_function()(inputs, **self.hyperparameters)
        )


@dataclass(frozen=True)
class PipelineConfig:
    augmentation: Augmentation
    standardisation: Standardisation
    classifier: CandidateClassifier

    def __str__(self) -> str:
        return f"{self.classifier.name} ({self.augmentation}, {self.standardisation})"

    @property
    def is_fallback(self) -> bool:
        return self.augmentation == "dropout"

    def prepare_inputs(
        self, examples: AugmentedSet, fold: int | None, budget_fraction: float, seed: int
    ) -> tuple[FeatureScaler, FitInputs, Ints]:
        """Augment and standardise the `examples` outside `fold`, or all of them if it is None.

        Return the fitted scaler, the classifier's inputs, and the classes present in those inputs.
        """
        rng = np.random.default_rng(seed)
        features = examples.features[self.classifier.feature_set]
        is_eligible = examples.select_training_rows(fold)
        if self.augmentation not in ("noise", "dropout"):
            is_eligible &= examples.origin != ExampleOrigin.NOISY
        rows = np.flatnonzero(is_eligible)
        max_rows = int(self.classifier.max_values * budget_fraction / max(features[0].size, 100))
        max_rows = max(max_rows, 12 * len(np.unique(examples.y)), 200)
        if self.is_fallback:
            rows = np.tile(rows, 2)
        rows = rows.take(sample_balanced_rows(examples.y[rows], max_rows, rng))
        y: Ints
        present_classes, y = np.unique(examples.y[rows], return_inverse=True)

        x = features[rows]
        is_clean = examples.origin[rows] != ExampleOrigin.NOISY
        is_clean |= not is_clean.any()
        by_channel = self.classifier.feature_set == "signal"
        scaler = fit_scaler(x[is_clean], y[is_clean], self.standardisation, by_channel)
        x = scaler(drop_channels(x, rng) if self.is_fallback else x)
        if self.augmentation in ("oversampling", "SMOTE") and len(present_classes) > 1:
            x, y = _balance_classes(x, y, self.augmentation, max_rows, seed)
        return scaler, FitInputs(x, y, budget_fraction, seed), present_classes


def _balance_classes(
    x: Floats, y: Ints, method: Augmentation, max_rows: int, seed: int
) -> tuple[Floats, Ints]:
    from imblearn.over_sampling import SMOTE, RandomOverSampler

    counts = np.bincount(y)
    sizes = dict(enumerate(np.maximum(counts, min(counts.max(), 2 * max_rows // len(counts)))))
    sampler = RandomOverSampler(sampling_strategy=sizes, random_state=seed)
    if method == "SMOTE" and counts.min() > 1:
        neighbours = min(5, int(counts.min()) - 1)
        sampler = SMOTE(sampling_strategy=sizes, k_neighbors=neighbours, random_state=seed)
    with warnings.catch_warnings(action="ignore"):
        flat, y = sampler.fit_resample(x.reshape(len(x), -1), y)
    return flat.reshape(-1, *x.shape[1:]).astype(np.float32), y


def _create_boosting_spec(name: str, depth: int) -> CandidateClassifier:
    return CandidateClassifier(
        name, "boosting", "classifiers.fit_xgboost", 1.4e6, hyperparameters={"depth": depth}
    )


def _create_gaussian_spec(
    name: str, feature_set: FeatureSet, lags: int, pooling: float
) -> CandidateClassifier:
    hyperparameters = {"lags": lags, "pooling": pooling}
    return CandidateClassifier(
        name, name, "networks.fit_gaussian_autoregression", 6e6, feature_set, hyperparameters
    )


def select_classifiers(examples: AugmentedSet) -> dict[str, CandidateClassifier]:
    """Return by name the eight or more classifiers that suit the shape of `examples`."""
    specs = [
        _create_boosting_spec("XGBoost", 6),
        _create_boosting_spec("shallow XGBoost", 3),
        CandidateClassifier("extra trees", "forest", "classifiers.fit_extra_trees", 3e6),
        CandidateClassifier("random forest", "forest", "classifiers.fit_random_forest", 1.5e6),
        CandidateClassifier("logistic", "linear", "classifiers.fit_logistic_regression", 3e6),
        CandidateClassifier("MLP", "MLP", "networks.fit_mlp", 6e6),
        CandidateClassifier("kernel ridge", "kernel", "networks.fit_kernel_ridge", 2e6),
    ]
    if "kernels" in examples.features:
        specs += [
            CandidateClassifier(
                "random kernels", "kernels", "classifiers.fit_logistic_regression", 3e6, "kernels"
            )
        ]
    feature_set: FeatureSet = "signal" if "signal" in examples.features else "summary"
    _, channels, steps = examples.features[feature_set].shape
    if feature_set == "signal" and steps >= 2 * MIN_SIGNAL_STEPS:
        specs += [CandidateClassifier("CNN", "CNN", "networks.fit_cnn", 6e6, feature_set)]
    if feature_set == "signal" or steps == 1:
        max_lags = min(
            steps // 4, _MAX_GAUSSIAN_WEIGHTS // ((examples.y.max() + 1) * channels**2) - 1
        )
        short_lags = max(1, 12 // channels)
        gaussian_variants = (
            ("QDA", 0, 0.2),
            ("autoregression", short_lags, 0.5),
            ("long autoregression", 2 * short_lags, 0.7),
        )
        specs += [
            _create_gaussian_spec(name, feature_set, lags, pooling)
            for name, lags, pooling in gaussian_variants
            if lags <= max_lags
        ]
    if len(specs) < 8:
        specs += [_create_boosting_spec("XGBoost stumps", 1)]
    return {classifier.name: classifier for classifier in specs}


def build_search_space(examples: AugmentedSet) -> list[PipelineConfig]:
    augmentations = [name for name in get_args(Augmentation) if name != "dropout"]
    steps = itertools.product(
        augmentations, get_args(Standardisation), select_classifiers(examples).values()
    )
    return [
        PipelineConfig(augmentation, standardisation, classifier)
        for augmentation, standardisation, classifier in steps
        if standardisation != "relevance" or classifier.family in _SCALE_SENSITIVE_FAMILIES
    ]


def get_default_candidates(examples: AugmentedSet) -> list[PipelineConfig]:
    """Return the configurations that are tried at any budget, with the fallbacks last."""
    return _build_configs(
        examples,
        ("noise", "z-score", "XGBoost"),
        ("none", "z-score", "extra trees"),
        ("noise", "relevance", "MLP"),
        ("noise", "relevance", "kernel ridge"),
        ("noise", "relevance", "logistic"),
        ("noise", "relevance", "random kernels"),
        ("none", "z-score", "autoregression"),
        ("dropout", "relevance", "kernel ridge"),
        ("dropout", "z-score", "XGBoost"),
        ("dropout", "relevance", "MLP"),
    )


def get_extra_fallbacks(examples: AugmentedSet) -> list[PipelineConfig]:
    return _build_configs(
        examples, ("dropout", "asinh", "MLP"), ("dropout", "z-score", "extra trees")
    )


def _build_configs(
    examples: AugmentedSet, *steps: tuple[Augmentation, Standardisation, str]
) -> list[PipelineConfig]:
    specs = select_classifiers(examples)
    return [
        PipelineConfig(augmentation, standardisation, specs[name])
        for augmentation, standardisation, name in steps
        if name in specs
    ]
