import itertools
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from experiments.campaign.config import CampaignConfig
from experiments.campaign.design import build_fractional_design, build_schedule
from experiments.reproduce.fair import FAIR_FACTORS
from pipelines.errors import InputError

MACHINES = list("abcde")


def build_plots(**settings):
    return build_schedule(
        CampaignConfig(data="ajp", **{"factors": FAIR_FACTORS} | settings), MACHINES
    )


def build_scenarios(**settings):
    return [scenario for plot in build_plots(**settings) for scenario in plot.scenarios]


def test_schedule_fair_factorial_has_1458_scenarios_in_nine_whole_plots():
    assert [len(plot.scenarios) for plot in build_plots()] == [162] * 9
    assert len({tuple(scenario.levels.values()) for scenario in build_scenarios()}) == 1458


@given(st.integers(0, 2**32))
def test_schedule_whole_plot_hazard_counts_match_levels(seed):
    for plot in build_plots(seed=seed, factors={"node_failure": [0, 1, 2], "link_failure": [0, 2]}):
        (scenario,) = plot.scenarios
        assert Counter(hazard.kind for hazard in plot.hazards.values()) == +Counter(scenario.levels)
        assert not plot.hazards or scenario.machine in plot.hazards


def test_schedule_seed_changes_order_but_not_design_indices():
    assert build_plots(seed=1) == build_plots(seed=1) != build_plots(seed=2)
    first, second = (
        {scenario.design_index: scenario.levels for scenario in build_scenarios(seed=seed)}
        for seed in (1, 2)
    )
    assert first == second


def test_schedule_replicates_are_separate_whole_plots():
    whole_plots = build_plots(replicates=3, factors={"shift": [0, 1], "node_failure": [0, 1]})
    assert sorted(
        scenario.design_index for plot in whole_plots for scenario in plot.scenarios
    ) == list(range(12))
    assert len(whole_plots) == 6


@given(st.lists(st.integers(1, 4), min_size=2, max_size=6))
def test_fractional_design_balances_every_factor_pair(sizes):
    factors = {f"f{index}": range(size) for index, size in enumerate(sizes)}
    design = build_fractional_design(factors, None)
    for first, second in itertools.combinations(factors, 2):
        counts = Counter((levels[first], levels[second]) for levels in design)
        assert len(counts) == len(factors[first]) * len(factors[second])
        assert len(set(counts.values())) == 1


@pytest.mark.parametrize(("max_scenarios", "expected_count"), [(None, 486), (200, 162), (54, 54)])
def test_fractional_design_size_respects_limit(max_scenarios, expected_count):
    assert len(build_scenarios(design="fractional", scenarios=max_scenarios)) == expected_count


def test_random_design_uses_each_level_equally():
    sampled = build_scenarios(design="random", scenarios=60)
    for factor, levels in FAIR_FACTORS.items():
        assert Counter(scenario.levels[factor] for scenario in sampled) == dict.fromkeys(
            levels, 60 / len(levels)
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"replicates": 1000}, "limit"), ({"design": "fractional", "scenarios": 9}, "under 54")],
)
def test_schedule_impossible_design_raises(settings, message):
    with pytest.raises(InputError, match=message):
        build_plots(**settings)


def test_schedule_runs_each_scenario_once_in_each_mode():
    whole_plots = build_plots(
        factors={"singular_pipeline": [0, 1], "node_failure": [0, 2]},
        how={"node_failure": ["throttle", "kill"], "singular_pipeline": ["nan", "random"]},
        strength={"throttle": 3},
    )
    assert {
        tuple((hazard.mode, hazard.strength) for hazard in plot.hazards.values())
        for plot in whole_plots
    } == {(), (("throttle", 3),) * 2, (("kill", None),) * 2}
    for plot in whole_plots:
        modes = Counter(scenario.modes.get("singular_pipeline") for scenario in plot.scenarios)
        assert modes == Counter([None, "nan", "random"])


def test_sweep_runs_each_strength_alone():
    campaign = CampaignConfig(data="ajp", sweep={"hum": [2, 0.5], "throttle": [2, 4]})
    plots = build_schedule(campaign, MACHINES)
    scenarios = [scenario for plot in plots for scenario in plot.scenarios]
    assert sorted(
        (each.strengths["hum"], each.machine) for each in scenarios if each.sweep == "hum"
    ) == [(strength, machine) for strength in (0.5, 2) for machine in sorted(MACHINES)]
    assert sorted(
        plot.hazards[scenario.machine].strength
        for plot in plots
        for scenario in plot.scenarios
        if scenario.sweep == "throttle"
    ) == [2, 4]
    assert all(len(scenario.levels) == 1 for scenario in scenarios)
