"""Writes the `results.json` and self-contained HTML report of a reproduction or benchmark."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from experiments.reproduce.experiment_report import ExperimentReport, Measurement
from pipelines.errors import InputError, Setting
from pipelines.reporting.html import render_document

RESULTS_FILE_NAME, REPORT_FILE_NAME = "results.json", "report.html"
_FORMAT_KEY = "fogward_results"


def prepare_output_directory(output_directory: Path) -> None:
    """Create `output_directory`. Raise `InputError` rather than overwrite unrelated files."""
    results_path = output_directory / RESULTS_FILE_NAME
    has_previous_results = (
        results_path.is_file() and f'"{_FORMAT_KEY}"'.encode() in results_path.read_bytes()
    )
    if output_directory.is_file() or (
        not has_previous_results
        and (results_path.exists() or (output_directory / REPORT_FILE_NAME).exists())
    ):
        raise InputError(
            t"{output_directory} is in use by files that are not Fogward results: "
            t"set {Setting('out')} to a new directory."
        )
    output_directory.mkdir(parents=True, exist_ok=True)


def write_results(
    output_directory: Path, measurements: Sequence[Measurement], **metadata: Any
) -> str:
    """Write `results.json` and return its text. Non-finite measurements are written as null."""
    rows = [
        asdict(row) | {"ours": float(row.ours) if math.isfinite(row.ours) else None}
        for row in measurements
    ]
    document = json.dumps({_FORMAT_KEY: 1, **metadata, "rows": rows}, indent=1, allow_nan=False)
    (output_directory / RESULTS_FILE_NAME).write_text(document + "\n", "utf-8")
    return document


def write_html_report(
    output_directory: Path, report: ExperimentReport, command: str, duration_s: float
) -> None:
    page = render_document(report.to_document(), f"{command} took {duration_s:.0f} s.")
    (output_directory / REPORT_FILE_NAME).write_text(page, "utf-8")
