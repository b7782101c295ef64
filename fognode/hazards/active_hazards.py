"""Tracks and applies the hazards that alter one node's inputs, outputs or telemetry."""

import copy
import time
from collections.abc import Callable

import numpy as np

from fognode.hazards.effects import get_hazard_mode, get_hazard_strength
from fognode.hazards.throttle import simulate_temperature_c
from fognode.wire.v1 import fogward_pb2 as pb
from pipelines.arrays import DataHazard, Predictor, Windows
from pipelines.bundle import Bundle
from pipelines.features import BatchPredictor
from pipelines.guard.guard import Guard
from pipelines.hazards.corrupt_output import CorruptOutputPipeline
from pipelines.hazards.data_hazards import NoiseHazard, SensorFailureHazard, ShiftHazard
from pipelines.hazards.singular_pipeline import build_singular_pipeline
from pipelines.kinds import Kind


def sample_data_hazard(hazard: pb.Hazard, bundle: Bundle) -> DataHazard:
    """Return the data hazard drawn from `hazard.seed`, which is identical on every node.

    Raises `InputError` if `hazard.kind` does not support `hazard.level`.
    """
    arguments = (
        hazard.level,
        *bundle.reference.compute_channel_statistics(),
        np.random.default_rng(hazard.seed),
    )
    if hazard.kind == Kind.SENSOR_FAILURE:
        return SensorFailureHazard.draw(*arguments, list(hazard.channels) or None)
    return (
        NoiseHazard.draw(*arguments) if hazard.kind == Kind.NOISE else ShiftHazard.draw(*arguments)
    )


def alters_models(hazards: list[pb.Hazard]) -> bool:
    return any(hazard.effect != pb.Hazard.CORRUPT_DATA for hazard in hazards)


class ActiveHazards:
    """Leases are keyed by machine name, so that reloading a bundle does not end a hazard."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._leases: dict[str, dict[str, tuple[pb.Hazard, float]]] = {}
        self._node_leases: dict[pb.Hazard.Effect.ValueType, tuple[pb.Hazard, float]] = {}
        self._rng = np.random.default_rng()

    def start_lease(self, hazard: pb.Hazard) -> None:
        lease = hazard, self._clock() + hazard.lease_s
        if hazard.effect in (pb.Hazard.SINGULAR, pb.Hazard.CORRUPT_DATA):
            for machine in hazard.machines:
                self._leases[machine] = self._leases.get(machine, {}) | {hazard.kind: lease}
        else:
            self._node_leases[hazard.effect] = lease

    def clear(self) -> None:
        self._leases, self._node_leases = {}, {}

    def get_active_hazards(self, machine: str) -> list[pb.Hazard]:
        """Return the hazards that alter the results of `machine`, including the whole node's."""
        leases = self._leases.get(machine, {}).values()
        hazards = [hazard for hazard, expires_at in leases if self._clock() < expires_at]
        if corrupt_output := self._get_node_hazard(pb.Hazard.CORRUPT_OUTPUT):
            hazards.append(corrupt_output)
        return hazards

    def get_simulated_temperature_c(self) -> float | None:
        """Return the temperature to report while the node is throttled, and otherwise None."""
        throttle = self._get_node_hazard(pb.Hazard.THROTTLE)
        return simulate_temperature_c(get_hazard_strength(throttle)) if throttle else None

    def wrap_guard(self, hazards: list[pb.Hazard], guard: Guard) -> Guard:
        """Return `guard`, or a shallow copy whose pipelines and fallback have `hazards`."""
        if not alters_models(hazards):
            return guard
        wrapped = copy.copy(guard)
        bundle = wrapped.bundle = copy.copy(guard.bundle)
        bundle.pipelines = {
            name: self._wrap_model(hazards, name, pipeline)
            for name, pipeline in bundle.pipelines.items()
        }
        bundle.fallback = self._wrap_model(hazards, None, bundle.fallback)
        return wrapped

    def corrupt_windows(
        self, hazards: list[pb.Hazard], bundle: Bundle, windows: Windows
    ) -> Windows:
        for hazard in hazards:
            if hazard.effect == pb.Hazard.CORRUPT_DATA:
                windows = sample_data_hazard(hazard, bundle)(windows, self._rng)
        return windows

    def _get_node_hazard(self, effect: pb.Hazard.Effect.ValueType) -> pb.Hazard | None:
        lease = self._node_leases.get(effect)
        return lease[0] if lease and self._clock() < lease[1] else None

    def _wrap_model[M: Predictor](
        self, hazards: list[pb.Hazard], name: str | None, model: M | BatchPredictor
    ) -> M | BatchPredictor:
        """Return `model` with `hazards`. `name` is its pipeline's, or None for the fallback."""
        for hazard in hazards:
            if hazard.effect == pb.Hazard.CORRUPT_OUTPUT:
                model = CorruptOutputPipeline(model, get_hazard_strength(hazard))
            elif name in hazard.pipelines[:] and (mode := get_hazard_mode(hazard)):
                model = build_singular_pipeline(model, mode, hazard.constant_class, self._rng)
        return model
