"""Defines the demo's hazards, and injects them while sending tasks at a constant rate."""

import contextlib
import time
from collections.abc import Mapping

import numpy as np

from experiments.demo.live_view import LiveView
from experiments.testbed.hazards.inject import inject_hazards
from experiments.testbed.hazards.spec import HazardSpec
from experiments.testbed.task_generator import TaskGenerator
from experiments.testbed.testbed import PlantTestbed
from pipelines.kinds import Kind, Mode

TASK_INTERVAL_S = 0.2
BASELINE_DURATION_S = 4.0
HAZARD_DURATION_S = 5.0
RECOVERY_DURATION_S = 4.0


def get_hazard_groups(task_generators: Mapping[str, TaskGenerator]) -> list[dict[str, HazardSpec]]:
    """Return the hazards by machine, in groups. The hazards of a group are injected together."""
    first, second, third, fourth, fifth = task_generators
    bundle = task_generators[first].bundle
    # Fail the channel with the highest reliance: an unused channel would not change the score.
    critical_channel = bundle.channels[int(bundle.channel_reliance.argmax())]
    return [
        {
            first: HazardSpec(Kind.SENSOR_FAILURE, 1, channels=(critical_channel,)),
            second: HazardSpec(Kind.NOISE, 2),
            third: HazardSpec(Kind.SHIFT, 2),
            fourth: HazardSpec(Kind.IMBALANCE, 2),
            fifth: HazardSpec(Kind.SINGULAR_PIPELINE, 2),
        },
        {
            first: HazardSpec(Kind.NODE_FAILURE, 2, Mode.KILL),
            second: HazardSpec(Kind.NODE_FAILURE, 2),
        },
        {
            third: HazardSpec(Kind.LINK_FAILURE, 2, Mode.CUT),
            fourth: HazardSpec(Kind.LINK_FAILURE, 2),
        },
    ]


def run_scenario(testbed: PlantTestbed, view: LiveView, rng: np.random.Generator) -> None:
    def send_load(duration_s: float) -> None:
        testbed.send_load(duration_s, TASK_INTERVAL_S, rng.spawn(1)[0], view.track_batch)

    hazard_groups = get_hazard_groups(testbed.task_generators)
    view.duration_s = BASELINE_DURATION_S + len(hazard_groups) * (
        HAZARD_DURATION_S + RECOVERY_DURATION_S
    )
    send_load(BASELINE_DURATION_S)
    for group in hazard_groups:
        with contextlib.ExitStack() as stack:
            for machine, hazard in group.items():
                view.report_injection(
                    stack.enter_context(inject_hazards(testbed, machine, [hazard], rng))
                )
            send_load(HAZARD_DURATION_S)
        view.report_hazards_cleared()
        send_load(RECOVERY_DURATION_S)
        # A slow host may need longer to restart a killed agent.
        deadline = time.monotonic() + 4 * RECOVERY_DURATION_S
        while testbed.list_unready_nodes() and time.monotonic() < deadline:
            send_load(1.0)
    testbed.wait_for_pending_tasks()
