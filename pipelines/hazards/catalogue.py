"""The built-in hazards by name, with their levels and the range of their strength."""

from pipelines.errors import InputError
from pipelines.formatting import format_suggestion
from pipelines.hazards.sensor_errors import SENSOR_ERRORS
from pipelines.hazards.strengths import STRENGTH_RANGES, StrengthRange
from pipelines.kinds import Kind, Mode

LEVELS_BY_HAZARD = {
    str(name): (0, 2) if name is Kind.NOISE else (0, 1, 2) for name in (*Kind, *SENSOR_ERRORS)
}
CHANNEL_HAZARDS = frozenset(
    {Kind.SENSOR_FAILURE, Kind.NOISE, Kind.SHIFT, Kind.ADVERSARIAL, Kind.PHYSICAL, *SENSOR_ERRORS}
)
"""The hazards that can be confined to some channels."""

RANGES_BY_NAME: dict[str, StrengthRange] = {
    Kind.SENSOR_FAILURE: StrengthRange("the share of channels that fail", 0.02, 1),
    Kind.NOISE: StrengthRange("the noise's size in SD", 0.02, 5),
    Kind.SHIFT: StrengthRange("the typical offset in SD", 0.05, 10),
    Kind.IMBALANCE: StrengthRange("the share of faulty windows that are removed", 0.1, 1),
    Kind.SINGULAR_PIPELINE: StrengthRange("the share of pipelines that fail", 0.1, 1),
    Kind.ADVERSARIAL: StrengthRange("the largest perturbation in SD", 0.02, 5),
    Kind.PHYSICAL: StrengthRange("the added signal's RMS in SD", 0.05, 5),
    **{name: error.strength_range for name, error in SENSOR_ERRORS.items()},
    **{str(mode): limits for mode, limits in STRENGTH_RANGES.items()},
}
"""By data or pipeline hazard, or by mode for a node or link, whose modes have different units."""


def get_hazard_name(name: str) -> str:
    """Return the kind of the mode `name`, or `name` if it is a hazard's."""
    return str(Mode(name).kind) if name in Mode else name


def get_strength_range(name: str) -> StrengthRange:
    """Return the range of the hazard or mode `name`. Raise `InputError` if it has no strength."""
    if name in RANGES_BY_NAME:
        return RANGES_BY_NAME[name]
    if name in (Kind.NODE_FAILURE, Kind.LINK_FAILURE):
        modes = ", ".join(mode for mode in STRENGTH_RANGES if mode.kind == name)
        raise InputError(f"the strength of {name} depends on its mode: name one of {modes}")
    if name in Mode or ":" in name:
        raise InputError(f"{name} has no strength: only {', '.join(RANGES_BY_NAME)} have one")
    raise InputError(format_suggestion(name, RANGES_BY_NAME))
