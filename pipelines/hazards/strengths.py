"""Validates a hazard's mode and strength. Of the modes, only a gray failure has a strength."""

from dataclasses import dataclass

from pipelines.errors import InputError
from pipelines.kinds import MODES_BY_KIND, Kind, Mode


@dataclass(frozen=True)
class StrengthRange:
    meaning: str
    minimum: float
    maximum: float
    default: float = 0.0
    """Only a mode has one. Any other hazard takes its strength from its level."""
    is_integer: bool = False

    def validate_strength(self, name: str, strength: float) -> None:
        """Raise `InputError` if `strength` is invalid for the hazard or mode `name`."""
        if not self.minimum <= strength <= self.maximum or (self.is_integer and strength % 1):
            raise InputError(
                f"the strength of {name} is {self.meaning}, from {self.minimum:g} to "
                f"{self.maximum:g}, not {strength:g}"
            )

    def list_sweep_strengths(self, count: int = 7) -> list[float]:
        """Return up to `count` rounded strengths that span the range in equal ratios."""
        ratio = (self.maximum / self.minimum) ** (1 / (count - 1))
        strengths = (self.minimum * ratio**index for index in range(count))
        return sorted({round(s) if self.is_integer else float(f"{s:.2g}") for s in strengths})


STRENGTH_RANGES = {
    Mode.CPU_EXHAUSTION: StrengthRange("a whole number of busy threads", 1, 16, 9, is_integer=True),
    Mode.MEMORY_LEAK: StrengthRange("a rate in MB/s", 0.1, 200, 20),
    Mode.THROTTLE: StrengthRange("a slowdown factor", 1.5, 20, 10),
    Mode.CORRUPT_OUTPUT: StrengthRange("the share of probability that is misplaced", 0.1, 1, 1),
    Mode.LATENCY: StrengthRange("an added round-trip time in seconds", 0.01, 5, 0.5),
    Mode.LOSS: StrengthRange("the share of messages that are lost", 0.01, 0.5, 0.2),
}
MAX_DIAGNOSIS_DELAY_S = 5.0
"""A gray failure is diagnosed from a trace, so its incident may open this long after it ends."""


def parse_mode(kind: str, name: str) -> Mode:
    """Return the mode `name` of the hazard `kind`. Raises `InputError` if it has no such mode."""
    if kind not in MODES_BY_KIND:
        raise InputError(f"{kind} has no modes: only {', '.join(MODES_BY_KIND)} have them")
    *others, last = modes = MODES_BY_KIND[Kind(kind)]
    if name not in modes:
        raise InputError(f"{kind} has no mode {name!r}: choose {', '.join(others)} or {last}")
    return Mode(name)


def resolve_strength(mode: Mode, strength: float | None) -> float:
    """Return `strength` or, if it is None, the default of `mode`, which is 0 if it has no strength.

    Raises `InputError` if `strength` is outside the range of `mode`.
    """
    limits = STRENGTH_RANGES.get(mode)
    if strength is None:
        return limits.default if limits else 0.0
    if limits is None:
        raise InputError(f"{mode} has no strength: only {', '.join(STRENGTH_RANGES)} have one")
    limits.validate_strength(mode, strength)
    return strength
