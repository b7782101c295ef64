"""Renders `summary.md`, a short summary of a run for a pull request."""

import re
from collections.abc import Iterable, Sequence

from experiments.campaign.report import formatting, resilience_table
from experiments.campaign.report.summary import SummaryDict
from experiments.campaign.scoring.policy_metrics import SCORE_NAMES
from pipelines.reporting.document import format_number

_MARKUP_PATTERN = re.compile(r"[\\`*\[\]<>|&~$#@!]|(?<![^\W_])_|_(?![^\W_])")


def render_markdown_summary(summary: SummaryDict) -> str:
    policies, columns = summary["policies"], resilience_table.COLUMNS
    description = formatting.describe_run(summary)
    blocks = [
        f"## Resilience: {summary['verdict']}",
        _escape_markup(" · ".join(f"{label}: {value}" for label, value in description.items())),
        _format_table(
            ["Verdict", "Check", "Result"],
            ([check["verdict"], check["claim"], check["detail"]] for check in summary["checks"]),
        ),
    ]
    if rows := resilience_table.build_rows(summary):
        blocks += [
            _format_table(
                ["Layer", "Policy", *(column.title for column in columns)],
                ([row.layer, row.policy, *(value for value, _ in row.cells)] for row in rows),
            ),
            f"P is macro-F1, and a dip is a period with P below {summary['threshold']:g}.",
            "\n".join(f"- **{column.title}**: {column.definition}" for column in columns),
        ]
    blocks.append(
        _format_table(
            ["Policy", *(name.replace("_", " ").capitalize() for name in SCORE_NAMES)],
            (
                [policy, *(format_number(scores[name], 3) for name in SCORE_NAMES)]
                for policy, scores in reversed(policies.items())
            ),
        )
    )
    if severity_rows := resilience_table.build_severity_rows(summary):
        blocks.append(
            _format_table(
                ["Critical severity", "Strength", *policies],
                ([name, meaning, *cells] for name, meaning, cells in severity_rows),
            )
        )
    return "\n\n".join(blocks) + "\n"


def _format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(_escape_markup, line))} |" for line in lines)


def _escape_markup(text: str) -> str:
    return _MARKUP_PATTERN.sub(r"\\\g<0>", " ".join(text.split()))
