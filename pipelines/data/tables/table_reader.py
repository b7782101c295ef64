"""Reads a wide or long-form table into `RawRecords`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipelines.data import name_matching
from pipelines.data.audit.overrides import split_angle_column
from pipelines.data.dataset import ReadOptions
from pipelines.data.dataset_builder import RawRecords, find_absent_optional_channels
from pipelines.data.tables import run_state_filter
from pipelines.data.tables.historian import (
    SensorSamples,
    assign_series_ids,
    pivot_to_wide,
)
from pipelines.data.tables.number_parsing import (
    NumericColumn,
    format_missing_marker_notes,
    parse_numeric_column,
)
from pipelines.data.tables.schema_inference import (
    NAMED_ROLES,
    encode_categorical,
)
from pipelines.data.tables.sensor_selection import (
    require_numeric_column,
    select_sensor_columns,
)
from pipelines.data.tables.table_columns import TableColumns
from pipelines.data.tables.time_zones import convert_to_utc
from pipelines.data.value_parsing import parse_run_condition
from pipelines.errors import InputError, Message, Setting


def read_table(
    path: Path,
    read_options: ReadOptions,
    channels: Sequence[str] | None,
    has_labels: bool = False,
    complete_lines_only: bool = False,
) -> RawRecords:
    """Read the table at `path`: for prediction with a bundle's `channels`, else for training.

    Set `has_labels` if the class comes from outside the table, such as the directory name.
    """
    table = TableColumns(path, read_options, channels, complete_lines_only)
    times = table.parse_time_column(read_options)
    label_name = (
        None
        if read_options.events or not read_options.label
        else table.find_column(read_options.label, Setting("label"))
    )
    label = encode_categorical(table.cells[label_name]) if label_name else None
    excluded_names = {
        label_name,
        *(table.find_column(name, Setting("ignore")) for name in read_options.ignore),
    }
    if read_options.events and read_options.label:
        excluded_names |= {
            name
            for name in table.sensor_candidates
            if name_matching.normalize_name(name)
            == name_matching.normalize_name(read_options.label)
        }
    names_by_setting = {
        "keep": read_options.keep,
        "counter_columns": read_options.counter_columns,
        "angle_columns": [split_angle_column(text)[0] for text in read_options.angle_columns],
    }
    keep = {
        table.find_column(name, Setting(setting)) or name
        for setting, names in names_by_setting.items()
        for name in names
    }
    candidates = {
        name: table.cells[name] for name in table.sensor_candidates if name not in excluded_names
    }

    run_condition = read_options.running
    if run_condition is None and times is not None and channels is None:
        run_condition = run_state_filter.infer_run_condition(
            {name: cells for name, cells in candidates.items() if name not in keep}
        )
    run_column = (
        table.find_column(parse_run_condition(run_condition)[0], Setting("running"))
        if run_condition
        else None
    )
    if (
        run_column
        and run_column not in keep
        and table.cells[run_column].nunique() <= run_state_filter.MAX_STATES
    ):
        candidates.pop(run_column, None)
    if run_condition and not run_column:
        table.notes.append(
            f"The column for {run_condition!r} is missing, so all rows count as running."
        )

    if times is None and read_options.period_s and channels is None:
        table.notes.append(Message(t"{Setting('period_s')} is ignored: there is no time column."))

    by_position = channels is not None and _should_match_by_position(table, channels)
    if channels is None or by_position:
        has_labels = has_labels or by_position or bool(label or read_options.events)
        sensor_columns, sensor_notes = select_sensor_columns(
            candidates,
            keep,
            None if table.long_form else label,
            has_labels,
            table.decimal_separator,
        )
    else:
        absent_names = find_absent_optional_channels(read_options, table.sensor_candidates)
        sensor_columns, sensor_notes = _select_bundle_channels(
            table,
            [name for name in channels if name not in absent_names],
            read_options.optional_channels,
        )
    table.reject_duplicate_names([*sensor_columns, label_name or ""])

    inferred_options = {role: table.roles.get(role) for role in NAMED_ROLES}
    inferred_options |= {
        "running": run_condition,
        "date_order": (times and times.date_order) or read_options.date_order,
    }
    group = table.encode_role_column("group")
    records = RawRecords(
        np.empty((len(table.file_rows), 0)),
        None if by_position else tuple(sensor_columns),
        read_options.model_copy(update=inferred_options),
        label=label,
        group=None if group is None else group.codes,
        machine=table.encode_role_column("machine"),
        time=None if times is None else times.values,
        has_dates=times is not None and times.has_dates,
        has_timezone=times is not None and times.has_timezone,
        stopped=run_state_filter.find_stopped_rows(
            run_condition, table.cells[run_column], table.decimal_separator
        )
        if run_condition and run_column
        else None,
        row=np.arange(len(table.file_rows)),
        notes=(*table.notes, *sensor_notes, *format_missing_marker_notes(sensor_columns)),
    )
    if times is not None and read_options.timezone:
        tags = table.long_form.tags if table.long_form else np.zeros(len(records.x), int)
        times = convert_to_utc(times, read_options.timezone, assign_series_ids(records)[0], tags)
        records = replace(records, time=times.values, has_timezone=times.has_timezone)
    sensors = [_build_samples(table, name, readings) for name, readings in sensor_columns.items()]
    return pivot_to_wide(
        records,
        sensors,
        table.get_row_indices(label_name),
        table.get_row_indices(run_column),
        table.long_form,
        channels,
    )


def _should_match_by_position(table: TableColumns, channels: Sequence[str]) -> bool:
    is_unnamed = not table.has_header or tuple(channels) == name_matching.build_channel_names(
        len(channels)
    )
    return is_unnamed and bool(name_matching.find_missing_names(channels, table.sensor_candidates))


def _select_bundle_channels(
    table: TableColumns, channels: Sequence[str], optional_channels: Sequence[str]
) -> tuple[dict[str, NumericColumn], list[str]]:
    """Parse `channels`. In long form an absent tag is all NaN, since it has no rows to read."""
    missing_names = name_matching.find_missing_names(channels, table.sensor_candidates)
    if not table.long_form or len(missing_names) == len(channels):
        missing_names = []
    indices = name_matching.match_channels(
        [name for name in channels if name not in missing_names], table.sensor_candidates
    )
    readings = {
        name: _parse_required_channel(table, name)
        if name_matching.find_name_index(name, optional_channels) is None
        else _parse_optional_channel(table, name)
        for name in (table.sensor_candidates[index] for index in indices)
    }
    readings |= dict.fromkeys(missing_names, NumericColumn(np.zeros(0)))
    return (
        readings,
        [f"No samples for {name_matching.format_list(missing_names)}."] if missing_names else [],
    )


def _parse_optional_channel(table: TableColumns, name: str) -> NumericColumn:
    """Parse the channel `name`, which no result depends on, as all NaN if it is not numeric."""
    try:
        return _parse_required_channel(table, name)
    except InputError:
        return NumericColumn(np.full(len(table.cells[name]), np.nan))


def _parse_required_channel(table: TableColumns, name: str) -> NumericColumn:
    """Parse the channel `name`. Text with at most two distinct values is treated as missing."""
    cells = table.cells[name]
    if column := parse_numeric_column(name, cells, table.decimal_separator):
        return column
    if cells.nunique() <= 2:
        return NumericColumn(np.full(len(cells), np.nan), tuple(map(str, cells.dropna().unique())))
    return require_numeric_column(name, cells, table.decimal_separator)


def _build_samples(table: TableColumns, name: str, readings: NumericColumn) -> SensorSamples:
    is_empty = table.cells[name].isna().to_numpy() if name in table.cells else np.zeros(0, bool)
    return SensorSamples(table.get_row_indices(name), readings.values, is_empty)
