"""Hazard kinds, their layers and modes, and the lookup of a hazard's strength by level."""

from collections.abc import Mapping
from enum import StrEnum

from pipelines.errors import InputError


class Layer(StrEnum):
    DATA = "data"
    PIPELINE = "pipeline"
    CYBER_PHYSICAL = "cyber-physical"


class Kind(StrEnum):
    """FAIR's root causes Y1 to Y7, in that order, followed by the two attack kinds."""

    SENSOR_FAILURE = "sensor_failure"
    NOISE = "noise"
    SHIFT = "shift"
    IMBALANCE = "imbalance"
    SINGULAR_PIPELINE = "singular_pipeline"
    NODE_FAILURE = "node_failure"
    LINK_FAILURE = "link_failure"
    ADVERSARIAL = "adversarial"
    PHYSICAL = "physical"

    @property
    def layer(self) -> Layer:
        if self is Kind.SINGULAR_PIPELINE:
            return Layer.PIPELINE
        if self in (Kind.NODE_FAILURE, Kind.LINK_FAILURE):
            return Layer.CYBER_PHYSICAL
        return Layer.DATA


FAIR_KINDS = tuple(Kind)[:7]


class Mode(StrEnum):
    """How a pipeline, a node or a link fails. These are the values of `fogward inject --how`."""

    CONSTANT = "constant"
    NAN = "nan"
    RANDOM = "random"
    INVERTED = "inverted"
    KILL = "kill"
    FREEZE = "freeze"
    CPU_EXHAUSTION = "cpu_exhaustion"
    MEMORY_LEAK = "memory_leak"
    THROTTLE = "throttle"
    CORRUPT_OUTPUT = "corrupt_output"
    CUT = "cut"
    CONGEST = "congest"
    LATENCY = "latency"
    LOSS = "loss"

    @property
    def kind(self) -> Kind:
        return next(kind for kind, modes in MODES_BY_KIND.items() if self in modes)


MODES_BY_KIND = {
    Kind.SINGULAR_PIPELINE: (Mode.CONSTANT, Mode.NAN, Mode.RANDOM, Mode.INVERTED),
    Kind.NODE_FAILURE: (
        *(Mode.KILL, Mode.FREEZE),
        *(Mode.CPU_EXHAUSTION, Mode.MEMORY_LEAK, Mode.THROTTLE, Mode.CORRUPT_OUTPUT),
    ),
    Kind.LINK_FAILURE: (Mode.CUT, Mode.CONGEST, Mode.LATENCY, Mode.LOSS),
}
"""The first mode of each kind is its default."""
TRACED_MODES = (Mode.CPU_EXHAUSTION, Mode.MEMORY_LEAK, Mode.THROTTLE, Mode.LATENCY, Mode.LOSS)
"""The modes that are diagnosed from a node's trace. Pings and probes detect the others."""


def get_strength[Strength](kind: str, by_level: Mapping[int, Strength], level: int) -> Strength:
    if level not in by_level:
        raise InputError(f"{kind} has no level {level}: choose {' or '.join(map(str, by_level))}")
    return by_level[level]
