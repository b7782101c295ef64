"""Reads a table with `time` and `performance` columns as a `PerformanceCurve`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from orchestrator.monitoring.resilience import PerformanceCurve
from pipelines.arrays import Floats
from pipelines.data import name_matching
from pipelines.data.dataset import ReadOptions
from pipelines.data.tables.file_formats import RawTable, read_raw_table
from pipelines.data.tables.number_parsing import detect_decimal_separator
from pipelines.data.tables.sensor_selection import require_numeric_column
from pipelines.data.tables.time_parsing import parse_times
from pipelines.errors import InputError, Setting

CURVE_COLUMNS = ("time", "performance")


def read_curve(
    path: Path, read_options: ReadOptions, timestamps: Sequence[str]
) -> tuple[PerformanceCurve, list[float]]:
    """Return the curve in `path`, and `timestamps` parsed like its time column, both in seconds.

    Rows may be in any order. Of the rows that share a time, the last is used.
    """
    try:
        table = read_raw_table(path, read_options, CURVE_COLUMNS)
        time_column, performance_column = _find_curve_columns(table)
        frame = table.frame
        separator = detect_decimal_separator(
            {name: frame[name] for name in (time_column, performance_column)}, read_options.decimal
        )
        times = parse_times(time_column, frame[time_column], read_options, separator)
        values = require_numeric_column(
            performance_column, frame[performance_column], separator
        ).values
        if len(invalid_rows := frame.index[~np.isfinite(values) | (values < 0)]):
            raise InputError(
                f"row {invalid_rows[0]:,} has no performance of 0 or more: correct or delete it."
            )
    except InputError as error:
        raise InputError(t"in {path}, {error}") from error
    seconds, last_indices = np.unique(_convert_to_seconds(times.values)[::-1], return_index=True)
    curve = PerformanceCurve(seconds, values[::-1][last_indices])
    if not timestamps:
        return curve, []
    format_error = t"{Setting('mitigated_at')} must have the format of the times in {path}"
    try:
        parsed_timestamps = parse_times(
            time_column,
            pd.Series(timestamps, dtype="str"),
            read_options.model_copy(update={"date_order": times.date_order}),
            separator or ".",
        )
    except InputError as error:
        raise InputError(format_error) from error
    if parsed_timestamps.has_dates != times.has_dates:
        raise InputError(format_error)
    return curve, _convert_to_seconds(parsed_timestamps.values).tolist()


def _find_curve_columns(table: RawTable) -> list[str]:
    header = list(table.frame.columns)
    if not table.has_header and len(header) == len(CURVE_COLUMNS):
        return header
    matches_by_column = [
        [
            name
            for name in header
            if any(word.startswith(required_name) for word in name_matching.split_words(name))
        ]
        for required_name in CURVE_COLUMNS
    ]
    if any(
        len(matches) != 1 or matches[0] in table.duplicate_names for matches in matches_by_column
    ):
        raise InputError(
            "exactly one column must be named 'time' and one 'performance'; "
            f"the columns are {name_matching.format_list(header)}."
        )
    return [name for (name,) in matches_by_column]


def _convert_to_seconds(times: np.typing.NDArray[np.datetime64]) -> Floats:
    return times.astype(np.int64) / 1e6
