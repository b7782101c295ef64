from dataclasses import replace

import numpy as np
import pytest

from experiments.reproduce import artifacts
from experiments.reproduce.experiment_report import RunOptions
from experiments.reproduce.physical import datasets, experiment, sensor_tilt, tilt_report
from experiments.reproduce.physical.metrics import TamperingPredictions
from experiments.reproduce.physical.models import BackboneBudget
from experiments.reproduce.physical.trials import UNDEFENDED
from experiments.reproduce.physical.vibration_features import compute_paper_features
from experiments.reproduce.runner import TrialRunner

TINY_BUDGET = BackboneBudget(
    training_steps=4,
    tree_count=4,
    tilts_per_window=1,
    attack_axis_count=1,
    fan_stride=11,
    bearing_stride=20,
    pump_stride=10,
)


@pytest.fixture(scope="module")
def stand_ins(public_data):
    return datasets.load_datasets()


def test_paper_features_pure_tone_match_analytic_values():
    tone = 1 + 2 * np.cos(2 * np.pi * 100 * np.arange(4000) / 4000)
    features = compute_paper_features(tone[None, None], 4000)[0, :, 0]
    velocity = 2 * 9806.65 / (2 * np.pi * 100) / 2**0.5
    assert pytest.approx(np.tile([2**0.5, 2, velocity, 2**0.5], (10, 1))) == features.T


def test_mcii_misclassified_attacks_count_only_original_classes():
    y = np.repeat([0, 1, 2, 3], 4)
    predicted = np.array([0, 0, 0, 2, 1, 1, 1, 0, 0, 0, 0, 1, 2, 2, 2, 1])
    predictions = TamperingPredictions(
        ("healthy", "worn", "bolt", "magnet", "absent"), 2, y, predicted
    )
    assert predictions.mcii == (3 / 4 + 1 / 4) / 2
    assert predictions.false_alarm_rate == 1 / 8
    assert np.nanmean(predictions.compute_batch_impacts(), 1).tolist() == [1, 1 / 4]


def make_score(error_rates, accuracy=1.0):
    error_rates = np.array(error_rates)
    return sensor_tilt.TiltScore(
        accuracy, 0, error_rates, accuracy, error_rates.mean(), error_rates, 0, 0
    )


def test_tilt_result_inaccurate_head_is_skipped_and_reduction_is_per_axis():
    scores = {
        UNDEFENDED: make_score([0.1, 0.5]),
        "flags_too_many": make_score([0, 0], 0.9),
        "accurate": make_score([0.02, 0.01]),
    }
    result = sensor_tilt.TiltResult(scores, 1000)
    assert result.selected_head == "accurate"
    metrics = tilt_report.compute_tilt_metrics(result, "accurate")
    assert (metrics["cut_mean"], metrics["cut_worst"]) == pytest.approx((20, 5))


def test_splits_by_time_or_recording_do_not_overlap(stand_ins: datasets.StandInDatasets):
    sample_ids = np.arange(stand_ins.fan.x.size, dtype=np.float32).reshape(stand_ins.fan.x.shape)
    partitions = [
        np.unique(windows.x)
        for windows in datasets.split_by_time(replace(stand_ins.fan, x=sample_ids), [0.6, 0.8], 1)
    ]
    assert (
        sum(map(len, partitions)) == len(np.unique(np.concatenate(partitions))) == sample_ids.size
    )
    first, second = (
        datasets.split_pump_data(stand_ins.pump, fold, 5, np.random.default_rng(0))
        for fold in (0, 1)
    )
    assert not set(first.train.group) & set(first.test.group)
    assert set(first.test.group) == set(second.train.group)
    assert set(first.test.y) & set(first.train.y) == set(range(7))


@pytest.mark.parametrize("strict", [False, True])
def test_placebo_either_mode_labels_only_undisturbed_rows_as_attacks(
    stand_ins: datasets.StandInDatasets, strict
):
    placebo = datasets.build_placebo_dataset(
        replace(stand_ins.pump, row=np.arange(len(stand_ins.pump))), strict
    )
    true_labels = stand_ins.pump.y[placebo.row]
    assert set(placebo.y) == set(range(8))
    assert (true_labels[placebo.y >= 3] == 0).all()
    assert (0 in placebo.y[placebo.group == 25]) == strict
    assert (true_labels == placebo.y)[placebo.y < 3].all()


def test_run_experiments_tiny_budget_reports_consistent_rows(
    stand_ins: datasets.StandInDatasets, tmp_path, single_thread, fast_plots
):
    report = experiment.run_experiments(
        stand_ins, TINY_BUDGET, RunOptions(tmp_path, True, 0, print), TrialRunner(print, map)
    )
    rows = {row.name: row.ours for row in report.measurements}
    assert len(rows) == len(report.measurements)
    assert np.isfinite(list(rows.values())).all()
    for model in ("undefended", "defended"):
        mean, worst, adaptive = (
            rows[f"wrong_unmarked_{statistic}/fan/{model}"]
            for statistic in ("mean", "worst", "knowing")
        )
        assert mean <= worst <= adaptive
    assert rows["mcii/cwru/random-forest"] < rows["mcii/cwru/resnet50-1d"]
    assert rows["mcii/skab/held-out"] < rows["mcii/skab/strict-placebo-held-out"]
    artifacts.write_html_report(tmp_path, report, "fogward", 0)
    assert "simulated" in (tmp_path / "report.html").read_text()
