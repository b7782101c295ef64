"""Backs up a state directory to a zip file, and restores it. The file holds private keys."""

import contextlib
import shutil
import sqlite3
import tempfile
import zipfile
import zlib
from pathlib import Path

from fognode.wire.state_directory import (
    MARKER_FILE_NAME,
    PeerRole,
    fsync_path,
    replace_file_atomically,
    validate_state_directory,
)
from orchestrator.history.database import HISTORY_FILE_NAME, open_history
from pipelines.errors import InputError, Setting

# In copy order. The history follows the databases that store offsets into it, which must never be
# ahead of it. The bundles follow the history, which refers to them.
_BACKUP_FILE_PATTERNS = (
    MARKER_FILE_NAME,
    "authority.pem",
    "authority-key.pem",
    "key.pem",
    "certificate.pem",
    "*-address",
    "sources/*.sqlite",
    "notices.sqlite",
    "roster.sqlite",
    "api-keys.sqlite",
    "windows.sqlite",
    HISTORY_FILE_NAME,
    "bundles/*.zip",
    "bundles/*.superseded",
)
_ZIP_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError
"""`zipfile` raises RuntimeError for encryption, or an unsupported compression method."""


def create_backup(state_directory: Path, output_path: Path) -> None:
    """Write a backup to `output_path`, which must not exist.

    This is safe while the plant runs, because each database is copied as a consistent snapshot.
    """
    validate_state_directory(state_directory, PeerRole.OPERATOR)
    if output_path.exists():
        raise InputError(t"{output_path} exists: set {Setting('out')} to a new file")
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output_path.parent) as temp_directory:
        temp_path, snapshot_path = Path(temp_directory, "backup"), Path(temp_directory, "copy")
        temp_path.touch(0o600)
        with zipfile.ZipFile(temp_path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for path in (
                match
                for pattern in _BACKUP_FILE_PATTERNS
                for match in sorted(state_directory.glob(pattern))
            ):
                if is_database := path.suffix == ".sqlite":
                    _copy_database(path, snapshot_path)
                archive.write(
                    snapshot_path if is_database else path, path.relative_to(state_directory)
                )
                snapshot_path.unlink(missing_ok=True)
        replace_file_atomically(temp_path, output_path)


def restore_backup(backup_path: Path, state_directory: Path) -> None:
    if state_directory.exists() and any(state_directory.iterdir()):
        raise InputError(
            f"{state_directory} is not empty: move it aside, or restore to a new directory"
        )
    state_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=state_directory) as temp_directory:
        staging_directory = Path(temp_directory)
        try:
            with zipfile.ZipFile(backup_path) as archive:
                if MARKER_FILE_NAME not in archive.namelist():
                    raise InputError(f"{backup_path} was not written by `fogward backup`")
                required_bytes = sum(member.file_size for member in archive.infolist())
                if required_bytes > (free_bytes := shutil.disk_usage(state_directory).free):
                    raise InputError(
                        f"{backup_path} extracts to {required_bytes:,} bytes, and the disk of "
                        f"{state_directory} has {free_bytes:,} free: free some space"
                    )
                archive.extractall(staging_directory)
        except _ZIP_ERRORS as error:
            raise InputError(f"{backup_path} is damaged or is not a backup: {error}") from error
        validate_state_directory(staging_directory, PeerRole.OPERATOR)
        open_history(staging_directory / HISTORY_FILE_NAME).close()
        for path in filter(Path.is_file, staging_directory.rglob("*")):
            path.chmod(0o600)
            fsync_path(path)
        for path in sorted(
            staging_directory.iterdir(), key=lambda path: path.name == MARKER_FILE_NAME
        ):
            replace_file_atomically(path, state_directory / path.name)


def _copy_database(source_path: Path, target_path: Path) -> None:
    with (
        contextlib.closing(sqlite3.connect(source_path, timeout=30)) as source,
        contextlib.closing(sqlite3.connect(target_path)) as target,
    ):
        source.backup(target)
