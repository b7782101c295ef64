"""Link latency and loss, applied to the messages that the agent sends on its own stream.

Delaying one direction adds the same time to every round trip, and lets the command that ends the
hazard arrive at once. Messages are pipelined and stay in order.
"""

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from fognode.hazards.lease import Lease
from fognode.wire.v1 import fogward_pb2 as pb

RETRANSMISSION_TIMEOUT_S = 0.2
"""Linux's minimum. As in TCP, it doubles each time that the same message is lost."""
MAX_RETRANSMISSIONS = 4
MAX_BUFFER_BYTES = 8 << 20
_MESSAGE_OVERHEAD_BYTES = 1024
_POLL_INTERVAL_S = 0.05


def sample_retransmission_delay_s(loss_rate: float, rng: np.random.Generator) -> float:
    """Return the delay of a message whose every transmission is lost with `loss_rate`."""
    loss_count = min(int(rng.geometric(1 - loss_rate)) - 1, MAX_RETRANSMISSIONS)
    return RETRANSMISSION_TIMEOUT_S * ((1 << loss_count) - 1)


class LinkImpairment:
    def __init__(self, rng: np.random.Generator) -> None:
        self.latency, self.loss = Lease(), Lease()
        self._rng = rng

    def is_active(self) -> bool:
        return bool(self.latency.get_strength() or self.loss.get_strength())

    def sample_delay_s(self) -> float:
        loss_delay_s = sample_retransmission_delay_s(self.loss.get_strength(), self._rng)
        return self.latency.get_strength() + loss_delay_s

    def delay_messages(self, messages: Iterable[pb.NodeEvents]) -> Iterator[pb.NodeEvents]:
        """Yield `messages` in order, each after its delay. Without a lease, no thread is used."""
        source = iter(messages)
        for message in source:
            if self.is_active():
                yield from _DelayBuffer(self, source, message)
            else:
                yield message


class _DelayBuffer:
    """Reads ahead from `source` on a thread, until it ends or the impairment does."""

    def __init__(
        self, impairment: LinkImpairment, source: Iterator[pb.NodeEvents], first: pb.NodeEvents
    ) -> None:
        self._impairment = impairment
        self._entries: deque[tuple[pb.NodeEvents, int, float]] = deque()
        """Each message, its size in bytes, and the time at which it is due."""
        self._size_bytes, self._is_reading = 0, True
        self._changed = threading.Condition()
        self._append_message(first)
        threading.Thread(target=self._read_ahead, args=(source,), daemon=True).start()

    def __iter__(self) -> Iterator[pb.NodeEvents]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._entries or not self._is_reading)
                if not self._entries:
                    return
                message, size_bytes, due_at = self._entries.popleft()
                self._size_bytes -= size_bytes
                self._changed.notify_all()
            while self._impairment.is_active() and (wait_s := due_at - time.monotonic()) > 0:
                time.sleep(min(wait_s, _POLL_INTERVAL_S))
            yield message

    def _append_message(self, message: pb.NodeEvents) -> None:
        size_bytes = message.ByteSize() + _MESSAGE_OVERHEAD_BYTES
        due_at = time.monotonic() + self._impairment.sample_delay_s()
        with self._changed:
            self._entries.append((message, size_bytes, due_at))
            self._size_bytes += size_bytes
            self._changed.notify_all()

    def _read_ahead(self, source: Iterator[pb.NodeEvents]) -> None:
        try:
            for message in source:
                self._append_message(message)
                with self._changed:
                    while self._size_bytes >= MAX_BUFFER_BYTES and self._impairment.is_active():
                        self._changed.wait(_POLL_INTERVAL_S)
                if not self._impairment.is_active():
                    return
        finally:
            with self._changed:
                self._is_reading = False
                self._changed.notify_all()
