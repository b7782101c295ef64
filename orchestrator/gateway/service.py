"""The gateway's gRPC service. A peer's role determines which RPCs it may call."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any

from fognode.wire.errors import PlantError
from fognode.wire.framing import NodeCommandFrame, TaskFrame
from fognode.wire.identity import ALLOWS_CHAOS_HEADER, CACHED_BUNDLES_HEADER, UPTIME_HEADER
from fognode.wire.limits import CHUNK_BYTES
from fognode.wire.outbox import AsyncOutbox
from fognode.wire.state_directory import PeerRole
from fognode.wire.v1 import fogward_pb2 as pb
from fognode.wire.v1.fogward_pb2_grpc import GatewayServicer
from orchestrator.core.dispatch import CLOUD_NODE
from orchestrator.gateway.action_handler import OperatorActionHandler
from orchestrator.gateway.authorization import Authorizer, RpcContext
from orchestrator.gateway.bundle_registry import BundleRegistry
from orchestrator.gateway.hazard_injector import HazardInjector
from orchestrator.gateway.node_connection import NodeConnection
from orchestrator.gateway.notification_relay import NotificationRelay
from orchestrator.gateway.plant_reload import ReloadCoordinator
from orchestrator.gateway.request_validation import TaskRequest
from orchestrator.gateway.result_processor import LATENCY_BOUNDS_S, ResultProcessor
from orchestrator.gateway.rollout import RolloutManager
from orchestrator.gateway.router import Router
from orchestrator.gateway.shadow_machines import ShadowLeaseManager
from orchestrator.gateway.task_manager import ReplyQueue, TaskManager
from orchestrator.history.operator_actions import ACTION_ADAPTER
from orchestrator.history.writer import HistoryWriter
from orchestrator.serving.peer_registry import Peer

log = logging.getLogger(__name__)

_MAX_UNREAD_BYTES = 256 << 20
_SENDER_ROLES = PeerRole.CLIENT, PeerRole.OPERATOR
type StatusProvider = Callable[[], pb.PlantStatus]


class GatewayService(GatewayServicer):
    def __init__(
        self,
        authorizer: Authorizer,
        router: Router,
        bundles: BundleRegistry,
        result_processor: ResultProcessor,
        injector: HazardInjector,
        rollouts: RolloutManager,
        shadow_leases: ShadowLeaseManager,
        notification_relay: NotificationRelay,
        history: HistoryWriter,
        get_status: StatusProvider,
        actions: OperatorActionHandler,
        reloads: ReloadCoordinator,
    ) -> None:
        self._actions, self._reloads = actions, reloads
        self._authorizer, self._router, self._bundles = authorizer, router, bundles
        self._result_processor, self._injector = result_processor, injector
        self._rollouts, self._shadow_leases = rollouts, shadow_leases
        self._notification_relay = notification_relay
        self._history, self._get_status = history, get_status

    async def Enrol(
        self, request: pb.HandshakeRequest, context: RpcContext
    ) -> pb.HandshakeResponse:
        async with self._authorize_call(context, PeerRole.BOOTSTRAP) as bootstrap_peer:
            response = self._authorizer.enrol_peer(bootstrap_peer, request)
            log.info("a peer joined", extra={"peer": bootstrap_peer.name})
            return response

    async def Greet(
        self, request: pb.HandshakeRequest, context: RpcContext
    ) -> pb.HandshakeResponse:
        async with self._authorize_call(context, PeerRole.AGENT, *_SENDER_ROLES) as peer:
            return self._authorizer.handle_handshake(peer, request, context)

    async def Submit(self, requests: Any, context: RpcContext) -> AsyncIterator[pb.ResultBatch]:
        peer = await self._authorizer.authorize_call(context, *_SENDER_ROLES)
        replies: ReplyQueue = AsyncOutbox()

        def submit_frame(frame: TaskFrame) -> None:
            request_fields = zip(
                frame.message.tasks, frame.blobs[::2], frame.blobs[1::2], strict=True
            )
            self._router.submit_tasks(
                list(map(TaskRequest._make, request_fields)),
                replies,
                allow_shadows=peer.role is PeerRole.OPERATOR,
            )
            if replies.size_bytes > _MAX_UNREAD_BYTES:
                # The client is not reading. It gets the stored results when it resends.
                replies.close()

        async for message in self._run_bidirectional_stream(peer, requests, submit_frame, replies):
            yield message

    async def Label(self, request: pb.LabelRequest, context: RpcContext) -> pb.LabelResponse:
        async with self._authorize_call(context, *_SENDER_ROLES):
            return await self._result_processor.record_labels(request, self._bundles.active_bundles)

    async def Survey(self, request: pb.Empty, context: RpcContext) -> pb.PlantStatus:
        async with self._authorize_call(context, *_SENDER_ROLES):
            return self._get_status()

    async def Inject(self, request: pb.Hazard, context: RpcContext) -> pb.Empty:
        async with self._authorize_call(context, PeerRole.OPERATOR):
            self._injector.inject_hazard(request)
            return pb.Empty()

    async def Drain(self, request: pb.DrainRequest, context: RpcContext) -> pb.Empty:
        async with self._authorize_call(context, PeerRole.OPERATOR):
            self._router.set_node_drained(request.node, not request.undo)
            await self._history.commits.flush()
            return pb.Empty()

    async def Deploy(self, request: pb.DeployRequest, context: RpcContext) -> pb.Empty:
        async with self._authorize_call(context, PeerRole.OPERATOR):
            await asyncio.shield(self._rollouts.deploy_bundle(request))
            return pb.Empty()

    async def TellSource(self, request: pb.SourceStatus, context: RpcContext) -> pb.Empty:
        async with self._authorize_call(context, PeerRole.OPERATOR):
            self._result_processor.update_source_status(CLOUD_NODE, request)
            return pb.Empty()

    async def LeaseShadows(self, request: pb.ShadowLease, context: RpcContext) -> pb.Empty:
        async with self._authorize_call(context, PeerRole.OPERATOR):
            self._shadow_leases.renew_lease(request)
            return pb.Empty()

    async def PerformAction(
        self, request: pb.ActionRequest, context: RpcContext
    ) -> pb.ActionResponse:
        async with self._authorize_call(context, PeerRole.OPERATOR):
            action = await asyncio.shield(self._actions.perform_action(request))
            return pb.ActionResponse(action=ACTION_ADAPTER.dump_json(action).decode())

    async def AwaitReload(self, request: pb.Empty, context: RpcContext) -> pb.ReloadId:
        async with self._authorize_call(context, PeerRole.OPERATOR):
            return pb.ReloadId(id=await self._reloads.wait_for_request())

    async def SetMachines(self, request: pb.MachineConfigs, context: RpcContext) -> pb.Empty:
        async with self._authorize_call(context, PeerRole.OPERATOR):
            self._reloads.set_machines(request.machines)
            await self._history.commits.flush()
            return pb.Empty()

    async def CompleteReload(self, request: pb.ReloadOutcome, context: RpcContext) -> pb.Empty:
        async with self._authorize_call(context, PeerRole.OPERATOR):
            self._reloads.complete_reload(request)
            return pb.Empty()

    async def Attach(self, requests: Any, context: RpcContext) -> AsyncIterator[NodeCommandFrame]:
        peer = await self._authorizer.authorize_call(context, PeerRole.AGENT)
        headers = dict(context.invocation_metadata())
        hazard_modes = headers.get(ALLOWS_CHAOS_HEADER, "")
        connection = NodeConnection(peer.name, bool(hazard_modes), hazard_modes.split(","))
        self._injector.end_stream_hazards(peer.name)
        if (uptime_ms := headers.get(UPTIME_HEADER, "")).isdecimal():
            connection.uptime_s = float(uptime_ms) / 1000
        connection.cached_digest_prefixes = set(headers.get(CACHED_BUNDLES_HEADER, "").split(","))
        self._router.attach_node(connection)
        try:
            async for message in self._run_bidirectional_stream(
                peer,
                requests,
                lambda events: self._router.handle_node_message(connection, events),
                connection.outbox,
            ):
                yield message
        finally:
            self._router.detach_node(connection)
            if peer.name not in self._router.connections:
                self._injector.end_stream_hazards(peer.name)

    async def FetchBundle(
        self, request: pb.BundleId, context: RpcContext
    ) -> AsyncIterator[pb.Chunk]:
        async with self._authorize_call(context, PeerRole.AGENT):
            path = self._bundles.get_required_archive(request.digest)
        with path.open("rb") as archive:
            while data := archive.read(CHUNK_BYTES):
                yield pb.Chunk(data=data)

    async def Bulk(self, requests: Any, context: RpcContext) -> AsyncIterator[pb.Chunk]:
        async with self._authorize_call(context, PeerRole.AGENT) as peer:
            self._injector.require_congestion(peer.name)
        async for chunk in requests:
            yield chunk

    async def AwaitRelease(self, request: pb.Empty, context: RpcContext) -> pb.Empty:
        async with self._authorize_call(context, PeerRole.AGENT) as peer:
            await self._injector.wait_for_release(peer.name)
            return pb.Empty()

    async def RelayNotification(
        self, request: pb.RelayRequest, context: RpcContext
    ) -> pb.RelayResponse:
        async with self._authorize_call(context, PeerRole.AGENT) as peer:
            return await self._notification_relay.relay_notification(peer.name, request)

    @contextlib.asynccontextmanager
    async def _authorize_call(self, context: RpcContext, *roles: PeerRole) -> AsyncGenerator[Peer]:
        peer = await self._authorizer.authorize_call(context, *roles)
        try:
            yield peer
        except PlantError as error:
            await self._authorizer.abort_call(context, error)

    async def _run_bidirectional_stream[In, Out: (pb.ResultBatch, NodeCommandFrame)](
        self,
        peer: Peer,
        requests: AsyncIterator[In],
        handle_message: Callable[[In], None],
        outbox: AsyncOutbox[Out],
    ) -> AsyncIterator[Out]:
        """Pass `requests` to `handle_message` while yielding the messages of `outbox`.

        The stream outlives the end of `requests` for a client, but not for an agent.
        """

        async def read_requests() -> None:
            try:
                async for message in requests:
                    handle_message(message)
            except Exception:
                log.exception("closing a stream whose message could not be handled")
                outbox.close()
            if peer.role is PeerRole.AGENT:
                outbox.close()

        def close_stream() -> None:
            reader.cancel()
            outbox.close()
            self._authorizer.unregister_stream(close_stream)

        reader: asyncio.Task[None] = asyncio.create_task(read_requests())
        self._authorizer.register_stream(close_stream, peer)
        try:
            async for message in outbox:
                yield message
        finally:
            close_stream()


def build_plant_status(
    router: Router,
    bundles: BundleRegistry,
    tasks: TaskManager,
    results: ResultProcessor,
    injector: HazardInjector,
    history: HistoryWriter,
) -> pb.PlantStatus:
    """Return the status of every node, and of every machine that is not a shadow."""
    status = pb.PlantStatus(
        nodes=router.list_node_statuses(),
        mitigated_machines=router.mitigations.overrides,
        latency_bounds_s=LATENCY_BOUNDS_S,
        open_tasks=len(tasks.in_flight),
        history_error=history.commits.last_error or "",
        started_at=router.started_at,
    )
    for node in status.nodes:
        node.hazard_active = injector.is_hazard_active(node.name)
    for name, machine in bundles.machines.items():
        if not machine.is_shadow:
            bundle = bundles.active_bundles[name]
            machine_status = pb.MachineStatus(
                name=name,
                bundle=bundle.digest,
                policy=machine.policy.name,
                preferred_node=machine.source_agent or machine.routing.preferred_node,
                channels=bundle.channels,
                steps=bundle.steps,
                classes=bundle.classes,
                out_of_service_channels=bundles.list_out_of_service_channels(name),
            )
            machine_status.MergeFrom(results.build_machine_status(name))
            status.machines.append(machine_status)
    return status
