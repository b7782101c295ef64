"""Exchanges an API key for a session cookie, so that a browser never stores the key."""

import re
import time
from http import HTTPStatus
from typing import Annotated
from urllib.parse import urlencode

from fastapi import APIRouter, Form, Request
from fastapi.responses import RedirectResponse

from fognode.wire.errors import PlantError
from orchestrator.http import access
from orchestrator.http.context import Plant
from orchestrator.serving.api_keys import SESSION_LIFETIME_S

router = APIRouter(include_in_schema=False, max_body_size=8 << 10)

_LOCAL_PATH = re.compile(r"/(?![/\\])[!-~]*")
"""A browser reads a leading `//` or `/\\` as another host, and ignores tabs and newlines."""


@router.post(access.LOGIN_PATH)
def create_session(
    request: Request,
    plant: Plant,
    secret: Annotated[str, Form(alias="key")] = "",
    next_path: Annotated[str, Form(alias="next")] = "/",
) -> RedirectResponse:
    if "origin" in request.headers:
        access.check_same_origin(request)
    next_path = next_path if _LOCAL_PATH.fullmatch(next_path) else "/"
    try:
        key = plant.key_store.find_key(secret.strip()) or access.reject_credentials(request)
    except PlantError as error:
        if not access.accepts_html(request):
            raise
        query = urlencode({"error": error.code, "next": next_path})
        return RedirectResponse(f"{access.LOGIN_PATH}?{query}", HTTPStatus.SEE_OTHER)
    response = RedirectResponse(next_path, HTTPStatus.SEE_OTHER)
    response.set_cookie(
        access.SESSION_COOKIE,
        plant.key_store.create_session(key, time.time()),
        max_age=SESSION_LIFETIME_S,
        # Behind a proxy that terminates TLS, only `Origin` has the browser's scheme.
        secure=request.headers.get("origin", request.scope["scheme"]).startswith("https"),
        httponly=True,
        samesite="lax",
    )
    return response


@router.post("/logout")
def delete_session(request: Request, plant: Plant) -> RedirectResponse:
    plant.key_store.delete_session(request.cookies.get(access.SESSION_COOKIE, ""))
    response = RedirectResponse(access.LOGIN_PATH, HTTPStatus.SEE_OTHER)
    response.delete_cookie(access.SESSION_COOKIE, httponly=True)
    return response
