"""Starts the orchestrator's six Ray actors, each of which Ray restarts if it dies.

The gateway runs on this host, with the history database. On a cluster, the other five run on a
worker node, and are restarted on this host if that node is lost. That is safe because the gateway
can send them all of their state again.
"""

import contextlib
import uuid
from collections.abc import Generator
from typing import Any

from orchestrator.diagnosis.actor import DiagnoserActor
from orchestrator.gateway.actor import GatewayActor
from orchestrator.gateway.cloud_node import CloudNodeActor
from orchestrator.mitigation.actors import (
    DataMitigatorActor,
    NodeMitigatorActor,
    PipelineMitigatorActor,
)
from orchestrator.serving.actor_placement import (
    find_worker_node,
    monitor_worker_node,
    start_actor_on_node,
)
from orchestrator.serving.inline_arguments import split_into_arguments
from orchestrator.serving.plant_config import PlantConfig
from orchestrator.serving.ray_runtime import ray

_STOP_TIMEOUT_S = 5.0
_MITIGATOR_CLASSES = (DataMitigatorActor, PipelineMitigatorActor, NodeMitigatorActor)
_RELOCATABLE_ACTOR_CLASSES = (*_MITIGATOR_CLASSES, DiagnoserActor, CloudNodeActor)


@contextlib.contextmanager
def start_actors(plant: PlantConfig) -> Generator[str]:
    """Run the actors for the block, and yield the gateway's address.

    Ray must be running, and `plant` must hold absolute paths.
    """
    # Actors look each other up by name: Ray may fail to restart one whose arguments hold a handle.
    actor_names: dict[type, str] = {
        cls: f"{cls.__name__}-{uuid.uuid4().hex}"
        for cls in (*_RELOCATABLE_ACTOR_CLASSES, GatewayActor)
    }
    policies = {machine.policy for machine in plant.machines.values()}
    policies.update(policy for policy, _ in plant.policies.values())
    arguments: dict[type, tuple[object, ...]] = {
        **dict.fromkeys(_MITIGATOR_CLASSES, (policies,)),
        DiagnoserActor: (
            {cls.layer: actor_names[cls] for cls in _MITIGATOR_CLASSES},
            *split_into_arguments(plant.diagnoser),
        ),
        CloudNodeActor: (ascii(plant.state_directory),),
        GatewayActor: (
            actor_names[CloudNodeActor],
            actor_names[DiagnoserActor],
            *split_into_arguments(plant),
        ),
    }
    # A user policy may be loaded from the plant file's directory, which other hosts cannot read.
    has_user_policy = any(policy.search_directory for policy in policies)
    worker_classes = [
        cls
        for cls in _RELOCATABLE_ACTOR_CLASSES
        if not (has_user_policy and cls in _MITIGATOR_CLASSES)
    ]
    actors: dict[type, Any] = {}

    def start_actor(cls: type, node_id: str) -> None:
        actors[cls] = start_actor_on_node(
            node_id, cls, *arguments[cls], name=actor_names[cls], max_restarts=-1
        )

    def restart_on_local_node() -> None:
        for cls in worker_classes:
            ray.kill(actors[cls])
        for cls in worker_classes:
            start_actor(cls, local_node_id)

    with contextlib.ExitStack() as stack:
        stack.callback(lambda: [ray.kill(actor) for actor in reversed(actors.values())])
        local_node_id = ray.get_runtime_context().get_node_id()
        worker = find_worker_node(local_node_id)
        for cls in actor_names:
            start_actor(cls, worker.id if worker and cls in worker_classes else local_node_id)
        gateway = actors[GatewayActor]
        try:
            address = ray.get(gateway.get_address.remote())
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        ray.get([actor.__ray_ready__.remote() for actor in actors.values()])
        stack.callback(_stop_gateway, gateway)
        if worker:
            stack.enter_context(monitor_worker_node(worker, restart_on_local_node))
        yield address


def _stop_gateway(gateway: Any) -> None:
    with contextlib.suppress(ray.exceptions.RayError):
        ray.get(gateway.stop.remote(), timeout=_STOP_TIMEOUT_S)
