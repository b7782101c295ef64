"""Turns a machine's results into arrays with one entry per window."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fognode.wire.result import STATUS_NAMES, list_window_times
from fognode.wire.tensors import CLASS_INDEX_DTYPE, VALUE_DTYPE
from orchestrator.history.results import HistoryResultRow
from orchestrator.monitoring.plant_report.incident_curves import get_estimated_f1
from pipelines.arrays import Floats, Ints
from pipelines.formatting import format_iso_timestamp
from pipelines.guard.answer import Status

OUTCOME_NAMES = (*STATUS_NAMES, "failed")
"""A window's status, or "failed" for a task that ended with an error."""
_FAILED = len(STATUS_NAMES)


@dataclass(frozen=True)
class WindowSeries:
    """Each array has one entry per window. A failed task counts as one window."""

    rows: Sequence[HistoryResultRow]
    has_source_clock: bool
    """Whether `times` is on the data's clock. Otherwise it is when each result was recorded."""
    times: Floats
    row_indices: Ints
    window_indices: Ints
    """The window's index in its task."""
    classes: Ints
    scores: Floats
    """NaN for a failed task, and if the guard was off."""
    outcomes: Ints
    """Indices of `OUTCOME_NAMES`."""

    @classmethod
    def from_rows(cls, rows: Sequence[HistoryResultRow]) -> WindowSeries:
        """`rows` must not be empty. A failed task with no source time gets its neighbours'."""
        observed_at, classes, scores, outcomes = map(
            np.concatenate, zip(*map(_decode_windows, rows), strict=True)
        )
        sizes = np.array([len(row.result.prediction.status) or 1 for row in rows])
        row_indices = np.repeat(np.arange(len(rows)), sizes)
        window_indices = np.arange(len(row_indices)) - (sizes.cumsum() - sizes)[row_indices]
        is_dated = observed_at > 0
        has_source_clock = bool(
            is_dated.any()
            and is_dated[outcomes != _FAILED].all()
            and format_iso_timestamp(observed_at.max())
        )
        if has_source_clock:
            indices = np.arange(len(observed_at))
            times = np.interp(indices, indices[is_dated], observed_at[is_dated])
        else:
            times = np.array([row.at for row in rows])[row_indices]
        return cls(
            rows, has_source_clock, times, row_indices, window_indices, classes, scores, outcomes
        )

    def select_peak_windows(self, bins: Ints) -> Ints:
        """Return the index of each bin's highest-scoring window. `bins` has each window's bin."""
        order = np.lexsort((-np.nan_to_num(self.scores, nan=-1), bins))
        return order[np.unique(bins[order], return_index=True)[1]]

    def list_estimates(self) -> tuple[Floats, Floats]:
        """Return each task's time, ascending, and its estimated macro-F1 with bounds, (tasks, 3).

        A failed task has 0.
        """
        times = self.times[np.diff(self.row_indices, append=-1) != 0]
        estimates = np.array([_get_estimate(row) for row in self.rows])
        order = np.argsort(times, kind="stable")
        return times[order], estimates[order]


def _decode_windows(row: HistoryResultRow) -> tuple[Floats, Ints, Floats, Ints]:
    result, prediction = row.result, row.result.prediction
    if not prediction.status:
        return (
            np.array([result.observed_at]),
            np.array([-1]),
            np.array([np.nan]),
            np.array([_FAILED]),
        )
    outcomes = np.frombuffer(prediction.status, np.uint8).astype(int)
    if row.suspect_reason:
        outcomes[:] = Status.UNTRUSTED
    scores = np.frombuffer(prediction.anomaly_scores, VALUE_DTYPE)
    return (
        np.array(list_window_times(result)),
        np.frombuffer(prediction.classes, CLASS_INDEX_DTYPE),
        scores if len(scores) else np.full(len(outcomes), np.nan),
        outcomes,
    )


def _get_estimate(row: HistoryResultRow) -> Sequence[float]:
    if row.result.HasField("error"):
        return 0.0, np.nan, np.nan
    prediction = row.result.prediction
    return list(prediction.estimated_f1) or (get_estimated_f1(prediction), np.nan, np.nan)
