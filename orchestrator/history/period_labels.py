"""Applies the periods that operators have labelled to the results in a history."""

import sqlite3
from collections import defaultdict
from typing import NamedTuple

from fognode.window_labels import LabelPeriod
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.history.operator_actions import list_labelling_actions


class _RecordedPeriod(NamedTuple):
    at: float
    period: LabelPeriod
    first_task_number: int
    """An agent's backlog is recorded at once, so the time alone would select earlier tasks."""


class PeriodLabeller:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._periods: dict[str, list[_RecordedPeriod]] = defaultdict(list)
        for action in list_labelling_actions(database):
            assert action.period
            query = "SELECT coalesce(max(number), 0) FROM tasks WHERE id = ?"
            (task_number,) = database.execute(query, (action.period.first_task_id,)).fetchone()
            recorded = _RecordedPeriod(action.at, action.period, task_number)
            self._periods[action.machine].append(recorded)

    def merge_labels(
        self, machine: str, task_number: int, at: float, result: pb.Result, labels: list[str] | None
    ) -> list[str] | None:
        """Return the task's `labels` with those of later periods, or None if no period applies.

        `at` is when `result` was recorded. A window with no label has "".
        """
        period_labels = {
            index: (recorded.at, recorded.period.label)
            for recorded in self._periods.get(machine, ())
            if task_number >= recorded.first_task_number
            for index in recorded.period.select_windows(result.task_id, at, result)
        }
        if not period_labels:
            return None
        query = "SELECT coalesce(max(at), 0) FROM labels WHERE task = ?"
        labelled_at = self._database.execute(query, (task_number,)).fetchone()[0] if labels else 0
        merged_labels = list(labels or [""] * len(result.prediction.status))
        for index, (recorded_at, label) in period_labels.items():
            if recorded_at >= labelled_at:
                merged_labels[index] = label
        return merged_labels
