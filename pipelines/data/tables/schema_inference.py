"""Infers the time, machine, group, tag, value and quality columns that the user did not name."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from pipelines.data import name_matching
from pipelines.data.dataset import ReadOptions
from pipelines.data.labels import Categorical
from pipelines.data.tables.number_parsing import parse_numeric_column
from pipelines.data.tables.quality_columns import QUALITY_PATTERN
from pipelines.data.tables.time_notations import is_clock_column, is_date_column, is_time_column
from pipelines.data.tables.time_parsing import is_subsecond_column, matches_time_format
from pipelines.data.value_parsing import parse_run_condition
from pipelines.data.windowing import find_value_changes
from pipelines.errors import InputError, Setting

NAMED_ROLES = ("time", "machine", "group", "tag", "value", "quality")
"""The roles whose column a `ReadOptions` field of the same name specifies."""

_ID_SUFFIX_PATTERN = r"(?: ?(?:id|name|no|nr|number))"
MACHINE_PATTERN = (
    rf"(?:machine|asset|equipment|device|turbine|station){_ID_SUFFIX_PATTERN}?"
    rf"|(?:unit|pump|line){_ID_SUFFIX_PATTERN}"
)
_GROUP_PATTERN = (
    r"(?:run|recording|batch|lot|cycle|trial|session|experiment|group|file|episode|sample|window)"
    rf"{_ID_SUFFIX_PATTERN}?"
)
_TAG_PATTERN = (
    r"(?:tag|sensor|signal|variable|var|point|metric|parameter|channel|item|field)"
    rf"{_ID_SUFFIX_PATTERN}?|name"
)
_VALUE_PATTERN = r"(?:tag ?|sensor ?|var ?)?(?:value|val|reading)"
_SUBSECOND_PATTERN = r"ms|us|msec|milli(?:tm|s|sec|seconds?)?|sec"
_TIMESTAMP_PATTERN = r"time ?stamp(?: \w+)?|date ?time|date|unix ?time|epoch"
_ELAPSED_TIME_PATTERN = (
    r"(?:time|t|ts|elapsed|elapsed time|seconds)(?: (?:s|sec|seconds|ms|us|ns|min|h))?"
)


def infer_column_roles(
    frame: pd.DataFrame,
    read_options: ReadOptions,
    channels: Sequence[str] | None,
    decimal_separator: str | None,
) -> tuple[dict[str, str], list[str]]:
    """Return the column name for each role that has one, and notes on what was inferred.

    With `channels` (prediction), a missing column that `read_options` names is not an error.
    """
    roles, notes, header = dict[str, str](), list[str](), list(frame.columns)
    for role in NAMED_ROLES:
        if (requested_name := getattr(read_options, role)) is None:
            continue
        is_ignored = name_matching.find_name_index(requested_name, read_options.ignore) is not None
        if role == "quality" and is_ignored:
            continue
        if channels is None or name_matching.find_name_index(requested_name, header) is not None:
            roles[role] = header[
                name_matching.require_name_index(requested_name, header, Setting(role))
            ]
        elif role not in ("tag", "value"):
            notes.append(f"The {role} column {requested_name!r} is missing.")
    reserved_names = find_reserved_columns(header, read_options, channels)
    available_columns = [name for name in header if name not in reserved_names]

    def infer_role(
        role: str, pattern: str, predicate: Callable[[str], bool] = lambda _: True
    ) -> None:
        matches = (
            name
            for name in available_columns
            if name not in roles.values()
            and matches_name_pattern(name, pattern)
            and predicate(name)
        )
        if role not in roles and (name := next(matches, None)):
            roles[role] = name
            if channels is None:
                notes.append(f"Column {name!r} is used as the {role}.")

    if time_format := read_options.time_format:
        infer_role("time", ".*", lambda name: matches_time_format(frame[name], time_format))
    infer_role("time", _TIMESTAMP_PATTERN, lambda name: frame[name].count() > 0)
    infer_role("time", _ELAPSED_TIME_PATTERN, lambda name: is_time_column(frame[name]))
    text_time_columns = (
        []
        if "time" in roles
        else [
            name
            for name in available_columns
            if is_time_column(frame[name]) and frame[name].notna().mean() > 0.9
        ]
    )
    infer_role(
        "time",
        _ELAPSED_TIME_PATTERN,
        lambda name: (
            _is_mostly_increasing(name, frame[name], decimal_separator)
            and all(_has_finer_steps(name, other, frame) for other in text_time_columns)
        ),
    )
    infer_role(
        "time", ".*", lambda name: name in text_time_columns and not is_clock_column(frame[name])
    )
    infer_role("time", ".*", lambda name: name in text_time_columns)
    if channels is None:  # Times in an unknown notation must not be dropped as text.
        infer_role("time", "time|zeit|datum", lambda name: _has_distinct_digit_groups(frame[name]))
    if "time" in roles and is_date_column(frame[roles["time"]]):
        infer_role("clock", ".*", lambda name: is_clock_column(frame[name]))
    elif (
        "time" in roles
        and time_format
        and not matches_time_format(frame[roles["time"]], time_format)
    ):
        infer_role("clock", "time")
    if "time" in roles and is_time_column(frame[roles["time"]]):
        infer_role(
            "subsecond",
            _SUBSECOND_PATTERN,
            lambda name: (
                header.index(name) - 1 == header.index(roles.get("clock", roles["time"]))
                and is_subsecond_column(name, frame[name], decimal_separator)
            ),
        )
    infer_role("machine", MACHINE_PATTERN, lambda name: _is_categorical(frame[name]))
    min_run_length = max(2, read_options.window or 1)
    infer_role(
        "group",
        _GROUP_PATTERN,
        lambda name: (
            _is_categorical(frame[name])
            and _compute_median_run_length(name, frame, roles) >= min_run_length
        ),
    )
    unassigned_columns = [name for name in available_columns if name not in roles.values()]
    if "value" in roles or (
        any(matches_name_pattern(name, _VALUE_PATTERN) for name in unassigned_columns)
        and all(
            matches_name_pattern(name, f"{_VALUE_PATTERN}|{_ELAPSED_TIME_PATTERN}")
            or is_time_column(frame[name])
            or not _has_fractional_values(frame[name])
            for name in unassigned_columns
        )
    ):
        infer_role(
            "tag",
            _TAG_PATTERN,
            lambda name: "time" in roles and _is_categorical(frame[name], 1),
        )
    if "tag" in roles:
        infer_role("value", _VALUE_PATTERN)
        infer_role("quality", QUALITY_PATTERN, lambda name: not _has_fractional_values(frame[name]))
    if {"tag", "value"} & {*roles} and not {"tag", "value", "time"} <= {*roles}:
        raise InputError(
            t"a long-form table needs three columns: set {Setting('time')}, {Setting('tag')} "
            t"and {Setting('value')}."
        )
    if "time" in roles and ("tag" in roles or (read_options.window or 1) > 1):
        _reject_mixed_machines(
            frame, roles, [n for n in available_columns if n not in roles.values()]
        )
    return roles, notes


def find_reserved_columns(
    header: Sequence[str], read_options: ReadOptions, channels: Sequence[str] | None
) -> set[str]:
    """Return the columns of `header` that an option or a bundle names, so they get no role."""
    names = [read_options.label or "", *read_options.ignore, *read_options.keep, *(channels or ())]
    if read_options.running:
        names.append(parse_run_condition(read_options.running)[0])
    indices = name_matching.find_name_indices(names, header)
    return {header[index] for index in indices if index is not None}


def _reject_mixed_machines(
    frame: pd.DataFrame, roles: dict[str, str], unassigned_columns: list[str]
) -> None:
    """Raise `InputError` if an unassigned column distinguishes rows that share a timestamp.

    Such rows probably belong to different machines, and must not share a window.
    """
    key_columns = [name for role, name in roles.items() if role not in ("value", "quality")]
    time = frame[roles["time"]]
    if "tag" not in roles and (time == time.shift()).mean() < 0.3:
        return
    if not unassigned_columns or frame.duplicated(key_columns).mean() < 0.3:
        return
    for name in unassigned_columns:
        if (
            _is_categorical(frame[name], 10)
            and frame.duplicated([*key_columns, name]).mean() < 0.01
        ):
            raise InputError(
                t"many rows share a timestamp and differ in column {name!r}. If it identifies "
                t"a machine, add {Setting('machine', name)}; if a run, {Setting('group', name)}; "
                t"if a sensor, {Setting('tag', name)} with {Setting('value')}; "
                t"otherwise {Setting('ignore', name)}."
            )


def matches_name_pattern(name: str, pattern: str) -> bool:
    return re.fullmatch(pattern, " ".join(name_matching.split_words(name))) is not None


def encode_categorical(cells: pd.Series) -> Categorical:
    codes, distinct = cells.factorize()
    return Categorical.from_raw_codes(codes, [_expand_exponent(str(name)) for name in distinct])


def _expand_exponent(text: str) -> str:
    """Return an integer that a spreadsheet wrote like `6.20E+01` as digits, other `text` as is."""
    if re.fullmatch(r"-?\d(?:[.,]\d+)?[eE]\+0?\d", text):
        number = float(text.replace(",", "."))
        return str(int(number)) if number.is_integer() else text
    return text


def _is_categorical(cells: pd.Series, min_rows_per_value: int = 2) -> bool:
    """Return whether `cells` are text or integers, averaging `min_rows_per_value` or more each."""
    return 0 < cells.nunique() * min_rows_per_value <= len(cells) and not _has_fractional_values(
        cells
    )


def _has_fractional_values(cells: pd.Series) -> bool:
    sample = cells.iloc[:: len(cells) // 500 + 1].astype("str")
    return bool(sample.str.fullmatch(r"-?\d+[.,]\d*[1-9]\d*").mean() > 0.3)


def _compute_median_run_length(name: str, frame: pd.DataFrame, roles: dict[str, str]) -> float:
    """Return the median count of consecutive equal values per machine, or 0 if any is null."""
    codes = frame[name].factorize()[0]
    if machine := roles.get("machine"):
        codes = codes[np.argsort(frame[machine].factorize()[0], kind="stable")]
    return (
        0
        if (codes < 0).any()
        else float(np.median(np.bincount(find_value_changes(codes).cumsum())[1:]))
    )


def _has_distinct_digit_groups(cells: pd.Series) -> bool:
    """Return whether the leading `cells` vary, and each has three or more groups of digits."""
    leading_cells = cells.iloc[:200].astype("str")
    return bool(leading_cells.str.count(r"\d+").min() >= 3 and leading_cells.nunique() > 1)


def _has_finer_steps(name: str, other_name: str, frame: pd.DataFrame) -> bool:
    """Return whether column `name` has clearly more distinct leading values than `other_name`."""
    leading_rows = frame.iloc[:1000]
    return bool(leading_rows[name].nunique() > 1.1 * leading_rows[other_name].nunique())


def _is_mostly_increasing(name: str, cells: pd.Series, decimal_separator: str | None) -> bool:
    """Return whether 85% of the changes are increases, as for a time `t` but not a temperature."""
    readings = parse_numeric_column(name, cells, decimal_separator)
    if readings is None:
        return False
    steps = np.diff(readings.values)
    return bool(np.count_nonzero(steps > 0) >= 0.85 * np.count_nonzero(steps) > 0)
