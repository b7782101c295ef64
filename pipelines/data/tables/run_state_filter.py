"""Finds the rows in which a machine was stopped, from a condition such as `speed>100`."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from pipelines.arrays import Bools
from pipelines.data import name_matching
from pipelines.data.run_state import RunState, evaluate_run_condition, format_incomparable_flag
from pipelines.data.tables.schema_inference import encode_categorical, matches_name_pattern
from pipelines.data.tables.sensor_selection import require_numeric_column
from pipelines.data.value_parsing import COMPARISONS, parse_run_condition, parse_threshold
from pipelines.errors import InputError

MAX_STATES = 6
"""A column with more distinct values is a sensor, such as a speed, rather than a state flag."""

_RUNNING_FLAG_PATTERN = r"(?:is |machine |motor )?running"
_STATE_PATTERN = r"(?:machine |run |operating )?(?:state|status|mode)"


def infer_run_condition(columns: Mapping[str, pd.Series]) -> str | None:
    """Return a condition on a `running` flag or on a state with the value `stopped`, or None."""
    for name, cells in columns.items():
        if matches_name_pattern(name, _RUNNING_FLAG_PATTERN) and cells.nunique() <= MAX_STATES:
            return name
        if (
            matches_name_pattern(name, _STATE_PATTERN)
            and name_matching.find_name_index("stopped", encode_categorical(cells).names)
            is not None
        ):
            return f"{name}!=stopped"
    return None


def find_stopped_rows(condition: str, cells: pd.Series, decimal_separator: str | None) -> Bools:
    """Return a mask of the `cells` that fail `condition`.

    A missing value counts as running, so that a failed sensor does not hide the machine's data.
    Raise `InputError` if no cell has the type of an `=` condition's value.
    """
    column, comparison, value = parse_run_condition(condition)
    if comparison in COMPARISONS:
        threshold, values = (
            parse_threshold(comparison, value),
            require_numeric_column(column, cells, decimal_separator).values,
        )
        return np.asarray(~COMPARISONS[comparison](values, threshold) & ~np.isnan(values))
    flags = encode_categorical(cells)
    states = [evaluate_run_condition(condition, name) for name in flags.names]
    stopped_states = {RunState.STOPPED}
    if comparison != "!=" and RunState.INCOMPARABLE in states:
        if RunState.RUNNING not in states:
            flag = flags.names[states.index(RunState.INCOMPARABLE)]
            raise InputError(format_incomparable_flag(condition, flag))
        stopped_states.add(RunState.INCOMPARABLE)
    return np.array([*(state in stopped_states for state in states), False])[flags.codes]
