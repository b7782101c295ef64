"""An agent's alarms, from its spool to the history and the receivers, without gRPC or Ray."""

import asyncio
import contextlib
import itertools
import json
import time
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fognode.agent_settings import read_notification_settings
from fognode.machine_alarms import ALARM_ADAPTER
from fognode.notifications.alarm_poller import GATEWAY_RECEIVER, OWN_RECEIVERS_KEY, AlarmPoller
from fognode.notifications.config import NotificationSettings
from fognode.notifications.messages import list_alarm_facts
from fognode.notifications.outbox import NotificationOutbox
from fognode.sources.alarm_tracker import AlarmFeed, AlarmTracker
from fognode.sources.config import MachineSources
from fognode.sources.spool import Spool, SpooledMessage
from fognode.wire.errors import PlantError
from fognode.wire.tensors import CLASS_INDEX_DTYPE
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.attempts import RoutingConfig
from orchestrator.core.policy import MitigationResources, Reflexes
from orchestrator.gateway.alarm_recorder import AlarmRecorder
from orchestrator.gateway.notification_relay import NotificationRelay
from orchestrator.history.operator_actions import OperatorAction, read_overrides, record_action
from orchestrator.history.writer import HistoryWriter
from orchestrator.mitigation.policy_registry import resolve_policy
from orchestrator.notifications.history_poller import HistoryPoller
from orchestrator.serving.plant_config import MachineConfig, PlantConfig
from pipelines.alarms import Alarm, AlarmDetector, AlarmRule
from pipelines.errors import InputError

RULE = AlarmRule(min_faulty_windows=3, lookback_windows=4, clear_after_windows=3)
WEBHOOK = {"webhook": "http://127.0.0.1:1/secret", "resolve_after_s": 0}
PLANT_SETTINGS = NotificationSettings(**WEBHOOK, mqtt={"url": "mqtt://127.0.0.1:1"})
"""The webhook is the agent's too, and the broker is only the plant's."""


class AlarmHarness(contextlib.AsyncExitStack):
    """The real components of an agent and a plant. Outboxes are read, and not sent."""

    def __init__(self, directory, has_receivers=True):
        super().__init__()
        self._directory, self._has_receivers = directory, has_receivers
        self._sequence_numbers, self._relayed_number = itertools.count(1), 0

    async def __aenter__(self):
        (self._directory / "agent").mkdir()
        self.spool = self.enter_context(contextlib.closing(Spool(self._directory / "spool")))
        self.agent_outbox = self.enter_context(NotificationOutbox(self._directory / "agent"))
        self.plant_outbox = self.enter_context(NotificationOutbox(self._directory))
        self.history = HistoryWriter(self._directory / "history.sqlite")
        self.callback(asyncio.create_task(self.history.commits.run_commit_loop()).cancel)
        self.restart_agent(self._has_receivers)
        self.restart_plant()
        return self

    def restart_agent(self, has_receivers=None):
        self._has_receivers = self._has_receivers if has_receivers is None else has_receivers
        self.agent_settings = NotificationSettings(**WEBHOOK if self._has_receivers else {})
        self.feed = AlarmFeed(self._has_receivers)
        self.feed.assignments = {"press": pb.SourceAssignment(resolve_after_s=0)}
        self.tracker = AlarmTracker("press", self.feed)
        self.tracker.restore_state(self.spool)
        self.agent_poller = AlarmPoller(self.feed, self.agent_outbox, self.agent_settings)
        self.agent_poller.poll_alarms(time.time())

    def restart_plant(self, agent="pi"):
        machine = MachineConfig(
            "",
            RoutingConfig("", Reflexes()),
            resolve_policy("default"),
            MitigationResources(),
            alarm_rule=RULE,
            sources=MachineSources(source={"folder": self._directory, "agent": agent}),
        )
        plant = PlantConfig({"press": machine}, self._directory, self._directory)
        plant = replace(plant, receiver_ids=PLANT_SETTINGS.compute_receiver_ids())
        self.recorder = AlarmRecorder(plant.machines, self.history, time.time())
        self.relay = NotificationRelay(plant, self.history, time.time)
        self.plant_poller = HistoryPoller(
            self.history.read_connection, self.plant_outbox, PLANT_SETTINGS
        )
        self.plant_poller.poll_history(time.time())

    def build_result(self, is_faulty):
        classes = np.array([is_faulty], CLASS_INDEX_DTYPE).tobytes()
        return pb.Result(
            task_id=str(next(self._sequence_numbers)),
            node="pi",
            class_names=("healthy", "leak"),
            prediction=pb.Prediction(classes=classes, status=bytes([pb.OK])),
        )

    def predict_windows(self, *is_faulty, commits=True):
        for agent_result in (pb.AgentResult(result=self.build_result(each)) for each in is_faulty):
            closed_id = self.feed.assignments["press"].operator_overrides.closed_alarm_id
            offsets = self.tracker.observe_result(agent_result, RULE, "healthy", closed_id)
            if commits:
                task_id = agent_result.result.task_id
                message = SpooledMessage(int(task_id), task_id, agent_result.SerializeToString())
                self.spool.commit_messages([message], offsets, {})
                self.tracker.publish_alarms()
                self.agent_poller.poll_alarms(time.time())

    async def upload_backlog(self):
        messages = self.spool.read_messages_after(0, 1000, 1 << 20)
        for report in (pb.AgentResult.FromString(message.content) for message in messages):
            await self.record_result(report.result, report.alarms)
        self.spool.commit_messages([], {}, {message.sequence_number: False for message in messages})
        while queued := self.agent_outbox.get_next_notification(
            GATEWAY_RECEIVER, self._relayed_number
        ):
            self._relayed_number, body = queued
            receiver_ids = self.agent_settings.compute_receiver_ids()
            excluded = [receiver_ids[name] for name in body.pop(OWN_RECEIVERS_KEY)]
            request = pb.RelayRequest(body=json.dumps(body), excluded_receiver_ids=excluded)
            for _ in range(2):  # As after a lost response.
                await self.relay.relay_notification("pi", request)
        self.plant_poller.poll_history(time.time())

    async def record_result(self, result, agent_alarms=None):
        self.recorder.observe_result("press", result, "healthy", time.time(), agent_alarms)
        await self.history.commits.flush()
        self.plant_poller.poll_history(time.time())

    async def record_operator_action(self, kind, alarm, **fields):
        facts = tuple(list_alarm_facts(alarm))
        action = OperatorAction(time.time(), "ada", kind, "press", alarm.id, "", alarm_facts=facts)
        record_action(self.history.commits, replace(action, **fields))
        await self.history.commits.flush()

    def send_overrides(self):
        overrides = read_overrides(self.history.read_connection, "press", time.time())
        self.feed.assignments["press"].operator_overrides.CopyFrom(overrides)

    def list_alarms(self):
        rows = self.history.read_connection.execute("SELECT alarm FROM alarms ORDER BY id")
        return [ALARM_ADAPTER.validate_json(text) for (text,) in rows]

    def list_notifications(self, receiver):
        """Return the (event, opening task) of the notifications that either side has queued."""
        notifications = []
        for outbox in self.agent_outbox, self.plant_outbox:
            number = 0
            while queued := outbox.get_next_notification(receiver, number):
                number, body = queued
                notifications.append((body["event"], body["alarm"]["task_id"]))
        return notifications


STEPS = st.lists(
    st.sampled_from([(1,), (0,), (1, 1, 1), (0, 0, 0), "upload", "crash agent", "restart plant"]),
    min_size=6,
    max_size=20,
)


@settings(max_examples=20)
@given(STEPS, st.booleans())
def test_each_alarm_is_recorded_and_notified_once(tmp_path_factory, steps, has_receivers):
    async def run_steps():
        reference, expected = AlarmDetector("press", RULE, False, None), []
        async with AlarmHarness(tmp_path_factory.mktemp("alarms"), has_receivers) as harness:
            for step in steps:
                if step == "upload":
                    await harness.upload_backlog()
                elif step == "crash agent":
                    harness.predict_windows(1, 1, 1, commits=False)
                    harness.restart_agent()
                elif step == "restart plant":
                    harness.restart_plant()
                for is_faulty in step if isinstance(step, tuple) else ():
                    harness.predict_windows(is_faulty)
                    task_id = harness.spool.read_messages_after(0, 1000, 1 << 20)[-1].task_id
                    faults = ["leak" if is_faulty else None]
                    expected += [
                        ("resolved" if alarm.closed_at else "opened", alarm.task_id)
                        for alarm in reference.observe_windows(faults, b"\0", task_id, time.time())
                    ]
            await harness.upload_backlog()
            recorded = [(alarm.task_id, bool(alarm.closed_at)) for alarm in harness.list_alarms()]
            event_counts = Counter(task_id for _, task_id in expected)
            assert recorded == [(task_id, count == 2) for task_id, count in event_counts.items()]
            assert harness.list_notifications("webhook") == expected
            assert harness.list_notifications("mqtt") == expected

    asyncio.run(run_steps())


@pytest.mark.parametrize("change", ["source moved", "spool lost", "receivers removed"])
def test_plant_takes_over_open_alarm_and_sends_only_its_closing(tmp_path, change):
    async def run_steps():
        async with AlarmHarness(tmp_path) as harness:
            harness.predict_windows(1, 1, 1)
            await harness.upload_backlog()
            if change == "source moved":
                harness.restart_plant(agent=None)
                harness.feed.assignments = {}
                harness.agent_poller.poll_alarms(time.time())
                for _ in range(3):
                    await harness.record_result(harness.build_result(False))
            else:
                if change == "spool lost":
                    harness.spool = Spool(tmp_path / "new-spool")
                harness.restart_agent(has_receivers=change == "spool lost")
                harness.predict_windows(0, 0, 0)
            await harness.upload_backlog()
            assert [bool(alarm.closed_at) for alarm in harness.list_alarms()] == [True]
            for receiver in "webhook", "mqtt":
                assert harness.list_notifications(receiver) == [("opened", "3"), ("resolved", "3")]

    asyncio.run(run_steps())


def test_gateway_rejects_invalid_reports_and_raises_alarm_itself(tmp_path):
    async def run_steps():
        async with AlarmHarness(tmp_path) as harness:
            alarm = Alarm("press", 1.0, "task", ("leak",), True)
            invalid_alarms = replace(alarm, machine="lathe"), replace(alarm, opened_at=1e300)
            for text in "{", *map(ALARM_ADAPTER.dump_json, invalid_alarms):
                await harness.record_result(harness.build_result(True), pb.AlarmList(alarms=[text]))
            assert [(alarm.task_id, alarm.node) for alarm in harness.list_alarms()] == [("3", "")]
            harness.predict_windows(1, 1, 1)
            _, body = harness.agent_outbox.get_next_notification("webhook", 0)
            for node, changes in ("other", {}), ("pi", {"type": "outage"}), ("pi", {"id": "\n"}):
                with pytest.raises(PlantError, match="bad_notification"):
                    await harness.relay.relay_notification(
                        node, pb.RelayRequest(body=json.dumps(body | changes))
                    )

    asyncio.run(run_steps())


def test_receiver_id_depends_on_address_or_name_but_not_on_credentials():
    def compute_ids(webhook, broker, **options):
        receivers = {"webhook": {"url": webhook, **options}, "mqtt": {"url": broker, **options}}
        return set(NotificationSettings(**receivers).compute_receiver_ids().values())

    local, other = (
        ("http://localhost/a", "mqtt://localhost"),
        ("http://localhost/b", "mqtt://[::1]"),
    )
    assert compute_ids(*local) == compute_ids("http://u:p@LOCALHOST:80/a", "mqtt://localhost:1883")
    assert not compute_ids(*local) & compute_ids(*other)
    assert compute_ids(*local, name="pager") == compute_ids(*other, name="pager")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("webhook: http://127.0.0.1:1/s3cr3t", "line 1, at webhook: .*notify"),
        ("notify: {resolve_after_s: 1}", "set `webhook`, `mqtt` or `apprise`"),
        ("notify: {mqtt: {url: 'mqtt://127.0.0.1:1', results: true}}", "remove `mqtt.results`"),
        ("notify: {mqtt: {url: 'mqtt://127.0.0.1:1', user: a, password_file: x}}", "cannot read"),
        ("notify: {webhook: {url_env: FOGWARD_NOT_SET}}", "not set"),
    ],
)
def test_invalid_agent_file_is_rejected_without_quoting_secret(tmp_path, text, cause):
    (tmp_path / "agent.yaml").write_text(text)
    with pytest.raises(InputError, match=cause) as error_info:
        read_notification_settings(tmp_path / "agent.yaml")
    assert "s3cr3t" not in str(error_info.value)


def test_closed_alarm_stays_closed_until_its_agent_learns_of_it_and_raises_another(tmp_path):
    async def run_steps():
        async with AlarmHarness(tmp_path) as harness:
            harness.predict_windows(1, 1, 1)
            await harness.upload_backlog()
            (alarm,) = harness.list_alarms()
            harness.recorder.close_alarm(alarm.id, time.time())
            await harness.record_operator_action("close", alarm, closes_agent_alarm=True)
            (closed_alarm,) = harness.list_alarms()
            assert closed_alarm.closed_at
            for _ in range(2):
                harness.predict_windows(1)
                await harness.upload_backlog()
                assert harness.list_alarms() == [closed_alarm]
                harness.restart_plant()
            harness.send_overrides()
            harness.predict_windows(1, 1, 1)
            await harness.upload_backlog()
            assert [each.closed_at for each in harness.list_alarms()] == [
                closed_alarm.closed_at,
                None,
            ]

    asyncio.run(run_steps())


def test_agent_withholds_a_shelved_fault_until_the_shelving_ends(tmp_path):
    async def run_steps():
        async with AlarmHarness(tmp_path) as harness:
            harness.predict_windows(1, 1, 1)
            await harness.upload_backlog()
            (alarm,), shelved_until = harness.list_alarms(), time.time() + 3000
            await harness.record_operator_action("shelve", alarm, shelved_until=shelved_until)
            harness.send_overrides()
            harness.predict_windows(0, 0, 0, 1, 1, 1)
            expected = [("opened", "3"), ("resolved", "3")]
            assert harness.list_notifications("webhook") == expected
            harness.agent_poller.poll_alarms(shelved_until)
            assert harness.list_notifications("webhook") == [*expected, ("opened", "9")]

    asyncio.run(run_steps())
