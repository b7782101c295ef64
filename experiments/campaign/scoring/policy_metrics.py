"""Scores a policy's predictions against the ground truth, over any weighting of its tasks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from experiments.campaign.scoring.run_history import RunHistory, ScoredTask
from pipelines.arrays import UNKNOWN_CLASS, Bools, Floats, Ints
from pipelines.guard.answer import Status
from pipelines.metrics import compute_macro_f1_from_counts

SCORE_NAMES = ("performance_lost", "silent_errors", "coverage")
"""Meaningful only together: rejecting every task would make `silent_errors` 0."""


def find_silent_errors(
    true_classes: Ints, clean_classes: Ints, predicted_classes: Ints, status: Ints | Status
) -> Bools:
    """Return a mask of the windows that a hazard turned wrong without any warning.

    Such a window is correct in `clean_classes`, the predictions without the hazard. In
    `predicted_classes` it is neither correct nor `UNKNOWN`, and its `status` is not `UNTRUSTED`.
    """
    is_wrong = (predicted_classes != true_classes) & (predicted_classes != UNKNOWN_CLASS)
    return np.asarray((clean_classes == true_classes) & is_wrong & (status != Status.UNTRUSTED))


@dataclass(frozen=True)
class ClassificationCounts:
    """Window counts, with one row per group of tasks."""

    true_counts: Floats
    """Shape (groups, classes)."""
    predicted_counts: Floats
    """Shape (groups, 2, classes). Axis 1 is the clean prediction, then the delivered one."""
    correct_counts: Floats
    """The same shape as `predicted_counts`."""
    flag_counts: Floats
    """Shape (groups, 4): silent errors, trusted, status other than `OK`, and `unknown`."""

    @classmethod
    def from_task_groups(cls, groups: Sequence[Sequence[ScoredTask]]) -> ClassificationCounts:
        """Count the windows of each of `groups`. At least one group must be non-empty."""
        tasks = [task for group in groups for task in group]
        true_classes = np.concatenate([task.ground_truth.true_classes for task in tasks])
        clean = np.concatenate([task.ground_truth.clean_predictions for task in tasks])
        delivered = np.concatenate([task.predicted_classes for task in tasks])
        status = np.concatenate([task.status for task in tasks])
        window_counts = [sum(len(task.predicted_classes) for task in group) for group in groups]
        group_indices, class_count = (
            np.repeat(np.arange(len(groups)), window_counts),
            int(true_classes.max()) + 1,
        )

        def count_by_class(labels: Ints, mask: Bools | bool = True) -> Floats:
            is_counted = (labels >= 0) & (labels < class_count) & mask
            counts = np.bincount(
                (group_indices * class_count + labels)[is_counted],
                minlength=len(groups) * class_count,
            )
            return counts.reshape(len(groups), class_count).astype(float)

        trusted, unknown = status != Status.UNTRUSTED, delivered == UNKNOWN_CLASS
        silent = find_silent_errors(true_classes, clean, delivered, status)
        flags = silent, trusted, status != Status.OK, unknown
        return cls(
            count_by_class(true_classes),
            np.stack([count_by_class(predicted) for predicted in (clean, delivered)], 1),
            np.stack(
                [
                    count_by_class(true_classes, predicted == true_classes)
                    for predicted in (clean, delivered)
                ],
                1,
            ),
            np.stack([np.bincount(group_indices, flag, len(groups)) for flag in flags], 1),
        )

    def apply_weights(self, weights: Floats) -> ClassificationCounts:
        """Return one weighted sum of the groups per row of `weights`, of shape (rows, groups)."""
        return ClassificationCounts(
            *(np.tensordot(weights, counts, 1) for counts in vars(self).values())
        )

    def compute_scores(self) -> dict[str, Floats]:
        """Return each score for each row. A row with no windows gives NaN."""
        clean, delivered = compute_macro_f1_from_counts(
            self.correct_counts, self.true_counts[:, None], self.predicted_counts
        ).T
        with np.errstate(invalid="ignore"):
            fractions = (self.flag_counts / self.true_counts.sum(1, keepdims=True)).T
        names = "performance_lost", "silent_errors", "coverage", "marked", "unknown"
        return dict(zip(names, (clean - delivered, *fractions), strict=True))


def score_tasks(tasks: Sequence[ScoredTask]) -> dict[str, float]:
    """Return the scores pooled over `tasks`, or an empty dict if there are none."""
    scores = ClassificationCounts.from_task_groups([tasks]).compute_scores() if tasks else {}
    return {name: float(values[0]) for name, values in scores.items()}


def select_tasks_to_score(run: RunHistory, policy: str) -> list[ScoredTask]:
    """Return the tasks of `policy` that ran under a hazard, or all of them if none did."""
    tasks = run.get_scored_tasks(policy)
    return [task for task in tasks if task.context.interval_ids] or tasks
