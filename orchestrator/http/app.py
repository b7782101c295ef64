"""Assembles the FastAPI application."""

from collections.abc import Collection

from fastapi import APIRouter, FastAPI

from fognode.wire.version import VERSION
from orchestrator.http import access, concurrency, errors
from orchestrator.http.console.routes import mount_console
from orchestrator.http.context import PlantContext
from orchestrator.http.routes import (
    actions,
    alerts,
    drills,
    inference,
    reports,
    results,
    rollouts,
    sessions,
    status,
)
from orchestrator.serving.api_keys import Role

MAX_BODY_BYTES = 1 << 20
"""The default. The routes that take tensors or a bundle set their own limit."""


def create_app(plant: PlantContext, allowed_hosts: Collection[str]) -> FastAPI:
    """Return the application, which rejects a `Host` header that is not in `allowed_hosts`."""
    app = FastAPI(
        title="Fogward",
        version=VERSION,
        # These pages load scripts from another site.
        docs_url=None,
        redoc_url=None,
        # OpenTelemetry would export requests to an address from the environment.
        telemetry={"auto_configure": False, "exclude": lambda _: True},
        max_body_size=MAX_BODY_BYTES,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=dict.fromkeys(errors.HANDLED_ERRORS, errors.build_error_response),
    )
    app.state.plant = plant
    app.state.rate_limiter = access.create_rate_limiter()
    app.state.semaphores = concurrency.create_semaphores()
    app.add_middleware(
        access.AccessMiddleware, key_store=plant.key_store, allowed_hosts=allowed_hosts
    )

    @app.get("/healthz", tags=["status"])
    async def get_health() -> dict[str, str]:
        """Report that `serve` is running. It needs no key, and reveals nothing about the plant."""
        return {"status": "ok"}

    api_router = APIRouter(
        dependencies=[access.require_role(Role.VIEWER)], responses=errors.ERROR_RESPONSES
    )
    for module in (status, results, alerts, actions, drills, rollouts, reports):
        api_router.include_router(module.router, prefix="/api/v1")
    api_router.include_router(inference.router)
    app.include_router(api_router)
    app.include_router(sessions.router)
    mount_console(app)
    return app
