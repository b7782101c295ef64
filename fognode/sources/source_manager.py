"""Runs an agent's sources from its stored assignment, whether or not the gateway is reachable."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Self

from google.protobuf.message import DecodeError

from fognode.executor import InferenceExecutor
from fognode.sources.alarm_tracker import AlarmFeed
from fognode.telemetry.thread_group import SOURCE_THREADS
from fognode.wire.state_directory import write_private_file
from fognode.wire.v1 import fogward_pb2 as pb

if TYPE_CHECKING:
    from fognode.sources.worker_pool import IngestWorkerPool

log = logging.getLogger(__name__)

_ASSIGNMENT_FILE_NAME = "duties.pb"
_RECONCILE_INTERVAL_S = 1.0


def read_stored_assignment(state_directory: Path) -> pb.Assignment:
    """Return an agent's last assignment. Raises `FileNotFoundError` if it has never had one."""
    return pb.Assignment.FromString((state_directory / _ASSIGNMENT_FILE_NAME).read_bytes())


class SourceManager:
    """No method blocks. The thread and the source modules load only once a source is assigned."""

    def __init__(
        self, state_directory: Path, executor: InferenceExecutor, alarm_feed: AlarmFeed
    ) -> None:
        self._state_directory, self._executor = state_directory, executor
        self._alarm_feed = alarm_feed
        self._source_statuses: dict[tuple[str, bool], pb.SourceStatus] = {}
        self._desired_assignment = self._stored_assignment = pb.Assignment()
        self._worker_pool: IngestWorkerPool | None = None
        self._enqueue_message: Callable[[pb.NodeEvents], None] | None = None
        self._wakeup_event, self._stopping = threading.Event(), threading.Event()
        self._reconcile_thread = threading.Thread(
            target=self._run_reconcile_loop, name="fogward-source-manager", daemon=True
        )
        self._start_lock = threading.Lock()

    def __enter__(self) -> Self:
        try:
            self._stored_assignment = read_stored_assignment(self._state_directory)
        except FileNotFoundError:
            return self
        except (OSError, DecodeError) as error:
            log.error("cannot read the stored assignment; waiting for the gateway: %s", error)
        self._desired_assignment = self._stored_assignment
        self._reconcile_thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._wakeup_event.set()
        if self._reconcile_thread.is_alive():
            self._reconcile_thread.join()

    def set_assignment(self, assignment: pb.Assignment) -> None:
        self._desired_assignment = pb.Assignment(source_assignments=assignment.source_assignments)
        self._wakeup_event.set()
        with self._start_lock:
            if assignment.source_assignments and self._reconcile_thread.ident is None:
                self._reconcile_thread.start()

    def handle_connect(self, enqueue_message: Callable[[pb.NodeEvents], None]) -> None:
        self._enqueue_message = enqueue_message
        if self._worker_pool:
            self._worker_pool.resend_messages()

    def handle_disconnect(self) -> None:
        self._enqueue_message = None

    def handle_acks(self, task_ids: Iterable[str]) -> None:
        if self._worker_pool:
            self._worker_pool.handle_acks(list(task_ids))

    def list_source_statuses(self) -> list[pb.SourceStatus]:
        """Return the latest status of each source that has run since the agent started."""
        return list(self._source_statuses.values())

    def _send_message(self, message: pb.NodeEvents) -> bool:
        for status in message.sources:
            self._source_statuses[status.machine, status.standby] = status
        if enqueue_message := self._enqueue_message:
            enqueue_message(message)
        return enqueue_message is not None

    @SOURCE_THREADS.include_thread()
    def _run_reconcile_loop(self) -> None:
        from fognode.sources.worker_pool import IngestWorkerPool

        applied_assignment = None
        with contextlib.closing(
            IngestWorkerPool(
                self._state_directory,
                self._executor,
                self._send_message,
                self._wakeup_event.set,
                self._alarm_feed,
            )
        ) as self._worker_pool:
            while not self._stopping.is_set():
                self._wakeup_event.clear()
                assignment = self._desired_assignment
                self._save_assignment(assignment)
                if assignment is not applied_assignment:
                    self._worker_pool.apply_assignments(assignment.source_assignments)
                    applied_assignment = assignment
                    self._alarm_feed.assignments = {
                        each.machine: each for each in assignment.source_assignments
                    }
                if self._enqueue_message:
                    self._worker_pool.flush_orphaned_spools()
                self._wakeup_event.wait(_RECONCILE_INTERVAL_S)

    def _save_assignment(self, assignment: pb.Assignment) -> None:
        """Persist `assignment`. A failure is retried silently: the spool reports a full disk."""
        if assignment == self._stored_assignment:
            return
        with contextlib.suppress(OSError):
            write_private_file(
                self._state_directory / _ASSIGNMENT_FILE_NAME, assignment.SerializeToString()
            )
            self._stored_assignment = assignment
