"""Files from earlier releases are readable; those from later ones are rejected unmodified."""

import contextlib
import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from fognode.notifications.config import NotificationSettings
from fognode.notifications.outbox import NotificationOutbox
from fognode.sources.spool import Spool, get_row_offset_key, get_spool_path
from fognode.sqlite_schema import DatabaseSchema
from fognode.window_store import LABELLED, load_windows
from fognode.wire.errors import PlantError
from fognode.wire.result import Result
from fognode.wire.state_directory import PeerRole, validate_state_directory
from fognode.wire.token import JoinToken
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.history import reader
from orchestrator.history.database import open_history
from orchestrator.history.writer import HistoryWriter
from orchestrator.notifications.history_poller import HistoryPoller
from orchestrator.serving.bundle_archive import read_active_manifest
from orchestrator.serving.peer_registry import PeerRegistry
from pipelines.bundle import Bundle
from pipelines.errors import InputError
from pipelines.guard.guard import Guard
from tests.formats.names import CHANNELS, CLASSES, MACHINE, NODE, TASK_ID


def test_sample_bundle_predicts_and_matches_stored_digest(samples):
    bundle = Bundle.open(samples / "bundle")
    x, y = bundle.reference.x, bundle.reference.y
    predictions = Guard(bundle).answer([x[y == 0], x[y == 1]])
    assert [np.median(prediction.classes) for prediction in predictions] == [0, 1]
    assert read_active_manifest(samples / "plant", MACHINE) == bundle.manifest


def test_sample_history_restores_gateway_state(samples):
    history = HistoryWriter(samples / "plant" / "history.sqlite")
    result = Result.from_proto(reader.read_results(history.read_connection)[TASK_ID].result)
    assert (result.node, len(result.labels), result.labels[0]) == (NODE, 40, "healthy")
    assert [alarm.faults for alarm in history.read_open_alarms()] == [CLASSES[1:]]
    assert CHANNELS[1] in next(iter(history.read_open_incidents())).findings[0].evidence
    assert (history.get_next_sequence_number(), history.read_unfinished_tasks(0)) == (9, {})


def test_sample_state_directory_keeps_peers_windows_and_notifications(samples):
    state_directory = samples / "plant"
    assert (
        validate_state_directory(state_directory),
        validate_state_directory(samples / "agent"),
    ) == (
        PeerRole.OPERATOR,
        PeerRole.AGENT,
    )
    with PeerRegistry(state_directory) as peers:
        assert peers.list_names(PeerRole.AGENT) == {NODE}
    windows = load_windows(state_directory, MACHINE, [LABELLED])
    assert (windows.x.shape, set(windows.labels)) == ((40, 3, 8), {CLASSES[1]})
    with (
        NotificationOutbox(state_directory) as outbox,
        contextlib.closing(open_history(state_directory / "history.sqlite")) as history,
    ):
        backlogs = outbox.get_backlogs()
        assert outbox.get_next_notification("webhook", 0)[1]["subject"] == MACHINE
        HistoryPoller(
            history, outbox, NotificationSettings(webhook="http://127.0.0.1/", incident_after_s=0)
        ).poll_history(0)
        assert outbox.get_backlogs() == backlogs, "a notification was queued twice"


def test_sample_spool_keeps_results_and_unconsumed_rows(samples):
    with contextlib.closing(Spool(get_spool_path(samples / "agent", MACHINE))) as spool:
        (message,) = spool.read_messages_after(0, 10, 1 << 20)
        row_offset = int.from_bytes(spool.get_offset(get_row_offset_key("source")))
        rows = spool.read_rows("source", row_offset, CHANNELS, 1 << 20)
    assert (
        Result.from_proto(pb.AgentResult.FromString(message.content).result).labels
        == ["healthy"] * 2
    )
    np.testing.assert_allclose(rows.x, [[60, 1500, 3]] * 3, rtol=0.5)


OPENERS = {
    "plant/history.sqlite": open_history,
    "plant/roster.sqlite": lambda path: PeerRegistry(path.parent),
    "plant/notices.sqlite": lambda path: NotificationOutbox(path.parent),
    "plant/windows.sqlite": lambda path: load_windows(path.parent, MACHINE),
    "agent/sources/*.sqlite": Spool,
    "plant/fogward-state.json": lambda path: validate_state_directory(path.parent),
    "bundle/bundle.json": lambda path: Bundle.open(path.parent),
}


@pytest.mark.parametrize("pattern", OPENERS)
def test_newer_or_corrupt_file_is_rejected_unmodified(samples, pattern):
    (path,) = samples.glob(pattern)
    if path.suffix == ".json":
        path.write_text(json.dumps({"format": 99, "fogward_bundle": 99}))
    else:
        sqlite3.connect(path).execute("PRAGMA user_version=99").connection.close()
    for content, expected_message in (
        (path.read_bytes(), "format 99.*pgrade Fogward"),
        (b"rot" * 999, "damaged"),
    ):
        path.write_bytes(content)
        with pytest.raises((InputError, PlantError), match=expected_message):
            OPENERS[pattern](path)
        assert path.read_bytes() == content


def test_newer_token_is_rejected_with_cause():
    with pytest.raises(PlantError, match="newer Fogward"):
        JoinToken.decode("fogward2_abc")


SCHEMA_V1 = DatabaseSchema("test", ("CREATE TABLE t (n);\nINSERT INTO t VALUES (1);",), "", "")


def test_migration_runs_once_under_concurrent_opens(tmp_path):
    path = tmp_path / "t"
    schema_v2 = replace(SCHEMA_V1, migrations=(*SCHEMA_V1.migrations, "UPDATE t SET n = n + 1;"))
    SCHEMA_V1.open_database(path).close()
    with ThreadPoolExecutor(8) as pool:
        connections = list(pool.map(schema_v2.open_database, [path] * 8))
    assert {connection.execute("SELECT n FROM t").fetchall()[0] for connection in connections} == {
        (2,)
    }


def test_failed_migration_is_rolled_back(tmp_path):
    SCHEMA_V1.open_database(path := tmp_path / "t").close()
    with pytest.raises(InputError):
        replace(
            SCHEMA_V1, migrations=(*SCHEMA_V1.migrations, "DELETE FROM t;\nDROP TABLE absent;")
        ).open_database(path)
    assert SCHEMA_V1.open_database(path).execute("SELECT n FROM t").fetchall() == [(1,)]


def test_foreign_database_is_rejected(tmp_path):
    sqlite3.connect(path := tmp_path / "t").execute("CREATE TABLE theirs (n)").connection.close()
    with pytest.raises(InputError, match="not a Fogward"):
        SCHEMA_V1.open_database(path)
