"""Tests the `fogward_plant` fixture from a separate pytest run in a user's directory."""

import re
import subprocess
import sys

USER_TEST_SOURCE = """
import pipelines
import pytest
from fogward import PlantError


@pytest.fixture
def plant(fogward_shared_plant):
    return fogward_shared_plant(bundle="bundle", data="holdout.npz")


def test_plant_with_hazards_recovers(plant):
    assert pipelines.IS_USER_PACKAGE
    baseline = plant.run(tasks=3)
    assert (baseline.tasks, baseline.incidents, baseline.coverage) == (3, [], 1)

    with plant.hazard("sensor_failure", level=1):
        outcome = plant.run(tasks=5)
    assert outcome.silent_errors < 0.05
    assert outcome.marked == 1
    assert "sensor_failure" in outcome.incidents[0].diagnosed_kinds

    with plant.hazard("node_failure", level=2), plant.hazard("singular_pipeline"):
        outcome = plant.run(tasks=5)
    assert outcome.lost_tasks == 0
    assert [incident.outcome for incident in outcome.incidents] == ["recovered", "absorbed"]
    outcome.assert_resilient(min_rr=0.8)
    with pytest.raises(pytest.fail.Exception, match="FD is"):
        outcome.assert_resilient(max_fd=0.001)

    with plant.hazard("link_failure", how="latency", strength=0.05):
        (incident,) = plant.run(tasks=1).incidents
    assert incident.modes == ["latency"]
    with pytest.raises(PlantError, match="needs `how`"), plant.hazard("node_failure", strength=2):
        pass

    with pytest.raises(PlantError, match="Did you mean shift"), plant.hazard("shfit"):
        pass
    assert plant.run(tasks=2).marked == 0


def test_shared_plant_takes_strength_channel_and_duration(plant):
    assert plant.folder.name == "fogward0"
    with plant.hazard("gaps", strength=1, channels="sheath_flow", duration_tasks=2):
        outcome = plant.run(tasks=2)
        assert plant.run(tasks=1).incidents == []
    assert outcome.marked == 1
    assert "sheath_flow" in outcome.incidents[0].diagnosis
    with pytest.raises(PlantError, match="0.02 to 5"), plant.hazard("noise", strength=9):
        pass


def test_plant_without_mitigation_fails_assertion(fogward_plant):
    plant = fogward_plant(bundle="bundle", data="holdout.npz", policy="none")
    with plant.hazard("singular_pipeline", level=2):
        plant.run(tasks=3).assert_resilient()


def test_plant_with_missing_bundle_raises(fogward_plant):
    with pytest.raises(PlantError, match="not a bundle"):
        fogward_plant(bundle="absent")
"""


def test_fixture_with_user_pipelines_package_runs(user_directory):
    (user_directory / "test_user.py").write_text(USER_TEST_SOURCE)
    command = [sys.executable, "-m", "pytest", "-q", "-rf", "test_user.py"]
    stdout = subprocess.run(
        command, cwd=user_directory, capture_output=True, text=True, check=False
    ).stdout
    assert re.findall(r"FAILED test_user.py::(\w+)", stdout) == [
        "test_plant_without_mitigation_fails_assertion"
    ], stdout
    assert "did not recover from singular_pipeline" in stdout
    assert "3 passed" in stdout
