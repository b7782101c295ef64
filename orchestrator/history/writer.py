"""Writes the gateway's rows to the history, and reads back its state after a restart."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import NamedTuple

from fognode.machine_alarms import ALARM_ADAPTER
from orchestrator.core.attempts import Attempt
from orchestrator.core.incidents import Incident
from orchestrator.core.injections import HazardInjection
from orchestrator.core.membership import NodeStateChanged
from orchestrator.core.standing import (
    NO_OVERRIDES,
    ApplyMitigation,
    UndoMitigation,
)
from orchestrator.history import reader
from orchestrator.history.database import open_history
from orchestrator.history.group_commit import GroupCommit
from pipelines.alarms import Alarm

_IDS_PER_QUERY = 64


class StoredTask(NamedTuple):
    sequence_number: int
    machine: str
    digest: bytes
    result: bytes | None


class BundleChange(NamedTuple):
    """A row of `bundle_changes`, without its machine."""

    at: float = 0.0
    previous_digest: str = ""
    failed_digest: str = ""


class HistoryWriter:
    def __init__(self, path: Path) -> None:
        self.commits = GroupCommit(open_history(path, create=True))
        self.read_connection = open_history(path)
        self._write = self.commits.add_row

    def record_machine(self, name: str, preferred_node: str, policy: str, bundle: str) -> None:
        self._write("REPLACE INTO machines VALUES (?,?,?,?)", name, preferred_node, policy, bundle)

    def delete_other_machines(self, names: Iterable[str]) -> None:
        """Keep only the rows of `names`, whether their commit runs before or after this one."""
        statement = "DELETE FROM machines WHERE name NOT IN (SELECT value FROM json_each(?))"
        self._write(statement, json.dumps(list(names)))

    def record_task(
        self,
        sequence_number: int,
        task_id: str,
        machine: str,
        digest: bytes,
        now: float,
        deadline: float,
    ) -> None:
        row = sequence_number, task_id, machine, digest, now, deadline
        self._write("INSERT INTO tasks VALUES (?,?,?,?,?,?)", *row)

    def record_result(self, sequence_number: int, result: bytes, now: float) -> None:
        self._write("INSERT INTO outcomes VALUES (NULL,?,?,?)", sequence_number, now, result)

    def record_completion_watermark(self, sequence_number: int) -> None:
        self._write("REPLACE INTO settled VALUES (1,?)", sequence_number)

    def record_attempt(
        self, sequence_number: int, attempt: Attempt, now: float, failure_reason: str | None = None
    ) -> None:
        mitigated = attempt.overrides is not NO_OVERRIDES and attempt.overrides != NO_OVERRIDES
        row = sequence_number, attempt.node, mitigated, attempt.sent_at, now, failure_reason
        self._write("INSERT INTO attempts VALUES (?,?,?,?,?,?)", *row)

    def record_labels(self, sequence_number: int, labels: Sequence[str], now: float) -> None:
        self._write("REPLACE INTO labels VALUES (?,?,?)", sequence_number, now, json.dumps(labels))

    def record_node_state(self, event: NodeStateChanged) -> None:
        self._write("INSERT INTO node_states VALUES (?,?,?)", event.at, event.node, event.state)

    def record_drain(self, node: str, drained: bool) -> None:
        self._write("REPLACE INTO drained VALUES (?,?)", node, drained)

    def record_sample(self, node: str, at: float, metrics: bytes) -> None:
        self._write("INSERT OR IGNORE INTO samples VALUES (?,?,?)", node, at, metrics)

    def record_policy_error(self, message: str, now: float) -> None:
        self._write("INSERT OR IGNORE INTO complaints VALUES (?,?)", message, now)

    def record_incident(self, incident: Incident, injected: bool) -> None:
        text = reader.INCIDENT_ADAPTER.dump_json(incident, by_alias=True).decode()
        row = incident.id, incident.closed_at, injected, text
        self._write("REPLACE INTO incidents VALUES (NULL,?,?,?,?)", *row)

    def record_alarm(self, alarm: Alarm) -> None:
        row = alarm.id, alarm.closed_at, alarm.drill, ALARM_ADAPTER.dump_json(alarm).decode()
        self._write("REPLACE INTO alarms VALUES (NULL,?,?,?,?)", *row)

    def record_agent_notification(
        self, notification_id: str, receiver: str, body: str, now: float
    ) -> None:
        row = now, notification_id, receiver, body
        self._write("INSERT OR IGNORE INTO agent_notifications VALUES (NULL,?,?,?,?)", *row)

    def record_rollout(
        self, machine: str, bundle: str, state: str, detail: str, now: float
    ) -> None:
        row = now, machine, bundle, state, detail
        self._write("INSERT INTO rollouts VALUES (NULL,?,?,?,?,?)", *row)

    def record_bundle_change(self, machine: str, change: BundleChange) -> None:
        self._write("REPLACE INTO bundle_changes VALUES (?,?,?,?)", machine, *change)

    def record_probe_revocation(self, probe_id: int, node: str, reason: str, now: float) -> None:
        row = probe_id, now, node, reason
        self._write("INSERT OR IGNORE INTO revoked_probes VALUES (?,?,?,?)", *row)

    def record_injection(self, injection: HazardInjection) -> None:
        self._write("REPLACE INTO drills VALUES (?,?,?,?,?)", *astuple(injection))

    def record_mitigation(self, command: ApplyMitigation | UndoMitigation, now: float) -> None:
        undone_at = now if isinstance(command, UndoMitigation) else None
        self._write(
            "INSERT INTO mitigations VALUES (?,?,?,?,?,?)"
            " ON CONFLICT DO UPDATE SET undone_at = excluded.undone_at",
            *astuple(command.mitigation),
            now,
            undone_at,
        )

    def find_task(self, task_id: str) -> StoredTask | None:
        row = self.read_connection.execute(
            "SELECT tasks.number, machine, digest, result FROM tasks"
            " LEFT JOIN outcomes ON task = tasks.number WHERE id = ?",
            (task_id,),
        ).fetchone()
        return StoredTask(*row) if row else None

    def find_stored_ids(self, task_ids: Sequence[str]) -> set[str]:
        """Return the stored ones of `task_ids`, much faster than a `find_task` call for each."""
        stored_ids: set[str] = set()
        for start in range(0, len(task_ids), _IDS_PER_QUERY):
            chunk = task_ids[start : start + _IDS_PER_QUERY]
            query = f"SELECT id FROM tasks WHERE id IN ({','.join('?' * len(chunk))})"
            stored_ids.update(task_id for (task_id,) in self.read_connection.execute(query, chunk))
        return stored_ids

    def get_next_sequence_number(self) -> int:
        query = "SELECT max(number) + 1 FROM tasks UNION SELECT task FROM settled"
        return max(int(number or 1) for (number,) in self.read_connection.execute(query))

    def read_unfinished_tasks(self, now: float) -> dict[str, tuple[int, float]]:
        """Return, by id, the sequence number and deadline of each accepted task without a result.

        Each timeout restarts at `now`, for at most 60 s, so a sender can resend after any outage.
        """
        rows = self.read_connection.execute(
            "SELECT id, number, max(deadline, ? + min(deadline - accepted_at, 60)) FROM tasks"
            " WHERE number >= coalesce((SELECT task FROM settled), 0)"
            " AND NOT EXISTS (SELECT 1 FROM outcomes WHERE task = tasks.number)",
            (now,),
        )
        return {task_id: (number, deadline) for task_id, number, deadline in rows}

    def read_open_incidents(self) -> dict[Incident, bool]:
        """Return the open incidents, each mapped to whether an injection caused it."""
        rows = self.read_connection.execute(
            "SELECT incident, drill FROM incidents WHERE closed_at IS NULL"
        )
        return {reader.INCIDENT_ADAPTER.validate_json(text): bool(drill) for text, drill in rows}

    def read_open_alarms(self) -> list[Alarm]:
        rows = self.read_connection.execute("SELECT alarm FROM alarms WHERE closed_at IS NULL")
        return [ALARM_ADAPTER.validate_json(text) for (text,) in rows]

    def read_active_mitigations(self) -> list[reader.MitigationRow]:
        return reader.read_mitigations(self.read_connection, "undone_at IS NULL")

    def record_source_assignments(self, source_agents: Mapping[str, str]) -> set[tuple[str, str]]:
        """Record each machine's source agent; return all (machine, agent) pairs ever recorded."""
        for pair in source_agents.items():
            self._write("INSERT OR IGNORE INTO duties VALUES (?,?)", *pair)
        return {
            *source_agents.items(),
            *self.read_connection.execute("SELECT machine, node FROM duties"),
        }

    def read_bundle_changes(self) -> dict[str, BundleChange]:
        rows = self.read_connection.execute("SELECT * FROM bundle_changes")
        return {machine: BundleChange(*fields) for machine, *fields in rows}

    def read_drained_nodes(self) -> frozenset[str]:
        rows = self.read_connection.execute("SELECT node FROM drained WHERE drained")
        return frozenset(node for (node,) in rows)

    def read_latest_injections(self) -> list[HazardInjection]:
        """Return the latest injection of each kind on each subject."""
        rows = self.read_connection.execute(
            "SELECT subject, on_node, kind, max(started_at), ends_at FROM drills GROUP BY 1, 2, 3"
        )
        return [HazardInjection(subject, bool(on_node), *rest) for subject, on_node, *rest in rows]
