import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from pipelines.data.dataset import ReadOptions
from pipelines.inference import Pipeline
from pipelines.metrics import compute_macro_f1
from pipelines.training import classifiers
from pipelines.training.augmentation import ExampleOrigin, sample_balanced_rows
from pipelines.training.model_selection import ModelSelector
from pipelines.training.onnx_export import ExportMismatchError
from pipelines.training.search import SuccessiveHalvingSearch
from pipelines.training.search_space import (
    PipelineConfig,
    build_search_space,
    get_default_candidates,
    select_classifiers,
)
from pipelines.training.training_data import TrainingData
from pipelines.training.trials import (
    ExportSpec,
    SearchTrialResult,
    export_pipeline,
    get_scored_rows,
)


def prepare_training_data(dataset):
    return TrainingData.from_dataset(dataset, np.random.default_rng(0))


@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (2, 128), (700, 1), (500, 16)])
def test_search_space_any_shape_has_128_configurations(simulate_machine, shape):
    x = np.random.default_rng(0).standard_normal((30, *shape), np.float32)
    space = build_search_space(
        prepare_training_data(
            replace(
                simulate_machine(windows_per_class=10),
                x=x,
                channels=tuple(map(str, range(shape[0]))),
            )
        ).examples
    )
    assert len(set(map(str, space))) >= 128


@pytest.mark.parametrize("present", [(0, 1, 2), (0, 2)])
def test_export_pipeline_every_classifier_is_accurate(simulate_machine, present):
    dataset, test_data = simulate_machine(), simulate_machine(seed=1)
    training_data, test_data = (
        prepare_training_data(dataset.take(np.isin(dataset.y, present))),
        test_data.take(np.isin(test_data.y, present)),
    )
    steps = itertools.cycle([("none", "asinh"), ("SMOTE", "min-max"), ("oversampling", "robust")])
    for classifier in select_classifiers(training_data.examples).values():
        spec = ExportSpec(PipelineConfig(*next(steps), classifier), np.zeros(3), 0.7)
        exported = export_pipeline(
            training_data.examples, training_data.features, spec, budget_fraction=0.15, seed=0
        )
        predicted = Pipeline(exported.model, training_data.features)(test_data.x).argmax(1)
        if classifier.name != "QDA":  # QDA ignores step order, so it cannot detect a frequency.
            assert np.mean(predicted == test_data.y) > 0.9, classifier.name
        assert set(predicted) <= set(present)


def test_export_mismatch_raises_and_training_selects_next_best(
    simulate_machine, train_uncalibrated, monkeypatch
):
    original_call = classifiers.SklearnClassifier.__call__
    monkeypatch.setattr(
        classifiers.SklearnClassifier, "__call__", lambda self, x: (original_call(self, x) + 1) / 4
    )
    training_data = prepare_training_data(simulate_machine())
    spec = ExportSpec(get_default_candidates(training_data.examples)[0], np.zeros(3))
    with pytest.raises(ExportMismatchError, match="differs from its source"):
        export_pipeline(
            training_data.examples, training_data.features, spec, budget_fraction=0.15, seed=0
        )
    selected = {name.split(" (")[0] for name in train_uncalibrated(simulate_machine())[1].pipelines}
    assert selected == {"MLP", "kernel ridge", "autoregression"}


def test_training_crops_exclude_validation_and_holdout_windows(simulate_machine):
    dataset = simulate_machine(steps=16)
    rng = np.random.default_rng(0)
    x = rng.standard_normal(dataset.x.shape, np.float32)
    x[:, 1] = np.arange(len(x))[:, None]  # Each value is the index of its window.
    training_data = prepare_training_data(
        replace(
            dataset,
            x=x,
            is_contiguous=np.ones(len(x), bool),
            read_options=ReadOptions(keep=("spare",)),
        )
    )
    examples, features = training_data.examples, training_data.features
    sources = (
        (examples.features["signal"] * features.spread + features.centre)[:, 1].round().astype(int)
    )
    assert (examples.origin == ExampleOrigin.CROP).sum() > len(x)
    for fold in range(4):
        used = sources[
            examples.select_training_rows(fold) & (examples.origin != ExampleOrigin.NOISY)
        ]
        assert set(training_data.fold[used].ravel()) == {0, 1, 2, 3} - {fold}


def test_phase_locked_windows_are_not_cropped(simulate_machine):
    dataset = replace(simulate_machine(), is_contiguous=np.ones(180, bool))
    assert ExampleOrigin.CROP in prepare_training_data(dataset).examples.origin
    dataset.x[:, 1] += 3 * np.linspace(0, 1, 128) ** 2
    assert ExampleOrigin.CROP not in prepare_training_data(dataset).examples.origin


def test_folds_do_not_split_groups(simulate_machine):
    group = np.arange(180) // 4
    fold = prepare_training_data(replace(simulate_machine(), group=group)).fold
    assert all(len(set(fold[group == group_id])) == 1 for group_id in group)


def test_select_top_three_prefers_uncorrelated_errors(simulate_machine):
    examples = prepare_training_data(simulate_machine()).examples
    selector, true_labels = ModelSelector(examples, 3, 0), examples.y[get_scored_rows(examples, 0)]
    candidates = get_default_candidates(examples)[:5]
    for configuration, (start, stride) in zip(
        candidates, [(0, 10)] * 3 + [(1, 8), (3, 8)], strict=True
    ):
        predicted = true_labels.copy()
        predicted[start::stride] = (predicted[start::stride] + 1) % 3
        selector.trial_results[configuration] = {
            0: SearchTrialResult(np.eye(3)[predicted] * 0.7 + 0.1, 1.0)
        }
    selected = [spec.configuration for spec in selector.select_top_three()]
    assert selected[0] in candidates[:3]
    assert set(selected[1:]) == set(candidates[3:])


@pytest.mark.parametrize("deadline", [0, 150, 1000])
def test_search_stops_at_deadline_after_default_candidates(simulate_machine, deadline):
    examples = prepare_training_data(simulate_machine(windows_per_class=8, steps=1)).examples
    selector, now = ModelSelector(examples, 3, 0), [0]

    def map_one_second_per_trial(function, trials):
        for trial in trials:
            result = function(trial)
            now[0] += result is not None
            yield result

    SuccessiveHalvingSearch(
        [selector], 0.05, 0, map_one_second_per_trial, lambda: now[0], lambda _: None
    ).search_pipelines(deadline)
    tried_count, default_count = (
        len(selector.build_leaderboard()),
        len(get_default_candidates(examples)),
    )
    assert now[0] <= max(deadline, default_count)
    assert {
        0: tried_count == default_count,
        150: default_count < tried_count < 128,
        1000: tried_count >= 128,
    }[deadline]
    assert selector.build_leaderboard()[0].fold_count == (4 if deadline else 1)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-1, 4)), min_size=1))
def test_macro_f1_agrees_with_scikit_learn(pairs):
    true_labels, predicted = np.array(pairs).T
    expected = f1_score(true_labels, predicted, labels=np.unique(true_labels), average="macro")
    assert compute_macro_f1(true_labels, predicted) == pytest.approx(expected)


def test_sample_balanced_keeps_rare_classes():
    y = np.repeat([0, 1, 2], [1000, 3, 500])
    assert np.bincount(y[sample_balanced_rows(y, 103, np.random.default_rng(0))]).tolist() == [
        50,
        3,
        50,
    ]
