"""A stream's results belong to its windows, wherever the tasks were cut."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipelines.arrays import UNKNOWN_CLASS
from pipelines.errors import InputError
from pipelines.guard.answer import CONTEXT_WINDOWS, Statistic, Status
from pipelines.guard.chunks import join_answers
from pipelines.guard.decision import RULES

CHANGES = {
    "none": lambda x, rng: x,
    "stuck": lambda x, rng: np.where(np.arange(x.shape[1])[:, None] == 0, 0.25, x),
    "offset": lambda x, rng: x + rng.uniform(0.2, 6) * (np.arange(x.shape[1])[:, None] == 0),
    "noise": lambda x, rng: x + rng.normal(0, 0.3, x.shape),
    "shift": lambda x, rng: (
        x + rng.normal(0, 2, (x.shape[1], 1)) * rng.integers(2, size=(len(x), 1, 1))
    ),
    "repeat": lambda x, rng: np.broadcast_to(x[0], x.shape),
    "gaps": lambda x, rng: np.where(rng.random(x.shape) < 0.02, np.nan, x),
}


def predict_stream(machine, x, batch_size, **options):
    starts = range(0, len(x), batch_size)
    answers = machine.guard.answer(
        [x[start : start + batch_size] for start in starts],
        context=[x[:start] for start in starts],
        **options,
    )
    return join_answers(answers)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.sampled_from(["pump", "hum", "table"]), st.sampled_from(list(CHANGES)), st.integers(0, 99)
)
def test_stream_results_do_not_depend_on_batch_size(simulated_machines, name, change, seed):
    machine, rng = simulated_machines[name], np.random.default_rng(seed)
    x = machine.data.x[:70].copy()
    x[20:55] = CHANGES[change](x[20:55], rng)
    whole = predict_stream(machine, x, len(x))
    for batch_size in (1, 7):
        answer = predict_stream(machine, x, batch_size)
        assert np.array_equal(answer.classes, whole.classes)
        assert np.array_equal(answer.status, whole.status)


@pytest.mark.parametrize("name", ["pump", "hum", "table"])
def test_repeated_window_is_untrusted_from_its_third_copy(simulated_machines, name):
    machine = simulated_machines[name]
    x = machine.data.x[np.minimum(np.arange(3 * CONTEXT_WINDOWS), 5)]
    status = predict_stream(machine, x, 1).status
    assert (status[:6] == Status.OK).all()
    assert (status[7:] == Status.UNTRUSTED).all()


def test_anomaly_score_is_above_one_for_unknown_and_known_faults_only(pump):
    x, y = pump.sample_task(size=200)
    answer = pump.predict(x)
    assert np.mean((answer.anomaly_score > 1) == (y > 0)) > 0.98
    rub = answer.deviations[np.flatnonzero(y == 1)]
    assert (rub.channels[:, 0] == pump.bundle.channels.index("shaft")).all()


def test_deviations_give_observed_and_expected_values_in_sensor_units(pump):
    x = pump.data.x[pump.data.y == 0][:20].copy()
    oil_means = x[:, 2].mean(1)
    x[:10, 2] += 20
    x[10:, 6] += 7 * (x[10:, 6] - x[10:, 6].mean(1, keepdims=True))
    deviations = pump.predict(x).deviations
    assert deviations.channels[:, 0].tolist() == [2] * 10 + [6] * 10
    assert (deviations.scores[:, 1] < 1).all()
    assert (deviations.statistics[:10, 0] == Statistic.MEAN).all()
    assert deviations.observed[:10, 0] == pytest.approx(oil_means[:10] + 20, abs=0.01)
    assert np.median(np.abs(deviations.expected[:10, 0] - oil_means[:10])) < 0.2
    assert (deviations.statistics[10:, 0] == Statistic.SD).all()
    assert deviations.observed[10:, 0] / deviations.expected[10:, 0] == pytest.approx(8, rel=0.2)


def test_disabled_channel_is_no_anomaly_and_no_finding(pump):
    x, y = pump.sample_task()
    x[:, 2] += 20
    answer = predict_stream(pump, x, 7, disabled_channels=["oil_1"])
    assert np.array_equal(answer.classes, y)
    assert (answer.status == Status.REPAIRED).all()
    assert not pump.get_hazard_findings(answer)
    assert 2 not in answer.deviations.channels


def test_disabled_channel_that_bundle_lacks_raises(pump):
    with pytest.raises(InputError, match="no channel 'oil'"):
        pump.predict(pump.sample_task()[0], disabled_channels=["oil"])


def test_stuck_sensor_without_known_faults_is_unknown(simulated_machines):
    answer = simulated_machines["hum"].predict(np.full((1, 1, 128), 0.3, np.float32))
    assert (answer.classes[0], answer.deviations.channels[0, 0]) == (UNKNOWN_CLASS, 0)
    assert answer.anomaly_score[0] > 1


def test_get_normal_ranges_cover_healthy_window_means(pump):
    low, high = pump.guard.get_normal_ranges()
    means = pump.data.x[pump.data.y == 0].mean(2)
    assert np.mean((low - 1e-4 <= means) & (means <= high + 1e-4)) > 0.95
    assert 11.9 < low[7] < high[7] < 12.1


def test_decision_table_never_trusts_unknown_window():
    assert {rule.status for rule in RULES if rule.is_unknown} == {Status.UNTRUSTED}


@pytest.mark.parametrize("offset", [3e5, -1e30])
def test_deviations_give_extreme_observed_value_unclipped(pump, offset):
    x = pump.data.x[pump.data.y == 0][:1].copy()
    x[:, 2] += offset
    deviations = pump.predict(x).deviations
    assert deviations.observed[deviations.channels == 2] == pytest.approx(x[0, 2].mean(), rel=1e-4)
