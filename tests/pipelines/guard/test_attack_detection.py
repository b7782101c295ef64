from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from experiments.testbed.hazards.data import inject_data_hazard
from experiments.testbed.hazards.spec import HazardSpec
from experiments.testbed.task_generator import TaskGenerator
from experiments.testbed.testbed import ActiveHazard
from pipelines.adversarial.evasion_hazard import EvasionHazard
from pipelines.bundle import Bundle
from pipelines.data.loader import load_dataset
from pipelines.data.splitting import split_dataset
from pipelines.guard.answer import Status
from pipelines.guard.attack import find_unconfirmed_channels
from pipelines.guard.guard import Guard
from pipelines.guard.spans import Spans
from pipelines.guard.tampering import TamperingModel
from pipelines.hazards.data_hazards import NoiseHazard, SensorFailureHazard, ShiftHazard
from pipelines.hazards.tampering import TamperingHazard, apply_tilt
from pipelines.training.train import train_bundles

ATTACK_KINDS = {"adversarial", "physical"}


def compute_silent_error_rate(answer, y):
    return np.mean((answer.classes != y) & (answer.status != Status.UNTRUSTED))


def apply_tampering(machine, x, channels, intervention="added_weight"):
    rng, (sd, mean) = np.random.default_rng(0), machine.channel_statistics
    hazard = TamperingHazard.draw(2, sd, mean, rng, intervention, 0.08)
    return replace(hazard, channels=channels, sd=sd[channels], mean=mean[channels])(x, rng)


def test_guard_evasion_attack_is_diagnosed_and_errors_flagged(printer):
    rng, diagnosed_count, unguarded_errors, silent_errors = np.random.default_rng(0), 0, 0, 0
    attack = EvasionHazard.from_level(2, printer.bundle, rng)
    attacked_channels = {printer.bundle.channels[channel] for channel in attack.channels}
    for seed in range(8):
        x, y = printer.sample_task(seed)
        answer = printer.predict(x := attack(x, rng))
        if finding := printer.get_hazard_findings(answer).get("adversarial"):
            diagnosed_count += 1
            assert attacked_channels & set(finding.channels)
            assert answer.status.all()
        unguarded_errors += np.mean(printer.bundle.bare(x).argmax(1) != y)
        silent_errors += compute_silent_error_rate(answer, y)
    assert diagnosed_count >= 6
    assert silent_errors < unguarded_errors / 3


@pytest.mark.parametrize(
    ("channel", "unusual_count", "confidence", "is_expected"),
    [
        ("shaft", 20, 0.6, True),
        ("casing", 20, 0.6, False),
        ("shaft", 8, 0.6, False),
        ("shaft", 20, 0.95, False),
    ],
)
def test_find_unconfirmed_channels_needs_decisive_often_unusual_channel_and_low_confidence(
    pump, channel, unusual_count, confidence, is_expected
):
    rubs, is_channel = pump.data.x[pump.data.y == 1][:40], np.isin(pump.bundle.channels, channel)
    is_unusual = (np.arange(len(rubs)) < unusual_count)[:, None] & is_channel
    is_unconfirmed = find_unconfirmed_channels(
        pump.bundle,
        rubs,
        np.zeros_like(is_unusual),
        np.tile([1 - confidence, confidence, 0], (len(rubs), 1)),
        is_unusual,
        Spans.from_segments([len(rubs)], [False]),
    )
    assert np.array_equal(is_unconfirmed.mean(0) > 0.5, is_channel & is_expected)


def test_guard_attack_that_moves_all_fan_windows_alike_is_untrusted(public_data, tmp_path):
    rng = np.random.default_rng(3)
    training_data, test_data = split_dataset(load_dataset("fan-unbalance"), 0.3, rng)
    train_bundles([training_data], [tmp_path], budget_s=0)
    guard, rows = Guard(Bundle.open(tmp_path)), rng.permutation(len(test_data))[:80]
    x, y = test_data.x[rows], test_data.y[rows]
    attacked = EvasionHazard.from_level(1, guard.bundle, rng)(x, rng)
    clean_answer, answer = guard.answer([x, attacked])
    assert np.mean(clean_answer.status == Status.OK) > 0.95
    assert np.mean(guard.bundle.bare(attacked).argmax(1) != y) > 0.2
    assert compute_silent_error_rate(answer, y) <= 0.03


@pytest.mark.parametrize("intervention", ["loose_foot", "added_weight"])
def test_guard_tampering_is_diagnosed_and_never_trusted_as_healthy(printer, intervention):
    x, y = printer.sample_task()
    answer = printer.predict(apply_tampering(printer, x, [6, 7, 8], intervention))
    ((kind, finding),) = printer.get_hazard_findings(answer).items()
    assert (kind, finding.channels) == ("physical", ("noise_1", "noise_2", "noise_3"))
    assert (answer.status[y == 0] == Status.UNTRUSTED).all()
    assert np.mean((answer.classes == 1)[y == 1] & (answer.status[y == 1] == Status.REPAIRED)) > 0.7


def test_guard_tampering_on_critical_channels_is_untrusted(pump):
    answer = pump.predict(apply_tampering(pump, pump.sample_task()[0], [0, 1]))
    assert "physical" in pump.get_hazard_findings(answer)
    assert (answer.status == Status.UNTRUSTED).all()


def test_guard_stuck_sensor_with_tampering_reports_both(printer):
    x = apply_tampering(printer, printer.sample_task()[0], [6, 7])
    x[:, 3] = 10
    findings = printer.get_hazard_findings(printer.predict(x))
    assert {kind: finding.channels for kind, finding in findings.items()} == {
        "sensor_failure": ("nozzle_x",),
        "physical": ("noise_1", "noise_2"),
    }


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 9999), st.sampled_from([None, NoiseHazard, ShiftHazard, SensorFailureHazard]))
def test_guard_clean_data_and_other_hazards_report_no_attack(printer, seed, hazard):
    rng, (x, _) = np.random.default_rng(seed), printer.sample_task(seed, imbalance=seed % 3)
    if hazard:
        x = hazard.draw(2, *printer.channel_statistics, rng)(x, rng)
    assert not ATTACK_KINDS & set(printer.get_hazard_findings(printer.predict(x)))


def test_guard_persistent_change_reports_no_attack(printer):
    bundle, (x, _) = printer.bundle, printer.sample_task()
    critical_channel, clean_scores = (
        bundle.channel_reliance.argmax(),
        printer.predict(x).anomaly_score,
    )
    centered_signal = x[:, critical_channel] - x[:, critical_channel].mean(1, keepdims=True)
    x[22:, critical_channel] += 0.8 * centered_signal[22:]
    assert np.median(printer.predict(x).anomaly_score[22:] - clean_scores[22:]) > 0
    assert "adversarial" not in printer.get_hazard_findings(printer.predict(x))


def test_tampering_model_inverted_polarity_gains_no_correlation():
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(140, 1, 64)) + rng.normal(0, 0.3, (140, 3, 64))).astype("f4")
    x[:, 2] = rng.normal(size=(140, 64))
    model, test_windows, failed_mask = (
        TamperingModel.fit(x[:100], x[:100], np.zeros(100, int)),
        x[100:],
        np.zeros(3, bool),
    )
    test_windows[:, 0] *= -1
    assert not model.measure_coherence_excess(test_windows, failed_mask).any()
    test_windows[:, 2] += test_windows[:, 1]
    assert model.measure_coherence_excess(test_windows, failed_mask)[2]


def test_tampering_model_tilt_detects_rotation_but_not_bias():
    rng, failed_mask = np.random.default_rng(0), np.zeros(3, bool)
    x = (rng.normal(0, 2, (140, 3, 64)) + np.array([[0], [0], [9.81]])).astype("f4")
    model, test_windows = TamperingModel.fit(x[:100], x[:100], np.zeros(100, int)), x[100:]
    axes, degrees = model.measure_tilt(
        apply_tilt(test_windows, np.array([1, 0, 0]), 15), failed_mask
    )
    assert axes.all()
    assert degrees == pytest.approx(15, abs=1)
    assert model.measure_tilt(test_windows, failed_mask) is None
    assert model.measure_tilt(test_windows + np.float32([[2], [0], [2]]), failed_mask) is None


@pytest.mark.parametrize("kind", sorted(ATTACK_KINDS))
@pytest.mark.parametrize("level", [1, 2])
def test_inject_data_hazard_attack_has_verified_effect(printer, kind, level):
    task_generator, active_hazard, rng = (
        TaskGenerator(printer.bundle, printer.data),
        ActiveHazard("e"),
        np.random.default_rng(0),
    )
    applied = inject_data_hazard(task_generator, HazardSpec(kind, level), active_hazard, rng)
    batch = task_generator.sample_batch(rng, [each for _, each in active_hazard.data_hazards])
    assert applied.verify_effect()
    assert applied.injection.layer == "data"
    assert 1 <= (batch.windows != batch.standby_windows).any((0, 2)).sum() <= 3


def test_inject_data_hazard_attack_on_single_class_has_no_effect(simulated_machines):
    task_generator = TaskGenerator(simulated_machines["hum"].bundle, simulated_machines["hum"].data)
    assert not inject_data_hazard(
        task_generator, HazardSpec("adversarial", 2), ActiveHazard("e"), np.random.default_rng(0)
    ).verify_effect()
