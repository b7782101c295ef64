"""Keeps hazards active for a `with` block, and records them in the ground-truth log."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from experiments.testbed.ground_truth import WHOLE_PLOT_FACTORS, InjectedHazard, InjectionInterval
from experiments.testbed.hazards import data
from experiments.testbed.hazards.node_and_link import inject_node_hazard
from experiments.testbed.hazards.pipeline import inject_singular_pipelines
from experiments.testbed.hazards.spec import APPLICATION_ORDER, AppliedHazard, HazardSpec
from experiments.testbed.testbed import ActiveHazard, PlantTestbed
from fognode.wire.retry import wait_until
from pipelines.kinds import Kind, Layer

_VERIFICATION_TIMEOUT_S = 15.0


@contextlib.contextmanager
def inject_hazards(
    testbed: PlantTestbed,
    machine: str,
    hazards: Sequence[HazardSpec],
    rng: np.random.Generator,
    scenario_id: str = "",
    task_machine: str = "",
) -> Iterator[InjectionInterval]:
    """Inject `hazards` into `machine` until the context exits, and yield their interval.

    A node or link hazard must be the only element of `hazards`, and targets the machine's preferred
    node. Effects are verified on another thread, so that the caller's tasks hit a failure from its
    start. All `hazards` must have the same `duration_tasks`, which counts the tasks of
    `task_machine`, by default `machine`.
    """
    active_hazard, started_at = ActiveHazard(testbed.generate_id()), time.time()
    with contextlib.ExitStack() as stack:
        applied_hazards = []
        for hazard in sorted(hazards, key=lambda h: APPLICATION_ORDER.get(h.kind, 0)):
            applied_hazards.append(_apply_hazard(testbed, machine, hazard, active_hazard, rng))
            stack.callback(applied_hazards[-1].clear_hazard)
        injections = tuple(applied.injection for applied in applied_hazards)
        started_at = max(started_at, *(applied.started_at for applied in applied_hazards))
        interval = InjectionInterval(
            active_hazard.interval_id, machine, injections, started_at, started_at, scenario_id
        )

        def verify_effects() -> InjectionInterval:
            verified_interval = replace(
                interval, injections=tuple(map(_verify_injection, applied_hazards))
            )
            testbed.ground_truth_log.record_interval(verified_interval)
            return verified_interval

        active_hazard.verification = stack.enter_context(ThreadPoolExecutor(1)).submit(
            verify_effects
        )
        testbed.active_hazards.append(active_hazard)
        stack.callback(testbed.active_hazards.remove, active_hazard)
        task_counter = itertools.count(1)

        def end_hazards() -> None:
            verified_interval = active_hazard.verification.result()
            testbed.ground_truth_log.record_interval(
                replace(verified_interval, ended_at=time.time())
            )
            stack.close()

        def count_task(sender: str) -> None:
            if (
                sender == (task_machine or machine)
                and next(task_counter) == hazards[0].duration_tasks
            ):
                end_hazards()

        active_hazard.on_task_complete = count_task
        yield interval
        if active_hazard in testbed.active_hazards:
            end_hazards()


def _apply_hazard(
    testbed: PlantTestbed,
    machine: str,
    hazard: HazardSpec,
    active_hazard: ActiveHazard,
    rng: np.random.Generator,
) -> AppliedHazard:
    if hazard.kind in WHOLE_PLOT_FACTORS:
        active_hazard.node = testbed.config.preferred_nodes[machine]
        return inject_node_hazard(testbed, hazard, machine, rng)
    active_hazard.machine = machine
    if hazard.kind == Kind.SINGULAR_PIPELINE:
        return inject_singular_pipelines(testbed, hazard, active_hazard, rng)
    inject = data.inject_imbalance if hazard.kind == Kind.IMBALANCE else data.inject_data_hazard
    return inject(testbed.task_generators[machine], hazard, active_hazard, rng)


def _verify_injection(applied: AppliedHazard) -> InjectedHazard:
    """Return the injection with `verified_effect` set. Only node and link hazards are polled."""
    timeout_s = _VERIFICATION_TIMEOUT_S if applied.injection.layer is Layer.CYBER_PHYSICAL else 0
    evidence = None
    with contextlib.suppress(TimeoutError):
        evidence = wait_until(
            applied.verify_effect, "the hazard's effect", timeout_s, interval_s=0.02
        )
    return replace(applied.injection, verified_effect=evidence)
