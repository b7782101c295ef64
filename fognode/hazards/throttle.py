"""Thermal throttling: the supervisor stops and resumes the worker in a short duty cycle."""

import signal
import subprocess
import time

RUN_INTERVAL_S = 0.005
MAX_PAUSE_S = 0.15
"""Short enough that the worker still answers pings."""


def pause_worker(worker: subprocess.Popen[bytes], slowdown: float, run_duration_s: float) -> None:
    """Stop `worker` so that its last `run_duration_s` of work takes `slowdown` times as long."""
    try:
        worker.send_signal(signal.SIGSTOP)
        time.sleep(min(run_duration_s * (slowdown - 1), MAX_PAUSE_S))
    finally:
        worker.send_signal(signal.SIGCONT)


def simulate_temperature_c(slowdown: float) -> float:
    """Return a temperature from 85 °C, where a Raspberry Pi throttles fully, to 95 °C."""
    return 85 + slowdown / 2
