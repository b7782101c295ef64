"""Measures the effect of each gray failure.

A node's resources are read from the kernel on a local testbed. Everything else is measured through
the gateway, with the node's status and with trial tasks that only that node may run.
"""

import contextlib
import math
import statistics
import time
from collections.abc import Callable

import numpy as np
import psutil

from experiments.testbed.testbed import PlantTestbed
from fognode.hazards.link_impairment import RETRANSMISSION_TIMEOUT_S
from pipelines.kinds import Mode
from pipelines.runtime_metrics import RuntimeSample

type Verifier = Callable[[], str | None]

STOPPED_STATUSES = psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP  # The latter under strace.
_TRIAL_COUNT = 5
_MIN_SLOWDOWN = 1.2
_MIN_LEAK_DURATION_S = 0.5
_MIN_PROBABILITY_ERROR = 0.01


class GrayFailureMeter:
    """Targets the preferred node of `machine`."""

    def __init__(
        self, testbed: PlantTestbed, machine: str, strength: float, rng: np.random.Generator
    ) -> None:
        self._testbed, self._machine, self._strength = testbed, machine, strength
        self._node = testbed.config.preferred_nodes[machine]
        self._windows = testbed.task_generators[machine].sample_batch(rng).windows

    def create_verifier(self, mode: Mode) -> Verifier:
        """Measure the baseline for `mode` now, and return the function that compares with it."""
        is_local = self._testbed.local is not None
        match mode:
            case Mode.CPU_EXHAUSTION if is_local:
                verify_effect: Verifier = self._verify_core_contention
            case Mode.THROTTLE if is_local:
                verify_effect = self._create_duty_cycle_verifier()
            case Mode.CPU_EXHAUSTION | Mode.THROTTLE:
                verify_effect = self._create_slowdown_verifier()
            case Mode.MEMORY_LEAK:
                verify_effect = self._create_leak_verifier()
            case Mode.LATENCY:
                verify_effect = self._create_latency_verifier()
            case Mode.LOSS:
                verify_effect = self._create_loss_verifier()
            case _:
                verify_effect = self._verify_wrong_output

        def verify_running_worker() -> str | None:
            with contextlib.suppress(psutil.NoSuchProcess):  # The worker may be restarting.
                return verify_effect()
            return None

        return verify_running_worker

    def _verify_core_contention(self) -> str | None:
        worker = self._testbed.get_worker_process(self._node)
        threads = [psutil.Process(thread.id) for thread in worker.threads()]
        runnable_count = sum(thread.status() == psutil.STATUS_RUNNING for thread in threads)
        if len(worker.cpu_affinity() or ()) > 1 or runnable_count < self._strength:
            return None
        return f"the kernel shows {runnable_count} of its threads competing for one core"

    def _create_duty_cycle_verifier(self) -> Verifier:
        observed_states: set[bool] = set()

        def verify_effect() -> str | None:
            is_stopped = self._testbed.get_worker_process(self._node).status() in STOPPED_STATUSES
            if is_stopped or observed_states:
                observed_states.add(is_stopped)
            evidence = "the kernel shows its process being stopped and resumed"
            return evidence if len(observed_states) == 2 else None

        return verify_effect

    def _create_slowdown_verifier(self) -> Verifier:
        baseline_s = statistics.median(self._time_trial_task_s() for _ in range(_TRIAL_COUNT))
        durations_s: list[float] = []

        def verify_effect() -> str | None:
            durations_s.append(self._time_trial_task_s())
            mean_s = statistics.mean(durations_s)
            if len(durations_s) < _TRIAL_COUNT or mean_s < _MIN_SLOWDOWN * baseline_s:
                return None
            return f"a trial task's latency rose from {baseline_s:.3f} s to {mean_s:.3f} s"

        return verify_effect

    def _create_leak_verifier(self) -> Verifier:
        lowest_mb = math.inf

        def verify_effect() -> str | None:
            nonlocal lowest_mb
            resident_mb = self._read_resident_bytes() / 1e6
            lowest_mb = min(lowest_mb, resident_mb)
            evidence = f"its resident memory rose from {lowest_mb:.1f} to {resident_mb:.1f} MB"
            has_leaked = resident_mb - lowest_mb >= self._strength * _MIN_LEAK_DURATION_S
            return evidence if has_leaked else None

        return verify_effect

    def _create_latency_verifier(self) -> Verifier:
        baseline_s = self._testbed.get_node(self._node).round_trip_s

        def verify_effect() -> str | None:
            round_trip_s = self._testbed.get_node(self._node).round_trip_s
            if round_trip_s < max(self._strength, baseline_s + self._strength / 2):
                return None
            return f"its round-trip time rose from {baseline_s:.3f} s to {round_trip_s:.3f} s"

        return verify_effect

    def _create_loss_verifier(self) -> Verifier:
        baseline_s = min(self._time_trial_task_s(window_count=1) for _ in range(2))

        def verify_effect() -> str | None:
            duration_s = self._time_trial_task_s(window_count=1)
            if duration_s < baseline_s + RETRANSMISSION_TIMEOUT_S:
                return None
            return f"a trial task took {duration_s:.3f} s instead of {baseline_s:.3f} s"

        return verify_effect

    def _verify_wrong_output(self) -> str | None:
        result = self._testbed.run_trial_task(self._machine, self._node, self._windows)
        if result is None:
            return None
        expected = self._testbed.task_generators[self._machine].bundle.bare(self._windows)
        error = np.abs(result.probabilities - expected).max(1).mean()
        evidence = f"its probabilities for trial windows were wrong by {error:.2f} on average"
        return evidence if error > _MIN_PROBABILITY_ERROR else None

    def _read_resident_bytes(self) -> float:
        """Return the worker's resident memory, or NaN if the node has not reported it."""
        if self._testbed.local:
            return self._testbed.get_worker_process(self._node).memory_info().rss
        return RuntimeSample(*self._testbed.get_node(self._node).runtime).memory_bytes

    def _time_trial_task_s(self, window_count: int | None = None) -> float:
        started_at = time.monotonic()
        self._testbed.run_trial_task(self._machine, self._node, self._windows[:window_count])
        return time.monotonic() - started_at
