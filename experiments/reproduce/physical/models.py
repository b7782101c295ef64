"""The four backbones and five heads of "Exposing Vulnerabilities".

Deviations: the paper's text gives no layer sizes, so they are ours. ResNet50-1D has its standard
depth and a sixteenth of its width. Each backbone also has a shortcut that passes each input
channel's mean to its last layer. Without it, a backbone discards information that the original
classes do not need, and no head can recover that.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightgbm import LGBMClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from torch import Tensor, nn
from xgboost.sklearn import XGBClassifier

from experiments.reproduce.layers import (
    InputStandardization,
    build_conv_batch_norm,
    build_max_pool,
    build_resnet,
)
from pipelines.adversarial.adversarial_training import (
    AdversarialTrainingConfig,
    iter_shuffled_batches,
    train_module,
)
from pipelines.arrays import Floats, Ints, Windows

_FEATURE_COUNT = 128
_RECURRENT_STEPS = 10
MAX_SVM_WINDOWS = 5000


@dataclass(frozen=True)
class BackboneBudget:
    """The sizes of training, of the adaptive attack and of the data."""

    training_steps: int
    """The number of training batches for a backbone."""
    tree_count: int
    tilts_per_window: int
    """The number of tilted copies of each of the fan's training windows."""
    attack_axis_count: int
    """The number of random axes that the adaptive attack starts from."""
    fan_stride: int = 1
    bearing_stride: int = 1
    pump_stride: int = 1
    """Each stride keeps one window in this many."""


class _BiLstmEncoder(nn.Module):
    """A bidirectional LSTM over the last `_RECURRENT_STEPS` steps.

    It returns the final states or, with `attention`, a weighted mean of all states.
    """

    def __init__(self, channel_count: int, layer_count: int, attention: bool) -> None:
        super().__init__()
        self.lstm = nn.LSTM(
            channel_count, _FEATURE_COUNT // 2, layer_count, batch_first=True, bidirectional=True
        )
        self.attention_layer = nn.Linear(_FEATURE_COUNT, 1) if attention else None

    def forward(self, x: Tensor) -> Tensor:
        states, (final_states, _) = self.lstm(x[:, :, 0, -_RECURRENT_STEPS:].transpose(1, 2))
        if self.attention_layer is None:
            return torch.cat([final_states[-2], final_states[-1]], 1)
        return torch.sum(self.attention_layer(states).softmax(1) * states, 1)


def _build_cnn(channel_count: int) -> list[nn.Module]:
    first_block = [*build_conv_batch_norm(channel_count, 64, 3), build_max_pool(2), nn.ReLU()]
    return [
        *first_block,
        *build_conv_batch_norm(64, _FEATURE_COUNT, 3),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    ]


BACKBONE_BUILDERS: dict[str, Callable[[int], list[nn.Module]]] = {
    "ResNet50-1D": lambda channel_count: build_resnet(
        channel_count, _FEATURE_COUNT // 32, (3, 4, 6, 3), 4
    ),
    "CNN-1D": _build_cnn,
    "BiLSTM": lambda channel_count: [_BiLstmEncoder(channel_count, 1, attention=False)],
    "2BiLSTM+Attention": lambda channel_count: [_BiLstmEncoder(channel_count, 2, attention=True)],
}


class _InputMeanShortcut(nn.Module):
    """Appends each input channel's mean over time to the output of `layers`."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.layers(x), x.mean((2, 3))], 1)


class FrozenBackbone:
    """A network trained on the original classes only, and then frozen."""

    def __init__(
        self, name: str, x: Windows, y: Ints, training_steps: int, seed: int, shortcut: bool = True
    ) -> None:
        inputs, labels = torch.tensor(x), torch.tensor(y)

        def build_module() -> nn.Module:
            layers = (_InputMeanShortcut if shortcut else nn.Sequential)(
                *BACKBONE_BUILDERS[name](x.shape[1])
            )
            output_layer = nn.Linear(_FEATURE_COUNT + shortcut * x.shape[1], int(y.max()) + 1)
            return nn.Sequential(nn.Sequential(InputStandardization(inputs), layers), output_layer)

        self.module = train_module(
            build_module,
            iter_shuffled_batches(inputs, labels, 64),
            AdversarialTrainingConfig(training_steps, 0.01),
            seed,
        )
        self.module.requires_grad_(False)

    def extract_features(self, x: Windows) -> Floats:
        """Return shape (windows, features) for `x` of shape (windows, channels, steps)."""
        body = self.module.get_submodule("0")
        return torch.cat([body(chunk) for chunk in torch.split(torch.tensor(x), 512)]).numpy()

    def predict_probabilities(self, features: Floats) -> Floats:
        """Return the original classes' probabilities, from the output of `extract_features`."""
        output_layer = self.module.get_submodule("1")
        return torch.softmax(output_layer(torch.tensor(features)), 1).numpy()


_BOOSTING_OPTIONS: dict[str, Any] = {"n_jobs": 1, "max_bin": 63, "colsample_bytree": 0.3}
HEAD_BUILDERS: dict[str, Callable[[int, int], Any]] = {
    "Logistic regression": lambda trees, seed: LogisticRegression(max_iter=300),
    "SVM": lambda trees, seed: SVC(C=10),
    "Random forest": lambda trees, seed: RandomForestClassifier(trees, random_state=seed),
    "LightGBM": lambda trees, seed: LGBMClassifier(
        n_estimators=trees, reg_lambda=1, random_state=seed, verbose=-1, **_BOOSTING_OPTIONS
    ),
    "XGBoost": lambda trees, seed: XGBClassifier(
        n_estimators=trees, random_state=seed, **_BOOSTING_OPTIONS
    ),
}


class DefenceHead:
    """A classifier on a backbone's features. Labels from `original_class_count` are attacks."""

    def __init__(
        self,
        name: str,
        features: Floats,
        y: Ints,
        original_class_count: int,
        budget: BackboneBudget,
        seed: int,
    ) -> None:
        stride = -(-len(y) // MAX_SVM_WINDOWS) if name == "SVM" else 1
        features, y = features[::stride], y[::stride]
        self._labels, codes = np.unique(y, return_inverse=True)
        self._original_class_count = original_class_count
        with warnings.catch_warnings(action="ignore"):
            self.estimator = make_pipeline(
                StandardScaler(), HEAD_BUILDERS[name](budget.tree_count, seed)
            )
            self.estimator.fit(features, codes)

    def __call__(self, features: Floats) -> tuple[Ints, Ints, Floats]:
        """Return the top original class, the top attack, and the attack's score margin."""
        compute_scores = (
            getattr(self.estimator, "decision_function", None) or self.estimator.predict_proba
        )
        with warnings.catch_warnings(action="ignore"):
            original_scores, attack_scores = np.split(
                compute_scores(features), [self._original_class_count], 1
            )
        attack_labels = self._labels[self._original_class_count + attack_scores.argmax(1)]
        return (
            original_scores.argmax(1),
            attack_labels,
            attack_scores.max(1) - original_scores.max(1),
        )

    def predict_labels(self, features: Floats) -> Ints:
        """Return the highest-scoring label of all, as in the paper."""
        original, attack, margin = self(features)
        return np.where(margin > 0, attack, original)
