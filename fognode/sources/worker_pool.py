"""Runs one `IngestWorker` per assigned machine, and flushes the spools of former assignments."""

import contextlib
import logging
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from google.protobuf.message import DecodeError
from pydantic import ValidationError

from fognode.executor import InferenceExecutor
from fognode.sources.alarm_tracker import AlarmFeed
from fognode.sources.config import MachineSources
from fognode.sources.file_reader import SubprocessFileReader
from fognode.sources.ingest_worker import IngestWorker, stop_workers
from fognode.sources.local_inference_sink import LocalInferenceSink, SendFunction, decode_results
from fognode.sources.spool import Spool, get_spool_path, list_spool_paths
from fognode.sources.spool_sender import SpoolSender
from fognode.window_labels import PERIOD_ADAPTER
from fognode.window_store import WindowStore
from fognode.wire.v1 import fogward_pb2 as pb
from pipelines.errors import InputError

log = logging.getLogger(__name__)


class IngestWorkerPool:
    """`resend_messages` and `handle_acks` may be called from any thread, and the rest from one."""

    def __init__(
        self,
        state_directory: Path,
        executor: InferenceExecutor,
        send: SendFunction,
        request_flush: Callable[[], None],
        alarm_feed: AlarmFeed,
    ) -> None:
        """`request_flush` must schedule a call of `flush_orphaned_spools`."""
        self._state_directory, self._executor = state_directory, executor
        self._send, self._request_flush = send, request_flush
        self._alarm_feed = alarm_feed
        self._reader = SubprocessFileReader()
        self._window_store_stack, self._window_store_megabytes = contextlib.ExitStack(), -1.0
        self._workers: dict[str, tuple[IngestWorker, LocalInferenceSink]] = {}
        self._orphaned_spools: dict[Path, SpoolSender] = {}
        self._label_periods: dict[str, list[str]] = {}
        executor.probe_monitor.revocation_listeners.append(self._revoke_stored_windows)

    def close(self) -> None:
        stop_workers([worker for worker, _ in self._workers.values()], self._reader)
        self._window_store_stack.close()

    def resend_messages(self) -> None:
        self._notify_senders(SpoolSender.resend_messages)

    def handle_acks(self, task_ids: Sequence[str]) -> None:
        self._notify_senders(lambda spool_sender: spool_sender.enqueue_acks(task_ids))

    def apply_assignments(self, assignments: Iterable[pb.SourceAssignment]) -> None:
        """Start and stop workers to match `assignments`.

        A worker keeps running if only its bundle or its mitigations change, and restarts if its
        sources change.
        """
        unapplied_assignments, retained_workers = (
            {assignment.machine: assignment for assignment in assignments},
            {},
        )
        for megabytes in {
            assignment.window_megabytes for assignment in unapplied_assignments.values()
        } - {self._window_store_megabytes}:
            self._window_store_stack.close()
            self._window_store = self._window_store_stack.enter_context(
                WindowStore(self._state_directory, megabytes)
            )
            self._window_store_megabytes = megabytes
        for machine, (worker, sink) in self._workers.items():
            if (
                machine in unapplied_assignments
                and unapplied_assignments[machine].sources == sink.assignment.sources
            ):
                sink.assignment, sink.window_store = (
                    unapplied_assignments.pop(machine),
                    self._window_store,
                )
                retained_workers[machine] = worker, sink
        stop_workers(
            [
                worker
                for machine, (worker, _) in self._workers.items()
                if machine not in retained_workers
            ]
        )
        new_workers = {
            machine: worker_and_sink
            for machine, assignment in unapplied_assignments.items()
            if (worker_and_sink := self._create_worker(assignment))
        }
        self._workers = retained_workers | new_workers
        for worker, _ in new_workers.values():
            worker.thread.start()
        self._apply_label_periods()
        orphaned_paths = set(list_spool_paths(self._state_directory)) - {
            get_spool_path(self._state_directory, machine) for machine in self._workers
        }
        self._orphaned_spools = {
            path: self._orphaned_spools.get(path, SpoolSender()) for path in orphaned_paths
        }

    def flush_orphaned_spools(self) -> None:
        self._orphaned_spools = {
            path: spool_sender
            for path, spool_sender in self._orphaned_spools.items()
            if self._flush_spool(path, spool_sender)
        }

    def _apply_label_periods(self) -> None:
        """Label the stored windows. Applying a machine's periods again changes nothing."""
        applied_periods = self._label_periods
        self._label_periods = {
            machine: sink.assignment.operator_overrides.label_periods[:]
            for machine, (_, sink) in self._workers.items()
        }
        for machine, periods in self._label_periods.items():
            if periods and periods != applied_periods.get(machine):
                self._window_store.label_periods(
                    machine, [PERIOD_ADAPTER.validate_json(text) for text in periods]
                )

    def _flush_spool(self, path: Path, spool_sender: SpoolSender) -> bool:
        """Send the next messages of the spool at `path`, and return whether any remain."""
        try:
            with contextlib.closing(Spool(path)) as spool:
                spool_sender.process_acks()
                spool.commit_messages([], {}, spool_sender.acks)
                spool_sender.acks.clear()
                spool_sender.send_pending_messages(
                    spool, lambda messages: self._send(decode_results(messages))
                )
                return bool(spool.message_count)
        except (InputError, sqlite3.Error, DecodeError) as error:
            log.error("cannot deliver the results in %s: %s", path, error)
            return False

    def _create_worker(
        self, assignment: pb.SourceAssignment
    ) -> tuple[IngestWorker, LocalInferenceSink] | None:
        machine = assignment.machine
        try:
            sources = MachineSources.model_validate_json(assignment.sources)
        except ValidationError as error:
            error_message = (
                f"this agent does not support the source's settings: upgrade it ({error})"
            )
            log.error(error_message, extra={"machine": machine})
            self._send(
                pb.NodeEvents(sources=[pb.SourceStatus(machine=machine, error=error_message)])
            )
            return None
        sink = LocalInferenceSink(
            assignment, self._executor, self._window_store, self._send, self._alarm_feed
        )
        return IngestWorker(
            get_spool_path(self._state_directory, machine), machine, sources, sink, self._reader
        ), sink

    def _revoke_stored_windows(self, revocation: pb.ProbeRevocation) -> None:
        if self._window_store_megabytes >= 0:
            self._window_store.revoke_probe(revocation.probe_id)

    def _notify_senders(self, callback: Callable[[SpoolSender], None]) -> None:
        for worker, _ in self._workers.values():
            callback(worker.spool_sender)
            worker.wake()
        for spool_sender in self._orphaned_spools.values():
            callback(spool_sender)
            self._request_flush()
