"""Runs a plant: the actors, local sources, notifier, HTTP servers and bundle watcher."""

import contextlib
import datetime as dt
from collections.abc import Iterator
from pathlib import Path

from fognode.wire.errors import PlantError
from fognode.wire.state_directory import PeerRole, acquire_process_lock, create_state_directory
from fognode.wire.task_client import TaskClient
from orchestrator.kubernetes.enrolment_server import serve_enrolment
from orchestrator.monitoring.prometheus_server import serve_metrics
from orchestrator.notifications.notifier import run_notifier
from orchestrator.serving.actor_launcher import start_actors
from orchestrator.serving.addresses import bind_socket
from orchestrator.serving.bundle_deployment import watch_bundle_directories
from orchestrator.serving.config_builder import build_plant_config
from orchestrator.serving.peer_registry import PeerRegistry
from orchestrator.serving.plant_reloader import PlantReloader, reload_on_sighup
from orchestrator.serving.plant_schema import PlantSettings
from orchestrator.serving.ray_runtime import connect_to_ray, start_local_ray
from orchestrator.serving.source_ingestion import run_local_sources, select_local_sources

_PORT_RELEASE_TIMEOUT_S = 15.0


@contextlib.contextmanager
def run_server(
    plant_path: Path, settings: PlantSettings, base_directory: Path, ray_address: str | None = None
) -> Iterator[str]:
    """Run the plant for the block, and yield the gateway's address.

    `settings` are those of `plant_path`, which a reload or SIGHUP reads again. User policies are
    loaded from `base_directory`. With `ray_address` it uses that cluster, and otherwise starts a
    local Ray. Call this on the main thread.
    """
    state_directory = settings.state.resolve()
    create_state_directory(state_directory, PeerRole.OPERATOR)
    with contextlib.ExitStack() as stack:
        stack.enter_context(acquire_process_lock(state_directory, "serve"))
        # The gateway of a killed `serve` may still hold the port.
        with acquire_process_lock(state_directory, "gateway", _PORT_RELEASE_TIMEOUT_S):
            bind_socket(settings.listen, "listen").close()  # Fails before Ray's slow start.
        if settings.http:
            bind_socket(settings.http.listen, "http").close()
        plant = build_plant_config(settings, base_directory)
        with PeerRegistry(state_directory) as registry:
            registry.ensure_operator_certificate(dt.datetime.now(dt.UTC))
        stack.enter_context(
            start_local_ray() if ray_address is None else connect_to_ray(ray_address)
        )
        address = stack.enter_context(start_actors(plant))
        client = stack.enter_context(TaskClient(state_directory))
        stack.enter_context(
            run_notifier(state_directory, settings.notify, lambda: _get_history_error(client))
        )
        if settings.kubernetes:
            stack.enter_context(serve_enrolment(state_directory, settings.kubernetes))
        if settings.metrics:
            stack.enter_context(serve_metrics(state_directory, settings.metrics, client))
        local_sources = stack.enter_context(
            run_local_sources(state_directory, select_local_sources(plant.machines), client)
        )
        reloader = PlantReloader(plant_path, base_directory, settings, plant, client, local_sources)
        stack.enter_context(reloader.serve_requests())
        reload_on_sighup(client)
        bundle_directories = reloader.bundle_directories
        stack.enter_context(watch_bundle_directories(client, state_directory, bundle_directories))
        if settings.http:
            from orchestrator.http.server import serve_http  # Only then is FastAPI loaded.

            stack.enter_context(
                serve_http(
                    state_directory, settings.http, client, settings.advertise, bundle_directories
                )
            )
        yield address


def _get_history_error(client: TaskClient) -> str | None:
    try:
        return client.get_plant_state(timeout_s=2).history_error
    except PlantError:
        return None
