import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipelines.data.dataset import Dataset, ReadOptions
from pipelines.data.splitting import build_folds, split_dataset
from pipelines.errors import InputError


def build_indexed_dataset(y, group=None):
    """Return a data set in which each window's only value is its index."""
    x = np.arange(len(y), dtype=np.float32).reshape(-1, 1, 1)
    return Dataset(x, ("n",), ReadOptions(), "test", y=np.asarray(y), group=group)


@given(
    st.lists(st.lists(st.integers(5, 40), min_size=1, max_size=8), min_size=1, max_size=4),
    st.integers(2, 5),
    st.integers(0, 99),
)
def test_build_folds_stratifies_and_splits_groups_only_if_too_few(sizes, fold_count, seed):
    lengths = [length for class_sizes in sizes for length in class_sizes]
    y = np.repeat([label for label, class_sizes in enumerate(sizes) for _ in class_sizes], lengths)
    group = np.repeat(np.arange(len(lengths)), lengths)
    folds = build_folds(build_indexed_dataset(y, group), fold_count, np.random.default_rng(seed))
    assert sorted(np.concatenate([test_indices for _, test_indices in folds])) == list(
        range(len(y))
    )
    for train_indices, test_indices in folds:
        assert set(y[train_indices]) == set(y[test_indices]) == set(y)
        for shared_group in set(group[train_indices]) & set(group[test_indices]):
            assert len(sizes[y[group == shared_group][0]]) < fold_count


def test_split_of_class_sorted_data_uses_contiguous_blocks():
    train, test = split_dataset(
        build_indexed_dataset(np.repeat([0, 1], [900, 100])), 0.2, np.random.default_rng(0)
    )
    assert np.bincount(test.y).tolist() == [180, 20]
    assert len(train) == 800
    assert np.count_nonzero(np.diff(test.x.ravel()) != 1) <= 3


@pytest.mark.parametrize("seed", range(5))
def test_split_puts_rare_fault_in_train_and_test(seed):
    y = np.zeros(400, int)
    y[[*range(50, 55), *range(310, 315)]] = 1
    train, test = split_dataset(
        build_indexed_dataset(y, np.arange(400) // 20), 0.25, np.random.default_rng(seed)
    )
    assert train.y.sum() == test.y.sum() == 5
    assert not set(train.group) & set(test.group)
    assert 80 <= len(test) <= 120


def test_split_puts_single_window_class_in_train():
    train, _ = split_dataset(build_indexed_dataset([0] * 20 + [1]), 0.25, np.random.default_rng(0))
    assert 1 in train.y


def test_build_folds_with_too_few_windows_raises():
    with pytest.raises(InputError, match="too few windows"):
        build_folds(build_indexed_dataset([0, 1]), 5, np.random.default_rng(0))
