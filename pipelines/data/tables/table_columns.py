"""Gives access to a table's columns by name and by role, after quality codes are applied."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pipelines.arrays import Ints
from pipelines.data import name_matching
from pipelines.data.dataset import ReadOptions
from pipelines.data.labels import MISSING_CODE, Categorical
from pipelines.data.tables.file_formats import read_raw_table
from pipelines.data.tables.historian import (
    LongFormRows,
    split_by_tag,
)
from pipelines.data.tables.number_parsing import (
    IGNORE_COLUMN_HINT,
    detect_decimal_separator,
)
from pipelines.data.tables.quality_columns import (
    find_described_sensor,
    find_wide_quality_columns,
    mask_unusable_values,
)
from pipelines.data.tables.schema_inference import (
    encode_categorical,
    find_reserved_columns,
    infer_column_roles,
)
from pipelines.data.tables.time_parsing import (
    TimeColumn,
    add_subseconds,
    join_date_and_clock,
    parse_times,
)
from pipelines.errors import InputError, MalformedRowsError, Setting


class TableColumns:
    """A table's columns by name. In a long-form table, each tag is also a column."""

    def __init__(
        self,
        path: Path,
        read_options: ReadOptions,
        channels: Sequence[str] | None,
        complete_lines_only: bool,
    ) -> None:
        expected_names = [
            read_options.label,
            read_options.time,
            read_options.group,
            *(channels or ()),
        ]
        table = read_raw_table(
            path, read_options, [name for name in expected_names if name], complete_lines_only
        )
        self._frame, self._duplicate_names = table.frame, table.duplicate_names
        self._is_training = channels is None
        self.has_header = table.has_header
        self.file_rows: Ints = table.frame.index.to_numpy()
        self.cells = {str(name): cells for name, cells in table.frame.items()}
        self.decimal_separator = detect_decimal_separator(self.cells, read_options.decimal)
        self.roles, role_notes = infer_column_roles(
            table.frame, read_options, channels, self.decimal_separator
        )
        self.notes = [*table.notes, *role_notes]
        self.reject_duplicate_names([*self.roles.values()])
        self.sensor_candidates = [name for name in self.cells if name not in self.roles.values()]
        """The tags of a long-form table, or else the columns that have no role."""
        self.long_form: LongFormRows | None = None
        if "tag" in self.roles:
            if "quality" in self.roles:
                self._apply_quality(self.roles["quality"], [self.roles["value"]], read_options)
            tags, self.long_form = split_by_tag(
                self.cells[self.roles["tag"]], self.cells[self.roles["value"]]
            )
            self.cells |= tags
            self.sensor_candidates = list(tags)
        else:
            self._apply_wide_quality_columns(read_options, channels)

    def _apply_wide_quality_columns(
        self, read_options: ReadOptions, channels: Sequence[str] | None
    ) -> None:
        reserved_names = find_reserved_columns(self.sensor_candidates, read_options, channels)
        sensor_by_quality, notes = find_wide_quality_columns(
            self._frame, self.sensor_candidates, reserved_names
        )
        self.notes += notes
        if sensor_by_quality and self._is_training:
            names = name_matching.format_list(list(sensor_by_quality))
            self.notes.append(f"Used as quality codes: {names}.")
        if name := self.roles.get("quality"):
            sensor_by_quality[name] = find_described_sensor(name, self.sensor_candidates)
        self.sensor_candidates = [n for n in self.sensor_candidates if n not in sensor_by_quality]
        sensors = name_matching.find_missing_names(
            self.sensor_candidates, [read_options.label or ""]
        )
        for name, sensor in sensor_by_quality.items():
            self._apply_quality(name, [sensor] if sensor else sensors, read_options)

    def _apply_quality(
        self, quality_name: str, value_names: Sequence[str], read_options: ReadOptions
    ) -> None:
        columns, notes = mask_unusable_values(
            {name: self.cells[name] for name in value_names},
            self._frame[quality_name],
            read_options,
        )
        self.cells |= columns
        self.notes += notes

    def find_column(self, name: str, setting: Setting) -> str | None:
        """Return the header's spelling of `name`. If absent, raise in training, else
        return None.
        """
        header = list(self.cells)
        if not self._is_training and name_matching.find_name_index(name, header) is None:
            return None
        return header[name_matching.require_name_index(name, header, setting)]

    def reject_duplicate_names(self, used_names: Sequence[str]) -> None:
        if duplicates := self._duplicate_names.intersection(used_names):
            raise InputError(
                f"more than one column is called {min(duplicates)!r}. Rename all but one."
            )

    def get_row_indices(self, name: str | None) -> Ints:
        """Return the row indices of the cells of column `name`. A tag has a subset of the rows."""
        if name not in self.cells:
            return np.zeros(0, int)
        return np.searchsorted(self.file_rows, self.cells[name].index.to_numpy())

    def parse_time_column(self, read_options: ReadOptions) -> TimeColumn | None:
        if "time" not in self.roles:
            if self._is_training and (read_options.time_format or read_options.timezone):
                setting = Setting("time_format" if read_options.time_format else "timezone")
                raise InputError(
                    t"{setting} requires a time column. Name it with {Setting('time')}."
                )
            return None
        cells = self._frame[self.roles["time"]]
        if "clock" in self.roles:
            cells = join_date_and_clock(cells, self._frame[self.roles["clock"]])
        times = parse_times(self.roles["time"], cells, read_options, self.decimal_separator)
        if name := self.roles.get("subsecond"):
            return add_subseconds(times, name, self._frame[name], self.decimal_separator)
        return times

    def encode_role_column(self, role: str) -> Categorical | None:
        if role not in self.roles:
            return None
        column = encode_categorical(self._frame[self.roles[role]])
        if (is_missing := column.codes == MISSING_CODE).any():
            raise MalformedRowsError(
                t"row {self.file_rows[is_missing][0]:,} has no {role} "
                t"in column {self.roles[role]!r}. "
                t"Fill it in{IGNORE_COLUMN_HINT}.",
                self.file_rows[is_missing],
            )
        return column
