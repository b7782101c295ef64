"""The gateway's state for one node's stream. A node that reconnects gets a new instance."""

from collections.abc import Collection
from dataclasses import dataclass, field

from fognode.wire.framing import NodeCommandFrame
from fognode.wire.outbox import AsyncOutbox
from fognode.wire.v1 import fogward_pb2 as pb
from pipelines.kinds import Mode

RELOAD_INTERVAL_S = 10.0


@dataclass(eq=False)
class NodeConnection:
    node: str
    allows_chaos: bool
    hazard_modes: Collection[str] = tuple(Mode)
    """The modes that the node declares that it can apply. An agent of 0.1.0 declares none."""
    uptime_s: float | None = None
    """The age of the node's process when it connected. None if it cannot restart itself."""
    outbox: AsyncOutbox[NodeCommandFrame] = field(default_factory=AsyncOutbox)
    loaded_digests: set[str] = field(default_factory=set)
    """The required bundles that have passed their probe on this stream, even if since evicted."""
    requested_digests: set[str] = field(default_factory=set)
    """The bundles of the `request_load` calls that have no outcome yet."""
    cached_digest_prefixes: Collection[str] = ()
    """The bundles that the node had on its disk when it connected."""
    load_errors: dict[str, str] = field(default_factory=dict)
    """Why each bundle failed to load, by digest."""
    assignment: pb.Assignment | None = None
    runtime_metrics: list[float] = field(default_factory=list)
    reload_requested_at: dict[str, float] = field(default_factory=dict)

    def request_reload(self, digest: str, now: float) -> None:
        """Ask the node to reload the bundle `digest`, unless it was asked recently."""
        self.reload_requested_at = {
            each: at
            for each, at in self.reload_requested_at.items()
            if now - at < RELOAD_INTERVAL_S
        }
        if digest not in self.reload_requested_at:
            self.reload_requested_at[digest] = now
            self.send_commands(pb.NodeCommands(reload=[digest]))

    def request_load(self, digest: str) -> None:
        """Ask the node to load and probe the bundle `digest`, discarding any earlier outcome."""
        self.load_errors.pop(digest, None)
        self.loaded_digests.discard(digest)
        self.requested_digests.add(digest)
        self.send_commands(pb.NodeCommands(load=[digest]))

    def send_commands(self, message: pb.NodeCommands) -> None:
        self.outbox.put(NodeCommandFrame(message))
