"""Loads a run's history into memory, and joins each task to its ground truth."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean

import numpy as np

from experiments.testbed.ground_truth import (
    InjectionInterval,
    RunConfig,
    RunParameters,
    Scenario,
    TaskContext,
    TaskGroundTruth,
    read_injection_intervals,
    read_run_config,
    read_scenarios,
    read_task_ground_truths,
)
from fognode.wire.tensors import CLASS_INDEX_DTYPE
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.incidents import Incident
from orchestrator.core.shadow_names import format_shadow_name
from orchestrator.history.database import open_directory_history
from orchestrator.history.reader import (
    AttemptRow,
    MitigationRow,
    StoredResult,
    read_active_digests,
    read_attempts,
    read_incidents,
    read_mitigations,
    read_policy_errors,
    read_results,
)
from orchestrator.monitoring.resilience import (
    DegradationInterval,
    PerformanceCurve,
    find_degradations,
)
from pipelines.arrays import UNKNOWN_CLASS, Ints
from pipelines.errors import InputError
from pipelines.guard.answer import Status
from pipelines.metrics import compute_macro_f1


@dataclass(frozen=True)
class ScoredTask:
    ground_truth: TaskGroundTruth
    outcome: StoredResult | None
    """None if the gateway rejected or lost the task."""
    attempts: list[AttemptRow]

    @property
    def context(self) -> TaskContext:
        return self.ground_truth.context

    @property
    def is_mitigated(self) -> bool:
        return any(attempt.mitigated for attempt in self.attempts)

    @property
    def is_hazard_free(self) -> bool:
        """Whether it ran with neither a hazard nor a mitigation active."""
        return not self.context.interval_ids and not self.is_mitigated

    @property
    def ended_at(self) -> float:
        return self.outcome.at if self.outcome else self.context.submitted_at

    @cached_property
    def prediction(self) -> pb.Prediction | None:
        result = self.outcome.result if self.outcome else pb.Result()
        return result.prediction if result.HasField("prediction") else None

    @cached_property
    def predicted_classes(self) -> Ints:
        """One class per window; all `UNKNOWN_CLASS` if there is no prediction."""
        if self.prediction is None:
            return np.full(len(self.ground_truth.true_classes), UNKNOWN_CLASS)
        return np.frombuffer(self.prediction.classes, CLASS_INDEX_DTYPE)

    @cached_property
    def status(self) -> Ints:
        """One `Status` per window; all `UNTRUSTED` if there is no prediction."""
        if self.prediction is None:
            return np.full(len(self.ground_truth.true_classes), Status.UNTRUSTED)
        return np.frombuffer(self.prediction.status, np.uint8)

    @cached_property
    def macro_f1(self) -> float:
        return compute_macro_f1(self.ground_truth.true_classes, self.predicted_classes)

    @property
    def first_lost_at(self) -> float | None:
        """The send time of the first failed attempt, or None if none failed."""
        return next((attempt.sent_at for attempt in self.attempts if attempt.failure_reason), None)


@dataclass(frozen=True)
class RunHistory:
    directory: Path
    config: RunConfig
    tasks: list[ScoredTask]
    """In submission order, without the tasks of interrupted scenarios."""
    scenarios: dict[str, Scenario]
    intervals: dict[str, InjectionInterval]
    incidents: list[Incident]
    mitigations: list[MitigationRow]
    policy_errors: list[str]
    bundle_digests: tuple[str, ...] = ()

    @classmethod
    def from_directory(cls, directory: Path) -> RunHistory:
        with open_directory_history(directory) as database:
            config = read_run_config(database)
            scenarios = read_scenarios(database)
            scenario_ids = {"", *scenarios}
            outcomes, attempts = read_results(database), defaultdict(list)
            for attempt in read_attempts(database):
                attempts[attempt.task_id].append(attempt)
            tasks = [
                ScoredTask(truth, outcomes.get(truth.task_id), attempts[truth.task_id])
                for truth in read_task_ground_truths(database)
                if truth.context.scenario_id in scenario_ids
                and (truth.context.is_scored or truth.task_id in outcomes)
            ]
            if not tasks:
                raise InputError(
                    f"the run in {directory} ended before it sent a task: run it again"
                )
            intervals = {
                interval.id: interval
                for interval in read_injection_intervals(database)
                if interval.scenario_id in scenario_ids
            }
            # An interval whose end was never recorded lasted at least until its last task ended.
            last_task_times = {
                interval_id: task.ended_at
                for task in sorted(tasks, key=lambda task: task.ended_at)
                for interval_id in task.context.interval_ids
            }
            for interval_id, interval in intervals.items():
                if interval.ended_at == interval.started_at:
                    ended_at = last_task_times.get(interval_id, interval.ended_at)
                    intervals[interval_id] = replace(interval, ended_at=ended_at)

            return cls(
                directory,
                config,
                tasks,
                scenarios,
                intervals,
                read_incidents(database),
                read_mitigations(database),
                read_policy_errors(database),
                tuple(dict.fromkeys(read_active_digests(database).values())),
            )

    @property
    def parameters(self) -> RunParameters:
        return self.config.parameters

    @property
    def policies(self) -> list[str]:
        return list(self.config.policies)

    @property
    def evaluated_policy(self) -> str:
        return self.policies[-1]

    @property
    def started_at(self) -> float:
        return self.tasks[0].context.submitted_at

    @cached_property
    def interruption_times(self) -> list[float]:
        """The end time of the last task of each session that was stopped and later resumed."""
        end_times: defaultdict[str, float] = defaultdict(float)
        for task in self.tasks:
            end_times[task.context.session_id] = max(
                end_times[task.context.session_id], task.ended_at
            )
        return list(end_times.values())[:-1]

    @cached_property
    def tasks_by_shadow(self) -> dict[str, list[ScoredTask]]:
        grouped_tasks = defaultdict(list)
        for task in self.tasks:
            grouped_tasks[
                format_shadow_name(task.context.machine, task.ground_truth.policy)
            ].append(task)
        return dict(grouped_tasks)

    @cached_property
    def curves(self) -> dict[str, PerformanceCurve]:
        return {
            name: build_performance_curve(tasks) for name, tasks in self.tasks_by_shadow.items()
        }

    @cached_property
    def degradations(self) -> dict[str, list[DegradationInterval]]:
        return {
            name: find_degradations(curve, self.parameters.threshold)
            for name, curve in self.curves.items()
        }

    @cached_property
    def steady_performance(self) -> dict[str, float | None]:
        """By shadow: the mean P of its tasks with no hazard and no mitigation, if it has any."""
        scores_by_shadow = {
            name: [task.macro_f1 for task in tasks if task.is_hazard_free and task.prediction]
            for name, tasks in self.tasks_by_shadow.items()
        }
        return {
            name: fmean(scores) if scores else None for name, scores in scores_by_shadow.items()
        }

    def get_scored_tasks(self, policy: str) -> list[ScoredTask]:
        return [
            task
            for task in self.tasks
            if task.ground_truth.policy == policy and task.context.is_scored
        ]

    def get_affected_tasks(self, interval: InjectionInterval, policy: str) -> list[ScoredTask]:
        return self._affected_tasks.get((interval.id, policy), [])

    def get_task_intervals(self, task: ScoredTask) -> list[InjectionInterval]:
        return [
            self.intervals[interval_id]
            for interval_id in task.context.interval_ids
            if interval_id in self.intervals
        ]

    @cached_property
    def _affected_tasks(self) -> dict[tuple[str, str], list[ScoredTask]]:
        grouped_tasks = defaultdict(list)
        for task in self.tasks:
            for interval_id in task.context.interval_ids:
                grouped_tasks[interval_id, task.ground_truth.policy].append(task)
        return dict(grouped_tasks)


def build_performance_curve(tasks: list[ScoredTask]) -> PerformanceCurve:
    """Return P(t): the latest result's macro-F1, or 0 from a failed attempt until its task ends."""
    sorted_tasks = sorted(tasks, key=lambda task: task.ended_at)
    end_times, scores = np.array([(task.ended_at, task.macro_f1) for task in sorted_tasks]).T
    outages = [
        (task.first_lost_at, task.ended_at) for task in tasks if task.first_lost_at is not None
    ]
    return PerformanceCurve(end_times, scores, float(end_times[-1])).apply_outages(outages)
