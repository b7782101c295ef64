"""Checks the measured effect of CPU exhaustion, a memory leak and throttling, and their ends."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from fognode.hazards import memory_leak
from fognode.hazards.cpu_exhaustion import exhaust_cpu
from fognode.hazards.lease import BackgroundHazard
from fognode.hazards.supervisor import supervise_worker
from tests.waiting import wait_until

LEAK_CAP_BYTES = 40_000_000
THROTTLED_WORKER_SOURCE = """
import signal, sys, time
resume_times = []
signal.signal(signal.SIGCONT, lambda *_: resume_times.append(time.monotonic()))
print("THROTTLE 600 5", flush=True)
while not resume_times:
    pass
started_cpu_s = time.process_time()
while len(resume_times) < 12:
    pass
cpu_share = (time.process_time() - started_cpu_s) / (resume_times[-1] - resume_times[0])
print("THROTTLE 0 5", flush=True)
resume_count = 0
while resume_count < len(resume_times):  # Ends only when the supervisor stops throttling.
    resume_count = len(resume_times)
    time.sleep(0.2)
sys.exit(100 + round(100 * cpu_share))
"""


def list_affinities():
    return {frozenset(os.sched_getaffinity(thread.id)) for thread in psutil.Process().threads()}


def measure_cpu_share():
    """Return this thread's share of the process's CPU time, while it computes."""
    thread_started_s, process_started_s = time.thread_time(), time.process_time()
    while time.thread_time() < thread_started_s + 0.05:
        pass
    return 0.05 / (time.process_time() - process_started_s)


def test_cpu_exhaustion_takes_share_of_one_core_and_restores_affinity():
    hazard, allowed_cores = BackgroundHazard(exhaust_cpu), frozenset(os.sched_getaffinity(0))
    hazard.renew(4, 600)
    try:
        wait_until(lambda: len(os.sched_getaffinity(0)) == 1 and measure_cpu_share() < 0.35)
        assert len(list_affinities()) == 1
    finally:
        hazard.renew(4, 0)
    wait_until(lambda: measure_cpu_share() > 0.8)
    wait_until(lambda: os.sched_getaffinity(0) == allowed_cores)


def test_memory_leak_stops_at_its_cap_and_is_freed():
    process = psutil.Process()
    hazard = BackgroundHazard(partial(memory_leak.leak_memory, max_bytes=LEAK_CAP_BYTES))
    baseline_bytes = process.memory_info().rss
    hazard.renew(200, 600)
    wait_until(lambda: process.memory_info().rss - baseline_bytes > 0.8 * LEAK_CAP_BYTES)
    time.sleep(0.3)
    assert process.memory_info().rss - baseline_bytes < 1.2 * LEAK_CAP_BYTES
    hazard.renew(200, 0)
    wait_until(lambda: process.memory_info().rss - baseline_bytes < 0.2 * LEAK_CAP_BYTES)


def test_memory_leak_pauses_while_host_memory_is_low(monkeypatch):
    readings = []

    def read_low_memory():
        readings.append(psutil.Process().memory_info().rss)
        return SimpleNamespace(total=8e9, available=1e9)

    monkeypatch.setattr(psutil, "virtual_memory", read_low_memory)
    hazard = BackgroundHazard(memory_leak.leak_memory)
    hazard.renew(200, 600)
    wait_until(lambda: len(readings) > 4)
    hazard.renew(200, 0)
    assert readings[-1] - readings[0] < 10e6


def test_throttle_limits_worker_cpu_share_until_it_ends():
    exit_status = supervise_worker([sys.executable, "-c", THROTTLED_WORKER_SOURCE], time.sleep)
    assert 100 <= exit_status < 140


def test_throttled_worker_ends_when_its_supervisor_is_killed():
    worker_source = "import sys; print('THROTTLE 600 20', flush=True); sys.stdin.read()"
    source = (
        "import sys; from fognode.hazards.supervisor import supervise_worker\n"
        f"supervise_worker([sys.executable, '-c', {worker_source!r}], print)"
    )
    with subprocess.Popen([sys.executable, "-c", source], start_new_session=True) as supervisor:
        try:
            (worker,) = wait_until(psutil.Process(supervisor.pid).children)
            wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
        finally:
            supervisor.kill()

    def has_worker_ended():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_worker_ended)


@pytest.mark.parametrize(("lease_s", "exit_status"), [(600, 7), (0, -signal.SIGKILL)])
def test_killed_worker_is_restarted_only_during_injected_leak(tmp_path, lease_s, exit_status):
    source = f"""
import os, sys
if os.path.exists(sys.argv[1]):
    sys.exit(7)
os.mkdir(sys.argv[1])
print("MEMORY_LEAK {lease_s} 20", flush=True)
os.kill(os.getpid(), 9)
"""
    command = [sys.executable, "-c", source, str(tmp_path / "started")]
    assert supervise_worker(command, time.sleep) == exit_status
