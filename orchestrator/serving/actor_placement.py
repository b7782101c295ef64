"""Selects a Ray worker node for the actors that need no disk, and detects its failure.

With its defaults, Ray takes so long to declare an unreachable node dead that tasks would time out
first. An otherwise idle actor on that node is therefore pinged.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from fognode.wire.version import VERSION
from orchestrator.serving.ray_runtime import list_live_nodes, ray

log = logging.getLogger(__name__)

PING_INTERVAL_S = 0.25
PING_TIMEOUT_S = 2.0
_START_TIMEOUT_S = 30.0


class WorkerHealthProbe:
    def get_version(self) -> str:
        return VERSION


@dataclass(frozen=True)
class RayWorkerNode:
    id: str
    address: str
    health_probe: Any


def start_actor_on_node(node_id: str, cls: type, *arguments: object, **options: object) -> Any:
    strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node_id, soft=False)
    actor: Any = ray.remote(num_cpus=0)(cls)
    # With task events, the Ray head would keep a record of each of the last 100,000 calls.
    return actor.options(scheduling_strategy=strategy, enable_task_events=False, **options).remote(
        *arguments
    )


def find_worker_node(local_node_id: str) -> RayWorkerNode | None:
    """Return the other live node with the most CPUs that runs this Fogward version, or None."""
    other_nodes = [node for node in list_live_nodes() if node["NodeID"] != local_node_id]
    for node in sorted(other_nodes, key=lambda node: -node["Resources"].get("CPU", 0)):
        node_id, address = node["NodeID"], node["NodeManagerAddress"]
        health_probe = start_actor_on_node(node_id, WorkerHealthProbe)
        try:
            version = ray.get(health_probe.get_version.remote(), timeout=_START_TIMEOUT_S)
            if version == VERSION:
                log.info("using a Ray worker node", extra={"address": address})
                return RayWorkerNode(node_id, address, health_probe)
            cause = f"it runs Fogward {version}, and this host runs {VERSION}"
        except ray.exceptions.RayError as error:
            cause = f"it is unreachable or lacks Fogward: {str(error).strip().splitlines()[-1]}"
        log.warning("skipping a Ray node: %s", cause, extra={"address": address})
        ray.kill(health_probe)
    return None


@contextlib.contextmanager
def monitor_worker_node(worker: RayWorkerNode, on_lost: Callable[[], None]) -> Iterator[None]:
    """Ping `worker` during the block, and call `on_lost` when a ping fails.

    `on_lost` is called at most once, from another thread, and never after the block has ended.
    """
    stop_event = threading.Event()

    def ping_until_stopped() -> None:
        try:
            while not stop_event.wait(PING_INTERVAL_S):
                ray.get(worker.health_probe.get_version.remote(), timeout=PING_TIMEOUT_S)
        except ray.exceptions.RayError:
            log.warning("lost the Ray worker node", extra={"address": worker.address})
            on_lost()

    thread = threading.Thread(target=ping_until_stopped, name="worker-monitor", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
        ray.kill(worker.health_probe)
