"""A write-behind buffer for SQLite: rows accumulate in memory and commit in one transaction."""

import functools
import itertools
import re
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Sequence

_ROWS_PER_STATEMENT = (256, 64, 16, 4, 1)

type _Row = Sequence[object]


class WriteBuffer:
    """Any thread may call `add`. One thread at a time may call `take_batch` or `commit`.

    The owner bounds the buffer, and decides when to commit and what a failed commit means.
    """

    def __init__(self) -> None:
        self._writes: list[tuple[str, _Row]] = []

    def __len__(self) -> int:
        return len(self._writes)

    def add(self, statement: str, *row: object) -> None:
        self._writes.append((statement, row))

    def take_batch(self) -> WriteBuffer:
        """Move the buffered rows to a new buffer, and return it."""
        batch = WriteBuffer()
        batch._writes = self._writes.copy()
        del self._writes[: len(batch)]
        return batch

    def commit(self, database: sqlite3.Connection, first: Sequence[str] = ()) -> None:
        """Write the buffered rows in one transaction. If that raises, they stay in the buffer.

        Rows are grouped by statement, and keep their order only within a group. The statements in
        `first` run first, and the others in order of first use.
        """
        writes = self._writes.copy()
        groups = defaultdict[str, list[_Row]](list, {statement: [] for statement in first})
        for statement, row in writes:
            groups[statement].append(row)
        with database:
            for statement, rows in groups.items():
                for bulk_statement, parameters in _iter_bulk_writes(statement, rows):
                    database.executemany(bulk_statement, parameters)
        del self._writes[: len(writes)]


def _iter_bulk_writes(statement: str, rows: list[_Row]) -> Iterator[tuple[str, list[_Row]]]:
    """Yield multi-row statements with their parameters, since each execution reacquires the GIL."""
    for size, bulk_statement in _build_bulk_statements(statement):
        if row_count := len(rows) // size * size:
            groups = itertools.batched(rows[:row_count], size, strict=True)
            yield bulk_statement, [list(itertools.chain(*group)) for group in groups]
            rows = rows[row_count:]


@functools.cache
def _build_bulk_statements(statement: str) -> list[tuple[int, str]]:
    """Return pairs of row count and SQL. Only a statement that ends in VALUES has bulk forms."""
    if not (match := re.fullmatch(r"(.* VALUES )(\([^()]*\))", statement)):
        return [(1, statement)]
    return [(size, match[1] + ",".join([match[2]] * size)) for size in _ROWS_PER_STATEMENT]
