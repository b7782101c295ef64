"""Remembers the bundle that a machine's directory held when an uploaded one replaced it.

`serve` deploys each directory when it starts, which would otherwise undo every upload.
"""

import contextlib
import hashlib
from pathlib import Path

from fognode.bundle_cache import compute_archive_digest, pack_bundle
from fognode.wire.state_directory import write_private_file
from pipelines.errors import InputError


def supersede_directory_bundle(state_directory: Path, machine: str, bundle_directory: Path) -> None:
    try:
        digest = compute_archive_digest(pack_bundle(bundle_directory))
    except InputError, OSError:
        return  # An unreadable directory cannot replace the upload.
    write_private_file(_get_record_path(state_directory, machine), digest.encode())


def check_superseded(state_directory: Path, machine: str, directory_digest: str) -> bool:
    """Return whether an upload replaced `directory_digest`. Any other digest clears the record."""
    record_path = _get_record_path(state_directory, machine)
    with contextlib.suppress(FileNotFoundError):
        if record_path.read_bytes() == directory_digest.encode():
            return True
        record_path.unlink()
    return False


def _get_record_path(state_directory: Path, machine: str) -> Path:
    """The name is hashed, since it may contain any printable character."""
    name_digest = hashlib.sha256(machine.encode()).hexdigest()[:32]
    return state_directory / "bundles" / f"{name_digest}.superseded"
