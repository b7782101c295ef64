"""Runs Ray Serve until standard input closes, and prints `ready` once it is serving.

`POST /MODE/WORKLOAD` takes float32 windows. MODE is `single`, `batched` or `bare` (no guard).
"""

import importlib
import json
import os
import sys
from pathlib import Path
from typing import Any

from experiments.bench.baselines.handler import InferenceHandler
from orchestrator.serving.ray_runtime import start_local_ray

# Import only after `ray_runtime` has disabled Ray's outbound requests.
serve: Any = importlib.import_module("ray.serve")
Response: Any = importlib.import_module("starlette.responses").Response

_MAX_ONGOING_REQUESTS = 64
_FAST_HEALTH_CHECK_OPTIONS = {"health_check_period_s": 0.1, "health_check_timeout_s": 0.2}
"""Three consecutive failures mark a replica unhealthy, which is close to Fogward's pong timeout."""


class RayServeReplica:
    def __init__(self, bundle_directories: dict[str, str]) -> None:
        self._handlers = {
            name: InferenceHandler(Path(directory))
            for name, directory in bundle_directories.items()
        }

    async def __call__(self, request: Any) -> Any:
        _, mode, name = request.url.path.split("/")
        if mode == "pid":
            return os.getpid()
        body = await request.body()
        if mode == "batched":
            return Response(await self._predict_batch(name, body))
        return Response(self._handlers[name]([body], guarded=mode != "bare")[0])

    @serve.batch(max_batch_size=_MAX_ONGOING_REQUESTS, batch_wait_timeout_s=0)  # type: ignore[untyped-decorator]
    async def _predict_batch(self, workload_names: list[str], bodies: list[bytes]) -> list[bytes]:
        return self._handlers[workload_names[0]](bodies)  # One workload runs at a time.


def main(
    port: int,
    worker_count: int,
    tuned: bool,
    fast_health_checks: bool,
    bundle_directories: dict[str, str],
) -> None:
    options = {"num_replicas": worker_count, "ray_actor_options": {"num_cpus": 0}}
    if tuned:
        options |= {
            "max_ongoing_requests": _MAX_ONGOING_REQUESTS,
            "logging_config": {"enable_access_log": False},
        }
    if fast_health_checks:
        options |= _FAST_HEALTH_CHECK_OPTIONS
    with start_local_ray():
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        serve.run(serve.deployment(**options)(RayServeReplica).bind(bundle_directories))
        print("ready", flush=True)
        sys.stdin.read()
        serve.shutdown()


if __name__ == "__main__":
    importlib.import_module(__spec__.name).main(*json.loads(sys.argv[1]))  # Workers import it too.
