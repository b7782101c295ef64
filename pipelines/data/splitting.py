"""Splits a data set by group or time block.

Adjacent windows are strongly correlated, so a shuffled split would leak test data into training.
"""

import math
from collections.abc import Sequence

import numpy as np

from pipelines.arrays import Floats, Ints
from pipelines.data.dataset import Dataset
from pipelines.errors import InputError, Setting


def split_dataset(
    dataset: Dataset, test_fraction: float, rng: np.random.Generator
) -> tuple[Dataset, Dataset]:
    """Return (train, test), with about `test_fraction` of the windows in test. Order is kept."""
    folds = assign_stratified_group_folds(dataset, [1 - test_fraction, test_fraction], rng)
    return dataset.take(folds == 0), dataset.take(folds == 1)


def build_folds(
    dataset: Dataset, fold_count: int, rng: np.random.Generator
) -> list[tuple[Ints, Ints]]:
    """Return (train indices, test indices) per fold. Each window is in exactly one test set."""
    folds = assign_stratified_group_folds(dataset, [1 / fold_count] * fold_count, rng)
    return [
        (np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)) for fold in range(fold_count)
    ]


def assign_stratified_group_folds(
    dataset: Dataset,
    fractions: Sequence[float],
    rng: np.random.Generator,
    min_blocks_per_fold: int = 1,
) -> Ints:
    """Return each window's fold index, with fold sizes `fractions`, stratified by class and regime.

    A group stays in one fold, unless its class has fewer than `min_blocks_per_fold` groups per
    fold.
    """
    if len(dataset) < len(fractions):
        raise InputError(
            t"{dataset.source}: too few windows ({len(dataset)}) to make {len(fractions)} parts. "
            t"Provide more data, or use a smaller {Setting('window')}."
        )
    y = np.zeros(len(dataset), int) if dataset.y is None else dataset.y
    stratum = y
    if dataset.regime is not None:
        stratum = np.unique(dataset.regime, return_inverse=True)[1] * (y.max() + 1) + y
    stratum = np.unique(stratum, return_inverse=True)[1]
    min_groups = min_blocks_per_fold * len(fractions)
    block = _assign_blocks(
        dataset.group, y, min_groups, max(min_groups, math.ceil(round(2 / min(fractions), 6)))
    )
    counts = np.zeros((block.max() + 1, stratum.max() + 1))
    np.add.at(counts, (block, stratum), 1)
    return _balance_blocks(counts, np.asarray(fractions), rng)[block]


def _assign_blocks(group: Ints | None, y: Ints, min_groups: int, block_count: int) -> Ints:
    """Return each window's block index, which is its group if its class has `min_groups` groups.

    A class with fewer groups is split into about `block_count` contiguous blocks.
    """
    group = np.zeros(len(y), int) if group is None else np.unique(group, return_inverse=True)[1]
    block = group.astype(int)
    for label in np.unique(y):
        class_groups = np.unique(group[y == label])
        if len(class_groups) < min_groups:
            for group_id in class_groups:
                rows = np.flatnonzero((y == label) & (group == group_id))
                blocks_per_group = math.ceil(block_count / len(class_groups))
                block[rows] = block.max() + 1 + np.arange(len(rows)) * blocks_per_group // len(rows)
    return np.unique(block, return_inverse=True)[1]


def _balance_blocks(counts: Floats, fractions: Floats, rng: np.random.Generator) -> Ints:
    """Return each block's fold index, given window `counts` with shape (blocks, strata).

    Blocks are assigned in random order, rarest stratum first. A block goes to a fold that lacks its
    rarest stratum if there is one, and among those to the fold furthest below its fraction.
    """
    blocks_per_stratum = np.count_nonzero(counts, axis=0)
    rarest_stratum = np.where(counts > 0, blocks_per_stratum, np.inf).argmin(axis=1)
    weights = counts / counts.sum(axis=0)
    fold_weights = np.zeros((len(fractions), counts.shape[1]))
    folds = np.zeros(len(counts), int)
    for block in np.lexsort([rng.random(len(counts)), blocks_per_stratum[rarest_stratum]]):
        fill_ratio = (fold_weights + weights[block] / 2) @ weights[block] / fractions
        lacks_stratum = fold_weights[:, rarest_stratum[block]] == 0
        folds[block] = np.lexsort(
            [
                fold_weights.sum(axis=1) / fractions,
                fill_ratio,
                fold_weights.any(axis=1),
                ~lacks_stratum,
            ]
        )[0]
        fold_weights[folds[block]] += weights[block]
    return folds
