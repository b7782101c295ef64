"""Stores and queries what operators did. The overrides in effect are derived from these rows."""

import sqlite3
from dataclasses import dataclass
from typing import Literal

from pydantic import TypeAdapter

from fognode.notifications.messages import build_group_key, list_alarm_facts
from fognode.window_labels import PERIOD_ADAPTER, LabelPeriod
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.history.group_commit import GroupCommit
from pipelines.alarms import Alarm

MAX_LABEL_PERIODS = 100
"""An agent is sent this many of a machine's latest labelled periods."""
_HAS_PERIOD = "json_extract(action, '$.period') IS NOT NULL"

ActionKind = Literal[
    "acknowledge",
    "shelve",
    "close",
    "label",
    "disable_channel",
    "enable_channel",
    "rollback",
    "reload",
]


@dataclass(frozen=True, slots=True)
class ReloadChanges:
    added: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    unapplied_keys: tuple[str, ...] = ()
    """The plant file's keys that have changed, and that only a restart applies."""


@dataclass(frozen=True, slots=True)
class OperatorAction:
    at: float
    actor: str
    action: ActionKind
    machine: str
    """Empty for a reload."""
    target: str
    """The alarm id, the label, the channel, or the digest of the bundle that was restored."""
    summary: str
    """A sentence that starts with `actor`."""
    note: str = ""
    drill: bool = False
    """Whether the alarm is a drill's."""
    alarm_facts: tuple[str, ...] = ()
    """What the operator knew of the alarm, as `list_alarm_facts` returns it."""
    shelved_until: float | None = None
    is_true_alarm: bool | None = None
    closes_agent_alarm: bool = False
    """Whether the alarm was open, and tracked by an agent."""
    period: LabelPeriod | None = None
    window_count: int | None = None
    """The number of stored windows in `period`. None if an agent stores the machine's windows."""
    changes: ReloadChanges | None = None

    def covers_alarm(self, alarm: Alarm) -> bool:
        """Return whether `alarm` has no fact that the alarm of this action did not have."""
        is_same_machine = (self.machine, self.drill) == (alarm.machine, alarm.drill)
        return is_same_machine and list_alarm_facts(alarm).issubset(self.alarm_facts)


ACTION_ADAPTER = TypeAdapter(OperatorAction)


@dataclass(frozen=True, slots=True)
class AlarmHandling:
    acknowledgement: OperatorAction | None
    shelving: OperatorAction | None
    """A shelving that is in effect and covers the alarm. It may be that of an earlier alarm."""
    closure: OperatorAction | None


def record_action(commits: GroupCommit, action: OperatorAction) -> None:
    ends_at = None if action.action == "disable_channel" else action.shelved_until or action.at
    row = action.at, ends_at, action.action, action.machine, action.target
    commits.add_row(
        "INSERT INTO operator_actions VALUES (NULL,?,?,?,?,?,?)",
        *row,
        ACTION_ADAPTER.dump_json(action).decode(),
    )


def end_action(commits: GroupCommit, action: OperatorAction, now: float) -> None:
    """End the effect of `action`, a shelving or a disabled channel."""
    commits.add_row(
        "UPDATE operator_actions SET ends_at = ? WHERE target = ? AND at = ? AND machine = ?",
        now,
        action.target,
        action.at,
        action.machine,
    )


def list_actions(
    database: sqlite3.Connection,
    *,
    machine: str | None = None,
    alarm_id: str | None = None,
    limit: int = 100,
) -> list[OperatorAction]:
    """Return the latest actions, newest first: all, or those on `machine` or on `alarm_id`."""
    filters = {"machine = ?": machine, "target = ?": alarm_id}
    values = {condition: value for condition, value in filters.items() if value is not None}
    return _query_actions(database, " AND ".join(values) or "1", *values.values(), limit=limit)


def list_disabled_channels(database: sqlite3.Connection) -> list[OperatorAction]:
    """Return the `disable_channel` actions that are in effect, newest first."""
    return _query_actions(database, "ends_at IS NULL")


def list_shelvings(database: sqlite3.Connection, now: float) -> list[OperatorAction]:
    """Return the `shelve` actions that are in effect at `now`, newest first."""
    return _query_actions(database, "ends_at > ? AND kind = 'shelve' AND ends_at > at", now)


def list_labelling_actions(database: sqlite3.Connection) -> list[OperatorAction]:
    """Return the actions that have a `period`, oldest first."""
    return _query_actions(database, _HAS_PERIOD)[::-1]


def find_latest_action(
    database: sqlite3.Connection, kind: ActionKind, alarm_id: str
) -> OperatorAction | None:
    actions = _query_actions(database, "target = ? AND kind = ?", alarm_id, kind, limit=1)
    return actions[0] if actions else None


def find_agent_closure(database: sqlite3.Connection, machine: str) -> OperatorAction | None:
    """Return the latest action that closed an alarm of `machine` that its agent was tracking."""
    condition = "machine = ? AND json_extract(action, '$.closes_agent_alarm')"
    return next(iter(_query_actions(database, condition, machine, limit=1)), None)


def read_alarm_handling(database: sqlite3.Connection, alarm: Alarm, now: float) -> AlarmHandling:
    return AlarmHandling(
        find_latest_action(database, "acknowledge", alarm.id),
        next((each for each in list_shelvings(database, now) if each.covers_alarm(alarm)), None),
        find_latest_action(database, "close", alarm.id),
    )


def read_overrides(database: sqlite3.Connection, machine: str, now: float) -> pb.OperatorOverrides:
    """Return the effect of the recorded actions on `machine`, at `now`."""
    disabled = _query_actions(database, "ends_at IS NULL AND machine = ?", machine)
    closure = find_agent_closure(database, machine)
    condition = f"machine = ? AND {_HAS_PERIOD}"
    labellings = _query_actions(database, condition, machine, limit=MAX_LABEL_PERIODS)
    return pb.OperatorOverrides(
        out_of_service_channels=sorted(action.target for action in disabled),
        shelvings=[
            encode_shelving(action)
            for action in list_shelvings(database, now)
            if action.machine == machine
        ],
        closed_alarm_id=closure.target if closure else "",
        label_periods=[
            PERIOD_ADAPTER.dump_json(action.period).decode()
            for action in reversed(labellings)
            if action.period
        ],
    )


def encode_shelving(action: OperatorAction) -> pb.AlarmShelving:
    return pb.AlarmShelving(
        group_key=build_group_key("alarm", action.machine, injected=action.drill),
        facts=action.alarm_facts,
        until=action.shelved_until or action.at,
    )


def _query_actions(
    database: sqlite3.Connection, condition: str, *values: object, limit: int = -1
) -> list[OperatorAction]:
    query = f"SELECT action FROM operator_actions WHERE {condition} ORDER BY number DESC LIMIT ?"
    rows = database.execute(query, (*values, limit))
    return [ACTION_ADAPTER.validate_json(text) for (text,) in rows]
