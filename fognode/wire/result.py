"""The result of a task, as a client receives it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fognode.wire.tensors import (
    CLASS_INDEX_DTYPE,
    VALUE_DTYPE,
    decode_times,
    from_tensor,
    view_deviations,
)
from fognode.wire.v1 import fogward_pb2 as pb

STATUS_NAMES = tuple(name.lower() for name, _ in pb.Status.items())


@dataclass(frozen=True)
class Result:
    task_id: str
    node: str
    labels: list[str]
    """One per window: a class name, or "unknown"."""
    classes: NDArray[np.int16]
    """`labels` as column indices of `probabilities`, with -1 for unknown."""
    probabilities: NDArray[np.float32]
    status: str
    """The least trusted value in `window_status`."""
    window_status: list[str]
    note: str
    """What was repaired, or why the prediction is untrusted."""
    drill: bool
    """Whether an injected hazard affected the task."""
    anomaly_score: NDArray[np.float32] | None = None
    """One per window: higher when less like healthy data, with 1.0 as the threshold.

    Like `top_channels`, it is None if the guard did not check the task.
    """
    top_channels: list[list[str]] | None = None
    """For each window, up to three channel names, the most deviant first."""
    real_result: Result | None = None
    """With `drill`, the result that the task had without the injected hazard."""
    estimated_f1: float | None = None
    """The task's macro-F1, estimated without labels. None if the guard did not check the task."""
    estimated_f1_interval: tuple[float, float] | None = None
    """A nominal 90% interval."""

    @classmethod
    def from_proto(cls, result: pb.Result) -> Result:
        prediction = result.prediction
        class_names, status_codes = (*result.class_names[:], "unknown"), prediction.status
        classes = np.frombuffer(prediction.classes, CLASS_INDEX_DTYPE)
        scores, estimate = prediction.anomaly_scores, prediction.estimated_f1[:]
        return cls(
            task_id=result.task_id,
            node=result.node,
            labels=[class_names[index] for index in classes.tolist()],
            classes=classes,
            probabilities=from_tensor(prediction.probabilities),
            status=STATUS_NAMES[max(status_codes)],
            window_status=[STATUS_NAMES[code] for code in status_codes],
            note=prediction.note,
            drill=result.drill,
            anomaly_score=np.frombuffer(scores, VALUE_DTYPE) if scores else None,
            top_channels=list_top_channels(prediction) if scores else None,
            real_result=(
                cls.from_proto(result.real_result) if result.HasField("real_result") else None
            ),
            estimated_f1=estimate[0] if estimate else None,
            estimated_f1_interval=(estimate[1], estimate[2]) if estimate else None,
        )


def list_top_channels(prediction: pb.Prediction) -> list[list[str]]:
    """Return each window's channel names, the most deviant first."""
    names = prediction.deviation_channels[:]
    return [
        [names[index] for index in indices if index >= 0]
        for indices in view_deviations(prediction)["channels"].tolist()
    ]


def list_window_times(result: pb.Result) -> list[float]:
    """Return each window's Unix time by its source's clock, or 0 where it is unknown.

    If `result` has only the task's time, as in an older history, every window gets that.
    """
    if times := result.window_observed_at:
        window_times: list[float] = decode_times(times).tolist()
        return window_times
    return [result.observed_at] * len(result.prediction.status)


def get_real_result(result: pb.Result) -> pb.Result | None:
    """Return what `result` would be without a drill, or None if the task exists only for one."""
    if not result.drill:
        return result
    return result.real_result if result.HasField("real_result") else None
