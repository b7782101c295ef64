"""Converts between the Open Inference Protocol's REST documents and its gRPC messages."""

import math
from typing import Annotated, Any, Literal

import numpy as np
from fastapi.exceptions import RequestValidationError
from open_inference.grpc import protocol as oip
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fognode.wire.errors import PlantError
from fognode.wire.limits import MAX_ID_LENGTH, MAX_TIMEOUT_S
from fognode.wire.tensors import VALUE_DTYPE

_Row = Annotated[list[float | None], Field(fail_fast=True)]
_Matrix = Annotated[list[_Row], Field(fail_fast=True)]
_Text = Annotated[str, Field(max_length=MAX_ID_LENGTH)]


class _Document(BaseModel):
    """Ignores unknown keys, since the protocol's clients send parameters of their own."""

    model_config = ConfigDict(strict=True)


class InputParameters(_Document):
    binary_data_size: int | None = Field(None, ge=0)


class InputTensor(_Document):
    name: _Text = "windows"
    shape: list[Annotated[int, Field(ge=0, lt=1 << 31)]] = Field(max_length=8)
    datatype: Literal["FP16", "FP32", "FP64", "INT16", "INT32", "INT64"]
    data: _Row | _Matrix | Annotated[list[_Matrix], Field(fail_fast=True)] = Field(
        [],
        union_mode="left_to_right",
        description="Flat in row-major order, or nested as `shape`. null is a missing value.",
    )
    parameters: InputParameters | None = None


class OutputParameters(_Document):
    classification: int | None = None


class RequestedOutput(_Document):
    name: _Text
    parameters: OutputParameters | None = None


class InferenceParameters(_Document):
    task_id: _Text | int | None = Field(None, description="A repeated id returns its result.")
    timeout_s: float = Field(30.0, ge=1, le=MAX_TIMEOUT_S)


class InferenceRequest(_Document):
    id: _Text | None = Field(None, description="Only echoed.")
    inputs: list[InputTensor] = Field(min_length=1, max_length=2)
    outputs: list[RequestedOutput] | None = Field(None, max_length=16)
    parameters: InferenceParameters | None = None


def build_request_schema() -> Any:
    """Return the JSON Schema of `InferenceRequest`, with its references inlined."""
    schema = InferenceRequest.model_json_schema(ref_template="{model}")
    definitions = schema.pop("$defs")

    def inline_references(node: Any) -> Any:
        match node:
            case {"$ref": name}:
                return inline_references(definitions[name])
            case dict():
                return {key: inline_references(value) for key, value in node.items()}
            case list():
                return list(map(inline_references, node))
        return node

    return inline_references(schema)


def parse_request(body: bytes, json_length: int | None) -> tuple[oip.ModelInferRequest, float]:
    """Return the message and its timeout. Binary tensors follow the first `json_length` bytes."""
    offset = len(body) if json_length is None else json_length
    try:
        document = InferenceRequest.model_validate_json(body[:offset])
    except ValidationError as error:
        raise RequestValidationError(error.errors(include_input=False)) from None
    parameters = document.parameters or InferenceParameters.model_validate({})
    message = oip.ModelInferRequest(id=document.id)
    if parameters.task_id is not None:
        message.parameters["task_id"].string_param = str(parameters.task_id)
    for output in document.outputs or ():
        entry = message.outputs.add(name=output.name)
        if output.parameters and output.parameters.classification:
            entry.parameters["classification"].bool_param = True  # The gateway rejects it.
    for tensor in document.inputs:
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        if size is None:
            datatype, content = "FP32", _encode_values(tensor)
        else:
            datatype, content = tensor.datatype, body[offset : offset + size]
            offset += size
        message.inputs.add(name=tensor.name, datatype=datatype, shape=tensor.shape)
        message.raw_input_contents.append(content)
    if offset != len(body):
        raise PlantError(
            "bad_task", f"the body has {len(body)} bytes, and its JSON and tensors need {offset}"
        )
    return message, parameters.timeout_s


def _encode_values(tensor: InputTensor) -> bytes:
    try:
        with np.errstate(over="ignore"):
            values = np.array(tensor.data, VALUE_DTYPE)
    except ValueError:
        raise PlantError("wrong_shape", "the nested lists of `data` differ in length") from None
    if values.ndim > 1 and list(values.shape) != tensor.shape:
        raise PlantError(
            "wrong_shape", f"`data` is nested as {list(values.shape)}, not as {tensor.shape}"
        )
    return values.tobytes()


def serialize_response(response: oip.ModelInferResponse) -> dict[str, Any]:
    """Return the document of a response that has raw contents. NaN and infinity become null."""
    return {
        "model_name": response.model_name,
        **({"model_version": response.model_version} if response.model_version else {}),
        "id": response.id,
        "parameters": {
            name: getattr(parameter, parameter.WhichOneof("parameter_choice") or "string_param")
            for name, parameter in sorted(response.parameters.items())
        },
        "outputs": [
            serialize_tensor_metadata(tensor) | {"data": _decode_values(tensor.datatype, content)}
            for tensor, content in zip(response.outputs, response.raw_output_contents, strict=True)
        ],
    }


def serialize_tensor_metadata(tensor: Any) -> dict[str, Any]:
    return {"name": tensor.name, "datatype": tensor.datatype, "shape": list(tensor.shape)}


def _decode_values(datatype: str, content: bytes) -> list[float | None] | list[str]:
    if datatype == "FP32":
        values = np.frombuffer(content, VALUE_DTYPE).tolist()
        return [value if math.isfinite(value) else None for value in values]
    texts, offset = [], 0
    while offset < len(content):  # Each string follows its 4-byte length.
        start = offset + 4
        offset = start + int.from_bytes(content[offset:start], "little")
        texts.append(content[start:offset].decode())
    return texts
