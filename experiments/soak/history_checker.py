"""Checks a history against the client's log. Each invariant is a query that must return no row.

It shares no logic with the gateway, so that a bug there cannot hide itself. Its only import from
the product is the generated protobuf code, to decode stored results. The keys of the query
dictionaries are the keys in `verdict.json`.
"""

import contextlib
import json
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from experiments.soak import run_files
from fognode.wire.v1.fogward_pb2 import Result, Status

RELATIVE_TOLERANCE = 0.002
"""For comparing probabilities. The outputs for any two inputs differ by at least ten times this."""
MAX_OVERDUE_S = 120.0
_MAX_EXAMPLES = 5
_ERROR_FIELDS = "code", "message"
_PREDICTION_FIELDS = "node", "labels", "status", "probabilities"

_CREATE_TABLES_SQL = """
CREATE TABLE sent (task, at, machine, rows, short_timeout);
CREATE TABLE replies (task, at, code, payload);
CREATE TABLE recorded (number, task, code, node, payload, probabilities, status);
"""
_CREATE_VIEWS_SQL = """
CREATE INDEX sent_by_task ON sent (task);
CREATE INDEX replies_by_task ON replies (task);
CREATE INDEX recorded_by_number ON recorded (number);
CREATE TABLE ended AS
    SELECT t.id, t.machine, t.accepted_at, r.* FROM h.tasks t JOIN recorded r USING (number);
CREATE INDEX ended_by_id ON ended (id);
-- After `unreachable` the task's state is unknown. A refusal means that it was not accepted.
CREATE VIEW refused AS SELECT * FROM replies WHERE code IN ('queue_full', 'history_unwritable');
CREATE VIEW final AS SELECT * FROM replies
    WHERE coalesce(code, '') NOT IN ('unreachable', 'queue_full', 'history_unwritable');
CREATE TABLE compared AS
    SELECT id, matches_expected(machine, rows, probabilities, status) AS matches
    FROM ended JOIN (SELECT DISTINCT task AS id, rows FROM sent) USING (id) WHERE code IS NULL;
"""
INVARIANT_QUERIES = {
    "damaged": "SELECT * FROM pragma_integrity_check WHERE integrity_check != 'ok'",
    "lost": "SELECT task FROM sent EXCEPT SELECT id FROM ended",
    "never ended": "SELECT id FROM h.tasks WHERE number NOT IN (SELECT task FROM h.outcomes)",
    "ended twice": "SELECT id FROM ended GROUP BY id HAVING count(*) > 1",
    "never sent": "SELECT id FROM h.tasks EXCEPT SELECT task FROM sent",
    "outcome of no task": "SELECT task FROM h.outcomes EXCEPT SELECT number FROM h.tasks",
    "misfiled": """
        SELECT id FROM ended e WHERE task != id
        OR EXISTS (SELECT 1 FROM sent WHERE task = e.id AND machine != e.machine)""",
    "neither answer nor error": "SELECT id FROM ended WHERE code = ''",
    "never told": "SELECT task FROM sent EXCEPT SELECT task FROM final",
    "left waiting": """
        SELECT task FROM sent s GROUP BY task
        HAVING count(*) != (SELECT count(*) FROM replies WHERE task = s.task)""",
    "told otherwise": """
        SELECT DISTINCT f.task FROM final f LEFT JOIN ended e ON id = f.task
        WHERE f.payload IS NOT e.payload""",
    "refused though accepted": """
        SELECT DISTINCT id FROM refused JOIN h.tasks ON id = task WHERE accepted_at < at - 1""",
    "another input's answer": "SELECT id FROM compared WHERE NOT matches",
    "not one answering attempt": """
        SELECT id FROM ended e WHERE (code IS NULL) != (
            SELECT count(*) FROM h.attempts WHERE task = e.number AND lost IS NULL
        ) OR EXISTS (
            SELECT 1 FROM h.attempts WHERE task = e.number AND lost IS NULL AND node != e.node
        )""",
    "overdue": f"""
        SELECT id FROM h.tasks t JOIN h.outcomes ON task = t.number
        WHERE at > deadline + {MAX_OVERDUE_S}""",
    "failed though patient": """
        SELECT id FROM ended e
        WHERE code IS NOT NULL AND NOT EXISTS (SELECT 1 FROM sent WHERE task = e.id
        AND short_timeout)""",
}
_COUNT_QUERIES = {
    "sent": "SELECT count(DISTINCT task) FROM sent",
    "sendings": "SELECT count(*) FROM sent",
    "results": "SELECT count(*) FROM ended WHERE code IS NULL",
    "results held against their input": "SELECT count(matches) FROM compared",
    "results from the cloud": "SELECT count(*) FROM ended WHERE node = 'cloud'",
    "attempts lost": "SELECT count(lost) FROM h.attempts",
    "open across a restart": """
        SELECT count(DISTINCT t.number) FROM h.tasks t JOIN h.outcomes o ON o.task = t.number,
        json_each(:restarts) WHERE value BETWEEN accepted_at AND o.at""",
}
_ERROR_COUNT_QUERIES = {
    "recorded errors": "SELECT code, count(*) FROM ended WHERE code IS NOT NULL GROUP BY code",
    "passing errors": """
        SELECT code, count(*) FROM replies
        WHERE code NOT IN (SELECT coalesce(code, '') FROM final) GROUP BY code""",
}


@dataclass(frozen=True)
class HistoryCheckResult:
    broken: dict[str, str]
    """For each violated invariant, the number of violations and the first few task ids."""
    figures: dict[str, int]
    errors: dict[str, dict[str, int]]


def check_history(run_directory: Path, restart_times: list[float]) -> HistoryCheckResult:
    """Run every query on the stored run in `run_directory`.

    `restart_times` are times at which no gateway was running. They affect one count and no
    invariant.
    """
    expected_by_machine = dict(np.load(run_directory / run_files.EXPECTED_PROBABILITIES_FILE))

    def matches_expected_probabilities(
        machine: str, rows: str, probabilities: bytes, status: bytes
    ) -> bool | None:
        """Compare the OK windows, or return None if there is none: a repair changes the output."""
        expected = (
            expected_by_machine[machine][json.loads(rows)]
            if machine in expected_by_machine
            else np.empty(0)
        )
        if (expected.nbytes, len(expected)) != (len(probabilities), len(status)):
            return False
        actual = np.frombuffer(probabilities, "<f4").reshape(expected.shape)
        is_ok = [window_status == Status.OK for window_status in status]
        is_close = np.abs(actual - expected) <= RELATIVE_TOLERANCE * expected + 1e-10
        return bool(is_close[is_ok].all()) if any(is_ok) else None

    with contextlib.closing(sqlite3.connect("", uri=True)) as database:
        history_uri = (run_directory / run_files.HISTORY_FILE).resolve().as_uri()
        database.execute("ATTACH ? AS h", (f"{history_uri}?mode=ro",))
        database.create_function("matches_expected", 4, matches_expected_probabilities)
        database.executescript(_CREATE_TABLES_SQL)
        _load_client_log(database, run_directory / run_files.CLIENT_LOG)
        database.executemany(
            "INSERT INTO recorded VALUES (?,?,?,?,?,?,?)", _iter_recorded_results(database)
        )
        database.executescript(_CREATE_VIEWS_SQL)
        violations = {
            rule: database.execute(query).fetchall() for rule, query in INVARIANT_QUERIES.items()
        }

        return HistoryCheckResult(
            {
                rule: f"{len(rows):,}, such as "
                + ", ".join(str(row[0]) for row in rows[:_MAX_EXAMPLES])
                for rule, rows in violations.items()
                if rows
            },
            {
                name: database.execute(sql, {"restarts": json.dumps(restart_times)}).fetchone()[0]
                for name, sql in _COUNT_QUERIES.items()
            },
            {
                name: dict(database.execute(sql).fetchall())
                for name, sql in _ERROR_COUNT_QUERIES.items()
            },
        )


def _load_client_log(database: sqlite3.Connection, path: Path) -> None:
    for entry in run_files.read_entries(path):
        prefix = entry["task"], entry["at"]
        if entry["event"] == "sent":
            submission = entry["machine"], json.dumps(entry["rows"]), entry["hasty"]
            database.execute("INSERT INTO sent VALUES (?,?,?,?,?)", (*prefix, *submission))
        else:
            fields = _ERROR_FIELDS if "code" in entry else _PREDICTION_FIELDS
            reply = entry.get("code"), json.dumps([entry[name] for name in fields])
            database.execute("INSERT INTO replies VALUES (?,?,?,?)", (*prefix, *reply))


def _iter_recorded_results(database: sqlite3.Connection) -> Iterator[tuple[object, ...]]:
    """Yield the rows of `recorded`. `payload` is what the client must have logged."""
    for number, blob in database.execute("SELECT task, result FROM h.outcomes").fetchall():
        result = Result.FromString(blob)
        prediction, error = result.prediction, result.error
        code, payload = error.code, json.dumps([error.code, error.message])
        if prediction.status:
            names = dict(enumerate(result.class_names))
            labels = [
                names.get(index, "unknown") for index in memoryview(prediction.classes).cast("h")
            ]
            status = [Status.keys()[value].lower() for value in prediction.status]
            payload = json.dumps([result.node, labels, status, prediction.probabilities.data.hex()])
        prefix = number, result.task_id, None if prediction.status else code, result.node
        yield *prefix, payload, prediction.probabilities.data, prediction.status
