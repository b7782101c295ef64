"""Stores bundles in the state directory as archives named by digest, and reads their metadata."""

import contextlib
import functools
import tempfile
import zipfile
import zlib
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fognode.bundle_cache import BundleCache, compute_archive_digest, pack_bundle
from fognode.sources.source_manager import read_stored_assignment
from fognode.wire.state_directory import PeerRole, validate_state_directory, write_private_file
from orchestrator.history.database import open_directory_history
from orchestrator.history.reader import read_active_digests
from pipelines.arrays import Windows
from pipelines.bundle import MANIFEST_FILE_NAME, Bundle, BundleManifest, read_manifest
from pipelines.errors import InputError
from pipelines.guard.guard import Guard
from pipelines.guard.settings import DIAGNOSER_FILE_NAME, read_default_diagnoser

_SESSION_BYTES, _GRAPH_EXPANSION = 120_000, 4
"""An ONNX Runtime session takes the first, plus its graph's size times the second."""
_FITTED_DETECTOR_BYTES = 1_000_000
"""The detectors of a bundle of format 1, which are not in its files."""


def get_archive_path(state_directory: Path, digest: str) -> Path:
    return state_directory / "bundles" / f"{bytes.fromhex(digest).hex()}.zip"


@contextlib.contextmanager
def open_archive(state_directory: Path, digest: str) -> Generator[Bundle]:
    with tempfile.TemporaryDirectory(prefix="fogward-") as temp_directory:
        yield BundleCache(
            Path(temp_directory), lambda _: get_archive_path(state_directory, digest).read_bytes()
        ).open_bundle(digest)


@functools.lru_cache(1024)
def _read_manifest(archive_path: Path) -> BundleManifest:
    with zipfile.ZipFile(archive_path) as archive:
        return BundleManifest.model_validate_json(archive.read(MANIFEST_FILE_NAME))


@functools.lru_cache(1024)
def _estimate_memory_bytes(archive_path: Path) -> int:
    """Exclude the reference windows, which tasks do not read, and the shared default diagnoser."""
    with zipfile.ZipFile(archive_path) as archive:
        entries = {entry.filename: entry for entry in archive.infolist()}
    is_format_1 = "detectors.npz" not in entries
    diagnoser = entries.get(DIAGNOSER_FILE_NAME)
    if diagnoser and (is_format_1 or _compute_default_diagnoser_crc() == diagnoser.CRC):
        del entries[DIAGNOSER_FILE_NAME]
    entries.pop("reference.npz", None)
    return is_format_1 * _FITTED_DETECTOR_BYTES + sum(
        _SESSION_BYTES + _GRAPH_EXPANSION * entry.file_size
        if name.endswith(".onnx")
        else entry.file_size
        for name, entry in entries.items()
    )


@functools.cache
def _compute_default_diagnoser_crc() -> int:
    return zlib.crc32(read_default_diagnoser())


def read_pipeline_graphs(state_directory: Path, digest: str) -> dict[str, bytes]:
    """Return each pipeline's ONNX graph by name, without loading the bundle."""
    archive_path = get_archive_path(state_directory, digest)
    with zipfile.ZipFile(archive_path) as archive:
        return {
            entry.name: archive.read(f"{entry.stem}.onnx")
            for entry in _read_manifest(archive_path).pipelines
        }


def _get_active_archive_path(state_directory: Path, machine: str) -> Path:
    with open_directory_history(state_directory) as database:
        return get_archive_path(state_directory, read_active_digests(database)[machine])


def read_active_manifest(state_directory: Path, machine: str) -> BundleManifest:
    return _read_manifest(_get_active_archive_path(state_directory, machine))


def find_active_manifest(state_directory: Path, machine: str) -> BundleManifest | None:
    """Return the manifest of `machine`'s bundle in a plant's or an agent's state directory.

    Returns None if the machine or its bundle is no longer there.
    """
    with contextlib.suppress(KeyError, FileNotFoundError, InputError):
        if validate_state_directory(state_directory) is not PeerRole.AGENT:
            return read_active_manifest(state_directory, machine)
        for assignment in read_stored_assignment(state_directory).source_assignments:
            if assignment.machine == machine:
                return read_manifest(state_directory / "bundles" / assignment.bundle)
    return None


def read_active_reference_windows(state_directory: Path, machine: str) -> Windows:
    """Return the reference windows of `machine`'s bundle, without loading its pipelines."""
    with (
        zipfile.ZipFile(_get_active_archive_path(state_directory, machine)) as archive,
        archive.open("reference.npz") as file,
    ):
        return np.asarray(np.load(file, allow_pickle=False)["x"])


@dataclass(frozen=True)
class BundleMetadata:
    """The fields of a bundle that the gateway needs. It distributes bundles and runs none."""

    digest: str
    channels: tuple[str, ...]
    steps: int
    classes: tuple[str, ...]
    healthy_class: str | None
    pipelines: tuple[str, ...]
    optional_channels: tuple[str, ...] = ()
    """The channels that a table may omit."""
    memory_bytes: int = 0
    """An estimate of the memory that the bundle takes on a node."""

    @classmethod
    def create_archive(
        cls, bundle: Bundle, state_directory: Path, *, wait_for_disk: bool = True
    ) -> BundleMetadata:
        """Archive `bundle` in `state_directory`, isolating it from later changes on disk.

        Without `wait_for_disk`, a power failure in the next seconds may damage a new archive.
        """
        Guard(bundle)  # Rejects a bundle that no node could load.
        content = pack_bundle(bundle.directory)
        archive_path = get_archive_path(state_directory, digest := compute_archive_digest(content))
        archive_path.parent.mkdir(exist_ok=True)
        if wait_for_disk or archive_path.exists():
            write_private_file(archive_path, content)
        else:
            with tempfile.TemporaryDirectory(dir=archive_path.parent) as temp_directory:
                temp_path = Path(temp_directory, archive_path.name)
                temp_path.touch(0o600)
                temp_path.write_bytes(content)
                temp_path.replace(archive_path)
        return cls.from_archive(state_directory, digest)

    @classmethod
    def from_archive(cls, state_directory: Path, digest: str) -> BundleMetadata:
        manifest = _read_manifest(get_archive_path(state_directory, digest))
        return cls(
            digest,
            manifest.channels,
            manifest.steps,
            manifest.classes,
            healthy_class=manifest.healthy_class,
            pipelines=tuple(entry.name for entry in manifest.pipelines),
            optional_channels=manifest.layout.optional_channels,
            memory_bytes=_estimate_memory_bytes(get_archive_path(state_directory, digest)),
        )
