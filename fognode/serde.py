"""Converts the guard's predictions and findings to and from protobuf messages."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fognode.wire.result import Result
from fognode.wire.tensors import (
    CLASS_INDEX_DTYPE,
    CONFIDENCE_DTYPE,
    DEVIATION_DTYPE,
    VALUE_DTYPE,
    fill_tensor,
    from_tensor,
    view_deviations,
)
from fognode.wire.v1 import fogward_pb2 as pb
from pipelines.arrays import Floats
from pipelines.guard.answer import TOP_CHANNEL_COUNT, Answer, Deviations, Finding, estimate_answers
from pipelines.kinds import Kind


def fill_prediction(
    message: pb.Prediction,
    prediction: Answer,
    channel_names: Sequence[str],
    runtime_metrics: pb.Tensor,
) -> None:
    """Write `prediction` into `message` in place, which avoids a copy."""
    message.classes = prediction.classes.astype(CLASS_INDEX_DTYPE).tobytes()
    message.status = prediction.status.astype(np.uint8).tobytes()
    message.note = prediction.note
    message.runtime.CopyFrom(runtime_metrics)
    fill_tensor(message.probabilities, prediction.probabilities)
    if prediction.findings:
        message.findings.extend(map(finding_to_proto, prediction.findings))
    if prediction.evidence is not None:
        fill_tensor(message.diagnoser_inputs, prediction.evidence)
    if prediction.votes is not None:
        message.pipeline_classes = prediction.votes.astype(CLASS_INDEX_DTYPE).tobytes()
    if prediction.anomaly_score is not None:
        message.anomaly_scores = prediction.anomaly_score.astype(VALUE_DTYPE).tobytes()
    if prediction.deviations is not None:
        _fill_deviations(message, prediction.deviations, channel_names)


def fill_estimates(messages: Sequence[pb.Prediction], predictions: Sequence[Answer]) -> None:
    """Write each prediction's confidence and estimated macro-F1, computed for all at once."""
    if predictions[0].confidence is None:
        return
    estimates = estimate_answers(predictions).tolist()
    for message, prediction, estimate in zip(messages, predictions, estimates, strict=True):
        message.confidences = np.asarray(prediction.confidence, CONFIDENCE_DTYPE).tobytes()
        message.estimated_f1.extend(estimate)


def decode_confidence(message: pb.Prediction) -> Floats:
    """Return each window's confidence. Without a calibrated one, it is the highest probability.

    A `substituted` or `untrusted` class then counts as a guess.
    """
    if message.confidences:
        return np.nan_to_num(
            np.frombuffer(message.confidences, CONFIDENCE_DTYPE).astype(np.float32)
        )
    probabilities = from_tensor(message.probabilities)
    is_guess = np.frombuffer(message.status, np.uint8) >= pb.SUBSTITUTED
    return np.where(is_guess, 1 / probabilities.shape[1], np.nan_to_num(probabilities).max(1))


def _fill_deviations(
    message: pb.Prediction, deviations: Deviations, channel_names: Sequence[str]
) -> None:
    """Store `deviations` with the names of only those channels that it lists."""
    records = np.empty(deviations.channels.shape, DEVIATION_DTYPE)
    for name, values in vars(deviations).items():
        records[name] = values
    listed_channels = sorted(set(deviations.channels.ravel().tolist()) - {-1})
    new_indices = np.full(len(channel_names) + 1, -1)
    new_indices[listed_channels] = range(len(listed_channels))
    records["channels"] = new_indices[deviations.channels]
    message.deviations = records.tobytes()
    message.deviation_channels.extend([channel_names[index] for index in listed_channels])


def decode_deviations(message: pb.Prediction) -> Deviations | None:
    """Return deviations that index `message.deviation_channels`, or None if there are none."""
    records = view_deviations(message)
    if not records.size:
        return None
    return Deviations(**{name: records[name] for name in DEVIATION_DTYPE.names or ()})


def pad_scores(result: Result) -> tuple[Floats, NDArray[np.str_]]:
    """Return `anomaly_score`, with NaN if it is missing, and `top_channels` padded with ""."""
    window_count, scores, padding = (
        len(result.labels),
        result.anomaly_score,
        [""] * TOP_CHANNEL_COUNT,
    )
    rows = result.top_channels or [padding] * window_count
    return (
        np.full(window_count, np.nan, VALUE_DTYPE) if scores is None else scores,
        np.array([(names + padding)[:TOP_CHANNEL_COUNT] for names in rows]),
    )


def downgrade_status(prediction: pb.Prediction, min_status: int, note: str) -> None:
    """Raise each window's status to at least `min_status` (higher is worse); prepend `note`."""
    prediction.status = bytes(max(status, min_status) for status in prediction.status)
    prediction.note = "; ".join(filter(None, [note, prediction.note]))


def annotate_mitigations(
    prediction: pb.Prediction,
    from_standby: bool,
    disabled_pipelines: Sequence[str],
    guard_mode: pb.InferenceRequest.GuardMode.ValueType,
) -> None:
    """Mark `prediction` as repaired if it used the standby source or omitted pipelines.

    In `REPAIR` mode the guard reports `disabled_pipelines` itself.
    """
    if from_standby:
        downgrade_status(prediction, pb.REPAIRED, "read from the standby source")
    if disabled_pipelines and guard_mode != pb.InferenceRequest.REPAIR:
        downgrade_status(
            prediction, pb.REPAIRED, f"answered without {', '.join(disabled_pipelines)}"
        )


def fill_real_result(
    result: pb.Result, attempt_result: pb.AttemptResult, class_names: Sequence[str]
) -> None:
    """Set `result.real_result`, if the attempt has one, with the id, node and times of `result`."""
    if attempt_result.HasField("real_prediction"):
        real_result = pb.Result(
            task_id=result.task_id,
            prediction=attempt_result.real_prediction,
            node=result.node,
            class_names=class_names,
            observed_at=result.observed_at,
            window_observed_at=result.window_observed_at,
        )
        result.real_result.CopyFrom(real_result)


def finding_to_proto(finding: Finding) -> pb.Finding:
    return pb.Finding(
        kind=finding.kind,
        level=finding.level,
        confidence=finding.confidence,
        evidence=finding.evidence,
        channels=finding.channels,
        pipelines=finding.pipelines,
        mode=finding.mode,
    )


def finding_from_proto(finding: pb.Finding) -> Finding:
    return Finding(
        kind=Kind(finding.kind),
        level=finding.level,
        confidence=finding.confidence,
        evidence=finding.evidence,
        channels=tuple(finding.channels),
        pipelines=tuple(finding.pipelines),
        mode=finding.mode,
    )
