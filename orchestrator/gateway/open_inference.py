"""Serves the Open Inference Protocol and gRPC health checks on the gateway's port.

Each machine is a model, and each request is an ordinary task: guarded, retried and recorded. The
protocol's `id` is only echoed, because clients reuse it. The `task_id` parameter sets the task's
id.
"""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from open_inference.grpc import protocol as oip
from open_inference.grpc import service

from fognode.wire.errors import PlantError
from fognode.wire.limits import MAX_TIMEOUT_S
from fognode.wire.outbox import AsyncOutbox
from fognode.wire.result import Result
from fognode.wire.state_directory import PeerRole
from fognode.wire.v1 import fogward_pb2 as pb
from fognode.wire.version import VERSION
from orchestrator.core.membership import NodeState
from orchestrator.gateway import inference_tensors as tensors
from orchestrator.gateway.authorization import Authorizer, RpcContext
from orchestrator.gateway.request_validation import TaskRequest
from orchestrator.gateway.router import Router
from orchestrator.gateway.service import StatusProvider

DEFAULT_TIMEOUT_S = 30.0
_HEALTH_POLL_INTERVAL_S = 0.5
_CALLER_ROLES = PeerRole.CLIENT, PeerRole.OPERATOR
_SERVICE_NAMES = ("", "fognode.wire.v1.Gateway", "inference.GRPCInferenceService")
_GRPC_STATUS_BY_ERROR = {
    "bad_task": grpc.StatusCode.INVALID_ARGUMENT,
    "wrong_shape": grpc.StatusCode.INVALID_ARGUMENT,
    "too_large": grpc.StatusCode.INVALID_ARGUMENT,
    "unknown_machine": grpc.StatusCode.NOT_FOUND,
    "id_reused": grpc.StatusCode.ALREADY_EXISTS,
    "queue_full": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "history_unwritable": grpc.StatusCode.UNAVAILABLE,
    "timed_out": grpc.StatusCode.DEADLINE_EXCEEDED,
}
_HealthResponse = health_pb2.HealthCheckResponse


def add_to_server(
    server: grpc.aio.Server,
    router: Router,
    get_status: StatusProvider,
    authorizer: Authorizer,
) -> None:
    inference = _InferenceService(router, get_status, authorizer)
    service.add_GRPCInferenceServiceServicer_to_server(inference, server)  # type: ignore[no-untyped-call]
    health_pb2_grpc.add_HealthServicer_to_server(_HealthService(get_status, authorizer), server)


def _is_plant_ready(status: pb.PlantStatus) -> bool:
    usable = (node.state == NodeState.READY and not node.quarantined for node in status.nodes)
    return not status.history_error and any(usable)


class _InferenceService:
    def __init__(self, router: Router, get_status: StatusProvider, authorizer: Authorizer) -> None:
        self._router, self._get_status, self._authorizer = router, get_status, authorizer

    async def ServerLive(self, _: object, context: RpcContext) -> oip.ServerLiveResponse:
        await self._authorizer.authorize_call(context, *_CALLER_ROLES)
        return oip.ServerLiveResponse(live=True)

    async def ServerReady(self, _: object, context: RpcContext) -> oip.ServerReadyResponse:
        await self._authorizer.authorize_call(context, *_CALLER_ROLES)
        return oip.ServerReadyResponse(ready=_is_plant_ready(self._get_status()))

    async def ServerMetadata(self, _: object, context: RpcContext) -> oip.ServerMetadataResponse:
        await self._authorizer.authorize_call(context, *_CALLER_ROLES)
        return oip.ServerMetadataResponse(name="fogward", version=VERSION)

    async def ModelReady(
        self, request: oip.ModelReadyRequest, context: RpcContext
    ) -> oip.ModelReadyResponse:
        await self._authorizer.authorize_call(context, *_CALLER_ROLES)
        status = self._get_status()
        exists = _find_machine(status, request.name, request.version) is not None
        return oip.ModelReadyResponse(ready=exists and _is_plant_ready(status))

    async def ModelMetadata(
        self, request: oip.ModelMetadataRequest, context: RpcContext
    ) -> oip.ModelMetadataResponse:
        await self._authorizer.authorize_call(context, *_CALLER_ROLES)
        machine = await self._require_machine(request.name, request.version, context)
        shape = [-1, len(machine.channels), machine.steps]
        return oip.ModelMetadataResponse(
            name=machine.name,
            versions=[machine.bundle],
            platform="fogward_bundle",
            inputs=[{"name": tensors.WINDOWS_INPUT, "datatype": "FP32", "shape": shape}],
            outputs=tensors.describe_outputs(len(machine.classes)),
            properties={
                "channels": json.dumps(list(machine.channels)),
                "classes": json.dumps(list(machine.classes)),
            },
        )

    async def ModelInfer(
        self, request: oip.ModelInferRequest, context: RpcContext
    ) -> oip.ModelInferResponse:
        await self._authorizer.authorize_call(context, *_CALLER_ROLES)
        if request.model_version:
            await self._require_machine(request.model_name, request.model_version, context)
        try:
            outputs = tensors.get_requested_outputs(request)
            result = await self._run_task(_build_task(request, context.time_remaining()))
        except PlantError as error:
            await context.abort(
                _GRPC_STATUS_BY_ERROR.get(error.code, grpc.StatusCode.ABORTED), str(error)
            )
        parsed = Result.from_proto(result)
        parameters = {
            "task_id": parsed.task_id,
            "status": parsed.status,
            "note": parsed.note,
            "node": parsed.node,
            "classes": json.dumps(list(result.class_names)),
        }
        response = oip.ModelInferResponse(
            model_name=request.model_name,
            model_version=request.model_version,
            id=request.id,
            parameters={
                key: oip.InferParameter(string_param=text) for key, text in parameters.items()
            },
        )
        response.parameters["drill"].bool_param = result.drill
        tensors.add_outputs(response, parsed, outputs, raw=bool(request.raw_input_contents))
        return response

    async def _run_task(self, task: pb.Task) -> pb.Result:
        replies: AsyncOutbox[pb.ResultBatch] = AsyncOutbox()
        self._router.submit_tasks([TaskRequest.from_task(task)], replies, allow_shadows=False)
        (result,) = (await anext(aiter(replies))).results
        if result.HasField("error"):
            raise PlantError(result.error.code, result.error.message)
        return result

    async def _require_machine(
        self, name: str, bundle: str, context: RpcContext
    ) -> pb.MachineStatus:
        status = self._get_status()
        if (machine := _find_machine(status, name, bundle)) is None:
            if active := _find_machine(status, name, ""):
                message = f"the only version of {name} that is active is {active.bundle}"
            else:
                names = ", ".join(machine.name for machine in status.machines)
                message = f"no machine {name[:200]!r}; the plant has {names[:1000]}"
            await context.abort(grpc.StatusCode.NOT_FOUND, message)
        assert machine is not None
        return machine


def _find_machine(status: pb.PlantStatus, name: str, bundle: str) -> pb.MachineStatus | None:
    return next((m for m in status.machines if m.name == name and bundle in ("", m.bundle)), None)


def _build_task(request: oip.ModelInferRequest, remaining_s: float | None) -> pb.Task:
    task_id = f"{time.time_ns():x}{secrets.token_hex(6)}"  # Sorted ids keep the index compact.
    if "task_id" in request.parameters:
        parameter = request.parameters["task_id"]
        task_id = (
            str(parameter.int64_param)
            if parameter.HasField("int64_param")
            else parameter.string_param
        )
    windows, standby = tensors.parse_inputs(request)
    timeout_s = DEFAULT_TIMEOUT_S if remaining_s is None else remaining_s
    return pb.Task(
        id=task_id,
        machine=request.model_name,
        windows=windows,
        standby=standby,
        timeout_s=min(max(timeout_s, 0.001), MAX_TIMEOUT_S),
    )


class _HealthService:
    """Replaces grpc_health's servicer, which has no authorization and needs changes pushed."""

    def __init__(self, get_status: StatusProvider, authorizer: Authorizer) -> None:
        self._get_status, self._authorizer = get_status, authorizer

    async def Check(self, request: Any, context: RpcContext) -> Any:
        status = await self._get_serving_status(request.service, context)
        if status == _HealthResponse.SERVICE_UNKNOWN:
            await context.abort(
                grpc.StatusCode.NOT_FOUND, f"unknown service {request.service[:200]!r}"
            )
        return _HealthResponse(status=status)

    async def List(self, _: object, context: RpcContext) -> Any:
        health = _HealthResponse(status=await self._get_serving_status("", context))
        return health_pb2.HealthListResponse(statuses=dict.fromkeys(_SERVICE_NAMES, health))

    async def Watch(self, request: Any, context: RpcContext) -> AsyncIterator[Any]:
        last_status = None
        while True:
            if (status := await self._get_serving_status(request.service, context)) != last_status:
                last_status = status
                yield _HealthResponse(status=status)
            await asyncio.sleep(_HEALTH_POLL_INTERVAL_S)

    async def _get_serving_status(self, name: str, context: RpcContext) -> Any:
        await self._authorizer.authorize_call(context, *_CALLER_ROLES, PeerRole.AGENT)
        if name not in _SERVICE_NAMES:
            return _HealthResponse.SERVICE_UNKNOWN
        return (
            _HealthResponse.SERVING
            if _is_plant_ready(self._get_status())
            else _HealthResponse.NOT_SERVING
        )
