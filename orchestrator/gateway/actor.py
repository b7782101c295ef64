"""The gateway's Ray actor. It hosts the gRPC server, so a task for an agent needs no Ray call.

If it dies, Ray restarts it. It then binds the same port and restores its state from the history.
"""

import asyncio
import contextlib
import gc
import logging
import os
import socket
import time
from functools import partial
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Any, NoReturn

import grpc

from fognode.logging_config import configure_logging
from fognode.malloc_tuning import limit_malloc_arenas, set_malloc_thresholds
from fognode.window_store import WindowStore
from fognode.wire import framing
from fognode.wire.state_directory import (
    PeerRole,
    acquire_process_lock,
    get_address_path,
    get_public_address_path,
    write_private_file,
)
from fognode.wire.transport import RECONNECT_DELAY_S, SERVER_OPTIONS, create_server_credentials
from fognode.wire.v1 import fogward_pb2 as pb
from fognode.wire.v1.fogward_pb2_grpc import add_GatewayServicer_to_server
from orchestrator.core.dispatch import CLOUD_NODE
from orchestrator.core.events import EventQueue
from orchestrator.core.injections import InjectionTracker
from orchestrator.diagnosis.actor import DiagnoserActor
from orchestrator.gateway import open_inference
from orchestrator.gateway.action_handler import OperatorActionHandler
from orchestrator.gateway.actor_client import ActorUnavailableError, NamedActorClient
from orchestrator.gateway.authorization import Authorizer
from orchestrator.gateway.bundle_registry import BundleRegistry
from orchestrator.gateway.cloud_node import CloudNodeActor
from orchestrator.gateway.control_loop import run_control_loop
from orchestrator.gateway.hazard_injector import HazardInjector
from orchestrator.gateway.node_connection import NodeConnection
from orchestrator.gateway.notification_relay import NotificationRelay
from orchestrator.gateway.plant_reload import ReloadCoordinator, resolve_reloaded_plant
from orchestrator.gateway.result_processor import ResultProcessor
from orchestrator.gateway.rollout import RolloutManager
from orchestrator.gateway.router import Router
from orchestrator.gateway.service import GatewayService, build_plant_status
from orchestrator.gateway.shadow_machines import ShadowLeaseManager
from orchestrator.gateway.task_manager import TaskManager
from orchestrator.history.retention import run_retention_loop
from orchestrator.history.writer import HistoryWriter
from orchestrator.serving.bundle_archive import get_archive_path
from orchestrator.serving.inline_arguments import join_arguments
from orchestrator.serving.peer_registry import PeerRegistry
from orchestrator.serving.plant_config import PlantConfig
from orchestrator.serving.ray_runtime import ray
from pipelines.errors import InputError

log = logging.getLogger(__name__)

TIMEOUT_CHECK_INTERVAL_S = 0.025
MAINTENANCE_INTERVAL_S = 0.5
LOG_FILE_NAME, MAX_LOG_BYTES = "gateway.log", 10 << 20
_LOCK_TIMEOUT_S = 15.0
_WILDCARD_HOSTS = ("0.0.0.0", "[::]")


class GatewayActor:
    def __init__(self, cloud_name: str, diagnoser_name: str, *plant_parts: bytes) -> None:
        limit_malloc_arenas()
        set_malloc_thresholds()
        self._plant: PlantConfig = join_arguments(plant_parts)
        self._cloud = NamedActorClient[CloudNodeActor](cloud_name)
        self._diagnoser = NamedActorClient[DiagnoserActor](diagnoser_name)
        self._epoch = time.time() - time.monotonic()
        self._exit_stack = contextlib.ExitStack()
        self._startup_task = asyncio.ensure_future(self._start_server())
        self._is_restart = ray.get_runtime_context().was_current_actor_reconstructed
        if self._is_restart:
            self._startup_task.add_done_callback(_exit_if_failed)

    async def get_address(self) -> str:
        """Wait until the server is listening, and return its `HOST:PORT`."""
        return await self._startup_task

    async def stop(self) -> None:
        """Commit pending rows, and stop recording so that the shutdown opens no node incident."""
        for background_task in self._background_tasks[1:]:
            background_task.cancel()
        await self._history.commits.flush()
        self._background_tasks[0].cancel()
        self._window_store.__exit__()

    def _get_time(self) -> float:
        """Return monotonic Unix time, so that a clock correction cannot evict a node."""
        return self._epoch + time.monotonic()

    async def _start_server(self) -> str:
        plant, clock = self._plant, self._get_time
        self._exit_stack.enter_context(
            acquire_process_lock(plant.state_directory, "gateway", _LOCK_TIMEOUT_S)
        )
        configure_logging(
            RotatingFileHandler(
                plant.state_directory / LOG_FILE_NAME, maxBytes=MAX_LOG_BYTES, backupCount=1
            )
        )
        plant = resolve_reloaded_plant(plant, is_restart=self._is_restart)
        self._history = history = HistoryWriter(plant.history_path)
        peers, events = PeerRegistry(plant.state_directory), EventQueue()
        bundles = BundleRegistry(plant, history)
        injections, authorizer = (
            InjectionTracker(history.read_latest_injections()),
            Authorizer(peers),
        )
        self._window_store = WindowStore(plant.state_directory, plant.window_megabytes).__enter__()
        results = ResultProcessor(
            plant.machines, history, self._window_store, injections, events, clock
        )
        tasks = TaskManager(bundles, history, results, clock)
        self._router = router = Router(
            bundles, tasks, results, events, history, peers.list_names(PeerRole.AGENT), clock
        )
        shadow_leases = ShadowLeaseManager(plant, router.set_shadows, clock)
        injector = HazardInjector(bundles.machines, router.connections, history, injections, clock)
        rollouts = RolloutManager(router, bundles, history, clock)
        reloads = ReloadCoordinator(plant, bundles, router, results, shadow_leases)
        actions = OperatorActionHandler(
            bundles, results.alarm_recorder, rollouts, reloads, self._window_store, history, clock
        )
        get_status = partial(build_plant_status, router, bundles, tasks, results, injector, history)
        self._server = grpc.aio.server(options=SERVER_OPTIONS)
        service = GatewayService(
            authorizer,
            router,
            bundles,
            results,
            injector,
            rollouts,
            shadow_leases,
            NotificationRelay(plant, history, clock),
            history,
            get_status,
            actions,
            reloads,
        )
        add_GatewayServicer_to_server(service, self._server)
        self._server.add_generic_rpc_handlers(
            [framing.create_stream_handlers(service.Submit, service.Attach)]
        )
        open_inference.add_to_server(self._server, router, get_status, authorizer)
        address = _bind_port(self._server, plant, peers)
        await self._server.start()
        loops = (
            history.commits.run_commit_loop(),
            self._run_timeout_checks(),
            self._run_maintenance(authorizer, peers, shadow_leases),
            self._run_cloud_connection(plant.state_directory),
            run_control_loop(
                router, bundles.machines, events, self._diagnoser, history, injections, clock
            ),
            rollouts.run_rollback_loop(),
            run_retention_loop(history, plant.retention, clock),
        )
        self._background_tasks = [asyncio.create_task(loop) for loop in loops]
        for background_task in self._background_tasks:
            background_task.add_done_callback(_exit_if_failed)
        # Start even on a full disk, so that `status` can report it.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(history.commits.flush(), 5)
        gc.freeze()  # Otherwise each full collection stalls tasks while it scans the libraries.
        log.info("the gateway is listening", extra={"address": address})
        return address

    async def _run_timeout_checks(self) -> NoReturn:
        while True:
            await asyncio.sleep(TIMEOUT_CHECK_INTERVAL_S)
            self._router.check_timeouts()

    async def _run_maintenance(
        self, authorizer: Authorizer, peers: PeerRegistry, shadow_leases: ShadowLeaseManager
    ) -> NoReturn:
        while True:
            authorizer.close_revoked_streams()
            shadow_leases.remove_expired_leases()
            self._router.run_maintenance(peers.list_names(PeerRole.AGENT))
            cloud = self._router.connections.get(CLOUD_NODE)
            if cloud and not cloud.outbox.size_bytes:  # Each call runs its scheduled probes.
                cloud.send_commands(pb.NodeCommands())
            await asyncio.sleep(MAINTENANCE_INTERVAL_S)

    async def _run_cloud_connection(self, state_directory: Path) -> NoReturn:
        while True:
            connection = NodeConnection(CLOUD_NODE, allows_chaos=True)
            self._router.attach_node(connection)
            try:
                await self._cloud.call_method(CloudNodeActor.mark_attached)
                async for commands in connection.outbox:
                    digests = *commands.message.load, *commands.message.reload
                    archives = {
                        d: get_archive_path(state_directory, d).read_bytes() for d in digests
                    }
                    reply = await self._cloud.call_method(
                        CloudNodeActor.execute_commands, commands.to_bytes(), archives
                    )
                    self._router.handle_node_message(connection, pb.NodeEvents.FromString(reply))
            except (ActorUnavailableError, ray.exceptions.RayError, OSError) as error:
                log.warning("the cloud node failed: %s", error)
            self._router.detach_node(connection)
            await asyncio.sleep(RECONNECT_DELAY_S)


def _bind_port(server: grpc.aio.Server, plant: PlantConfig, peers: PeerRegistry) -> str:
    """Bind `plant.listen_address`, write the address files, and return the local `HOST:PORT`.

    Port 0 is resolved once per state directory, so that peers can reconnect after a restart.
    """
    host, _, port = plant.listen_address.rpartition(":")
    address_path = get_address_path(plant.state_directory)
    if port == "0" and address_path.exists():
        port = address_path.read_text().rpartition(":")[2]
    local, public = ("127.0.0.1", socket.gethostname()) if host in _WILDCARD_HOSTS else (host, host)
    hosts = {local, public, plant.advertised_address.rpartition(":")[0] or public, "localhost"}
    credentials = create_server_credentials(peers.authority.issue_gateway_identity(hosts))
    try:
        bound_port = server.add_secure_port(f"{host}:{port}", credentials)
    except RuntimeError as error:
        raise InputError(f"cannot listen on {host}:{port}: is the port in use?") from error
    _write_address(address_path, f"{local}:{bound_port}")
    _write_address(
        get_public_address_path(plant.state_directory),
        plant.advertised_address or f"{public}:{bound_port}",
    )
    return f"{local}:{bound_port}"


def _write_address(path: Path, address: str) -> None:
    """Write `address` only if it has changed, so that a gateway can restart on a full disk."""
    if not path.exists() or path.read_text() != address:
        write_private_file(path, address.encode())


def _exit_if_failed(task: asyncio.Task[Any]) -> None:
    """Exit if `task` raised: tasks would hang without it, and a restarted gateway resumes them."""
    if not task.cancelled() and task.exception():
        log.critical("the gateway failed", exc_info=task.exception())
        os._exit(1)
