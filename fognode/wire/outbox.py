"""Send queues that merge all waiting messages into one, with no timer.

A single message is sent immediately, and a busy stream amortizes gRPC's per-message cost. An outbox
has no bound: it holds only what its owner has admitted, so the owner's limits apply.
"""

import asyncio
import queue
from collections import deque
from collections.abc import AsyncIterator, Iterator
from typing import Any, Protocol

from fognode.wire.limits import COALESCE_BYTES


class _Mergeable(Protocol):
    def MergeFrom(self, other: Any, /) -> None: ...


_OVERHEAD_BYTES = 256


class ThreadOutbox[M: _Mergeable]:
    """Any thread may call `put`. One thread iterates."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[M | None, int]] = queue.SimpleQueue()
        self._closed = False

    def put(self, message: M, payload_bytes: int = 0) -> None:
        """Enqueue `message` and take ownership of it: later messages may be merged into it."""
        if not self._closed:
            self._queue.put((message, payload_bytes + _OVERHEAD_BYTES))

    def close(self) -> None:
        """End the iteration, and drop the queued messages."""
        self._closed = True
        self._queue.put((None, 0))

    def __iter__(self) -> Iterator[M]:
        while True:
            merged, total_bytes = self._queue.get()
            while merged is not None and total_bytes < COALESCE_BYTES and not self._queue.empty():
                message, size_bytes = self._queue.get()
                if message is not None:
                    merged.MergeFrom(message)
                total_bytes += size_bytes
            if merged is None or self._closed:
                return
            yield merged


class AsyncOutbox[M: _Mergeable]:
    """Confined to one event loop, so that a queued message can be extended in place."""

    def __init__(self) -> None:
        self._messages: deque[M] = deque()
        self._sizes: deque[int] = deque()
        self._not_empty, self._closed = asyncio.Event(), False

    @property
    def size_bytes(self) -> int:
        return sum(self._sizes)

    def put(self, message: M, payload_bytes: int = 0) -> None:
        self.reserve_message(type(message), payload_bytes).MergeFrom(message)

    def reserve_message(self, message_type: type[M], payload_bytes: int) -> M:
        """Return a queued message, to extend by `payload_bytes` before the next `await`."""
        if self._closed:
            return message_type()
        if not self._sizes or self._sizes[-1] >= COALESCE_BYTES:
            self._messages.append(message_type())
            self._sizes.append(0)
            self._not_empty.set()
        self._sizes[-1] += payload_bytes + _OVERHEAD_BYTES
        return self._messages[-1]

    def close(self) -> None:
        """End the iteration, and drop the queued messages."""
        self._closed = True
        self._not_empty.set()

    async def __aiter__(self) -> AsyncIterator[M]:
        while not self._closed:
            if self._messages:
                self._sizes.popleft()
                yield self._messages.popleft()
            else:
                self._not_empty.clear()
                await self._not_empty.wait()
