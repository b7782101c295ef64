"""Counts a machine's windows by predicted class and by anomaly score, for its metrics."""

from collections import Counter
from collections.abc import Sequence

from fognode.wire.v1 import fogward_pb2 as pb
from pipelines.arrays import UNKNOWN_CLASS

_ANOMALY_THRESHOLD = 1.0
_UNKNOWN_NAME = "unknown"


class PredictionCounters:
    __slots__ = ("_anomalous_count", "_class_counts", "_latest_score")

    def __init__(self) -> None:
        self._class_counts: Counter[str] = Counter()
        self._anomalous_count = 0
        self._latest_score: float | None = None

    def add_prediction(self, prediction: pb.Prediction, class_names: Sequence[str]) -> None:
        """Count a validated `prediction`, whose class indices refer to `class_names`."""
        indices = memoryview(prediction.classes).cast("h").tolist()
        for index in set(indices):
            name = _UNKNOWN_NAME if index == UNKNOWN_CLASS else class_names[index]
            self._class_counts[name] += indices.count(index)
        scores = memoryview(prediction.anomaly_scores).cast("f")
        self._latest_score = highest_score = max(scores, default=None)
        if highest_score is not None and highest_score > _ANOMALY_THRESHOLD:
            self._anomalous_count += sum(score > _ANOMALY_THRESHOLD for score in scores)

    def build_status(self) -> pb.MachineStatus:
        """Return a status that holds only these counters."""
        return pb.MachineStatus(
            class_window_counts=self._class_counts,
            anomalous_window_count=self._anomalous_count,
            anomaly_score=self._latest_score,
        )
