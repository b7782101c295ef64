import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial.transform import Rotation

from pipelines.errors import InputError
from pipelines.hazards.tampering import INTERVENTIONS, TamperingHazard, apply_tilt

REVOLUTIONS_PER_SAMPLE = 1 / 32


def compute_perturbation(intervention, level=2):
    """Return the perturbation that `intervention` adds to noise, in units of the noise's SD."""
    rng = np.random.default_rng(0)
    x = rng.normal(10, 3, (60, 3, 512)).astype(np.float32)
    tampering = TamperingHazard.draw(
        level, np.full(3, 3.0), np.full(3, 10.0), rng, intervention, REVOLUTIONS_PER_SAMPLE
    )
    return (tampering(x, rng) - x) / 3


def find_shaft_orders(perturbation):
    """Return the multiples of the shaft speed that hold over 2% of the power of `perturbation`."""
    power = (np.abs(np.fft.rfft(perturbation)) ** 2).mean((0, 1))
    return (np.flatnonzero(power > 0.02 * power.sum()) / 512 / REVOLUTIONS_PER_SAMPLE).tolist()


def test_tilt_given_axis_and_angle_matches_scipy_rotation():
    x = np.random.default_rng(0).normal(size=(4, 3, 9)).astype(np.float32)
    expected = Rotation.from_rotvec(np.array([1, 2, 2]) * 5, degrees=True).as_matrix() @ x
    assert apply_tilt(x, np.array([1.0, 2, 2]), 15) == pytest.approx(expected, abs=1e-5)


def test_tampering_each_intervention_has_distinct_signature():
    assert find_shaft_orders(compute_perturbation("added_weight")) == [1]
    assert find_shaft_orders(compute_perturbation("eccentric_shaft")) == [2]
    assert find_shaft_orders(compute_perturbation("loose_foot")) == [0.5, 1, 2, 3, 4, 5]
    assert stats.kurtosis(compute_perturbation("loose_cap"), None) > 5
    assert (
        compute_perturbation("moved_sensor").std()
        > 1.5 * compute_perturbation("moved_sensor", 1).std()
        > 0
    )


@pytest.mark.parametrize("intervention", INTERVENTIONS[1:])
@pytest.mark.parametrize(("level", "size_sd"), [(1, 0.5), (2, 1.0)])
def test_tampering_each_level_has_documented_size(intervention, level, size_sd):
    assert compute_perturbation(intervention, level).std() == pytest.approx(size_sd, rel=0.06)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.sampled_from(INTERVENTIONS), st.integers(1, 6), st.integers(1, 20), st.integers(0, 99))
def test_tampering_any_shape_changes_only_selected_channels(intervention, channels, steps, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(40, channels, steps)).astype(np.float32)
    x[rng.random(x.shape) < 0.1] = np.nan
    original, sd = x.copy(), rng.choice([0.0, 1.0, 1.0], channels)
    tampering = TamperingHazard.draw(1, sd, np.zeros(channels), rng, intervention)
    tampered = tampering(x, rng)
    assert tampered.dtype == np.float32
    assert np.array_equal(x, original, equal_nan=True)
    assert np.array_equal(np.isnan(tampered), np.isnan(x))
    changed = np.flatnonzero(np.nan_to_num(tampered - x).any((0, 2)))
    assert changed.tolist() == tampering.channels.tolist()
    assert len(changed) == min(3, sd.sum())


def test_tampering_unknown_level_raises_input_error():
    with pytest.raises(InputError, match="choose 1 or 2"):
        TamperingHazard.draw(3, np.ones(1), np.zeros(1), np.random.default_rng(0))
