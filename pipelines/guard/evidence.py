"""MMSLA's inputs for one chunk of windows. None has a unit, so one diagnoser serves any plant."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pipelines.arrays import Bools, Floats, Ints
from pipelines.guard.assessment import Assessment
from pipelines.guard.scores import Check

CHANNEL_FEATURES = (
    *("missing", "gap", "stuck", "spikes"),
    *(check.name.lower() for check in Check),
    *("isolated", "suspect", "top_suspect", "noise", "residual_consistency"),
)
PIPELINE_FEATURES = ("singular", "constant", "disagreement", "uncertainty")
DEVIATION_FEATURES = (
    *("deviant", "noisy", "shifted", "shift_offset", "level_error", "alternation"),
    *("explained_by_one", "explained"),
)
PREDICTION_FEATURES = (
    *("faulty", "faulty_soft", "uncertainty", "windows", "channels", "one_step"),
)
BATCH_FEATURES = DEVIATION_FEATURES + PREDICTION_FEATURES
PERFORMANCE_WIDTH = 11
_TOP_FRACTION = 0.4
"""Scores are averaged over this fraction of the windows, as a hazard may affect only half."""
_MAX_LOG_SCORE = 4.0


@dataclass(frozen=True)
class Evidence:
    """MMSLA's third modality, one row per chunk. Channels and pipelines are sets of any size."""

    channels: Floats
    pipelines: Floats
    batch: Floats

    def flatten(self) -> Floats:
        return np.concatenate([part.ravel() for part in vars(self).values()])

    @classmethod
    def create_empty(cls, row_count: int, channel_count: int = 1, pipeline_count: int = 3) -> Self:
        """Return the input that stands for a batch that the guard did not flag, or for no batch."""
        return cls(
            np.zeros((row_count, channel_count, len(CHANNEL_FEATURES)), np.float32),
            np.zeros((row_count, pipeline_count, len(PIPELINE_FEATURES)), np.float32),
            np.zeros((row_count, len(BATCH_FEATURES)), np.float32),
        )

    @staticmethod
    def matches_flat(flat: Floats, channel_count: int) -> bool:
        """Return whether `from_flat` can read `flat`. It may come from another bundle."""
        size = flat.size - channel_count * len(CHANNEL_FEATURES) - len(BATCH_FEATURES)
        return flat.ndim == 1 and size > 0 and size % len(PIPELINE_FEATURES) == 0

    @classmethod
    def from_flat(cls, flat: Floats, channel_count: int) -> Self:
        """Return the one row that `flatten` gave `flat` for."""
        channels, pipelines, batch = np.split(
            flat, [channel_count * len(CHANNEL_FEATURES), -len(BATCH_FEATURES)]
        )
        pipelines = pipelines.reshape(1, -1, len(PIPELINE_FEATURES))
        return cls(channels.reshape(1, channel_count, -1), pipelines, batch[None])


def compute_deviation_features(assessment: Assessment, levels: Floats) -> tuple[Floats, Floats]:
    """Return `CHANNEL_FEATURES`, (channels, features), and `DEVIATION_FEATURES`."""
    defects, scores, isolation = assessment.defects, assessment.scores, assessment.isolation
    top_count = max(1, round(_TOP_FRACTION * len(assessment)))
    is_deviant, is_suspect = scores.by_window > 1, isolation.is_suspect
    deviant_count = max(int(is_deviant.sum()), 1)
    is_top = is_suspect & (isolation.scores == isolation.scores.max(1, keepdims=True))
    all_scores = np.concatenate([scores.values, isolation.scores.clip(0)[..., None]], -1)
    residuals = scores.residuals.clip(-1e3, 1e3)[is_deviant]
    channels = np.column_stack(
        [
            *(
                mask.mean(0)
                for mask in (
                    defects.is_missing,
                    defects.has_gap,
                    defects.is_stuck,
                    defects.has_spikes,
                )
            ),
            np.log1p(np.sort(all_scores, 0)[-top_count:]).mean(0).clip(0, _MAX_LOG_SCORE),
            is_suspect.mean(0),
            is_top.mean(0),
            np.sqrt(scores.noise_variance.mean(0)).clip(0, 2),
            np.abs(residuals.sum(0)) / (np.abs(residuals).sum(0) + 1),
        ]
    )
    errors = np.nan_to_num(levels - isolation.expected_levels)[is_deviant]
    is_explained = isolation.is_explained
    joint = [
        is_deviant.mean(),
        assessment.is_noisy.mean(),
        assessment.is_shifted.mean(),
        np.log1p(np.sqrt(np.square(assessment.shift_offsets).mean(1)).max()),
        np.log1p(np.abs(errors).sum() / deviant_count / len(channels)),
        2 * np.diff(is_deviant).sum() / len(is_deviant),
        np.sum(is_explained & (is_suspect.sum(1) == 1)) / deviant_count,
        is_explained.sum() / deviant_count,
    ]
    return channels.astype(np.float32), np.minimum(joint, _MAX_LOG_SCORE, dtype=np.float32)


def compute_pipeline_features(outputs: Floats, is_singular: Bools) -> Floats:
    """Return `PIPELINE_FEATURES` from `outputs`, (pipelines, windows, classes)."""
    classes = outputs.argmax(2)
    columns = [
        is_singular,
        (outputs == outputs[:, :1]).all((1, 2)),
        (classes[:, None] != classes).mean((1, 2)),
        1 - outputs.max(2).mean(1),
    ]
    return np.stack(columns, -1, dtype=np.float32)


def compute_prediction_features(
    probabilities: Floats, default_class: int, window_shape: tuple[int, ...]
) -> Floats:
    """Return `PREDICTION_FEATURES`. `window_shape` is (channels, steps)."""
    features = [
        _scale_fault_fraction(float(np.mean(probabilities.argmax(1) != default_class))),
        _scale_fault_fraction(1 - float(probabilities[:, default_class].mean())),
        5 * (1 - probabilities.max(1).mean()),
        np.log(len(probabilities) / 40) / 2,
        window_shape[0] ** -0.5,
        window_shape[1] == 1,
    ]
    return np.array(features, np.float32)


def compute_performance(classes: Ints, true_classes: Ints, default_class: int) -> Floats:
    """Return FAIR's vector: the accuracy, precision and F1 of three pipelines.

    `classes` is (pipelines, windows), and fewer than three pipelines are repeated. Faults are the
    positives. Two entries are added: the true fault fraction, and a 1 that marks labels as present.
    """
    classes = classes[np.arange(3) % len(classes)]
    is_alarm, is_fault = classes != default_class, true_classes != default_class
    hit_counts = (is_alarm & (classes == true_classes)).sum(1)
    scores = [
        (classes == true_classes).mean(1),
        hit_counts / np.maximum(is_alarm.sum(1), 1),
        2 * hit_counts / np.maximum(is_alarm.sum(1) + is_fault.sum(), 1),
        [_scale_fault_fraction(is_fault.mean()), 1],
    ]
    return np.concatenate(scores, dtype=np.float32)


def _scale_fault_fraction(fraction: float) -> float:
    """Spread out the fractions between which the levels of imbalance lie."""
    return 10 * (min(float(fraction), 0.55) - 0.3)
