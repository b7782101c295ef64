"""Writes a run's report, summaries, JUnit and CSV files from its history."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd

from experiments.campaign.report.html import render_campaign_report
from experiments.campaign.report.markdown import render_markdown_summary
from experiments.campaign.report.summary import SummaryDict, build_run_summary, build_task_row
from experiments.campaign.scoring.factorial_analysis import FactorialAnalysis
from experiments.campaign.scoring.run_evaluation import (
    CheckResult,
    RunEvaluation,
    RunVerdict,
    compare_runs,
)
from experiments.campaign.scoring.run_history import RunHistory
from orchestrator.monitoring.csv_escape import escape_formula

REPORT_FILE_NAME = "report.html"


def write_run_artifacts(run_directory: Path, baseline_directory: Path | None = None) -> SummaryDict:
    """Write the files into `run_directory`, and return the content of `summary.json`.

    With `baseline_directory`, the checks include a regression comparison against that run.
    """
    run = RunHistory.from_directory(run_directory)
    baseline = RunHistory.from_directory(baseline_directory) if baseline_directory else None
    evaluation = RunEvaluation(run, tuple(compare_runs(run, baseline)) if baseline else ())
    analysis = FactorialAnalysis(run)
    summary = build_run_summary(evaluation, analysis)
    (run_directory / REPORT_FILE_NAME).write_text(
        render_campaign_report(evaluation, analysis, summary), "utf-8"
    )
    (run_directory / "summary.json").write_text(json.dumps(summary, indent=1, allow_nan=False))
    (run_directory / "summary.md").write_text(render_markdown_summary(summary), "utf-8")
    _write_junit(run_directory / "junit.xml", evaluation.checks)
    _write_csv(
        run_directory / "tasks.csv",
        [build_task_row(run, task) for task in run.tasks if task.context.is_scored],
    )
    incidents = [row for policy in summary["policies"].values() for row in policy["incidents"]]
    _write_csv(run_directory / "incidents.csv", incidents)
    return summary


def _write_csv(path: Path, rows: list[SummaryDict]) -> None:
    table = pd.DataFrame(
        [{name: _format_csv_cell(value) for name, value in row.items()} for row in rows]
    )
    table.to_csv(path, index=False, float_format="%.4f")


def _format_csv_cell(value: object) -> object:
    """Join a list, and escape text so that a spreadsheet cannot evaluate it as a formula."""
    if isinstance(value, list):
        value = " ".join(map(str, value))
    return escape_formula(value) if isinstance(value, str) else value


def _write_junit(path: Path, checks: list[CheckResult]) -> None:
    tags = {RunVerdict.FAIL: "failure", RunVerdict.INCONCLUSIVE: "error"}
    counts = {
        f"{tag}s": str(sum(check.verdict is verdict for check in checks))
        for verdict, tag in tags.items()
    }
    suite = ElementTree.Element("testsuite", counts, name="fogward", tests=str(len(checks)))
    for check in checks:
        case = ElementTree.SubElement(suite, "testcase", classname="fogward", name=check.claim)
        if check.verdict in tags:
            ElementTree.SubElement(case, tags[check.verdict], message=check.detail)
    ElementTree.ElementTree(suite).write(path, "utf-8", xml_declaration=True)
