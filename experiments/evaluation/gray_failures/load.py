"""Benign activity on a plant: tasks at changing rates and sizes, rollouts and a busy host."""

import contextlib
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import numpy as np

from experiments.evaluation.gray_failures.plant import GrayFailurePlant
from fognode.wire.errors import PlantError
from fognode.wire.result import Result
from pipelines.bundle import Bundle

_TASKS_PER_S = (0.3, 1, 2, 5, 10)
_WINDOW_COUNTS = (1, 1, 8, 40)
_PHASE_S = 5, 20
_BURST_PROBABILITY, _NOISE_PROBABILITY = 0.15, 0.15
_BURSTS = ((150, 2), (30, 40), (4, 400))
"""The task count and the window count of each kind of burst."""
_SATURATION_PROBABILITY, _SATURATION_S = 0.12, (5, 10)
_SATURATING_LOADS = ((256, 1), (32, 8), (8, 40), (3, 400))
"""The tasks in flight, and the window count, of each load that keeps a node fully busy."""
_SPINNING_PROCESS_COUNTS = (1, 2, 4, 6)
_SPIN_PROGRAM = (
    "import sys, time\nend = time.time() + float(sys.argv[1])\nwhile time.time() < end: pass"
)


class TaskOutcome(NamedTuple):
    node: str
    submitted_at: float
    latency_s: float
    is_correct: bool
    """The classes of most windows are those of the healthy pipelines, and are trusted."""
    answered_by: str
    """The node that answered. It is empty if the task failed."""


class TaskLoad:
    """Submits the tasks of the machine on `node`, from its bundle's reference windows."""

    def __init__(self, plant: GrayFailurePlant, node: str, rng: np.random.Generator) -> None:
        self.outcomes: list[TaskOutcome] = []
        self._client, self._node, self._rng = plant.deployment.client, node, rng
        bundle = Bundle.open(plant.get_bundle_directory(node))
        self._windows = bundle.reference.x
        self._labels = np.array(bundle.classes)[bundle.bare(self._windows).argmax(1)]

    def run_steady_load(self, stop: threading.Event, tasks_per_s: float, window_count: int) -> None:
        while not stop.wait(1 / tasks_per_s):
            self._submit_task(window_count)

    def run_varying_load(self, stop: threading.Event) -> None:
        """Change the rate and the size every few seconds, with bursts, saturation and noise."""
        rng = self._rng
        while not stop.is_set():
            if rng.random() < _BURST_PROBABILITY:
                task_count, window_count = _BURSTS[rng.integers(len(_BURSTS))]
                for _ in range(task_count):
                    self._submit_task(window_count)
            if rng.random() < _SATURATION_PROBABILITY:
                load = _SATURATING_LOADS[rng.integers(len(_SATURATING_LOADS))]
                self._saturate_node(*load, rng.uniform(*_SATURATION_S))
            tasks_per_s, window_count = rng.choice(_TASKS_PER_S), int(rng.choice(_WINDOW_COUNTS))
            is_noisy = rng.random() < _NOISE_PROBABILITY
            deadline = time.monotonic() + rng.uniform(*_PHASE_S)
            while time.monotonic() < deadline and not stop.wait(rng.exponential(1 / tasks_per_s)):
                self._submit_task(window_count, is_noisy)

    def _saturate_node(self, in_flight: int, window_count: int, duration_s: float) -> None:
        slots, deadline = threading.Semaphore(in_flight), time.monotonic() + duration_s
        while slots.acquire() and time.monotonic() < deadline:
            self._submit_task(window_count).add_done_callback(lambda _: slots.release())

    def _submit_task(self, window_count: int, is_noisy: bool = False) -> Future[Result]:
        rows = self._rng.choice(len(self._windows), window_count, window_count > len(self._windows))
        windows = self._windows[rows]
        if is_noisy:
            scale = np.nanstd(self._windows, (0, 2))[:, None] / 3
            windows = windows + scale * self._rng.standard_normal(windows.shape, np.float32)
        record_outcome = partial(self._record_outcome, time.time(), self._labels[rows])
        future = self._client.submit_task(self._node, windows)
        future.add_done_callback(record_outcome)
        return future

    def _record_outcome(
        self, submitted_at: float, expected_labels: np.ndarray, future: Future[Result]
    ) -> None:
        is_correct, answered_by = False, ""
        with contextlib.suppress(PlantError):
            result = future.result()
            answered_by = result.node
            is_trusted = np.array(result.window_status) != "untrusted"
            is_correct = bool(np.mean(is_trusted & (expected_labels == result.labels)) > 0.5)
        latency_s = time.time() - submitted_at
        self.outcomes.append(
            TaskOutcome(self._node, submitted_at, latency_s, is_correct, answered_by)
        )


def run_disturbances(
    plant: GrayFailurePlant, stop: threading.Event, rng: np.random.Generator
) -> None:
    """Until `stop`, load the host about a third of the time, and roll out a bundle now and then."""
    while not stop.wait(rng.uniform(5, 25)):
        if rng.random() < 0.5:
            node = str(rng.choice(list(plant.proxies)))
            with (plant.get_bundle_directory(node) / "card.html").open("a") as card:
                card.write("\n")  # The bundle gets a new digest, so `serve` rolls it out.
            continue
        command = [sys.executable, "-I", "-c", _SPIN_PROGRAM, str(rng.uniform(8, 20))]
        has_own_session = bool(rng.random() < 0.5)  # Linux shares the CPU between sessions first.
        with contextlib.ExitStack() as stack:
            for _ in range(rng.choice(_SPINNING_PROCESS_COUNTS)):
                stack.enter_context(subprocess.Popen(command, start_new_session=has_own_session))
