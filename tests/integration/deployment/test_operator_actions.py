"""An operator's commands on a real plant, through restarts of its gateway and of `serve`."""

import getpass
import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from experiments.testbed.launcher import LocalDeployment, stop_process
from fognode.window_store import LABELLED, NoStoredWindowsError, load_windows
from fognode.wire.errors import PlantError
from fogward.cli import app
from orchestrator.history.database import open_directory_history
from orchestrator.history.operator_actions import list_actions
from pipelines.bundle import Bundle
from pipelines.guard.fallback import is_critical
from tests.waiting import wait_until

BUNDLE = Bundle.open(Path(__file__).parents[2] / "formats/samples/1/bundle")
HEALTHY = BUNDLE.reference.x[BUNDLE.reference.y == BUNDLE.healthy][:40]
SENSOR_INDEX = int(is_critical(BUNDLE, np.eye(len(BUNDLE.channels), dtype=bool)).argmin())
SENSOR = BUNDLE.channels[SENSOR_INDEX]
DRIFTED = HEALTHY.copy()
DRIFTED[:, SENSOR_INDEX] += 20 * BUNDLE.reference.compute_channel_statistics()[0][SENSOR_INDEX]


class OperatedPlant(LocalDeployment):
    file_count = 0

    def run_command(self, *arguments):
        arguments = [*arguments, "--state", str(self.state_directory), "--json"]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        return json.loads(result.stdout)

    def write_machines(self, machines, **settings):
        settings = {"listen": "127.0.0.1:0", "machines": machines, **settings}
        self.plant_file.write_text(json.dumps(settings))

    def list_machines(self):
        return {machine.name: machine for machine in self.get_status().machines}

    def list_alarms(self):
        return {alarm["machine"]: alarm for alarm in self.run_command("status")["alarms"]}

    def write_windows(self, source_directory, windows):
        """Write a file that differs from all earlier ones, and so is not taken for a copy."""
        self.file_count += 1
        np.save(self.directory / "staged.npy", np.roll(windows, self.file_count, 0))
        path = self.directory / source_directory / f"{self.file_count:04}.npy"
        (self.directory / "staged.npy").rename(path)

    def predict(self, machine, windows):
        return self.client.submit_task(machine, windows, timeout_s=120).result()


@pytest.fixture(scope="module")
def plant(tmp_path_factory):
    directory = tmp_path_factory.mktemp("operated")
    shutil.copytree(BUNDLE.directory, directory / "bundle")
    manifest_path = shutil.copytree(BUNDLE.directory, directory / "distinct") / "bundle.json"
    manifest_path.write_text(manifest_path.read_text() + "\n")
    for name in ("local", "remote", "other"):
        (directory / name).mkdir()
    with OperatedPlant(directory, {"machines": {"press": {"bundle": "bundle"}}}) as plant:
        plant.start_agent("pi")
        plant.wait_until_ready("pi")
        yield plant


PRESS = {"press": {"bundle": "bundle"}}
PUMP = {"pump": {"bundle": "distinct", "source": {"folder": "remote", "agent": "pi"}}}


def test_reload_adds_changes_and_removes_machines_and_outlasts_the_gateway(plant):
    lathe = {"bundle": "bundle", "source": {"folder": "local"}}
    plant.predict("press", HEALTHY)
    started_at = plant.get_status().started_at
    plant.write_machines(PRESS | {"lathe": lathe}, retention={"days": 7})
    action = plant.run_command("reload")
    assert (action["added"], action["unapplied_keys"]) == (["lathe"], ["retention"])
    plant.write_windows("local", HEALTHY)
    wait_until(lambda: plant.list_machines()["lathe"].prediction_count)

    for bad_machine in ({"bundle": "absent"}, {"bundle": "bundle", "polcy": "none"}):
        for machines in ({"drill": bad_machine}, {"press": bad_machine}):
            plant.write_machines(machines)
            with pytest.raises(PlantError, match=r"nothing was reloaded: .*(absent|polcy)"):
                plant.run_command("reload")
    assert plant.list_machines().keys() == {"press", "lathe"}

    plant.write_machines(PRESS | {"lathe": lathe | {"source": {"folder": "other"}}})
    assert plant.run_command("reload")["changed"] == ["lathe"]
    plant.write_windows("other", DRIFTED)
    wait_until(lambda: "lathe" in plant.list_alarms())
    assert plant.get_status().started_at == started_at
    assert plant.list_machines()["press"].prediction_count

    plant.write_machines(PRESS | PUMP)
    plant.serve_process.send_signal(signal.SIGHUP)
    with open_directory_history(plant.state_directory) as database:
        wait_until(lambda: list_actions(database)[0].actor == "SIGHUP")
    assert "lathe" not in plant.list_alarms()
    plant.plant_file.write_text("machines: [")
    plant.find_actor_process("GatewayActor").kill()
    assert plant.predict("pump", HEALTHY).labels
    assert plant.list_machines().keys() == {"press", "pump"}
    with pytest.raises(PlantError, match="unknown_machine"):
        plant.predict("lathe", HEALTHY)
    plant.write_machines(PRESS | PUMP)
    assert "no machine changed" in plant.run_command("reload")["summary"]


def test_disabled_sensor_closes_alarms_and_actions_outlast_serve(plant):
    plant.write_machines(PRESS | PUMP)
    plant.run_command("reload")

    def send_windows():
        plant.write_windows("remote", DRIFTED)
        return plant.predict("press", DRIFTED)

    assert "unknown" in send_windows().labels
    alarms = wait_until(lambda: len(alarms := plant.list_alarms()) == 2 and alarms)
    assert {alarm["sensors"][0]["channel"] for alarm in alarms.values()} == {SENSOR}
    plant.run_command("alarm", "acknowledge", alarms["press"]["id"], "--note", "on my way")
    plant.run_command("alarm", "shelve", alarms["press"]["id"], "--for", "2h")
    plant.run_command("alarm", "close", alarms["pump"]["id"], "--true", "--label", "drift")
    for machine in alarms:
        plant.run_command("channel", "disable", machine, SENSOR.upper())

    def read_agent_labels():
        try:
            return set(load_windows(plant.directory / "pi", "pump", [LABELLED]).labels)
        except NoStoredWindowsError:
            return None

    assert "drift" in wait_until(read_agent_labels)
    stop_process(plant.serve_process)
    plant.start_serve()
    plant.wait_until_ready("pi")
    status = plant.run_command("status")
    (alarm,) = status["alarms"]
    assert (alarm["acknowledged"]["actor"], alarm["acknowledged"]["note"]) == (
        getpass.getuser(),
        "on my way",
    )
    assert alarm["shelved"]["shelved_until"] > status["at"]
    assert {(each["machine"], each["target"]) for each in status["disabled_channels"]} == {
        ("press", SENSOR),
        ("pump", SENSOR),
    }

    assert set(send_windows().labels) == {BUNDLE.manifest.healthy_class}
    wait_until(lambda: plant.list_machines()["pump"].prediction_count)
    assert plant.list_alarms() == {}
    plant.run_command("channel", "enable", "press", SENSOR)
    assert "unknown" in plant.predict("press", DRIFTED).labels
