"""The types and errors that the torch and scikit-learn converters share."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

type Array = NDArray[Any]


class ExportError(ValueError):
    """The model or its reference data cannot be exported. The message gives the cause and fix."""


class InputShapeError(ExportError):
    """The model does not accept windows of the provided shape."""


@dataclass(frozen=True)
class ConvertedModel:
    """A serialized ONNX model, and the source model's outputs for the sample windows."""

    onnx: bytes
    scores: Array | None
    predicted_classes: Array | None = None
    """For each window, the index of the class that `predict` returns."""


def format_root_cause(error: BaseException) -> str:
    """Return the type and first line of the innermost `__cause__` of `error`."""
    while error.__cause__:
        error = error.__cause__
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line[:300]}"
