"""Estimates policy scores, main effects and interactions, with bootstrap intervals.

The design fixes the combinations of node and link hazards, so each is a stratum of constant weight.
Within a stratum, whole plots are resampled, then the scenarios within each. With one replicate, an
interval therefore omits the variance between whole plots.
"""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from experiments.campaign.scoring.policy_metrics import (
    SCORE_NAMES,
    ClassificationCounts,
    score_tasks,
    select_tasks_to_score,
)
from experiments.campaign.scoring.run_history import RunHistory, ScoredTask
from experiments.testbed.ground_truth import WHOLE_PLOT_FACTORS, Scenario
from pipelines.arrays import Bools, Floats, Ints

RESAMPLE_COUNT = 500


@dataclass(frozen=True)
class IntervalEstimate:
    """An estimate and its 95% interval. `low` and `high` are NaN if there are no resamples."""

    value: float
    low: float
    high: float

    @classmethod
    def from_samples(cls, samples: Floats) -> IntervalEstimate:
        """Take `samples[0]` as the observed value, and the others as its resamples."""
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            low, high = (
                np.nanpercentile(samples[1:], [2.5, 97.5]) if len(samples) > 1 else [np.nan] * 2
            )
        return cls(float(samples[0]), float(low), float(high))


def _draw_bootstrap_weights(scenarios: Sequence[Scenario]) -> Floats:
    """Return each scenario's count in each resample, with shape (1 + RESAMPLE_COUNT, scenarios).

    Row 0 is the observed run, all ones. It is the only row if resampling changes nothing.
    """
    strata: defaultdict[object, defaultdict[int, list[int]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for index, scenario in enumerate(scenarios):
        stratum = strata[scenario.whole_plot_factors]
        stratum[scenario.whole_plot_index].append(index)
    rng, weights = np.random.default_rng(0), np.ones((1 + RESAMPLE_COUNT, len(scenarios)))
    for plots in strata.values():
        plot_counts = rng.multinomial(
            len(plots), np.full(len(plots), 1 / len(plots)), RESAMPLE_COUNT
        ).T
        for indices, plot_count in zip(plots.values(), plot_counts, strict=True):
            probabilities = np.full(len(indices), 1 / len(indices))
            weights[1:, indices] = rng.multinomial(plot_count * len(indices), probabilities)
    return weights if np.ptp(weights) else weights[:1]


def _count_by_scenario(run: RunHistory, tasks: Sequence[ScoredTask]) -> ClassificationCounts:
    groups: dict[str, list[ScoredTask]] = {scenario_id: [] for scenario_id in run.scenarios}
    for task in tasks:
        groups[task.context.scenario_id].append(task)
    return ClassificationCounts.from_task_groups(list(groups.values()))


@dataclass(frozen=True)
class FactorialAnalysis:
    run: RunHistory

    @cached_property
    def _bootstrap_weights(self) -> Floats:
        return _draw_bootstrap_weights(list(self.run.scenarios.values()))

    @cached_property
    def factor_levels(self) -> dict[str, Ints]:
        """By factor: its level in each scenario. Constant factors are omitted.

        A sweep's scenarios are not part of the design, so they have the level -1.
        """
        scenarios = list(self.run.scenarios.values())
        names = next((scenario.levels for scenario in scenarios if not scenario.sweep), {})
        columns = {
            name: np.array([-1 if each.sweep else each.levels[name] for each in scenarios])
            for name in names
        }
        return {name: levels for name, levels in columns.items() if np.ptp(levels[levels >= 0])}

    def bootstrap_scores(self, policy: str) -> dict[str, Floats]:
        """Return the observed value of each score under `policy`, followed by its resamples.

        All policies and runs of one design use the same resamples, so differences are paired.
        """
        tasks = select_tasks_to_score(self.run, policy)
        if not self.run.scenarios:
            return {name: np.array([score_tasks(tasks).get(name, np.nan)]) for name in SCORE_NAMES}
        return (
            _count_by_scenario(self.run, tasks)
            .apply_weights(self._bootstrap_weights)
            .compute_scores()
        )

    def estimate_scores(self, policy: str) -> dict[str, IntervalEstimate]:
        samples = self.bootstrap_scores(policy)
        return {name: IntervalEstimate.from_samples(samples[name]) for name in SCORE_NAMES}

    def estimate_main_effect(self, policy: str, factor: str) -> dict[int, IntervalEstimate]:
        """Return the mean performance lost at each level of `factor`, over all other factors."""
        column = self.factor_levels[factor]
        return {
            level: self._build_estimate(self._compute_mean_loss(policy, column == level), factor)
            for level in np.unique(column[column >= 0]).tolist()
        }

    def estimate_interactions(self, policy: str) -> dict[tuple[str, str], IntervalEstimate]:
        """Return each factor pair's joint loss at its highest levels, minus the separate losses."""
        interactions = {}
        for pair in itertools.combinations(self.factor_levels, 2):
            levels_a, levels_b = (self.factor_levels[factor] for factor in pair)
            both, only_a, only_b, neither = (
                self._compute_mean_loss(policy, (levels_a == level_a) & (levels_b == level_b))
                for level_a, level_b in itertools.product(
                    (levels_a.max(), levels_a[levels_a >= 0].min()),
                    (levels_b.max(), levels_b[levels_b >= 0].min()),
                )
            )
            interactions[pair] = self._build_estimate(both - only_a - only_b + neither, *pair)
        return interactions

    @cached_property
    def _scenario_losses(self) -> dict[str, Floats]:
        hazard_tasks = {
            policy: [
                task for task in self.run.get_scored_tasks(policy) if task.context.is_hazard_task
            ]
            for policy in self.run.policies
        }
        return {
            policy: _count_by_scenario(self.run, tasks).compute_scores()["performance_lost"]
            for policy, tasks in hazard_tasks.items()
        }

    def _compute_mean_loss(self, policy: str, scenario_mask: Bools) -> Floats:
        weights = self._bootstrap_weights[:, scenario_mask]
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            return np.asarray(
                weights @ self._scenario_losses[policy][scenario_mask] / weights.sum(1)
            )

    def _build_estimate(self, samples: Floats, *factors: str) -> IntervalEstimate:
        """Omit the interval if all `factors` are whole-plot factors and there are no replicates."""
        scenarios = self.run.scenarios.values()
        strata = {scenario.whole_plot_factors for scenario in scenarios}
        has_replicates = len({scenario.whole_plot_index for scenario in scenarios}) > len(strata)
        return IntervalEstimate.from_samples(
            samples if has_replicates or set(factors) - set(WHOLE_PLOT_FACTORS) else samples[:1]
        )
