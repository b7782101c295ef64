"""Runs the sources that have no agent, and submits their tasks to the gateway as a client.

A task is spooled with its id before it is sent, and stays spooled until it has an outcome. After a
crash the same task is therefore resent, and the gateway returns the recorded result.
"""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from fognode.sources.batching import SourceBatch
from fognode.sources.config import MachineSources
from fognode.sources.file_reader import SubprocessFileReader
from fognode.sources.ingest_worker import IngestWorker, stop_workers
from fognode.sources.spool import Spool, SpooledMessage, get_spool_path
from fognode.wire.errors import PlantError
from fognode.wire.limits import MAX_TIMEOUT_S
from fognode.wire.result import Result
from fognode.wire.task_client import TaskClient
from fognode.wire.tensors import decode_times, encode_times, from_tensor, to_tensor
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.serving.bundle_archive import read_active_manifest, read_active_reference_windows
from orchestrator.serving.plant_config import MachineConfig
from pipelines.arrays import Windows
from pipelines.bundle import BundleManifest

log = logging.getLogger(__name__)

_RETRYABLE_ERROR_CODES = frozenset({"unreachable", "queue_full", "history_unwritable", "closed"})
"""The errors after which the same task is resent."""
_RETRY_DELAY_S = 1.0
_MANIFEST_TTL_S = 1.0


def select_local_sources(machines: Mapping[str, MachineConfig]) -> dict[str, MachineSources]:
    return {
        name: machine.sources
        for name, machine in machines.items()
        if machine.sources and not machine.source_agent
    }


@contextlib.contextmanager
def run_local_sources(
    state_directory: Path, machines: Mapping[str, MachineSources], task_client: TaskClient
) -> Generator[LocalSources]:
    with contextlib.closing(LocalSources(state_directory, task_client)) as local_sources:
        local_sources.start_sources(machines)
        yield local_sources


class LocalSources:
    """One ingest worker for each machine. One thread may replace them while another closes them."""

    def __init__(self, state_directory: Path, task_client: TaskClient) -> None:
        self._state_directory, self._task_client = state_directory, task_client
        self._reader = SubprocessFileReader()
        self._workers: dict[str, tuple[MachineSources, IngestWorker]] = {}
        self._lock, self._is_closed = threading.Lock(), False

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        stop_workers([worker for _, worker in self._workers.values()], self._reader)

    def start_sources(self, machines: Mapping[str, MachineSources]) -> None:
        """Start a worker for each of `machines` that has none."""
        with self._lock:
            for name, sources in machines.items():
                if name not in self._workers and not self._is_closed:
                    worker = GatewaySink(
                        self._state_directory, name, sources, self._task_client, self._reader
                    ).worker
                    worker.thread.start()
                    self._workers = self._workers | {name: (sources, worker)}

    @contextlib.contextmanager
    def replace_sources(self, machines: Mapping[str, MachineSources]) -> Generator[None]:
        """Stop the sources that `machines` changes or lacks, and start its own after the block.

        If the block raises, the stopped sources are started again instead. The others never stop.
        """
        workers = self._workers
        next_sources = {name: sources for name, (sources, _) in workers.items()}
        stale_names = {name for name in workers if machines.get(name) != next_sources[name]}
        stop_workers([workers[name][1] for name in stale_names])
        self._workers = {name: workers[name] for name in workers.keys() - stale_names}
        try:
            yield
            next_sources = dict(machines)
        finally:
            self.start_sources(next_sources)


class GatewaySink:
    max_spooled_messages = 256.0

    def __init__(
        self,
        state_directory: Path,
        machine: str,
        sources: MachineSources,
        task_client: TaskClient,
        reader: SubprocessFileReader,
    ) -> None:
        self._state_directory, self._machine = state_directory, machine
        self._task_client = task_client
        self._manifest_loaded_at = -math.inf
        self._report_thread = threading.Thread()
        self.uncommitted_offsets: dict[str, bytes | None] = {}
        self.worker = IngestWorker(
            get_spool_path(state_directory, machine), machine, sources, self, reader
        )

    def restore_state(self, spool: Spool) -> None:
        """Do nothing: this sink has no state in the spool."""

    def handle_commit(self) -> None:
        """Do nothing: this sink has no state in the spool."""

    def get_manifest(self) -> BundleManifest:
        if time.monotonic() > self._manifest_loaded_at + _MANIFEST_TTL_S:
            self._manifest = read_active_manifest(self._state_directory, self._machine)
            self._manifest_loaded_at = time.monotonic()
        return self._manifest

    def read_reference_windows(self) -> Windows:
        return read_active_reference_windows(self._state_directory, self._machine)

    def encode_batches(
        self, batches: Sequence[SourceBatch], first_sequence_number: int
    ) -> list[SpooledMessage]:
        messages = []
        for sequence_number, batch in enumerate(batches, first_sequence_number):
            task = pb.Task(
                id=batch.build_task_id(self._machine, sequence_number, batch.compute_digest()),
                windows=to_tensor(batch.windows),
                standby=_to_optional_tensor(batch.standby),
                from_standby=batch.from_standby,
                observed_at=batch.observed_at,
                window_observed_at=encode_times(batch.window_observed_at),
                context=to_tensor(batch.context),
                standby_context=_to_optional_tensor(batch.standby_context),
            )
            messages.append(SpooledMessage(sequence_number, task.id, task.SerializeToString()))
        return messages

    def send_messages(self, messages: Sequence[SpooledMessage]) -> bool:
        for message in messages:
            task = pb.Task.FromString(message.content)
            try:
                self._task_client.submit_task(
                    self._machine,
                    from_tensor(task.windows),
                    standby=_from_optional_tensor(task.standby),
                    task_id=task.id,
                    from_standby=task.from_standby,
                    observed_at=task.observed_at,
                    window_observed_at=decode_times(task.window_observed_at)
                    if task.window_observed_at
                    else None,
                    context=_from_optional_tensor(task.context),
                    standby_context=_from_optional_tensor(task.standby_context),
                    timeout_s=MAX_TIMEOUT_S,
                ).add_done_callback(partial(self._handle_future_done, task.id))
            except PlantError as error:
                self._handle_task_end(task.id, error)
        return True

    def report_states(self, states: Sequence[pb.SourceStatus]) -> None:
        """Send `states` on another thread, so that a frozen gateway cannot block ingestion."""
        if not self._report_thread.is_alive():
            self._report_thread = threading.Thread(
                target=self._send_states, args=(states,), daemon=True
            )
            self._report_thread.start()

    def _send_states(self, states: Sequence[pb.SourceStatus]) -> None:
        with contextlib.suppress(PlantError, ValueError):  # A closed channel raises ValueError.
            for state in states:
                self._task_client.report_source_state(state, timeout_s=2)

    def _handle_future_done(self, task_id: str, future: Future[Result]) -> None:
        self._handle_task_end(task_id, future.exception())

    def _handle_task_end(self, task_id: str, error: BaseException | None) -> None:
        if isinstance(error, PlantError) and error.code in _RETRYABLE_ERROR_CODES:
            self.worker.spool_sender.resend_messages(_RETRY_DELAY_S)
            return
        if error:
            log.error("a task failed: %s", error, extra={"machine": self._machine, "task": task_id})
        self.worker.spool_sender.enqueue_acks([task_id], str(error or ""))
        self.worker.wake()


def _to_optional_tensor(windows: Windows | None) -> pb.Tensor | None:
    return None if windows is None else to_tensor(windows)


def _from_optional_tensor(tensor: pb.Tensor) -> Windows | None:
    """Return None for a field that is not set, which has no shape."""
    return from_tensor(tensor) if tensor.shape else None
