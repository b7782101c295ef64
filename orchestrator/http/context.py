"""The objects through which a route reaches the plant."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from fastapi import Depends, Request

from fognode.wire.task_client import TaskClient
from orchestrator.serving.api_keys import ApiKeyStore


@dataclass(frozen=True)
class PlantContext:
    state_directory: Path
    client: TaskClient
    """It has the operator role, so each route must check the caller's own role."""
    key_store: ApiKeyStore
    reports_directory: Path
    bundle_directories: Mapping[str, Path]
    """By machine, as the plant file currently has them."""


async def get_plant_context(request: Request) -> PlantContext:
    plant: PlantContext = request.app.state.plant
    return plant


Plant = Annotated[PlantContext, Depends(get_plant_context)]
