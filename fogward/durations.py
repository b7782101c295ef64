"""Parses the durations that command-line options take, such as `90s`, `2m` and `1.5h`."""

import math
import re
from decimal import Decimal

DURATION_EXAMPLES = "500ms, 90s, 2m, 1.5h, 7d"
_SECONDS_PER_UNIT: dict[str, Decimal | int] = {
    "ms": Decimal("0.001"),
    "s": 1,
    "m": 60,
    "min": 60,
    "h": 3600,
    "d": 86_400,
    "w": 604_800,
}


def parse_duration(text: str, min_s: float = 0, max_s: float = math.inf) -> float:
    """Return the seconds in `text`, a number with an optional unit. The default unit is `s`.

    Raises:
        ValueError: if `text` is not a finite duration from `min_s` to `max_s` inclusive.
    """
    number, unit, _ = re.split(r"([a-z]*)$", text.strip(), maxsplit=1)
    try:
        seconds = float(Decimal(number) * _SECONDS_PER_UNIT[unit or "s"])
    except ArithmeticError, KeyError:
        seconds = math.nan
    if not math.isfinite(seconds):
        raise ValueError(
            f"{text!r} is not a duration. Give a finite number of seconds, or a number with a "
            f"unit: {DURATION_EXAMPLES}."
        )
    if seconds < min_s:
        raise ValueError(f"{text!r} is below the minimum of {min_s:g} s.")
    if seconds > max_s:
        raise ValueError(f"{text!r} is above the maximum of {max_s:,.0f} s.")
    return seconds
