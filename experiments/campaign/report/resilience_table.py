"""Formats the resilience metrics and the critical severities for every kind of report."""

from collections.abc import Callable
from typing import NamedTuple

from experiments.campaign.report.summary import SummaryDict
from pipelines.hazards.catalogue import RANGES_BY_NAME
from pipelines.reporting.document import MISSING_VALUE


class MetricColumn(NamedTuple):
    key: str
    title: str
    format_value: Callable[[float], str]
    definition: str


COLUMNS = (
    MetricColumn(
        "recovered_fraction",
        "Recovered",
        "{:.0%}".format,
        "The share of hazards with no dip, or with one that ended before the hazard did.",
    ),
    MetricColumn(
        "fd",
        "FD",
        "{:.2f} s".format,
        "Failure duration: the length of a dip, or 0 if there is none. "
        "≥ marks a mean that includes unrecovered dips.",
    ),
    MetricColumn(
        "re",
        "RE",
        "{:.2f}".format,
        "Recovery efficiency: the share of a dip that follows the start of its mitigation; "
        "0 if unrecovered.",
    ),
    MetricColumn(
        "pr",
        "PR",
        "{:.2f}".format,
        "Performance retention: the mean of P in a dip or, if there is none, under the hazard.",
    ),
    MetricColumn(
        "rr",
        "RR",
        "{:.2f}".format,
        "Restoration rate: P after a dip, divided by P in the steady state; 0 if unrecovered.",
    ),
)


class ResilienceRow(NamedTuple):
    layer: str
    policy: str
    hazard_count: int
    dip_count: int
    cells: list[tuple[str, str]]
    """For each of `COLUMNS`: its value, and its interval or ""."""


def build_rows(summary: SummaryDict) -> list[ResilienceRow]:
    """Return a row for each layer and policy. With several layers, their total comes first."""
    policies = summary["policies"]
    layers = list([*policies.values()][-1]["resilience"])
    return [
        ResilienceRow(
            layer,
            policy,
            metrics["hazards"],
            metrics["dips"],
            [_format_cell(column, metrics) for column in COLUMNS],
        )
        for layer in (layers if len(layers) > 2 else layers[1:])
        for policy, scores in reversed(policies.items())
        if (metrics := scores["resilience"].get(layer))
    ]


def _format_cell(column: MetricColumn, metrics: SummaryDict) -> tuple[str, str]:
    value, (low, high) = metrics[column.key], metrics["intervals"][column.key]
    if value is None:
        return MISSING_VALUE, ""
    prefix = "≥ " if column.key == "fd" and metrics["unrecovered"] else ""
    interval = "" if low is None else " to ".join(map(column.format_value, (low, high)))
    return prefix + column.format_value(value), interval.replace(" s to", " to")


def build_severity_rows(summary: SummaryDict) -> list[tuple[str, str, list[str]]]:
    """Return each sweep's name, the meaning of its strength, and each policy's critical one."""
    sweeps_by_policy = [scores["sweeps"] for scores in summary["policies"].values()]
    return [
        (
            name,
            RANGES_BY_NAME[name].meaning,
            [_format_severity(sweeps[name]) for sweeps in sweeps_by_policy],
        )
        for name in sweeps_by_policy[-1]
    ]


def _format_severity(sweep: SummaryDict) -> str:
    critical, strengths = sweep["critical_strength"], sweep["strengths"]
    if critical is None:
        return f"> {strengths[-1]:g}"
    return f"≤ {critical:g}" if critical == strengths[0] else f"{critical:g}"
