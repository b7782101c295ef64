"""Drills: hazards that are injected into the running plant."""

import logging

from fastapi import APIRouter
from pydantic import Field

from fognode.wire.limits import MAX_LEASE_S
from orchestrator.http.access import Operator
from orchestrator.http.context import Plant
from orchestrator.http.schemas import MAX_LIST_LENGTH, Name, RequestBody, Summary
from orchestrator.serving import drills
from orchestrator.serving.hazard_requests import INJECTABLE_KINDS

log = logging.getLogger(__name__)
router = APIRouter(tags=["drills"])


class DrillRequest(RequestBody):
    """The arguments of `fogward inject`."""

    kind: Name = Field(json_schema_extra={"enum": list(map(str, INJECTABLE_KINDS))})
    duration_s: float = Field(ge=0, le=MAX_LEASE_S, description="0 ends an active hazard.")
    machine: Name | None = None
    node: Name | None = None
    level: int | None = Field(None, ge=1, le=2)
    channels: list[Name] | None = Field(None, max_length=MAX_LIST_LENGTH)
    how: Name | None = None
    strength: float | None = None


@router.post("/drills")
def run_drill(body: DrillRequest, plant: Plant, key: Operator) -> Summary:
    """Start or end a drill. The status lists those that are active. Needs the operator role."""
    summary = drills.run_drill(
        plant.client, plant.state_directory, drills.Drill(**body.model_dump())
    )
    log.info(summary, extra={"actor": key.name})
    return Summary(summary=summary)
