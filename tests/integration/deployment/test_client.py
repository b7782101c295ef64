"""The public `Client` against a real plant, and the incidents and alarms that its tasks cause."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from fognode.machine_alarms import ALARM_ADAPTER
from fognode.window_store import LABELLED, NoStoredWindowsError, load_windows
from fognode.wire.task_client import TaskClient
from fogward import Client, PlantError
from orchestrator.core.incidents import Topic
from orchestrator.history import reader
from tests.waiting import wait_until


@pytest.fixture
def client(deployment):
    with Client.from_state(deployment.state_directory) as client:
        yield client


def get_class_names(task_generator, classes):
    return [task_generator.bundle.classes[index] for index in classes]


def test_call_on_closed_client_raises_error(deployment):
    with TaskClient(deployment.state_directory) as client:
        pass
    with pytest.raises(PlantError, match="the client is closed"):
        client.get_plant_state()


def test_client_works_when_user_modules_shadow_package_names(deployment, batch, tmp_path):
    for package in ("pipelines", "experiments"):
        (tmp_path / f"{package}.py").write_text("raise SystemExit(3)")
    np.save(tmp_path / "x.npy", batch.windows)
    program = f"""
import numpy as np
from fogward import Client
with Client.from_state({str(deployment.state_directory)!r}) as client:
    future = client.submit("press", np.load("x.npy"), task_id="left-open")
print(future.result().node, future.result().status)
"""
    completed = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert completed.stdout == "pi-1 ok\n", completed.stderr


def test_predict_with_table_matches_columns_by_name(client, task_generator, batch):
    rows = batch.windows.transpose(0, 2, 1).reshape(-1, len(task_generator.bundle.channels))
    table = pd.DataFrame(rows, columns=[name.upper() for name in task_generator.bundle.channels])
    table = table.iloc[:, ::-1].assign(operator="A", spare=1.0)
    array_result, table_result = (
        client.predict("lathe", batch.windows),
        client.predict("lathe", table),
    )
    np.testing.assert_array_equal(table_result.probabilities, array_result.probabilities)
    with pytest.raises(PlantError, match=f"needs '{task_generator.bundle.channels[-1]}'"):
        client.predict("lathe", table.iloc[:, 1:])
    with pytest.raises(PlantError, match="send whole windows"):
        client.predict("lathe", table[1:])
    with pytest.raises(PlantError, match="array of numbers"):
        client.predict("lathe", [["a"]])


def test_label_stores_windows_and_rejects_invalid_labels(client, deployment, task_generator, batch):
    client.submit("lathe", batch.windows, task_id="lot-42")
    client.label(
        "lot-42", [name.upper() for name in get_class_names(task_generator, batch.true_classes)]
    )

    def load_labelled_windows():
        try:
            return load_windows(deployment.state_directory, "lathe", [LABELLED])
        except NoStoredWindowsError:
            return None

    windows = wait_until(load_labelled_windows)
    is_task_window = windows.task_ids == "lot-42"
    np.testing.assert_array_equal(windows.x[is_task_window], batch.windows)
    assert windows.labels[is_task_window].tolist() == get_class_names(
        task_generator, batch.true_classes
    )
    for task_id, labels, cause in [
        ("lot-43", "x", "no task 'lot-43'"),
        ("lot-42", ["x", "y"], "has 40 windows"),
        ("lot-42", batch.true_classes, "by name, not by number"),
        ("lot-42", np.nan, "missing"),
        ("lot-42", task_generator.bundle.classes[0][:-1], "has no class .* Did you mean"),
    ]:
        with pytest.raises(PlantError, match=cause):
            client.label(task_id, labels)


def test_labels_contradicting_trusted_predictions_open_incident(client, history, batch):
    def read_incidents():
        return [
            incident
            for incident in reader.read_incidents(history)
            if (incident.topic, incident.subject) == (Topic.LABELS, "press")
        ]

    with pytest.warns(UserWarning, match="has no class 'cracked plate'"):
        client.label(client.predict("press", batch.windows).task_id, "cracked plate")
    evidence = wait_until(read_incidents)[0].findings[0].evidence
    assert "0% of the last" in evidence
    assert "are labelled 'cracked plate', which the bundle has no class for" in evidence
    for _ in range(5):
        result = client.predict("press", batch.windows)
        client.label(result.task_id, result.labels)
    wait_until(lambda: read_incidents()[0].closed_at)


def read_alarms(history, machine, drill=False):
    rows = history.execute("SELECT alarm FROM alarms WHERE drill = ? ORDER BY revision", (drill,))
    parsed_alarms = (ALARM_ADAPTER.validate_json(text) for (text,) in rows)
    return [alarm for alarm in parsed_alarms if alarm.machine == machine]


def test_fault_opens_one_alarm_and_healthy_windows_close_it(client, history, task_generator, batch):
    is_healthy = client.predict("lathe", batch.windows).classes == task_generator.bundle.healthy
    healthy = batch.windows[is_healthy]
    for _ in range(3):
        client.predict("lathe", healthy)
    previous_alarms = read_alarms(history, "lathe")
    assert all(alarm.closed_at for alarm in previous_alarms), previous_alarms
    faulty_results = [client.predict("lathe", batch.windows[~is_healthy]) for _ in "123"]
    (alarm,) = read_alarms(history, "lathe")[len(previous_alarms) :]
    assert (alarm.task_id, alarm.closed_at, alarm.trusted) == (
        faulty_results[0].task_id,
        None,
        True,
    )
    assert alarm.sensors[0].channel in task_generator.bundle.channels
    assert set(alarm.faults) <= set(faulty_results[0].labels)
    for _ in range(3):
        client.predict("lathe", healthy)
    assert read_alarms(history, "lathe")[-1].closed_at


def test_injected_hazard_is_flagged_as_drill_until_ended(
    client, deployment, history, task_generator, batch, run_fogward
):
    def read_injected_incidents():
        rows = history.execute("SELECT incident FROM incidents WHERE drill")
        parsed_incidents = (reader.INCIDENT_ADAPTER.validate_json(text) for (text,) in rows)
        return [
            incident
            for incident in parsed_incidents
            if (incident.topic, incident.subject) == (Topic.SOURCE, "press")
        ]

    def send_task():
        return client.predict("press", batch.windows)

    channel = task_generator.bundle.channels[3]
    inject_arguments = (
        "inject",
        "sensor_failure",
        "--state",
        deployment.state_directory,
        "--machine",
        "press",
    )
    assert run_fogward(*inject_arguments, "--for", 60, "--channel", channel).returncode == 0
    result = send_task()
    assert (result.drill, result.status != "ok") == (True, True)
    undrilled = client.predict("lathe", batch.windows)
    assert (undrilled.drill, undrilled.real_result) == (False, None)
    assert (result.real_result.labels, result.real_result.status) == (undrilled.labels, "ok")
    assert wait_until(read_injected_incidents, on_poll=send_task)[0].findings[0].channels == (
        channel,
    )
    assert run_fogward(*inject_arguments, "--for", 0).returncode == 0
    assert (send_task().drill, send_task().status) == (False, "ok")
    wait_until(lambda: read_injected_incidents()[0].closed_at, on_poll=send_task)
    assert all(alarm.closed_at for alarm in read_alarms(history, "press", drill=True))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nose", "--for", 1], "Did you mean noise?"),
        (["noise", "--for", 1, "--machine", "press", "--level", 1], "level"),
        (["link_failure", "--for", 1, "--how", "loss", "--strength", 2], "0.01 to 0.5, not 2"),
        (["node_failure", "--for", 1], "say which with --node"),
        (["node_failure", "--for", 1e6, "--node", "pi-1"], "from 0 to 3600 s"),
    ],
)
def test_inject_with_invalid_arguments_reports_cause(deployment, run_fogward, arguments, cause):
    completed = run_fogward("inject", *arguments, "--state", deployment.state_directory)
    assert (completed.returncode, cause in completed.stderr) == (2, True), completed.stderr


def test_drained_node_gets_no_task_and_restarts_without_incident(
    client, deployment, history, batch, run_fogward
):
    def read_incidents():
        return [
            incident for incident in reader.read_incidents(history) if incident.subject == "pi-1"
        ]

    previous_incidents = read_incidents()
    assert run_fogward("drain", "pi-1", "--state", deployment.state_directory).returncode == 0
    assert client.predict("press", batch.windows).node == "pi-2"
    deployment.start_agent("pi-1", "--allow-chaos")
    latest_states_query = (
        "SELECT state FROM node_states WHERE node = 'pi-1' ORDER BY rowid DESC LIMIT 3"
    )
    wait_until(
        lambda: (
            [state for (state,) in history.execute(latest_states_query)]
            == ["ready", "loading", "gone"]
        )
    )
    assert (
        run_fogward("drain", "pi-1", "--undo", "--state", deployment.state_directory).returncode
        == 0
    )
    assert client.predict("press", batch.windows).node == "pi-1"
    assert read_incidents() == previous_incidents


def test_rejection_with_long_message_keeps_error_code(client):
    with pytest.raises(PlantError) as raised:
        client.label("\N{FACTORY}" * 5000, "healthy")
    assert raised.value.code == "unknown_task"
