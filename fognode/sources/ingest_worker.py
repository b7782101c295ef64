"""Moves one machine's windows from its sources to the gateway, in `serve` or on an agent.

A thread takes batches, has its `Sink` encode each as a message, and commits the messages in one
transaction with the sources' offsets. Only committed messages are sent, so a crash neither loses
nor duplicates one.
"""

import contextlib
import logging
import math
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol

import tenacity

from fognode.sources.batching import Batcher, SourceBatch, SourceQueue
from fognode.sources.config import MachineSources, SourceConfig
from fognode.sources.connector import SourceConnector, SourceContext
from fognode.sources.directory import DirectoryConnector
from fognode.sources.file_reader import SubprocessFileReader
from fognode.sources.spool import ROLES, Spool, SpooledMessage
from fognode.sources.spool_sender import SpoolSender
from fognode.telemetry.thread_group import SOURCE_THREADS
from fognode.wire.limits import MAX_TENSOR_BYTES
from fognode.wire.retry import run_until_stopped
from fognode.wire.v1 import fogward_pb2 as pb
from pipelines.arrays import Windows
from pipelines.bundle import BundleManifest
from pipelines.errors import InputError

log = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.2
_REPORT_INTERVAL_S = 1.0
_RETRY_WAIT = tenacity.wait_fixed(2.0)
_STOP_TIMEOUT_S = 3.0
_STARTUP_GRACE_S = 3.0
"""After a restart, failover from a previously silent source waits this long for it to recover."""
_MAX_ENCODE_BYTES = 2 << 20
_MAX_ENCODE_WINDOWS = 640
"""The limits of one `Sink.encode_batches` call, which bound the pipelines' memory."""
_MAX_SPOOL_FRACTION_PER_COMMIT = 0.02
"""Bounds one commit, since the spool's capacity is checked only before encoding starts."""
_MAX_ENCODE_DURATION_S = 0.1
"""Under load, the batches encoded within this time share one disk write and one message."""


class Sink(Protocol):
    """Encodes and delivers batches: as tasks in `serve`, and as results on an agent."""

    max_spooled_messages: float
    """With this many messages in the spool, further windows stay in their source's buffer."""
    uncommitted_offsets: dict[str, bytes | None]
    """The sink's own state. It is committed with the encoded messages, and then cleared."""

    def restore_state(self, spool: Spool) -> None:
        """Load the committed state. Called whenever the worker starts or restarts from `spool`."""

    def handle_commit(self) -> None:
        """Called after each commit."""

    def get_manifest(self) -> BundleManifest:
        """Return the manifest of the active bundle. Called before each `encode_batches`."""

    def read_reference_windows(self) -> Windows:
        """Return the active bundle's reference windows. Called from a source's thread."""

    def encode_batches(
        self, batches: Sequence[SourceBatch], first_sequence_number: int
    ) -> list[SpooledMessage]:
        """Return one message per batch. Raise `InterruptedError` to have the windows read again."""

    def send_messages(self, messages: Sequence[SpooledMessage]) -> bool: ...

    def report_states(self, states: Sequence[pb.SourceStatus]) -> None: ...


class IngestWorker:
    def __init__(
        self,
        spool_path: Path,
        machine: str,
        sources: MachineSources,
        sink: Sink,
        reader: SubprocessFileReader,
    ) -> None:
        self._spool_path, self._machine, self._sources = spool_path, machine, sources
        self._sink, self._reader = sink, reader
        self.spool_sender = SpoolSender()
        self._errors = ["", ""]
        self._inference_error = ""
        self._reported_at = -math.inf
        self._wakeup_event, self._stopping = threading.Event(), threading.Event()
        self.wake = self._wakeup_event.set
        self.thread = threading.Thread(
            target=SOURCE_THREADS.include_thread()(run_until_stopped),
            args=(self._run_from_spool, self._stopping, self._report_failure, _RETRY_WAIT),
            name="fogward-ingest",
            daemon=True,
        )

    def stop(self) -> None:
        self._stopping.set()
        self.wake()

    def _run_from_spool(self) -> None:
        with contextlib.suppress(InterruptedError), contextlib.ExitStack() as stack:
            self._run_ingest_loop(stack)

    def _report_failure(self, error: Exception) -> None:
        cause = self._format_error(error)
        if cause != self._errors[0] and not isinstance(error, InputError | sqlite3.Error):
            log.error("the ingest worker failed", exc_info=error, extra={"machine": self._machine})
        self._report_states([pb.SourceStatus(error=cause)])

    def _format_error(self, error: Exception) -> str:
        if isinstance(error, sqlite3.Error):
            return f"cannot use the spool {self._spool_path}: {error}"
        return str(error) or repr(error)

    def _run_ingest_loop(self, stack: contextlib.ExitStack) -> None:
        """Run until the worker is stopped, or a new bundle changes how the input is read."""
        spool = stack.enter_context(
            contextlib.closing(Spool(self._spool_path, self._sources.source.spool_megabytes))
        )
        self.spool_sender.resend_messages()
        self._sink.uncommitted_offsets.clear()
        self._sink.restore_state(spool)
        manifest = self._sink.get_manifest()
        connectors = [
            stack.enter_context(self._create_connector(role, source, manifest, spool))
            for role, source in zip(
                ROLES, (self._sources.source, self._sources.standby), strict=True
            )
            if source
        ]
        queues = [_build_source_queue(connector) for connector in connectors]
        watermark_s = float(spool.get_offset("covered") or "nan")
        batcher = Batcher(queues[0], queues[1] if queues[1:] else None, watermark_s)
        self._last_sequence_number = int(spool.get_offset("number") or 0)
        self._uncommitted_messages: list[SpooledMessage] = []
        self._silent_flags = [
            bool(spool.get_offset(f"{connector.context.role}/silent")) for connector in connectors
        ]
        grace_deadline = time.monotonic() + _STARTUP_GRACE_S
        while not self._stopping.is_set():
            self._wakeup_event.clear()
            if _get_input_signature(self._sink.get_manifest()) != _get_input_signature(manifest):
                return
            now = time.monotonic()
            if not self._run_iteration(spool, connectors, batcher, now, now < grace_deadline):
                self._wakeup_event.wait(_POLL_INTERVAL_S)

    def _run_iteration(
        self,
        spool: Spool,
        connectors: list[SourceConnector],
        batcher: Batcher,
        now: float,
        in_startup_grace: bool,
    ) -> bool:
        """Encode, commit and send once. Return whether more work may be ready immediately."""
        for connector in connectors:
            connector.refill_buffer()
        errors = [connector.get_error(now) for connector in connectors]
        encoded, spool_error = False, ""
        if not spool.has_message_capacity():
            spool_error = (
                f"{spool.full_error_message}: {spool.message_count:,} tasks wait for the gateway"
            )
        elif not self._uncommitted_messages:
            primary_silent = bool(errors[0]) and not (in_startup_grace and self._silent_flags[0])
            take_batches = partial(_take_batches, batcher, now, primary_silent, bool(errors[-1]))
            encoded = self._encode_ready_batches(
                take_batches, self._sink.max_spooled_messages - spool.message_count
            )
        self.spool_sender.process_acks()
        has_more_work = encoded or bool(self.spool_sender.acks)
        try:
            self._commit_to_spool(
                spool, connectors, batcher, [bool(source_error) for source_error in errors]
            )
        # Such as a full disk. The messages stay in memory for the next commit.
        except sqlite3.OperationalError as error:
            spool_error = self._format_error(error)
        self.spool_sender.send_pending_messages(spool, self._sink.send_messages)
        task_error = self._inference_error or self.spool_sender.task_error
        errors[0] = (
            spool_error or errors[0] or (task_error and f"its last task failed: {task_error}")
        )
        health_changed = any(
            bool(new_error) != bool(old_error)
            for new_error, old_error in zip(errors, self._errors, strict=False)
        )
        if health_changed or now > self._reported_at + _REPORT_INTERVAL_S:
            states = [
                pb.SourceStatus(
                    error=source_error,
                    rejected=connector.get_rejections(now),
                    rows=connector.read_row_counts(),
                )
                for connector, source_error in zip(connectors, errors, strict=True)
            ]
            states[0].spooled_count = spool.message_count
            self._report_states(states)
        return has_more_work and not spool_error

    def _encode_ready_batches(
        self, take_batches: Callable[[float], list[SourceBatch]], max_messages: float
    ) -> bool:
        """Encode batches into `_uncommitted_messages`, and return whether there are any."""
        deadline, size_bytes = time.monotonic() + _MAX_ENCODE_DURATION_S, 0
        max_bytes = min(
            _MAX_ENCODE_BYTES,
            _MAX_SPOOL_FRACTION_PER_COMMIT * self._sources.source.spool_megabytes * 1e6,
        )
        while (
            len(self._uncommitted_messages) < max_messages
            and size_bytes < max_bytes
            and (batches := take_batches(max_bytes))
        ):
            messages = self._sink.encode_batches(
                batches, self._last_sequence_number + len(self._uncommitted_messages) + 1
            )
            self._uncommitted_messages += (
                message._replace(row_counts=batch.count_rows())
                for message, batch in zip(messages, batches, strict=True)
            )
            self._inference_error = messages[-1].error
            size_bytes += sum(len(message.content) for message in messages)
            if time.monotonic() > deadline:
                break
        return bool(self._uncommitted_messages)

    def _commit_to_spool(
        self,
        spool: Spool,
        connectors: list[SourceConnector],
        batcher: Batcher,
        silent_flags: list[bool],
    ) -> None:
        offsets, row_counts = dict(self._sink.uncommitted_offsets), []
        for connector, is_silent, was_silent in zip(
            connectors, silent_flags, self._silent_flags, strict=True
        ):
            source_offsets, source_row_counts = connector.buffer.collect_progress()
            offsets |= source_offsets
            row_counts.append(source_row_counts)
            if is_silent != was_silent:
                offsets[f"{connector.context.role}/silent"] = b"yes" if is_silent else None
        if not (offsets or self._uncommitted_messages or self.spool_sender.acks):
            return
        sequence_number = self._last_sequence_number + len(self._uncommitted_messages)
        offsets |= {
            "number": b"%d" % sequence_number,
            "covered": repr(batcher.watermark_s).encode(),
        }
        spool.commit_messages(
            self._uncommitted_messages, offsets, self.spool_sender.acks, row_counts
        )
        self._last_sequence_number, self._uncommitted_messages = sequence_number, []
        self._silent_flags = silent_flags
        self.spool_sender.acks.clear()
        for connector in connectors:
            connector.buffer.handle_commit()
        self._sink.uncommitted_offsets.clear()
        self._sink.handle_commit()

    def _report_states(self, states: list[pb.SourceStatus]) -> None:
        for index, state in enumerate(states):
            state.machine, state.standby = self._machine, bool(index)
            role, log_context = ROLES[index], {"machine": self._machine}
            if state.error and not self._errors[index]:
                log.warning("the %s yields no data: %s", role, state.error, extra=log_context)
            elif self._errors[index] and not state.error:
                log.info("the %s has recovered", role, extra=log_context)
            self._errors[index] = state.error
        self._reported_at = time.monotonic()
        self._sink.report_states(states)

    def _create_connector(
        self, role: str, source: SourceConfig, manifest: BundleManifest, spool: Spool
    ) -> SourceConnector:
        """Return the connector for `source`, importing only the protocol library that it needs."""
        context = SourceContext(
            self._machine,
            role,
            source,
            manifest,
            spool,
            self.wake,
            self._sink.read_reference_windows,
        )
        if source.mqtt:
            from fognode.sources.mqtt import MqttConnector

            return MqttConnector(context, source.mqtt)
        if source.folder:
            return DirectoryConnector(context, source.folder, self._reader)
        try:
            from fognode.sources.opcua import OpcUaConnector
        except ModuleNotFoundError:
            return _UnavailableConnector(context, default_silence_s=1.0)
        assert source.opcua
        return OpcUaConnector(context, source.opcua)


def stop_workers(
    workers: Sequence[IngestWorker], reader: SubprocessFileReader | None = None
) -> None:
    """Stop and join `workers`. With `reader`, close it too, and abandon any that hang."""
    for worker in workers:
        worker.stop()
    if reader:
        reader.close()
    deadline = time.monotonic() + _STOP_TIMEOUT_S
    for worker in workers:
        worker.thread.join(deadline - time.monotonic() if reader else None)


class _UnavailableConnector(SourceConnector):
    """Replaces an OPC UA source when asyncua is not installed, so that its standby still works."""

    name = "OPC UA needs asyncua"

    def _read_until_stopped(self) -> None:
        raise InputError("in the checkout on its host, run `pip install '.[opcua]'`")


def _build_source_queue(connector: SourceConnector) -> SourceQueue:
    context = connector.context
    max_windows = MAX_TENSOR_BYTES // (4 * len(context.manifest.channels) * context.manifest.steps)
    return SourceQueue(
        connector.buffer,
        max(1, min(context.source.batch, max_windows)),
        context.wait_s,
        connector.silence_s,
    )


def _take_batches(
    batcher: Batcher, now: float, primary_silent: bool, standby_silent: bool, max_bytes: float
) -> list[SourceBatch]:
    batches, size_bytes, window_count = list[SourceBatch](), 0, 0
    # Reserve space for one more batch, or the guard would process it in a costly separate chunk.
    while (
        size_bytes + size_bytes / max(len(batches), 1) <= max_bytes
        and window_count < _MAX_ENCODE_WINDOWS
    ):
        if (batch := batcher.take_batch(now, primary_silent, standby_silent)) is None:
            break
        batches.append(batch)
        size_bytes, window_count = (
            size_bytes + batch.windows.nbytes + batch.context.nbytes,
            window_count + len(batch.windows),
        )
    return batches


def _get_input_signature(manifest: BundleManifest) -> object:
    return manifest.channels, manifest.steps, manifest.layout
