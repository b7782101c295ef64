import json

import numpy as np
import pytest

from experiments.testbed.shadow_lease import hold_shadow_machines
from fognode.wire.errors import PlantError
from fogward import Client
from tests.waiting import wait_until


def prepare_campaign_command(deployment, tmp_path, factors):
    path = tmp_path / "campaign.yaml"
    settings = {
        "plant": str(deployment.plant_file),
        "seed": 1,
        "factors": factors,
        "tasks_per_scenario": 4,
    }
    path.write_text(json.dumps(settings | {"gates": [{"metric": "lost_tasks", "max": 0}]}))
    return "campaign", "run", path, "--out", tmp_path / "run"


def test_campaign_on_running_plant_opens_no_real_incident(
    deployment, history, batch, run_fogward, tmp_path
):
    real_incident_query = "SELECT count(*) FROM incidents WHERE NOT drill"
    real_incident_count = history.execute(real_incident_query).fetchone()
    factors = {"sensor_failure": [2], "singular_pipeline": [0, 1], "node_failure": [0, 1]}
    process = run_fogward(*prepare_campaign_command(deployment, tmp_path, factors))
    assert process.returncode == 0, process.stdout + process.stderr
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert {incident["layer"] for incident in summary["incidents"]} >= {"data", "cyber-physical"}
    scores = summary["policies"]
    assert scores["default"]["performance_lost"] < scores["none"]["performance_lost"]
    assert history.execute(real_incident_query).fetchone() == real_incident_count
    with Client.from_state(deployment.state_directory) as client:
        assert client.predict("press", batch.windows).drill is False


def test_releasing_shadows_closes_their_incidents_and_undoes_their_mitigations(
    deployment, history, batch
):
    def count_open_rows():
        return history.execute(
            "SELECT (SELECT count(*) FROM incidents WHERE closed_at IS NULL AND drill"
            " AND id LIKE 'press@default/%'), (SELECT count(*) FROM mitigations"
            " WHERE undone_at IS NULL AND subject = 'press@default')"
        ).fetchone()

    corrupt_windows = batch.windows.copy()
    corrupt_windows[:, 0] = np.nan
    with hold_shadow_machines(deployment.client, ["default"], has_standby=True):
        for _ in range(3):
            assert deployment.client.submit_task("press@default", corrupt_windows).result().drill
        wait_until(lambda: all(count_open_rows()))
    wait_until(lambda: count_open_rows() == (0, 0))
    with pytest.raises(PlantError, match="unknown_machine"):
        deployment.client.submit_task("press@default", batch.windows).result()


def test_campaign_with_more_failures_than_nodes_is_rejected(deployment, run_fogward, tmp_path):
    process = run_fogward(
        *prepare_campaign_command(deployment, tmp_path, {"node_failure": [2], "link_failure": [1]})
    )
    assert (process.returncode, "lower the levels" in process.stderr) == (2, True)
