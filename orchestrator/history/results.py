"""Reads task results one page at a time.

This bounds memory, and a slow reader holds no transaction open, which would make the write-ahead
log grow until it finished.
"""

import json
import math
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.shadow_names import is_shadow_name
from orchestrator.history.period_labels import PeriodLabeller
from pipelines.data.name_matching import format_list
from pipelines.errors import InputError

MAX_PAGE_ROWS = 2000
MAX_PAGE_BYTES = 4 << 20

_RESULTS_QUERY = (
    "SELECT outcomes.number, task, id, machine, accepted_at, outcomes.at, result, labels"
    " FROM outcomes CROSS JOIN tasks ON tasks.number = task LEFT JOIN labels USING (task)"
)


class HistoryResultRow(NamedTuple):
    result_number: int
    """Increases in commit order."""
    task_number: int
    task_id: str
    machine: str
    accepted_at: float
    at: float
    result: pb.Result
    labels: list[str] | None
    """The true class of each window, or None if the task is unlabelled."""
    revocations: Mapping[int, str] = MappingProxyType({})
    """By probe id, why it was revoked. It covers `result` and its real result."""
    period_labels: list[str] | None = None
    """From `iter_result_pages`: `labels` with operators' periods applied, and "" for none."""

    @property
    def suspect_reason(self) -> str:
        """Why the prediction may be wrong despite its status, or "" if no later probe failed."""
        return self.revocations.get(self.result.prediction.probe_id, "")

    @property
    def drill(self) -> bool:
        return self.result.drill or is_shadow_name(self.machine)

    def get_real_row(self) -> HistoryResultRow | None:
        """Return this row without the effect of a drill, or None if it has no such result."""
        if self.result.HasField("real_result"):
            return self._replace(result=self.result.real_result)
        return None if self.drill else self

    def split_drill(self) -> list[HistoryResultRow]:
        """Return the real row and then the drill's, or this row alone if the task has only one."""
        real_row = self.get_real_row()
        return [self] if real_row is None or real_row is self else [real_row, self]


@dataclass(frozen=True)
class ResultFilter:
    machines: Sequence[str] = ()
    """Empty selects all machines."""
    since: float = -math.inf
    until: float = math.inf
    include_drills: bool = False
    """If false, a task in a drill has its real result, or is omitted if it has none."""


def iter_result_pages(
    database: sqlite3.Connection, result_filter: ResultFilter
) -> Iterator[list[HistoryResultRow]]:
    """Yield pages of matching results in time order, omitting those committed after the first."""
    _check_machines(database, result_filter.machines)
    return _iter_filtered_pages(database, result_filter)


def _check_machines(database: sqlite3.Connection, requested: Sequence[str]) -> None:
    """Raise `InputError` for a `requested` name that is in neither `machines` nor `tasks`.

    A misspelt name must not look like an idle machine. A removed machine is only in `tasks`.
    """
    machine_names = [
        name for (name,) in database.execute("SELECT name FROM machines ORDER BY name")
    ]
    for name in set(requested) - set(machine_names):
        if not database.execute("SELECT 1 FROM tasks WHERE machine = ?", (name,)).fetchone():
            raise InputError(
                f"the history has no machine {name!r}, only {format_list(machine_names)}"
            )


def _iter_filtered_pages(
    database: sqlite3.Connection, result_filter: ResultFilter
) -> Iterator[list[HistoryResultRow]]:
    condition = (
        "(outcomes.at, outcomes.number) > (?1, ?2) AND outcomes.at < ?3 AND +outcomes.number <= ?4"
        " AND (?5 = '[]' OR machine IN (SELECT value FROM json_each(?5)))"
        " ORDER BY outcomes.at, outcomes.number"
    )
    machines_json = json.dumps(list(result_filter.machines))
    filter_values = result_filter.until, get_last_result_number(database), machines_json
    cursor, labeller = (result_filter.since, 0), PeriodLabeller(database)
    while page := _read_page(database, condition, *cursor, *filter_values):
        cursor = page[-1].at, page[-1].result_number
        if not result_filter.include_drills:
            page = [real_row for row in page if (real_row := row.get_real_row())]
        for index, row in enumerate(page):
            fields = row.machine, row.task_number, row.at, row.result, row.labels
            if period_labels := labeller.merge_labels(*fields):
                page[index] = row._replace(period_labels=period_labels)
        if page:
            yield page


def list_results_after(
    database: sqlite3.Connection, result_number: int, limit: int
) -> list[HistoryResultRow]:
    return _read_page(
        database, "outcomes.number > ? ORDER BY outcomes.number", result_number, limit=limit
    )


def list_labelled_results(database: sqlite3.Connection) -> list[HistoryResultRow]:
    """Return one page of the latest labelled results of the active bundles, oldest first."""
    condition = (
        f"task IN (SELECT task FROM labels ORDER BY task DESC LIMIT {MAX_PAGE_ROWS})"
        " AND accepted_at > coalesce("
        "(SELECT at FROM bundle_changes WHERE bundle_changes.machine = tasks.machine), 0)"
        " ORDER BY task DESC"
    )
    return _read_page(database, condition)[::-1]


def find_task_result(database: sqlite3.Connection, task_number: int) -> HistoryResultRow | None:
    return next(iter(_read_page(database, "task = ?", task_number)), None)


def list_task_results(
    database: sqlite3.Connection, task_numbers: Sequence[int]
) -> list[HistoryResultRow]:
    """Return one page of the results of `task_numbers`, oldest first. A full page has the last."""
    condition = "task IN (SELECT value FROM json_each(?)) ORDER BY task DESC"
    return _read_page(database, condition, json.dumps(list(task_numbers)))[::-1]


def get_last_result_number(database: sqlite3.Connection) -> int:
    return int(database.execute("SELECT coalesce(max(number), 0) FROM outcomes").fetchone()[0])


def get_time_range(database: sqlite3.Connection) -> tuple[float, float] | None:
    """Return the times of the oldest and newest retained results, or None if there are none."""
    query = "SELECT (SELECT min(at) FROM outcomes), (SELECT max(at) FROM outcomes)"
    first, last = database.execute(query).fetchone()
    return None if first is None else (first, last)


def _read_page(
    database: sqlite3.Connection, condition: str, *values: object, limit: int = MAX_PAGE_ROWS
) -> list[HistoryResultRow]:
    page, page_bytes = [], 0
    revocations: dict[int, str] = {}
    rows = database.execute(f"{_RESULTS_QUERY} WHERE {condition} LIMIT {limit}", values)
    for number, task, task_id, machine, accepted_at, at, serialized, labels in rows:
        result, true_labels = pb.Result.FromString(serialized), labels and json.loads(labels)
        page.append(
            HistoryResultRow(
                number, task, task_id, machine, accepted_at, at, result, true_labels, revocations
            )
        )
        if (page_bytes := page_bytes + len(serialized)) > MAX_PAGE_BYTES:
            break
    rows.close()
    revocations.update(_read_revocations(database, page))
    return page


def _read_revocations(database: sqlite3.Connection, page: list[HistoryResultRow]) -> dict[int, str]:
    if not (page and database.execute("SELECT 1 FROM revoked_probes LIMIT 1").fetchall()):
        return {}
    probe_ids = {
        result.prediction.probe_id
        for row in page
        for result in (row.result, row.result.real_result)
    }
    query = (
        "SELECT probe_id, reason FROM revoked_probes"
        " WHERE probe_id IN (SELECT value FROM json_each(?))"
    )
    return dict(database.execute(query, (json.dumps(list(probe_ids - {0})),)))
