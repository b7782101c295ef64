"""Converts between a `Hazard` message and its failure mode and strength."""

from fognode.wire.v1 import fogward_pb2 as pb
from pipelines.errors import InputError
from pipelines.hazards.strengths import parse_mode, resolve_strength
from pipelines.kinds import MODES_BY_KIND, Kind, Mode

EFFECTS_BY_MODE = {
    mode: pb.Hazard.Effect.Value(mode.name)
    for kind in (Kind.NODE_FAILURE, Kind.LINK_FAILURE)
    for mode in MODES_BY_KIND[kind]
}
_MODES_BY_EFFECT = {effect: mode for mode, effect in EFFECTS_BY_MODE.items()}


def get_hazard_mode(hazard: pb.Hazard) -> Mode | None:
    """Return the mode of `hazard`, or None for a data hazard. Raises `InputError` if unknown."""
    if hazard.effect == pb.Hazard.CORRUPT_DATA:
        return None
    if hazard.effect == pb.Hazard.SINGULAR:
        return parse_mode(Kind.SINGULAR_PIPELINE, hazard.mode or Mode.CONSTANT)
    if hazard.effect not in _MODES_BY_EFFECT:
        raise InputError(f"the hazard effect {hazard.effect} is unknown to this version of Fogward")
    return _MODES_BY_EFFECT[hazard.effect]


def get_hazard_strength(hazard: pb.Hazard) -> float:
    """Return the strength of `hazard` or its default. Raises `InputError` if it is out of range."""
    mode = get_hazard_mode(hazard)
    return resolve_strength(mode, hazard.strength or None) if mode else 0.0
