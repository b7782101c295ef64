"""Measures for how long a real agent delivers wrong, trusted predictions after a hazard starts."""

import random
import time
from concurrent.futures import Future, wait

import numpy as np

from experiments.evaluation.gray_failures.plant import start_evaluation_plant
from experiments.evaluation.measurements import Measurement
from experiments.evaluation.workspace import Workspace
from experiments.testbed.launcher import LocalDeployment, wait_until
from fognode.wire.result import Result
from fognode.wire.v1 import fogward_pb2 as pb
from pipelines.bundle import Bundle
from pipelines.kinds import Mode

_TASK_INTERVALS_S = 0.02, 0.3
_TRIAL_COUNT, _HAZARD_DURATION_S, _WINDOWS_PER_TASK = 3, 1.5, 16


def measure_exposure_s(
    deployment: LocalDeployment, machine: str, bundle: Bundle, hazard: pb.Hazard, interval_s: float
) -> float:
    """Return the time from the injection of `hazard` to the last wrong, trusted prediction.

    A class is wrong if neither the pipelines nor the fallback predict it without the hazard.
    """
    reference = bundle.reference.x
    windows = reference[np.linspace(0, len(reference) - 1, _WINDOWS_PER_TASK, dtype=int)]
    right_classes = np.stack([bundle.bare(windows).argmax(1), bundle.fallback(windows).argmax(1)])
    wrong_times: list[float] = []

    def check_result(future: Future[Result]) -> None:
        result = future.result()
        is_trusted = np.array(result.window_status) != "untrusted"
        if (is_trusted & (result.classes != right_classes).all(0)).any():
            wrong_times.append(time.monotonic())

    time.sleep(random.uniform(0, 0.5))  # The hazard starts at any phase of the schedule.
    futures, started_at = [], time.monotonic()
    deployment.client.inject_hazard(hazard)
    while time.monotonic() - started_at < _HAZARD_DURATION_S:
        futures.append(deployment.client.submit_task(machine, windows))
        futures[-1].add_done_callback(check_result)
        time.sleep(interval_s)
    for future in wait(futures).done:
        future.result()  # No task may fail.
    _wait_for_recovery(deployment, hazard)
    return max(wrong_times, default=started_at) - started_at


def _wait_for_recovery(deployment: LocalDeployment, hazard: pb.Hazard) -> None:
    release = pb.Hazard()
    release.CopyFrom(hazard)
    release.lease_s = 0
    deployment.client.inject_hazard(release)
    time.sleep(0.6)
    wait_until(lambda: not deployment.get_status().mitigated_machines, "the end of the mitigation")
    deployment.wait_until_ready()


def evaluate_exposure(workspace: Workspace) -> list[Measurement]:
    measurements = []
    with start_evaluation_plant(workspace, "exposure", (0, 0)) as plant:
        for node in plant.proxies:
            bundle = Bundle.open(plant.get_bundle_directory(node))
            hazards = {
                Mode.CORRUPT_OUTPUT: pb.Hazard(effect=pb.Hazard.CORRUPT_OUTPUT),
                Mode.INVERTED: pb.Hazard(
                    effect=pb.Hazard.SINGULAR,
                    machines=[node],
                    pipelines=bundle.pipelines,
                    mode=Mode.INVERTED,
                ),
            }
            for mode, hazard in hazards.items():
                hazard.node, hazard.lease_s = node, 60
                exposures_s = [
                    measure_exposure_s(plant.deployment, node, bundle, hazard, interval_s)
                    for interval_s in _TASK_INTERVALS_S * _TRIAL_COUNT
                ]
                name = f"Longest exposure in s, {mode} on {node}"
                measurements.append(
                    Measurement(name, max(exposures_s), len(exposures_s), ("<=", 1))
                )
    return measurements
