"""Describes a run and its mitigations for the terminal, the HTML report and the summary."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from experiments.campaign.scoring.incident_analysis import IncidentAnalysis
from orchestrator.core.shadow_names import get_base_name
from orchestrator.core.standing import Action, ActiveMitigation
from orchestrator.monitoring import formatting
from pipelines.formatting import format_count
from pipelines.guard.answer import Status
from pipelines.kinds import Kind

_MAX_DIGESTS = 5


def describe_run(summary: Mapping[str, Any]) -> dict[str, str]:
    """Return what identifies the run of `summary`, by label. Version 0.1.0 recorded less."""
    digests = summary["bundle_digests"]
    name = summary["bundle"] or format_count(len(digests), "bundle")
    values = {
        "Bundle": f"{name} ({', '.join(digest[:8] for digest in digests[:_MAX_DIGESTS])})",
        "Data": summary["data"],
        "Seed": summary["seed"],
        "Fogward": summary["version"],
        "Date": summary["started_at"] and f"{summary['started_at'][:16].replace('T', ' ')} UTC",
    }
    return {label: str(value) for label, value in values.items() if value is not None}


def format_action(mitigation: ActiveMitigation) -> str:
    """Describe `mitigation`, with shadow machine names replaced by their base names."""
    targets_machine = mitigation.action in (Action.BORROW_DATA, Action.BORROW_PIPELINES)
    target = get_base_name(mitigation.target) if targets_machine else mitigation.target
    return formatting.describe_mitigation(
        replace(mitigation, subject=get_base_name(mitigation.subject), target=target)
    )


def format_task_actions(analysis: IncidentAnalysis) -> list[str]:
    """Describe the per-task retries and guard actions, as opposed to active mitigations."""
    counts = {
        "sent {} to another node": analysis.retry_count,
        "the guard repaired {}": analysis.count_tasks_with_status(Status.REPAIRED),
        "the guard marked {} untrusted": analysis.count_tasks_with_status(Status.UNTRUSTED),
    }
    return [text.format(format_count(count, "task")) for text, count in counts.items() if count]


def format_mitigations(analysis: IncidentAnalysis) -> str:
    actions = [
        *(format_action(row.mitigation) for row in analysis.mitigations),
        *format_task_actions(analysis),
    ]
    if not actions and {finding.kind for finding in analysis.findings} == {Kind.IMBALANCE}:
        return "advice only: an uneven batch harms no answer"
    return "; ".join(actions) or "none"
