"""Makes pipelines singular on every node, and verifies that with a prediction from a node."""

import math

import numpy as np

from experiments.testbed.ground_truth import InjectedHazard
from experiments.testbed.hazards.spec import AppliedHazard, HazardSpec
from experiments.testbed.testbed import ActiveHazard, PlantTestbed
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.dispatch import CLOUD_NODE
from orchestrator.core.shadow_names import UNGUARDED_SHADOW, format_shadow_name
from pipelines.hazards.singular_pipeline import build_singular_pipeline
from pipelines.kinds import Layer, Mode

_TRIAL_WINDOW_COUNT = 8
_MIN_PROBABILITY_CHANGE = 0.01
_DESCRIPTIONS = {
    Mode.CONSTANT: 'always predicted "{}", at twice the latency',
    Mode.NAN: "returned NaN",
    Mode.RANDOM: "returned random probabilities",
    Mode.INVERTED: "returned inverted probabilities",
}


def inject_singular_pipelines(
    testbed: PlantTestbed, hazard: HazardSpec, active_hazard: ActiveHazard, rng: np.random.Generator
) -> AppliedHazard:
    task_generator = testbed.task_generators[active_hazard.machine]
    bundle, mode = task_generator.bundle, hazard.get_mode()
    constant_class = int(rng.integers(len(bundle.classes)))
    names = list(bundle.pipelines)
    count = math.ceil(hazard.strength * len(names) - 1e-9) if hazard.strength else hazard.level
    singular_names = tuple(names[index] for index in sorted(rng.permutation(len(names))[:count]))
    active_hazard.singular_pipelines = {
        name: build_singular_pipeline(bundle.pipelines[name], mode, constant_class, rng)
        for name in singular_names
    }
    shadow_names = [
        format_shadow_name(active_hazard.machine, policy)
        for policy in (*testbed.config.policies, UNGUARDED_SHADOW)
    ]
    trial_batch = task_generator.sample_batch(rng)
    windows = trial_batch.windows[
        np.argsort(trial_batch.baseline_classes == constant_class, kind="stable")[
            :_TRIAL_WINDOW_COUNT
        ]
    ]

    def set_lease(lease_s: float) -> None:
        request = pb.Hazard(
            effect=pb.Hazard.SINGULAR,
            lease_s=lease_s,
            machines=shadow_names,
            pipelines=singular_names,
            constant_class=constant_class,
            mode=mode,
        )
        testbed.inject_hazard(request)

    def verify_effect() -> str | None:
        node = testbed.config.preferred_nodes[active_hazard.machine]
        has_node_hazard = any(active.node == node for active in testbed.active_hazards.copy())
        for trial_node in (CLOUD_NODE,) if has_node_hazard else (node, CLOUD_NODE):
            if result := testbed.run_trial_task(active_hazard.machine, trial_node, windows):
                change = np.abs(result.probabilities - bundle.bare(windows)).max(1).mean()
                outcome = "became NaN" if np.isnan(change) else f"changed by {change:.2f}"
                evidence = f"on {result.node}, the probabilities of trial windows {outcome}"
                return None if change <= _MIN_PROBABILITY_CHANGE else evidence
        return None

    set_lease(hazard.lease_s)
    failure = _DESCRIPTIONS[mode].format(bundle.classes[constant_class])
    description = f"{len(singular_names)} of {len(names)} pipelines {failure}"
    injection = InjectedHazard(
        hazard.kind,
        Layer.PIPELINE,
        hazard.level,
        description,
        pipelines=singular_names,
        mode=mode,
        strength=hazard.strength or 0,
    )
    return AppliedHazard(injection, verify_effect, lambda: set_lease(0))
