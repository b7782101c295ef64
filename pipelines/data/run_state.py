"""Evaluates a run condition, such as `speed>100` or `state=auto`, on one value of its flag.

Publishers spell a flag differently from the training file: `1`, `1.0`, `true` and `on` are equal.
Only `RunState.STOPPED` excludes a row, so that a failed flag does not suppress monitoring.
"""

import contextlib
import functools
import math
import re
from enum import Enum, auto

from pipelines.data.name_matching import normalize_name
from pipelines.data.sentinel_values import SENTINEL_VALUES
from pipelines.data.value_parsing import (
    BOOLEAN_WORDS,
    COMPARISONS,
    MISSING_VALUE_PATTERN,
    parse_run_condition,
    parse_threshold,
)
from pipelines.errors import Message, Setting

_BOOLEAN_LITERALS = ("true", "false")


class RunState(Enum):
    RUNNING = auto()
    STOPPED = auto()
    MISSING = auto()
    INCOMPARABLE = auto()
    """The value is a number where the condition has a name, or the reverse."""


def evaluate_run_condition(condition: str, value: object) -> RunState:
    """Return the state that the flag's `value` indicates.

    An enumeration may be given as `NAME_NUMBER`, as in OPC UA's JSON encoding.
    """
    return _evaluate_text(condition, "null" if value is None else str(value).strip()[:200])


def format_incomparable_flag(condition: str, value: object) -> Message:
    column, text = parse_run_condition(condition)[0], str(value)[:40]
    return Message(
        t"the running flag {column!r} is {text!r}, which cannot be compared with the condition "
        t"{condition!r}. If that value means running, add {Setting('running', f'{column}={text}')}."
    )


@functools.lru_cache(256)
def _evaluate_text(condition: str, text: str) -> RunState:
    _, comparison, operand = parse_run_condition(condition)
    if comparison not in COMPARISONS and normalize_name(text) == normalize_name(operand):
        return _to_run_state(comparison != "!=")
    if enumeration := re.fullmatch(r"(\D.*)_(\d+)", text):
        is_named_flag = (comparison, operand) == (">", "0") and enumeration[
            1
        ].lower() in BOOLEAN_WORDS
        text = enumeration[1 if is_named_flag or _parse_float(operand) is None else 2]
    number, word = _parse_float(text), text.lower()
    if not text or re.fullmatch(MISSING_VALUE_PATTERN, word) or number in SENTINEL_VALUES:
        return RunState.MISSING
    if comparison in COMPARISONS:
        compare, threshold = COMPARISONS[comparison], parse_threshold(comparison, operand)
        if number is not None:
            return _to_run_state(compare(number, threshold))
        if word not in BOOLEAN_WORDS:
            return RunState.INCOMPARABLE
        separates_booleans = compare(0, threshold) != compare(1, threshold)
        flag = BOOLEAN_WORDS[word]
        return _to_run_state(compare(flag, threshold) if separates_booleans else flag == 1)
    is_equal = _compare_states(word, operand.lower())
    if is_equal is not None:
        return _to_run_state(is_equal == (comparison != "!="))
    return _to_run_state(word == "true") if word in _BOOLEAN_LITERALS else RunState.INCOMPARABLE


def _compare_states(*words: str) -> bool | None:
    """Return whether two lower-case `words` are the same state, or None if their types differ."""
    numbers = [_parse_float(word) for word in words]
    if None not in numbers:
        return numbers[0] == numbers[1]
    if numbers == [None, None] and set(words).isdisjoint(_BOOLEAN_LITERALS):
        return normalize_name(words[0]) == normalize_name(words[1])
    flags = {BOOLEAN_WORDS.get(word, number) for word, number in zip(words, numbers, strict=True)}
    return len(flags) == 1 if flags <= {0, 1} else None


def _parse_float(text: str) -> float | None:
    with contextlib.suppress(ValueError):
        return number if math.isfinite(number := float(text)) else None
    return None


def _to_run_state(is_running: bool) -> RunState:
    return RunState.RUNNING if is_running else RunState.STOPPED
