"""The cloud node: a Ray actor that runs the same `InferenceExecutor` as the agents."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from fognode.bundle_cache import BundleCache
from fognode.executor import InferenceExecutor
from fognode.hazards.active_hazards import ActiveHazards
from fognode.telemetry.sampler import TelemetrySampler
from fognode.wire.framing import NodeCommandFrame
from orchestrator.serving.ray_runtime import ray


class CloudNodeActor:
    def __init__(self, plant_key: str) -> None:
        """`plant_key` separates the bundle caches of plants that share a Ray node."""
        self._attached = False
        self._archives: dict[str, bytes] = {}
        # One directory per plant inside Ray's session directory, so restarts reuse it.
        context = ray.get_runtime_context()
        name = f"fogward-{hashlib.sha256(plant_key.encode()).hexdigest()[:16]}"
        cache_directory = Path(context.get_temp_dir(), context.get_session_name(), name)
        cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        cache = BundleCache(cache_directory, self._archives.__getitem__)
        self._hazards = ActiveHazards()
        telemetry = TelemetrySampler().__enter__()
        self._executor = InferenceExecutor(cache, telemetry, self._hazards)

    def mark_attached(self) -> None:
        self._attached = True

    def execute_commands(self, commands: bytes, archives: Mapping[str, bytes]) -> bytes:
        """Run a serialized `NodeCommandFrame`, and return serialized `NodeEvents`.

        `archives` holds, by digest, the bundles that `commands` loads.
        """
        if not self._attached:  # This is how an idle gateway detects the actor's restart.
            raise ConnectionResetError("the actor restarted, and has no bundles loaded")
        self._archives.update(archives)
        frame = NodeCommandFrame.from_bytes(commands)
        for hazard in frame.message.hazards:
            self._hazards.start_lease(hazard)
        replies = [
            *self._executor.sync_bundles(frame.message),
            *self._executor.run_commands(frame),
            self._executor.run_due_probes(),
        ]
        self._archives.clear()
        return b"".join(reply.SerializeToString() for reply in replies)
