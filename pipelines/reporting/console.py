"""Prints a document's headline tables and its summary in the terminal."""

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from pipelines.formatting import format_count
from pipelines.reporting.document import Document, Table


def print_document(document: Document, console: Console) -> None:
    """Print the tables that have `headline` set, then the key figures and the summary.

    No text is read as markup.
    """
    for section in document.sections:
        for part in section.parts:
            if isinstance(part, Table) and part.headline:
                console.print(Text(part.caption), _build_rich_table(part), sep="\n")
                if hidden_count := len(part.rows) - len(part.rows[: part.visible_row_count]):
                    console.print(f"... and {format_count(hidden_count, 'more row')}\n")
    if document.key_figures:
        console.print(Text("\n".join(map(str, document.key_figures))), end="\n\n")
    console.print(Text("\n\n".join([*document.warnings, *document.summary])))


def _build_rich_table(table: Table) -> rich.table.Table:
    rich_table = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name, is_numeric in zip(table.header, table.numeric_columns, strict=True):
        rich_table.add_column(
            Text(name), justify="right" if is_numeric else "left", overflow="fold"
        )
    rich_table.columns[0].no_wrap = True
    for row in table.formatted_rows[: table.visible_row_count]:
        rich_table.add_row(*map(Text, row))
    return rich_table
