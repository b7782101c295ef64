"""One machine's durable ingest state: source offsets, unwindowed rows, and unsent messages.

A message is a task or a result. It is committed in one transaction with the offsets that it
advances, so that after a crash each window is in exactly one message or is still unread. Row
counts are updated in the same transactions.

SQLite does not detect a flipped bit in a value, which SD cards produce, so each record has a
checksum. In the stored schema, `marks` holds the offsets, `parcels` the messages and `rejects` the
dead letters.
"""

import contextlib
import hashlib
import json
import math
import shutil
import sqlite3
import threading
import zlib
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fognode.sources.row_counts import PREDICTED, RECEIVED, DropReason, RowCounts
from fognode.sqlite_schema import DatabaseSchema, is_corruption_error
from pipelines.data import name_matching
from pipelines.data.stream_windowing import RowBatch
from pipelines.errors import InputError

ROLES = ("source", "standby")
MAX_DEAD_LETTERS = 200
_MAX_DEAD_LETTER_BYTES = 16 << 10
_MAX_MESSAGE_FRACTION = 0.75
"""Messages are added only below this fill level, which leaves space for incoming rows."""

_RESERVED_DISK_BYTES = 8 << 20
"""Disk space left free, since even deleting an acknowledged message needs some."""

_CREATE_TABLES = """
-- `checksum` is the CRC-32 of the columns before it.
CREATE TABLE marks (
    key TEXT PRIMARY KEY, value BLOB NOT NULL, checksum INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
-- Rows are numbered for each role, and `until` is the number after the last one here.
CREATE TABLE rows (
    role TEXT NOT NULL, until INTEGER NOT NULL, channels TEXT NOT NULL, x BLOB NOT NULL,
    time BLOB NOT NULL, breaks BLOB NOT NULL, checksum INTEGER NOT NULL, PRIMARY KEY (role, until)
) STRICT;
CREATE TABLE parcels (
    number INTEGER PRIMARY KEY, id TEXT NOT NULL, content BLOB NOT NULL, checksum INTEGER NOT NULL
) STRICT;
CREATE TABLE identity (value BLOB NOT NULL) STRICT;
INSERT INTO identity VALUES (randomblob(8));
CREATE TABLE rejects (
    number INTEGER PRIMARY KEY, at REAL NOT NULL, topic TEXT NOT NULL, cause TEXT NOT NULL,
    payload BLOB NOT NULL
) STRICT;
"""
_ADD_ROW_COUNTS = """
-- `name` is `received`, `predicted` or a drop reason.
CREATE TABLE row_counts (
    role TEXT NOT NULL, name TEXT NOT NULL, count INTEGER NOT NULL, PRIMARY KEY (role, name)
) STRICT, WITHOUT ROWID;
-- The rows in each message, and whether its inference has already failed.
ALTER TABLE parcels ADD COLUMN source_row_count INTEGER NOT NULL DEFAULT 0;
ALTER TABLE parcels ADD COLUMN standby_row_count INTEGER NOT NULL DEFAULT 0;
ALTER TABLE parcels ADD COLUMN failed INTEGER NOT NULL DEFAULT 0;
"""
SCHEMA = DatabaseSchema(
    "spool",
    migrations=(_CREATE_TABLES, _ADD_ROW_COUNTS),
    pragmas="PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA journal_size_limit=4194304",
    fix_hint="move it away",
)

type Offsets = Mapping[str, bytes | None]
"""Offset updates by key. None deletes the key."""


class SpooledMessage(NamedTuple):
    sequence_number: int
    task_id: str
    content: bytes
    error: str = ""
    """Why inference failed, if the message is an agent's result. It is not read back."""
    row_counts: tuple[int, int] = (0, 0)
    """The number of rows from each of `ROLES`. It is not read back."""


class DeadLetter(NamedTuple):
    timestamp: float
    topic: str
    cause: str
    payload: bytes | bytearray


def get_spool_path(state_directory: Path, machine: str) -> Path:
    return (
        state_directory / "sources" / f"{hashlib.sha256(machine.encode()).hexdigest()[:16]}.sqlite"
    )


def list_spool_paths(state_directory: Path) -> list[Path]:
    return sorted(state_directory.glob("sources/*.sqlite"))


def get_row_offset_key(role: str) -> str:
    """Return the key of the index of the first row still needed. Earlier rows are deleted."""
    return f"{role}/row"


class Spool:
    """Thread-safe. Corruption raises `InputError`.

    A write that fails for another cause raises `sqlite3.Error`, and changes nothing.
    """

    def __init__(self, path: Path, megabytes: float = math.inf) -> None:
        self.path, self.megabytes = path, megabytes
        self._lock = threading.RLock()
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._database = SCHEMA.open_database(path)
        try:
            with self._open_transaction() as database:
                query = "SELECT count(*), (SELECT lower(hex(value)) FROM identity) FROM parcels"
                self.message_count, self.spool_id = database.execute(query).fetchone()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def get_offset(self, key: str) -> bytes:
        return b"".join(
            value for _, value in self._read_verified_rows("SELECT * FROM marks WHERE key = ?", key)
        )

    def get_offsets_with_prefix(self, prefix: str) -> dict[str, bytes]:
        records = self._read_verified_rows("SELECT * FROM marks WHERE instr(key, ?) = 1", prefix)
        return {key.removeprefix(prefix): value for key, value in records}

    def read_row_counts(self, role: str) -> RowCounts:
        with self._open_transaction() as database:
            query = "SELECT name, count FROM row_counts WHERE role = ?"
            return Counter(dict(database.execute(query, (role,))))

    def count_unconsumed_rows(self, role: str) -> int:
        """Return the number of spooled rows after the committed row offset."""
        with self._open_transaction():
            first_row_index = int.from_bytes(self.get_offset(get_row_offset_key(role)))
            return self._get_next_row_index(role) - first_row_index

    @property
    def full_error_message(self) -> str:
        return f"the spool is full (spool_megabytes is {self.megabytes:g}, or its disk is full)"

    def check_row_capacity(self) -> None:
        if self._get_used_fraction() >= 1:
            raise InputError(self.full_error_message)

    def has_message_capacity(self) -> bool:
        return not self.message_count or self._get_used_fraction() < _MAX_MESSAGE_FRACTION

    def add_rows(
        self,
        role: str,
        channels: Sequence[str],
        rows: RowBatch | None,
        offsets: Offsets,
        dead_letters: Sequence[DeadLetter],
        dropped_counts: RowCounts | None = None,
    ) -> None:
        """`dropped_counts` has the rows that were received and dropped instead of spooled."""
        with self._open_transaction() as database:
            if dropped_counts:
                self._add_row_counts(role, {RECEIVED: dropped_counts.total(), **dropped_counts})
            if rows:
                blobs = rows.x.astype("<f4"), rows.time.astype("<M8[us]"), rows.breaks
                end_index = self._get_next_row_index(role) + len(rows)
                record = role, end_index, json.dumps(channels), *(blob.tobytes() for blob in blobs)
                database.execute(
                    "INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?)", _append_checksum(record)
                )
            for timestamp, topic, cause, payload in dead_letters:
                record = timestamp, topic, cause, payload[:_MAX_DEAD_LETTER_BYTES]
                cursor = database.execute("INSERT INTO rejects VALUES (NULL, ?, ?, ?, ?)", record)
                last_evicted_number = (cursor.lastrowid or 0) - MAX_DEAD_LETTERS
                database.execute("DELETE FROM rejects WHERE number <= ?", (last_evicted_number,))
            self._write_offsets(offsets)

    def read_rows(
        self, role: str, first_row_index: int, channels: Sequence[str], max_bytes: int
    ) -> RowBatch | None:
        """Return about `max_bytes` of rows from `first_row_index`, or None if there are none.

        Any of `channels` that was not recorded, as after a rollout, is NaN.
        """
        query = "SELECT * FROM rows WHERE role = ? AND until > ? ORDER BY until"
        parts, expected_channels = [], json.dumps(channels)
        for _, end_index, stored_channels, x, time, breaks in self._read_verified_rows(
            query, role, first_row_index, max_bytes=max_bytes
        ):
            values = np.frombuffer(x, "<f4").reshape(len(breaks), -1)
            if stored_channels != expected_channels:
                stored_names = json.loads(stored_channels)
                indices = [name_matching.find_name_index(name, stored_names) for name in channels]
                values = np.pad(values, [(0, 0), (0, 1)], constant_values=np.nan)
                values = values[:, [-1 if index is None else index for index in indices]]
            rows = RowBatch(values, np.frombuffer(time, "<M8[us]"), np.frombuffer(breaks, bool))
            parts.append(rows.skip_rows(max(0, first_row_index - (end_index - len(rows)))))
        return RowBatch.from_batches(parts) if parts else None

    def commit_messages(
        self,
        messages: Sequence[SpooledMessage],
        offsets: Offsets,
        acks: Mapping[int, bool],
        row_counts: Sequence[RowCounts] = (),
    ) -> None:
        """Add `messages`, delete those in `acks`, and add `row_counts`, which follows `ROLES`.

        `acks` maps a sequence number to whether its task failed.
        """
        with self._open_transaction() as database:
            deleted_count = self._delete_messages(acks)
            database.executemany(
                "INSERT INTO parcels VALUES (?, ?, ?, ?, ?, ?, ?)",
                (
                    (*_append_checksum(message[:3]), *message.row_counts, bool(message.error))
                    for message in messages
                ),
            )
            self._write_offsets(offsets)
            for role, counts in zip(ROLES, row_counts, strict=False):
                self._add_row_counts(role, counts)
        self.message_count += len(messages) - deleted_count

    def read_messages_after(
        self, sequence_number: int, max_count: int, max_bytes: int
    ) -> list[SpooledMessage]:
        query = (
            "SELECT number, id, content, checksum FROM parcels WHERE number > ? ORDER BY 1 LIMIT ?"
        )
        return [
            SpooledMessage(*row)
            for row in self._read_verified_rows(
                query, sequence_number, max_count, max_bytes=max_bytes
            )
        ]

    def _delete_messages(self, acks: Mapping[int, bool]) -> int:
        """Count the rows of the messages in `acks` by outcome, and return how many existed."""
        query = (
            "DELETE FROM parcels WHERE number = ? "
            "RETURNING failed OR ?, source_row_count, standby_row_count"
        )
        records = [record for ack in acks.items() for record in self._database.execute(query, ack)]
        for column, role in enumerate(ROLES, 1):
            counts = Counter[str]()
            for record in records:
                counts[DropReason.TASK_FAILED if record[0] else PREDICTED] += record[column]
            self._add_row_counts(role, counts)
        return len(records)

    def _add_row_counts(self, role: str, counts: Mapping[str, int]) -> None:
        self._database.executemany(
            "INSERT INTO row_counts VALUES (?, ?, ?) "
            "ON CONFLICT DO UPDATE SET count = count + excluded.count",
            ((role, str(name), count) for name, count in counts.items() if count),
        )

    def _write_offsets(self, offsets: Offsets) -> None:
        for key, value in offsets.items():
            if value is None:
                self._database.execute("DELETE FROM marks WHERE key = ?", (key,))
                continue
            self._database.execute(
                "REPLACE INTO marks VALUES (?, ?, ?)", _append_checksum((key, value))
            )
            if key == get_row_offset_key(role := key.partition("/")[0]):
                row_range = role, int.from_bytes(value)
                self._database.execute("DELETE FROM rows WHERE role = ? AND until <= ?", row_range)

    def _get_next_row_index(self, role: str) -> int:
        query = "SELECT max(until) FROM rows WHERE role = ? AND typeof(until) = 'integer'"
        (end_index,) = self._database.execute(query, (role,)).fetchone()
        return end_index or int.from_bytes(self.get_offset(get_row_offset_key(role)))

    def _get_used_fraction(self) -> float:
        with self._open_transaction() as database:
            page_count, free_page_count, page_bytes = (
                int(database.execute(f"PRAGMA {name}").fetchall()[0][0])
                for name in ("page_count", "freelist_count", "page_size")
            )
        if shutil.disk_usage(self.path).free + free_page_count * page_bytes < _RESERVED_DISK_BYTES:
            return 1
        return (page_count - free_page_count) * page_bytes / (self.megabytes * 1e6)

    @contextlib.contextmanager
    def _open_transaction(self) -> Generator[sqlite3.Connection]:
        with self._translate_corruption_errors(), self._lock, self._database:
            yield self._database

    @contextlib.contextmanager
    def _translate_corruption_errors(self) -> Generator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            if is_corruption_error(error):
                raise SCHEMA.build_corruption_error(self.path, error) from error
            raise

    def _read_verified_rows(
        self, query: str, *values: object, max_bytes: float = math.inf
    ) -> list[Any]:
        """Return the rows of `query` without checksums, up to the one that exceeds `max_bytes`."""
        records = []
        with (
            self._translate_corruption_errors(),
            self._lock,
            contextlib.closing(self._database.execute(query, values)) as cursor,
        ):
            while max_bytes > 0 and (row := cursor.fetchone()):
                if _append_checksum(row[:-1]) != row:
                    raise SCHEMA.build_corruption_error(
                        self.path, "a record does not match its checksum"
                    )
                records.append(row[:-1])
                max_bytes -= sum(len(cell) for cell in row if isinstance(cell, bytes)) + 1024
        return records


def _append_checksum(cells: Sequence[object]) -> tuple[object, ...]:
    checksum = 0
    for cell in cells:
        checksum = zlib.crc32(cell if isinstance(cell, bytes) else f"{cell}\0".encode(), checksum)
    return *cells, checksum
