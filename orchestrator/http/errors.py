"""Maps domain errors to HTTP responses, whose body is always an `ErrorBody`."""

import sqlite3
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from fognode.wire.errors import PlantError
from pipelines.errors import InputError

HANDLED_ERRORS = (
    PlantError,
    InputError,
    RequestValidationError,
    HTTPException,
    sqlite3.OperationalError,
    OSError,
)

_MAX_MESSAGE_LENGTH = 2_000
_CODES_BY_STATUS = {
    HTTPStatus.UNAUTHORIZED: "unauthenticated",
    HTTPStatus.FORBIDDEN: "forbidden",
    HTTPStatus.NOT_FOUND: "unknown_alarm unknown_channel unknown_machine unknown_node unknown_task",
    HTTPStatus.CONFLICT: "alarm_closed held_back id_reused no_previous_bundle rolled_back",
    HTTPStatus.CONTENT_TOO_LARGE: "too_large",
    HTTPStatus.TOO_MANY_REQUESTS: "queue_full rate_limited",
    HTTPStatus.SERVICE_UNAVAILABLE: "attempts_exhausted closed history_unwritable input_lost "
    "node_error node_lost unreachable",
    HTTPStatus.GATEWAY_TIMEOUT: "timed_out",
}
"""Values of `PlantError.code`. Any other is a bad request."""
_STATUS_BY_CODE = {
    code: status for status, codes in _CODES_BY_STATUS.items() for code in codes.split()
}
_HEADERS_BY_STATUS: dict[int, Mapping[str, str]] = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"},
}


class ErrorBody(BaseModel):
    error: str = Field(description="The cause, and how to fix it.")
    code: str = Field(description="A stable identifier of the cause, such as `unknown_machine`.")


ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorBody, "description": "The request was rejected."},
    "5XX": {"model": ErrorBody, "description": "The plant cannot answer now."},
}


def describe_error(error: Exception) -> tuple[int, ErrorBody]:
    """Return the HTTP status and the body for `error`, which is one of `HANDLED_ERRORS`."""
    status: int
    match error:
        case PlantError(code=code, message=message):
            status = _STATUS_BY_CODE.get(code, HTTPStatus.BAD_REQUEST)
        case HTTPException(status_code=status, detail=message):
            code = HTTPStatus(status).name.lower()
        case RequestValidationError():
            status, code = HTTPStatus.UNPROCESSABLE_CONTENT, "bad_input"
            message = "; ".join(
                f"{'.'.join(map(str, detail['loc'])) or 'body'}: {detail['msg']}"
                for detail in error.errors()[:5]
            )
        case InputError():
            status, code, message = HTTPStatus.BAD_REQUEST, "bad_input", str(error)
        case _:
            status, code = HTTPStatus.SERVICE_UNAVAILABLE, "storage_error"
            message = f"the plant's storage is unavailable: {error}"
    # A message may quote the request, and JSON input can hold lone surrogates.
    message = message[:_MAX_MESSAGE_LENGTH].encode(errors="backslashreplace").decode()
    return status, ErrorBody(error=message, code=code)


async def build_error_response(_: Request, error: Exception) -> JSONResponse:
    status, body = describe_error(error)
    headers = error.headers if isinstance(error, HTTPException) else _HEADERS_BY_STATUS.get(status)
    return JSONResponse(body.model_dump(), status, headers)
