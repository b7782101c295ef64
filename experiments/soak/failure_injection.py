"""Injects each kind of failure, verifies its effect, and reverts it.

A failure is a context manager. It yields a function that returns a description of the measured
effect, or None while there is none. Exiting reverts the failure, and waits for a killed process to
restart.
"""

import contextlib
import math
from collections.abc import Callable, Iterator

import psutil

from experiments.soak.environment import SoakEnvironment
from experiments.soak.schedule import AGENTS, CLIENT, GATEWAY, SERVE, InjectedFailure
from experiments.testbed.launcher import stop_process, wait_until
from experiments.testbed.network_proxy import RATE_BYTES_PER_S

SLOW_BYTES_PER_S = 40e3
_MIN_STALL_S = 0.7
_UNAVAILABLE_STATES = "silent", "gone"

EffectVerifier = Callable[[], str | None]


def inject_failure(
    environment: SoakEnvironment, failure: InjectedFailure
) -> contextlib.AbstractContextManager[EffectVerifier]:
    match failure.kind:
        case "kill":
            return _kill_process(environment, failure.target)
        case "full_disk":
            return _fill_disk(environment, failure.target)
        case "slow":
            return _throttle_link(environment, failure.target)
        case "reset":
            return _reset_link(environment, failure.target)
        case "cut" | "dark_up" | "dark_down":
            return _blackhole_link(environment, failure.target, failure.kind)


@contextlib.contextmanager
def _kill_process(environment: SoakEnvironment, name: str) -> Iterator[EffectVerifier]:
    process = wait_until(lambda: environment.find_process(name), f"the start of {name}")
    started_at = environment.get_status().started_at
    process.kill()

    def verify_effect() -> str | None:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                return None
        return f"process {process.pid} exited on SIGKILL"

    yield verify_effect
    if name in AGENTS:  # Act as the service manager. Ray restarts the actors.
        environment.deployment.start_agent(name)
    elif name == SERVE:
        stop_process(environment.deployment.serve_process)
        environment.deployment.start_serve()
    wait_until(
        lambda: environment.find_process(name) not in (None, process), f"the restart of {name}"
    )
    if name in (SERVE, GATEWAY):
        wait_until(
            lambda: environment.get_status().started_at > started_at, "the restart of the gateway"
        )
    elif name in AGENTS:
        wait_until(lambda: environment.get_node_state(name) == "ready", f"the readiness of {name}")


@contextlib.contextmanager
def _blackhole_link(environment: SoakEnvironment, name: str, kind: str) -> Iterator[EffectVerifier]:
    """Stop forwarding in the directions of `kind`. Connections stay open, and no bytes are lost."""
    proxy = environment.proxies[name]
    directions = {
        "cut": [proxy.uplink, proxy.downlink],
        "dark_up": [proxy.uplink],
        "dark_down": [proxy.downlink],
    }[kind]
    for direction in directions:
        direction.blackholed_until = math.inf

    def verify_effect() -> str | None:
        stalled_s = max(direction.stalled_s for direction in directions)
        if stalled_s < _MIN_STALL_S:
            return None
        evidence = (
            f"{proxy.uplink.queued_bytes:,} bytes up and {proxy.downlink.queued_bytes:,} down "
            f"were stalled for {stalled_s:.1f} s"
        )
        if name == CLIENT:
            return evidence
        state = environment.get_node_state(name)
        return (
            f"{evidence}, and the gateway reported the node {state}"
            if state in _UNAVAILABLE_STATES
            else None
        )

    yield verify_effect
    proxy.blackhole_traffic(0)


@contextlib.contextmanager
def _throttle_link(environment: SoakEnvironment, name: str) -> Iterator[EffectVerifier]:
    directions = environment.proxies[name].uplink, environment.proxies[name].downlink
    for direction in directions:
        direction.bytes_per_s, direction.transit_s = SLOW_BYTES_PER_S, 0

    def verify_effect() -> str | None:
        transit_s = max(direction.transit_s for direction in directions)
        return f"the link's delay was {transit_s:.1f} s" if transit_s > _MIN_STALL_S / 2 else None

    yield verify_effect
    for direction in directions:
        direction.bytes_per_s = RATE_BYTES_PER_S


@contextlib.contextmanager
def _reset_link(environment: SoakEnvironment, name: str) -> Iterator[EffectVerifier]:
    proxy = environment.proxies[name]
    old_connections = wait_until(lambda: proxy.connections.copy(), f"a connection from {name}")
    proxy.reset_connections()

    def verify_effect() -> str | None:
        connections = proxy.connections.copy()
        return (
            "its connection was closed, and it reconnected"
            if connections and not connections & old_connections
            else None
        )

    yield verify_effect


@contextlib.contextmanager
def _fill_disk(environment: SoakEnvironment, name: str) -> Iterator[EffectVerifier]:
    disk = environment.disks[name]

    def verify_effect() -> str | None:
        # Refill on every poll: closing a database frees some space.
        if not disk.fill_free_space():
            return None
        if name != SERVE:
            return "a write failed with ENOSPC"
        error = environment.get_status().history_error
        return f"a write failed with ENOSPC, and the gateway reported: {error}" if error else None

    disk.fill_free_space()
    yield verify_effect
    disk.release_space()
