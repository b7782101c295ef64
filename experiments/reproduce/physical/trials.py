"""One trial of the paper's two phases: train a backbone, then fit heads on its frozen features."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import numpy as np

from experiments.reproduce.physical import paper_results
from experiments.reproduce.physical.datasets import (
    StandInDatasets,
    TamperedBearing,
    TrainTestData,
    build_placebo_dataset,
    split_pump_data,
)
from experiments.reproduce.physical.models import (
    HEAD_BUILDERS,
    BackboneBudget,
    DefenceHead,
    FrozenBackbone,
)
from experiments.reproduce.timing import measure_cpu_time
from pipelines.arrays import Floats, Ints
from pipelines.hazards.tampering import INTERVENTIONS

UNDEFENDED = "No defence"
TAMPERING_SIZES_SD = (0.125, 0.25, 0.5, 1.0, 2.0, 4.0)
FOLDS = (0, 1)
PLACEBOS = ("placebo", "strict-placebo")
_MAX_ATTACKED_WINDOWS = 400


@dataclass(frozen=True)
class BackboneTrial:
    dataset_name: Literal["cwru", "skab"]
    backbone: str = paper_results.SELECTED_BACKBONE
    fold: int | None = None
    """The fold of skab's recordings to test on. None splits its windows at random."""
    placebo: str = ""
    """One of `PLACEBOS`, or empty for the real labels."""

    @property
    def head_names(self) -> tuple[str, ...]:
        if self.backbone != paper_results.SELECTED_BACKBONE:
            return ()
        shuffled = self.dataset_name == "skab" and self.fold is None
        return (paper_results.SELECTED_HEAD,) if self.placebo or shuffled else tuple(HEAD_BUILDERS)


@dataclass(frozen=True)
class ModelCost:
    """CPU time on one core, and model size. The field names are result row prefixes."""

    training_s: float
    test_ms: float
    windows_per_s: float
    window_ms: float
    size_mb: float


@dataclass(frozen=True)
class BackboneResult:
    class_names: tuple[str, ...]
    original_class_count: int
    y: Ints
    group: Ints
    training_labels: Ints
    """The labels that occur in the training set."""
    true_class_probability: Floats
    """The backbone's probability of the true class, for each original-class test window."""
    predictions: dict[str, Ints] = field(default_factory=dict)
    """By head name, and `UNDEFENDED` for the backbone alone."""
    costs: dict[str, ModelCost] = field(default_factory=dict)
    unseen_attack_predictions: dict[int, Ints] = field(default_factory=dict)
    """By attack label: the predictions of a head that was trained without that attack."""
    silent_error_rates: dict[str, Floats] = field(default_factory=dict)
    """By model: the rate of wrong, unflagged predictions, in shape (interventions, sizes)."""


type BackboneResults = Mapping[BackboneTrial, BackboneResult]


def run_trial(
    stand_ins: StandInDatasets, budget: BackboneBudget, seed: int, trial: BackboneTrial
) -> BackboneResult:
    """Train and score the backbone and the heads of `trial`."""
    rng = np.random.default_rng(seed)
    if trial.dataset_name == "skab":
        frames = (
            build_placebo_dataset(stand_ins.pump, trial.placebo == PLACEBOS[1])
            if trial.placebo
            else stand_ins.pump
        )
        data = split_pump_data(frames, trial.fold, budget.pump_stride, rng)
        result, backbone, _ = _train_backbone_and_heads(data, trial, budget, seed)
        if trial.fold is not None and len(trial.head_names) > 1:
            result.unseen_attack_predictions.update(
                _predict_unseen_attacks(data, backbone, budget, seed)
            )
        return result
    bearing = TamperedBearing(stand_ins.bearing, budget.bearing_stride, rng)
    result, backbone, heads = _train_backbone_and_heads(
        bearing.build_train_test_data(), trial, budget, seed
    )
    if heads:
        result.silent_error_rates.update(_sweep_tampering_sizes(bearing, backbone, heads))
    return result


def _train_backbone_and_heads(
    data: TrainTestData, trial: BackboneTrial, budget: BackboneBudget, seed: int
) -> tuple[BackboneResult, FrozenBackbone, dict[str, DefenceHead]]:
    train, test = data.train, data.test
    original_windows = train.take(train.y < data.original_class_count)
    train_backbone = partial(
        FrozenBackbone,
        trial.backbone,
        original_windows.x,
        original_windows.y,
        budget.training_steps,
        seed,
    )
    backbone, seconds = measure_cpu_time(train_backbone)
    train_features, test_features = (
        backbone.extract_features(train.x),
        backbone.extract_features(test.x),
    )
    probabilities, is_original = (
        backbone.predict_probabilities(test_features),
        test.y < data.original_class_count,
    )
    true_probability = probabilities[is_original, test.y[is_original]]
    result = BackboneResult(
        data.class_names,
        data.original_class_count,
        test.y,
        test.group,
        np.unique(train.y),
        true_probability,
    )
    result.predictions[UNDEFENDED] = probabilities.argmax(1)
    size_bytes = sum(tensor.nbytes for tensor in backbone.module.state_dict().values())
    result.costs[UNDEFENDED] = _measure_cost(backbone.extract_features, test.x, seconds, size_bytes)
    heads = {}
    for name in trial.head_names:
        head, seconds = measure_cpu_time(
            partial(
                DefenceHead, name, train_features, train.y, data.original_class_count, budget, seed
            )
        )
        heads[name], result.predictions[name] = head, head.predict_labels(test_features)
        result.costs[name] = _measure_cost(
            head, test_features, seconds, len(pickle.dumps(head.estimator))
        )
    return result, backbone, heads


def _predict_unseen_attacks(
    data: TrainTestData, backbone: FrozenBackbone, budget: BackboneBudget, seed: int
) -> dict[int, Ints]:
    train_features, test_features = (
        backbone.extract_features(data.train.x),
        backbone.extract_features(data.test.x),
    )
    predictions = {}
    for attack in np.unique(data.test.y[data.test.y >= data.original_class_count]).tolist():
        mask = data.train.y != attack
        head = DefenceHead(
            paper_results.SELECTED_HEAD,
            train_features[mask],
            data.train.y[mask],
            data.original_class_count,
            budget,
            seed,
        )
        predictions[attack] = head.predict_labels(test_features)
    return predictions


def _sweep_tampering_sizes(
    bearing: TamperedBearing, backbone: FrozenBackbone, heads: dict[str, DefenceHead]
) -> dict[str, Floats]:
    """Return `silent_error_rates` for every intervention at each of `TAMPERING_SIZES_SD`.

    Unlike the training set, the attacked windows include faulty machines.
    """
    test = bearing.test.take(slice(None, None, -(-len(bearing.test.y) // _MAX_ATTACKED_WINDOWS)))
    tampered = (
        bearing.apply_tampering(test, intervention, size)
        for intervention in INTERVENTIONS
        for size in TAMPERING_SIZES_SD
    )
    features = backbone.extract_features(
        np.concatenate([bearing.build_model_inputs(windows) for windows in tampered])
    )
    predictions = {UNDEFENDED: backbone.predict_probabilities(features).argmax(1)}
    predictions |= {name: head.predict_labels(features) for name, head in heads.items()}
    reshaped = {
        name: labels.reshape(len(INTERVENTIONS), len(TAMPERING_SIZES_SD), -1)
        for name, labels in predictions.items()
    }
    return {
        name: ((labels != test.y) & (labels <= test.y.max())).mean(2)
        for name, labels in reshaped.items()
    }


def _measure_cost(
    predict: Callable[[Floats], object], x: Floats, training_s: float, size_bytes: int
) -> ModelCost:
    """Time `predict` on all of `x`, and on single windows (the median of 15)."""
    total_s = measure_cpu_time(partial(predict, x))[1]
    window_s = np.median([measure_cpu_time(partial(predict, window[None]))[1] for window in x[:15]])
    return ModelCost(
        training_s, 1e3 * total_s, len(x) / total_s, 1e3 * float(window_s), size_bytes / 1e6
    )
