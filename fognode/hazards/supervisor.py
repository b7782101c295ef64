"""The parent process of an agent with `--allow-chaos`. It kills, freezes or throttles the worker.

The worker makes a request by writing one line, `EFFECT LEASE_S STRENGTH`, to its standard output.
It is restarted or resumed when the lease ends. It also reports an injected memory leak, so that it
is restarted if the kernel kills it for that.

The worker cannot outlive this process. It exits when its standard input closes and, as it has a
separate process group, the kernel sends it SIGHUP and SIGCONT if it is orphaned while stopped.
"""

import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from fognode.hazards.lease import Lease
from fognode.hazards.throttle import RUN_INTERVAL_S, pause_worker
from fognode.wire.gateway_connection import GatewayConnection


def supervise_agent(state_directory: Path, config_path: Path | None) -> int:
    """Run the worker until it exits for a cause other than a hazard, and return its exit status."""
    command = [sys.executable, "-P", "-m", "fognode.hazards.supervised_agent", str(state_directory)]
    command += [str(config_path)] if config_path else []
    return supervise_worker(command, GatewayConnection(state_directory).wait_for_lease_end)


def supervise_worker(command: list[str], wait_for_lease_end: Callable[[float], None]) -> int:
    while True:
        with subprocess.Popen(
            command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0
        ) as worker:
            try:
                if not _apply_process_hazards(worker, wait_for_lease_end):
                    return worker.wait()
            finally:
                worker.kill()


def _apply_process_hazards(
    worker: subprocess.Popen[bytes], wait_for_lease_end: Callable[[float], None]
) -> bool:
    """Apply `worker`'s requests until it ends, and return whether a hazard ended it."""
    throttle, memory_leak = Lease(), Lease()
    while request := _read_request(worker, throttle):
        effect, lease_s, strength = request.decode().split()
        match effect:
            case "THROTTLE":
                throttle.renew(float(strength), float(lease_s))
            case "MEMORY_LEAK":
                memory_leak.renew(float(strength), float(lease_s))
            case "FREEZE":
                worker.send_signal(signal.SIGSTOP)
                wait_for_lease_end(float(lease_s))
                worker.send_signal(signal.SIGCONT)
            case "KILL":
                worker.kill()
                wait_for_lease_end(float(lease_s))
                return True
    return worker.wait() == -signal.SIGKILL and memory_leak.get_strength() > 0


def _read_request(worker: subprocess.Popen[bytes], throttle: Lease) -> bytes:
    """Return `worker`'s next request, or b"" if it exits. Meanwhile, apply `throttle` to it."""
    assert worker.stdout is not None
    while slowdown := throttle.get_strength():
        resumed_at = time.monotonic()
        if select.select([worker.stdout], [], [], RUN_INTERVAL_S)[0]:
            break
        pause_worker(worker, slowdown, time.monotonic() - resumed_at)
    return worker.stdout.readline()
