"""Validates a node's prediction before it is stored, where it would break every reader.

Each function returns a description of the violation, or an empty string if there is none.
"""

import math
from collections.abc import Iterable

from fognode.wire.tensors import (
    CONFIDENCE_DTYPE,
    DEVIATION_DTYPE,
    TIME_DTYPE,
    VALUE_DTYPE,
    view_deviations,
)
from fognode.wire.v1 import fogward_pb2 as pb
from pipelines.arrays import UNKNOWN_CLASS
from pipelines.guard.answer import Statistic
from pipelines.kinds import Kind
from pipelines.performance_estimate import PerformanceEstimate

_KNOWN_KINDS = frozenset(map(str, Kind))
_KNOWN_STATUSES = bytes(pb.Status.values())
_KNOWN_STATISTICS = bytes(list(Statistic))


def validate_findings(findings: Iterable[pb.Finding]) -> str:
    for finding in findings:
        if finding.kind not in _KNOWN_KINDS:
            return f"the unknown hazard kind {finding.kind[:40]!r}, perhaps from a newer Fogward"
    return ""


def validate_prediction(prediction: pb.Prediction, window_count: int, class_count: int) -> str:
    status, classes, probabilities = prediction.status, prediction.classes, prediction.probabilities
    lengths_match = (
        window_count and len(status) == window_count and len(classes) == 2 * window_count
    )
    if not lengths_match or probabilities.shape[:] != [window_count, class_count]:
        return f"a prediction that is not {window_count} windows by {class_count} classes"
    indices = set(memoryview(classes).cast("h"))
    if (
        status.translate(None, _KNOWN_STATUSES)
        or min(indices) < UNKNOWN_CLASS
        or max(indices) >= class_count
    ):
        return "a class index or a status that is out of range"
    if len(probabilities.data) != window_count * class_count * VALUE_DTYPE.itemsize:
        return "probabilities that do not fill their shape"
    confidence_bytes, estimate = len(prediction.confidences), prediction.estimated_f1[:]
    if (confidence_bytes or estimate) and not (
        confidence_bytes == window_count * CONFIDENCE_DTYPE.itemsize
        and len(estimate) == len(PerformanceEstimate._fields)
        and 0 <= estimate[1] <= estimate[0] <= estimate[2] <= 1
    ):
        return f"an estimated macro-F1 that is not from {window_count} windows, or out of range"
    return _validate_scores(prediction, window_count) or validate_findings(prediction.findings[:])


def validate_result(result: pb.Result) -> str:
    """Validate a whole result that an agent built, with its `real_result`."""
    window_count = len(result.prediction.status)
    if len(result.window_observed_at) not in (0, window_count * TIME_DTYPE.itemsize):
        return f"observation times that are not one for each of {window_count} windows"
    violation = validate_prediction(result.prediction, window_count, len(result.class_names))
    if violation or not result.HasField("real_result"):
        return violation
    if len(result.real_result.prediction.status) != window_count:
        return f"a real result that is not {window_count} windows"
    return validate_result(result.real_result)


def _validate_scores(prediction: pb.Prediction, window_count: int) -> str:
    scores, deviations = prediction.anomaly_scores, prediction.deviations
    if not (scores or deviations):
        return ""
    if len(scores) != window_count * VALUE_DTYPE.itemsize or not math.isfinite(
        sum(memoryview(scores).cast("f"))
    ):
        return f"anomaly scores that are not {window_count} finite numbers"
    if len(deviations) % (window_count * DEVIATION_DTYPE.itemsize):
        return f"deviations that do not fill {window_count} windows"
    records = view_deviations(prediction).ravel()
    if max(records["channels"].tolist(), default=-1) >= len(
        prediction.deviation_channels
    ) or records["statistics"].tobytes().translate(None, _KNOWN_STATISTICS):
        return "a deviation whose channel or statistic is out of range"
    return ""
