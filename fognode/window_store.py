"""A bounded store of each machine's latest windows, for retraining and for validating a bundle.

Each machine has three partitions of equal size, so that months of healthy data evict neither the
last flagged windows nor the labelled ones. The store never blocks inference: windows that arrive
faster than `MAX_BYTES_PER_S` are sampled.
"""

import contextlib
import functools
import json
import logging
import sqlite3
import threading
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fognode.serde import downgrade_status, pad_scores
from fognode.sqlite_schema import DatabaseSchema
from fognode.telemetry.thread_group import SOURCE_THREADS
from fognode.window_labels import LabelPeriod
from fognode.wire.result import Result, get_real_result, list_window_times
from fognode.wire.tensors import from_tensor, to_tensor
from fognode.wire.v1 import fogward_pb2 as pb
from fognode.write_buffer import WriteBuffer
from pipelines.arrays import Floats, Ints, Windows
from pipelines.errors import InputError

log = logging.getLogger(__name__)

FILE_NAME = "windows.sqlite"
PARTITIONS = RECENT, FLAGGED, LABELLED = "recent", "flagged", "labelled"
DEFAULT_MEGABYTES = 192
"""Per machine."""
MAX_BYTES_PER_S = 1 << 20
BURST_BYTES = 32 << 20
"""The sustained rate and the burst size of each partition's token bucket."""
_MAX_PENDING_WRITES = 20_000
_COMMIT_INTERVAL_S, _COMMIT_THRESHOLD_BYTES = 0.5, 2 << 20

_CREATE_TABLES = """
CREATE TABLE windows (
    number INTEGER PRIMARY KEY,
    task_id TEXT NOT NULL UNIQUE,
    machine TEXT NOT NULL,
    shelf TEXT NOT NULL,
    at REAL NOT NULL,
    size INTEGER NOT NULL,
    channels TEXT NOT NULL,
    labels TEXT,
    result BLOB NOT NULL,
    tensor BLOB NOT NULL
) STRICT;
CREATE INDEX windows_by_shelf ON windows (machine, shelf);
CREATE TABLE shelves (
    machine TEXT, shelf TEXT, size INTEGER NOT NULL, PRIMARY KEY (machine, shelf)
) STRICT;
CREATE TRIGGER added AFTER INSERT ON windows BEGIN
    INSERT INTO shelves VALUES (new.machine, new.shelf, new.size)
    ON CONFLICT DO UPDATE SET size = size + new.size;
END;
CREATE TRIGGER dropped AFTER DELETE ON windows BEGIN
    UPDATE shelves SET size = size - old.size WHERE machine = old.machine AND shelf = old.shelf;
END;
CREATE TRIGGER moved AFTER UPDATE OF shelf ON windows BEGIN
    UPDATE shelves SET size = size - old.size WHERE machine = old.machine AND shelf = old.shelf;
    INSERT INTO shelves VALUES (new.machine, new.shelf, new.size)
    ON CONFLICT DO UPDATE SET size = size + new.size;
END;
"""
_CREATE_REVOKED_PROBES = """
CREATE TABLE revoked_probes (number INTEGER PRIMARY KEY, probe_id INTEGER NOT NULL UNIQUE) STRICT;
CREATE TRIGGER revoked AFTER INSERT ON revoked_probes BEGIN
    DELETE FROM revoked_probes WHERE number <= new.number - 100000;
END;
"""
SCHEMA = DatabaseSchema(
    "window store",
    (_CREATE_TABLES, _CREATE_REVOKED_PROBES),
    "PRAGMA page_size=32768; PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL",
    "remove it: only the stored windows are lost",
)
_INSERT = "INSERT INTO windows VALUES (NULL,?,?,?,?,?,?,?,?,?) ON CONFLICT DO NOTHING"
_SET_LABELS = "UPDATE windows SET shelf = ?, labels = ? WHERE task_id = ?"
_DELETE_OLDEST = """
DELETE FROM windows
WHERE number = (SELECT min(number) FROM windows WHERE machine = ? AND shelf = ?) RETURNING size
"""

_encode_json_cached = functools.lru_cache(1024)(json.dumps)


class NoStoredWindowsError(InputError):
    pass


@dataclass(frozen=True)
class StoredWindows:
    """Each array has one entry per window, oldest first."""

    x: Windows
    channels: tuple[str, ...]
    labels: NDArray[np.str_]
    """The true class, or "" for an unlabelled window."""
    predicted_labels: NDArray[np.str_]
    status: Ints
    task_ids: NDArray[np.str_]
    timestamps: Floats
    observed_at: Floats
    """The Unix time by the source's clock, or 0 if it is unknown."""
    anomaly_scores: Floats
    top_channels: NDArray[np.str_]
    """Both as `pad_scores` returns them."""


class WindowStore:
    """Commits on a background thread while its `with` block runs."""

    def __init__(self, state_directory: Path, megabytes: float = DEFAULT_MEGABYTES) -> None:
        self._path = state_directory / FILE_NAME
        self._partition_bytes = megabytes * 1e6 / len(PARTITIONS)
        self._throttled_until: dict[tuple[str, str], float] = {}
        self._buffer = WriteBuffer()
        self._label_requests: deque[tuple[str, Sequence[LabelPeriod], Future[int]]] = deque()
        self._queued_bytes, self._stopping, self._commit_requested = 0, False, threading.Event()
        self._thread = threading.Thread(
            target=self._run_commit_loop, name="window-store", daemon=True
        )

    def __enter__(self) -> WindowStore:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping = True
        self._commit_requested.set()
        self._thread.join()

    def try_store_windows(
        self,
        task_id: str,
        machine: str,
        channels: Sequence[str],
        windows: Windows,
        result: pb.Result,
        timestamp: float,
    ) -> None:
        """Queue `windows`, which no drill has altered, unless the partition is being sampled."""
        if (real_result := get_real_result(result)) is None:
            return
        result = real_result
        is_flagged = (
            result.prediction.status.strip(b"\0") or b"\xff\xff" in result.prediction.classes
        )
        partition_key = machine, FLAGGED if is_flagged else RECENT
        throttled_until = max(
            self._throttled_until.get(partition_key, 0), timestamp - BURST_BYTES / MAX_BYTES_PER_S
        )
        if throttled_until > timestamp:
            return
        if (size_bytes := windows.nbytes) <= self._partition_bytes:
            self._throttled_until[partition_key] = throttled_until + size_bytes / MAX_BYTES_PER_S
            blobs = result.SerializeToString(), to_tensor(windows).SerializeToString()
            row = (
                task_id,
                *partition_key,
                timestamp,
                sum(map(len, blobs)),
                _encode_json_cached(tuple(channels)),
                None,
                *blobs,
            )
            self._enqueue_write(_INSERT, *row)
            self._queued_bytes += size_bytes
            # Bounds the memory that a burst uses.
            if self._queued_bytes >= _COMMIT_THRESHOLD_BYTES:
                self._commit_requested.set()

    def set_labels(self, task_id: str, labels: Sequence[str]) -> None:
        self._enqueue_write(_SET_LABELS, LABELLED, json.dumps(labels), task_id)

    def label_periods(self, machine: str, periods: Sequence[LabelPeriod]) -> Future[int]:
        """Apply `periods` in order to the windows queued so far. The future has their number."""
        future: Future[int] = Future()
        future.set_running_or_notify_cancel()
        self._label_requests.append((machine, periods, future))
        self._commit_requested.set()
        return future

    def revoke_probe(self, probe_id: int) -> None:
        """Make `load_windows` treat the predictions with `probe_id` as flagged and untrusted."""
        self._enqueue_write("INSERT OR IGNORE INTO revoked_probes VALUES (NULL,?)", probe_id)

    def _enqueue_write(self, statement: str, *row: object) -> None:
        if len(self._buffer) < _MAX_PENDING_WRITES:
            self._buffer.add(statement, *row)

    @SOURCE_THREADS.include_thread()
    def _run_commit_loop(self) -> None:
        last_error, stopping = "", False
        while not stopping:
            self._commit_requested.wait(_COMMIT_INTERVAL_S)
            self._commit_requested.clear()
            stopping, self._queued_bytes = self._stopping, 0
            label_requests = [self._label_requests.popleft() for _ in self._label_requests.copy()]
            try:
                if batch := self._buffer.take_batch():
                    self._commit_batch(batch)
                    last_error = ""
            except (sqlite3.Error, OSError, InputError) as error:
                if str(error) != last_error:
                    log.error("cannot store windows: %s", error)
                last_error = str(error)
            for machine, periods, future in label_requests:
                try:
                    future.set_result(self._commit_labels(machine, periods))
                except (sqlite3.Error, OSError, InputError) as error:
                    log.error("cannot label the stored windows: %s", error)
                    future.set_exception(error)

    def _commit_labels(self, machine: str, periods: Sequence[LabelPeriod]) -> int:
        if not self._path.exists():
            return 0
        updates, window_count = WriteBuffer(), 0
        query = "SELECT task_id, at, labels, result FROM windows WHERE machine = ?"
        with contextlib.closing(SCHEMA.open_database(self._path)) as database:
            for task_id, stored_at, labels_json, blob in database.execute(query, (machine,)):
                result = pb.Result.FromString(blob)
                new_labels = {
                    index: period.label
                    for period in periods
                    for index in period.select_windows(task_id, stored_at, result)
                }
                if new_labels:
                    window_count += len(new_labels)
                    labels = json.loads(labels_json or "0") or [""] * len(result.prediction.status)
                    labels = [new_labels.get(index, label) for index, label in enumerate(labels)]
                    updates.add(_SET_LABELS, LABELLED, json.dumps(labels), task_id)
        self._commit_batch(updates)
        return window_count

    def _commit_batch(self, batch: WriteBuffer) -> None:
        self._path.touch(0o600)
        with contextlib.closing(SCHEMA.open_database(self._path)) as database, database:
            batch.commit(database, first=[_INSERT])  # A label may refer to a row of this batch.
            query = "SELECT machine, shelf, size - ? FROM shelves WHERE size > ?"
            for *partition_key, excess_bytes in database.execute(
                query, [self._partition_bytes] * 2
            ).fetchall():
                while excess_bytes > 0:
                    excess_bytes -= database.execute(_DELETE_OLDEST, partition_key).fetchall()[0][0]


def load_windows(
    state_directory: Path, machine: str, partitions: Collection[str] = PARTITIONS
) -> StoredWindows:
    """Return `machine`'s windows in `partitions`, or raise `NoStoredWindowsError`.

    If a new bundle changed the channels or the window length, only windows that match the latest
    one are returned. A channel's readings are missing for the time that it was out of service.
    """
    tasks = []
    for channels, tensor, labels, result, task_id, timestamp in sorted(
        _iter_rows(state_directory / FILE_NAME, machine, partitions), key=lambda row: row[-1]
    ):
        x = from_tensor(pb.Tensor.FromString(tensor))
        if out_of_service := result.prediction.out_of_service_channels[:]:
            is_out_of_service = np.isin(json.loads(channels), out_of_service)
            x = np.where(is_out_of_service[:, None], np.float32(np.nan), x)
        true_labels = json.loads(labels) if labels else [""] * len(x)
        parsed = Result.from_proto(result)
        columns = (
            x,
            true_labels,
            parsed.labels,
            list(result.prediction.status),
            [task_id] * len(x),
            [timestamp] * len(x),
            list_window_times(result),
            *pad_scores(parsed),
        )
        tasks.append(((channels, x.shape[2]), columns))
    if not tasks:
        raise NoStoredWindowsError(
            f"no {' or '.join(partitions)} windows of {machine} are kept in {state_directory}"
        )
    latest_layout = tasks[-1][0]
    matching_tasks = (columns for layout, columns in tasks if layout == latest_layout)
    x, *other_columns = map(np.concatenate, zip(*matching_tasks, strict=True))
    return StoredWindows(x, tuple(json.loads(latest_layout[0])), *other_columns)


def _iter_rows(
    path: Path, machine: str, partitions: Collection[str]
) -> Iterator[tuple[str, bytes, str | None, pb.Result, str, float]]:
    """Yield the rows in `partitions`. A recent row whose probe was revoked counts as flagged."""
    if not path.exists():
        return
    with contextlib.closing(SCHEMA.open_database(path)) as database:
        revoked_ids = {row[0] for row in database.execute("SELECT probe_id FROM revoked_probes")}
        stored_partitions = list(partitions)
        if revoked_ids and FLAGGED in partitions:
            stored_partitions.append(RECENT)
        rows = database.execute(
            "SELECT shelf, channels, tensor, labels, result, task_id, at FROM windows"
            " WHERE machine = ? AND shelf IN (SELECT value FROM json_each(?))",
            (machine, json.dumps(stored_partitions)),
        ).fetchall()
    for partition, channels, tensor, labels, result_bytes, task_id, timestamp in rows:
        result = pb.Result.FromString(result_bytes)
        if is_revoked := result.prediction.probe_id in revoked_ids:
            downgrade_status(result.prediction, pb.UNTRUSTED, "")
        if (FLAGGED if is_revoked and partition == RECENT else partition) in partitions:
            yield channels, tensor, labels, result, task_id, timestamp
