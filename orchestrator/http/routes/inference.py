"""The Open Inference Protocol over REST, forwarded to the gateway's gRPC service."""

import io
import re
from http import HTTPStatus
from typing import Annotated, Any

import grpc
from fastapi import APIRouter, Depends, Header, Path, Request
from fastapi.responses import JSONResponse
from open_inference.grpc import protocol as oip
from open_inference.grpc.service import GRPCInferenceServiceStub

from fognode.wire.errors import PlantError
from fognode.wire.limits import MAX_ID_LENGTH
from fognode.wire.task_client import RPC_TIMEOUT_S
from orchestrator.http import inference_json
from orchestrator.http.access import require_role
from orchestrator.http.concurrency import copy_body, limit_concurrency
from orchestrator.http.context import Plant, PlantContext
from orchestrator.http.errors import ErrorBody
from orchestrator.serving.api_keys import Role

MAX_BODY_BYTES = 16 << 20
_BODY_TIMEOUT_S = 60.0
_TASK_ERROR = re.compile(r"([a-z_]+): (.*)", re.DOTALL)
"""The gateway sends the text of a `PlantError` as the details of the gRPC status."""

router = APIRouter(prefix="/v2", tags=["open inference"])

_Machine = Annotated[str, Path(max_length=MAX_ID_LENGTH)]
_INFER_OPTIONS: dict[str, Any] = {
    # In this order, so that the body is read only for an authorized and admitted request.
    "dependencies": [require_role(Role.CLIENT), limit_concurrency("task")],
    "max_body_size": MAX_BODY_BYTES,
    "openapi_extra": {
        "requestBody": {
            "required": True,
            "content": {"application/json": {"schema": inference_json.build_request_schema()}},
        }
    },
}


async def _read_body(request: Request) -> bytes:
    await copy_body(request, buffer := io.BytesIO(), _BODY_TIMEOUT_S)
    return buffer.getvalue()


async def _get_version(request: Request) -> str:
    return str(request.path_params.get("version", ""))[:MAX_ID_LENGTH]


_Version = Annotated[str, Depends(_get_version)]
"""The bundle digest in the path, or "". Only the routes with no version are in the schema."""


@router.get("")
def get_server_metadata(plant: Plant) -> dict[str, Any]:
    metadata = _call_gateway(plant, "ServerMetadata", oip.ServerMetadataRequest())
    return {"name": metadata.name, "version": metadata.version, "extensions": []}


@router.get("/health/live")
def get_server_liveness(plant: Plant) -> dict[str, bool]:
    return {"live": _call_gateway(plant, "ServerLive", oip.ServerLiveRequest()).live}


@router.get("/health/ready")
def get_server_readiness(plant: Plant) -> JSONResponse:
    """Answer 200 while the history is writable and a node is ready, and otherwise 400."""
    response = _call_gateway(plant, "ServerReady", oip.ServerReadyRequest())
    return _build_readiness_response({"ready": response.ready})


@router.post("/models/{machine:path}/infer", **_INFER_OPTIONS)
@router.post(
    "/models/{machine:path}/versions/{version}/infer", include_in_schema=False, **_INFER_OPTIONS
)
def run_inference(
    plant: Plant,
    machine: _Machine,
    version: _Version,
    body: Annotated[bytes, Depends(_read_body)],
    json_length: Annotated[
        int | None,
        Header(
            alias="Inference-Header-Content-Length",
            ge=0,
            description="With binary inputs, the size of the JSON that precedes them.",
        ),
    ] = None,
) -> JSONResponse:
    """Run one task, which is guarded, retried and recorded. Needs the client role."""
    message, timeout_s = inference_json.parse_request(body, json_length)
    message.model_name, message.model_version = machine, version
    response = _call_gateway(plant, "ModelInfer", message, timeout_s)
    return JSONResponse(inference_json.serialize_response(response))


@router.get("/models/{machine:path}/ready")
@router.get("/models/{machine:path}/versions/{version}/ready", include_in_schema=False)
def get_model_readiness(plant: Plant, machine: _Machine, version: _Version) -> JSONResponse:
    """Answer 200 if the machine exists and the server is ready, and otherwise 400."""
    request = oip.ModelReadyRequest(name=machine, version=version)
    response = _call_gateway(plant, "ModelReady", request)
    return _build_readiness_response({"name": machine, "ready": response.ready})


@router.get("/models/{machine:path}")
@router.get("/models/{machine:path}/versions/{version}", include_in_schema=False)
def get_model_metadata(plant: Plant, machine: _Machine, version: _Version) -> dict[str, Any]:
    """Return the machine's tensors, channels and classes."""
    request = oip.ModelMetadataRequest(name=machine, version=version)
    metadata = _call_gateway(plant, "ModelMetadata", request)
    return {
        "name": metadata.name,
        "versions": list(metadata.versions),
        "platform": metadata.platform,
        "inputs": list(map(inference_json.serialize_tensor_metadata, metadata.inputs)),
        "outputs": list(map(inference_json.serialize_tensor_metadata, metadata.outputs)),
        "properties": dict(metadata.properties),
    }


def _call_gateway(
    plant: PlantContext, method: str, request: object, timeout_s: float = RPC_TIMEOUT_S
) -> Any:
    """Return the response of the gRPC `method`, or raise `PlantError` with the gateway's code."""
    stub = GRPCInferenceServiceStub(plant.client.channel)  # type: ignore[no-untyped-call]
    try:
        return getattr(stub, method)(request, timeout=timeout_s)
    except grpc.RpcError as error:
        details = str(error.details())
        match error.code():
            case grpc.StatusCode.DEADLINE_EXCEEDED:
                raise PlantError("timed_out", f"no result within {timeout_s:g} s") from None
            case grpc.StatusCode.NOT_FOUND:
                message = details.removeprefix("unknown_machine: ")
                raise PlantError("unknown_machine", message) from None
        if failure := _TASK_ERROR.fullmatch(details):
            raise PlantError(*failure.groups()) from None
        raise PlantError("unreachable", f"the gateway is unreachable: {details}") from None


def _build_readiness_response(document: dict[str, Any]) -> JSONResponse:
    """The protocol reports "not ready" with a 4xx status."""
    if document["ready"]:
        return JSONResponse(document)
    error = ErrorBody(error="the plant is not ready, or has no such model", code="not_ready")
    return JSONResponse(document | error.model_dump(), HTTPStatus.BAD_REQUEST)
