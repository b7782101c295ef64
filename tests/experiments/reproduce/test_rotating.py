import numpy as np
import pytest
from sklearn.svm import SVC

from experiments.reproduce import artifacts
from experiments.reproduce.experiment_report import RunOptions
from experiments.reproduce.rotating import experiment, models, representations, trials, tuning
from experiments.reproduce.rotating.cnn import CnnClassifier
from experiments.reproduce.rotating.datasets import (
    TEST,
    TRAIN,
    VALIDATION,
    BenchmarkDataset,
    load_datasets,
)
from experiments.reproduce.runner import TrialRunner

TINY_BUDGET = models.ClassifierBudget(window_stride=4, tree_count=8, max_epochs=1)
SAMPLE_TIMES = np.arange(256) / 256


@pytest.fixture(scope="module")
def datasets(public_data):
    return load_datasets(TINY_BUDGET.window_stride, seed=0)


def test_load_datasets_test_windows_share_no_recording_or_interval_with_training(
    datasets: list[BenchmarkDataset],
):
    fan, cwru = datasets
    for dataset, partition in (
        (cwru, cwru.partition),
        (cwru, cwru.shifted_partition),
        (fan, fan.shifted_partition),
    ):
        assert not set(dataset.data.group[partition == TEST]) & set(
            dataset.data.group[partition != TEST]
        )
    for recording in np.unique(fan.data.group):
        assert (np.diff(fan.partition[fan.data.group == recording]) >= 0).all()
    assert "0.021 in" not in cwru.data.regime[cwru.shifted_partition != TEST]
    for dataset in datasets:
        for partition in (TRAIN, VALIDATION, TEST):
            assert len(set(dataset.y[dataset.partition == partition])) == len(dataset.data.classes)


def test_representations_sine_match_analytic_values():
    x = 2 * np.sin(2 * np.pi * 64 * SAMPLE_TIMES + np.pi / 2)[None]
    sqrt_2 = 2**0.5
    np.testing.assert_allclose(
        representations.compute_statistics(x)[0],
        [2, -2, 2, 4, 0, sqrt_2, sqrt_2, sqrt_2, -1, 0],
        atol=1e-6,
    )
    assert representations.compute_spectrum(x).argmax() == 64
    assert (
        representations.compute_spectrogram(x)[0].mean(1).argmax()
        == representations.IMAGE_SIZE // 2 - 1
    )
    image = representations.render_waveform(x / 4)[0]
    assert image.shape == (representations.IMAGE_SIZE, representations.IMAGE_SIZE)
    assert image.mean() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("snr_db", [-10, 3, 20])
def test_add_white_noise_given_snr_has_that_snr(snr_db):
    x = np.tile(5 + 3 * np.sin(40 * SAMPLE_TIMES), (200, 1, 1)).astype(np.float32)
    noise = trials.add_white_noise(x, snr_db, 0) - x
    assert 10 * np.log10(x.var() / noise.var()) == pytest.approx(snr_db, abs=0.1)


def test_svm_precomputed_kernels_match_scikit_learn():
    rng = np.random.default_rng(0)
    x, y = rng.normal(0, 3, (200, 5)), rng.integers(3, size=200)
    training, validation = (x[:100], y[:100]), (x[100:], y[100:])
    assert (
        models.fit_svm(*training)(validation[0]).classes
        == SVC(C=100).fit(*training).predict(validation[0])
    ).all()
    grid = tuning._search_svm_grid(training, validation)
    assert len(grid) == 38
    cubic = SVC(kernel="poly", degree=3, gamma=0.01, C=10).fit(*training)
    assert grid["degree 3, C 10, gamma 0.01"] == cubic.score(*validation)


@pytest.mark.parametrize("shape", [(64,), (24, 24)])
def test_cnn_classifier_separable_classes_is_accurate(shape):
    y = np.arange(160) % 2
    x = np.random.default_rng(0).normal(size=(*shape, len(y))) * (1 + 2 * y)
    x = np.moveaxis(x, -1, 0)
    network = CnnClassifier((x[:96], y[:96]), (x[96:120], y[96:120]), epochs=8, seed=0)
    assert np.mean(network(x[120:]).argmax(1) == y[120:]) > 0.9


def test_run_experiments_unseen_faults_novelty_check_outperforms_threshold(
    datasets: list[BenchmarkDataset], tmp_path, single_thread, fast_plots
):
    report = experiment.run_experiments(
        datasets, TINY_BUDGET, RunOptions(tmp_path, True, 0, print), TrialRunner(print, map)
    )
    rows = {row.name: row for row in report.measurements}
    assert len(rows) == len(report.measurements)
    assert rows["accuracy/cwru/rf-statistics"].ours > 0.9
    assert rows["accuracy/cwru/rf-statistics"].reference == 0.84
    assert rows["noisy_test/cwru/rf-fft/-10dB"].ours < rows["noisy_test/cwru/rf-fft/20dB"].ours
    assert rows["unseen_rejected/cwru/svm-fft/0.7"].ours < 0.5
    assert sum(name.startswith("scaling/cwru/svm/") for name in rows) == 3
    for model in models.MODELS:
        assert rows[f"unseen_rejected/cwru/{model}/novelty"].ours >= 0.8
        assert rows[f"unseen_called_healthy/cwru/{model}/novelty"].ours == 0
        assert rows[f"right_rejected/cwru/{model}/novelty"].ours <= 0.01
    artifacts.write_html_report(tmp_path, report, "fogward", 0)
    assert "stand-in data" in (tmp_path / "report.html").read_text()
