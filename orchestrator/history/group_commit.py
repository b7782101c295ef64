"""Group commit: rows added during one transaction form the next, on a worker thread."""

import asyncio
import logging
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

from fognode.wire.errors import PlantError
from fognode.write_buffer import WriteBuffer

log = logging.getLogger(__name__)

RETRY_DELAY_S = 0.5
MAX_PENDING_ROWS = 200_000


class GroupCommit:
    """Within a commit, rows are grouped by SQL statement, and are ordered only within a group."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.last_error: str | None = None
        """Why the current commit is failing. It is retried until it succeeds; no row is dropped."""
        self._database = database
        self._buffer, self._overdue = WriteBuffer(), False
        self.add_row = self._buffer.add
        """Buffer a row without starting a commit, so that a single task costs one commit."""
        self._callbacks: list[Callable[[], object]] = []
        self._commit_requested = asyncio.Event()

    @property
    def is_full(self) -> bool:
        return len(self._buffer) >= MAX_PENDING_ROWS

    def check_writable(self) -> None:
        if self.last_error:
            raise PlantError("history_unwritable", f"cannot write the history: {self.last_error}")

    def flush_if_overdue(self) -> None:
        """Start a commit if rows have been buffered since the last call. Call this periodically."""
        if self._overdue:
            self._commit_requested.set()
        self._overdue = bool(self._buffer)

    def call_after_commit(self, callback: Callable[[], object]) -> None:
        """Start a commit, and call `callback` once all rows added so far are on disk."""
        self._callbacks.append(callback)
        self._commit_requested.set()

    async def flush(self) -> None:
        committed = asyncio.Event()
        self.call_after_commit(committed.set)
        await committed.wait()

    async def run_commit_loop(self) -> NoReturn:
        loop, executor = asyncio.get_running_loop(), ThreadPoolExecutor(1, "commit")
        while True:
            await self._commit_requested.wait()
            self._commit_requested.clear()
            batch = self._buffer.take_batch()
            callbacks, self._callbacks, self._overdue = self._callbacks, [], False
            while True:
                try:
                    await loop.run_in_executor(executor, batch.commit, self._database)
                    break
                except sqlite3.OperationalError as error:
                    if str(error) != self.last_error:
                        log.error("cannot write the history: %s", error)
                    self.last_error = str(error)
                await asyncio.sleep(RETRY_DELAY_S)
            self.last_error = None
            for callback in callbacks:
                callback()
