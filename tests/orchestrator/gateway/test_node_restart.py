"""`Action.RESTART_NODE` with a real agent and the gateway's gRPC server, without Ray."""

import asyncio
import contextlib
import itertools
import time

import grpc
import numpy as np
import pytest

from experiments.testbed.launcher import FOGWARD_COMMAND, start_process, stop_process
from fognode.sources.config import MachineSources, SourceConfig
from fognode.window_store import WindowStore
from fognode.wire import framing
from fognode.wire.outbox import AsyncOutbox
from fognode.wire.state_directory import PeerRole
from fognode.wire.tensors import to_tensor
from fognode.wire.transport import SERVER_OPTIONS, create_server_credentials
from fognode.wire.v1 import fogward_pb2 as pb
from fognode.wire.v1.fogward_pb2_grpc import add_GatewayServicer_to_server
from orchestrator.core.attempts import RoutingConfig
from orchestrator.core.events import EventQueue
from orchestrator.core.injections import InjectionTracker
from orchestrator.core.policy import MitigationResources, Reflexes
from orchestrator.core.standing import Action, ActiveMitigation, ApplyMitigation
from orchestrator.gateway.authorization import Authorizer
from orchestrator.gateway.bundle_registry import BundleRegistry
from orchestrator.gateway.hazard_injector import HazardInjector
from orchestrator.gateway.request_validation import TaskRequest
from orchestrator.gateway.result_processor import ResultProcessor
from orchestrator.gateway.router import Router
from orchestrator.gateway.service import GatewayService
from orchestrator.gateway.task_manager import TaskManager
from orchestrator.history import reader
from orchestrator.history.writer import HistoryWriter
from orchestrator.mitigation.policy_registry import resolve_policy
from orchestrator.serving.bundle_archive import BundleMetadata
from orchestrator.serving.peer_registry import PeerRegistry
from orchestrator.serving.plant_config import MachineConfig, PlantConfig


@contextlib.asynccontextmanager
async def run_gateway(plant, history, peers, port):
    """Yield a new router whose only state is from `history`, and the port of its server."""
    events, bundles, clock = EventQueue(), BundleRegistry(plant, history), time.time
    window_store, injections = WindowStore(plant.state_directory), InjectionTracker()
    results = ResultProcessor(plant.machines, history, window_store, injections, events, clock)
    tasks = TaskManager(bundles, history, results, clock)
    router = Router(bundles, tasks, results, events, history, {"pi"}, clock)
    injector = HazardInjector(bundles.machines, router.connections, history, injections, clock)
    service = GatewayService(Authorizer(peers), router, bundles, results, injector, *[None] * 7)
    server = grpc.aio.server(options=SERVER_OPTIONS)
    add_GatewayServicer_to_server(service, server)
    server.add_generic_rpc_handlers(
        [framing.create_stream_handlers(service.Submit, service.Attach)]
    )
    credentials = create_server_credentials(peers.authority.issue_gateway_identity({"localhost"}))
    port = server.add_secure_port(f"127.0.0.1:{port}", credentials)
    await server.start()
    try:
        yield router, port
    finally:
        await server.stop(None)
        await history.commits.flush()


async def run_router_until(router, condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.025)
            router.check_timeouts()


@pytest.mark.parametrize("agent_options", [(), ("--allow-chaos",)])
def test_agent_restarts_once_and_loses_no_task(task_generator, batch, tmp_path, agent_options):
    state_directory, log_path = tmp_path / "state", tmp_path / "agent.log"
    source_directory = tmp_path / "source"
    for directory in (state_directory, source_directory):
        directory.mkdir()
    source = SourceConfig(folder=source_directory, agent="pi", batch=4, settle_s=0.05)
    machine = MachineConfig(
        BundleMetadata.create_archive(task_generator.bundle, state_directory).digest,
        RoutingConfig("pi", Reflexes(moves=False)),
        resolve_policy("default"),
        MitigationResources(),
        sources=MachineSources(source=source),
    )
    plant = PlantConfig({"m": machine}, state_directory, state_directory / "history.sqlite")
    history, task_ids = HistoryWriter(plant.history_path), []
    file_indices = itertools.count()

    def submit_task(router):
        task_ids.append(f"task-{len(task_ids)}")
        windows = to_tensor(batch.windows[:1])
        task = pb.Task(id=task_ids[-1], machine="m", windows=windows, timeout_s=120)
        router.submit_tasks([TaskRequest.from_task(task)], AsyncOutbox(), allow_shadows=False)

    def write_source_file():
        index = next(file_indices)
        np.save(source_directory / f"{index}.npy", batch.windows[4 * index : 4 * index + 4])

    def count_results():
        return len(reader.read_results(history.read_connection))

    async def run_scenario(peers, cleanup):
        commit_loop = asyncio.create_task(history.commits.run_commit_loop())
        async with run_gateway(plant, history, peers, 0) as (router, port):
            token = peers.create_join_token(PeerRole.AGENT, "pi", f"127.0.0.1:{port}", 120)
            options = "--state", str(tmp_path / "pi"), "--join", token, *agent_options
            agent = start_process([*FOGWARD_COMMAND, "agent", *options], log_path)
            cleanup.callback(stop_process, agent)
            write_source_file()
            await run_router_until(router, lambda: count_results() == 1)
            first_connection = router.connections["pi"]
            submit_task(router)
            write_source_file()
            router.apply_command(ApplyMitigation(ActiveMitigation("i", Action.RESTART_NODE, "pi")))
            await run_router_until(router, lambda: "pi" not in router.connections)
            submit_task(router)
            write_source_file()
            await run_router_until(router, lambda: count_results() == 5)
            assert router.connections["pi"] is not first_connection
        async with run_gateway(plant, history, peers, port) as (router, _):
            await run_router_until(router, router.list_ready_nodes)
            submit_task(router)
            await run_router_until(router, lambda: count_results() == 6)
        commit_loop.cancel()
        assert agent.poll() is None

    with PeerRegistry(state_directory) as peers, contextlib.ExitStack() as cleanup:
        asyncio.run(run_scenario(peers, cleanup))
    results = [row.result for row in reader.read_results(history.read_connection).values()]
    assert [(result.node, result.error.code) for result in results] == [("pi", "")] * 6
    assert log_path.read_text().count("restarting") == 1
