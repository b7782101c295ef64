"""A load generator that times each task, with a fixed number in flight or at a fixed rate."""

import asyncio
import itertools
import queue
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from experiments.bench.workloads import PreparedWorkload
from fognode.wire.result import Result
from pipelines.arrays import Ints, Windows

WARM_UP_FRACTION = 0.2
_MAX_MISMATCH_FRACTION = 0.001
"""Batching changes the rounding, which may change the class of a window on a decision boundary."""


@dataclass
class LoadResult:
    prepared: PreparedWorkload
    duration_s: float
    started_at: float = field(default_factory=time.perf_counter)
    spans: list[tuple[float, float]] = field(default_factory=list)
    failed_count: int = 0
    interval_s: float = 0.0
    """If set, tasks are due at this interval, and each one's latency starts when it is due."""
    _last_classes: dict[int, Ints] = field(default_factory=dict)

    @property
    def is_finished(self) -> bool:
        return time.perf_counter() > self.started_at + self.duration_s

    def get_due_time(self, task_index: int) -> float:
        if self.interval_s:
            return self.started_at + task_index * self.interval_s
        return time.perf_counter()

    def get_task(self, task_index: int) -> Windows:
        return self.prepared.tasks[task_index % len(self.prepared.tasks)]

    def record_task(
        self, task_index: int, sent_at: float, ended_at: float, classes: Ints | None
    ) -> None:
        self.spans.append((sent_at, ended_at))
        if classes is None:
            self.failed_count += 1
        else:
            self._last_classes[task_index % len(self.prepared.tasks)] = classes

    def check_predictions(self) -> None:
        """Raise if a task failed, or if the last results differ from
        `prepared.expected_classes`.
        """
        mismatch_fractions = [
            np.mean(classes != self.prepared.expected_classes[index])
            for index, classes in self._last_classes.items()
        ]
        if (
            self.failed_count
            or not mismatch_fractions
            or np.mean(mismatch_fractions) > _MAX_MISMATCH_FRACTION
        ):
            raise RuntimeError(
                f"{self.failed_count} tasks failed, and {np.mean(mismatch_fractions or 0):.1%} "
                f"of the predictions differ from the guard's (limit {_MAX_MISMATCH_FRACTION:.1%})"
            )

    @property
    def tasks_per_s(self) -> float:
        """The throughput between the end of the warm-up and the end of `duration_s`."""
        return len(self._get_steady_state_latencies()) / (self.duration_s * (1 - WARM_UP_FRACTION))

    def compute_latency_ms(self, percentile: float) -> float:
        return 1000 * float(np.percentile(self._get_steady_state_latencies() or np.nan, percentile))

    @property
    def max_latency_s(self) -> float:
        return max(ended - sent for sent, ended in self.spans)

    def _get_steady_state_latencies(self) -> list[float]:
        start, end = self.started_at + np.array([WARM_UP_FRACTION, 1]) * self.duration_s
        return [ended - sent for sent, ended in self.spans if start <= ended <= end]


class BenchmarkTarget(Protocol):
    def run_load(
        self, prepared: PreparedWorkload, in_flight: int, duration_s: float
    ) -> LoadResult: ...


def generate_load_with_futures(
    submit: Callable[[Windows], Future[Result]], load_result: LoadResult, in_flight: int
) -> LoadResult:
    completions: queue.SimpleQueue[tuple[int, float, float, Future[Result]]] = queue.SimpleQueue()
    task_indices = itertools.count()

    def submit_task() -> None:
        sent_at = load_result.get_due_time(task_index := next(task_indices))
        if load_result.interval_s:
            time.sleep(max(sent_at - time.perf_counter(), 0))
        future = submit(load_result.get_task(task_index))
        future.add_done_callback(
            lambda _: completions.put((task_index, sent_at, time.perf_counter(), future))
        )

    for _ in range(in_flight):
        submit_task()
    while in_flight:
        task_index, sent_at, ended_at, future = completions.get()
        load_result.record_task(
            task_index, sent_at, ended_at, None if future.exception() else future.result().classes
        )
        if load_result.is_finished:
            in_flight -= 1
        else:
            submit_task()
    return load_result


async def generate_load_with_coroutines(
    predict: Callable[[Windows], Awaitable[Ints | None]], load_result: LoadResult, in_flight: int
) -> LoadResult:
    task_indices = itertools.count()

    async def run_client() -> None:
        while not load_result.is_finished:
            sent_at = load_result.get_due_time(task_index := next(task_indices))
            if load_result.interval_s:
                if sent_at > load_result.started_at + load_result.duration_s:
                    return
                await asyncio.sleep(sent_at - time.perf_counter())
            classes = await predict(load_result.get_task(task_index))
            load_result.record_task(task_index, sent_at, time.perf_counter(), classes)

    await asyncio.gather(*(run_client() for _ in range(in_flight)))
    return load_result
