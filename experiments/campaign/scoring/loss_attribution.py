"""Attributes the evaluated policy's losses to each hazard kind and each failed sensor.

Hazards overlap, so the shares come from a non-negative least-squares fit of an additive model.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from experiments.campaign.scoring.policy_metrics import ClassificationCounts
from experiments.campaign.scoring.run_history import RunHistory, ScoredTask


@dataclass(frozen=True)
class LossCause:
    kind: str
    channel: str = ""
    """Set only for hazards that target channels. Each channel is a separate cause."""
    mode: str = ""
    """Set only for a gray failure, since each has a different remedy."""


@dataclass(frozen=True)
class HazardLoss:
    cause: LossCause
    tasks: int
    performance_lost: float
    silent_errors: float
    untrusted: float

    @property
    def severity(self) -> float:
        """A ranking score that weights silent errors most, and untrusted windows least."""
        return self.performance_lost + 2 * self.silent_errors + self.untrusted / 10


def attribute_losses(run: RunHistory) -> list[HazardLoss]:
    """Return the loss due to each cause, by descending severity."""
    groups: defaultdict[tuple[str, ...], list[ScoredTask]] = defaultdict(list)
    for task in run.get_scored_tasks(run.evaluated_policy):
        if task.context.interval_ids:
            groups[task.context.interval_ids].append(task)
    causes_by_group = [_list_causes(run, tasks[0]) for tasks in groups.values()]
    causes = list(
        dict.fromkeys(cause for group_causes in causes_by_group for cause in group_causes)
    )
    if not causes:
        return []
    design_matrix = np.array(
        [[cause in group_causes for cause in causes] for group_causes in causes_by_group], float
    )
    scores = ClassificationCounts.from_task_groups(list(groups.values())).compute_scores()
    targets = scores["performance_lost"], scores["silent_errors"], 1 - scores["coverage"]
    shares = np.minimum([nnls(design_matrix, target)[0] for target in targets], 1).T.tolist()
    task_counts = np.array(list(map(len, groups.values()))) @ design_matrix
    losses = (
        HazardLoss(cause, int(count), *share)
        for cause, count, share in zip(causes, task_counts, shares, strict=True)
    )
    return sorted(losses, key=lambda loss: -loss.severity)


def _list_causes(run: RunHistory, task: ScoredTask) -> list[LossCause]:
    return [
        LossCause(
            injection.kind, channel, (injection.mode or "") if interval.is_gray_failure else ""
        )
        for interval in run.get_task_intervals(task)
        for injection in interval.injections
        for channel in injection.channels or [""]
    ]
