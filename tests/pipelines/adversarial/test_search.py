import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipelines.adversarial.gradient_attacks import PerturbationBounds, run_pgd
from pipelines.adversarial.multi_channel_attack import rank_channels_by_margin, run_greedy_attack
from pipelines.adversarial.robust_mlp import build_mlp, train_robust_mlp
from pipelines.adversarial.single_channel_attack import GridSearchAttack, build_wrong_class_mask
from pipelines.adversarial.waveform_threat import WaveformThreat
from pipelines.arrays import UNKNOWN_CLASS

ZEROS, HEALTHY = np.zeros((1, 3, 1), np.float32), np.zeros(1, int)
WRONG_CLASS_MASK, OFFSET_THREAT = build_wrong_class_mask(HEALTHY, 2), WaveformThreat(np.ones(3), 1)


def build_linear_model(*weights):
    """Return a model that predicts class 1 where the weighted sum exceeds 1."""

    def model(x):
        probability = 1 / (1 + np.exp(1 - x[..., 0] @ np.array(weights)))
        return np.column_stack([1 - probability, probability])

    return model


@given(st.floats(0.6, 50), st.sampled_from([1, -1]))
def test_minimal_perturbation_equals_distance_to_boundary(weight, sign):
    grid = GridSearchAttack.run_grid(
        build_linear_model(0, sign * weight, 0.1), OFFSET_THREAT, ZEROS, [0.5, 1, 2]
    )
    minimal = grid.find_minimal_perturbations(WRONG_CLASS_MASK, bisection_steps=10)
    assert minimal.size[0] == pytest.approx([np.inf, 1 / weight, np.inf], abs=2e-3)
    assert OFFSET_THREAT.directions[minimal.direction[0, 1]] == ("raise" if sign > 0 else "lower")
    assert minimal.predicted_class[0].tolist() == [UNKNOWN_CLASS, 1, UNKNOWN_CLASS]


def test_bisection_finds_size_between_boundary_and_guard_limit():
    model = build_linear_model(1 / 0.6, 1 / 0.8, 0)

    def predict_guarded(perturbations):
        x = perturbations.apply_to_windows(OFFSET_THREAT, ZEROS)
        return np.where(np.abs(x).max((1, 2)) > 0.7, UNKNOWN_CLASS, model(x).argmax(1))

    grid = GridSearchAttack.run_grid(model, OFFSET_THREAT, ZEROS, [0.5, 1])
    assert np.isinf(grid.find_minimal_perturbations(WRONG_CLASS_MASK, predict_guarded).size).all()
    minimal = grid.find_minimal_perturbations(WRONG_CLASS_MASK, predict_guarded, bisection_steps=6)
    assert minimal.size[0] == pytest.approx([0.6, np.inf, np.inf], abs=0.01)


def test_search_flagged_direction_falls_back_to_larger_perturbation():
    def model(x):
        return np.eye(2)[((x[:, 0, 0] > 0.6) | (x[:, 0, 0] < -0.9)).astype(int)]

    minimal = GridSearchAttack.run_grid(
        model, OFFSET_THREAT, ZEROS, [1]
    ).find_minimal_perturbations(
        WRONG_CLASS_MASK,
        lambda perturbations: np.where(perturbations.direction == 0, UNKNOWN_CLASS, 1),
        bisection_steps=8,
    )
    assert minimal.size[0, 0] == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize(("order", "expected_channel"), [([0, 1, 2], 1), ([2, 0, 1], 2)])
def test_select_first_successful_follows_channel_order(order, expected_channel):
    minimal = GridSearchAttack.run_grid(
        build_linear_model(0, 2, 2), OFFSET_THREAT, ZEROS, [1]
    ).find_minimal_perturbations(WRONG_CLASS_MASK)
    assert minimal.select_first_successful(np.array(order)).channel.tolist() == [expected_channel]


@given(st.sampled_from([1, 3, 4, 17, 600]), st.floats(0, 8), st.integers(0, 99))
def test_waveform_threat_stays_within_size_and_preserves_nan(step_count, size, seed):
    threat, rng = WaveformThreat(np.array([2.0]), step_count), np.random.default_rng(seed)
    count = len(threat.directions)
    x = rng.normal(5, 3, (count, step_count)).astype(np.float32)
    x[rng.random(x.shape) < 0.1 * (seed % 2)] = np.nan
    perturbed = threat(x, np.zeros(count, int), np.arange(count), np.full(count, size))
    assert np.array_equal(np.isnan(perturbed), np.isnan(x))
    assert np.nan_to_num(np.abs(perturbed - x)).max() <= 2 * size + 1e-4


def test_rank_channels_selects_largest_weights():
    assert rank_channels_by_margin(
        build_linear_model(0.1, -3, 2), OFFSET_THREAT, ZEROS, HEALTHY, 0.1, 2
    ).tolist() == [1, 2]


def build_predictor(module):
    return lambda x: module(torch.tensor(x)).softmax(1).detach().numpy()


def test_greedy_attack_success_rate_is_close_to_pgd():
    torch.manual_seed(0)
    module, x, size = build_mlp(12, 3).eval(), 4 * torch.randn(200, 12, 1), 0.4
    model, y, sd = build_predictor(module), module(x).argmax(1), np.ones(12)
    pgd_examples = run_pgd(
        module, x, y, PerturbationBounds(size), 30, 2, generator=torch.Generator().manual_seed(0)
    )
    attack_arguments = model, WaveformThreat(sd, 1), x.numpy(), y.numpy(), np.arange(12), size, sd
    perturbed, success_mask = run_greedy_attack(
        *attack_arguments, lambda _, windows: model(windows).argmax(1), 6
    )
    assert np.abs(perturbed - x.numpy()).max() <= size + 1e-5
    assert np.array_equal(success_mask, model(perturbed).argmax(1) != y.numpy())
    assert 0.2 < 0.85 * (module(pgd_examples).argmax(1) != y).float().mean() < success_mask.mean()


def test_robust_mlp_relies_on_channel_with_larger_margin():
    rng = np.random.default_rng(0)
    y = np.arange(1200) % 2
    x = (rng.normal(0, [0.01, 0.3], (1200, 2)) + np.outer(2 * y - 1, [0.2, 1]))[..., None]
    x = x.astype(np.float32)
    feature_deltas = np.broadcast_to(np.float32([[0.45], [-0.45]]), (600, 2, 2, 1)).copy()
    model = build_predictor(train_robust_mlp(x[:600], y[:600], feature_deltas, np.zeros(2), 150, 0))
    grid = GridSearchAttack.run_grid(model, WaveformThreat(np.ones(2), 1), x[600:], [0.1, 0.2, 0.3])
    assert np.mean(model(x[600:]).argmax(1) == y[600:]) > 0.98
    assert (
        np.isfinite(grid.find_minimal_perturbations(build_wrong_class_mask(y[600:], 2)).size)
        .any(1)
        .mean()
        < 0.03
    )
