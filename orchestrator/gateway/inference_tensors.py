"""Converts between Open Inference Protocol tensors and Fogward's.

The protocol has two encodings, raw bytes and typed lists. A response uses its request's encoding.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from open_inference.grpc import protocol as oip

from fognode.serde import pad_scores
from fognode.wire.errors import PlantError
from fognode.wire.limits import MAX_TENSOR_BYTES
from fognode.wire.result import Result
from fognode.wire.tensors import VALUE_DTYPE, to_tensor
from fognode.wire.v1 import fogward_pb2 as pb
from pipelines.guard.answer import TOP_CHANNEL_COUNT

WINDOWS_INPUT, STANDBY_INPUT = "windows", "standby"
OUTPUT_NAMES = ("labels", "status", "probabilities", "anomaly_score", "top_channels")

_DATATYPES = {
    "FP16": ("<f2", None),
    "FP32": ("<f4", "fp32_contents"),
    "FP64": ("<f8", "fp64_contents"),
    "INT16": ("<i2", "int_contents"),
    "INT32": ("<i4", "int_contents"),
    "INT64": ("<i8", "int64_contents"),
}


def parse_inputs(request: oip.ModelInferRequest) -> tuple[pb.Tensor, pb.Tensor | None]:
    """Return the windows, and the standby windows or None. A single input needs no set name."""
    names, raw = [tensor.name for tensor in request.inputs], request.raw_input_contents
    if len(names) == 1 and names != [STANDBY_INPUT]:
        names = [WINDOWS_INPUT]
    if sorted(names) not in ([WINDOWS_INPUT], [STANDBY_INPUT, WINDOWS_INPUT]):
        raise PlantError(
            "bad_task", f"the inputs must be {WINDOWS_INPUT!r} and, optionally, {STANDBY_INPUT!r}"
        )
    if len(raw) not in (0, len(names)):
        raise PlantError(
            "bad_task", f"raw_input_contents has {len(raw)} entries for {len(names)} inputs"
        )
    tensors_by_name = {
        name: _decode_tensor(tensor, raw[index] if raw else None)
        for index, (name, tensor) in enumerate(zip(names, request.inputs, strict=True))
    }
    return tensors_by_name[WINDOWS_INPUT], tensors_by_name.get(STANDBY_INPUT)


def _decode_tensor(tensor: oip.ModelInferRequest.InferInputTensor, raw: bytes | None) -> pb.Tensor:
    if tensor.datatype not in _DATATYPES:
        raise PlantError(
            "bad_task",
            f"datatype must be one of {', '.join(_DATATYPES)}, not {tensor.datatype[:20]!r}",
        )
    if len(tensor.shape) not in (2, 3) or min(tensor.shape) < 1:
        raise PlantError(
            "wrong_shape",
            "an input must be non-empty, with shape (windows, channels, steps) or "
            f"(rows, features), not {tuple(tensor.shape[:8])}",
        )
    value_count = math.prod(tensor.shape)
    if value_count * VALUE_DTYPE.itemsize > MAX_TENSOR_BYTES:
        raise PlantError(
            "too_large",
            f"an input of shape {tuple(tensor.shape)} exceeds the limit of "
            f"{MAX_TENSOR_BYTES >> 20} MiB as FP32: split it",
        )
    dtype, field = _DATATYPES[tensor.datatype]
    typed_values = getattr(tensor.contents, field) if field else ()
    if value_count != (len(typed_values) if raw is None else len(raw) / np.dtype(dtype).itemsize):
        raise PlantError(
            "bad_task",
            f"an input's contents must be {value_count} {tensor.datatype} values for its shape",
        )
    values = np.asarray(typed_values) if raw is None else np.frombuffer(raw, dtype)
    with np.errstate(over="ignore"):
        return to_tensor(values.reshape(tensor.shape))


def get_requested_outputs(request: oip.ModelInferRequest) -> Sequence[str]:
    names = list(dict.fromkeys(output.name for output in request.outputs))
    if not set(names) <= set(OUTPUT_NAMES):
        raise PlantError("bad_task", f"the only valid outputs are {', '.join(OUTPUT_NAMES)}")
    if any("classification" in output.parameters for output in request.outputs):
        raise PlantError(
            "bad_task", "the classification extension is not supported: request `labels`"
        )
    return names or OUTPUT_NAMES


def describe_outputs(class_count: int) -> list[dict[str, object]]:
    """Return the metadata of each of `OUTPUT_NAMES`."""
    types = [
        ("BYTES", [-1]),
        ("BYTES", [-1]),
        ("FP32", [-1, class_count]),
        ("FP32", [-1]),
        ("BYTES", [-1, TOP_CHANNEL_COUNT]),
    ]
    return [
        {"name": name, "datatype": datatype, "shape": shape}
        for name, (datatype, shape) in zip(OUTPUT_NAMES, types, strict=True)
    ]


def add_outputs(
    response: oip.ModelInferResponse, result: Result, outputs: Sequence[str], *, raw: bool
) -> None:
    labels, statuses = np.array(result.labels, object), np.array(result.window_status, object)
    arrays: tuple[NDArray[Any], ...] = labels, statuses, result.probabilities, *pad_scores(result)
    for name in outputs:
        values = arrays[OUTPUT_NAMES.index(name)]
        if values.dtype == VALUE_DTYPE:
            tensor = response.outputs.add(name=name, datatype="FP32", shape=values.shape)
            if raw:
                response.raw_output_contents.append(values.tobytes())
            else:
                tensor.contents.fp32_contents.extend(values.ravel().tolist())
            continue
        texts = [text.encode() for text in values.ravel().tolist()]
        tensor = response.outputs.add(name=name, datatype="BYTES", shape=values.shape)
        if raw:
            response.raw_output_contents.append(
                b"".join(len(text).to_bytes(4, "little") + text for text in texts)
            )
        else:
            tensor.contents.bytes_contents.extend(texts)
