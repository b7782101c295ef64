from dataclasses import replace

import numpy as np
import pytest

from pipelines.data.dataset import ReadOptions
from pipelines.data.loader import load_dataset
from pipelines.data.splitting import split_dataset
from pipelines.training.augmentation import add_noise, compute_window_std
from pipelines.training.training_data import TrainingData


def fit_unknown_check(training_data):
    model, features = training_data.fit_reference_model(0.01), training_data.features
    return lambda x, classes: model.score_windows(features.to_batch(x), classes, 0) > 1


def test_unknown_flags_unseen_fault_and_not_trained_classes(bundle, simulate_machine):
    assert bundle.unknown(simulate_machine(windows_per_class=200, seed=1).x).mean() <= 0.01
    assert bundle.unknown(simulate_machine(["whine"]).x).all()


@pytest.mark.parametrize("snr_db", [20, 10, 0])
def test_noisy_windows_are_known_and_correctly_classified(bundle, simulate_machine, snr_db):
    dataset = simulate_machine(seed=1)
    noisy = add_noise(
        dataset.x, compute_window_std(dataset.x), (snr_db, snr_db), np.random.default_rng(0)
    )
    assert bundle.unknown(noisy, dataset.y).mean() <= 0.03  # A misclassified fault may be unknown.
    assert np.mean(bundle.fallback(noisy).argmax(1) == dataset.y) > 0.95


def test_unknown_flags_fault_predicted_as_healthy(bundle, simulate_machine):
    rub = simulate_machine(["rub"], seed=1).x
    assert bundle.unknown(rub, np.zeros(len(rub), int)).all()


def test_unknown_accepts_predicted_fault_absent_from_reference(simulate_machine):
    dataset, rng = simulate_machine(), np.random.default_rng(0)
    training_data = TrainingData.from_dataset(dataset.take(dataset.y == 0), rng)
    find_unknown, rub = fit_unknown_check(training_data), dataset.x[dataset.y == 1]
    assert not find_unknown(rub, np.full(len(rub), 1)).any()
    assert find_unknown(rub, np.full(len(rub), 0)).all()


def test_unknown_ignores_masked_channel_and_checks_the_others(bundle, simulate_machine):
    known, unseen = simulate_machine(seed=1), simulate_machine(["whine"]).x
    known.x[:, 1] += 50
    assert bundle.unknown(known.x, known.y).all()
    known.x[:, 1] = unseen[:, 1] = np.nan
    assert bundle.unknown(known.x, known.y).mean() <= 0.01
    assert bundle.unknown(unseen).all()


def test_train_unlabelled_data_predicts_healthy_or_unknown(train_uncalibrated, simulate_machine):
    bundle, _ = train_uncalibrated(
        replace(simulate_machine(["healthy"]), y=None, classes=(), healthy=None)
    )
    later = simulate_machine(windows_per_class=100, seed=1)
    assert (bundle.classes, bundle.healthy) == (("healthy",), 0)
    assert (bundle.bare(later.x) == 1).all()
    assert np.mean(bundle.unknown(later.x) == (later.y > 0)) >= 0.995


def test_unknown_flags_broken_correlation_within_range(train_uncalibrated, simulate_machine):
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=(1300, 1, 1)) + rng.normal(0, 0.05, (1300, 4, 1))).astype("f4")
    dataset = replace(simulate_machine(["healthy"], 1000), x=rows[:1000], channels=tuple("abcd"))
    bundle, later = train_uncalibrated(dataset)[0], rows[1000:]
    assert bundle.unknown(later).mean() <= 0.01
    later[:, 0] -= np.sign(later[:, 0])
    assert bundle.unknown(later).mean() > 0.95


def test_unknown_accepts_state_transition_and_flags_new_vibration(simulate_machine):
    rng, steps = np.random.default_rng(0), np.arange(32)

    def simulate_windows(temperature, warming=0):
        x = rng.normal(0, 0.1, (len(temperature), 4, 32))
        x[:, :3] += (temperature[:, None] + warming * steps / 32)[:, None]
        x[:, 3] += np.sin(steps + rng.uniform(0, 7, (len(x), 1)))
        return x.astype("f4")

    block = np.arange(160) // 20
    x = simulate_windows(40 + 20.0 * (block % 2) + rng.normal(0, 0.2, 160))
    dataset = replace(simulate_machine(["healthy"], 160), x=x, group=block, channels=tuple("abcd"))
    training_data = TrainingData.from_dataset(dataset, rng)
    find_unknown, healthy = fit_unknown_check(training_data), np.zeros(40, int)
    warming_up = simulate_windows(np.linspace(30, 60, 40), 0.75)
    assert not find_unknown(warming_up, healthy).any()
    warming_up[:, 3] += np.sin(2.5 * steps)
    assert find_unknown(warming_up, healthy).mean() >= 0.95


def test_unknown_flags_unseen_cwru_fault_for_any_predicted_class(public_data):
    rng = np.random.default_rng(0)
    known, test = split_dataset(load_dataset("cwru", ReadOptions()), 0.25, rng)
    training_data = TrainingData.from_dataset(known.take(known.y != 2), rng)
    find_unknown, seen = fit_unknown_check(training_data), test.y != 2
    assert find_unknown(test.x[seen], test.y[seen]).mean() <= 0.01
    unseen = test.x[~seen]
    assert find_unknown(unseen, np.zeros(len(unseen), int)).all()
    assert find_unknown(unseen, np.full(len(unseen), 3)).mean() >= 0.95
