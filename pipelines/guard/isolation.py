"""Finds the few channels that explain a window's deviation."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pipelines.arrays import Bools, Floats, Ints
from pipelines.guard.answer import TOP_CHANNEL_COUNT
from pipelines.guard.reference_model import ReferenceModel
from pipelines.guard.scores import JOINT_CHECKS, LEVEL_CHECKS, SIGNAL_CHECKS, Check, Scores
from pipelines.guard.window_features import WindowFeatures


@dataclass(frozen=True)
class ChannelIsolation:
    """Each window's channels, scored after the more deviant ones were masked.

    One deviant channel raises the residuals of the channels that it helps to predict. Masking it
    shows whether those deviate too. The arrays have the shape (windows, channels).
    """

    scores: Floats
    """-1 for a missing channel."""
    is_signal_check: Bools
    """True where the variation deviates more than the level."""
    expected_levels: Floats
    expected_sds: Floats
    is_suspect: Bools
    """The deviant channels that were masked, at most `TOP_CHANNEL_COUNT`."""

    @classmethod
    def from_scores(
        cls,
        model: ReferenceModel,
        features: WindowFeatures,
        classes: Ints,
        scores: Scores,
        is_selected: Bools,
    ) -> Self:
        """Isolate the windows of `is_selected`. The others are not scored again."""
        values, is_suspect = scores.values.copy(), np.zeros(features.level.shape, bool)
        # A window that is not isolated keeps the joint checks only for its most deviant channel.
        is_secondary = (scores.by_channel < scores.by_window[:, None]) & (
            (scores.by_window > 1) & ~is_selected
        )[:, None]
        values[..., JOINT_CHECKS] *= ~is_secondary[..., None]
        rows = np.flatnonzero(is_selected)
        for _ in range(TOP_CHANNEL_COUNT):
            remaining = values[rows].max(2) * ~is_suspect[rows]
            is_deviant = remaining.max(1, initial=0) > 1
            if not len(rows := rows[is_deviant]):
                break
            is_suspect[rows, remaining[is_deviant].argmax(1)] = True
            is_kept = is_suspect[rows]
            reduced = features[rows].mask_channels(is_kept)
            rescored = model.score(reduced, classes[rows]).values
            values[rows] = np.where(is_kept[..., None], values[rows], rescored)
        levels, sds = model.predict_channels(features.mask_channels(is_suspect), classes)
        channel_scores = np.where(features.is_missing, -1, values.max(2))
        level_scores, signal_scores = (
            values[..., LEVEL_CHECKS].max(2),
            values[..., SIGNAL_CHECKS].max(2),
        )
        # An offset raises the dynamics check too. With a normal level, the variation raised it.
        signal_scores = np.maximum(
            signal_scores, values[..., Check.DYNAMICS] * (level_scores <= 0.5)
        )
        is_signal_check = signal_scores > level_scores
        return cls(channel_scores, is_signal_check, levels, sds, is_suspect)

    def __getitem__(self, rows: slice | Ints | Bools) -> Self:
        return type(self)(*(array[rows] for array in vars(self).values()))

    def __setitem__(self, rows: slice | Ints | Bools, other: Self) -> None:
        for array, replacement in zip(vars(self).values(), vars(other).values(), strict=True):
            array[rows] = replacement

    @property
    def is_explained(self) -> Bools:
        """True for a deviant window whose other channels are normal without the suspects."""
        return np.asarray(self.is_suspect.any(1) & ~((self.scores > 1) & ~self.is_suspect).any(1))
