"""Writes rows directly into a history with the real schema, so a test controls every time."""

import asyncio
import json
from dataclasses import replace

import numpy as np

from fognode.machine_alarms import ALARM_ADAPTER
from fognode.wire.state_directory import PeerRole, create_state_directory
from fognode.wire.tensors import CLASS_INDEX_DTYPE, to_tensor
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.incidents import Incident, Topic
from orchestrator.history.database import HISTORY_FILE_NAME, open_history
from orchestrator.history.reader import INCIDENT_ADAPTER
from pipelines.alarms import Alarm
from pipelines.guard.answer import Finding
from pipelines.kinds import Kind

T0 = 1_900_000_000.0
"""2030-03-17 17:46:40 UTC."""
SPECIAL_CHARACTER_NAME = '=<b>[red]"pr\'ess/+#1"'
CLASSES = ("healthy", "=wear<i>")


def commit_pending_rows(history):
    """Run one commit of a `HistoryWriter` whose commit loop is not running."""

    async def commit():
        commit_loop = asyncio.create_task(history.commits.run_commit_loop())
        await history.commits.flush()
        commit_loop.cancel()

    asyncio.run(commit())


class HistoryBuilder:
    def __init__(self, state_directory, machines=("press",)):
        create_state_directory(state_directory, PeerRole.OPERATOR)
        self.state_directory = state_directory
        self.database = open_history(state_directory / HISTORY_FILE_NAME, create=True)
        self.database.execute("PRAGMA synchronous=OFF")
        for name in machines:
            self.insert_row("machines", name=name, home="", policy="default", bundle="ab" * 32)

    def insert_row(self, table, **row):
        with self.database:
            placeholders = ", ".join("?" * len(row))
            statement = f"REPLACE INTO {table} ({', '.join(row)}) VALUES ({placeholders})"
            return self.database.execute(statement, list(row.values())).lastrowid

    def add_result(self, task_id, at, classes=(0,), status=pb.OK, *, machine="press", **options):
        """Add a task with its attempts and result.

        `options` may have `truth`, `error`, `drill`, `note`, `lost` (a failed attempt's node and
        sent_at), and `extra` (a `pb.Result` to merge).
        """
        prediction = pb.Prediction(
            classes=np.array(classes, CLASS_INDEX_DTYPE).tobytes(),
            probabilities=to_tensor(np.eye(2)[list(classes)] * 0.8 + 0.1),
            status=bytes([status] * len(classes)),
            note=options.get("note", ""),
        )
        result = pb.Result(
            task_id=task_id,
            prediction=prediction,
            node="pi-1",
            class_names=CLASSES,
            drill=options.get("drill"),
        )
        result.MergeFrom(options.get("extra", pb.Result()))
        if "error" in options:
            result.error.CopyFrom(pb.Error(code=options["error"], message="no node answered"))
        failed_node, sent_at = options.get("lost", (None, at - 0.01))
        task = self.insert_row(
            "tasks", id=task_id, machine=machine, digest=b"", accepted_at=sent_at, deadline=at + 30
        )
        attempts = [(failed_node, sent_at, at - 0.01, "it went silent")] if failed_node else []
        for node, start, end, lost in [*attempts, ("pi-1", at - 0.01, at, None)]:
            self.insert_row(
                "attempts",
                task=task,
                node=node,
                mitigated=0,
                sent_at=start,
                ended_at=end,
                lost=lost,
            )
        self.insert_row("outcomes", task=task, at=at, result=result.SerializeToString())
        if "truth" in options:
            labels = json.dumps([CLASSES[index] for index in options["truth"]])
            self.insert_row("labels", task=task, at=at + 60, labels=labels)

    def add_alarm(self, machine="press", at=T0, faults=("wear",), *, drill=False):
        return self.save_alert(
            Alarm(machine, at, "lot-1", faults, trusted=True, drill=drill), drill
        )

    def add_incident(
        self, subject="press", at=T0, kind=Kind.SENSOR_FAILURE, *, drill=False, topic=None
    ):
        findings = (Finding(kind, 1, 0.9, f"<{subject}> looks wrong"),)
        return self.save_alert(
            Incident(topic or Topic.from_kind(kind), subject, "pi-1", at, findings), drill
        )

    def save_alert(self, alert, drill=False, **changes):
        alert = replace(alert, **changes)
        alert_type, adapter = (
            ("alarm", ALARM_ADAPTER) if isinstance(alert, Alarm) else ("incident", INCIDENT_ADAPTER)
        )
        stored = {alert_type: adapter.dump_json(alert, by_alias=True).decode()}
        self.insert_row(
            f"{alert_type}s", id=alert.id, closed_at=alert.closed_at, drill=drill, **stored
        )
        return alert

    def add_mitigation(self, incident, action, applied_at, undone_at=None):
        row = {"incident": incident.id, "action": action, "subject": incident.subject, "target": ""}
        self.insert_row("mitigations", **row, applied_at=applied_at, undone_at=undone_at)

    def add_rollout(self, state, bundle="cd" * 32, at=T0, machine="press"):
        self.insert_row(
            "rollouts", at=at, machine=machine, bundle=bundle, state=state, detail="F1 fell"
        )
