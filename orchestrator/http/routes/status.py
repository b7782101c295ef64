"""The plant's current state."""

from typing import Any

from fastapi import APIRouter

from orchestrator.http.context import Plant
from orchestrator.monitoring.snapshot import take_snapshot
from orchestrator.monitoring.status_json import serialize_status

router = APIRouter(tags=["status"])


@router.get("/status")
def get_status(plant: Plant) -> dict[str, Any]:
    """Return the document of `fogward status --json`, also while the gateway is down."""
    return serialize_status(take_snapshot(plant.state_directory, plant.client))
