"""Deletes a history's oldest rows, in small batches, to enforce its age and size limits.

The file does not shrink: SQLite reuses the freed pages.
"""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from orchestrator.history.writer import HistoryWriter

PRUNE_INTERVAL_S = 5.0
_ROWS_PER_BATCH = 5_000
_SECONDS_PER_DAY = 86_400

_TASK_COLUMN_BY_TABLE = {
    "attempts": "task",
    "labels": "task",
    "outcomes": "task",
    "tasks": "number",
}
_END_TIME_COLUMN_BY_TABLE = {
    "alarms": "closed_at",
    "incidents": "closed_at",
    "mitigations": "undone_at",
    "rollouts": "at",
    "agent_notifications": "at",
    "drills": "ends_at",
    "operator_actions": "ends_at",
    "complaints": "at",
}


@dataclass(frozen=True)
class RetentionLimits:
    days: float = math.inf
    gigabytes: float = math.inf


async def run_retention_loop(
    history: HistoryWriter, retention: RetentionLimits, clock: Callable[[], float]
) -> NoReturn:
    while True:
        await asyncio.sleep(PRUNE_INTERVAL_S)
        while prune_oldest_batch(history, retention, clock()):
            await history.commits.flush()


def prune_oldest_batch(history: HistoryWriter, retention: RetentionLimits, now: float) -> bool:
    """Delete the oldest batch of tasks that exceed `retention`, and return whether there was one.

    A task is kept until its deadline regardless of size, because its sender may resend it. The
    exception is a task dated over a day ahead by a wrong clock, which would block all later ones.
    """
    read, write = history.read_connection.execute, history.commits.add_row
    cutoff = now - retention.days * _SECONDS_PER_DAY
    (size_bytes,) = read(
        "SELECT (page_count - freelist_count) * page_size"
        " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
    ).fetchone()
    is_full, last_number = size_bytes > retention.gigabytes * 1e9, None
    oldest_tasks = read(
        "SELECT number, accepted_at, deadline FROM tasks"
        " WHERE number < (SELECT task FROM settled) ORDER BY number LIMIT ?",
        (_ROWS_PER_BATCH,),
    )
    for number, accepted_at, deadline in oldest_tasks:
        is_expired = deadline < now or accepted_at > now + _SECONDS_PER_DAY
        if not (is_expired and (is_full or accepted_at < cutoff)):
            break
        last_number = number
    oldest_tasks.close()
    if last_number:
        for table, column in _TASK_COLUMN_BY_TABLE.items():
            write(f"DELETE FROM {table} WHERE {column} <= ?", last_number)
    else:
        for table, column in _END_TIME_COLUMN_BY_TABLE.items():
            write(f"DELETE FROM {table} WHERE {column} < ?", cutoff)
        # An agent's spooled results may arrive after their revocation, hence the margin.
        (oldest_result_at,) = read("SELECT coalesce(min(at), ?) FROM outcomes", (now,)).fetchone()
        write("DELETE FROM revoked_probes WHERE at < ?", oldest_result_at - _SECONDS_PER_DAY)
        oldest_rows_query = f"SELECT rowid FROM node_states ORDER BY rowid LIMIT {_ROWS_PER_BATCH}"
        write(f"DELETE FROM node_states WHERE rowid IN ({oldest_rows_query}) AND at < ?", cutoff)
    return last_number is not None
