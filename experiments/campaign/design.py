"""Builds a campaign's scenarios and their order, deterministically from its seed."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from experiments.campaign.config import MAX_SCENARIOS, CampaignConfig
from experiments.testbed.ground_truth import WHOLE_PLOT_FACTORS, Scenario
from experiments.testbed.hazards.spec import FAIR_MODES, HazardSpec
from pipelines.errors import InputError
from pipelines.hazards.catalogue import LEVELS_BY_HAZARD, get_hazard_name
from pipelines.kinds import Mode

type FactorLevels = Mapping[str, Sequence[int]]
type ScenarioLevels = dict[str, int]


@dataclass(frozen=True)
class WholePlot:
    """A group of scenarios that run under the same node and link hazards (a split-plot design)."""

    hazards: Mapping[str, HazardSpec]
    """Keyed by the machine whose preferred node or link fails."""
    scenarios: Sequence[Scenario]


def build_schedule(campaign: CampaignConfig, machines: Sequence[str]) -> list[WholePlot]:
    rng = np.random.default_rng(campaign.seed)
    has_design = campaign.factors or not campaign.sweep
    design = [
        Scenario("", 0, 0, "", levels, modes, _select_strengths(campaign.strength, levels, modes))
        for levels in (_generate_design(campaign, rng) if has_design else ())
        for modes in _cross_modes(campaign.how, levels)
    ]
    design += _iter_sweep_scenarios(campaign, machines)
    _check_scenario_count(len(design) * campaign.replicates)
    scenarios_by_plot = defaultdict(list)
    for design_index, (replicate, scenario) in enumerate(
        itertools.product(range(campaign.replicates), design)
    ):
        scenarios_by_plot[replicate, scenario.whole_plot_factors].append(
            replace(scenario, design_index=design_index)
        )
    # Without `how`, each factor alternates between hard and soft failures, from a random start.
    alternating_modes = {
        factor: itertools.islice(itertools.cycle(FAIR_MODES[factor]), int(rng.integers(2)), None)
        for factor in WHOLE_PLOT_FACTORS
    }
    whole_plots = []
    for plot_index, ((_, plot_factors), members) in enumerate(scenarios_by_plot.items()):
        machine_order = [machines[index] for index in rng.permutation(len(machines)).tolist()]
        scenarios = [
            replace(
                members[index],
                whole_plot_index=plot_index,
                machine=members[index].machine or machine,
            )
            for index, machine in zip(rng.permutation(len(members)), itertools.cycle(machine_order))
        ]
        hazards = [
            HazardSpec(
                factor,
                level,
                mode or next(alternating_modes[factor]),
                strength=strength,
                duration_tasks=campaign.duration_tasks.get(factor),
            )
            for factor, (level, mode, strength) in zip(
                WHOLE_PLOT_FACTORS, plot_factors, strict=True
            )
            for _ in range(level)
        ]
        # Hazards and scenarios share `machine_order`, so that a whole plot with few scenarios still
        # runs them on the affected machines.
        whole_plots.append(WholePlot(dict(zip(machine_order, hazards, strict=False)), scenarios))
    return [whole_plots[index] for index in rng.permutation(len(whole_plots))]


def _select_strengths(
    strengths: Mapping[str, float], levels: ScenarioLevels, modes: Mapping[str, Mode]
) -> dict[str, float]:
    """Return the `strengths` of the active factors by factor, where some are keyed by mode."""
    return {
        factor: strength
        for factor, level in levels.items()
        if level and (strength := strengths.get(factor) or strengths.get(modes.get(factor, "")))
    }


def _iter_sweep_scenarios(campaign: CampaignConfig, machines: Sequence[str]) -> Iterator[Scenario]:
    """Each strength of a data or pipeline hazard runs on every machine, and of a mode on one."""
    for name, strength in campaign.list_sweep_points():
        factor = get_hazard_name(name)
        levels, strengths = {factor: LEVELS_BY_HAZARD[factor][1]}, {factor: strength}
        if name in Mode:
            yield Scenario("", 0, 0, "", levels, {factor: Mode(name)}, strengths, name)
            continue
        for modes, machine in itertools.product(_cross_modes(campaign.how, levels), machines):
            yield Scenario("", 0, 0, machine, levels, modes, strengths, name)


def _cross_modes(how: Mapping[str, Sequence[str]], levels: ScenarioLevels) -> list[dict[str, Mode]]:
    """Return every combination of the modes in `how` of the factors whose level is above 0."""
    factors = [factor for factor in how if levels.get(factor)]
    return [
        dict(zip(factors, map(Mode, names), strict=True))
        for names in itertools.product(*(how[factor] for factor in factors))
    ]


def _generate_design(campaign: CampaignConfig, rng: np.random.Generator) -> list[ScenarioLevels]:
    factors = campaign.factors
    if campaign.design == "random":
        # A factor's levels occur equally often, and are paired with other factors' at random.
        scenario_count = campaign.scenarios or 0
        columns = {
            factor: rng.permutation(np.resize(rng.permutation(levels), scenario_count))
            for factor, levels in factors.items()
        }
        return [
            {factor: int(column[row]) for factor, column in columns.items()}
            for row in range(scenario_count)
        ]
    if campaign.design == "fractional":
        return build_fractional_design(factors, campaign.scenarios)
    return _cross_factors(factors, {})


def build_fractional_design(
    factors: FactorLevels, max_scenarios: int | None
) -> list[ScenarioLevels]:
    """Return the largest regular fraction with at most `max_scenarios` scenarios.

    If `max_scenarios` is None, the target is half of the full design. Among factors with the same
    level count, some are generated as the sum of others modulo that count. Every pair of factors
    stays balanced, so main effects are not confounded with each other.
    """
    factors_by_level_count = defaultdict(list)
    for factor, levels in factors.items():
        factors_by_level_count[len(levels)].append(factor)
    base_counts = {level_count: len(group) for level_count, group in factors_by_level_count.items()}

    def count_scenarios() -> int:
        return math.prod(level_count**bases for level_count, bases in base_counts.items())

    target_count = max_scenarios or count_scenarios() // 2
    while count_scenarios() > target_count:
        reducible_groups = [
            level_count
            for level_count, bases in base_counts.items()
            if level_count > 1 and 2 ** (bases - 1) > len(factors_by_level_count[level_count])
        ]
        if not reducible_groups:
            if max_scenarios:
                raise InputError(
                    f"no balanced fraction of these factors has under {count_scenarios()} "
                    f"scenarios, and `scenarios` is {max_scenarios}: raise it, or remove a factor"
                )
            break
        base_counts[max(reducible_groups, key=base_counts.__getitem__)] -= 1
    generators: dict[str, Sequence[str]] = {}
    for level_count, group in factors_by_level_count.items():
        bases = group[: base_counts[level_count]]
        longest_first = (
            itertools.combinations(bases, term_count) for term_count in range(len(bases), 1, -1)
        )
        generators |= dict(
            zip(group[base_counts[level_count] :], itertools.chain(*longest_first), strict=False)
        )
    return _cross_factors(factors, generators)


def _cross_factors(
    factors: FactorLevels, generators: Mapping[str, Sequence[str]]
) -> list[ScenarioLevels]:
    """Return every combination of the base factors, with those in `generators` derived as sums."""
    bases = {
        factor: range(len(levels)) for factor, levels in factors.items() if factor not in generators
    }
    _check_scenario_count(math.prod(map(len, bases.values())))
    design = []
    for combination in itertools.product(*bases.values()):
        level_indices = dict(zip(bases, combination, strict=True))
        for factor, terms in generators.items():
            level_indices[factor] = sum(level_indices[term] for term in terms) % len(
                factors[factor]
            )
        design.append({factor: levels[level_indices[factor]] for factor, levels in factors.items()})
    return design


def _check_scenario_count(scenario_count: int) -> None:
    if scenario_count > MAX_SCENARIOS:
        raise InputError(
            f"the design has {scenario_count:,} scenarios, and the limit is {MAX_SCENARIOS:,}: "
            "use a fractional or random design"
        )
