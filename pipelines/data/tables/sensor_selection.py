"""Selects the columns to train on, excluding ids and label copies, which leak the class."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from pipelines.arrays import Floats
from pipelines.data import name_matching
from pipelines.data.labels import MISSING_CODE, Categorical
from pipelines.data.limits import MAX_CLASSES
from pipelines.data.tables.number_parsing import NumericColumn, parse_numeric_column
from pipelines.data.tables.schema_inference import matches_name_pattern
from pipelines.data.tables.time_notations import is_time_column
from pipelines.errors import InputError, Message, Setting

_ID_PATTERN = (
    r"(?:.* )?(?:id|uid|udi|idx)|index|unnamed(?: [01])?|serial(?: .*)?"
    r"|(?:row|run|batch|lot|sample|record|part|trial|cycle)(?: no| nr| number| index)?"
)
_LABEL_PATTERN = (
    r"(?:.* )?(?:label|class|fault|faulty|failure|anomaly|defect|attack)s?(?: .*)?"
    r"|(?:att|event) flag"
    r"|y|target|changepoint|condition|health|status|state|quality|result|outcome"
)


def select_sensor_columns(
    columns: Mapping[str, pd.Series],
    keep: set[str],
    label: Categorical | None,
    has_labels: bool,
    decimal_separator: str | None,
) -> tuple[dict[str, NumericColumn], list[str]]:
    """Return the sensor columns, including all of `keep`, and notes on the excluded columns.

    `label` has one entry per row. Without `has_labels`, a label-like column raises `InputError`.
    """
    readings: dict[str, NumericColumn] = {}
    excluded_by_reason: dict[str, list[str]] = {}
    for name, cells in columns.items():
        if name in keep:
            readings[name] = require_numeric_column(name, cells, decimal_separator)
            continue
        is_time = is_time_column(cells)
        parsed = None if is_time else parse_numeric_column(name, cells, decimal_separator)
        if not (has_labels or is_time) and _is_possible_label(name, cells, parsed):
            raise InputError(
                t"column {name!r} may hold labels, such as {str(cells.dropna().iloc[0])[:40]!r}. "
                t"Add {Setting('label', name)} if it does, or {Setting('ignore', name)} "
                t"if all the data is healthy."
            )
        if parsed is None:
            excluded_by_reason.setdefault("times" if is_time else "text", []).append(name)
        elif reason := _find_exclusion_reason(name, parsed.values, label):
            excluded_by_reason.setdefault(
                Message(t"{reason} ({Setting('keep')} makes it a sensor)"), []
            ).append(name)
        else:
            readings[name] = parsed
    notes: list[str] = [
        Message(t"Excluded as {description}: {name_matching.format_list(names)}.")
        for description, names in excluded_by_reason.items()
    ]
    if not has_labels and (
        discrete_names := [n for n, column in readings.items() if _has_few_values(column.values)]
    ):
        notes.append(
            f"Used as sensors, but may be labels: {name_matching.format_list(discrete_names)}."
        )
    if not readings:
        raise InputError(sum((t" {note}" for note in notes), t"no column holds sensor readings."))
    return readings, notes


def require_numeric_column(
    name: str, cells: pd.Series, decimal_separator: str | None
) -> NumericColumn:
    readings = parse_numeric_column(name, cells, decimal_separator)
    if readings is None:
        raise InputError(
            f"column {name!r} must hold numbers, but row {cells.dropna().index[0]} has "
            f"{str(cells.dropna().iloc[0])[:40]!r}."
        )
    return readings


def _is_possible_label(name: str, cells: pd.Series, readings: NumericColumn | None) -> bool:
    if readings is None:
        return 1 < cells.nunique() <= min(MAX_CLASSES, cells.count() / 2)
    is_code = _is_integer_valued(readings.values) or bool(np.isnan(readings.values).all())
    return matches_name_pattern(name, _LABEL_PATTERN) and is_code and cells.nunique() > 1


def _find_exclusion_reason(name: str, values: Floats, label: Categorical | None) -> str | None:
    if matches_name_pattern(name, _ID_PATTERN) and _is_integer_valued(values):
        return "an id"
    if (
        matches_name_pattern(name, _LABEL_PATTERN)
        and _is_integer_valued(values)
        and len(pd.unique(values)) <= MAX_CLASSES
    ):
        return "a label by its name"
    if label is not None and _is_determined_by_label(values, label):
        return "a copy of the label"
    if _is_row_counter(values):
        return "a counter"
    return None


def _has_few_values(values: Floats) -> bool:
    return _is_integer_valued(values) and 1 < len(pd.unique(values)) <= min(10, len(values) / 10)


def _is_integer_valued(values: Floats) -> bool:
    finite_values = values[np.isfinite(values)]
    return bool(len(finite_values) and (finite_values == finite_values.round()).all())


def _is_row_counter(values: Floats) -> bool:
    """Return whether `values` has a nearly constant increment, allowing for restarts and skips."""
    steps = np.diff(np.nan_to_num(values[:5_000], posinf=0, neginf=0))
    if len(steps) < 8 or (step := np.median(steps)) == 0:
        return False
    is_constant_step = np.isclose(steps, step, rtol=1e-3, atol=0)
    is_restart = values[1:5_000] == values[0]
    return bool(
        is_constant_step.mean() >= 0.85
        or (is_constant_step.mean() > 0.6 and (is_constant_step | is_restart).all())
    )


def _is_determined_by_label(values: Floats, label: Categorical) -> bool:
    """Return whether `values` is a non-constant function of `label`, such as a one-hot column."""
    if len(values) != len(label.codes) or len(values) < 5 * len(label.names):
        return False
    is_valid = (label.codes != MISSING_CODE) & ~np.isnan(values)
    values, codes = values[is_valid], label.codes[is_valid]
    class_values = np.zeros(len(label.names))
    class_values[codes] = values
    return bool(
        len(values) and (class_values[codes] == values).all() and (values != values[0]).any()
    )
