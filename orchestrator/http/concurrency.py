"""Bounds the requests that hold much memory, or a worker thread for long.

Together the limits stay below the 40 threads of the pool, so that status and logins always get one.
"""

import asyncio
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import IO, Any

from fastapi import Depends, HTTPException, Request
from starlette.requests import ClientDisconnect

from fognode.wire.errors import PlantError

MAX_CONCURRENT_REQUESTS = {"task": 16, "query": 4, "export": 4, "rollout": 2}
QUEUE_TIMEOUT_S = 10.0


def create_semaphores() -> dict[str, asyncio.Semaphore]:
    return {group: asyncio.Semaphore(limit) for group, limit in MAX_CONCURRENT_REQUESTS.items()}


def limit_concurrency(group: str) -> Any:
    """Return a dependency that holds the semaphore of `group` until the response has been sent."""

    async def hold_semaphore(request: Request) -> AsyncIterator[None]:
        semaphore: asyncio.Semaphore = request.app.state.semaphores[group]
        try:
            await asyncio.wait_for(semaphore.acquire(), QUEUE_TIMEOUT_S)
        except TimeoutError:
            raise PlantError(
                "rate_limited",
                f"{MAX_CONCURRENT_REQUESTS[group]} {group} requests are in progress, which is the "
                "limit: retry later",
            ) from None
        try:
            yield
        finally:
            semaphore.release()

    return Depends(hold_semaphore)


async def copy_body(request: Request, file: IO[bytes], timeout_s: float) -> None:
    """Write the request's body to `file`. `timeout_s` bounds the whole transfer."""
    try:
        async with asyncio.timeout(timeout_s):
            async for chunk in request.stream():
                file.write(chunk)
    except TimeoutError, ClientDisconnect:
        raise HTTPException(
            HTTPStatus.REQUEST_TIMEOUT, f"the body did not arrive within {timeout_s:g} s"
        ) from None
