"""Value parsing shared by tables and live sources: missing values, flags and Unix times."""

import operator
import re

from pipelines.errors import InputError, Setting

MISSING_VALUE_PATTERN = (
    r"#.*|[-?*.]+|n/?a|nan|null|none|[-+]?inf(?:inity)?|missing|no data|err(?:or)?|bad.*"
    r"|.*time ?out|.*fail(?:ed)?|shutdown|scan off|not connect.*|(?:over|under) ?range"
)
"""Text that historians and spreadsheets write for a missing value."""

BOOLEAN_WORDS = {
    **dict.fromkeys(["true", "on", "yes", "open", "running", "run", "active"], 1.0),
    **dict.fromkeys(["false", "off", "no", "closed", "stopped", "stop", "inactive"], 0.0),
}

COMPARISONS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}


def parse_run_condition(condition: str) -> tuple[str, str, str]:
    """Split `condition` into (column, comparison, value). A column alone means `column>0`."""
    column, *remaining = (
        part.strip() for part in re.split(r"(>=|<=|!=|==?|>|<)", condition, maxsplit=1)
    )
    return (column, remaining[0], remaining[1]) if remaining else (column, ">", "0")


def parse_threshold(comparison: str, value: str) -> float:
    try:
        return float(value)
    except ValueError as error:
        raise InputError(
            t"{Setting('running')} needs a number after {comparison}, as in 'speed>0.5', "
            t"not {value!r}."
        ) from error


def infer_unix_ticks_per_second(min_value: float, max_value: float) -> float | None:
    """Return the ticks per second that make the range a Unix time in 1979 to 2096, or None."""
    return next(
        (unit for unit in (1, 1e3, 1e6, 1e9) if 3e8 < min_value / unit <= max_value / unit < 4e9),
        None,
    )
