"""The generators of gray failures: Fogward's own hazards, and others that are applied from outside.

Training and scoring use different strengths, and scoring adds generators that training never saw.
"""

import contextlib
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from experiments.evaluation.gray_failures.plant import GrayFailurePlant
from fognode.hazards.effects import EFFECTS_BY_MODE
from fognode.wire.errors import PlantError
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.serving import hazard_requests
from pipelines.kinds import Kind, Mode

_RETRANSMISSION_TIMEOUT_S = 0.25
_PAUSE_CYCLE_S = 0.27


class FaultRun(NamedTuple):
    plant: GrayFailurePlant
    node: str
    mode: Mode
    strength: float
    duration_s: float


class Fault(NamedTuple):
    name: str
    mode: Mode
    apply: Callable[[FaultRun], None]
    """Blocks for the run's duration."""
    strengths: tuple[float, ...] = (0,)


def _inject_hazard(run: FaultRun) -> None:
    deployment = run.plant.deployment
    if run.mode.kind is Kind.SINGULAR_PIPELINE:
        hazard = hazard_requests.build_machine_hazard(
            deployment.get_status(),
            deployment.state_directory,
            run.mode.kind,
            run.node,
            int(run.strength),
            (),
            run.mode,
        )
        hazard.node = run.node
    else:
        hazard = pb.Hazard(effect=EFFECTS_BY_MODE[run.mode], node=run.node, strength=run.strength)
    hazard.lease_s = run.duration_s
    deployment.client.inject_hazard(hazard)
    time.sleep(run.duration_s)


def _build_worker_fault(name: str, mode: Mode, *strengths: float) -> Fault:
    def apply_fault(run: FaultRun) -> None:
        with run.plant.apply_worker_fault(run.node, name, run.strength):
            time.sleep(run.duration_s)

    return Fault(name.replace("_", " "), mode, apply_fault, strengths or (0,))


def _pause_worker(run: FaultRun) -> None:
    """Let the worker run for one part in `strength` of each `_PAUSE_CYCLE_S`."""
    worker, deadline = run.plant.get_worker(run.node), time.monotonic() + run.duration_s
    while time.monotonic() < deadline:
        worker.suspend()
        try:
            time.sleep(_PAUSE_CYCLE_S * (1 - 1 / run.strength))
        finally:
            worker.resume()
        time.sleep(_PAUSE_CYCLE_S / run.strength)


def _delay_proxy(run: FaultRun) -> None:
    """Delay the gateway's messages by `strength` seconds. The hazard delays the agent's."""
    downlink = run.plant.proxies[run.node].downlink
    downlink.delay_s += run.strength
    time.sleep(run.duration_s)
    downlink.delay_s -= run.strength


def _stall_proxy(run: FaultRun) -> None:
    """Stall both directions for one retransmission timeout, about `strength` times per second."""
    rng, deadline = np.random.default_rng(), time.monotonic() + run.duration_s
    while time.monotonic() < deadline - _RETRANSMISSION_TIMEOUT_S:
        run.plant.proxies[run.node].blackhole_traffic(_RETRANSMISSION_TIMEOUT_S)
        interval_s = _RETRANSMISSION_TIMEOUT_S + rng.uniform(0.1, 1) / run.strength
        time.sleep(max(min(interval_s, deadline - time.monotonic()), 0))


def _cut_proxy(run: FaultRun) -> None:
    run.plant.proxies[run.node].blackhole_traffic(run.duration_s)
    time.sleep(run.duration_s)


def _build_hazard(mode: Mode, *strengths: float) -> Fault:
    return Fault(f"inject {mode}", mode, _inject_hazard, strengths or (0,))


def try_apply_fault(fault: Fault, run: FaultRun) -> bool:
    """Apply `fault`. Return False if the node's stream is down, so that it cannot be injected."""
    with contextlib.suppress(PlantError):
        fault.apply(run)
        return True
    return False


OUTAGES = (
    _build_hazard(Mode.FREEZE),
    _build_hazard(Mode.KILL),
    _build_hazard(Mode.CONGEST),
    Fault("cut proxy", Mode.CUT, _cut_proxy),
)
"""Pings detect these. They are recorded so that their after-effects are not diagnosed as gray."""

TRAINING_FAULTS = (
    _build_hazard(Mode.CPU_EXHAUSTION, 1, 2, 4, 8, 16),
    _build_hazard(Mode.MEMORY_LEAK, 1, 2, 4, 10, 30, 60),
    _build_hazard(Mode.THROTTLE, 2, 4, 8, 16),
    _build_worker_fault("slow_processor", Mode.THROTTLE, 12, 30, 80),
    _build_worker_fault("blocked_model", Mode.THROTTLE, 12, 60, 600),
    _build_hazard(Mode.LATENCY, 0.08, 0.12, 0.25, 0.4, 0.8, 2),
    _build_hazard(Mode.LATENCY, 0.1, 0.3, 0.6, 1.3),
    _build_hazard(Mode.LOSS, 0.08, 0.15, 0.25, 0.4),
    _build_hazard(Mode.LOSS, 0.08, 0.15, 0.25, 0.4),
    _build_hazard(Mode.CORRUPT_OUTPUT, 1),
    _build_hazard(Mode.RANDOM, 1, 3),
)

EVALUATION_FAULTS = (
    _build_hazard(Mode.CPU_EXHAUSTION, 3, 9),
    _build_worker_fault("runaway_thread", Mode.CPU_EXHAUSTION),
    _build_hazard(Mode.MEMORY_LEAK, 6, 20),
    _build_worker_fault("growing_cache", Mode.MEMORY_LEAK, 3, 15),
    _build_hazard(Mode.THROTTLE, 5, 10),
    Fault("paused process", Mode.THROTTLE, _pause_worker, (6, 13.5)),
    _build_hazard(Mode.CORRUPT_OUTPUT, 0.4, 0.8),
    _build_worker_fault("inverted_models", Mode.CORRUPT_OUTPUT),
    _build_hazard(Mode.LATENCY, 0.2, 0.5),
    Fault("delaying proxy", Mode.LATENCY, _delay_proxy, (0.15, 1.0)),
    _build_hazard(Mode.LOSS, 0.1, 0.2, 0.3),
    Fault("stalling proxy", Mode.LOSS, _stall_proxy, (1, 2)),
    *(_build_hazard(mode, 2, 3) for mode in (Mode.NAN, Mode.RANDOM, Mode.INVERTED)),
)
