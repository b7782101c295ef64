"""The files of a run directory. They are all that the verdict needs, so it can be recomputed."""

import json
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

SCHEDULE_FILE = "schedule.json"
INPUTS_FILE = "inputs.npz"
"""The windows that tasks are sampled from, by machine."""
EXPECTED_PROBABILITIES_FILE = "key.npz"
"""The bundle's probabilities for those windows, computed in-process, by machine."""
BUNDLES_DIRECTORY = "bundles"
CLIENT_LOG, FAILURE_LOG, PROCESS_METRICS_LOG = "sender.jsonl", "faults.jsonl", "vitals.jsonl"
HISTORY_FILE = "history.sqlite"
VERDICT_FILE = "verdict.json"

LogEntry = dict[str, Any]


class JsonLinesLog:
    """A thread-safe log with one JSON object per line. `at` is the time of the entry."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("a", buffering=1)
        self._lock = threading.Lock()

    def write_entry(self, **fields: object) -> None:
        with self._lock:
            self._file.write(json.dumps({"at": time.time(), **fields}) + "\n")

    def close(self) -> None:
        self._file.close()


def read_entries(path: Path) -> Iterator[LogEntry]:
    with path.open() as lines:
        yield from map(json.loads, lines)
