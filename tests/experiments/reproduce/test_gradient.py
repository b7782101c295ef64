"""Compares our gradient attacks with the Adversarial Robustness Toolbox's (ART) on one model."""

import os
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from pipelines.adversarial.adversarial_training import (
    AdversarialTrainingConfig,
    iter_shuffled_batches,
    train_module,
)
from pipelines.adversarial.gradient_attacks import (
    PerturbationBounds,
    run_bim,
    run_carlini_wagner,
    run_fgsm,
    run_pgd,
    run_spgd,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning:art.*"),
    pytest.mark.usefixtures("single_thread"),
]

BOUNDS = PerturbationBounds(0.03, 0.0, 1.0)


def run_seeded_pgd(*args, **options):
    return run_pgd(*args, **options, generator=torch.Generator().manual_seed(0))


def make_tones(count, seed):
    """Return (x, y): three frequencies in noise, at amplitudes that vary their robustness."""
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=count)
    phase = (0.5 + 0.5 * y[:, None]) * np.arange(48) + rng.uniform(0, 7, (count, 1))
    x = rng.uniform(0.04, 0.16, (count, 1)) * np.sin(phase) + rng.normal(0.5, 0.02, phase.shape)
    return torch.tensor(x[:, None], dtype=torch.float32), torch.tensor(y)


def build_network():
    return nn.Sequential(
        *(nn.BatchNorm1d(1), nn.Conv1d(1, 8, 7, 2), nn.ReLU(), nn.Conv1d(8, 8, 5, 2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(72, 3)),
    )


def compute_accuracy(model, x, y):
    return float((model(torch.as_tensor(x)).argmax(1) == y).float().mean())


@pytest.fixture(scope="module")
def model():
    return train_module(
        build_network,
        iter_shuffled_batches(*make_tones(600, 0)),
        AdversarialTrainingConfig(200, 0.01),
        0,
    )


@pytest.fixture(scope="module")
def toolbox(model, tmp_path_factory):
    """Return a function that runs an ART attack by name. ART writes to HOME on import."""
    with mock.patch.dict(os.environ, HOME=str(tmp_path_factory.mktemp("home"))):
        from art.attacks import evasion
        from art.estimators.classification import PyTorchClassifier
    wrapped = PyTorchClassifier(model, nn.CrossEntropyLoss(), (1, 48), 3, clip_values=(0, 1))

    def attack(name, x, y, **options):
        np.random.seed(0)  # noqa: NPY002 - its random starts come from the global generator.
        art_attack = getattr(evasion, name)(wrapped, batch_size=len(x), **options)
        return torch.tensor(art_attack.generate(x.numpy(), np.eye(3)[y]))

    return attack


def build_art_options(steps, step, **extra_options):
    return {
        "eps": 0.03,
        "eps_step": 0.03 * step,
        "max_iter": steps,
        "verbose": False,
        **extra_options,
    }


@pytest.mark.parametrize(
    ("our_attack", "name", "options"),
    [
        (run_fgsm, "FastGradientMethod", {"eps": 0.03}),
        (run_bim, "BasicIterativeMethod", build_art_options(10, 1 / 4)),
        (run_spgd, "BasicIterativeMethod", build_art_options(20, 1 / 9)),
        (
            run_seeded_pgd,
            "ProjectedGradientDescent",
            build_art_options(100, 1 / 9, num_random_init=5),
        ),
    ],
)
def test_bounded_attack_same_settings_is_as_strong_as_art(
    model, toolbox, our_attack, name, options
):
    x, y = make_tones(150, 1)
    art_result = compute_accuracy(model, toolbox(name, x, y, **options), y)
    assert 0.1 < art_result < compute_accuracy(model, x, y) - 0.2, (
        "ART's attack must succeed on some examples and fail on others"
    )
    assert compute_accuracy(model, our_attack(model, x, y, BOUNDS), y) <= art_result


def test_carlini_wagner_matches_art_success_with_no_larger_perturbation(model, toolbox):
    x, y = make_tones(40, 2)
    art_result = toolbox("CarliniL2Method", x, y, max_iter=20, initial_const=0.1, verbose=False)
    our_result = run_carlini_wagner(model, x, y, PerturbationBounds(0.3, 0.0, 1.0))
    misclassified = model(art_result).argmax(1) != y
    assert misclassified.float().mean() > 0.5
    assert compute_accuracy(model, our_result, y) == 0
    our_norm, art_norm = (
        (z - x)[misclassified].flatten(1).norm(dim=1).mean() for z in (our_result, art_result)
    )
    assert our_norm <= art_norm


def test_attack_scaled_logits_is_as_effective(model):
    x, y = make_tones(150, 1)
    baseline_accuracy = compute_accuracy(model, run_seeded_pgd(model, x, y, BOUNDS, 20, 1), y)
    for attack in (run_bim, run_spgd, partial(run_seeded_pgd, step_count=20, restart_count=1)):
        attacked = attack(lambda z: 1000 * model(z), x, y, BOUNDS)
        assert compute_accuracy(model, attacked, y) <= baseline_accuracy + 0.03


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    st.sampled_from(
        [
            run_fgsm,
            run_bim,
            run_spgd,
            partial(run_seeded_pgd, step_count=5),
            partial(run_carlini_wagner, step_count=8),
        ]
    ),
    st.floats(0.001, 0.5),
    st.integers(0, 99),
)
def test_attack_random_bounds_stays_within_bounds(model, attack, epsilon, seed):
    x, y = make_tones(6, seed)
    original, max_delta = x.clone(), epsilon * (torch.arange(48) % 3 > 0)
    with torch.no_grad():
        attacked = attack(model, x, y, PerturbationBounds(max_delta, 0.45, 0.6))
    assert torch.equal(x, original)
    assert ((attacked - x).abs() <= max_delta + 1e-6).all()
    assert ((attacked >= x.clamp(max=0.45)) & (attacked <= x.clamp(min=0.6))).all()


def test_joint_training_white_box_attack_improves_accuracy(model):
    threat = partial(run_spgd, step_count=3, step_size=0.5), BOUNDS
    hardened = train_module(
        build_network,
        iter_shuffled_batches(*make_tones(600, 0)),
        AdversarialTrainingConfig(200, 0.01),
        0,
        threat,
    )
    x, y = make_tones(300, 3)
    plain_accuracy, hardened_accuracy = (
        compute_accuracy(candidate, run_seeded_pgd(candidate, x, y, BOUNDS, 30, 2), y)
        for candidate in (model, hardened)
    )
    assert hardened_accuracy > plain_accuracy + 0.05
    assert compute_accuracy(hardened, x, y) > 0.95
