import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipelines.errors import InputError
from pipelines.hazards.data_hazards import NoiseHazard, SensorFailureHazard, ShiftHazard
from pipelines.hazards.imbalance import draw_batch
from pipelines.hazards.singular_pipeline import SingularPipeline


def generate_signals(channels=10, steps=50, count=40, seed=0):
    rng = np.random.default_rng(seed)
    sd, mean = rng.uniform(0.1, 5, channels), rng.uniform(-9, 9, channels)
    x = mean[:, None] + sd[:, None] * rng.normal(size=(count, channels, steps))
    return x.astype(np.float32), sd, mean, rng


@pytest.mark.parametrize(
    ("channels", "level", "failed_count"),
    [(10, 1, 1), (10, 2, 2), (8, 2, 2), (1, 1, 1), (52, 2, 10)],
)
def test_sensor_failure_changes_only_selected_channels(channels, level, failed_count):
    x, sd, mean, rng = generate_signals(channels)
    hazard = SensorFailureHazard.draw(level, sd, mean, rng)
    changed = np.flatnonzero((hazard(x, rng) != x).any((0, 2)))
    assert len(changed) == failed_count
    assert tuple(changed) == hazard.channels


@given(seed=st.integers(0, 999), shape=st.sampled_from(["stuck", "ramp"]))
def test_sensor_failure_magnitude_is_bounded_and_stable_across_tasks(seed, shape):
    x, sd, mean, rng = generate_signals(seed=seed)
    hazard = SensorFailureHazard.draw(1, sd, mean, rng, channels=[3], shape=shape)
    z_scores = (hazard(x, rng)[:, 3] - mean[3]) / sd[3]
    assert np.abs(z_scores[:, 0]).max() <= 2.001
    rise = np.ptp(z_scores, axis=1)
    assert (rise == 0).all() if shape == "stuck" else ((rise > 0.999) & (rise < 3.001)).all()
    assert np.array_equal(hazard(x, rng)[:, 3], hazard(x + 1, rng)[:, 3])


def test_noise_has_10_db_snr_per_channel():
    x, sd, mean, rng = generate_signals(count=400)
    noisy = NoiseHazard.draw(2, sd, mean, rng)(x, rng)
    assert noisy.dtype == np.float32
    assert 20 * np.log10(sd / (noisy - x).std((0, 2))) == pytest.approx(10, abs=0.2)


def test_noise_invalid_level_raises():
    _, sd, mean, rng = generate_signals()
    with pytest.raises(InputError, match="noise has no level 1: choose 2"):
        NoiseHazard.draw(1, sd, mean, rng)


@pytest.mark.parametrize(("level", "offset_sd"), [(1, 0.5), (2, 1.5)])
def test_shift_offsets_half_of_windows_equally(level, offset_sd):
    x, sd, mean, rng = generate_signals(channels=2000, steps=2)
    shifted = (ShiftHazard.draw(level, sd, mean, rng)(x, rng) - x)[..., 0] / sd
    offsets = shifted[shifted.any(1)]
    assert len(offsets) == 20
    assert np.ptp(offsets, axis=0).max() < 1e-3
    assert offsets[0].std() == pytest.approx(offset_sd, rel=0.06)


@pytest.mark.parametrize("distance", [0.0, 0.7, 3.0, 12.0])
def test_shift_kl_divergence_matches_monte_carlo_estimate(distance):
    rng = np.random.default_rng(0)
    x = rng.normal(size=400_000) + distance * (np.arange(400_000) % 2)
    original, shifted = np.exp(-(x**2) / 2), np.exp(-((x - distance) ** 2) / 2)
    sampled = np.log((original + shifted) / 2 / original).mean()
    assert ShiftHazard(np.zeros(1), distance).kl_divergence == pytest.approx(
        sampled, rel=0.02, abs=1e-3
    )


@pytest.mark.parametrize(("level", "fault_count"), [(0, 16), (1, 10), (2, 4)])
@pytest.mark.parametrize("healthy", [1, None])
def test_draw_batch_fault_count_matches_level(level, fault_count, healthy):
    y = np.repeat([0, 1, 2], [9, 50, 9])
    batch = draw_batch(y, healthy, level, 40, np.random.default_rng(0))
    assert (y[batch] != 1).sum() == fault_count
    assert len(set(batch)) == 40


@pytest.mark.parametrize("label", [0, 1])
def test_draw_batch_single_class_fills_batch(label):
    batch = draw_batch(np.full(7, label), 0, 2, 40, np.random.default_rng(0))
    assert len(batch) == 40
    assert set(batch) == set(range(7))


def test_singular_pipeline_runs_twice_and_returns_constant():
    calls = []

    def pipeline(windows):
        calls.append(len(windows))
        return np.random.default_rng(0).dirichlet([1, 1, 1], len(windows))

    assert SingularPipeline(pipeline, 2)(generate_signals()[0]).tolist() == [[0, 0, 1]] * 40
    assert calls == [40, 40]
