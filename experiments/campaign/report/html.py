"""Renders `report.html`, a self-contained page that needs no network."""

from collections import defaultdict
from typing import Any

import pandas as pd

from experiments.campaign.report import formatting, plots, resilience_table
from experiments.campaign.report.summary import SummaryDict
from experiments.campaign.scoring.factorial_analysis import FactorialAnalysis
from experiments.campaign.scoring.gate_metrics import get_incident_metric
from experiments.campaign.scoring.incident_analysis import IncidentAnalysis
from experiments.campaign.scoring.run_evaluation import RunEvaluation
from experiments.campaign.scoring.run_history import RunHistory
from fognode.wire.tensors import from_tensor
from orchestrator.core.dispatch import CLOUD_NODE
from orchestrator.core.shadow_names import get_base_name
from orchestrator.monitoring.formatting import describe_findings
from orchestrator.monitoring.resilience_chart import compute_chart_layout
from pipelines.guard.fallback import CRITICAL_F1_LOSS
from pipelines.reporting.html import create_environment
from pipelines.runtime_metrics import FAIR_METRICS

MAX_EXPANDED_INCIDENTS = 12
"""Above this count, incidents are listed collapsed, worst first."""
MAX_LISTED_INCIDENTS = 2000
"""Further incidents appear only in `incidents.csv`."""
_MAX_FALSE_ALARMS = 10
_MIN_CHART_MARGIN_S, _MAX_CHART_MARGIN_S = 0.6, 3.0


def render_campaign_report(
    evaluation: RunEvaluation, analysis: FactorialAnalysis, summary: SummaryDict
) -> str:
    """Return the page. Its templates read only dictionaries and the keys of `summary`."""
    run = evaluation.run
    incidents_by_policy = [
        zip(
            evaluation.incident_analyses[policy],
            summary["policies"][policy]["incidents"],
            strict=True,
        )
        for policy in reversed(run.policies)
    ]
    incident_groups = list(zip(*incidents_by_policy, strict=True))
    is_collapsed = len(incident_groups) > MAX_EXPANDED_INCIDENTS
    if is_collapsed:
        incident_groups.sort(key=lambda pairs: -_compute_degradation_area(pairs[0][0]))
    environment = create_environment(__package__)
    environment.filters.update(elapsed=lambda timestamp: f"{timestamp - run.started_at:.2f} s")
    environment.globals.update(colors=plots.assign_policy_colors(run.policies))
    return environment.get_template("report.html.jinja").render(
        summary=summary,
        evaluated_policy=run.evaluated_policy,
        design=run.parameters.design,
        description=formatting.describe_run(summary),
        resilience_rows=resilience_table.build_rows(summary),
        resilience_columns=resilience_table.COLUMNS,
        severity_rows=resilience_table.build_severity_rows(summary),
        sweeps_plot=plots.render_sweeps_plot(summary),
        has_standby=run.parameters.has_standby,
        has_scenarios=bool(run.scenarios),
        machine_count=len(run.config.preferred_nodes),
        incident_groups=[
            [row | _build_incident_view(run, incident) for incident, row in pairs]
            for pairs in incident_groups[:MAX_LISTED_INCIDENTS]
        ],
        is_collapsed=is_collapsed,
        false_alarms=[
            (
                get_base_name(incident.subject),
                incident.opened_at,
                describe_findings(incident.findings),
            )
            for incident in evaluation.false_alarms[:_MAX_FALSE_ALARMS]
        ],
        scores_svg=plots.render_scores_plot(analysis),
        main_effects_svg=plots.render_main_effects_plot(analysis) if analysis.factor_levels else "",
        factors=list(analysis.factor_levels),
        interactions={
            pair: {"value": effect.value, "low": effect.low, "high": effect.high}
            for pair, effect in analysis.estimate_interactions(run.evaluated_policy).items()
        },
        sensors=_build_sensor_rows(run, summary),
        nodes=_build_node_rows(run),
    )


def _build_incident_view(run: RunHistory, analysis: IncidentAnalysis) -> SummaryDict:
    """Return the template values for `analysis` that its row in `summary.json` lacks."""
    start, stop = analysis.interval.started_at, analysis.interval.ended_at
    margin_s = min(max(stop - start, _MIN_CHART_MARGIN_S), _MAX_CHART_MARGIN_S)
    return {
        "injections": [
            {
                "kind": injection.kind,
                "layer": injection.layer,
                "level": injection.level,
                "channels": injection.channels,
                "description": injection.description,
                "verified_effect": injection.verified_effect,
            }
            for injection in analysis.interval.injections
        ],
        "mitigations": [
            (
                formatting.format_action(mitigation.mitigation),
                mitigation.applied_at,
                mitigation.undone_at,
            )
            for mitigation in analysis.mitigations
        ],
        "task_actions": formatting.format_task_actions(analysis),
        "chart": compute_chart_layout(
            run.curves[analysis.shadow_machine],
            (start - margin_s, stop + margin_s),
            (start, stop),
            analysis.resilience,
            analysis.mitigations,
            run.parameters.threshold,
            run.started_at,
        ),
    }


def _compute_degradation_area(analysis: IncidentAnalysis) -> float:
    """Return the area between the performance curve and 1.0 during the failure, in seconds."""
    return (get_incident_metric(analysis, "fd") or 0) * (
        1 - (get_incident_metric(analysis, "pr") or 0)
    )


def _build_sensor_rows(run: RunHistory, summary: SummaryDict) -> list[SummaryDict]:
    """Return each sensor's expected and measured cost of failure, highest expected cost first."""
    measured_costs = {cost["cause"]["channel"]: cost for cost in summary["costs"]}
    expected_costs = pd.DataFrame(run.config.channel_cost)
    vital_machine_counts = (expected_costs > CRITICAL_F1_LOSS).sum(axis=1).to_dict()
    return [
        {
            "name": name,
            "expected": expected,
            "vital_on": vital_machine_counts[name],
            "cost": measured_costs.get(name),
        }
        for name, expected in expected_costs.mean(axis=1)
        .sort_values(ascending=False)
        .to_dict()
        .items()
    ]


def _build_node_rows(run: RunHistory) -> dict[str, dict[Any, Any]]:
    """Return each node's prediction count, and the mean of their last runtime samples."""
    predictions = defaultdict(list)
    for task in run.tasks:
        if task.prediction:
            predictions[task.attempts[-1].node].append(task.prediction)
    nodes = {}
    for node in (*run.config.preferred_nodes.values(), CLOUD_NODE):
        samples = [
            row for prediction in predictions[node] for row in from_tensor(prediction.runtime)[-1:]
        ]
        means = pd.DataFrame(samples, columns=FAIR_METRICS, dtype=float).mean()
        nodes[node] = {"answers": len(predictions[node]), **means.to_dict()}
    return nodes
