from dataclasses import replace

import numpy as np
import pytest

from experiments.evaluation.diagnosers import baselines
from experiments.evaluation.diagnosers.cross_validation import (
    ALWAYS_POSITIVE_MODEL_NAME,
    DiagnoserCandidate,
    InputSet,
    cross_validate_diagnosers,
)
from experiments.evaluation.diagnosers.dataset import (
    DiagnoserPredictions,
    RunDataset,
    select_paper_inputs,
)
from experiments.evaluation.diagnosers.fine_tuning import fine_tune_diagnoser
from experiments.evaluation.diagnosers.scores import score_predictions
from pipelines.errors import InputError
from pipelines.training.guard.dataset import IGNORED_LEVEL


@pytest.fixture(scope="module")
def run_dataset(simulated_machines, simulate_samples):
    """Simulated tasks in two whole plots. Y6 gives an empty trace, and Y7 a high-load one."""
    bundle, rng = simulated_machines["pump"].bundle, np.random.default_rng(0)
    examples, cause = simulate_samples(400, rng), rng.choice(3, 400, p=[0.7, 0.15, 0.15])
    runtime = [
        rng.random((0 if task_cause == 1 else 8, 6)) + 9 * (task_cause == 2) for task_cause in cause
    ]
    levels = np.column_stack([examples.levels[:, :5], cause == 1, cause == 2])
    live_predictions = DiagnoserPredictions(levels[:, :5].clip(0), examples.failed > 0)
    fold_groups = np.arange(400) % 2
    return RunDataset(
        replace(examples, levels=levels),
        runtime,
        fold_groups,
        live_predictions,
        {"pump": bundle.directory},
    )


def test_score_predictions_matches_manual_calculation(run_dataset):
    levels = np.array([[1, 0], [2, 0], [0, 0], [0, 0], [2, 0], [IGNORED_LEVEL, 0]])
    failed = np.array([[1, 0], [1, 1], [0, 0], [0, 0], [0, 1], [0, 0]])
    ground_truth = replace(run_dataset.samples, levels=levels, failed=failed)
    predictions = DiagnoserPredictions(
        np.array([[1, 0], [1, 0], [1, 0], [0, 0], [0, 0], [1, 0]]), np.eye(2)[[0] * 6] > 0
    )
    result = score_predictions(predictions, ground_truth, [np.arange(2), np.arange(2, 6)])
    assert result.f1 == {"Y1": pytest.approx(2 / 3)}
    assert result.f1_sd == {"Y1": 0.5}
    assert (result.level_right, result.channels_exact) == (0.5, 0.5)


def test_select_paper_inputs_zeroes_evidence(run_dataset):
    paper = select_paper_inputs(run_dataset.samples)
    assert not any(part.any() for part in (paper.channels, paper.pipelines, paper.batch))
    assert not paper.performance[:, -2].any()
    assert np.array_equal(paper.performance[:, :9], run_dataset.samples.performance[:, :9])


def test_trace_features_find_harmonic_and_accept_empty_trace():
    wave = 5 + np.cos(2 * np.pi * 2 * np.arange(8) / 8)
    full, empty = baselines.compute_trace_features([np.tile(wave[:, None], 6), np.empty((0, 6))])
    assert full[1:].reshape(7, 6)[[1, 4, 5], 0] == pytest.approx([0.5**0.5, 4, 0], abs=1e-9)
    assert not empty.any()


def test_cross_validation_scores_every_candidate_out_of_fold(run_dataset):
    predictions_by_candidate = cross_validate_diagnosers(run_dataset, 0, 20, map, lambda _: None)
    folds = [test_indices for _, test_indices in run_dataset.split_folds()]
    f1 = {
        candidate: score_predictions(predictions, run_dataset.samples, folds).f1
        for candidate, predictions in predictions_by_candidate.items()
    }
    assert len(f1) == 4 * 3 + 2
    xgboost_f1, always_positive_f1 = (
        f1[DiagnoserCandidate("XGBoost", InputSet.UNLABELLED)],
        f1[DiagnoserCandidate(ALWAYS_POSITIVE_MODEL_NAME, InputSet.UNLABELLED)],
    )
    assert min(xgboost_f1[factor] - always_positive_f1[factor] for factor in xgboost_f1) > 0.15
    assert xgboost_f1["Y1"] > f1[DiagnoserCandidate("XGBoost", InputSet.PAPER)]["Y1"] + 0.1


def test_fine_tune_into_run_bundles_raises(run_dataset, pump):
    dataset = replace(
        run_dataset, bundle_directories={pump.bundle.directory.name: pump.bundle.directory}
    )
    with pytest.raises(InputError, match="the run tested"):
        fine_tune_diagnoser(dataset, pump.bundle.directory.parent, 0)
