"""Selects a bounded number of one machine's results. No query's cost grows with the history."""

import sqlite3
from typing import NamedTuple

from orchestrator.history.results import MAX_PAGE_BYTES, HistoryResultRow, list_task_results

_TASKS_QUERY = "SELECT number FROM tasks WHERE machine = ? AND accepted_at >= ? AND accepted_at < ?"


class ResultSample(NamedTuple):
    rows: list[HistoryResultRow]
    """In order of acceptance."""
    is_partial: bool
    """Whether the period has more results than `rows`."""


def read_latest_results(
    database: sqlite3.Connection, machine: str, until: float, limit: int
) -> list[HistoryResultRow]:
    """Return the results of the last `limit` tasks that were accepted before `until`."""
    task_numbers = _list_task_numbers(database, machine, 0, until, limit, "DESC")
    return list_task_results(database, task_numbers)


def sample_results(
    database: sqlite3.Connection,
    machine: str,
    since: float,
    until: float,
    limit: int,
    edge_count: int = 1,
) -> ResultSample:
    """Return the results of the tasks that were accepted from `since` to `until`.

    Of more than `limit` tasks, it returns the first and the last `edge_count`, and others at even
    intervals of time.
    """
    task_numbers = _list_task_numbers(database, machine, since, until, limit + 1, "ASC")
    if is_sampled := len(task_numbers) > limit:
        del task_numbers[edge_count:]
        task_numbers += _list_task_numbers(database, machine, since, until, edge_count, "DESC")
        interval_count = limit - 2 * edge_count
        for index in range(interval_count):
            start = since + (until - since) * (index + 0.5) / interval_count
            task_numbers += _list_task_numbers(database, machine, start, until, 1, "ASC")
    rows = list_task_results(database, task_numbers)
    is_page_full = sum(row.result.ByteSize() for row in rows) > MAX_PAGE_BYTES
    return ResultSample(rows, is_sampled or is_page_full)


def _list_task_numbers(
    database: sqlite3.Connection, machine: str, since: float, until: float, limit: int, order: str
) -> list[int]:
    query = f"{_TASKS_QUERY} ORDER BY accepted_at {order} LIMIT ?"
    return [number for (number,) in database.execute(query, (machine, since, until, limit))]
