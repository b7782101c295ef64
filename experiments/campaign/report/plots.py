"""Plots the policy scores, the main effects and the sweeps as SVG."""

import math
from dataclasses import astuple

import numpy as np
from matplotlib.figure import Figure

from experiments.campaign.report.summary import SummaryDict
from experiments.campaign.scoring.factorial_analysis import FactorialAnalysis
from experiments.campaign.scoring.policy_metrics import SCORE_NAMES
from pipelines.hazards.catalogue import RANGES_BY_NAME
from pipelines.reporting.document import Plot
from pipelines.reporting.plots import COLORS, REFERENCE_COLOR, render_plot

_PANELS_PER_ROW, _MAX_TICKS = 4, 5
_FIXED_POLICY_COLORS = {"none": "#b3402f", "retry": "#7a52a3", "fair": "#d9822b"}
_MARKERS = "os^Dv<>p"


def assign_policy_colors(policies: list[str]) -> dict[str, str]:
    """Return a color for each of `policies`. The last, evaluated policy is always blue."""
    unused_colors = [
        color for color in COLORS[1:] if color not in _FIXED_POLICY_COLORS.values()
    ] * 3
    colors = {
        policy: _FIXED_POLICY_COLORS.get(policy) or unused_colors.pop(0) for policy in policies[:-1]
    }
    return colors | {policies[-1]: COLORS[0]}


def render_scores_plot(analysis: FactorialAnalysis) -> str:
    colors = assign_policy_colors(analysis.run.policies)
    scores = [analysis.estimate_scores(policy) for policy in colors]

    def draw_figure(figure: Figure) -> None:
        for axes, name in zip(
            figure.subplots(1, len(SCORE_NAMES), sharey=True), SCORE_NAMES, strict=True
        ):
            axes.barh(
                list(colors),
                [estimates[name].value for estimates in scores],
                0.6,
                color=colors.values(),
            )
            bounds = np.array([(estimates[name].low, estimates[name].high) for estimates in scores])
            axes.hlines(range(len(scores)), *bounds.T, color="black", linewidth=1.2)
            direction = "higher" if name == "coverage" else "lower"
            axes.set_title(f"{name.replace('_', ' ')} ({direction} is better)")

    return render_plot("policies", draw_figure, 0.7 + 0.3 * len(colors)).svg


def render_main_effects_plot(analysis: FactorialAnalysis) -> str:
    colors, factors = assign_policy_colors(analysis.run.policies), list(analysis.factor_levels)
    row_count, column_count = (
        math.ceil(len(factors) / _PANELS_PER_ROW),
        min(len(factors), _PANELS_PER_ROW),
    )

    def draw_figure(figure: Figure) -> None:
        grid = figure.subplots(row_count, column_count, sharey=True, squeeze=False)
        for axes, factor in zip(grid.flat, factors, strict=False):
            for policy, color in colors.items():
                effect = analysis.estimate_main_effect(policy, factor)
                value, low, high = np.array(list(map(astuple, effect.values()))).T
                axes.plot(list(effect), value, "o-", color=color, markersize=3, label=policy)
                axes.vlines(list(effect), low, high, color=color)
                axes.set(title=factor, xticks=list(effect), xlabel="level")
        for axes in grid.flat[len(factors) :]:
            axes.set_visible(False)
        figure.supylabel("performance lost", fontsize=8)
        figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper right", ncols=8)

    return render_plot("main effects", draw_figure, 0.4 + 1.9 * row_count).svg


def render_sweeps_plot(summary: SummaryDict) -> Plot | None:
    """Return one panel for each sweep, with a ring at each policy's critical severity."""
    policies = summary["policies"]
    colors, names = assign_policy_colors(list(policies)), list([*policies.values()][-1]["sweeps"])
    if not names:
        return None
    column_count = min(len(names), _PANELS_PER_ROW)
    row_count = math.ceil(len(names) / column_count)

    def draw_figure(figure: Figure) -> None:
        grid = figure.subplots(row_count, column_count, sharey=True, squeeze=False)
        for axes, name in zip(grid.flat, names, strict=False):
            axes.axhline(summary["threshold"], color=REFERENCE_COLOR, linestyle="--", label="P_S")
            for (policy, color), marker in zip(colors.items(), _MARKERS, strict=False):
                sweep = policies[policy]["sweeps"][name]
                strengths, performance = sweep["strengths"], sweep["performance"]
                axes.plot(
                    strengths, performance, marker=marker, markersize=3, color=color, label=policy
                )
                if critical := sweep["critical_strength"]:
                    level = performance[strengths.index(critical)]
                    axes.plot(critical, level, "o", markersize=10, color=color, fillstyle="none")
            axes.set(
                title=name, xscale="log", xlabel=RANGES_BY_NAME[name].meaning, ylim=(-0.05, 1.05)
            )
            ticks = strengths[:: math.ceil(len(strengths) / _MAX_TICKS)]
            axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
            axes.minorticks_off()
        for axes in grid.flat[len(names) :]:
            axes.set_visible(False)
        figure.supylabel("P (macro-F1)", fontsize=8)
        figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper right", ncols=9)

    return render_plot("sweeps", draw_figure, 0.4 + 1.9 * row_count)
