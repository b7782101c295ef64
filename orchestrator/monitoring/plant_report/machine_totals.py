"""Accumulates each machine's result totals, in memory that does not grow with the history."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from fognode.wire.result import list_window_times
from fognode.wire.tensors import CLASS_INDEX_DTYPE, VALUE_DTYPE, view_deviations
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.history.results import HistoryResultRow
from orchestrator.monitoring.plant_report.source_timeline import SourceTimeline
from pipelines.arrays import Ints
from pipelines.guard.answer import Status
from pipelines.metrics import compute_macro_f1

TIMELINE_COLUMN_COUNT = 240
UNKNOWN_NAME = "unknown"


def get_predicted_names(result_row: HistoryResultRow) -> list[str]:
    names = [*result_row.result.class_names, UNKNOWN_NAME]
    return [
        names[index]
        for index in np.frombuffer(result_row.result.prediction.classes, CLASS_INDEX_DTYPE).tolist()
    ]


def compute_label_macro_f1(pair_counts: Counter[tuple[str, str]]) -> float:
    """Return the macro-F1 of window counts by true and predicted class name.

    A prediction of `UNKNOWN_NAME` is wrong even where the label has the same name.
    """
    return compute_macro_f1(
        [true for true, _ in pair_counts],
        ["" if predicted == UNKNOWN_NAME else predicted for _, predicted in pair_counts],
        list(pair_counts.values()),
    )


@dataclass
class MachineTotals:
    completed_task_count: int = 0
    error_counts: Counter[str] = field(default_factory=Counter)
    class_counts: Counter[str] = field(default_factory=Counter)
    task_counts_by_node: Counter[str] = field(default_factory=Counter)
    timeline: Ints = field(
        default_factory=lambda: np.zeros((TIMELINE_COLUMN_COUNT, len(Status)), int)
    )
    """Window counts, shape (`TIMELINE_COLUMN_COUNT`, statuses)."""
    failure_columns: set[int] = field(default_factory=set)
    """The columns in which a task failed."""
    label_pair_counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    """Window counts by true and predicted class name."""
    trusted_error_count: int = 0
    source_timeline: SourceTimeline = field(default_factory=SourceTimeline)
    max_anomaly_score: float | None = None
    deviant_channel_counts: Counter[str] = field(default_factory=Counter)
    """The windows with a score over 1, by their most deviant channel."""

    @property
    def macro_f1(self) -> float | None:
        return compute_label_macro_f1(self.label_pair_counts) if self.label_pair_counts else None


class MachineTotalsAccumulator:
    def __init__(self, start: float, stop: float) -> None:
        self.machines: defaultdict[str, MachineTotals] = defaultdict(MachineTotals)
        self._start, self._column_duration_s = start, (stop - start) / TIMELINE_COLUMN_COUNT

    def add_results(self, result_rows: list[HistoryResultRow]) -> None:
        """Add `result_rows`, grouped so that numpy counts many tasks' windows in one call."""
        results_by_group = defaultdict(list)
        for result_row in result_rows:
            result = result_row.result
            column = min(
                int((result_row.at - self._start) / self._column_duration_s),
                TIMELINE_COLUMN_COUNT - 1,
            )
            if result.HasField("error"):
                self.machines[result_row.machine].error_counts[result.error.code] += 1
                self.machines[result_row.machine].failure_columns.add(column)
                continue
            class_names = tuple(result.class_names[:])
            results_by_group[result_row.machine, column, result.node, class_names].append(result)
            if result_row.labels:
                self._add_labels(result_row, result_row.labels)
        for (machine, column, node, class_names), results in results_by_group.items():
            totals, predictions = self.machines[machine], [result.prediction for result in results]
            totals.completed_task_count += len(predictions)
            totals.task_counts_by_node[node] += len(predictions)
            status = np.frombuffer(
                b"".join([prediction.status for prediction in predictions]), np.uint8
            )
            totals.timeline[column] += np.bincount(status, minlength=len(Status))
            classes = np.frombuffer(
                b"".join([prediction.classes for prediction in predictions]), CLASS_INDEX_DTYPE
            )
            counts = np.bincount(classes + 1).tolist()
            totals.class_counts += dict(zip([UNKNOWN_NAME, *class_names], counts, strict=False))
            _add_scores(totals, predictions)
            _add_source_times(totals, results)

    def _add_labels(self, result_row: HistoryResultRow, true_labels: list[str]) -> None:
        totals = self.machines[result_row.machine]
        pairs = list(zip(true_labels, get_predicted_names(result_row), strict=True))
        totals.label_pair_counts.update(pairs)
        totals.trusted_error_count += sum(
            predicted not in (true, UNKNOWN_NAME) and status != Status.UNTRUSTED
            for (true, predicted), status in zip(
                pairs, result_row.result.prediction.status, strict=True
            )
        )


def _add_scores(totals: MachineTotals, predictions: list[pb.Prediction]) -> None:
    predictions = [prediction for prediction in predictions if prediction.anomaly_scores]
    if not predictions:
        return
    columns = [prediction.anomaly_scores for prediction in predictions]
    scores = np.frombuffer(b"".join(columns), VALUE_DTYPE)
    totals.max_anomaly_score = max(float(scores.max()), totals.max_anomaly_score or -math.inf)
    starts = np.cumsum([0, *map(len, columns)])[:-1] // VALUE_DTYPE.itemsize
    for index in np.flatnonzero(np.maximum.reduceat(scores, starts) > 1).tolist():
        is_anomalous = np.frombuffer(columns[index], VALUE_DTYPE) > 1
        names = predictions[index].deviation_channels[:]
        first_channels = view_deviations(predictions[index])["channels"][is_anomalous, :1]
        totals.deviant_channel_counts.update(
            names[channel] for channel in first_channels.ravel().tolist() if channel >= 0
        )


def _add_source_times(totals: MachineTotals, results: list[pb.Result]) -> None:
    if results := [result for result in results if result.observed_at or result.window_observed_at]:
        times = np.array([time for result in results for time in list_window_times(result)])
        statuses = b"".join([result.prediction.status for result in results])
        totals.source_timeline.add_windows(times, np.frombuffer(statuses, np.uint8))
