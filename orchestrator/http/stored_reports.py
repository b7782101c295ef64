"""Finds the HTML reports that the API serves. A request names one by its id, never by a path."""

import contextlib
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from orchestrator.http.context import PlantContext

MAX_REPORTS = 1_000
_REPORT_FILE_NAME = "report.html"


@dataclass(frozen=True)
class StoredReport:
    id: str
    name: str
    modified_at: float
    path: Path


def list_reports(plant: PlantContext) -> list[StoredReport]:
    """Return the latest `MAX_REPORTS` reports, newest first.

    They are the plant report, and the pages and the campaign runs in `plant.reports_directory`.
    A symbolic link below that directory is ignored, since it could point to any file.
    """
    directory = plant.reports_directory.resolve()
    names_by_path = {
        **{path: path.stem for path in directory.glob("*.html")},
        **{path: path.parent.name for path in directory.glob(f"*/{_REPORT_FILE_NAME}")},
        plant.state_directory.resolve() / _REPORT_FILE_NAME: "Plant report",
    }
    reports = []
    for path, name in names_by_path.items():
        with contextlib.suppress(OSError):  # The file may be deleted meanwhile.
            if path.is_file() and path.resolve() == path:
                report_id = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
                printable_name = os.fsencode(name).decode(errors="replace")
                reports.append(StoredReport(report_id, printable_name, path.stat().st_mtime, path))
    return sorted(reports, key=lambda report: -report.modified_at)[:MAX_REPORTS]
