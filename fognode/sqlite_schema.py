"""Opens Fogward's SQLite files, and checks and migrates their format version.

A file's version is its `user_version`: the number of migrations that have been applied to it. So
creating a file and upgrading an older one are the same operation.
"""

import sqlite3
from dataclasses import dataclass
from pathlib import Path

from pipelines.errors import InputError

_BUSY_TIMEOUT_S = 10.0
_MIN_SQLITE_VERSION = (3, 37)
"""The first version with STRICT tables."""
_ENVIRONMENT_ERROR_CODES = (
    "BUSY",
    "LOCKED",
    "FULL",
    "IOERR",
    "CANTOPEN",
    "READONLY",
    "PERM",
    "PROTOCOL",
)


@dataclass(frozen=True)
class DatabaseSchema:
    name: str
    migrations: tuple[str, ...]
    """SQL scripts, in order. The first creates the tables."""
    pragmas: str
    """Run on each connection. They must set `synchronous`, whose default depends on the build."""
    fix_hint: str
    """Appended to the error message for a corrupt file."""

    def open_database(self, path: Path, *, create: bool = True) -> sqlite3.Connection:
        """Return a connection to the migrated file, for use by one thread at a time.

        Raises `InputError`, and leaves the file unchanged, if it has a newer format, is corrupt or
        belongs to another program. An empty file is initialized only with `create`.
        """
        if sqlite3.sqlite_version_info < _MIN_SQLITE_VERSION:
            raise InputError(f"this Python has SQLite {sqlite3.sqlite_version}: use 3.37 or later")
        try:
            database = sqlite3.connect(path, timeout=_BUSY_TIMEOUT_S, check_same_thread=False)
            try:
                self._apply_migrations(database, path, create)
            except BaseException:
                database.close()
                raise
        except (sqlite3.DatabaseError, UnicodeError) as error:
            if is_corruption_error(error):
                raise self.build_corruption_error(path, error) from error
            raise InputError(f"the {self.name} {path} cannot be opened: {error}") from error
        return database

    def build_corruption_error(self, path: Path, cause: object) -> InputError:
        return InputError(f"the {self.name} {path} is damaged ({cause}): {self.fix_hint}")

    def _apply_migrations(self, database: sqlite3.Connection, path: Path, create: bool) -> None:
        """Migrate in one transaction. If this raises, closing `database` rolls it back."""
        pending_migrations = self._get_pending_migrations(database, path, create)
        database.executescript(self.pragmas)
        if pending_migrations:
            database.autocommit = True  # In legacy mode, `executescript` commits before it runs.
            database.execute("BEGIN IMMEDIATE")
            # Another process may have migrated the file before this one took the write lock.
            for script in self._get_pending_migrations(database, path, create):
                database.executescript(script)
            database.executescript(f"PRAGMA user_version={len(self.migrations)}; COMMIT")
            database.autocommit = sqlite3.LEGACY_TRANSACTION_CONTROL

    def _get_pending_migrations(
        self, database: sqlite3.Connection, path: Path, create: bool
    ) -> tuple[str, ...]:
        query = "SELECT *, EXISTS (SELECT 1 FROM sqlite_schema) FROM pragma_user_version"
        ((version, has_tables),) = database.execute(query)
        if version > len(self.migrations):
            raise InputError(
                f"{path} has {self.name} format {version}, and this Fogward reads up to "
                f"{len(self.migrations)}: upgrade Fogward"
            )
        if version < 1 and (version or has_tables or not create):
            raise InputError(f"{path} is not a Fogward {self.name}")
        return self.migrations[version:]


def is_corruption_error(error: Exception) -> bool:
    """Return whether `error` indicates corruption, and not a disk, lock or permission failure."""
    error_name = getattr(error, "sqlite_errorname", None) or ""
    if error_name or not isinstance(error, sqlite3.Error):
        return not error_name.removeprefix("SQLITE_").startswith(_ENVIRONMENT_ERROR_CODES)
    return "decode" in str(error)  # Python's error for a TEXT value that is not valid UTF-8.
