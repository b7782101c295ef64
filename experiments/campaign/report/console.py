"""Prints a run's summary to the terminal."""

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from experiments.campaign.report import resilience_table
from experiments.campaign.report.html import MAX_EXPANDED_INCIDENTS
from experiments.campaign.report.summary import SummaryDict
from experiments.campaign.scoring.policy_metrics import SCORE_NAMES
from experiments.campaign.scoring.run_evaluation import RunVerdict
from pipelines.reporting.document import format_number

_VERDICT_COLORS = {
    RunVerdict.PASS: "green",
    RunVerdict.FAIL: "red",
    RunVerdict.INCONCLUSIVE: "yellow",
}
_METRIC_NAMES = ("fd", "re", "pr", "rr")
_METRIC_LEGEND = Text(
    " FD: failure duration (s). RE: recovery efficiency. PR: performance retention.\n"
    " RR: restoration rate. report.html defines them.",
    "dim",
)


def _format_modes(modes: list[str]) -> str:
    return f" ({', '.join(modes)})" if modes else ""


def print_run_summary(summary: SummaryDict, console: Console) -> None:
    if 0 < len(summary["incidents"]) <= MAX_EXPANDED_INCIDENTS:
        metric_columns = (Column(name.upper(), justify="right") for name in _METRIC_NAMES)
        table = Table("hazard", "diagnosed layer", "outcome", *metric_columns, box=None)
        for incident in summary["incidents"]:
            text_cells = (
                ", ".join(incident["kinds"]) + _format_modes(incident["modes"]),
                (", ".join(incident["diagnosed_layers"]) or "-")
                + _format_modes(incident["diagnosed_modes"]),
                incident["outcome"],
            )
            table.add_row(
                *map(Text, text_cells),
                *(format_number(incident[name], 3) for name in _METRIC_NAMES),
            )
        console.print("", table, highlight=False)
    if rows := resilience_table.build_rows(summary):
        columns = (Column(column.title, justify="right") for column in resilience_table.COLUMNS)
        table = Table("layer", "policy", *columns, box=None)
        for row in rows:
            table.add_row(row.layer, Text(row.policy), *(value for value, _ in row.cells))
        console.print("", table, _METRIC_LEGEND, highlight=False)
    if severity_rows := resilience_table.build_severity_rows(summary):
        columns = (Column(Text(policy), justify="right") for policy in summary["policies"])
        table = Table("critical severity", *columns, box=None)
        for name, _, cells in severity_rows:
            table.add_row(name, *cells)
        console.print("", table, highlight=False)
    score_columns = (Column(name, justify="right") for name in (*SCORE_NAMES, "answered"))
    table = Table("policy", *score_columns, box=None)
    for policy, scores in summary["policies"].items():
        answered = "{answered:,} of {submitted:,}".format_map(scores["tasks"])
        table.add_row(
            Text(policy), *(format_number(scores[name], 3) for name in SCORE_NAMES), answered
        )
    console.print("", table, "")
    for check in summary["checks"]:
        verdict = f"{check['verdict']}  ", _VERDICT_COLORS[check["verdict"]]
        console.print(Text.assemble(verdict, "{claim}: {detail}".format_map(check)), soft_wrap=True)
