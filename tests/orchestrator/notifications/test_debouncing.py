"""Tests when notifications are due, with the real poller and history and a simulated clock."""

import sqlite3
from collections import deque
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fognode.notifications import outbox
from fognode.notifications.config import NotificationSettings
from fognode.notifications.debouncer import AlertState, Debouncer
from fognode.notifications.outbox import NotificationOutbox
from fognode.notifications.sender import NotificationSender
from orchestrator.notifications.history_poller import HistoryPoller
from pipelines.errors import InputError
from pipelines.kinds import Kind
from tests.orchestrator.history.history_builder import T0, HistoryBuilder

SETTINGS = NotificationSettings(webhook="http://127.0.0.1:1/", mqtt={"url": "mqtt://127.0.0.1:1"})


class NotifierHarness(HistoryBuilder):
    """Writes history rows and polls them. Notifications are read from the outbox, not sent."""

    def __init__(self, state_directory):
        super().__init__(state_directory)
        self.now, self.outbox = T0, NotificationOutbox(state_directory)
        self.restart_poller()

    def restart_poller(self):
        self.poller = HistoryPoller(self.database, self.outbox, SETTINGS)
        self.advance_clock(0)

    def advance_clock(self, seconds):
        self.poller.poll_history(self.now)
        for _ in range(0, seconds, 5):
            self.now += 5
            self.poller.poll_history(self.now)

    def add_closed_incident(self, seconds, subject="pi-1", **changes):
        incident = self.add_incident(subject, self.now, Kind.NODE_FAILURE, **changes)
        self.advance_clock(seconds)
        self.save_alert(incident, closed_at=self.now, **changes)
        return incident

    def drain_notifications(self, receiver="webhook"):
        notifications = []
        sender = NotificationSender(receiver, notifications.append, self.outbox, deque())
        while sender.deliver_next_notification():
            pass
        return notifications

    def drain_events(self):
        return [notification["event"] for notification in self.drain_notifications()]


@pytest.fixture
def harness(tmp_path):
    return NotifierHarness(tmp_path / "state")


def test_poller_brief_or_advisory_incident_notifies_nothing(harness):
    harness.add_closed_incident(25)
    harness.add_incident(kind=Kind.IMBALANCE)
    harness.advance_clock(1000)
    assert harness.drain_notifications() == harness.drain_notifications("mqtt") == []


def test_poller_notifies_a_new_mode(harness):
    incident = harness.add_incident("pi-1", T0, Kind.NODE_FAILURE)
    harness.advance_clock(100)
    harness.save_alert(incident, findings=(replace(incident.findings[0], mode="memory_leak"),))
    harness.advance_clock(100)
    _, update = harness.drain_notifications()
    assert update["summary"].startswith("Incident on pi-1, updated: node_failure (memory_leak): ")


def test_poller_lasting_incident_notifies_mitigation_then_resolution(harness):
    incident = harness.add_incident("pi-1", T0, Kind.NODE_FAILURE)
    harness.advance_clock(5)
    harness.add_mitigation(incident, "quarantine_node", T0 + 5)
    harness.advance_clock(20)
    assert harness.drain_notifications() == []
    harness.advance_clock(5)
    (opened,) = harness.drain_notifications()
    assert opened["summary"] == (
        "Incident on pi-1: node_failure: <pi-1> looks wrong. Fogward quarantined pi-1."
    )
    assert "<" not in opened["text"]
    harness.save_alert(incident, closed_at=harness.now)
    harness.advance_clock(295)
    assert harness.drain_notifications() == []
    harness.advance_clock(5)
    (resolved,) = harness.drain_notifications()
    assert (resolved["event"], resolved["episode"]) == ("resolved", incident.id)
    assert resolved["id"] != opened["id"]


def test_poller_flapping_node_notifies_once_across_restarts(harness):
    for _ in range(30):
        harness.add_closed_incident(5)
        harness.advance_clock(60)
        harness.restart_poller()
    assert harness.drain_events() == ["opened"]
    harness.advance_clock(300)
    assert [
        (notification["event"], notification["occurrences"])
        for notification in harness.drain_notifications()
    ] == [("resolved", 30)]


def test_poller_slow_flapping_backs_off_resolution(harness):
    for _ in range(10):
        harness.add_closed_incident(40)
        harness.advance_clock(400)
    assert harness.drain_events() == ["opened", "resolved", "opened"]


def test_poller_alarm_and_new_fault_notify_immediately_and_repeat_does_not(harness):
    harness.save_alert(harness.add_alarm(), closed_at=T0 + 0.01)
    harness.advance_clock(0)
    assert harness.drain_events() == ["opened"]
    harness.save_alert(harness.add_alarm(at=T0 + 1, faults=("crack",)), closed_at=T0 + 2)
    harness.add_alarm(at=T0 + 3)
    harness.advance_clock(1000)
    assert [
        (notification["event"], notification["alarm"]["faults"])
        for notification in harness.drain_notifications()
    ] == [("updated", ["crack"])]


def test_poller_injected_incident_skips_webhook_until_it_outlasts_injection(harness):
    harness.add_alarm(drill=True)
    incident = harness.add_incident(drill=True)
    harness.advance_clock(100)
    assert harness.drain_notifications() == []
    assert [
        (notification["drill"], notification["summary"][:6])
        for notification in harness.drain_notifications("mqtt")
    ] == [(True, "Drill.")] * 2
    harness.save_alert(incident, drill=False)
    harness.advance_clock(25)
    assert harness.drain_notifications() == []
    harness.advance_clock(5)
    assert [
        (notification["event"], notification["drill"])
        for notification in harness.drain_notifications()
    ] == [("opened", False)]


def test_poller_repeated_rollout_failure_notifies_once(harness):
    for offset_s, state in enumerate(["held_back", "held_back", "in_service", "rolled_back"]):
        harness.add_rollout(state, at=T0 + offset_s)
        harness.restart_poller()
    assert harness.drain_events() == ["held_back", "rolled_back"]


def test_poller_without_checkpoint_notifies_only_open_alerts(tmp_path):
    history = HistoryBuilder(tmp_path)
    history.save_alert(history.add_alarm("old"), closed_at=T0 + 1)
    history.add_rollout("rolled_back")
    history.add_alarm("press")
    assert [
        notification["subject"] for notification in NotifierHarness(tmp_path).drain_notifications()
    ] == ["press"]


def test_poller_restored_history_resolves_missing_alerts_and_notifies_new_ones(harness):
    for machine in "abc":
        harness.add_alarm(machine)
    harness.advance_clock(5)
    harness.drain_notifications()
    harness.database.executescript("DELETE FROM alarms; DELETE FROM sqlite_sequence")
    harness.restart_poller()
    harness.add_alarm("d")
    harness.advance_clock(300)
    assert harness.drain_events() == ["opened", "resolved", "resolved", "resolved"]


def test_poller_clock_set_back_delays_no_notification(harness):
    harness.add_incident()
    harness.advance_clock(5)
    harness.now -= 86_400
    harness.advance_clock(30)
    assert harness.drain_events() == ["opened"]


def test_outbox_full_disk_loses_and_repeats_nothing(harness):
    harness.add_alarm("a")
    harness.advance_clock(0)
    harness.add_alarm("b")
    sent = []
    sender = NotificationSender("webhook", sent.append, harness.outbox, deque())
    harness.outbox._database.execute("PRAGMA query_only=1")
    for step in [lambda: harness.advance_clock(0), sender.deliver_next_notification] * 3:
        with pytest.raises(sqlite3.OperationalError):
            step()
    harness.outbox._database.execute("PRAGMA query_only=0")
    harness.advance_clock(0)
    while sender.deliver_next_notification():
        pass
    assert [notification["subject"] for notification in sent] == ["a", "b"]


def test_outbox_over_limit_drops_injected_then_oldest(harness, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_PENDING_NOTIFICATIONS", 3)
    monkeypatch.setattr(outbox, "MAX_FINISHED_NOTIFICATIONS", 3)
    for index in range(10):
        harness.add_alarm(f"m{index}", drill=index >= 8)
        harness.advance_clock(0)
    assert harness.outbox.get_backlogs()["webhook"].lost_at == T0
    assert harness.outbox._database.execute("SELECT count(*) FROM notices").fetchone() == (9,)
    assert [notification["subject"] for notification in harness.drain_notifications("mqtt")] == [
        "m5",
        "m6",
        "m7",
    ]


def test_outbox_newer_format_is_rejected(harness, tmp_path):
    harness.outbox._database.execute("PRAGMA user_version=99")
    with pytest.raises(InputError, match="upgrade Fogward"):
        NotificationOutbox(tmp_path / "state")


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 60)), min_size=1, max_size=12))
def test_debouncer_any_sequence_opens_lasting_alerts_and_resolves_every_group(durations):
    debouncer, now, events = Debouncer({}, notify_after_s=10, resolve_after_s=20), 0, []
    for index, (open_s, closed_s) in enumerate(durations):
        for duration_s, seconds in ((None, open_s), (open_s, closed_s)):
            due = debouncer.observe_alert(
                AlertState(str(index), "m", False, frozenset(), duration_s, {}), now
            )
            for _ in range(seconds):
                now += 1
                due += debouncer.collect_due_notifications(now)
            events += [pending.event for pending in due]
            if duration_s is None and open_s >= 10:
                assert events[-1] == "opened"
    events += [
        due.event
        for delay_s in (1000, 10_000)
        for due in debouncer.collect_due_notifications(now + delay_s)
    ]
    assert events == ["opened", "resolved"] * (len(events) // 2)
    assert not debouncer.groups
