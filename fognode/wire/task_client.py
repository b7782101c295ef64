"""Submits tasks to the gateway, and retains each until its result arrives.

The gateway does not journal inputs. So after a broken stream the client resends every pending task
with the same id, and the gateway replies to a duplicate with the stored result.
"""

import contextlib
import itertools
import secrets
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import NamedTuple, NoReturn, Self

import grpc
import numpy as np
import tenacity
from numpy.typing import ArrayLike

from fognode.wire.errors import PlantError
from fognode.wire.framing import TaskFrame, create_submit_stub
from fognode.wire.gateway_connection import GatewayConnection
from fognode.wire.limits import MAX_COLUMNS, MAX_ID_LENGTH, MAX_TENSOR_BYTES, MAX_TIMEOUT_S
from fognode.wire.outbox import ThreadOutbox
from fognode.wire.result import Result
from fognode.wire.retry import run_until_stopped
from fognode.wire.tensors import VALUE_DTYPE, encode_times, fill_tensor
from fognode.wire.transport import RECONNECT_DELAY_S, is_name_mismatch, translate_rpc_errors
from fognode.wire.v1 import fogward_pb2 as pb
from fognode.wire.v1.fogward_pb2_grpc import GatewayStub

RPC_TIMEOUT_S = 30.0
MAX_PENDING_TASKS = 4096
MAX_PENDING_BYTES = 256 << 20
_TIMEOUT_GRACE_S = 2.0
"""Added to a task's local deadline, so that the gateway can report the timeout first."""
_TIMEOUT_ERROR = PlantError("unreachable", "the gateway did not respond within the task's timeout")


class _PendingTask(NamedTuple):
    task: pb.Task
    blobs: tuple[bytes, bytes]
    size_bytes: int
    deadline: float
    future: Future[Result]


class TaskClient:
    def __init__(self, state_directory: Path) -> None:
        self._connection = GatewayConnection(state_directory)
        self._channel_target = self._connection.address, self._connection.identity
        self._channel = self._connection.open_channel()
        # Monotonically increasing ids keep the history's index compact.
        self._task_ids = map(
            f"{time.time_ns() // 10**6:011x}{secrets.token_hex(5)}-{{:07x}}".format,
            itertools.count(),
        )
        self._pending_tasks: dict[str, _PendingTask] = {}
        self._pending_bytes = 0
        self._capacity_condition = threading.Condition()
        self._outbox: ThreadOutbox[TaskFrame] = ThreadOutbox()
        self._closed = threading.Event()
        self._last_error = _TIMEOUT_ERROR
        for target in (
            self._run_receive_loop,
            self._run_expiry_loop,
            lambda: self._connection.run_renewal_loop(self._closed),
        ):
            threading.Thread(target=target, name="fogward-task-client", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._capacity_condition:
            self._closed.set()
            self._capacity_condition.notify_all()
            self._channel.close()
        self._fail_tasks(PlantError("closed", "the client was closed before the result arrived"))

    def get_plant_state(
        self, timeout_s: float = RPC_TIMEOUT_S, *, wait_for_ready: bool = False
    ) -> pb.PlantStatus:
        """Return the live state of the plant's nodes and machines.

        Like every unary RPC here, it raises `PlantError` on failure. If the gateway is down it
        fails immediately, or with `wait_for_ready` waits up to `timeout_s` for a connection.
        """
        return self._invoke_rpc(self._stub.Survey, pb.Empty(), timeout_s, wait_for_ready)

    def inject_hazard(
        self, hazard: pb.Hazard, timeout_s: float = RPC_TIMEOUT_S, *, wait_for_ready: bool = False
    ) -> None:
        """Start, extend or end `hazard`. Requires the operator role."""
        self._invoke_rpc(self._stub.Inject, hazard, timeout_s, wait_for_ready)

    def drain_node(self, node: str, *, undo: bool = False) -> None:
        """Stop routing tasks to `node`, or with `undo` resume. Requires the operator role."""
        self._invoke_rpc(self._stub.Drain, pb.DrainRequest(node=node, undo=undo))

    def label_task(
        self, task_id: str, labels: Sequence[str], *, allow_new_classes: bool = False
    ) -> list[str]:
        """Record a task's true classes: one per window, or one for all. Waits for a connection.

        Returns the labels that are not classes of the task's bundle.
        """
        request = pb.LabelRequest(
            task_id=task_id, labels=labels, allow_new_classes=allow_new_classes
        )
        return list(self._invoke_rpc(self._stub.Label, request, wait_for_ready=True).new_classes)

    def deploy_bundle(self, request: pb.DeployRequest, timeout_s: float) -> None:
        """Return once the bundle is in service. A rollback raises `PlantError`."""
        self._invoke_rpc(self._stub.Deploy, request, timeout_s)

    def report_source_state(self, source_state: pb.SourceStatus, timeout_s: float) -> None:
        """Report the health of a source that runs in `serve`."""
        self._invoke_rpc(self._stub.TellSource, source_state, timeout_s)

    def lease_shadows(self, lease: pb.ShadowLease, timeout_s: float = RPC_TIMEOUT_S) -> None:
        """Create, renew or release a campaign's shadow machines. Waits for a connection."""
        self._invoke_rpc(self._stub.LeaseShadows, lease, timeout_s, wait_for_ready=True)

    def perform_action(self, request: pb.ActionRequest, timeout_s: float) -> pb.ActionResponse:
        """Perform an operator's action. Requires the operator role, as the next three do."""
        return self._invoke_rpc(self._stub.PerformAction, request, timeout_s)

    def wait_for_reload_request(self) -> str:
        """Return the id of an operator's reload request. Raises `PlantError` if none comes."""
        return self._invoke_rpc(self._stub.AwaitReload, pb.Empty(), wait_for_ready=True).id

    def set_machines(self, machines: pb.MachineConfigs) -> None:
        self._invoke_rpc(self._stub.SetMachines, machines, wait_for_ready=True)

    def complete_reload(self, outcome: pb.ReloadOutcome) -> None:
        self._invoke_rpc(self._stub.CompleteReload, outcome)

    @property
    def channel(self) -> grpc.Channel:
        """The current channel, for the gateway's other services. A reconnection may replace it."""
        return self._channel

    @property
    def _stub(self) -> GatewayStub:
        return GatewayStub(self._channel)

    def _invoke_rpc[Request, Response](
        self,
        method: grpc.UnaryUnaryMultiCallable[Request, Response],
        request: Request,
        timeout_s: float = RPC_TIMEOUT_S,
        wait_for_ready: bool = False,
    ) -> Response:
        self._raise_if_closed()
        with translate_rpc_errors(self._channel_target[0]):
            return method(request, timeout=timeout_s, wait_for_ready=wait_for_ready)

    def submit_task(
        self,
        machine: str,
        windows: ArrayLike,
        *,
        standby: ArrayLike | None = None,
        task_id: str | None = None,
        node: str = "",
        timeout_s: float = 30.0,
        from_standby: bool = False,
        observed_at: float = 0.0,
        window_observed_at: ArrayLike | None = None,
        context: ArrayLike | None = None,
        standby_context: ArrayLike | None = None,
        columns: Sequence[str] = (),
    ) -> Future[Result]:
        """Submit a task, and return its future, which raises `PlantError` if the task fails.

        `context` and `standby_context` are the earlier windows of the streams of `windows` and
        `standby`, as in `Guard.answer`. `window_observed_at` has each window's Unix time.

        Blocks while `MAX_PENDING_TASKS` tasks or `MAX_PENDING_BYTES` bytes are pending.
        """
        task_id = next(self._task_ids) if task_id is None else task_id
        # A message over gRPC's size limit would break the stream for every other task.
        if max(map(len, (task_id, machine, node, *columns))) > MAX_ID_LENGTH:
            raise PlantError("bad_task", f"an id or name has at most {MAX_ID_LENGTH} characters")
        if len(columns) > MAX_COLUMNS:
            raise PlantError(
                "too_large", f"a table has at most {MAX_COLUMNS:,} columns, not {len(columns):,}"
            )
        if not 0 < timeout_s <= MAX_TIMEOUT_S:
            raise PlantError(
                "bad_task", f"timeout_s must be above 0 and at most {MAX_TIMEOUT_S:g} s"
            )
        message = pb.TaskBatch()
        task = message.tasks.add(id=task_id, machine=machine, timeout_s=timeout_s)
        task.node, task.from_standby, task.observed_at = node, from_standby, observed_at
        if columns:
            task.columns.extend(columns)
        if window_observed_at is not None:
            task.window_observed_at = encode_times(window_observed_at)
        blobs = (
            _encode_tensor(task.windows, windows),
            b"" if standby is None else _encode_tensor(task.standby, standby),
        )
        size_bytes = sum(map(len, blobs))
        if context is not None:
            size_bytes += _fill_context(task.context, context)
        if standby_context is not None:
            size_bytes += _fill_context(task.standby_context, standby_context)
        with self._capacity_condition:
            self._capacity_condition.wait_for(self._has_capacity)
            self._raise_if_closed()
            if pending := self._pending_tasks.get(task_id):
                task.timeout_s = pending.task.timeout_s  # The timeout is not part of the input.
                if (pending.task, pending.blobs) != (task, blobs):
                    raise PlantError(
                        "id_reused", f"task {task_id!r} is pending with different input"
                    )
                return pending.future
            pending = _PendingTask(
                task, blobs, size_bytes, time.monotonic() + timeout_s + _TIMEOUT_GRACE_S, Future()
            )
            pending.future.set_running_or_notify_cancel()
            self._pending_tasks[task_id] = pending
            self._pending_bytes += size_bytes
            self._outbox.put(TaskFrame(message, blobs), size_bytes)
        return pending.future

    def wait_for_tasks(self, task_id: str | None = None) -> None:
        """Block until the task `task_id` has ended or, if it is None, until all tasks have."""
        with self._capacity_condition:
            task_ids = self._pending_tasks.keys() if task_id is None else {task_id}
            futures = [
                self._pending_tasks[key].future for key in task_ids if key in self._pending_tasks
            ]
        wait(futures)

    def _raise_if_closed(self) -> None:
        if self._closed.is_set():
            raise PlantError("closed", "the client is closed")

    def _has_capacity(self) -> bool:
        return (
            len(self._pending_tasks) < MAX_PENDING_TASKS and self._pending_bytes < MAX_PENDING_BYTES
        ) or self._closed.is_set()

    def _run_receive_loop(self) -> None:
        # A closed channel raises ValueError, and a state directory under restore raises OSError.
        retry_on = PlantError, ValueError, OSError
        wait = tenacity.wait_fixed(RECONNECT_DELAY_S)
        run_until_stopped(self._run_stream, self._closed, self._handle_stream_error, wait, retry_on)

    def _run_stream(self) -> NoReturn:
        """Send every pending task on a new stream, and receive results until it fails or ends."""
        with self._capacity_condition, contextlib.suppress(OSError, PlantError):
            self._outbox = ThreadOutbox()
            for pending in self._pending_tasks.values():
                frame = TaskFrame(pb.TaskBatch(tasks=[pending.task]), pending.blobs)
                self._outbox.put(frame, pending.size_bytes)
            self._refresh_channel()
        self._connection.perform_handshake(self._channel)
        self._last_error = _TIMEOUT_ERROR
        with translate_rpc_errors(self._channel_target[0]):
            for message in create_submit_stub(self._channel)(iter(self._outbox)):
                self._resolve_futures(
                    [(result.task_id, _decode_result(result)) for result in message.results]
                )
        raise ConnectionError("the gateway closed the stream")

    def _handle_stream_error(self, error: Exception) -> None:
        if isinstance(error, PlantError):
            self._last_error = error
            if error.code != "unreachable":  # A revoked key or a protocol mismatch is permanent.
                self._fail_tasks(error)
        self._outbox.close()

    def _refresh_channel(self) -> None:
        """Reopen the channel if the address or certificate changed, or its SNI was refused."""
        current_target = self._connection.address, self._connection.identity
        is_stale = current_target != self._channel_target
        if (is_stale or is_name_mismatch(self._last_error.message)) and not self._closed.is_set():
            stale_channel, self._channel = self._channel, self._connection.open_channel()
            self._channel_target = current_target
            stale_channel.close()

    def _run_expiry_loop(self) -> None:
        while not self._closed.wait(_TIMEOUT_GRACE_S / 4):
            self._fail_tasks(self._last_error, deadline_before=time.monotonic())

    def _fail_tasks(self, error: PlantError, deadline_before: float = float("inf")) -> None:
        with self._capacity_condition:
            expired_ids = [
                task_id
                for task_id, pending in self._pending_tasks.items()
                if pending.deadline < deadline_before
            ]
        self._resolve_futures(
            [(task_id, PlantError(error.code, error.message)) for task_id in expired_ids]
        )

    def _resolve_futures(self, outcomes: Sequence[tuple[str, Result | PlantError]]) -> None:
        with self._capacity_condition:
            completed = [
                (pending, outcome)
                for key, outcome in outcomes
                if (pending := self._pending_tasks.pop(key, None))
            ]
            self._pending_bytes -= sum(pending.size_bytes for pending, _ in completed)
            self._capacity_condition.notify_all()
        for pending, outcome in completed:
            if isinstance(outcome, PlantError):
                pending.future.set_exception(outcome)
            else:
                pending.future.set_result(outcome)


def _encode_tensor(tensor: pb.Tensor, values: ArrayLike) -> bytes:
    """Set `tensor.shape`, and return a copy of the bytes, so that the caller may reuse `values`."""
    try:
        array = np.asarray(values, VALUE_DTYPE)
    except (TypeError, ValueError) as error:
        raise PlantError("bad_task", f"windows must be an array of numbers: {error}") from None
    if array.nbytes > MAX_TENSOR_BYTES:
        raise PlantError(
            "too_large", f"a task holds at most {MAX_TENSOR_BYTES >> 20} MiB: split it"
        )
    tensor.shape.extend(array.shape)
    return array.tobytes()


def _fill_context(tensor: pb.Tensor, windows: ArrayLike) -> int:
    """Store the latest of `windows` that fit in `MAX_TENSOR_BYTES`; return their size in bytes."""
    array = np.asarray(windows, VALUE_DTYPE)
    if array.nbytes > MAX_TENSOR_BYTES:
        array = array[len(array) - MAX_TENSOR_BYTES // array[0].nbytes :]
    fill_tensor(tensor, array)
    return array.nbytes


def _decode_result(result: pb.Result) -> Result | PlantError:
    if result.HasField("error"):
        return PlantError(result.error.code, result.error.message)
    return Result.from_proto(result)
