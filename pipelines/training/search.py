"""Successive halving over pipeline configurations, for several machines under one deadline.

The default candidates always run. Each later round stops at its share of the remaining time: all
configurations are screened on a small budget, the best are fitted on the full budget, and the best
of those are scored on the other folds.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, zip_longest
from typing import Any

from pipelines.training.model_selection import LeaderboardRow, ModelSelector
from pipelines.training.search_space import (
    PipelineConfig,
    build_search_space,
    get_default_candidates,
    get_extra_fallbacks,
)
from pipelines.training.training_data import FOLD_COUNT
from pipelines.training.trials import SearchTrial, SearchTrialResult, get_scored_rows, run_trial

type MapFunction = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]

_SCREENING_BUDGET_FRACTION = 0.1
_MIN_SCREENING_S = 12.0
_REFIT_FRACTION = 0.7
"""Upper bound on the time to refit the best four, as a fraction of the first round's."""
_PROMOTED_COUNT = 10
_CV_GROUP_SIZE = 6
"""Configurations that are cross-validated together. The next group starts only if time remains."""


@dataclass(frozen=True)
class SuccessiveHalvingSearch:
    selectors: Sequence[ModelSelector]
    budget_fraction: float
    seed: int
    map: MapFunction
    clock: Callable[[], float]
    """Wall-clock time, which is comparable between worker processes."""
    report_stage: Callable[[str], None]

    def search_pipelines(self, deadline: float) -> None:
        """Fill `selectors` with trial results, leaving time before `deadline` for the refit."""
        start_time = self.clock()
        folds = [_rank_folds(selector) for selector in self.selectors]
        candidates = [get_default_candidates(selector.examples) for selector in self.selectors]
        self._run_full_trials(
            "Trying the default candidates",
            candidates,
            [machine_folds[:1] for machine_folds in folds],
            math.inf,
        )
        deadline -= _REFIT_FRACTION * (self.clock() - start_time)

        if deadline - self.clock() >= _MIN_SCREENING_S * len(self.selectors):
            self._screen_configs(
                [machine_folds[0] for machine_folds in folds],
                self._get_partial_deadline(deadline, 0.6),
            )
            promoted = [_select_promoted_configs(selector) for selector in self.selectors]
            round_deadline = self._get_partial_deadline(deadline, 0.4)
            self._run_full_trials(
                "Fitting the best configurations",
                promoted,
                [machine_folds[:1] for machine_folds in folds],
                round_deadline,
            )
        queues = [_rank_top_configs(selector) for selector in self.selectors]
        for start in range(0, max(map(len, queues), default=0), _CV_GROUP_SIZE):
            groups = [queue[start : start + _CV_GROUP_SIZE] for queue in queues]
            self._run_full_trials(
                "Scoring on more folds",
                groups,
                [machine_folds[1:] for machine_folds in folds],
                deadline,
            )

    def search_fallbacks(self, deadline: float) -> None:
        """Try only fallback configurations, for bundles whose pipeline is an imported model."""
        folds = [_rank_folds(selector) for selector in self.selectors]
        example_sets = [selector.examples for selector in self.selectors]
        candidates = [
            [config for config in get_default_candidates(examples) if config.is_fallback]
            + get_extra_fallbacks(examples)
            for examples in example_sets
        ]
        self._run_full_trials(
            "Trying fallbacks", candidates, [machine_folds[:1] for machine_folds in folds], math.inf
        )
        round_deadline = self._get_partial_deadline(deadline, 0.5)
        self._run_full_trials(
            "Scoring on more folds",
            candidates,
            [machine_folds[1:] for machine_folds in folds],
            round_deadline,
        )

    def _get_partial_deadline(self, deadline: float, fraction: float) -> float:
        return self.clock() + fraction * (deadline - self.clock())

    def _screen_configs(self, folds: list[int], deadline: float) -> None:
        trials = [
            [
                SearchTrial(
                    index, config, folds[index], _SCREENING_BUDGET_FRACTION * self.budget_fraction
                )
                for config in build_search_space(selector.examples)
            ]
            for index, selector in enumerate(self.selectors)
        ]
        for trial, result in self._run_trials("Screening every configuration", trials, deadline):
            selector = self.selectors[trial.machine_index]
            row = selector.score_config(trial.configuration, {trial.fold: result})
            selector.screening_rows[trial.configuration] = replace(row, fold_count=0)

    def _run_full_trials(
        self,
        stage: str,
        configurations: list[list[PipelineConfig]],
        folds: list[list[int]],
        deadline: float,
    ) -> None:
        trials = [
            [
                SearchTrial(index, config, fold, self.budget_fraction)
                for fold in folds[index]
                for config in configurations[index]
            ]
            for index in range(len(self.selectors))
        ]
        for trial, result in self._run_trials(stage, trials, deadline):
            results = self.selectors[trial.machine_index].trial_results
            results.setdefault(trial.configuration, {})[trial.fold] = result

    def _run_trials(
        self, stage: str, trials_by_machine: list[list[SearchTrial]], deadline: float
    ) -> Iterator[tuple[SearchTrial, SearchTrialResult]]:
        """Yield finished trials, interleaved so that `deadline` truncates each machine equally."""
        if self.clock() > deadline:
            return
        trials = [trial for trial in chain(*zip_longest(*trials_by_machine)) if trial]
        example_sets = [selector.examples for selector in self.selectors]
        results = self.map(
            partial(run_trial, example_sets, self.seed, deadline, self.clock), trials
        )
        self.report_stage(stage)
        for finished_count, (trial, result) in enumerate(zip(trials, results, strict=True), 1):
            if result is not None:
                self.report_stage(f"{stage} ({finished_count} of {len(trials)})")
                yield trial, result


def _rank_folds(selector: ModelSelector) -> list[int]:
    """Return the folds that have rows to score, by descending class count."""
    examples = selector.examples
    class_counts = {
        fold: len(set(examples.y[get_scored_rows(examples, fold)])) for fold in range(FOLD_COUNT)
    }
    return sorted(
        filter(class_counts.__getitem__, class_counts), key=lambda fold: -class_counts[fold]
    )


def _select_promoted_configs(selector: ModelSelector) -> list[PipelineConfig]:
    """Return the best screened configurations, one for each classifier first, and extra fallbacks.

    Screening underrates the classifiers that need a larger budget.
    """
    screened = sorted(selector.screening_rows.values(), key=lambda row: -row.selection_score)
    best = _interleave_configs(
        [row for row in screened if row.configuration not in selector.trial_results], "name"
    )
    return best[:_PROMOTED_COUNT] + get_extra_fallbacks(selector.examples)


def _rank_top_configs(selector: ModelSelector) -> list[PipelineConfig]:
    """Return the fully fitted configurations in the order in which they get more folds."""
    rows = [row for row in selector.build_leaderboard() if row.fold_count]
    pipelines = [row for row in rows if not row.configuration.is_fallback]
    fallbacks = [row.configuration for row in rows if row.configuration.is_fallback]
    selected = [spec.configuration for spec in selector.select_top_three()]
    others = [
        config for config in _interleave_configs(pipelines, "family") if config not in selected
    ]
    return selected + others[:1] + fallbacks[:2] + others[1:]


def _interleave_configs(rows: list[LeaderboardRow], attribute: str) -> list[PipelineConfig]:
    """Stably sort `rows` so that each value of the classifier's `attribute` appears before any
    repeats.
    """
    counts: Counter[str] = Counter()
    ranked = []
    for row in rows:
        key = getattr(row.configuration.classifier, attribute)
        ranked.append((counts[key], row.configuration))
        counts[key] += 1
    return [configuration for _, configuration in sorted(ranked, key=lambda entry: entry[0])]
