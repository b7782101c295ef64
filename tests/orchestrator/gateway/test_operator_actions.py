"""Operators' actions on the gateway's components and real executors, with a stepped clock."""

import asyncio
import json
import math
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from fognode.notifications.config import NotificationSettings
from fognode.notifications.outbox import NotificationOutbox
from fognode.sources.config import MachineSources
from fognode.window_store import LABELLED, load_windows
from fognode.wire.errors import PlantError
from fognode.wire.outbox import AsyncOutbox
from fognode.wire.result import Result
from fognode.wire.state_directory import PeerRole, create_state_directory
from fognode.wire.tensors import encode_times, to_tensor
from fognode.wire.v1 import fogward_pb2 as pb
from fogward.cli import app
from orchestrator.core.standing import Action, ActiveMitigation, ApplyMitigation
from orchestrator.gateway.action_handler import OperatorActionHandler
from orchestrator.gateway.request_validation import TaskRequest
from orchestrator.history.alerts import list_latest_rollouts
from orchestrator.history.operator_actions import (
    list_actions,
    list_disabled_channels,
    read_alarm_handling,
)
from orchestrator.history.reader import read_active_digests
from orchestrator.history.retention import RetentionLimits, prune_oldest_batch
from orchestrator.monitoring.serializers import serialize_results
from orchestrator.notifications.history_poller import HistoryPoller
from orchestrator.serving.bundle_archive import BundleMetadata
from orchestrator.serving.plant_config import decode_machines, encode_machines
from pipelines.bundle import Bundle
from pipelines.guard.fallback import is_critical
from tests.orchestrator.gateway.test_drills_and_context import BUNDLE, FAULT_NAME, FAULTY, HEALTHY
from tests.orchestrator.gateway.test_probes import SteppedPlant
from tests.orchestrator.history.history_builder import T0

HEALTHY_NAME = BUNDLE.manifest.healthy_class
IS_CRITICAL = is_critical(BUNDLE, np.eye(len(BUNDLE.channels), dtype=bool))
SPARE_INDEX, OTHER_SPARE_INDEX = np.flatnonzero(~IS_CRITICAL)[:2]
SETTINGS = NotificationSettings(webhook="http://127.0.0.1:1/", resolve_after_s=0)
Request = pb.ActionRequest


def offset_channel(index):
    windows = HEALTHY.copy()
    windows[:, index] += 20 * BUNDLE.reference.compute_channel_statistics()[0][index]
    return windows


class OperatedPlant(SteppedPlant):
    def __init__(self, directory, policy_name="default"):
        create_state_directory(directory, PeerRole.OPERATOR)
        super().__init__(directory, "a", policy_name)
        self.database = self.history.read_connection
        self.handler = OperatorActionHandler(
            self.bundles,
            self.processor.alarm_recorder,
            self.rollouts,
            None,
            self.window_store,
            self.history,
            lambda: self.now,
        )

    def run_with_nodes(self, coroutine):
        async def run():
            # The commit loop's event belongs to the event loop that first waits for it.
            self.history.commits._commit_requested = asyncio.Event()
            commit_loop = asyncio.create_task(self.history.commits.run_commit_loop())
            task = asyncio.ensure_future(coroutine)
            while not task.done():
                await self.run_nodes()
                await asyncio.sleep(0.002)
            await self.history.commits.flush()
            commit_loop.cancel()
            return task.result()

        return asyncio.run(run())

    def perform_action(self, **fields):
        self.now += 1
        return self.run_with_nodes(
            self.handler.perform_action(Request(**{"actor": "ada"} | fields))
        )

    def disable_channel(self, index):
        channel = Request.Channel(machine="press", name=BUNDLE.channels[index])
        return self.perform_action(disable_channel=channel)

    def predict_windows(self, windows, machine="press", **fields):
        self.task_count += 1
        self.now += 1
        task = pb.Task(
            id=str(self.task_count),
            machine=machine,
            windows=to_tensor(windows),
            timeout_s=30,
            **fields,
        )
        self.router.submit_tasks([TaskRequest.from_task(task)], AsyncOutbox(), allow_shadows=False)
        self.run_with_nodes(self.run_nodes())
        return Result.from_proto(self.read_rows()[-1].result)

    def raise_alarm(self, windows):
        self.predict_windows(windows)
        (alarm,) = self.history.read_open_alarms()
        return alarm

    def read_labels(self):
        """Return the stored windows' labels, after checking that the results have the same."""
        labels = load_windows(self.directory, "press", [LABELLED]).labels.tolist()
        results = serialize_results(self.read_rows())
        assert [label for each in results for label in each["true_labels"] or ()] == labels
        return labels


@pytest.fixture
def plant(tmp_path):
    plant = OperatedPlant(tmp_path)
    with plant.window_store:
        yield plant


@pytest.fixture
def poll_events(plant):
    """Returns the events of the notifications since its last call, each from a new poller."""
    last_number = 0

    def poll():
        nonlocal last_number
        HistoryPoller(plant.database, outbox, SETTINGS).poll_history(plant.now)
        events = []
        while queued := outbox.get_next_notification("webhook", last_number):
            last_number, body = queued
            events.append(body["event"])
        return events

    with NotificationOutbox(plant.directory) as outbox:
        poll()
        yield poll


@pytest.mark.parametrize("index", [SPARE_INDEX, IS_CRITICAL.argmax()], ids=["spare", "critical"])
def test_disabled_channel_closes_its_alarm_until_it_is_enabled(plant, index):
    windows = offset_channel(index)
    assert plant.raise_alarm(windows).sensors[0].channel == BUNDLE.channels[index]
    plant.disable_channel(index)
    result = plant.predict_windows(windows)
    assert result.status == ("untrusted" if IS_CRITICAL[index] else "repaired")
    assert not plant.read_rows()[-1].result.prediction.findings
    assert plant.history.read_open_alarms() == []
    assert "unknown" in plant.predict_windows(windows, "lathe").labels
    plant.perform_action(
        enable_channel=Request.Channel(machine="press", name=BUNDLE.channels[index])
    )
    assert "unknown" in plant.predict_windows(windows).labels
    assert list_disabled_channels(plant.database) == []


def test_disabled_channel_hides_no_fault_in_the_others(plant):
    plant.disable_channel(SPARE_INDEX)
    other_name = BUNDLE.channels[OTHER_SPARE_INDEX]
    mitigation = ActiveMitigation("i", Action.DISABLE_CHANNEL, "press", other_name)
    plant.router.apply_command(ApplyMitigation(mitigation))
    assert set(plant.predict_windows(offset_channel(SPARE_INDEX)).labels) == {HEALTHY_NAME}
    alarm = plant.raise_alarm(offset_channel(OTHER_SPARE_INDEX))
    assert alarm.sensors[0].channel == other_name
    assert FAULT_NAME in plant.predict_windows(FAULTY).labels


def test_readings_of_a_disabled_channel_are_not_exported_for_training(plant):
    plant.predict_windows(HEALTHY[:2])
    plant.disable_channel(SPARE_INDEX)
    plant.predict_windows(offset_channel(SPARE_INDEX)[2:4])
    plant.perform_action(
        label=Request.Label(machine="press", label=HEALTHY_NAME, since=1, until=2e9)
    )
    expected = HEALTHY[:4].copy()
    expected[2:, SPARE_INDEX] = np.nan
    np.testing.assert_array_equal(load_windows(plant.directory, "press").x, expected)


def test_channel_is_disabled_under_a_policy_without_a_guard(tmp_path):
    plant = OperatedPlant(tmp_path, "none")
    plant.disable_channel(SPARE_INDEX)
    result = plant.predict_windows(offset_channel(SPARE_INDEX))
    assert (result.status, set(result.labels)) == ("repaired", {HEALTHY_NAME})


def test_shelving_withholds_a_recurring_fault_and_notifies_it_on_expiry(plant, poll_events):
    alarm = plant.raise_alarm(FAULTY)
    assert poll_events() == ["opened"]
    plant.perform_action(shelve=Request.Shelve(alarm_id=alarm.id, duration_s=600))
    plant.predict_windows(HEALTHY)
    assert poll_events() == ["resolved"]
    recurrence = plant.raise_alarm(FAULTY)
    assert poll_events() == []
    assert read_alarm_handling(plant.database, recurrence, plant.now).shelving.actor == "ada"
    plant.now += 600
    assert (poll_events(), poll_events()) == (["opened"], [])
    assert read_alarm_handling(plant.database, recurrence, plant.now).shelving is None


@pytest.mark.parametrize("windows", [FAULTY, offset_channel(OTHER_SPARE_INDEX)])
@pytest.mark.parametrize("recovers_first", [False, True])
def test_different_fault_is_notified_despite_a_shelving(
    plant, poll_events, windows, recovers_first
):
    alarm = plant.raise_alarm(offset_channel(SPARE_INDEX))
    plant.perform_action(shelve=Request.Shelve(alarm_id=alarm.id, duration_s=600))
    assert poll_events() == []
    if recovers_first:
        plant.predict_windows(HEALTHY)
        assert poll_events() == []
    alarm = plant.raise_alarm(windows)
    assert poll_events() == ["opened"]
    assert read_alarm_handling(plant.database, alarm, plant.now).shelving is None


def test_shelving_ends_early_through_a_later_alarm_of_the_same_fault(plant, poll_events):
    alarm = plant.raise_alarm(FAULTY)
    plant.perform_action(shelve=Request.Shelve(alarm_id=alarm.id, duration_s=600))
    plant.predict_windows(HEALTHY)
    recurrence = plant.raise_alarm(FAULTY)
    assert poll_events() == []
    plant.perform_action(shelve=Request.Shelve(alarm_id=recurrence.id, duration_s=0))
    assert poll_events() == ["opened"]


def test_closing_labels_only_the_alarms_windows_and_a_persisting_fault_opens_another(plant):
    plant.predict_windows(HEALTHY)
    alarm = plant.raise_alarm(np.concatenate([FAULTY, HEALTHY[:3]]))
    action = plant.perform_action(close=Request.Close(alarm_id=alarm.id, is_true_alarm=True))
    assert (action.window_count, plant.history.read_open_alarms()) == (len(FAULTY), [])
    assert plant.raise_alarm(FAULTY).id != alarm.id
    assert plant.read_labels() == [FAULT_NAME] * len(FAULTY) + [""] * 3
    plant.perform_action(close=Request.Close(alarm_id=alarm.id, is_true_alarm=False))
    assert plant.read_labels() == [HEALTHY_NAME] * (len(FAULTY) + 3)
    assert len(plant.history.read_open_alarms()) == 1
    assert read_alarm_handling(plant.database, alarm, plant.now).closure.is_true_alarm is False


def test_true_verdict_on_an_unknown_fault_removes_the_healthy_labels(plant):
    alarm = plant.raise_alarm(offset_channel(SPARE_INDEX))
    for is_true_alarm, expected_label in ((False, HEALTHY_NAME), (True, "")):
        plant.perform_action(close=Request.Close(alarm_id=alarm.id, is_true_alarm=is_true_alarm))
        assert set(plant.read_labels()) == {expected_label}


def test_period_is_labelled_by_the_sources_clock(plant):
    plant.predict_windows(HEALTHY[:4], window_observed_at=encode_times([100, 110, 120, 130]))
    plant.predict_windows(HEALTHY[:2])
    period = Request.Label(machine="press", label=FAULT_NAME.upper(), since=110, until=130)
    assert plant.perform_action(label=period).window_count == 2
    period = Request.Label(machine="press", label="cavitation", since=T0, until=plant.now + 1)
    plant.perform_action(label=period)
    assert plant.read_labels() == ["", FAULT_NAME, FAULT_NAME, "", "cavitation", "cavitation"]


def test_rollback_restores_the_replaced_bundle_and_the_watcher_keeps_it(plant, tmp_path):
    directory = shutil.copytree(BUNDLE.directory, tmp_path / "new")
    (directory / "bundle.json").write_text((directory / "bundle.json").read_text() + "\n")
    new_digest = BundleMetadata.create_archive(Bundle.open(directory), tmp_path).digest
    request = pb.DeployRequest(machine="press", bundle=new_digest, is_automatic=True)
    plant.run_with_nodes(plant.rollouts.deploy_bundle(request))
    plant.now += 30 * 86_400
    assert plant.perform_action(roll_back_machine="press").target == plant.digest
    assert "ada requested it" in list_latest_rollouts(plant.database)[0].detail
    with pytest.raises(PlantError, match="an operator rolled it back"):
        plant.run_with_nodes(plant.rollouts.deploy_bundle(request))
    with pytest.raises(PlantError, match="no_previous_bundle"):
        plant.perform_action(roll_back_machine="press")
    assert plant.bundles.active_bundles["press"].digest == plant.digest


def test_invalid_actions_name_their_cause_and_change_nothing(plant):
    alarm_id = plant.raise_alarm(FAULTY).id
    period = {"machine": "press", "label": HEALTHY_NAME, "since": 1, "until": 2}
    for fields, cause in [
        ({}, "does not know the action"),
        ({"acknowledge_alarm_id": alarm_id, "actor": " "}, "the actor"),
        ({"acknowledge_alarm_id": alarm_id, "note": "x" * 1001}, "at most 1,000"),
        ({"acknowledge_alarm_id": "press"}, "not in the history"),
        ({"shelve": {"alarm_id": alarm_id, "duration_s": math.nan}}, "not nan s"),
        ({"close": {"alarm_id": alarm_id, "label": FAULT_NAME}}, "give no label"),
        ({"close": {"alarm_id": alarm_id, "is_true_alarm": True, "label": HEALTHY_NAME}}, "false"),
        ({"label": period}, "no stored window"),
        ({"label": period | {"until": math.inf}}, "in that order"),
        ({"label": period | {"label": HEALTHY_NAME + "y"}}, "Did you mean"),
        ({"label": period | {"machine": "mill"}}, "no machine 'mill'"),
        ({"disable_channel": {"machine": "press", "name": "absent"}}, "no channel 'absent'"),
        ({"enable_channel": {"machine": "press", "name": BUNDLE.channels[0]}}, "no disabled"),
        ({"roll_back_machine": "press"}, "no rollout"),
    ]:
        with pytest.raises(PlantError, match=cause):
            plant.perform_action(**fields)
    assert (list_actions(plant.database), len(plant.history.read_open_alarms())) == ([], 1)
    for index in range(1, len(BUNDLE.channels)):
        plant.disable_channel(index)
    with pytest.raises(PlantError, match="last channel"):
        plant.disable_channel(0)


def test_retention_keeps_the_actions_that_are_in_effect(plant):
    alarm = plant.raise_alarm(FAULTY)
    plant.perform_action(acknowledge_alarm_id=alarm.id)
    plant.perform_action(shelve=Request.Shelve(alarm_id=alarm.id, duration_s=9 * 86_400))
    for _ in range(2):
        plant.disable_channel(SPARE_INDEX)
    for _ in range(2):
        prune_oldest_batch(plant.history, RetentionLimits(days=1), plant.now + 2 * 86_400)
        plant.run_with_nodes(asyncio.sleep(0))
    actions = [action.action for action in list_actions(plant.database)]
    assert actions == ["disable_channel", "shelve"]


def test_reloaded_machines_keep_the_paths_of_a_source_on_an_agent(plant):
    sources = MachineSources.model_validate(
        {"source": {"folder": "~/incoming", "agent": "a"}}, context=plant.directory
    )
    machines = {"press": replace(plant.config.machines["press"], sources=sources)}
    assert decode_machines(encode_machines(machines)) == machines


def test_explain_gives_a_machines_sensors_and_who_acted(plant):
    def explain(name, *options):
        arguments = ["explain", name, "--state", str(plant.directory), *options]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    assert "no recent prediction" in explain("press")
    windows = offset_channel(SPARE_INDEX)
    alarm = plant.raise_alarm(windows)
    plant.perform_action(acknowledge_alarm_id=alarm.id, note="loose\x1b[2J cable")
    plant.disable_channel(OTHER_SPARE_INDEX)
    plant.window_store.label_periods("press", []).result()  # Waits for the store's commit.
    deviant, disabled, *others = json.loads(explain("press", "--json"))["machine"]["sensors"]
    assert (deviant["channel"], deviant["deviant"]) == (BUNDLE.channels[SPARE_INDEX], True)
    assert deviant["value"] == pytest.approx(windows[-1, SPARE_INDEX].mean(), rel=1e-4)
    assert deviant["expected_low"] < deviant["expected_high"] < deviant["value"]
    assert (disabled["channel"], disabled["disabled"]) == (BUNDLE.channels[OTHER_SPARE_INDEX], True)
    assert all(sensor["value"] is not None and not sensor["deviant"] for sensor in others)
    row_pattern = rf"{re.escape(deviant['channel'])} +mean +{deviant['value']:.5g} .* deviates"
    assert re.search(row_pattern, explain("press"))
    for name in ("press", alarm.id):
        assert f"ada acknowledged the alarm {alarm.id}. Note: loose\\x1b[2J" in explain(name)


def test_reload_in_the_commit_of_a_rollout_keeps_the_remaining_machines(plant):
    plant.bundles.activate_bundle("press", plant.bundles.active_bundles["press"])
    plant.bundles.set_plant(
        replace(plant.config, machines={"press": plant.config.machines["press"]})
    )
    plant.run_with_nodes(asyncio.sleep(0))
    assert read_active_digests(plant.database) == {"press": plant.digest}
