"""Defines the history's file format, and opens a history."""

import sqlite3
from contextlib import closing
from importlib.resources import files
from pathlib import Path

from fognode.sqlite_schema import DatabaseSchema
from pipelines.errors import InputError

HISTORY_FILE_NAME = "history.sqlite"
HISTORY_FORMAT = DatabaseSchema(
    "history",
    migrations=tuple(
        files(__package__).joinpath(name).read_text() for name in ("schema.sql", "format_2.sql")
    ),
    pragmas="PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA journal_size_limit=67108864",
    fix_hint="restore a backup",
)


def open_history(path: Path, *, create: bool = False) -> sqlite3.Connection:
    """Return a connection to `path`. Any thread may use it, but only one at a time."""
    if not create and not path.is_file():
        raise InputError(
            f"{path.parent} has no {path.name}: pass a run directory or a plant's state directory"
        )
    return HISTORY_FORMAT.open_database(path, create=create)


def open_directory_history(directory: Path, *, create: bool = False) -> closing[sqlite3.Connection]:
    """Open the history of a state or run directory, for the duration of a `with` block."""
    return closing(open_history(directory / HISTORY_FILE_NAME, create=create))
