"""Sends a machine's tasks sequentially, and restores the steady state between hazards."""

import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import numpy as np

from experiments.testbed.ground_truth import InjectionInterval, TaskContext
from experiments.testbed.task_generator import LabelledBatch
from experiments.testbed.testbed import PlantTestbed
from orchestrator.core.incidents import Topic
from orchestrator.history.database import open_directory_history
from orchestrator.history.reader import read_incidents

MIN_TASK_INTERVAL_S = 0.1
"""The minimum time between a machine's tasks. It lets a mitigation take effect."""
STEADY_STATE_TASK_COUNT = 5
_MAX_WASHOUT_TASKS = 100
_INCIDENT_TIMEOUT_S = 60.0
_TASKS_PER_INCIDENT_CHECK = 3


def submit_and_wait(
    testbed: PlantTestbed, batch: LabelledBatch, context: TaskContext, policies: Iterable[str] = ()
) -> None:
    due_at = time.monotonic() + MIN_TASK_INTERVAL_S
    wait(testbed.submit_batch(batch, context, policies).values())
    for active_hazard in testbed.active_hazards.copy():
        active_hazard.on_task_complete(context.machine)
    time.sleep(max(due_at - time.monotonic(), 0))


def run_washout(
    testbed: PlantTestbed, machine: str, rng: np.random.Generator, min_task_count: int = 0
) -> None:
    """Send `min_task_count` unscored tasks, then more until `machine` has no active mitigation."""

    def send_unscored_batch(policies: Iterable[str]) -> None:
        context = replace(testbed.build_task_context(machine), is_scored=False)
        submit_and_wait(testbed, testbed.sample_batch(machine, rng), context, policies)

    for _ in range(min_task_count):
        send_unscored_batch(())
    washout_count = 0
    while washout_count < _MAX_WASHOUT_TASKS and (
        policies := testbed.list_mitigated_policies(machine)
    ):
        send_unscored_batch(policies)
        washout_count += 1
    # An immediate second failure of a source counts as a relapse, which delays its recovery.
    if washout_count and testbed.config.parameters.has_standby:
        for _ in range(max(settings.closes_after for settings in testbed.config.policies.values())):
            send_unscored_batch(())


def run_gray_failure_washout(
    testbed: PlantTestbed, intervals: Iterable[InjectionInterval], rng: np.random.Generator
) -> None:
    """Send unscored tasks until the incidents of the gray failures in `intervals` have closed.

    A node that is avoided, or is about to restart, is ready, so its state does not show them.
    """
    deadline = time.monotonic() + _INCIDENT_TIMEOUT_S
    for interval in intervals:
        while interval.is_gray_failure and time.monotonic() < deadline:
            run_washout(testbed, interval.machine, rng, _TASKS_PER_INCIDENT_CHECK)
            if not _has_open_node_incident(testbed, interval):
                break


def _has_open_node_incident(testbed: PlantTestbed, interval: InjectionInterval) -> bool:
    testbed.flush_history()
    with open_directory_history(testbed.run_directory) as database:
        return any(
            incident.topic is Topic.NODE
            and incident.subject == testbed.config.preferred_nodes[interval.machine]
            and incident.opened_at >= interval.started_at
            and incident.closed_at is None
            for incident in read_incidents(database)
        )


def run_all_washouts(testbed: PlantTestbed, rng: np.random.Generator, min_task_count: int) -> None:
    """Wait until all nodes are ready, then call `run_washout` for all machines concurrently."""
    testbed.wait_until_ready()
    with ThreadPoolExecutor(len(testbed.task_generators)) as pool:
        rngs = rng.spawn(len(testbed.task_generators))
        list(
            pool.map(
                lambda machine, machine_rng: run_washout(
                    testbed, machine, machine_rng, min_task_count
                ),
                testbed.task_generators,
                rngs,
            )
        )
