"""Packs bundles into archives identified by their SHA-256 digest, and caches them on a node."""

import contextlib
import hashlib
import io
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Collection
from pathlib import Path

from fognode.wire.identity import DIGEST_PREFIX_LENGTH
from pipelines.bundle import (
    BUNDLE_FILE_PATTERN,
    MAX_BYTES,
    Bundle,
    list_bundle_files,
    wrap_read_errors,
)
from pipelines.errors import InputError

_MAX_PREFIXES = 600
"""Keeps the header below gRPC's limit of 8 KiB."""


def pack_bundle(bundle_directory: Path) -> bytes:
    """Return a reproducible ZIP archive of the bundle, with no timestamps or owners."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in list_bundle_files(bundle_directory):
            archive.writestr(zipfile.ZipInfo(path.name), path.read_bytes())
    return buffer.getvalue()


def compute_archive_digest(archive: bytes) -> str:
    return hashlib.sha256(archive).hexdigest()


def unpack_bundle(archive: bytes, output_directory: Path) -> None:
    """Extract `archive`. An invalid archive raises `InputError`, and a disk failure `OSError`."""
    output_directory.mkdir()
    with (
        wrap_read_errors(Path(compute_archive_digest(archive)[:12])),
        zipfile.ZipFile(io.BytesIO(archive)) as zip_file,
    ):
        entries = zip_file.infolist()
        if sum(entry.file_size for entry in entries) > MAX_BYTES:
            raise ValueError(f"it unpacks to over {MAX_BYTES >> 20} MiB")
        if not all(
            BUNDLE_FILE_PATTERN.fullmatch(entry.filename) and not entry.compress_type
            for entry in entries
        ):
            raise ValueError("it holds a file that Fogward did not pack")
        contents = {entry.filename: zip_file.read(entry) for entry in entries}
    for name, content in contents.items():
        (output_directory / name).write_bytes(content)


class BundleCache:
    def __init__(self, cache_directory: Path, fetch_archive: Callable[[str], bytes]) -> None:
        cache_directory.mkdir(parents=True, exist_ok=True)
        self._directory = cache_directory
        self._fetch_archive = fetch_archive

    def open_bundle(self, digest: str) -> Bundle:
        """Open the bundle `digest`, fetching it if the cached copy is missing or corrupt."""
        name = bytes.fromhex(digest).hex()  # Rejects a digest that contains path components.
        cached_directory = self._directory / name
        if (
            not cached_directory.is_dir()
            or compute_archive_digest(pack_bundle(cached_directory)) != digest
        ):
            self._install_bundle(digest, cached_directory)
        return Bundle.open(cached_directory, run_probe=False)

    def list_digests(self) -> list[str]:
        names = sorted(path.name for path in self._directory.iterdir())
        return [name for name in names if re.fullmatch("[0-9a-f]{64}", name)]

    def format_digest_prefixes(self) -> str:
        """Return the value of `CACHED_BUNDLES_HEADER`."""
        with contextlib.suppress(OSError):
            return ",".join(d[:DIGEST_PREFIX_LENGTH] for d in self.list_digests()[:_MAX_PREFIXES])
        return ""

    def evict_bundles_except(self, digests: Collection[str]) -> None:
        for digest in self.list_digests():
            if digest not in digests:
                shutil.rmtree(self._directory / digest, ignore_errors=True)

    def _install_bundle(self, digest: str, bundle_directory: Path) -> None:
        archive = self._fetch_archive(digest)
        if compute_archive_digest(archive) != digest:
            raise InputError(
                f"bundle {digest[:12]} arrived damaged: its SHA-256 digest does not match"
            )
        with tempfile.TemporaryDirectory(dir=self._directory) as temp_directory:
            unpacked_directory = Path(temp_directory, "bundle")
            unpack_bundle(archive, unpacked_directory)
            shutil.rmtree(bundle_directory, ignore_errors=True)
            unpacked_directory.rename(bundle_directory)
