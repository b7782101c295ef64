"""Finds a table's column names among a logger's settings, titles, units and other header rows.

The data rows are located first, because they show which columns hold numbers and times. The names
are the row above them that describes those columns best.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pipelines.data.name_matching import normalize_name
from pipelines.data.value_parsing import MISSING_VALUE_PATTERN
from pipelines.errors import TooFewRowsError

HEAD_ROWS = 500
"""The number of leading rows in which the data must start."""

_BODY_ROWS = 100
_SAMPLE_CELLS = 21
_MAX_SETTINGS_ROWS = 2
_MAX_INSPECTED_COLUMNS = 256
_LABELLED_ROW_WEIGHT = 0.02
"""The weight of a number in a row that starts with text, which is usually a setting."""
_NUMBER_OR_DATE_REGEX = re.compile(
    r"[-+\u2212(]? *[.,]?\d(?:[\d\W]|[ET_](?=\W?\d))*(?:Z|(?<=\d) ?[AP]M|(?<=:\d\d) ?[A-Z]{2,4})?$"
    r"|(?:[a-z]{3,9},? )?(?:\d\d?\W+[a-z]{3,9}\W+\d\d|[a-z]{3,9}\.? \d\d?,? \d{4})",
    re.I,
)
_TIME_CELL_REGEX = re.compile(r"\d:\d\d|\d[-/.]\w+[-/.]\d")
_MISSING_VALUE_REGEX = re.compile(MISSING_VALUE_PATTERN, re.I)
_TIME_NAME_REGEX = re.compile(r"time|date|stamp|zeit|datum", re.I)
_NAME_LABEL_REGEX = re.compile(r"(?:ch|channel|tag|trace|signal)\W*(?:no|name)?\W*|names?\W*", re.I)
_UNIT_LABEL_REGEX = re.compile(r"\W*(?:\w|eng\W*)?(?:units?|einheit)\W*", re.I)
_SETTING_LABEL_REGEX = re.compile(
    r".*\b(?:min|max|minimum|maximum|range|span|scale|gain|offset|limit|rate|interval|type|id"
    r"|average|mean)\b.*",
    re.I,
)
_UNIT_REGEX = re.compile(
    r"[\[(].*[\])]|[-%]|.*[°/].{1,4}|deg ?[a-z]*|[mkµu]?(?:[vawgsmnk]|pa|hz|bar|nm|wh)|[cfh]"
    r"|rpm|psi|volts?|amps?|sec|min|max|avg|smp|tot|std|ts|rn",
    re.I,
)
_RULE_REGEX = re.compile(r"[-=_+ ]{3,}")

type _Cells = dict[int, str]
"""The stripped, non-empty cells of a row, by column index."""


@dataclass(frozen=True)
class TableHeader:
    names: list[str] | None
    """None if the table has no header row."""
    rows_above_data: int
    column_count: int
    """The number of cells in a typical data row."""
    subheader_rows: tuple[int, ...] = ()
    """The spreadsheet numbers of the rows between the names and the data, such as units."""
    rows: frozenset[tuple[str, ...]] = frozenset()
    """The non-empty cells of each row above the data, to recognize a repeated header."""
    keys: frozenset[str] = frozenset()
    """The first cells of those rows, if a data row cannot start with such text."""


def find_header(
    leading_rows: Sequence[Sequence[str]], expected_names: Sequence[str]
) -> TableHeader:
    """Locate the header in `leading_rows`, preferring a row with `expected_names`."""
    head = _TableHead(leading_rows, expected_names)
    name_row = head.select_name_row()
    if name_row is None:
        return TableHeader(None, head.find_headerless_start(), head.width)
    subheader_rows = []
    for index in (index for index in head.rows if index > name_row):
        if not head.is_subheader(index):
            break
        subheader_rows.append(index)
    last_row = max([name_row, *subheader_rows])
    header_rows = [tuple(cells.values()) for index, cells in head.rows.items() if index <= last_row]
    starts_with_text = 0 in head.used_columns - head.numeric_columns
    return TableHeader(
        head.merge_names(name_row, subheader_rows),
        last_row + 1,
        head.width,
        tuple(index + 1 for index in subheader_rows),
        frozenset(header_rows),
        frozenset(row[0] for row in header_rows if not (starts_with_text or is_data_cell(row[0]))),
    )


def is_data_cell(cell: str) -> bool:
    """Return whether `cell` is a number, a date or a missing-value marker."""
    return is_number_or_date(cell) or _MISSING_VALUE_REGEX.fullmatch(cell) is not None


def is_number_or_date(cell: str) -> bool:
    return _NUMBER_OR_DATE_REGEX.match(cell) is not None


class _TableHead:
    """The leading rows of a table, and the column types that its data rows show."""

    def __init__(self, raw_rows: Sequence[Sequence[str]], expected_names: Sequence[str]) -> None:
        self._raw_rows = raw_rows
        self._expected_keys = {normalize_name(name) for name in expected_names}
        self.rows: dict[int, _Cells] = {}
        body_rows = self._find_body_rows()
        body = [self.rows[index] for index in body_rows]
        widths = [len(raw_rows[index]) for index in body_rows]
        self.width = max(widths[::-1], key=widths.count)
        self.used_columns = {column for cells in body for column in cells}
        samples = {
            column: [row[column] for row in body if column in row][-_SAMPLE_CELLS:]
            for column in self.used_columns
        }

        def select_columns(predicate: Callable[[str], object]) -> set[int]:
            return {
                column
                for column, cells in samples.items()
                if _is_majority([bool(predicate(cell)) for cell in cells])
            }

        self.numeric_columns = select_columns(is_data_cell)
        self._time_columns = select_columns(_TIME_CELL_REGEX.search)
        self._min_cell_count = sorted(map(len, body))[len(body) // 4]
        data_rows = [
            *itertools.islice(filter(self._is_data_row, self.rows), _MAX_SETTINGS_ROWS + 1)
        ] or [body_rows[-1] + 1]
        self._first_data_row = self._skip_settings_table(data_rows, body_rows[0])

    def select_name_row(self) -> int | None:
        candidates = [
            index
            for index in self.rows
            if index <= self._first_data_row
            and self._is_wide(index)
            and (
                self._may_hold_names(index)
                or self._count_expected_names(index)
                or list(self.rows[index].values())[:3] == ["0", "1", "2"]  # As pandas writes.
            )
        ]
        if not candidates:
            return None

        def filter_candidates(predicate: Callable[[int], bool]) -> None:
            candidates[:] = list(filter(predicate, candidates)) or candidates

        filter_candidates(self._may_hold_names)
        filter_candidates(
            lambda index: 2 * self._count_expected_names(index) > len(self.rows[index]) > 1
        )
        filter_candidates(lambda index: not self._is_unit_row_below(index, candidates))
        block_start = candidates[-1]
        while block_start - 1 in self.rows and self._is_wide(block_start - 1):
            block_start -= 1
        filter_candidates(lambda index: index >= block_start)
        return max(candidates, key=lambda i: (self._score_names(i), self._count_expected_names(i)))

    def find_headerless_start(self) -> int:
        return next(
            index
            for index in self.rows
            if index >= self._first_data_row
            or (self._is_mostly_data(index) and not self._has_margin_label(index))
        )

    def is_subheader(self, index: int) -> bool:
        """Return whether row `index`, below the names, describes the columns and is not data."""
        row, cells = self.rows[index], self._get_numeric_cells(index)
        if all(map(_RULE_REGEX.fullmatch, row.values())):
            return True
        if set(cells) == {"-"}:
            return len(row) < self._min_cell_count
        if index >= self._first_data_row:
            return False
        if self._has_margin_label(index) or self._is_unit_row(index):
            return True
        if 0 in self.numeric_columns and _SETTING_LABEL_REGEX.fullmatch(row.get(0, "")):
            return True
        return not any(map(is_number_or_date, cells)) and not all(map(is_data_cell, cells))

    def merge_names(self, name_row: int, subheader_rows: Sequence[int]) -> list[str]:
        """Return the names in `name_row`, with gaps filled from the header's other rows."""
        names = [cell.strip() for cell in self._raw_rows[name_row]]
        names[0] = names[0].removeprefix("# ")  # As numpy.savetxt writes it.
        labelled_rows = [i for i in self.rows if i < name_row and self._has_name_label(i)]
        label_column = min(self.rows[name_row]) if self._has_name_label(name_row) else None
        for index in (*subheader_rows, *labelled_rows[::-1]):
            row = self.rows[index]
            if self._is_unit_row(index) or len(row) == 1:
                continue
            for column in row.keys() & self.used_columns & set(range(len(names))):
                if not names[column] or (column == label_column and min(row) < column):
                    names[column] = row[column]
        return names

    def _find_body_rows(self) -> list[int]:
        """Fill `rows`, and return the indices of typical data rows.

        They are the second half of the last substantial run of equally wide rows with numbers.
        Earlier runs are a logger's settings, and small later ones are a footer.
        """
        runs: list[list[int]] = []
        weight_by_row: dict[int, float] = {}
        previous = -1
        for index, raw_row in enumerate(self._raw_rows):
            stripped = map(str.strip, raw_row[:_MAX_INSPECTED_COLUMNS])
            if not (cells := {column: cell for column, cell in enumerate(stripped) if cell}):
                continue
            self.rows[index] = cells
            is_number = list(map(is_number_or_date, cells.values()))
            weight_by_row[index] = sum(is_number) * (1 if is_number[0] else _LABELLED_ROW_WEIGHT)
            if any(is_number):
                if weight_by_row.get(previous) and self._have_same_shape(previous, index):
                    runs[-1].append(index)
                else:
                    runs.append([index])
                if len(runs[-1]) >= _BODY_ROWS:
                    break
            previous = index
        if not self.rows:
            raise TooFewRowsError("the file is empty. Export it again.")
        # A single row of another width directly below data rows is ragged, and no new table.
        runs = [run for run in runs if len(run) > 1 or weight_by_row.get(run[0] - 1, 0) < 1]
        weights = [sum(weight_by_row[index] for index in run) for run in runs]
        substantial_runs = [
            run for run, weight in zip(runs, weights, strict=True) if 5 * weight >= max(weights)
        ]
        run = substantial_runs[-1] if substantial_runs else list(self.rows)
        return run[len(run) // 2 :]

    def _skip_settings_table(self, data_rows: Sequence[int], body_row: int) -> int:
        """Return the first of `data_rows` that is not a few settings above a row of new names."""
        earlier_cells: set[str] = set()
        for index, row in self.rows.items():
            rows_above = [data_row for data_row in data_rows if data_row < index]
            if index >= body_row or len(rows_above) > _MAX_SETTINGS_ROWS:
                break
            cells = set(row.values())
            if (
                0 < len(rows_above) < len(data_rows)
                and len(cells) == len(row) > 1
                and self.numeric_columns <= row.keys()
                and not any(map(is_data_cell, cells))
                and not _is_majority([cell in earlier_cells for cell in cells])
            ):
                return data_rows[len(rows_above)]
            earlier_cells |= cells
        return data_rows[0]

    def _have_same_shape(self, upper: int, lower: int) -> bool:
        """Return whether two rows are equally wide, and `upper` has no label that `lower` lacks."""
        column, cell = next(iter(self.rows[upper].items()))
        has_label = column < min(self.rows[lower]) and not is_data_cell(cell)
        return len(self._raw_rows[upper]) == len(self._raw_rows[lower]) and not has_label

    def _get_numeric_cells(self, index: int) -> list[str]:
        return [cell for column, cell in self.rows[index].items() if column in self.numeric_columns]

    def _is_data_row(self, index: int) -> bool:
        cells = self._get_numeric_cells(index)
        return (
            len(self.rows[index]) >= self._min_cell_count
            and bool(cells)
            and all(map(is_data_cell, cells))
            and not self._has_margin_label(index)
        )

    def _is_mostly_data(self, index: int) -> bool:
        return _is_majority(list(map(is_data_cell, self._get_numeric_cells(index))))

    def _is_wide(self, index: int) -> bool:
        return 2 * len(self.rows[index]) >= len(self.used_columns)

    def _has_margin_label(self, index: int) -> bool:
        """Return whether row `index` starts with text in a column that precedes all the data."""
        column, cell = next(iter(self.rows[index].items()))
        return column < min(self.used_columns) and not is_data_cell(cell)

    def _has_name_label(self, index: int) -> bool:
        """Return whether row `index` starts with a label such as `Tag`, above times or no data."""
        column, cell = next(iter(self.rows[index].items()))
        is_label_column = column not in self.used_columns or any(
            column <= time_column + 1 for time_column in self._time_columns
        )
        is_above_text = column in self.used_columns - self.numeric_columns
        return is_label_column and not is_above_text and bool(_NAME_LABEL_REGEX.fullmatch(cell))

    def _has_time_name(self, index: int) -> bool:
        row = self.rows[index]
        return any(_TIME_NAME_REGEX.search(row.get(column, "")) for column in self._time_columns)

    def _may_hold_names(self, index: int) -> bool:
        return (
            not self._is_mostly_data(index)
            or self._has_time_name(index)
            or self._has_name_label(index)
        )

    def _count_expected_names(self, index: int) -> int:
        return sum(
            normalize_name(cell) in self._expected_keys and not cell.isdigit()
            for cell in self.rows[index].values()
        )

    def _is_unit_row(self, index: int) -> bool:
        cells = list(self.rows[index].values())
        if len(cells) > 1 and _UNIT_LABEL_REGEX.fullmatch(cells[0]):
            return min(self.rows[index]) not in self.used_columns - self.numeric_columns
        return not any(map(_TIME_CELL_REGEX.search, cells)) and _is_majority(
            [_UNIT_REGEX.fullmatch(cell) is not None for cell in cells]
        )

    def _is_unit_row_below(self, index: int, candidates: Sequence[int]) -> bool:
        """Return whether row `index` holds the units of the columns that a candidate names."""
        row = self.rows[index]
        has_letter_names = len({*row.values()}) == len(row) == len("".join(row.values()))
        return (
            not has_letter_names
            and self._is_unit_row(index)
            and any(
                other < index
                and (self._are_evenly_spaced(other, index) or self._has_time_name(other))
                and row.keys() - {0} <= self.rows[other].keys()
                and self._has_time_name(other) >= self._has_time_name(index)
                for other in candidates
            )
        )

    def _are_evenly_spaced(self, upper: int, lower: int) -> bool:
        """Return whether no empty row is between the two rows, or one also follows `lower`."""
        return lower + 1 not in self.rows or self.rows.keys() >= set(range(upper, lower))

    def _score_names(self, index: int) -> float:
        """Return the number of distinct names above data, adjusted by signs of a header row."""
        row = self.rows[index]
        names = {
            cell
            for column, cell in row.items()
            if column in self.used_columns and not (is_number_or_date(cell) or cell.endswith(":"))
        }
        excess_count = sum(column >= self.width for column in row)
        is_tag_row = self._has_name_label(index) and not row[min(row)].lower().startswith("ch")
        return (
            len(names)
            - max(0, excess_count - 1) / 2
            + (self._has_time_name(index) + is_tag_row) / 2
        )


def _is_majority(flags: Sequence[bool]) -> bool:
    return 2 * sum(flags) > len(flags)
