"""Entry point of the supervisor's worker process: an agent that applies injected hazards."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from fognode.agent import Agent
from fognode.hazards.active_hazards import ActiveHazards
from fognode.hazards.congestion import LinkCongestion
from fognode.hazards.cpu_exhaustion import exhaust_cpu, set_process_affinity
from fognode.hazards.effects import get_hazard_strength
from fognode.hazards.lease import BackgroundHazard, Lease
from fognode.hazards.link_impairment import LinkImpairment
from fognode.hazards.memory_leak import leak_memory
from fognode.parent_watchdog import exit_when_stdin_closes
from fognode.wire.gateway_connection import GatewayConnection
from fognode.wire.limits import MAX_LEASE_S
from fognode.wire.v1 import fogward_pb2 as pb
from pipelines.errors import InputError

log = logging.getLogger(__name__)

_SUPERVISED_EFFECTS = pb.Hazard.KILL, pb.Hazard.FREEZE, pb.Hazard.THROTTLE, pb.Hazard.MEMORY_LEAK


class NodeHazardInjector:
    def __init__(self, connection: GatewayConnection) -> None:
        self.active_hazards = ActiveHazards()
        self._connection = connection
        self._congestion = LinkCongestion(connection)
        self._link = LinkImpairment(np.random.default_rng())
        self._leases: dict[pb.Hazard.Effect.ValueType, Lease | BackgroundHazard] = {
            pb.Hazard.CPU_EXHAUSTION: BackgroundHazard(exhaust_cpu),
            pb.Hazard.MEMORY_LEAK: BackgroundHazard(leak_memory),
            pb.Hazard.LATENCY: self._link.latency,
            pb.Hazard.LOSS: self._link.loss,
        }

    def apply_hazard(self, hazard: pb.Hazard) -> None:
        """Apply `hazard` or, if it is outside this agent's limits, log an error and ignore it."""
        try:
            strength = get_hazard_strength(hazard)
            if not 0 <= hazard.lease_s <= MAX_LEASE_S:
                raise InputError(f"its lease of {hazard.lease_s:g} s is not 0 to {MAX_LEASE_S:g} s")
        except InputError as error:
            log.error("ignored a hazard: %s", error)
            return
        if hazard.effect in _SUPERVISED_EFFECTS:
            print(pb.Hazard.Effect.Name(hazard.effect), hazard.lease_s, strength, flush=True)
        if hazard.effect in self._leases:
            self._leases[hazard.effect].renew(strength, hazard.lease_s)
        elif hazard.effect == pb.Hazard.CONGEST:
            self._congestion.renew(hazard.lease_s)
        elif hazard.effect == pb.Hazard.CUT:  # Blocks the thread that reads the stream.
            self._connection.wait_for_lease_end(hazard.lease_s)
        else:
            self.active_hazards.start_lease(hazard)

    def clear_hazards(self) -> None:
        self.active_hazards.clear()
        for effect in (*self._leases, pb.Hazard.CONGEST, pb.Hazard.THROTTLE):
            self.apply_hazard(pb.Hazard(effect=effect, lease_s=0))

    def delay_messages(self, messages: Iterable[pb.NodeEvents]) -> Iterator[pb.NodeEvents]:
        return self._link.delay_messages(messages)


if __name__ == "__main__":
    exit_when_stdin_closes()
    state_directory = Path(sys.argv[1])
    config_path = Path(sys.argv[2]) if sys.argv[2:] else None
    injector = NodeHazardInjector(GatewayConnection(state_directory))
    # A worker that restarts itself keeps its affinity, and the supervisor keeps its throttle.
    set_process_affinity(os.sched_getaffinity(os.getppid()))
    injector.clear_hazards()
    sys.exit(Agent(state_directory, config_path, injector).run_connection_loop())
