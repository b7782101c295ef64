"""Accepts tasks, and records exactly one result for each.

A result is sent only after its commit, and the task stays in flight until then. So a resent id
always matches either the in-flight task or its stored result, and never starts a second task.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType

from fognode.wire.errors import PlantError
from fognode.wire.limits import MAX_ID_LENGTH
from fognode.wire.outbox import AsyncOutbox
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.attempts import DispatchTask
from orchestrator.gateway.bundle_registry import BundleRegistry
from orchestrator.gateway.request_validation import (
    TaskRequest,
    compute_digest,
    get_context_bytes,
    reshape_request,
)
from orchestrator.gateway.result_processor import ResultProcessor
from orchestrator.history.writer import HistoryWriter, StoredTask
from orchestrator.serving.bundle_archive import BundleMetadata
from pipelines.data.name_matching import format_list

MAX_OPEN_TASKS = 20_000
MAX_OPEN_BYTES = 1 << 30

ReplyQueue = AsyncOutbox[pb.ResultBatch]


@dataclass(slots=True)
class InFlightTask:
    sequence_number: int
    request: TaskRequest
    bundle: BundleMetadata
    digest: bytes
    size_bytes: int
    accepted_at: float
    reply_queues: set[ReplyQueue]
    probe_retry_count: int = 0
    """The attempts that were retried because their node had failed its probe."""


class TaskManager:
    def __init__(
        self,
        bundles: BundleRegistry,
        history: HistoryWriter,
        result_processor: ResultProcessor,
        clock: Callable[[], float],
    ) -> None:
        self._in_flight: dict[str, InFlightTask] = {}
        self.in_flight = MappingProxyType(self._in_flight)
        self._bundles, self._history, self._clock = bundles, history, clock
        self._result_processor = result_processor
        self._in_flight_bytes = self._completion_watermark = 0
        self._recovered_tasks = history.read_unfinished_tasks(clock())
        self._uncommitted_digests: dict[str, bytes] = {}
        """By id, the input digest of each task not in flight whose result awaits its commit."""
        self._next_sequence_number = history.get_next_sequence_number()

    def accept_tasks(
        self, requests: Sequence[TaskRequest], reply_queue: ReplyQueue, allow_shadows: bool
    ) -> list[DispatchTask]:
        """Return the tasks to dispatch. Rejected and resent ones only get a reply on
        `reply_queue`.
        """
        task_ids = [request.task.id for request in requests]
        stored_ids, tasks = self._history.find_stored_ids(task_ids), []
        for task_id, request in zip(task_ids, requests, strict=True):
            try:
                stored = self._history.find_task(task_id) if task_id in stored_ids else None
                if task := self._accept_task(request, stored, reply_queue, allow_shadows):
                    tasks.append(task)
            except PlantError as rejection:
                self._result_processor.count_rejection(request.task.machine, rejection.code)
                error = pb.Error(code=rejection.code, message=rejection.message)
                truncated_id = task_id[: MAX_ID_LENGTH + 1]
                reply_queue.put(
                    pb.ResultBatch(results=[pb.Result(task_id=truncated_id, error=error)])
                )
        return tasks

    def complete_task(self, result: pb.Result) -> None:
        in_flight, now = self._in_flight[result.task_id], self._clock()
        request = in_flight.request
        self._result_processor.performance.correct_estimate(request.task.machine, result)
        serialized = result.SerializeToString()
        self._history.record_result(in_flight.sequence_number, serialized, now)
        self._history.commits.call_after_commit(
            partial(self._deliver_result, result, len(serialized))
        )
        self._result_processor.record_result(
            request.task.machine, in_flight.bundle, result, now - in_flight.accepted_at, now
        )
        self._result_processor.retain_windows(request, in_flight.bundle, result, now)

    def fail_task(self, task_id: str, code: str, message: str) -> None:
        self.complete_task(pb.Result(task_id=task_id, error=pb.Error(code=code, message=message)))

    def record_agent_result(self, agent_result: pb.AgentResult) -> bool:
        """Record a task from an agent's own source. Return False if it was already recorded."""
        result = agent_result.result
        while (known_digest := self._find_input_digest(result.task_id)) not in (
            None,
            agent_result.digest,
        ):
            result.task_id += "+"  # The id belongs to a different task; keep both.
            if result.HasField("real_result"):
                result.real_result.task_id = result.task_id
        if known_digest is None:
            number, now = self._allocate_sequence_number(), self._clock()
            self._history.record_task(
                number, result.task_id, agent_result.machine, agent_result.digest, now, now
            )
            self._result_processor.performance.correct_estimate(agent_result.machine, result)
            self._record_untracked_result(number, agent_result.digest, result)
        return known_digest is None

    def run_maintenance(self, now: float) -> None:
        """Fail the recovered tasks that were not resent in time, and advance the watermark."""
        for task_id, (_, deadline) in list(self._recovered_tasks.items()):
            if now > deadline and (stored := self._history.find_task(task_id)):
                message = "the gateway restarted, and the task was not resent"
                self._fail_recovered_task(task_id, stored, PlantError("input_lost", message))
        open_numbers = (
            *(in_flight.sequence_number for in_flight in self._in_flight.values()),
            *(number for number, _ in self._recovered_tasks.values()),
        )
        watermark = min(open_numbers, default=self._next_sequence_number)
        if watermark != self._completion_watermark:
            self._history.record_completion_watermark(watermark)
            self._completion_watermark = watermark

    def _accept_task(
        self,
        request: TaskRequest,
        stored: StoredTask | None,
        reply_queue: ReplyQueue,
        allow_shadows: bool,
    ) -> DispatchTask | None:
        task, digest = request.task, compute_digest(request)
        task_id, machine = task.id, task.machine
        in_flight = self._in_flight.get(task_id)
        known_digest = (
            in_flight.digest
            if in_flight
            else self._uncommitted_digests.get(task_id) or (stored and stored.digest)
        )
        if known_digest and known_digest != digest:
            raise PlantError(
                "id_reused",
                f"task {task_id!r} was already submitted with different input: use a new id",
            )
        if in_flight:
            in_flight.reply_queues.add(reply_queue)
            return None
        if stored and stored.result:
            reply_queue.put(
                pb.ResultBatch(results=[pb.Result.FromString(stored.result)]), len(stored.result)
            )
            return None
        if task_id in self._uncommitted_digests:  # Retry once its result is stored.
            self._history.commits.call_after_commit(
                lambda: self.accept_tasks([request], reply_queue, allow_shadows)
            )
            return None
        try:
            bundle = self._get_active_bundle(machine, allow_shadows)
            reshaped = reshape_request(request, bundle)
        except PlantError as error:
            if not stored:
                raise
            # The plant's configuration has changed since the task was accepted.
            self._fail_recovered_task(task_id, stored, error)
            return self._accept_task(request, stored, reply_queue, allow_shadows)
        size_bytes = len(reshaped.windows) + get_context_bytes(task)
        has_standby = task.HasField("standby")
        total_bytes, now = size_bytes * (1 + has_standby), self._clock()
        deadline = now + task.timeout_s
        if stored:  # It was accepted before a restart, so it cannot be rejected now.
            number, _ = self._recovered_tasks.pop(task_id)
        else:
            self._check_capacity(total_bytes)
            self._history.record_task(
                number := self._allocate_sequence_number(), task_id, machine, digest, now, deadline
            )
        self._in_flight[task_id] = InFlightTask(
            number, reshaped, bundle, digest, total_bytes, now, {reply_queue}
        )
        self._in_flight_bytes += total_bytes
        self._bundles.add_reference(bundle.digest)
        return DispatchTask(
            task_id, machine, size_bytes, has_standby, deadline, task.node, bundle.digest
        )

    def _get_active_bundle(self, machine: str, allow_shadows: bool) -> BundleMetadata:
        bundle = self._bundles.active_bundles.get(machine)
        if bundle and (allow_shadows or not self._bundles.machines[machine].is_shadow):
            return bundle
        names = [name for name, config in self._bundles.machines.items() if not config.is_shadow]
        message = f"no machine {machine[:MAX_ID_LENGTH]!r}; the plant has {format_list(names)}"
        raise PlantError("unknown_machine", message)

    def _find_input_digest(self, task_id: str) -> bytes | None:
        task = self._in_flight.get(task_id) or self._history.find_task(task_id)
        return task.digest if task else self._uncommitted_digests.get(task_id)

    def _allocate_sequence_number(self) -> int:
        self._next_sequence_number += 1
        return self._next_sequence_number - 1

    def _check_capacity(self, size_bytes: int) -> None:
        commits = self._history.commits
        commits.check_writable()
        is_full = len(self._in_flight) >= MAX_OPEN_TASKS or commits.is_full
        if is_full or self._in_flight_bytes + size_bytes > MAX_OPEN_BYTES:
            raise PlantError(
                "queue_full",
                f"the task queue is full ({len(self._in_flight)} of {MAX_OPEN_TASKS} tasks, "
                f"{self._in_flight_bytes} of {MAX_OPEN_BYTES} bytes) or the history's write "
                "buffer is: retry with backoff",
            )

    def _fail_recovered_task(self, task_id: str, stored: StoredTask, rejection: PlantError) -> None:
        del self._recovered_tasks[task_id]
        self._result_processor.count_rejection(stored.machine, rejection.code)
        error = pb.Error(code=rejection.code, message=rejection.message)
        self._record_untracked_result(
            stored.sequence_number, stored.digest, pb.Result(task_id=task_id, error=error)
        )

    def _record_untracked_result(
        self, sequence_number: int, digest: bytes, result: pb.Result
    ) -> None:
        self._uncommitted_digests[result.task_id] = digest
        self._history.record_result(sequence_number, result.SerializeToString(), self._clock())
        self._history.commits.call_after_commit(
            partial(self._uncommitted_digests.pop, result.task_id)
        )

    def _deliver_result(self, result: pb.Result, size_bytes: int) -> None:
        in_flight = self._in_flight.pop(result.task_id)
        self._in_flight_bytes -= in_flight.size_bytes
        self._bundles.remove_reference(in_flight.bundle.digest)
        for reply_queue in in_flight.reply_queues:
            reply_queue.reserve_message(pb.ResultBatch, size_bytes).results.add().CopyFrom(result)
