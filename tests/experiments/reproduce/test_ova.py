from unittest import mock

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

from experiments.reproduce.ova import decision_boundaries, defence_comparison, networks, projections
from experiments.reproduce.ova.baselines import BoostedTreesClassifier, SvmClassifier
from experiments.reproduce.ova.datasets import TabularSplit, load_datasets
from experiments.reproduce.ova.paper_experiments import analyze_dataset
from experiments.reproduce.ova.residual_detector import RegressionResidualDetector
from experiments.reproduce.ova.threats import DISTORTION, UNCLIPPED_DISTORTION
from experiments.reproduce.ova.trials import HARDENED, PLAIN, DefenceTrial, run_trial
from experiments.reproduce.ova.verification import (
    find_vulnerable_network_rows,
    find_vulnerable_tree_rows,
)
from pipelines.adversarial.gradient_attacks import PerturbationBounds
from pipelines.adversarial.robust_mlp import build_mlp
from pipelines.data.dataset import Dataset, ReadOptions


@pytest.fixture(scope="module")
def split():
    """Three simulated classes in four variables, of which the last two are highly correlated."""
    rng = np.random.default_rng(0)
    y = np.arange(300) % 3
    x = rng.standard_normal((300, 4, 1)) + 2.5 * np.eye(3, 4)[y][..., None]
    x[:, 3] = x[:, 2] + 0.2 * x[:, 3]
    data = Dataset(x.astype("f4"), tuple("abcd"), ReadOptions(), "toy", y, ("p", "q", "r"))
    return TabularSplit.from_shuffled_rows("toy", data, 0)


def search_fine_grid(model, x, y, low, high):
    is_vulnerable = np.zeros(len(x), bool)
    for variable in range(x.shape[1]):
        candidates = np.repeat(x[None], 400, 0)
        candidates[:, :, variable] = np.linspace(low[:, variable], high[:, variable], 400)
        is_vulnerable |= (
            model(candidates.reshape(-1, *x.shape[1:])).argmax(1).reshape(400, -1) != y
        ).any(0)
    return is_vulnerable


@pytest.mark.parametrize(
    ("fit", "find_vulnerable"),
    [
        (networks.train_mlp, find_vulnerable_network_rows),
        (BoostedTreesClassifier, find_vulnerable_tree_rows),
    ],
)
def test_exhaustive_search_trained_model_matches_fine_grid(
    split: TabularSplit, fit, find_vulnerable
):
    model = fit(split, 0)
    x, y = split.sample_attack_rows(split.find_correct_rows(model), None, 0)
    bounds = UNCLIPPED_DISTORTION.apply_offset(x, -0.3), UNCLIPPED_DISTORTION.apply_offset(x, 0.3)
    is_vulnerable = find_vulnerable(model, x, y, *bounds)
    assert 0.1 < is_vulnerable.mean() < 0.9
    assert np.array_equal(is_vulnerable, search_fine_grid(model, x, y, *bounds))


def test_exhaustive_search_narrow_region_finds_what_grid_misses():
    module = build_mlp(1, 2).requires_grad_(False)
    _, first, _, second, _, last = module
    for parameter in module.parameters():
        parameter.zero_()
    first.weight[:3], first.bias[:3] = 1, -(0.3 + 1e-4 * torch.tensor([-1.0, 0, 1]))
    second.weight[0, :3] = 1e4 * torch.tensor([1.0, -2, 1])  # A spike of height 1, at 0.3.
    last.weight[1, 0], last.bias[0] = 1, 0.5
    network = networks.StandardizedMlp(module, torch.zeros(1, 1), torch.ones(1, 1))
    x, y = np.zeros((2, 1, 1), np.float32), np.zeros(2, int)
    high = np.float32([1, 0.29]).reshape(x.shape)
    assert not search_fine_grid(network, x, y, x, high).any()
    assert find_vulnerable_network_rows(network, x, y, x, high).tolist() == [True, False]


def test_residual_detector_beyond_unflagged_range_flags_row(split: TabularSplit):
    detector = RegressionResidualDetector(split.train_x)
    x = split.test_x[~detector.flag_rows(split.test_x)]
    for bound in detector.compute_unflagged_range(x):
        for fraction, is_flagged in ((0.99, False), (1.01, True)):
            perturbed = x.copy()
            perturbed[:, 3] += fraction * (bound - x)[:, 3]
            assert (detector.flag_rows(perturbed) == is_flagged).all()


def test_svm_classifier_decision_values_match_scikit_learn(split: TabularSplit):
    svm = SvmClassifier(split)
    expected = svm.estimator.decision_function(split.test_x[..., 0])
    assert svm.compute_decision_values(split.test_x).numpy() == pytest.approx(expected, abs=1e-3)


def test_distortion_relative_offset_is_clipped_only_if_configured():
    x = np.float32([0, 0.5, 0.9, 1.5])
    assert DISTORTION.apply_offset(x, 0.2) == pytest.approx([0, 0.6, 1, 1.5])
    assert UNCLIPPED_DISTORTION.apply_offset(x, 0.2) == pytest.approx([0, 0.6, 1.08, 1.8])


def test_rank_variables_linear_projection_returns_least_visible_first(split: TabularSplit):
    projection = projections.Projection2d(
        "scaled", lambda rows: rows @ torch.tensor([[3.0, 0], [0, 0], [0, 2], [1, 0]])
    )
    assert projection.rank_variables(split.test_x).tolist() == [1, 3, 2, 0]


def test_top_k_attack_default_fraction_perturbs_half_of_class_variable_pairs(split: TabularSplit):
    network, x, y = (
        networks.train_mlp(split, 0),
        *map(torch.tensor, (split.train_x, split.train_y)),
    )
    perturbed = networks.TopKAttack(x, y, torch.ones(4, 1))(
        network.compute_logits, x, y, PerturbationBounds(0.1)
    )
    assert (networks.compute_class_means((perturbed != x).float(), y, 3) > 0).sum() == 6


def test_gradient_surface_linear_model_matches_analytic_gradient(split: TabularSplit):
    """With logits of (0, 4a, 0), the first class's loss has the slope 4 P(second) along a."""
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 3, bias=False))
    module[1].weight.data = torch.zeros(3, 4)
    module[1].weight.data[1, 0] = 4
    network = networks.StandardizedMlp(module, torch.zeros(4, 1), torch.ones(4, 1))
    axes = Figure().add_subplot(projection="3d")
    with mock.patch.object(axes, "plot_surface", wraps=axes.plot_surface) as plot_surface:
        decision_boundaries._FeaturePlane(split, 0, 0, 1).draw_gradient_surface(axes, network, 0)
    x_grid, _, height = plot_surface.call_args.args
    assert height == pytest.approx(4 / (1 + 2 * np.exp(-4 * x_grid)), abs=1e-4)


def test_analyze_dataset_larger_distortion_raises_success_rate(split: TabularSplit):
    rows = {row.name: row.ours for row in analyze_dataset(True, 0, split).rows}
    for model in ("dnn", "svm", "knn"):
        assert rows[f"success/toy/{model}/2"] < rows[f"success/toy/{model}/50"]


def test_hardening_steel_plates_halves_success_rate(public_data):
    specs = defence_comparison.list_trials(*load_datasets(), quick=True, first_seed=0)
    assert sum(trial.defence == HARDENED for trial in specs) == 2 * defence_comparison.SEED_COUNT
    steel = next(trial.split for trial in specs if trial.split.name == "steel-plates")
    plain, hardened = (run_trial(DefenceTrial(steel, name, 0, None)) for name in (PLAIN, HARDENED))
    assert hardened.bounded_success < min(plain.bounded_success / 2, 0.15)
    assert hardened.accuracy > plain.accuracy - 0.02
