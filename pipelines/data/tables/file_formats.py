"""Reads a text, workbook, Parquet or TDMS file into a DataFrame indexed by file row number."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pipelines.data import limits, name_matching
from pipelines.data.compressed_files import read_content
from pipelines.data.dataset import ReadOptions
from pipelines.data.tables.delimited_text import RaggedRows, parse_delimited_text
from pipelines.data.tables.header_detection import HEAD_ROWS, TableHeader, find_header
from pipelines.data.tables.row_cleaning import merge_ragged_rows, remove_non_data_rows
from pipelines.errors import InputError, Setting, TooFewRowsError


@dataclass(frozen=True)
class RawTable:
    frame: pd.DataFrame
    """Text cells are stripped, and empty cells are null."""
    has_header: bool = True
    duplicate_names: frozenset[str] = frozenset()
    """Names shared by several columns, and the numbered names given to the later columns."""
    notes: tuple[str, ...] = ()


def read_raw_table(
    path: Path,
    read_options: ReadOptions,
    expected_names: Sequence[str] = (),
    complete_lines_only: bool = False,
) -> RawTable:
    """Read the table at `path`. `expected_names` help to identify the header row.

    With `complete_lines_only`, an unterminated last line is skipped, because the writer may still
    be appending to it.
    """
    content, suffix = read_content(path)
    if suffix in (".parquet", ".pq"):
        return _clean_table(_read_parquet(content), None)
    if suffix in (".xlsx", ".xlsm", ".xls", ".ods"):
        return _clean_table(*_read_workbook(content, read_options.sheet, expected_names))
    if suffix == ".tdms":
        from pipelines.data.tables.tdms_reader import read_tdms

        return _clean_table(read_tdms(content), None)
    text = _decode_text(content, read_options.encoding or "utf-8-sig")
    del content  # Lowers the peak memory by the size of the file.
    if complete_lines_only:
        text = text[: text.rfind("\n") + 1]
    parsed = parse_delimited_text(text, expected_names)
    del text
    return _clean_table(*parsed)


def _decode_text(content: bytes, encoding: str) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding).read().replace("\0", "")
    except (UnicodeError, LookupError) as error:
        raise InputError(
            t"the file is not valid {encoding.removesuffix('-sig')} text ({error}). Save it as "
            t"CSV UTF-8, or specify its encoding, such as {Setting('encoding', 'cp1252')} or "
            t"{Setting('encoding', 'utf-16')}."
        ) from error


def _read_workbook(
    content: bytes, sheet: str | None, expected_names: Sequence[str]
) -> tuple[pd.DataFrame, TableHeader]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with io.BytesIO(content) as file, CalamineWorkbook.from_filelike(file) as workbook:
            sheet_names = workbook.sheet_names
            if sheet is not None and len(sheet_names) > 1:
                sheet_names = [
                    sheet_names[
                        name_matching.require_name_index(
                            sheet, sheet_names, Setting("sheet"), "sheet"
                        )
                    ]
                ]
            sheets = [
                workbook.get_sheet_by_name(name, load_merged_cells=False) for name in sheet_names
            ]
            sheets.sort(key=lambda worksheet: -worksheet.height * worksheet.width)
            limits.check_shape(sheets[0].total_height, sheets[0].total_width)
            rows = sheets[0].to_python(skip_empty_area=False)
            table_sheets = [
                worksheet.name
                for worksheet in sheets
                if worksheet.height >= 10 and worksheet.width > 1
            ]
    except CalamineError as error:
        raise InputError(f"not a readable workbook ({error}). Save it again.") from error
    if len(table_sheets) > 1:
        raise InputError(
            t"the sheets {name_matching.format_list(table_sheets)} all contain tables. "
            t"Add {Setting('sheet')} NAME."
        )
    header = find_header([list(map(_format_cell, row)) for row in rows[:HEAD_ROWS]], expected_names)
    frame = pd.DataFrame(rows[header.rows_above_data :], columns=range(header.column_count))
    for index in frame.columns[frame.dtypes == "object"]:
        frame[index] = frame[index].map(_format_cell)
    return frame.set_axis(frame.index + header.rows_above_data + 1), header


def _format_cell(cell: object) -> str:
    """Return `cell` as text, padding three decimals to four so they cannot parse as thousands."""
    if not isinstance(cell, float):
        return str(cell)
    return str(int(cell)) if cell.is_integer() else re.sub(r"(\.\d{3})$", r"\g<1>0", str(cell))


def _read_parquet(content: bytes) -> pd.DataFrame:
    from pyarrow.parquet import ParquetFile

    try:
        with io.BytesIO(content) as file:
            parquet_file = ParquetFile(file)
            limits.check_shape(parquet_file.metadata.num_rows, parquet_file.metadata.num_columns)
            table = parquet_file.read()
            unsupported_columns = [
                field.name
                for field in table.schema
                if pa.types.is_nested(field.type) or "binary" in str(field.type)
            ]
            frame: pd.DataFrame = table.drop_columns(unsupported_columns).to_pandas()
    except pa.ArrowException as error:
        raise InputError(f"not a readable Parquet file ({error}).") from error
    if isinstance(frame.index, pd.DatetimeIndex) or any(frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1))


def _clean_table(
    frame: pd.DataFrame, header: TableHeader | None, ragged_rows: RaggedRows | None = None
) -> RawTable:
    """Name the columns, and drop the rows that are not data."""
    ragged_rows = ragged_rows or {}
    frame = merge_ragged_rows(frame, ragged_rows, len(header.names or ()) if header else 0)
    header_names = [str(name).strip() for name in frame] if header is None else header.names
    columns: dict[str, pd.Series] = {}
    duplicate_names = set()
    for index, (_, cells) in enumerate(frame.items()):
        cells = _normalize_cells(cells)
        name = (
            f"ch{len(columns)}"
            if header_names is None
            else "".join(header_names[index : index + 1])
        )
        if (header_names is None or not name) and cells.isna().all():
            continue
        if header_names is not None and index >= len(header_names):
            raise InputError(
                f"the header has {len(header_names)} columns, "
                f"but row {cells.dropna().index[0]} has "
                "more. Name them all; with decimal commas, separate the columns by semicolons."
            )
        name = name or f"unnamed {index + 1}"
        if name in columns:
            duplicate_names |= {name, name := f"{name} ({index + 1})"}
        columns[name] = cells
    frame, notes = remove_non_data_rows(pd.DataFrame(columns), header, ragged_rows)
    if frame.empty:
        raise TooFewRowsError("the file has no data rows. Export it again.")
    return RawTable(frame, header_names is not None, frozenset(duplicate_names), tuple(notes))


def _normalize_cells(cells: pd.Series) -> pd.Series:
    if cells.dtype.kind in "fiuM":
        return cells
    if cells.dtype.kind == "m":
        return pd.to_timedelta(cells).dt.total_seconds()
    text = pa.array((cells if cells.dtype == "str" else cells.astype("str")).array)
    trimmed = pc.utf8_trim(text, " \t\r\n\x00\xa0\u3000")
    if pc.min(lengths := pc.binary_length(trimmed)).as_py() == 0:
        trimmed = pc.if_else(lengths.cast(pa.bool_()), trimmed, None)
    elif trimmed.equals(text) and cells.dtype == "str":  # Avoids a second copy of the data.
        return cells
    return pd.Series(trimmed, cells.index, "str")
