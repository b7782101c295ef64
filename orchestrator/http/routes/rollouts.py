"""Rollouts. A bundle is uploaded, because a request never names a path."""

import logging
import tempfile
from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.concurrency import run_in_threadpool

from fognode.wire.errors import PlantError
from orchestrator.history.alerts import query_rollouts
from orchestrator.history.database import open_directory_history
from orchestrator.http.access import Operator, require_role
from orchestrator.http.concurrency import copy_body, limit_concurrency
from orchestrator.http.context import Plant
from orchestrator.http.schemas import Limit, Name, Summary
from orchestrator.monitoring.serializers import JsonObject, serialize_rollout
from orchestrator.serving.api_keys import Role
from orchestrator.serving.bundle_upload import deploy_archive
from pipelines.bundle import MAX_BYTES
from pipelines.formatting import format_suggestion

log = logging.getLogger(__name__)
router = APIRouter(tags=["rollouts"])

_UPLOAD_TIMEOUT_S = 600.0
_ARCHIVE_SCHEMA = {"type": "string", "format": "binary"}


@router.get("/rollouts")
def list_rollouts(
    plant: Plant, machine: Annotated[Name | None, Query()] = None, limit: Limit = 100
) -> list[JsonObject]:
    """Return the latest rollouts, newest first."""
    condition = "?1 IS NULL OR machine = ?1 ORDER BY number DESC LIMIT ?2"
    with open_directory_history(plant.state_directory) as database:
        return list(map(serialize_rollout, query_rollouts(database, condition, machine, limit)))


@router.post(
    "/rollouts",
    dependencies=[require_role(Role.OPERATOR), limit_concurrency("rollout")],
    max_body_size=MAX_BYTES,
    openapi_extra={
        "requestBody": {
            "required": True,
            "description": "An uncompressed zip archive of the bundle's files, with no directory.",
            "content": {"application/octet-stream": {"schema": _ARCHIVE_SCHEMA}},
        }
    },
)
async def upload_bundle(
    request: Request,
    plant: Plant,
    key: Operator,
    machine: Annotated[Name, Query()],
    force: Annotated[bool, Query(description="Deploy even if it scores worse.")] = False,
) -> Summary:
    """Compare a bundle with the active one, and roll it out. Needs the operator role.

    Answers 409, with the code `held_back` or `rolled_back`, if the old bundle stays in service.
    """
    if (directory := plant.bundle_directories.get(machine)) is None:
        suggestion = format_suggestion(machine, list(plant.bundle_directories))
        raise PlantError("unknown_machine", f"the machine {suggestion}")
    with tempfile.TemporaryFile(dir=plant.state_directory) as file:
        await copy_body(request, file, _UPLOAD_TIMEOUT_S)
        file.seek(0)
        log.info("received a bundle", extra={"actor": key.name, "machine": machine})
        summary = await run_in_threadpool(
            lambda: deploy_archive(
                plant.client, plant.state_directory, machine, directory, file.read(), force=force
            )
        )
    return Summary(summary=summary)
