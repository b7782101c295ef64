"""The JSON keys of incidents and alarms in the history must not follow field renames."""

import json

import pytest

from orchestrator.core.incidents import Incident, Topic
from orchestrator.history.writer import HistoryWriter
from pipelines.alarms import Alarm
from pipelines.guard.answer import Finding
from pipelines.kinds import Kind
from tests.orchestrator.history.history_builder import commit_pending_rows


@pytest.fixture
def history(tmp_path):
    return HistoryWriter(tmp_path / "history.sqlite")


def read_committed_json(history: HistoryWriter, query):
    commit_pending_rows(history)
    return json.loads(history.read_connection.execute(query).fetchone()[0])


def test_incident_round_trips_with_the_released_keys(history: HistoryWriter):
    finding = Finding(Kind.NOISE, 1, 0.5, "high variance", ("a",), ("p",))
    incident = Incident(Topic.SOURCE, "press", "pi", 1.0, (finding,), True, 3)
    history.record_incident(incident, False)
    assert read_committed_json(history, "SELECT incident FROM incidents") == {
        "topic": "source",
        "subject": "press",
        "node": "pi",
        "opened_at": 1.0,
        "findings": [
            {
                "kind": "noise",
                "level": 1,
                "confidence": 0.5,
                "evidence": "high variance",
                "channels": ["a"],
                "pipelines": ["p"],
                "mode": "",
            }
        ],
        "standby_affected": True,
        "relapses": 3,
        "closed_at": None,
        "maskable_channels": [],
        "bundle_failed": False,
    }
    assert history.read_open_incidents() == {incident: False}


def test_alarm_round_trips_with_the_released_keys(history: HistoryWriter):
    alarm = Alarm("press", 1.0, "task", ("leak",), True, True)
    history.record_alarm(alarm)
    assert read_committed_json(history, "SELECT alarm FROM alarms") == {
        "machine": "press",
        "opened_at": 1.0,
        "task_id": "task",
        "faults": ["leak"],
        "trusted": True,
        "drill": True,
        "closed_at": None,
        "sensors": [],
        "observed_at": None,
        "observed_until": None,
        "node": "",
        "notified_by_agent": False,
    }
    assert history.read_open_alarms() == [alarm]
