import numpy as np
import pytest

from pipelines.arrays import UNKNOWN_CLASS
from pipelines.guard.answer import Status
from pipelines.guard.guard import predict_without_guard
from pipelines.hazards.data_hazards import ShiftHazard
from pipelines.hazards.singular_pipeline import SingularPipeline


def find_trusted_healthy(answer):
    return (answer.classes == 0) & (answer.status != Status.UNTRUSTED)


def add_spikes(signal):
    return signal + 30 * (np.random.default_rng(0).random(signal.shape) < 0.04)


def get_sample_indices(signal):
    return np.arange(signal.size).reshape(signal.shape)


@pytest.mark.parametrize(
    ("channel", "corrupt"),
    [
        (6, lambda signal: 0.1),
        (6, lambda signal: np.nan),
        (6, lambda signal: np.where(np.arange(32) == 5, np.inf, signal)),
        (6, add_spikes),
        (6, lambda signal: signal.flat[get_sample_indices(signal) // 4 * 4]),
    ],
    ids=["stuck", "missing", "infinite", "spikes", "held"],
)
def test_repair_noncritical_sensor_failure_keeps_accuracy(pump, channel, corrupt):
    x, y = pump.sample_task()
    x[:, channel] = corrupt(x[:, channel])
    answer = pump.predict(x)
    assert pump.get_hazard_findings(answer)["sensor_failure"].channels == (
        pump.bundle.channels[channel],
    )
    assert np.mean((answer.classes == y) & (answer.status != Status.UNTRUSTED)) >= 0.95
    assert (answer.status == Status.REPAIRED).any()


@pytest.mark.parametrize(
    ("channel", "corrupt"),
    [
        (2, lambda signal: signal * 2),
        (2, lambda signal: signal + 10),
        (6, lambda signal: signal + 0.7),
        (6, lambda signal: signal - 0.3 - get_sample_indices(signal) / signal.size),
        (6, lambda signal: signal + 2 * (get_sample_indices(signal) % 11 < 4)),
    ],
    ids=["gain", "redundant", "bias", "drift", "flicker"],
)
def test_repair_ambiguous_deviation_keeps_faults_and_names_channel(pump, channel, corrupt):
    x, y = pump.sample_task()
    x[:, channel] = corrupt(x[:, channel])
    answer = pump.predict(x)
    finding = pump.get_hazard_findings(answer)["sensor_failure"]
    assert finding.channels == (pump.bundle.channels[channel],)
    assert np.array_equal(answer.classes, np.where(y == 0, UNKNOWN_CLASS, y))
    assert (answer.status[y == 0] == Status.UNTRUSTED).all()
    assert np.mean(answer.status[y > 0] == Status.REPAIRED) > 0.85
    assert (answer.deviations.channels[y == 0, 0] == channel).all()


def test_repair_critical_sensor_failure_is_untrusted(pump):
    x, _ = pump.sample_task()
    x[:, 0] = 0
    answer = pump.predict(x)
    assert (answer.status == Status.UNTRUSTED).all()
    assert "depends on shaft" in answer.note


def test_repair_missing_sample_flags_only_its_window(pump):
    x, y = pump.sample_task()
    x[7, 0, 10] = np.nan
    answer = pump.predict(x)
    assert np.flatnonzero(answer.status).tolist() == [7]
    assert (answer.classes[7], answer.status[7]) == (y[7], Status.REPAIRED)


def test_repair_all_nan_window_is_unknown_and_untrusted(pump):
    answer = pump.predict(np.full((1, 8, 32), np.nan, np.float32))
    assert (answer.classes[0], answer.status[0]) == (UNKNOWN_CLASS, Status.UNTRUSTED)


@pytest.mark.parametrize(
    ("channels", "fault"),
    [
        ([6], lambda x: 6 * x),
        ([6], lambda x: 6 * x + 0.7),
        ([6], lambda x: x + 2 * np.sin(3 * get_sample_indices(x))),
        ([7], lambda x: x + 5),
        ([7], lambda x: x + 5 * (get_sample_indices(x) % 64 < 40)),
        ([2, 3, 4], lambda x: x + 40),
    ],
    ids=[
        *("casing gain", "casing gain and bias", "casing tone"),
        *("flow offset", "intermittent flow offset", "oil offset"),
    ],
)
@pytest.mark.parametrize("stuck", [False, True])
def test_repair_unseen_fault_is_never_trusted_as_healthy(pump, channels, fault, stuck):
    x = pump.data.x[pump.data.y == 0][:40].copy()
    x[:, channels] = fault(x[:, channels])
    if stuck:
        x[:, 1] = 52
    assert not find_trusted_healthy(pump.predict(x)).any()


def test_repair_sensor_failure_preserves_fault_predictions(pump):
    x = pump.data.x[pump.data.y == 1][:40].copy()
    x[:, 6] = 0
    answer = pump.predict(x)
    assert (answer.classes == 1).all()
    assert (answer.status == Status.REPAIRED).all()


def test_guard_healthy_only_bundle_predicts_unknown_for_fault(simulated_machines):
    hum = simulated_machines["hum"]
    x, _ = hum.sample_task()
    assert find_trusted_healthy(hum.predict(x)).mean() > 0.95
    assert (hum.predict(x + np.sin(2 * np.arange(128), dtype="f4")).classes == UNKNOWN_CLASS).all()


def test_repair_shift_restores_accuracy_but_is_untrusted(printer):
    rng, (x, y) = np.random.default_rng(0), printer.sample_task()
    offset = printer.channel_statistics[0] * [-2.5, 2, -2, 1, -1, 0, 1, -1, 1, 1]
    shifted = ShiftHazard(offset, 0)(x, rng)
    answer = printer.predict(shifted)
    assert np.array_equal(answer.status == Status.UNTRUSTED, (shifted != x).any((1, 2)))
    assert (
        np.mean(answer.classes == y) >= 0.9 > np.mean(printer.bundle.bare(shifted).argmax(1) == y)
    )


def raise_error(windows):
    raise RuntimeError("out of memory")


@pytest.mark.parametrize(
    "fault", ["singular", "raises", "not a number", "disabled", "all disabled"]
)
def test_repair_pipeline_failure_keeps_accuracy(printer, fault):
    (x, y), pipelines = printer.sample_task(), dict(printer.bundle.pipelines)
    for name in list(pipelines)[: 3 if fault == "all disabled" else 2]:
        pipeline = pipelines.pop(name)
        if "disabled" not in fault:
            pipelines[name] = {
                "singular": SingularPipeline(pipeline, 1),
                "raises": raise_error,
            }.get(fault, lambda windows: np.full((len(windows), 2), np.nan))
    answer = printer.predict(x, pipelines)
    assert np.mean(answer.classes == y) >= 0.9
    assert (answer.status == Status.REPAIRED).all()
    assert ("singular_pipeline" in printer.get_hazard_findings(answer)) == ("disabled" not in fault)


def test_predict_without_guard_have_no_status_or_findings(printer):
    pipelines = {
        name: SingularPipeline(pipeline, 1) for name, pipeline in printer.bundle.pipelines.items()
    }
    x, _ = printer.sample_task()
    answers = predict_without_guard(printer.bundle, [x[:3], x], pipelines)
    assert [answer.classes.tolist() for answer in answers] == [[1] * 3, [1] * 40]
    assert not any(answer.status.any() or answer.findings for answer in answers)


def test_guard_level_outside_reference_is_unknown_in_its_window_only(printer):
    x, channel = printer.data.x[printer.data.y == 0][:40].copy(), 6
    x[0, channel] += 3 * printer.channel_statistics[0][channel]
    answer = printer.predict(x)
    assert np.flatnonzero(answer.status).tolist() == [0]
    assert (answer.classes[0], answer.deviations.channels[0, 0]) == (UNKNOWN_CLASS, channel)


@pytest.mark.parametrize(
    "overheat",
    [
        lambda signal: np.minimum(signal + 70, 105),
        lambda signal: np.round(signal + 70),
        lambda signal: np.where(np.arange(32) % 3, signal + 70, np.nan),
    ],
    ids=["saturated", "whole degrees", "partly missing"],
)
def test_repair_masked_channel_far_out_of_range_is_unknown(pump, overheat):
    x = pump.data.x[pump.data.y == 0][:20].copy()
    normal_means = x[:, 2].mean(1)
    x[:, 2] = overheat(x[:, 2])
    answer = pump.predict(x)
    assert (answer.classes == UNKNOWN_CLASS).all()
    assert (answer.deviations.channels[:, 0] == 2).all()
    assert (answer.deviations.observed[:, 0] > 100).all()
    assert np.median(np.abs(answer.deviations.expected[:, 0] - normal_means)) < 0.2


def test_repair_alternating_gross_offset_is_unknown(pump):
    x = pump.data.x[pump.data.y == 0][:40].copy()
    x[::2, [2, 3, 7]] += 40
    assert (pump.predict(x).classes == np.tile([UNKNOWN_CLASS, 0], 20)).all()


def test_repair_without_healthy_class_keeps_deviation_unknown(simulated_machines):
    table = simulated_machines["table"]
    x, _ = table.sample_task()
    x[:, 17] += 70
    assert (table.predict(x).classes == UNKNOWN_CLASS).all()
