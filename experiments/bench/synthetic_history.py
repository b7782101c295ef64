"""Generates the history of a long-running plant.

A few hundred simulated results are repeated. Alarms, incidents, lost attempts and labels occur at
fixed rates, so that every table grows as in a real history.
"""

import json
import sqlite3
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fognode.machine_alarms import ALARM_ADAPTER
from fognode.wire.state_directory import PeerRole, create_state_directory
from fognode.wire.tensors import CLASS_INDEX_DTYPE, to_tensor
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.incidents import Incident, Topic
from orchestrator.history.database import open_directory_history
from orchestrator.history.reader import INCIDENT_ADAPTER
from pipelines.alarms import Alarm
from pipelines.guard.answer import Finding
from pipelines.kinds import Kind

RESULT_INTERVAL_S = 0.1
RESULTS_PER_ALERT = 1000
"""There is one alarm, one incident and one lost attempt per this many results."""
_RESULTS_PER_LABEL = 50
_DISTINCT_RESULT_COUNT = 257
_CLASSES = ("healthy", "wear", "leak")
_NODE = "agent-1"
_TASK_ID_FORMAT = "task-%024d"

_INSERT_STATEMENTS = (
    f"""INSERT INTO tasks
    WITH RECURSIVE copies (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies LIMIT :results)
    SELECT n, printf('{_TASK_ID_FORMAT}', n), name, randomblob(32),
        :start + n * :step, :start + n * :step + 30
    FROM copies CROSS JOIN names ON names.rowid = 1 + n % :machines""",
    f"""INSERT INTO outcomes SELECT number, number, accepted_at + 0.01, result
    FROM tasks CROSS JOIN answers ON answers.rowid = 1 + number % {_DISTINCT_RESULT_COUNT}""",
    f"""INSERT INTO attempts SELECT number, '{_NODE}', 0, accepted_at, accepted_at + 0.01, NULL
    FROM tasks""",
    f"""INSERT INTO attempts SELECT number, 'agent-2', 0, accepted_at, accepted_at, 'it went silent'
    FROM tasks WHERE number % {RESULTS_PER_ALERT} = 1""",
    f"""INSERT INTO labels SELECT number, accepted_at, :truth
    FROM tasks WHERE number % {_RESULTS_PER_LABEL} = 0""",
    "REPLACE INTO settled VALUES (1, :results + 1)",
)


def format_task_id(sequence_number: int) -> str:
    """Return the id of a generated task. `sequence_number` starts at 1."""
    return _TASK_ID_FORMAT % sequence_number


def write_history(
    state_directory: Path,
    machines: Sequence[str],
    result_count: int,
    windows_per_result: int,
    now: float,
) -> None:
    """Create `state_directory`, with a history whose last result is 60 s before `now`."""
    create_state_directory(state_directory, PeerRole.OPERATOR)
    start = now - 60 - result_count * RESULT_INTERVAL_S
    parameters = {
        "results": result_count,
        "machines": len(machines),
        "start": start,
        "step": RESULT_INTERVAL_S,
        "truth": json.dumps(["healthy"] * windows_per_result),
    }
    with open_directory_history(state_directory, create=True) as history:
        history.executescript(
            "PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF;"
            "CREATE TEMP TABLE names (name); CREATE TEMP TABLE answers (result)"
        )
        with history:
            history.executemany("INSERT INTO names VALUES (?)", zip(machines))
            history.executemany(
                "INSERT INTO answers VALUES (?)", zip(_build_serialized_results(windows_per_result))
            )
            for statement in _INSERT_STATEMENTS:
                history.execute(statement, parameters)
            for alert_index, task_number in enumerate(range(1, result_count, RESULTS_PER_ALERT)):
                opened_at = start + task_number * RESULT_INTERVAL_S
                closed_at = min(opened_at + 5 + alert_index % 60, now - 60)
                machine = machines[alert_index % len(machines)]
                _insert_alerts(history, machine, format_task_id(task_number), opened_at, closed_at)
        history.execute("PRAGMA journal_mode=WAL")


def _build_serialized_results(window_count: int) -> list[bytes]:
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet((4, 0.5, 0.5), (_DISTINCT_RESULT_COUNT, window_count))
    predictions = (
        pb.Prediction(
            classes=task_probabilities.argmax(1).astype(CLASS_INDEX_DTYPE).tobytes(),
            probabilities=to_tensor(task_probabilities),
            status=bytes([rng.choice([pb.OK, pb.UNTRUSTED], p=(0.95, 0.05))] * window_count),
        )
        for task_probabilities in probabilities
    )
    results = (
        pb.Result(prediction=prediction, node=_NODE, class_names=_CLASSES)
        for prediction in predictions
    )
    return [result.SerializeToString() for result in results]


def _insert_alerts(
    history: sqlite3.Connection, machine: str, task_id: str, opened_at: float, closed_at: float
) -> None:
    alarm = Alarm(machine, opened_at, task_id, ("wear",), trusted=True, closed_at=closed_at)
    findings = (Finding(Kind.SENSOR_FAILURE, 1, 0.9, "flow is stuck", ("flow",)),)
    incident = Incident(Topic.SOURCE, machine, _NODE, opened_at, findings, closed_at=closed_at)
    for table, record_id, record_json in (
        ("alarms", alarm.id, ALARM_ADAPTER.dump_json(alarm)),
        ("incidents", incident.id, INCIDENT_ADAPTER.dump_json(incident, by_alias=True)),
    ):
        row = record_id, closed_at, record_json.decode()
        history.execute(f"INSERT INTO {table} VALUES (NULL, ?, ?, 0, ?)", row)
    history.execute("INSERT INTO node_states VALUES (?, ?, 'ready')", (opened_at, _NODE))
