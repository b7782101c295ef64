"""Campaigns that are inconclusive or rejected. Successful campaigns are tested in tests/docs/."""

import json
from pathlib import Path

import numpy as np
import pytest

import fogward

NO_OP_HAZARD_SOURCE = """
class NoOpHazard:
    @classmethod
    def draw(cls, level, sd, mean, rng):
        return cls()

    def __call__(self, windows, rng):
        return windows
"""


@pytest.fixture(scope="module")
def run_campaign(run_fogward, user_directory):
    def run_campaign(campaign_yaml, run_name):
        (user_directory / f"{run_name}.yaml").write_text(campaign_yaml)
        return run_fogward(
            "campaign", "run", f"{run_name}.yaml", "--out", run_name, cwd=user_directory
        )

    (user_directory / "research.py").write_text(NO_OP_HAZARD_SOURCE)
    return run_campaign


def test_campaign_hazard_without_effect_is_inconclusive(run_campaign):
    process = run_campaign(
        "data: holdout.npz\nbundle: bundle\nfactors: {research:NoOpHazard: [1]}\n", "idle"
    )
    assert process.returncode == 3, process.stdout + process.stderr
    assert "0 of 1; not research:NoOpHazard" in process.stdout


def test_campaign_labels_unknown_to_bundle_are_listed_in_error(run_campaign, user_directory):
    with np.load(user_directory / "holdout.npz") as data:
        np.savez(user_directory / "coded.npz", x=data["x"], y=np.arange(len(data["x"])) % 2)
    process = run_campaign("data: coded.npz\nbundle: bundle\nfactors: {noise: [2]}\n", "coded")
    assert process.returncode == 2
    assert "'0', '1'" in process.stderr
    assert "'conforming'" in process.stderr


def test_run_campaign_returns_tables_and_fails_control_that_never_recovers(
    user_directory, monkeypatch
):
    monkeypatch.chdir(user_directory)
    config = {
        "data": "holdout.npz",
        "bundle": Path("bundle"),
        "factors": {"singular_pipeline": [2]},
        "how": {"singular_pipeline": "inverted"},
        "sweep": {"noise": np.array([0.02, 5])},
        "duration_tasks": {"noise": 2},
        "policies": ["default", "retry"],
        "gates": [{"metric": "fd", "stat": "median", "max": 100}],
    }
    result = fogward.run_campaign(config, "api")
    assert result.verdict == "fail", result.checks
    assert result.resilience.xs("pipeline", level="layer").recovered_fraction.to_dict() == {
        "default": 1,
        "retry": 0,
    }
    guarded_sweep = result.sweeps[result.sweeps.policy == "default"]
    assert set(guarded_sweep.critical_strength) == {5}
    assert set(result.incidents.tasks) == {2, 8}
    guarded = result.tasks[result.tasks.policy == "default"]
    assert (guarded.estimated_f1 - guarded.f1).abs().mean() < 0.06
    assert result.policies.silent_errors["default"] < result.policies.silent_errors["retry"] / 10
    assert (result.directory / "summary.md").read_text("utf-8").startswith("## Resilience: fail")
    with pytest.raises(fogward.PlantError, match="Did you mean noise"):
        fogward.run_campaign(config | {"sweep": {"nosie": "auto"}}, "other")


def test_dry_run_prints_design_and_writes_nothing(run_fogward, user_directory):
    path = user_directory / "plan.yaml"
    text = "data: holdout.npz\nbundle: bundle\nfactors: {shift: [0, 1, 2]}\nsweep: {hum: auto}\n"
    path.write_text(text)
    previous_paths = set(user_directory.iterdir())
    plan = json.loads(run_fogward("campaign", "run", path, "--dry-run", "--json").stdout)
    assert (plan["scenarios"], plan["tasks"]) == (3 + 7 * 5, 38 * 12 * 2)
    assert set(user_directory.iterdir()) == previous_paths
    path.write_text(text + "channels: {hum: sheath_flwo}\n")
    process = run_fogward("campaign", "run", path, "--dry-run")
    assert (process.returncode, "sheath_flow" in process.stderr) == (2, True)
