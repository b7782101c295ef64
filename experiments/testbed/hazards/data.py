"""Injects the data layer's hazards, and verifies each on a trial batch."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from experiments.testbed.ground_truth import InjectedHazard
from experiments.testbed.hazards.spec import APPLICATION_ORDER, AppliedHazard, HazardSpec
from experiments.testbed.task_generator import DataHazardPlugin, TaskGenerator
from experiments.testbed.testbed import ActiveHazard
from orchestrator.serving.plugin_loader import Plugin, wrap_plugin_errors
from pipelines.adversarial.evasion_hazard import EvasionHazard
from pipelines.arrays import DataHazard, Floats, Windows
from pipelines.bundle import Bundle
from pipelines.data import name_matching
from pipelines.hazards.data_hazards import NoiseHazard, SensorFailureHazard, ShiftHazard
from pipelines.hazards.imbalance import FAULTY_FRACTION
from pipelines.hazards.sensor_errors import SENSOR_ERRORS, SensorErrorHazard
from pipelines.hazards.tampering import TamperingHazard
from pipelines.kinds import Kind, Layer


class _PluginHazard:
    def __init__(
        self, plugin: Plugin, draw_arguments: tuple[int, Floats, Floats, np.random.Generator]
    ) -> None:
        self._name, cls = plugin.name, plugin.load_class()
        with wrap_plugin_errors(self._name):
            self._hazard: DataHazardPlugin = cls.draw(*draw_arguments)

    def __call__(self, windows: Windows, rng: np.random.Generator) -> Windows:
        with wrap_plugin_errors(self._name):
            output = np.asarray(self._hazard(windows, rng), np.float32)
            if output.shape != windows.shape:
                raise ValueError(f"it returned shape {output.shape}; expected {windows.shape}")
        return output


def inject_data_hazard(
    task_generator: TaskGenerator,
    hazard: HazardSpec,
    active_hazard: ActiveHazard,
    rng: np.random.Generator,
) -> AppliedHazard:
    data_hazard, description, channels = _sample_hazard(task_generator, hazard, rng)
    active_hazard.data_hazards.append((APPLICATION_ORDER.get(hazard.kind, 0), data_hazard))
    before = task_generator.sample_batch(rng).windows
    after = data_hazard(before.copy(), rng)
    injection = InjectedHazard(
        hazard.kind, Layer.DATA, hazard.level, description, channels, strength=hazard.strength or 0
    )
    if hazard.kind == Kind.ADVERSARIAL:
        return AppliedHazard(
            injection, lambda: _verify_confidence_drop(task_generator.bundle, before, after)
        )
    return AppliedHazard(injection, lambda: _verify_values_changed(before, after))


def inject_imbalance(
    task_generator: TaskGenerator,
    hazard: HazardSpec,
    active_hazard: ActiveHazard,
    rng: np.random.Generator,
) -> AppliedHazard:
    active_hazard.imbalance = (
        hazard.strength or 1 - FAULTY_FRACTION[hazard.level] / FAULTY_FRACTION[0]
    )
    classes_before, classes_after = (
        task_generator.sample_batch(rng, (), share).true_classes
        for share in (0, active_hazard.imbalance)
    )
    majority_class = np.bincount(classes_after).argmax()
    count_before, count_after = (
        int(np.sum(classes == majority_class)) for classes in (classes_before, classes_after)
    )
    evidence = (
        f"the most frequent class rose from {count_before} to {count_after} "
        f"of {len(classes_after)} windows"
    )
    injection = InjectedHazard(
        hazard.kind,
        Layer.DATA,
        hazard.level,
        "faulty windows became rare",
        strength=hazard.strength or 0,
    )
    return AppliedHazard(injection, lambda: evidence if count_after > count_before else None)


def _sample_hazard(
    task_generator: TaskGenerator, hazard: HazardSpec, rng: np.random.Generator
) -> tuple[DataHazard, str, tuple[str, ...]]:
    """Return the hazard, its description and, if it fails some sensors, their names."""
    bundle, level, strength = task_generator.bundle, hazard.level, hazard.strength
    indices = [
        name_matching.require_name_index(name, bundle.channels, "channels", "channel")
        for name in hazard.channels
    ]
    sd, mean = task_generator.sd, task_generator.mean
    if indices:  # A hazard that scales with the SD leaves the other channels unchanged.
        sd = sd * np.isin(np.arange(len(sd)), indices)

    def list_names(channels: Iterable[int]) -> tuple[str, ...]:
        return tuple(bundle.channels[channel] for channel in channels)

    scope = ", ".join(list_names(indices)) or "every channel"
    if hazard.plugin:
        return (
            _PluginHazard(hazard.plugin, (level, sd, mean, rng)),
            f"{hazard.kind} was applied",
            (),
        )
    if hazard.kind in SENSOR_ERRORS:
        error = SensorErrorHazard.from_name(hazard.kind, level, sd, rng, indices, strength)
        names = list_names(error.channels)
        return error, f"{hazard.kind} of strength {error.strength:.3g} in {', '.join(names)}", names
    if hazard.kind == Kind.NOISE:
        noise = NoiseHazard.draw(level, sd, mean, rng, strength)
        return noise, f"white noise was added to {scope}", ()
    if hazard.kind == Kind.SHIFT:
        shift = ShiftHazard.draw(level, sd, mean, rng, strength)
        return shift, f"half the windows were offset (KL divergence {shift.kl_divergence:.2f})", ()
    if hazard.kind == Kind.ADVERSARIAL:
        attack = EvasionHazard.from_level(level, bundle, rng, indices, strength)
        scope = ", ".join(list_names(attack.channels))
        return attack, f"an attacker moved {scope} by up to {attack.size_sd:g} SD", ()
    if hazard.kind == Kind.PHYSICAL:
        tampering = TamperingHazard.draw(level, sd, mean, rng, strength=strength)
        scope = ", ".join(list_names(tampering.channels))
        return tampering, f"{tampering.intervention.replace('_', ' ')}, simulated in {scope}", ()
    if indices:
        indices = indices[: math.ceil((strength or 1) * len(indices))]
        failure = SensorFailureHazard.draw(level, sd, mean, rng, indices, "stuck")
        # Stick at mean + 2 SD: a sensor stuck near its mean may have little effect.
        failure = replace(failure, start=(mean + 2 * sd)[list(failure.channels)])
    else:
        failure = SensorFailureHazard.draw(level, sd, mean, rng, strength=strength)
    names = list_names(failure.channels)
    failure_modes = ("ramped" if rise else "stuck" for rise in failure.rise)
    return failure, ", ".join(map("{} {}".format, names, failure_modes, strict=True)), names


def _verify_confidence_drop(bundle: Bundle, before: Windows, after: Windows) -> str | None:
    original, attacked = bundle.bare(before), bundle.bare(after)
    original_classes = original.argmax(1)
    confidence_before, confidence_after = (
        original.max(1).mean(),
        attacked[np.arange(len(attacked)), original_classes].mean(),
    )
    evidence = (
        "on a trial batch, the mean probability of the original predictions fell from "
        f"{confidence_before:.3f} to {confidence_after:.3f}, "
        f"and {np.sum(attacked.argmax(1) != original_classes)} of {len(attacked)} of them changed"
    )
    return evidence if confidence_after < confidence_before else None


def _verify_values_changed(before: Windows, after: Windows) -> str | None:
    changed_fraction = 1 - np.isclose(before, after, rtol=0, atol=0, equal_nan=True).mean()
    return f"{changed_fraction:.1%} of a trial batch's values changed" if changed_fraction else None
