"""Runs many simulated agents in one process, until its standard input closes.

Each has its own key and stream, and uses the real protocol. They share one executor, so their
predictions are real and cost as much as an agent's.
"""

import asyncio
import datetime as dt
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from fognode.bundle_cache import BundleCache
from fognode.executor import InferenceExecutor
from fognode.hazards.active_hazards import ActiveHazards
from fognode.parent_watchdog import exit_when_stdin_closes
from fognode.telemetry.sampler import TelemetrySampler
from fognode.wire.framing import NodeCommandFrame, create_attach_stub
from fognode.wire.identity import PeerIdentity
from fognode.wire.outbox import AsyncOutbox
from fognode.wire.state_directory import PeerRole, get_address_path
from fognode.wire.transport import CHANNEL_OPTIONS, create_channel_credentials
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.serving.bundle_archive import get_archive_path
from orchestrator.serving.peer_registry import PeerRegistry


async def _run_simulated_agent(
    address: str, identity: PeerIdentity, executor: InferenceExecutor, pool: ThreadPoolExecutor
) -> None:
    outbox: AsyncOutbox[pb.NodeEvents] = AsyncOutbox()
    loop = asyncio.get_running_loop()

    def execute_commands(frame: NodeCommandFrame) -> None:
        for reply in (*executor.sync_bundles(frame.message), *executor.run_commands(frame)):
            loop.call_soon_threadsafe(outbox.put, reply)

    async with grpc.aio.secure_channel(
        address, create_channel_credentials(identity), CHANNEL_OPTIONS
    ) as channel:
        async for frame in create_attach_stub(channel)(aiter(outbox), wait_for_ready=True):
            commands = frame.message
            if commands.pings:
                outbox.put(pb.NodeEvents(pongs=[pb.Pong(ping=commands.pings[-1])]))
            if commands.inference_requests or commands.load or commands.probes:
                pool.submit(execute_commands, frame)


async def main(state_directory: Path, agent_names: list[str]) -> None:
    exit_when_stdin_closes()
    with PeerRegistry(state_directory) as registry:
        identities = [
            registry.issue_identity(PeerRole.AGENT, name, dt.datetime.now(dt.UTC))
            for name in agent_names
        ]
    with TelemetrySampler() as telemetry, ThreadPoolExecutor(1) as pool:
        cache_directory = Path(tempfile.mkdtemp(dir=state_directory))
        cache = BundleCache(
            cache_directory, lambda digest: get_archive_path(state_directory, digest).read_bytes()
        )
        executor = InferenceExecutor(cache, telemetry, ActiveHazards())
        address = get_address_path(state_directory).read_text()
        await asyncio.gather(
            *(_run_simulated_agent(address, identity, executor, pool) for identity in identities)
        )


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), sys.argv[2:]))
