"""Stored campaign and plant reports."""

from http import HTTPStatus

from fastapi import APIRouter, HTTPException
from fastapi.responses import FileResponse, Response
from pydantic import BaseModel

from orchestrator.http import stored_reports
from orchestrator.http.context import Plant
from pipelines.formatting import format_iso_timestamp

router = APIRouter(tags=["reports"])

_SANDBOX_POLICY = (
    "sandbox allow-scripts; default-src 'none'; script-src 'unsafe-inline'; "
    "style-src 'unsafe-inline'; img-src data:; frame-ancestors 'self'"
)
"""A report's script has an opaque origin and no network access, so it cannot use the session."""


class Report(BaseModel):
    id: str
    name: str
    modified_at: str | None


@router.get("/reports")
def list_reports(plant: Plant) -> list[Report]:
    """Return the stored reports, newest first."""
    return [
        Report(id=report.id, name=report.name, modified_at=format_iso_timestamp(report.modified_at))
        for report in stored_reports.list_reports(plant)
    ]


@router.get(
    "/reports/{report_id}", response_class=Response, responses={200: {"content": {"text/html": {}}}}
)
def get_report(report_id: str, plant: Plant) -> Response:
    """Return a report's page, in a sandbox."""
    for report in stored_reports.list_reports(plant):
        if report.id == report_id:
            headers = {"Content-Security-Policy": _SANDBOX_POLICY}
            return FileResponse(report.path, media_type="text/html", headers=headers)
    raise HTTPException(HTTPStatus.NOT_FOUND, f"no stored report has the id {report_id!r}")
