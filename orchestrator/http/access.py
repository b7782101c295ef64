"""Authenticates each request before it is routed, and checks roles.

`AccessMiddleware` denies by default: a route needs a key unless its path is public, so a new route
cannot be left open by mistake. A route that needs more than the viewer role declares a `Client` or
an `Operator` parameter.
"""

import asyncio
import contextlib
import time
from collections.abc import Collection
from http import HTTPStatus
from typing import Annotated, Any, NoReturn
from urllib.parse import urlencode

import limits
from fastapi import Depends, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse, Response
from fastapi.security import HTTPBearer
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fognode.wire.errors import PlantError
from orchestrator.http.errors import build_error_response
from orchestrator.serving.api_keys import ApiKey, ApiKeyStore, Role

SESSION_COOKIE = "fogward_session"
LOGIN_PATH = "/login"
REQUEST_RATE = limits.parse("200/second")
"""For each key and, on public paths, for each client address."""
FAILURE_RATE = limits.parse("120/minute")
"""Failed authentications for each client address. A valid key is accepted regardless."""
BODY_STALL_TIMEOUT_S = 60.0

_PUBLIC_PATHS = frozenset({LOGIN_PATH, "/healthz"})
_ASSETS_PREFIX = "/assets/"
_SAFE_METHODS = frozenset({"GET", "HEAD"})
_DEFAULT_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data: blob:; object-src 'none'; base-uri 'none'; form-action 'self'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_bearer_scheme = HTTPBearer(auto_error=False, description="A key from `fogward api-key create`.")


class _KeyRevokedError(Exception):
    """Aborts a streamed response."""


class AccessMiddleware:
    """Checks the `Host` header, the key and the rate, and sets each response's security headers."""

    def __init__(
        self, app: ASGIApp, key_store: ApiKeyStore, allowed_hosts: Collection[str]
    ) -> None:
        self._app, self._key_store, self._allowed_hosts = app, key_store, allowed_hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope)
        key: ApiKey | None = None

        async def send_checked(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _DEFAULT_HEADERS.items():
                    headers.setdefault(name, value)
            elif key and message.get("more_body") and not await self._find_key(request):
                raise _KeyRevokedError
            await send(message)

        try:
            key = request.state.api_key = await self._admit_request(request)
        except PlantError as error:
            response = await _build_rejection(request, error)
            return await response(scope, receive, send_checked)
        if request.method not in _SAFE_METHODS:
            receive = self._guard_body(request, receive)
        with contextlib.suppress(_KeyRevokedError):
            await self._app(scope, receive, send_checked)
        return None

    def _guard_body(self, request: Request, receive: Receive) -> Receive:
        """Wrap `receive`, so that a slow body outlasts neither its timeout nor a revocation."""
        has_more_body = True

        async def receive_checked() -> Message:
            nonlocal has_more_body
            if not has_more_body:
                return await receive()
            try:
                message = await asyncio.wait_for(receive(), BODY_STALL_TIMEOUT_S)
            except TimeoutError:
                raise HTTPException(
                    HTTPStatus.REQUEST_TIMEOUT, f"the body stalled for {BODY_STALL_TIMEOUT_S:g} s"
                ) from None
            has_more_body = message.get("more_body", False)
            if request.state.api_key and not has_more_body and not await self._find_key(request):
                raise HTTPException(HTTPStatus.UNAUTHORIZED, "the API key has been revoked")
            return message

        return receive_checked

    async def _admit_request(self, request: Request) -> ApiKey | None:
        """Return the caller's key, or None on a public path. Raises `PlantError` to reject."""
        host = request.headers.get("host", "").lower()
        name, _, port = host.rpartition(":")
        if (name if port.isdigit() else host) not in self._allowed_hosts:
            raise PlantError(
                "bad_host", f"the host {host!r} is not allowed: add its name to `http.hosts`"
            )
        path = request.scope["path"]
        if path in _PUBLIC_PATHS or path.startswith(_ASSETS_PREFIX):
            _check_rate(request, REQUEST_RATE, "address", _get_client_address(request))
            return None
        key = await self._find_key(request)
        if key is None:
            reject_credentials(request)
        _check_rate(request, REQUEST_RATE, "key", key.digest)
        if request.method not in _SAFE_METHODS and "authorization" not in request.headers:
            check_same_origin(request)
        return key

    async def _find_key(self, request: Request) -> ApiKey | None:
        if "authorization" in request.headers:
            bearer = await _bearer_scheme(request)
            secret = bearer.credentials if bearer else ""
            return await run_in_threadpool(self._key_store.find_key, secret)
        session_token = request.cookies.get(SESSION_COOKIE, "")
        return await run_in_threadpool(self._key_store.find_session_key, session_token, time.time())


def create_rate_limiter() -> limits.strategies.RateLimiter:
    return limits.strategies.FixedWindowRateLimiter(limits.storage.MemoryStorage())


def reject_credentials(request: Request) -> NoReturn:
    """Count a failed authentication. The error does not tell a revoked key from an unknown one."""
    _check_rate(request, FAILURE_RATE, "address", _get_client_address(request))
    raise PlantError(
        "unauthenticated",
        "the API key is missing, unknown or revoked: send `Authorization: Bearer KEY`, with a key "
        "from `fogward api-key create`",
    )


def check_same_origin(request: Request) -> None:
    """Reject cross-site request forgery: a browser sets `Origin`, and a page cannot alter it.

    SameSite alone would admit a page on another port of this host, or on a sibling domain.
    """
    origin_host = request.headers.get("origin", "").partition("://")[2]
    if origin_host.lower() != request.headers["host"].lower():
        raise PlantError(
            "forbidden",
            "the `Origin` header must match `Host` when a login cookie is used: "
            "from a program, send `Authorization: Bearer KEY` instead",
        )


def accepts_html(request: Request) -> bool:
    return "text/html" in request.headers.get("accept", "")


def _check_rate(request: Request, rate: limits.RateLimitItem, *identifiers: str) -> None:
    if not request.app.state.rate_limiter.hit(rate, *identifiers):
        raise PlantError("rate_limited", f"too many requests: the limit is {rate}")


def _get_client_address(request: Request) -> str:
    return request.client.host if request.client else ""


async def _build_rejection(request: Request, error: PlantError) -> Response:
    is_navigation = request.method == "GET" and accepts_html(request)
    if error.code == "unauthenticated" and is_navigation:
        target = request.scope["raw_path"] + b"?" + request.scope["query_string"]
        query = urlencode({"next": target.removesuffix(b"?")})
        return RedirectResponse(f"{LOGIN_PATH}?{query}", HTTPStatus.SEE_OTHER)
    return await build_error_response(request, error)


def require_role(role: Role) -> Any:
    """Return a dependency that yields the caller's key if its role includes `role`."""

    async def get_key(request: Request, _: Annotated[object, Depends(_bearer_scheme)]) -> ApiKey:
        key: ApiKey = request.state.api_key
        if not key.role.includes(role):
            raise PlantError(
                "forbidden", f"this needs the {role} role, and {key.name!r} has the {key.role} role"
            )
        return key

    return Depends(get_key)


Viewer = Annotated[ApiKey, require_role(Role.VIEWER)]
Client = Annotated[ApiKey, require_role(Role.CLIENT)]
Operator = Annotated[ApiKey, require_role(Role.OPERATOR)]
