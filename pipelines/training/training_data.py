"""Splits a machine's dataset into cross-validation folds and a holdout set."""

from dataclasses import dataclass, replace

import numpy as np

from pipelines.arrays import Bools, Ints
from pipelines.data.audit.auditor import audit_dataset
from pipelines.data.dataset import Dataset
from pipelines.data.limits import MAX_CLASSES
from pipelines.data.splitting import assign_stratified_group_folds
from pipelines.errors import InputError, Setting
from pipelines.features import FeatureExtractor
from pipelines.guard.reference_model import ReferenceModel
from pipelines.training.augmentation import AugmentedSet, sample_balanced_rows

FOLD_COUNT = 4
HOLDOUT = -1
MIN_WINDOWS = 10
MAX_WINDOW_VALUES = 1 << 18
_SHORT_BLOCK_FACTOR = 16
_MAX_SCALING_VALUES = 4_000_000


@dataclass(frozen=True)
class TrainingData:
    dataset: Dataset
    """The audited windows, except the publisher's test split."""
    y: Ints
    fold: Ints
    """Each window's fold index, or `HOLDOUT` if it is excluded from fitting and selection."""
    features: FeatureExtractor
    examples: AugmentedSet

    @classmethod
    def from_dataset(cls, dataset: Dataset, rng: np.random.Generator) -> TrainingData:
        trainable = select_trainable_windows(audit_dataset(dataset))
        assert trainable.y is not None
        y = trainable.y
        fold = np.full(len(trainable), HOLDOUT)
        is_training = ~_select_holdout(trainable, y, rng)
        training_part = trainable.take(is_training)
        # Rows with no time and no group are treated as independent, so short blocks suffice.
        is_independent = (
            trainable.x.shape[2] == 1 and trainable.time is None and trainable.group is None
        )
        fold[is_training] = assign_stratified_group_folds(
            training_part,
            [1 / FOLD_COUNT] * FOLD_COUNT,
            rng,
            _SHORT_BLOCK_FACTOR if is_independent else 1,
        )
        scaling_rows = sample_balanced_rows(
            y[is_training], max(_MAX_SCALING_VALUES // trainable.x[0].size, 50), rng
        )
        features = FeatureExtractor.fit(
            training_part.x[scaling_rows],
            rng,
            trainable.audit.get_angle_periods(trainable.channels),
            trainable.audit.find_unused_channels(trainable.channels),
        )
        examples = AugmentedSet.from_windows(
            training_part.x,
            y[is_training],
            fold[is_training],
            training_part.is_contiguous,
            features,
            rng,
        )
        return cls(trainable, y, fold, features, examples)

    def fit_reference_model(
        self, false_alarm_rate: float, *, without_holdout: bool = False
    ) -> ReferenceModel:
        """Fit the guard's detectors. With `without_holdout`, the holdout can test them."""
        rows, dataset = ~(self.is_holdout & without_holdout), self.dataset
        return ReferenceModel.fit(
            self.features,
            dataset.x[rows],
            self.y[rows],
            self.block_ids[rows],
            dataset.healthy,
            false_alarm_rate,
        )

    @property
    def is_holdout(self) -> Bools:
        return np.asarray(self.fold == HOLDOUT)

    @property
    def block_ids(self) -> Ints:
        """Each window's group or, with fewer than two groups, its index among ten time blocks."""
        group = self.dataset.group
        if group is not None and (group != group[0]).any():
            return group
        return np.arange(len(self.y)) * 10 // len(self.y)


def select_trainable_windows(dataset: Dataset) -> Dataset:
    """Return the windows that have data and are outside the test split, all with labels.

    Unlabelled data is labelled healthy. Raise `InputError` if a size limit is not met.
    """
    is_used = ~dataset.audit.find_unused_channels(dataset.channels)
    if not is_used.any():
        raise InputError(
            t"every channel of {dataset.source} is a counter or a dead sensor, so none can be "
            t"monitored. To use one as it is, add {Setting('keep', dataset.channels[0])}."
        )
    is_usable = np.asarray(np.isfinite(dataset.x).any(2)[:, is_used].any(1))
    if dataset.held_out is not None:
        is_usable &= ~dataset.held_out
    trainable = dataset if is_usable.all() else dataset.take(is_usable)
    if len(trainable) < MIN_WINDOWS:
        raise InputError(
            t"{trainable.source} gives {len(trainable)} windows to train on, and at least "
            t"{MIN_WINDOWS} are needed. Give more data, or a smaller {Setting('window')}."
        )
    if trainable.x[0].size > MAX_WINDOW_VALUES:
        raise InputError(
            t"a window of {trainable.source} holds {trainable.x[0].size:,} values, and the limit "
            t"is {MAX_WINDOW_VALUES:,}. Use a smaller {Setting('window')}, or fewer channels."
        )
    if trainable.y is None:
        return replace(trainable, y=np.zeros(len(trainable), int), classes=("healthy",), healthy=0)
    if len(trainable.classes) > MAX_CLASSES:
        raise InputError(
            t"{trainable.source} has {len(trainable.classes):,} classes, and the limit is "
            t"{MAX_CLASSES}. Check that {Setting('label')} names a column of classes, and not of "
            t"measurements."
        )
    return trainable


def _select_holdout(dataset: Dataset, y: Ints, rng: np.random.Generator) -> Bools:
    """Return a mask of 5% of the windows, or up to 20% of a small set, never a whole class."""
    fraction = float(np.clip(60 / len(dataset), 0.05, 0.2))
    is_holdout: Bools = assign_stratified_group_folds(dataset, [1 - fraction, fraction], rng) == 1
    if is_holdout.mean() > 1.5 * fraction:  # Too few groups to hold out whole ones.
        is_holdout = (
            assign_stratified_group_folds(
                replace(dataset, group=None), [1 - fraction, fraction], rng
            )
            == 1
        )
    is_holdout &= np.isin(y, y[~is_holdout])
    return is_holdout if (~is_holdout).sum() >= FOLD_COUNT else np.zeros_like(is_holdout)
