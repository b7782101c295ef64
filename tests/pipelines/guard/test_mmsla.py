from dataclasses import replace

import numpy as np
import pytest

from experiments.evaluation.diagnosers.scores import predict_hazards
from pipelines.training.guard.mmsla_training import export_mmsla, fit_mmsla


@pytest.fixture(scope="module")
def examples(simulate_samples):
    return simulate_samples(300, np.random.default_rng(0))


def test_fit_mmsla_same_seed_exports_identical_model(simulate_samples, examples):
    repeated = simulate_samples(40, np.random.default_rng(0))
    first = examples[np.arange(40)]
    assert export_mmsla(fit_mmsla([first], steps=20), first) == export_mmsla(
        fit_mmsla([repeated], steps=20), repeated
    )


@pytest.mark.parametrize("one_head", [False, True])
def test_fit_mmsla_learns_extra_causes_from_trace_and_performance(examples, one_head):
    rng = np.random.default_rng(0)
    is_busy, is_inaccurate = rng.random((2, len(examples))) < 0.5
    trace, performance = examples.trace.copy(), examples.performance.copy()
    trace[:, :, 0], trace[:, :, -1] = np.where(is_busy, 0.9, -0.9)[:, None], 1
    performance[:, :9] = np.where(is_inaccurate, 0.1, 0.9)[:, None]
    levels = np.column_stack([examples.levels[:, :5], is_busy, is_inaccurate])
    extended_examples = replace(examples, trace=trace, performance=performance, levels=levels)
    model = fit_mmsla(
        [extended_examples[np.arange(200)]], steps=200, one_head=one_head, label_dropout_rate=0
    )
    predicted_levels = predict_hazards(
        export_mmsla(model, extended_examples), extended_examples
    ).levels
    assert np.mean((predicted_levels[200:, 5:] > 0) == levels[200:, 5:], axis=0).min() > 0.9


def test_mmsla_is_equivariant_to_channel_order(pump, examples):
    onnx_model, order = pump.guard.settings.diagnoser, np.random.default_rng(0).permutation(8)
    original = predict_hazards(onnx_model, examples)
    shuffled = predict_hazards(onnx_model, replace(examples, channels=examples.channels[:, order]))
    assert np.array_equal(original.levels, shuffled.levels)
    has_sensor_failure = original.levels[:, 0] > 0
    assert has_sensor_failure.sum() > 50
    assert np.array_equal(
        original.channels[has_sensor_failure][:, order], shuffled.channels[has_sensor_failure]
    )
