"""Injects a node's or a link's failure in any mode.

On a local plant a kill, a freeze, a cut or congestion is verified at its source: the process
status, or the link's proxy. On a real plant the agent must report the hazard as active, and the
gateway must observe its effect.
"""

import contextlib
import time
from functools import partial

import numpy as np
import psutil

from experiments.testbed.ground_truth import InjectedHazard
from experiments.testbed.hazards.gray_verification import (
    STOPPED_STATUSES,
    GrayFailureMeter,
)
from experiments.testbed.hazards.spec import AppliedHazard, HazardSpec
from experiments.testbed.network_proxy import RATE_BYTES_PER_S, ShapingProxy
from experiments.testbed.testbed import PlantTestbed
from fognode.hazards.effects import EFFECTS_BY_MODE
from fognode.wire.errors import PlantError
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.membership import NodeState
from pipelines.hazards.strengths import resolve_strength
from pipelines.kinds import Layer, Mode

_MIN_CONGESTION_DELAY_S = 0.5
_DESCRIPTIONS = {
    Mode.KILL: "{node} was killed",
    Mode.FREEZE: "{node} was frozen",
    Mode.CPU_EXHAUSTION: "{node} shared one core with {strength:g} busy threads",
    Mode.MEMORY_LEAK: "{node} leaked {strength:g} MB/s",
    Mode.THROTTLE: "{node} was slowed {strength:g} times, with a simulated temperature",
    Mode.CORRUPT_OUTPUT: "{node} gave {strength:.0%} of each probability to another class",
    Mode.CUT: "the link of {node} was cut",
    Mode.CONGEST: "the link of {node} was filled with bulk transfers",
    Mode.LATENCY: "the link of {node} added {strength:g} s to each round trip",
    Mode.LOSS: "the link of {node} lost {strength:.0%} of its messages",
}


def inject_node_hazard(
    testbed: PlantTestbed, hazard: HazardSpec, machine: str, rng: np.random.Generator
) -> AppliedHazard:
    """Apply `hazard` to the preferred node of `machine`, or to that node's link."""
    node, mode = testbed.config.preferred_nodes[machine], hazard.get_mode()
    strength = resolve_strength(mode, hazard.strength)
    description = _DESCRIPTIONS[mode].format(node=node, strength=strength)
    injection = InjectedHazard(
        hazard.kind, Layer.CYBER_PHYSICAL, hazard.level, description, mode=mode, strength=strength
    )
    if mode is Mode.CUT and testbed.local:
        return _blackhole_link(testbed.local.proxies[node], injection, hazard.lease_s)
    if strength:
        verify_effect = GrayFailureMeter(testbed, machine, strength, rng).create_verifier(mode)
    elif mode is Mode.CONGEST:
        verify_effect = partial(_verify_congestion, testbed, node)
    elif testbed.local:
        verify_effect = partial(_verify_process_status, testbed.get_worker_process(node), mode)
    else:
        verify_effect = partial(_verify_node_unavailable, testbed, node)

    def set_lease(lease_s: float) -> None:
        testbed.inject_hazard(
            pb.Hazard(effect=EFFECTS_BY_MODE[mode], lease_s=lease_s, node=node, strength=strength)
        )

    def clear_hazard() -> None:
        with contextlib.suppress(PlantError):  # An agent clears it when its stream is lost.
            set_lease(0)

    started_at = time.time()
    set_lease(hazard.lease_s)
    return AppliedHazard(injection, verify_effect, clear_hazard, started_at)


def _blackhole_link(
    proxy: ShapingProxy, injection: InjectedHazard, lease_s: float
) -> AppliedHazard:
    proxy.blackhole_traffic(lease_s)

    def verify_effect() -> str | None:
        evidence = f"{proxy.queued_bytes:,} bytes were stalled for {proxy.stalled_s:.1f} s"
        return evidence if proxy.stalled_s > _MIN_CONGESTION_DELAY_S else None

    return AppliedHazard(injection, verify_effect, lambda: proxy.blackhole_traffic(0))


def _verify_process_status(worker: psutil.Process, mode: Mode) -> str | None:
    status = psutil.STATUS_ZOMBIE  # Its parent reaps it only when the lease ends.
    with contextlib.suppress(psutil.NoSuchProcess):
        status = worker.status()
    if mode is Mode.KILL:
        return "the kernel shows its process killed" if status == psutil.STATUS_ZOMBIE else None
    return "the kernel shows its process frozen" if status in STOPPED_STATUSES else None


def _verify_congestion(testbed: PlantTestbed, node: str) -> str | None:
    delay_s = (
        testbed.local.proxies[node].queued_bytes / RATE_BYTES_PER_S
        if testbed.local
        else testbed.get_node(node).round_trip_s
    )
    return f"the link's delay was {delay_s:.1f} s" if delay_s > _MIN_CONGESTION_DELAY_S else None


def _verify_node_unavailable(testbed: PlantTestbed, node: str) -> str | None:
    status = testbed.get_node(node)
    evidence = f"the agent confirmed it, and the gateway reported the node {status.state}"
    return evidence if status.hazard_active and status.state != NodeState.READY else None
