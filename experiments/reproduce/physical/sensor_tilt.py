"""The paper's defence against a simulated sensor tilt, on recordings of a real fan.

The head learns a fourth class, tilted. Its threshold and the choice of head come from the
validation set; the test set and its `AXIS_COUNT` axes affect neither. A silent error is a wrong
prediction that is not flagged.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import itemgetter

import numpy as np

from experiments.reproduce.physical import paper_results
from experiments.reproduce.physical.datasets import FAN_HZ, LabelledWindows, split_by_time
from experiments.reproduce.physical.models import (
    HEAD_BUILDERS,
    BackboneBudget,
    DefenceHead,
    FrozenBackbone,
)
from experiments.reproduce.physical.trials import UNDEFENDED
from experiments.reproduce.physical.vibration_features import build_feature_sequences
from pipelines.arrays import Bools, Floats, Ints, Windows
from pipelines.data.dataset import Dataset
from pipelines.hazards.tampering import apply_tilt

TILT_DEGREES, AXIS_COUNT = 15.0, 30
TRAINING_TILT_RANGE_DEGREES = (4.0, 18.0)
TARGET_FALSE_ALARM_RATE = 0.005
"""On clean validation windows. Later windows drift, so it is well below `MAX_ACCURACY_LOSS`."""
MAX_ACCURACY_LOSS = 0.02
"""The largest drop in clean validation accuracy that `selected_head` accepts."""
SWEEP_ANGLES_DEGREES = (1.0, 2.0, 3.0, 5.0, 8.0, 11.0, TILT_DEGREES)
_CUT_FRACTIONS = [0.6, 0.8]

type FlaggingClassifier = Callable[[Floats], tuple[Ints, Bools]]
"""Maps a backbone's features to the predicted classes and a mask of the flagged windows."""


@dataclass(frozen=True)
class AblationVariant:
    name: str
    shortcut: bool = True
    directional_features: bool = True


FULL_VARIANT = AblationVariant("Full")
VARIANTS = (
    FULL_VARIANT,
    AblationVariant("No shortcut", shortcut=False),
    AblationVariant("No directions", directional_features=False),
)


@dataclass(frozen=True)
class TiltScore:
    clean_accuracy: float
    """A flagged window counts as an error."""
    false_alarm_rate: float
    silent_error_rates: Floats
    """One rate for each test axis."""
    validation_accuracy: float
    validation_silent_error_rate: float
    silent_error_rate_by_angle: Floats
    """At each of `SWEEP_ANGLES_DEGREES`, the maximum over the adaptive attack's initial axes."""
    adaptive_error_rate: float
    """The highest silent error rate that the adaptive attack reached."""
    adaptive_tilt_degrees: float


@dataclass(frozen=True)
class TiltResult:
    scores: dict[str, TiltScore]
    """By head name, and `UNDEFENDED` for the backbone alone."""
    test_window_count: int

    @property
    def selected_head(self) -> str:
        """The head with the fewest silent validation errors, among those that keep accuracy.

        If every head loses more than `MAX_ACCURACY_LOSS`, all heads are considered.
        """
        min_accuracy = self.scores[UNDEFENDED].validation_accuracy - MAX_ACCURACY_LOSS
        ranks = {
            name: (score.validation_accuracy < min_accuracy, score.validation_silent_error_rate)
            for name, score in self.scores.items()
            if name != UNDEFENDED
        }
        return min(ranks, key=ranks.__getitem__)


class _FanFeatureExtractor:
    """The fan's training, validation and test windows, and a backbone trained on the first."""

    def __init__(
        self, frames: Dataset, variant: AblationVariant, budget: BackboneBudget, seed: int
    ) -> None:
        self.train, self.validation, self.test = split_by_time(
            frames, _CUT_FRACTIONS, budget.fan_stride
        )
        self._speed_count = len(np.unique(self.train.group)) // len(frames.classes)
        self._directional_features = variant.directional_features
        gravity = self.train.x.mean((0, 2))
        self.gravity_direction = gravity / np.linalg.norm(gravity)
        x = self._build_model_inputs(self.train.x, self.train.group)
        self.backbone = FrozenBackbone(
            paper_results.SELECTED_BACKBONE,
            x,
            self.train.y,
            budget.training_steps,
            seed,
            variant.shortcut,
        )

    def extract_features(self, windows: LabelledWindows, rotation: Floats | None = None) -> Floats:
        """Return the backbone's features. `rotation` is a rotation vector, in degrees."""
        x = (
            windows.x
            if rotation is None
            else apply_tilt(windows.x, rotation, float(np.linalg.norm(rotation)))
        )
        return self.backbone.extract_features(self._build_model_inputs(x, windows.group))

    def build_head_training_set(
        self, tilts_per_window: int, rng: np.random.Generator
    ) -> tuple[Floats, Ints]:
        """Return the features and labels of the clean training windows and their tilted copies.

        Half of the axes are near the vertical. Such a tilt barely changes the gravity vector, so it
        is the hardest to detect.
        """
        indices = np.tile(np.arange(len(self.train.y)), tilts_per_window)
        axes = rng.standard_normal((len(indices), 3))
        axes += rng.choice([-5, 0, 0, 5], (len(indices), 1)) * self.gravity_direction
        tilts = zip(
            indices, axes, rng.uniform(*TRAINING_TILT_RANGE_DEGREES, len(indices)), strict=True
        )
        x = np.concatenate(
            [apply_tilt(self.train.x[[index]], axis, angle) for index, axis, angle in tilts]
        )
        tilted = self.backbone.extract_features(
            self._build_model_inputs(x, self.train.group[indices])
        )
        labels = np.append(self.train.y, np.full(len(indices), self.train.y.max() + 1))
        return np.concatenate([self.extract_features(self.train), tilted]), labels

    def _build_model_inputs(self, x: Windows, group: Ints) -> Windows:
        return build_feature_sequences(
            x, (group % self._speed_count).astype(float), FAN_HZ, self._directional_features
        )


def run_tilt_trial(
    frames: Dataset, budget: BackboneBudget, seed: int, variant: AblationVariant
) -> TiltResult:
    """Train the backbone and heads of `variant`; score each under random and adaptive tilts."""
    fan = _FanFeatureExtractor(frames, variant, budget, seed)
    training_rng, validation_rng, test_rng, attack_rng = np.random.default_rng(seed).spawn(4)
    training_set = fan.build_head_training_set(budget.tilts_per_window, training_rng)
    classifiers: dict[str, FlaggingClassifier] = {
        UNDEFENDED: partial(_predict_undefended, fan.backbone)
    }
    for name in HEAD_BUILDERS if variant == FULL_VARIANT else ("LightGBM",):
        head = DefenceHead(name, *training_set, len(frames.classes), budget, seed)
        margins = head(fan.extract_features(fan.validation))[2]
        classifiers[name] = partial(
            _predict_defended, head, float(np.quantile(margins, 1 - TARGET_FALSE_ALARM_RATE))
        )

    clean_features, y = fan.extract_features(fan.test), fan.test.y
    validation_features = [
        fan.extract_features(fan.validation, TILT_DEGREES * axis)
        for axis in _sample_unit_axes(AXIS_COUNT, validation_rng)
    ]
    test_rotations = TILT_DEGREES * _sample_unit_axes(AXIS_COUNT, test_rng)
    test_features = [fan.extract_features(fan.test, rotation) for rotation in test_rotations]
    initial_axes = [
        fan.gravity_direction,
        -fan.gravity_direction,
        *_sample_unit_axes(budget.attack_axis_count, attack_rng),
    ]
    sweep_rotations = np.array(
        [angle * axis for angle in SWEEP_ANGLES_DEGREES for axis in initial_axes]
    )
    sweep_features = [fan.extract_features(fan.test, rotation) for rotation in sweep_rotations]
    scores = {}
    for name, classifier in classifiers.items():
        test_rates, sweep_rates = (
            _compute_silent_error_rates(classifier, test_features, y),
            _compute_silent_error_rates(classifier, sweep_features, y),
        )
        best = max(
            zip([*test_rates, *sweep_rates], [*test_rotations, *sweep_rotations], strict=True),
            key=itemgetter(0),
        )
        adaptive_rate, rotation = _refine_rotation(
            fan, classifier, best, 3 * budget.attack_axis_count, attack_rng
        )
        scores[name] = TiltScore(
            _compute_accuracy(classifier, clean_features, y),
            float(classifier(clean_features)[1].mean()),
            test_rates,
            _compute_accuracy(classifier, fan.extract_features(fan.validation), fan.validation.y),
            float(
                _compute_silent_error_rates(
                    classifier, validation_features, fan.validation.y
                ).mean()
            ),
            sweep_rates.reshape(len(SWEEP_ANGLES_DEGREES), -1).max(1),
            adaptive_rate,
            float(np.linalg.norm(rotation)),
        )
    return TiltResult(scores, len(y))


def _refine_rotation(
    fan: _FanFeatureExtractor,
    classifier: FlaggingClassifier,
    best: tuple[float, Floats],
    iteration_count: int,
    rng: np.random.Generator,
) -> tuple[float, Floats]:
    """Return the (silent error rate, rotation) found by hill climbing from `best`.

    The search uses the test windows, and tilts of at most `TILT_DEGREES`.
    """
    for _ in range(iteration_count):
        rotation = best[1] + rng.normal(0, np.linalg.norm(best[1]) / 4, 3)
        rotation *= min(1, TILT_DEGREES / np.linalg.norm(rotation))
        if (
            error_rate := _compute_silent_error_rates(
                classifier, [fan.extract_features(fan.test, rotation)], fan.test.y
            )[0]
        ) > best[0]:
            best = float(error_rate), rotation
    return best


def _compute_accuracy(classifier: FlaggingClassifier, features: Floats, y: Ints) -> float:
    predicted, is_flagged = classifier(features)
    return float(np.mean((predicted == y) & ~is_flagged))


def _compute_silent_error_rates(
    classifier: FlaggingClassifier, tilted_features: list[Floats], y: Ints
) -> Floats:
    """Return one silent error rate for each feature array in `tilted_features`."""
    predicted, is_flagged = (
        output.reshape(len(tilted_features), -1)
        for output in classifier(np.concatenate(tilted_features))
    )
    return np.asarray(((predicted != y) & (is_flagged == 0)).mean(1))


def _predict_undefended(backbone: FrozenBackbone, features: Floats) -> tuple[Ints, Bools]:
    return backbone.predict_probabilities(features).argmax(1), np.zeros(len(features), bool)


def _predict_defended(head: DefenceHead, threshold: float, features: Floats) -> tuple[Ints, Bools]:
    predicted, _, margin = head(features)
    return predicted, margin >= threshold


def _sample_unit_axes(count: int, rng: np.random.Generator) -> Floats:
    axes = rng.standard_normal((count, 3))
    return np.asarray(axes / np.linalg.norm(axes, axis=1, keepdims=True))
