"""The model card's figures, for bundles with a calibrated guard."""

import html
import shutil
from dataclasses import replace

import numpy as np
import pytest

from pipelines.backtest.sensitivity import Sensitivity
from pipelines.bundle import Bundle
from pipelines.data.dataset import Dataset
from pipelines.guard.guard import Guard
from pipelines.training import card_summary, model_card
from pipelines.training.assessment import Assessment, FalseAlarmMeasurement, predict_sample
from pipelines.training.training_data import TrainingData
from tests.formats.names import CHANNELS, CLASSES
from tests.pipelines.backtest.conftest import BUNDLE_DIRECTORY

NO_SENSITIVITY = Sensitivity(0, ())


@pytest.fixture(scope="module")
def sample_bundle():
    return Bundle.open(BUNDLE_DIRECTORY)


@pytest.fixture(scope="module")
def dataset(sample_bundle):
    bundle, reference = sample_bundle, sample_bundle.reference
    return Dataset(
        reference.x,
        bundle.channels,
        bundle.read_options,
        "sample",
        reference.y,
        bundle.classes,
        bundle.healthy,
    )


def test_card_scores_through_the_guard_and_escapes_names(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(model_card, "_SENSITIVITY_BUDGET_VALUES", 200_000)
    directory = shutil.copytree(BUNDLE_DIRECTORY, tmp_path / "bundle")
    training_data = TrainingData.from_dataset(dataset, np.random.default_rng(0))
    test_split = dataset.take(np.flatnonzero(dataset.y == dataset.healthy)[:40])
    test_split.x[:] = 100 * test_split.x - 500
    evaluation = model_card.write_model_card(directory, training_data, "trained", test_split)

    shifted, holdout = evaluation.assessments
    assert (shifted.title, shifted.window_count) == ("Test split", 40)
    assert (holdout.window_count, holdout.accuracy > 0.9) == (training_data.is_holdout.sum(), True)
    assert [each.rate > 0.9 for each in evaluation.false_alarms] == [True, False, False]
    assert any("far more than the 1% that was set" in line for line in evaluation.summary)
    card = (directory / "card.html").read_text()
    assert "<marquee" not in card
    assert "</script" not in card
    assert [name for name in (*CHANNELS, *CLASSES) if name not in html.unescape(card)] == []


def test_key_figures_lead_with_the_most_windows_and_count_the_faults(sample_bundle):
    """In this bundle, class 0 is the fault."""
    holdout = Assessment("Holdout", "", 1, 1, 0, [[11, 0, 0], [0, 60, 0]])
    folds = Assessment("Cross-validation", "", 0.9, 0.8, None, [[100, 66, 0], [0, 1100, 0]])
    figures = card_summary.build_key_figures(sample_bundle, [holdout, folds], [])
    assert list(map(str, figures)) == [
        "Macro-F1, cross-validation: 0.800 (1,266 windows, 166 with a fault)",
        "Macro-F1, holdout: 1.000 (71 windows, 11 with a fault)",
    ]
    (warning,) = card_summary.list_warnings(sample_bundle, [holdout, folds], [], NO_SENSITIVITY)
    assert "predicted as healthy" in warning
    (warning,) = card_summary.list_warnings(sample_bundle, [holdout], [], NO_SENSITIVITY)
    assert "fewer than 30 windows" in warning


def test_healthy_only_bundle_has_no_accuracy(sample_bundle, monkeypatch):
    monkeypatch.setattr(sample_bundle, "classes", ("healthy",))
    assessment = Assessment("Holdout", "", 1, 1, 0, [[60, 0]])
    false_alarms = [FalseAlarmMeasurement("Holdout", 60, 0)]
    figures = card_summary.build_key_figures(sample_bundle, [assessment], false_alarms)
    assert list(map(str, figures)) == [
        "Healthy windows flagged, holdout: 0.0% (0 of 60, upper limit 6.0%; set to 1%)",
        "Fault detection rate: Not measured (the data has no faults)",
    ]
    (row,) = card_summary.build_false_alarm_table(sample_bundle, false_alarms).rows
    assert row[-1] == pytest.approx(6.0, abs=0.1)


def test_sample_of_a_large_set_keeps_a_rare_class(sample_bundle, dataset):
    y = (np.arange(len(dataset)) != 77).astype(int)
    indices, answer = predict_sample(
        Guard(sample_bundle), replace(dataset, y=y), y >= 0, dataset.x.size // 4
    )
    assert 77 in indices
    assert len(answer.classes) == len(indices) < len(dataset) / 3
