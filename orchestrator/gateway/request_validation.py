"""Validates a task, and reshapes it to the input shape of its machine's bundle."""

import math
from typing import NamedTuple, Self

import numpy as np
from xxhash import xxh3_128

from fognode.wire import limits
from fognode.wire.errors import PlantError
from fognode.wire.framing import Blob
from fognode.wire.tensors import TIME_DTYPE, VALUE_DTYPE, from_blob
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.serving.bundle_archive import BundleMetadata
from pipelines.arrays import Windows
from pipelines.data import name_matching
from pipelines.data.windowing import extract_windows
from pipelines.errors import InputError


class TaskRequest(NamedTuple):
    """A task, with its tensors' bytes held outside the message."""

    task: pb.Task
    windows: Blob
    standby: Blob

    @classmethod
    def from_task(cls, task: pb.Task) -> Self:
        return cls(task, task.windows.data, task.standby.data)

    def list_tensors(self) -> list[tuple[pb.Tensor, Blob]]:
        primary = [(self.task.windows, self.windows)]
        return (
            [*primary, (self.task.standby, self.standby)]
            if self.task.HasField("standby")
            else primary
        )

    def to_array(self) -> Windows:
        return from_blob(self.windows, self.task.windows.shape[:])


def compute_digest(request: TaskRequest) -> bytes:
    """Validate the task's id, timeout and tensor sizes, and return a hash of its input as sent.

    The hash distinguishes a resent task from a reused id. It is not cryptographic. It omits the
    context, which a restarted source may have lost.
    """
    task = request.task
    if not 0 < len(task.id) <= limits.MAX_ID_LENGTH:
        raise PlantError(
            "bad_task",
            f"a task id must have 1 to {limits.MAX_ID_LENGTH} characters, not {len(task.id)}",
        )
    if not 0 < task.timeout_s <= limits.MAX_TIMEOUT_S:
        raise PlantError(
            "bad_task",
            f"timeout_s must be above 0 and at most {limits.MAX_TIMEOUT_S:g}, "
            f"not {task.timeout_s:g}",
        )
    hasher = xxh3_128(repr((task.machine, task.columns[:])).encode())
    for tensor, data in request.list_tensors():
        if len(tensor.shape) not in (2, 3):
            raise PlantError(
                "wrong_shape",
                "a task must have shape (windows, channels, steps) or (rows, columns), "
                f"not {tuple(tensor.shape[:8])}",
            )
        if len(data) != math.prod(tensor.shape[:]) * VALUE_DTYPE.itemsize:
            raise PlantError(
                "bad_task",
                f"a tensor's data ({len(data)} bytes) does not fill its shape "
                f"{tuple(tensor.shape)} exactly",
            )
        hasher.update(len(data).to_bytes(8))
        hasher.update(data)
    return hasher.digest()


def reshape_request(request: TaskRequest, bundle: BundleMetadata) -> TaskRequest:
    """Return `request` as (windows, channels, steps) for `bundle`. Shapes are changed in place."""
    task = request.task
    input_shape = tuple(task.windows.shape[:])
    if task.HasField("standby") and tuple(task.standby.shape) != input_shape:
        raise PlantError("wrong_shape", f"the standby must have the windows' shape, {input_shape}")
    if task.columns:
        blobs = [
            _convert_table_to_windows(tensor, data, task.columns[:], bundle)
            for tensor, data in request.list_tensors()
        ]
        request = TaskRequest(task, blobs[0], b"".join(blobs[1:]))
    elif len(input_shape) == 2 and bundle.steps == 1:
        for tensor, _ in request.list_tensors():
            tensor.shape.append(1)
    window_count, *window_shape = task.windows.shape[:]
    if window_shape != [len(bundle.channels), bundle.steps] or not window_count:
        raise PlantError(
            "wrong_shape",
            f"{task.machine} takes one or more windows of {len(bundle.channels)} channels by "
            f"{bundle.steps} steps, and this task has shape {input_shape}",
        )
    if window_count > limits.MAX_TASK_WINDOWS or len(request.windows) > limits.MAX_TENSOR_BYTES:
        raise PlantError(
            "too_large",
            f"the task has {window_count} windows in {len(request.windows):,} bytes; limits: "
            f"{limits.MAX_TASK_WINDOWS} windows and {limits.MAX_TENSOR_BYTES >> 20} MiB: split it",
        )
    _validate_stream_fields(task, window_count, window_shape)
    return request


def get_context_bytes(task: pb.Task) -> int:
    """Return the size of the larger of a validated task's contexts. An attempt carries one."""
    if not task.HasField("context"):
        return 0
    window_count = max(task.context.shape[:1] + task.standby_context.shape[:1])
    return window_count * math.prod(task.context.shape[1:]) * VALUE_DTYPE.itemsize


def _validate_stream_fields(task: pb.Task, window_count: int, window_shape: list[int]) -> None:
    if len(task.window_observed_at) not in (0, window_count * TIME_DTYPE.itemsize):
        raise PlantError(
            "bad_task", f"window_observed_at must have one time for each of {window_count} windows"
        )
    if not task.HasField("context"):
        task.ClearField("standby_context")
        return
    has_standby_context = task.HasField("standby_context")
    for context in (task.context, task.standby_context)[: 1 + has_standby_context]:
        size_bytes = math.prod(context.shape[:3]) * VALUE_DTYPE.itemsize
        if context.shape[1:] != window_shape or len(context.data) != size_bytes:
            raise PlantError(
                "wrong_shape",
                f"a context must be whole windows of shape {tuple(window_shape)}, not "
                f"{len(context.data)} bytes of shape {tuple(context.shape[:8])}",
            )
        if size_bytes > limits.MAX_TENSOR_BYTES:
            raise PlantError(
                "too_large", f"a context holds at most {limits.MAX_TENSOR_BYTES >> 20} MiB"
            )


def _convert_table_to_windows(
    tensor: pb.Tensor, data: Blob, columns: list[str], bundle: BundleMetadata
) -> bytes:
    if len(columns) > limits.MAX_COLUMNS:
        raise PlantError(
            "too_large",
            f"the table has {len(columns):,} columns, and the limit is {limits.MAX_COLUMNS:,}",
        )
    if tensor.shape[1:] != [len(columns)] or len(set(columns)) < len(columns):
        raise PlantError("wrong_shape", "a table needs exactly one unique name per column")
    rows = from_blob(data, tensor.shape[:])
    if not len(rows) or len(rows) % bundle.steps:
        raise PlantError(
            "wrong_shape",
            f"a window is {bundle.steps} rows, and this table has {len(rows)}: send whole windows",
        )
    if absent_names := name_matching.find_missing_names(bundle.optional_channels, columns):
        columns = columns + absent_names
        rows = np.pad(rows, [(0, 0), (0, len(absent_names))], constant_values=np.nan)
    try:
        column_indices = name_matching.match_channels(bundle.channels, columns)
    except InputError as error:
        raise PlantError("wrong_shape", str(error)) from None
    windows = extract_windows(
        rows[:, column_indices], np.arange(0, len(rows), bundle.steps), bundle.steps
    )
    tensor.shape[:] = windows.shape
    return windows.tobytes()
