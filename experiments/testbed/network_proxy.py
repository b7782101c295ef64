"""A traffic-shaping TCP proxy for each agent's link, so that link hazards do not need root.

Like a physical link, it has one rate and one queue in each direction, shared by all connections.
Bulk transfers therefore delay the agent's stream by queueing ahead of it.
"""

import asyncio
import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from typing import NoReturn

RATE_BYTES_PER_S = 12.5e6
"""100 Mbit/s, the Ethernet of a Raspberry Pi 3."""
_READ_BYTES = 128 << 10
_MAX_QUEUED_READS = 64
"""The limit on queued reads per connection. It models the TCP window."""
_BURST_S = 0.01

_Packet = tuple[asyncio.StreamWriter, bytes, asyncio.Semaphore, float]


class LinkDirection:
    """One direction of a link. Any thread may set the first three attributes."""

    def __init__(self) -> None:
        self.bytes_per_s = RATE_BYTES_PER_S
        self.delay_s = 0.0
        self.blackholed_until = 0.0
        self.queued_bytes = 0
        self.transit_s = 0.0
        """The time that the last forwarded packet spent in the queue."""
        self._last_progress_at = time.monotonic()
        self._queue: asyncio.Queue[_Packet] = asyncio.Queue()

    @property
    def stalled_s(self) -> float:
        """The time for which bytes have been queued with none forwarded."""
        return time.monotonic() - self._last_progress_at if self.queued_bytes else 0.0

    async def forward_packets(self) -> NoReturn:
        free_at = 0.0
        while True:
            writer, data, window, queued_at = await self._queue.get()
            free_at = max(free_at, time.monotonic() - _BURST_S)
            # Poll, because `blackholed_until` and `bytes_per_s` may change meanwhile.
            while not writer.is_closing():
                free_at = max(free_at, queued_at + self.delay_s)
                due_at = max(free_at + len(data) / self.bytes_per_s, self.blackholed_until)
                if (wait_s := due_at - time.monotonic()) <= 0:
                    free_at = due_at
                    break
                await asyncio.sleep(min(wait_s, _BURST_S))
            self.queued_bytes -= len(data)
            self._last_progress_at = time.monotonic()
            if not data:
                writer.close()
            elif not writer.is_closing():
                writer.write(data)
                self.transit_s = self._last_progress_at - queued_at
            window.release()

    async def enqueue_stream(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Queue the data from `reader` for `writer`. EOF is queued too, as an empty packet."""
        window = asyncio.Semaphore(_MAX_QUEUED_READS)
        with contextlib.suppress(OSError):
            while data := await reader.read(_READ_BYTES):
                await window.acquire()
                now = time.monotonic()
                if not self.queued_bytes:
                    self._last_progress_at = now
                self.queued_bytes += len(data)
                self._queue.put_nowait((writer, data, window, now))
                await writer.drain()
        self._queue.put_nowait((writer, b"", window, time.monotonic()))
        with contextlib.suppress(OSError):
            await writer.wait_closed()


class ShapingProxy:
    def __init__(self, gateway_address: str) -> None:
        self.address = ""
        self.uplink, self.downlink = LinkDirection(), LinkDirection()
        """From the agent to the gateway, and from the gateway to the agent."""
        self.connections: set[tuple[asyncio.StreamWriter, asyncio.StreamWriter]] = set()
        self._gateway_address = gateway_address.rpartition(":")[::2]

    @property
    def queued_bytes(self) -> int:
        return self.uplink.queued_bytes + self.downlink.queued_bytes

    @property
    def stalled_s(self) -> float:
        return max(self.uplink.stalled_s, self.downlink.stalled_s)

    def blackhole_traffic(self, lease_s: float) -> None:
        """Forward nothing for `lease_s`, without closing any connection. 0 restores the link."""
        self.uplink.blackholed_until = self.downlink.blackholed_until = time.monotonic() + lease_s

    def reset_connections(self) -> None:
        """Abort every connection and drop its queued bytes, as a router restart does."""
        for writers in list(self.connections):
            for writer in writers:
                self._loop.call_soon_threadsafe(writer.transport.abort)

    async def start_server(self) -> None:
        self._loop = asyncio.get_running_loop()
        server = await asyncio.start_server(self._proxy_connection, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        coroutines = (
            server.serve_forever(),
            self.uplink.forward_packets(),
            self.downlink.forward_packets(),
        )
        self._tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]

    async def _proxy_connection(
        self, agent_reader: asyncio.StreamReader, agent_writer: asyncio.StreamWriter
    ) -> None:
        with contextlib.closing(agent_writer), contextlib.suppress(OSError, asyncio.CancelledError):
            gateway_reader, gateway_writer = await asyncio.open_connection(*self._gateway_address)
            self.connections.add((agent_writer, gateway_writer))
            try:
                await asyncio.gather(
                    self.uplink.enqueue_stream(agent_reader, gateway_writer),
                    self.downlink.enqueue_stream(gateway_reader, agent_writer),
                )
            finally:
                self.connections.remove((agent_writer, gateway_writer))
                gateway_writer.close()


@contextlib.contextmanager
def run_shaping_proxies(
    gateway_address: str, nodes: Sequence[str]
) -> Iterator[dict[str, ShapingProxy]]:
    """Yield a proxy to `gateway_address` for each of `nodes`. They share one background thread."""
    proxies = {node: ShapingProxy(gateway_address) for node in nodes}
    stop_event = asyncio.Event()
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        for proxy in proxies.values():
            runner.run(proxy.start_server())
        loop = runner.get_loop()
        thread = threading.Thread(
            target=loop.run_until_complete, args=(stop_event.wait(),), daemon=True
        )
        thread.start()
        try:
            yield proxies
        finally:
            loop.call_soon_threadsafe(stop_event.set)
            thread.join()
