"""Closes a connection that sends no request, which uvicorn would keep open forever."""

import asyncio
from typing import override

from uvicorn.protocols.http.h11_impl import H11Protocol

IDLE_TIMEOUT_S = 10


class IdleTimeoutProtocol(H11Protocol):
    """Based on h11, which unlike httptools bounds the size of the headers."""

    @override
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._schedule_idle_check()

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        self._idle_timer.cancel()
        super().connection_lost(exc)

    def _schedule_idle_check(self) -> None:
        last_cycle = self.cycle
        was_idle = last_cycle is None or last_cycle.response_complete

        def close_if_idle() -> None:
            if was_idle and self.cycle is last_cycle:
                self.transport.close()
            else:
                self._schedule_idle_check()

        self._idle_timer = self.loop.call_later(IDLE_TIMEOUT_S, close_if_idle)
