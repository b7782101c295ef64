"""Link congestion: bulk transfers between the agent and its gateway saturate their link."""

import contextlib
import os
import queue
import threading

import grpc

from fognode.wire.gateway_connection import GatewayConnection
from fognode.wire.limits import CHUNK_BYTES
from fognode.wire.v1 import fogward_pb2 as pb
from fognode.wire.v1.fogward_pb2_grpc import GatewayStub

_FLOW_COUNT = 8
_CHUNKS_IN_FLIGHT = 12
"""Per flow. It bounds the data that is still queued on the link when the lease ends."""


class LinkCongestion:
    def __init__(self, connection: GatewayConnection) -> None:
        self._connection = connection
        self._channels: list[grpc.Channel] = []

    def renew(self, lease_s: float) -> None:
        """Cancel any bulk transfers, and saturate the link for `lease_s`. Does not block."""
        for channel in self._channels:
            channel.close()
        self._channels = [
            self._connection.open_channel() for _ in range(_FLOW_COUNT if lease_s else 0)
        ]
        for channel in self._channels:
            threading.Thread(target=_run_transfer, args=(channel, lease_s), daemon=True).start()


def _run_transfer(channel: grpc.Channel, lease_s: float) -> None:
    """Resend each chunk as soon as the gateway echoes it, for `lease_s`."""
    chunks: queue.SimpleQueue[pb.Chunk | None] = queue.SimpleQueue()
    for _ in range(_CHUNKS_IN_FLIGHT):
        chunks.put(pb.Chunk(data=os.urandom(CHUNK_BYTES)))
    # A closed channel raises ValueError.
    with channel, contextlib.suppress(grpc.RpcError, ValueError):
        for echo in GatewayStub(channel).Bulk(iter(chunks.get, None), timeout=lease_s):
            chunks.put(echo)
    chunks.put(None)
