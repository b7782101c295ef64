"""Converts NumPy arrays to and from protobuf tensors."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fognode.wire.v1 import fogward_pb2 as pb

VALUE_DTYPE = np.dtype("<f4")
CLASS_INDEX_DTYPE = np.dtype("<i2")
CONFIDENCE_DTYPE = np.dtype("<f2")
TIME_DTYPE = np.dtype("<f8")
DEVIATION_DTYPE = np.dtype(
    [
        ("channels", "<i2"),
        ("scores", "<f4"),
        ("statistics", "u1"),
        ("observed", "<f4"),
        ("expected", "<f4"),
    ]
)
"""One channel of one window, with the fields of `Deviations`. Histories store this layout."""


def to_tensor(values: ArrayLike) -> pb.Tensor:
    fill_tensor(tensor := pb.Tensor(), values)
    return tensor


def fill_tensor(tensor: pb.Tensor, values: ArrayLike) -> None:
    array = np.asarray(values, VALUE_DTYPE)
    tensor.shape.extend(array.shape)
    tensor.data = array.tobytes()


def from_tensor(tensor: pb.Tensor) -> NDArray[np.float32]:
    return from_blob(tensor.data, tensor.shape[:])


def from_blob(data: bytes | memoryview, shape: Sequence[int]) -> NDArray[np.float32]:
    """Return a read-only view of `data`. Raises `ValueError` if its size does not match `shape`."""
    return np.frombuffer(data, VALUE_DTYPE).reshape(shape)


def encode_times(times_s: ArrayLike) -> bytes:
    """Return `window_observed_at` for Unix times, with 0 for NaN, or b"" if all are unknown."""
    array = np.nan_to_num(np.asarray(times_s, TIME_DTYPE))
    return array.tobytes() if array.any() else b""


def decode_times(data: bytes) -> NDArray[np.float64]:
    return np.frombuffer(data, TIME_DTYPE)


def view_deviations(prediction: pb.Prediction) -> NDArray[np.void]:
    """Return the `DEVIATION_DTYPE` records of `prediction`, with one row per window."""
    return np.frombuffer(prediction.deviations, DEVIATION_DTYPE).reshape(len(prediction.status), -1)
