"""Checks the hazards that alter a model's output, and the limits that a node enforces itself."""

import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fognode.hazards.active_hazards import ActiveHazards
from fognode.hazards.supervised_agent import NodeHazardInjector
from fognode.wire.v1 import fogward_pb2 as pb
from pipelines.bundle import Bundle
from pipelines.guard.guard import Guard
from pipelines.hazards.corrupt_output import CorruptOutputPipeline
from pipelines.hazards.singular_pipeline import build_singular_pipeline
from pipelines.kinds import Mode

WINDOWS = np.zeros((200, 1, 1), np.float32)


@given(st.integers(2, 9), st.integers(0, 2**32))
def test_failing_model_returns_valid_probabilities_for_wrong_classes(class_count, seed):
    rng = np.random.default_rng(seed)
    original = rng.dirichlet(np.ones(class_count), len(WINDOWS)).astype(np.float32)
    inverted, random, nan = (
        build_singular_pipeline(lambda _: original, mode, 0, rng)(WINDOWS)
        for mode in (Mode.INVERTED, Mode.RANDOM, Mode.NAN)
    )
    corrupted, halved = (
        CorruptOutputPipeline(lambda _: original, strength)(WINDOWS) for strength in (1, 0.5)
    )
    for output in (inverted, random, corrupted, halved):
        assert (output.shape, output.dtype, output.min() >= 0) == (original.shape, np.float32, True)
        np.testing.assert_allclose(output.sum(1), 1, atol=1e-5)
    assert (inverted.argmax(1) == original.argmin(1)).all()
    assert (inverted.max(1) == original.max(1)).all()
    assert (corrupted.argmax(1) != original.argmax(1)).all()
    np.testing.assert_allclose(halved, (original + corrupted) / 2, atol=1e-6)
    assert (random.argmax(1) == original.argmax(1)).mean() < 1 / class_count + 0.2
    assert np.isnan(nan).all()


def test_corrupt_output_alters_every_model_of_every_machine_until_its_lease_ends():
    guard = Guard(Bundle.open(Path(__file__).parents[2] / "formats/samples/1/bundle"))
    windows, now = guard.bundle.reference.x[:10], [0.0]
    expected = guard.bundle.bare(windows), guard.bundle.fallback(windows)
    hazards = ActiveHazards(lambda: now[0])
    hazards.start_lease(pb.Hazard(effect=pb.Hazard.CORRUPT_OUTPUT, lease_s=10))
    bundle = hazards.wrap_guard(hazards.get_active_hazards("any"), guard).bundle
    np.testing.assert_allclose(bundle.bare(windows), np.roll(expected[0], 1, 1))
    np.testing.assert_allclose(bundle.fallback(windows), np.roll(expected[1], 1, 1))
    np.testing.assert_array_equal(guard.bundle.fallback(windows), expected[1])
    now[0] = 10
    assert hazards.wrap_guard(hazards.get_active_hazards("any"), guard) is guard


def test_throttle_simulates_temperature_and_alters_no_result(capsys):
    injector = NodeHazardInjector(None)
    injector.apply_hazard(pb.Hazard(effect=pb.Hazard.THROTTLE, lease_s=600))
    assert capsys.readouterr().out == "THROTTLE 600.0 10\n"
    assert injector.active_hazards.get_simulated_temperature_c() == 90
    assert not injector.active_hazards.get_active_hazards("press")
    injector.clear_hazards()
    assert "THROTTLE 0.0 " in capsys.readouterr().out
    assert injector.active_hazards.get_simulated_temperature_c() is None


@pytest.mark.parametrize(
    "fields",
    [
        {"effect": pb.Hazard.THROTTLE, "strength": 21},
        {"effect": pb.Hazard.THROTTLE, "strength": math.nan},
        {"effect": pb.Hazard.THROTTLE, "lease_s": 3601},
        {"effect": pb.Hazard.MEMORY_LEAK, "strength": -1},
        {"effect": pb.Hazard.CPU_EXHAUSTION, "strength": 1.5},
        {"effect": pb.Hazard.FREEZE, "strength": 2},
        {"effect": pb.Hazard.SINGULAR, "machines": ["press"], "mode": "kill"},
        {"effect": 99},
    ],
)
def test_agent_ignores_hazard_outside_its_limits(capsys, caplog, fields):
    injector = NodeHazardInjector(None)
    injector.apply_hazard(pb.Hazard(**{"lease_s": 1} | fields))
    assert "ignored a hazard" in caplog.text
    assert not capsys.readouterr().out
    assert not injector.active_hazards.get_active_hazards("press")
