"""Describes a campaign's design and estimates its run time, for `--dry-run`."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from experiments.campaign.config import CampaignConfig
from experiments.campaign.design import WholePlot
from experiments.testbed.ground_truth import WHOLE_PLOT_FACTORS, Scenario
from experiments.testbed.washout import MIN_TASK_INTERVAL_S
from orchestrator.monitoring.formatting import format_duration
from pipelines.formatting import format_count

_STARTUP_S, _WHOLE_PLOT_S, _NODE_HAZARD_S = 25.0, 0.5, 4.0
_TASK_CPU_S = 0.038
_WASHOUT_TASK_COUNT = 1
"""Rough values, set to match the run time of `examples/factorial.yaml` on two x86 cores."""


@dataclass(frozen=True)
class CampaignPlan:
    campaign: CampaignConfig
    whole_plots: Sequence[WholePlot]

    @property
    def scenarios(self) -> list[Scenario]:
        return [scenario for plot in self.whole_plots for scenario in plot.scenarios]

    def count_tasks(self, scenario: Scenario) -> int:
        """Return the scored tasks of `scenario` under each policy."""
        campaign = self.campaign
        durations = [
            campaign.duration_tasks.get(factor, campaign.hazard_task_count)
            for factor, level in scenario.levels.items()
            if level and factor not in WHOLE_PLOT_FACTORS
        ]
        clean_count = campaign.tasks_per_scenario - campaign.hazard_task_count
        return clean_count + max(durations, default=campaign.hazard_task_count)

    def estimate_duration_s(self) -> float:
        """A whole plot waits for its busiest machine, or for the cores that all machines share."""
        campaign, core_count = self.campaign, os.process_cpu_count() or 1
        total_s = _STARTUP_S + (0 if campaign.bundle or campaign.plant else campaign.train_budget_s)
        for plot in self.whole_plots:
            task_counts: Counter[str] = Counter()
            for scenario in plot.scenarios:
                task_counts[scenario.machine] += self.count_tasks(scenario) + _WASHOUT_TASK_COUNT
            cpu_s = task_counts.total() * len(campaign.policies) * _TASK_CPU_S / core_count
            total_s += max(max(task_counts.values()) * MIN_TASK_INTERVAL_S, cpu_s)
            total_s += _WHOLE_PLOT_S + _NODE_HAZARD_S * bool(plot.hazards)
        return total_s

    def serialize(self) -> dict[str, Any]:
        campaign, scenarios = self.campaign, self.scenarios
        return {
            "design": campaign.design,
            "factors": campaign.factors,
            "how": campaign.how,
            "sweep": campaign.sweep,
            "policies": campaign.policies,
            "replicates": campaign.replicates,
            "scenarios": len(scenarios),
            "whole_plots": len(self.whole_plots),
            "tasks_per_scenario": campaign.tasks_per_scenario,
            "hazard_tasks": campaign.hazard_task_count,
            "tasks": sum(map(self.count_tasks, scenarios)) * len(campaign.policies),
            "expected_duration_s": round(self.estimate_duration_s()),
        }

    def format_text(self) -> str:
        plan, campaign = self.serialize(), self.campaign
        lines = [f"A {campaign.design} design of these levels:"] if campaign.factors else []
        for factor, levels in campaign.factors.items():
            modes = f" ({', '.join(campaign.how[factor])})" if factor in campaign.how else ""
            lines.append(f"  {factor}: {', '.join(map(str, levels))}{modes}")
        lines += ["Sweeps of these strengths:"] if campaign.sweep else []
        for name, strengths in campaign.sweep.items():
            lines.append(f"  {name}: {', '.join(f'{strength:g}' for strength in strengths)}")
        return "\n".join(
            [
                *lines,
                f"{format_count(plan['scenarios'], 'scenario')} of "
                f"{format_count(campaign.tasks_per_scenario, 'task')}, {plan['hazard_tasks']} of "
                "them under the scenario's data and pipeline hazards",
                f"{format_count(plan['tasks'], 'task')} in all, under "
                f"{', '.join(campaign.policies)}",
                f"Expected time: about {format_duration(plan['expected_duration_s'])}",
            ]
        )
