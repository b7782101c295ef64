"""The label-free estimate against the truth, and the sensor errors that test it."""

import numpy as np
import pytest

from pipelines.guard.answer import estimate_answers
from pipelines.hazards.catalogue import RANGES_BY_NAME
from pipelines.hazards.data_hazards import NoiseHazard, SensorFailureHazard
from pipelines.hazards.sensor_errors import SENSOR_ERRORS, UNSEEN_SENSOR_ERRORS, SensorErrorHazard
from pipelines.metrics import compute_macro_f1


def test_estimate_follows_macro_f1_under_hazards(printer):
    rng, (sd, mean) = np.random.default_rng(0), printer.channel_statistics
    hazards = [
        *(SensorErrorHazard.from_name(name, 2, sd, rng) for name in UNSEEN_SENSOR_ERRORS),
        *(NoiseHazard.draw(2, sd, mean, rng, strength) for strength in (0.01, 0.3, 3)),
        *(SensorFailureHazard.draw(1, sd, mean, rng, strength=share) for share in (0.1, 0.5, 0.8)),
    ]
    tasks = [printer.sample_task(seed) for seed in range(len(hazards))]
    answers = printer.guard.answer(
        [hazard(x, rng) for hazard, (x, _) in zip(hazards, tasks, strict=True)]
    )
    scores = np.array(
        [compute_macro_f1(y, answer.classes) for answer, (_, y) in zip(answers, tasks, strict=True)]
    )
    error = np.abs(estimate_answers(answers)[:, 0] - scores).mean()
    assert error < min(0.08, (1 - scores).mean() / 2)


def test_confidence_in_a_stream_does_not_depend_on_the_batch_size(printer):
    x = printer.sample_task()[0]
    x[20:, 0] = np.nan
    whole = printer.predict(x, context=[x[:0]])
    parts = printer.guard.answer(np.split(x, 40), context=[x[:index] for index in range(40)])
    assert np.concatenate([part.confidence for part in parts])[30:] == pytest.approx(
        whole.confidence[30:], abs=0.02
    )


@pytest.mark.parametrize("name", SENSOR_ERRORS)
def test_sensor_error_grows_with_strength_in_its_channel_alone(name):
    windows = np.random.default_rng(0).normal(5, 1, (40, 3, 64)).astype(np.float32)

    def measure_change(strength):
        rng = np.random.default_rng(1)
        corrupted = SensorErrorHazard.from_name(name, 1, np.ones(3), rng, [1], strength)(
            windows, rng
        )
        np.testing.assert_array_equal(corrupted[:, [0, 2]], windows[:, [0, 2]])
        return np.nan_to_num(np.abs(corrupted - windows)[:, 1], nan=1).mean()

    weakest, *_, strongest = RANGES_BY_NAME[name].list_sweep_strengths()
    assert 0 < 1.5 * measure_change(weakest) < measure_change(strongest)
