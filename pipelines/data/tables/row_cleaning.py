"""Removes the rows of a table that are not data: repeated headers, comments and the footer."""

import re
from collections.abc import Mapping, Sequence

import pandas as pd

from pipelines.data.tables.header_detection import TableHeader, is_data_cell
from pipelines.errors import InputError, MalformedRowsError

_TOTALS_REGEX = re.compile(r"(grand )?(totals?|sum|average|mean):?", re.I)
_STATISTIC_REGEX = re.compile(r"(avg|median|min(imum)?|max(imum)?|count|st(d|d?\W*dev))\W*", re.I)
_MARKER_PATTERN = r"\$\w+\$"
"""The rows with which WinCC records that its runtime stopped, and the like."""
_MAX_FOOTER_ROWS = 30


def merge_ragged_rows(
    frame: pd.DataFrame, ragged_rows: Mapping[int, Sequence[str]], name_count: int
) -> pd.DataFrame:
    """Return `frame` with `ragged_rows` in place, padded or cut to at least `name_count` cells."""
    if not ragged_rows:
        return frame
    width = max(frame.shape[1], name_count)
    rows = [[*cells[:width], *[""] * (width - len(cells))] for cells in ragged_rows.values()]
    ragged_frame = pd.DataFrame(rows, list(ragged_rows), dtype="str")
    return pd.concat([frame.set_axis(range(frame.shape[1]), axis=1), ragged_frame]).sort_index()


def remove_non_data_rows(
    frame: pd.DataFrame, header: TableHeader | None, ragged_rows: Mapping[int, Sequence[str]]
) -> tuple[pd.DataFrame, list[str]]:
    """Return the data rows of `frame`, whose empty cells are null, and notes on the others."""
    frame = _drop_rows(frame, list(frame.index[frame.isna().all(axis=1)]))
    if frame.empty:
        return frame, []
    notes = []
    if header is not None:
        frame = _drop_rows(frame, _find_repeated_header_rows(frame, header))
        if header.subheader_rows:
            notes.append(_format_note(header.subheader_rows, "units or other descriptions"))
    for description, find_rows in [
        ("a comment or a marker", _find_comment_rows),
        ("totals or a footer", _find_footer_rows),
    ]:
        if rows := find_rows(frame, ragged_rows):
            frame = _drop_rows(frame, rows)
            notes.append(_format_note(rows, description))
    if header is not None and ragged_rows:
        _reject_misaligned_rows(frame, header, ragged_rows)
    return frame, notes


def _drop_rows(frame: pd.DataFrame, rows: Sequence[int]) -> pd.DataFrame:
    return frame.drop(index=rows) if rows else frame


def _format_note(rows: Sequence[int], description: str) -> str:
    if len(rows) == 1:
        return f"Row {rows[0]:,} contains {description} and is excluded."
    return f"Row {rows[0]:,} and {len(rows) - 1:,} more contain {description} and are excluded."


def _get_cells(frame: pd.DataFrame, position: int) -> tuple[str, ...]:
    return tuple(map(str, frame.iloc[position].dropna()))


def _find_repeated_header_rows(frame: pd.DataFrame, header: TableHeader) -> list[int]:
    """Return the rows that repeat the names, with the other header rows around them."""
    names = [name for name in frame.columns if name in (header.names or ()) and not name.isdigit()]
    if not names:
        return []
    positions = set()
    has_name = frame[names[0]].isin(names) | frame[names[-1]].isin(names)
    starts = has_name.to_numpy(bool).nonzero()[0]
    if len(starts):  # A label or a tag may equal one name.
        starts = starts[frame.iloc[starts].isin(names).sum(axis=1) >= min(2, len(names))]
    for start in map(int, starts):
        cells = _get_cells(frame, start)
        if not _is_name_row(cells, header):
            if 2 * len(set(cells) & set(names)) > max(2, len(cells)):
                raise InputError(
                    f"row {frame.index[start]:,} is a second header, with other columns or another "
                    "order. Save each part as a file of its own, in one directory."
                )
            continue
        for position, step in ((start, -1), (start + 1, 1)):
            while 0 <= position < len(frame) and _is_header_row(
                _get_cells(frame, position), header
            ):
                positions.add(position)
                position += step
    return list(frame.index[sorted(positions)])


def _is_name_row(cells: tuple[str, ...], header: TableHeader) -> bool:
    return cells == tuple(filter(None, header.names or ())) or cells in header.rows


def _is_header_row(cells: tuple[str, ...], header: TableHeader) -> bool:
    return _is_name_row(cells, header) or cells[0] in header.keys


def _find_comment_rows(frame: pd.DataFrame, ragged_rows: Mapping[int, Sequence[str]]) -> list[int]:
    first_cells = frame.iloc[:, 0]
    if first_cells.dtype != "str":
        return []
    if not (is_suspect := first_cells.str.startswith(("#", "$"))).any():
        return []
    suspects = frame[is_suspect]
    text = suspects.iloc[:, 0]
    is_alone = suspects.iloc[:, 1:].isna().all(axis=1) & text.str.match("#(?: |$)")
    is_ragged = text.str.startswith("#") & suspects.index.isin(list(ragged_rows))
    return list(suspects.index[text.str.fullmatch(_MARKER_PATTERN) | is_alone | is_ragged])


def _find_footer_rows(frame: pd.DataFrame, ragged_rows: Mapping[int, Sequence[str]]) -> list[int]:
    """Return the final rows that start with a label of their own, and are summaries or sparse."""
    rows: list[int] = []
    for position in range(len(frame) - 1, max(0, len(frame) - 1 - _MAX_FOOTER_ROWS), -1):
        cells, row = frame.iloc[position].dropna(), frame.index[position]
        label, column = str(cells.iloc[0]), frame[cells.index[0]]
        if is_data_cell(label) and not re.fullmatch(r"-{5,}", label):
            break
        is_sparse = 2 * len(cells) <= frame.iloc[:position].tail(50).count(axis=1).median()
        is_text_among_data = is_data_cell(str(column.iloc[0])) and (
            _STATISTIC_REGEX.fullmatch(label)
            or (len(cells) > 1 and not any(map(is_data_cell, map(str, cells))))
        )
        is_footer = (
            _TOTALS_REGEX.fullmatch(label) or is_text_among_data or is_sparse or row in ragged_rows
        )
        if not is_footer or (column == label).sum() > 1:
            break
        rows.insert(0, row)
    return rows


def _reject_misaligned_rows(
    frame: pd.DataFrame, header: TableHeader, ragged_rows: Mapping[int, Sequence[str]]
) -> None:
    """Raise `InputError` for a ragged row, unless it differs only in optional final cells.

    A row may omit columns that are mostly empty, and add empty cells or text in named columns.
    """
    width = header.column_count
    is_dense = frame.drop(index=list(ragged_rows), errors="ignore").notna().mean() > 0.5
    names = header.names or list(frame.columns)
    dense_width = max((i + 1 for i, name in enumerate(names) if is_dense.get(name)), default=width)
    name_count = len(header.names or ())
    misaligned_rows = {}
    for row in frame.index[frame.index.isin(list(ragged_rows))]:
        cells = [cell.strip() for cell in ragged_rows[row]]
        has_extra_data = any(map(is_data_cell, cells[width:])) or any(
            cells[max(width, name_count) :]
        )
        if len(cells) < dense_width or has_extra_data:
            misaligned_rows[row] = cells
    if misaligned_rows:
        row, cells = next(iter(misaligned_rows.items()))
        raise MalformedRowsError(
            f"row {row:,} has {len(cells)} cells where the others have {width}: "
            f"{', '.join(cells)[:80]!r}. Fix or delete the row.",
            misaligned_rows,
        )
