import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from pipelines.metrics import compute_macro_f1, compute_macro_f1_from_counts


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-1, 5), st.integers(1, 9)), min_size=1))
def test_macro_f1_matches_scikit_learn(rows):
    true, predicted, weights = np.array(rows).T
    expected = f1_score(
        true, predicted, labels=np.unique(true), average="macro", sample_weight=weights
    )
    assert compute_macro_f1(true, predicted, weights) == pytest.approx(expected)
    names = (np.repeat(labels, weights).astype(str) for labels in (true, predicted))
    assert compute_macro_f1(*names) == pytest.approx(expected)


def test_macro_f1_from_counts_ignores_absent_classes_and_is_nan_for_empty_rows():
    correct, true, predicted = np.array([[[1, 0], [0, 0]], [[2, 0], [0, 0]], [[1, 1], [0, 0]]])
    scores = compute_macro_f1_from_counts(correct, true, predicted)
    np.testing.assert_allclose(scores, [2 / 3, np.nan])
