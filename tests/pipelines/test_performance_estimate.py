import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipelines.metrics import compute_macro_f1
from pipelines.performance_estimate import estimate_batches, estimate_performance, fit_label_bias


def simulate_predictions(rng, window_count, class_count=3):
    """Return true classes, predicted ones, their probabilities and a calibrated confidence."""
    probabilities = rng.dirichlet(np.full(class_count, 0.3), window_count)
    true_classes = (probabilities.cumsum(1) < rng.random((window_count, 1))).sum(1)
    return true_classes, probabilities.argmax(1), probabilities, probabilities.max(1)


@pytest.mark.parametrize("unknown_fraction", [0, 0.4])
def test_estimate_of_calibrated_model_matches_macro_f1(unknown_fraction):
    rng = np.random.default_rng(0)
    true_classes, classes, probabilities, confidence = simulate_predictions(rng, 5000)
    classes[rng.random(len(classes)) < unknown_fraction] = -1
    estimate = estimate_performance(classes, probabilities, confidence)
    assert estimate.macro_f1 == pytest.approx(compute_macro_f1(true_classes, classes), abs=0.015)


@pytest.mark.parametrize("window_count", [1, 40, 5000])
def test_long_healthy_run_shows_no_dip(window_count):
    probabilities = np.tile([0.97, 0.03], (window_count, 1))
    estimate = estimate_performance(np.zeros(window_count, int), probabilities, probabilities[:, 0])
    assert estimate.macro_f1 > 0.97


@given(st.lists(st.integers(1, 30), min_size=1, max_size=5), st.integers(1, 4), st.integers(0, 99))
def test_batch_estimates_are_independent_and_bounded(sizes, class_count, seed):
    rng = np.random.default_rng(seed)
    _, classes, probabilities, _ = simulate_predictions(rng, sum(sizes), class_count)
    classes[rng.random(len(classes)) < 0.3] = -1
    arrays = classes, probabilities, rng.choice([0, 0.3, 0.9, 1], len(classes))
    estimates = estimate_batches(*arrays, sizes)
    for (value, low, high), stop, size in zip(estimates, np.cumsum(sizes), sizes, strict=True):
        assert 0 <= low <= value <= high <= 1
        alone = estimate_performance(*(array[stop - size : stop] for array in arrays))
        assert alone == pytest.approx((value, low, high))


def test_label_bias_grows_with_the_evidence():
    def estimate_after(wrong_count, right_count):
        is_correct = np.arange(wrong_count + right_count) >= wrong_count
        bias = fit_label_bias(np.full(len(is_correct), 0.98), is_correct)
        return estimate_performance(
            np.arange(40) % 2, np.eye(2)[np.arange(40) % 2], np.full(40, 0.98), bias
        ).macro_f1

    assert estimate_after(2, 98) == pytest.approx(0.98, abs=0.005)
    assert estimate_after(1, 1) > 0.9
    assert estimate_after(200, 200) == pytest.approx(0.5, abs=0.03)
