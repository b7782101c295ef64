"""Reads whole tables of a history. Every query is safe while the gateway writes."""

import sqlite3
from dataclasses import dataclass

import numpy as np
from pydantic import TypeAdapter

from fognode.wire.tensors import VALUE_DTYPE
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.incidents import Incident
from orchestrator.core.standing import Action, ActiveMitigation
from pipelines.arrays import Floats
from pipelines.runtime_metrics import OBSERVED_METRICS

INCIDENT_ADAPTER = TypeAdapter(Incident)


@dataclass(frozen=True, slots=True)
class StoredResult:
    digest: bytes
    at: float
    result: pb.Result


@dataclass(frozen=True, slots=True)
class AttemptRow:
    task_id: str
    node: str
    mitigated: bool
    sent_at: float
    ended_at: float
    failure_reason: str | None


@dataclass(frozen=True, slots=True)
class MitigationRow:
    mitigation: ActiveMitigation
    applied_at: float
    undone_at: float | None


def read_results(database: sqlite3.Connection) -> dict[str, StoredResult]:
    rows = database.execute(
        "SELECT id, digest, at, result FROM outcomes JOIN tasks ON tasks.number = task ORDER BY at"
    )
    return {
        task_id: StoredResult(digest, at, pb.Result.FromString(result))
        for task_id, digest, at, result in rows
    }


def read_attempts(database: sqlite3.Connection) -> list[AttemptRow]:
    rows = database.execute(
        "SELECT id, node, mitigated, sent_at, ended_at, lost FROM attempts"
        " JOIN tasks ON number = task ORDER BY lost IS NULL, sent_at"
    )
    return [AttemptRow(task, node, bool(mitigated), *rest) for task, node, mitigated, *rest in rows]


def read_incidents(database: sqlite3.Connection) -> list[Incident]:
    rows = database.execute("SELECT incident FROM incidents")
    return sorted(
        (INCIDENT_ADAPTER.validate_json(text) for (text,) in rows),
        key=lambda incident: incident.opened_at,
    )


def read_mitigations(
    database: sqlite3.Connection, condition: str = "TRUE", *values: object
) -> list[MitigationRow]:
    """Return the mitigations that match the SQL `condition` with `values`, oldest first."""
    rows = database.execute(
        "SELECT incident, action, subject, target, applied_at, undone_at FROM mitigations"
        f" WHERE {condition} ORDER BY applied_at",
        values,
    )
    return [
        MitigationRow(
            ActiveMitigation(incident, Action(action), subject, target), applied_at, undone_at
        )
        for incident, action, subject, target, applied_at, undone_at in rows
    ]


def read_active_digests(database: sqlite3.Connection) -> dict[str, str]:
    return dict(database.execute("SELECT name, bundle FROM machines"))


def read_policy_errors(database: sqlite3.Connection) -> list[str]:
    return [message for (message,) in database.execute("SELECT message FROM complaints")]


def read_observations(database: sqlite3.Connection, node: str) -> tuple[Floats, Floats]:
    """Return `node`'s sample times, shape (n,), and observations, (n, `OBSERVED_METRICS`)."""
    query = "SELECT at, metrics FROM samples WHERE node = ? ORDER BY at"
    rows = database.execute(query, (node,)).fetchall()
    observations = np.full((len(rows), len(OBSERVED_METRICS)), np.nan, np.float32)
    for observation, (_, metrics) in zip(observations, rows, strict=True):
        values = np.frombuffer(metrics, VALUE_DTYPE)
        observation[: len(values)] = values
    return np.array([at for at, _ in rows]), observations
