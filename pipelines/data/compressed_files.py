"""Reads a file that may be compressed. The size limit applies to the uncompressed data."""

import contextlib
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from compression import bz2, gzip, zstd
from pathlib import Path, PurePath
from typing import Any

from pipelines.data import limits, name_matching
from pipelines.errors import InputError

_STREAM_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
}
COMPRESSION_SUFFIXES = (*_STREAM_OPENERS, ".zip")
_CHUNK_BYTES = 1 << 20


def is_compressed(path: PurePath) -> bool:
    return path.suffix.lower() in COMPRESSION_SUFFIXES


def read_content(path: Path) -> tuple[bytes, str]:
    """Return the uncompressed content of `path`, and its lower-case suffix, such as `.csv`."""
    if not is_compressed(path):
        limits.check_bytes(path.stat().st_size)
        return path.read_bytes(), path.suffix.lower()
    with _open_compressed(path) as (chunks, name):
        return b"".join(chunks), PurePath(name).suffix.lower()


def measure_content_bytes(path: Path) -> int:
    """Return the uncompressed size of `path`, without holding its content in memory."""
    if not is_compressed(path):
        return path.stat().st_size
    with _open_compressed(path) as (chunks, _):
        return sum(map(len, chunks))


@contextlib.contextmanager
def _open_compressed(path: Path) -> Iterator[tuple[Iterator[bytes], str]]:
    """Yield the uncompressed chunks of `path`, and the name of the file that they form."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                name = _find_only_member(archive)
                with archive.open(name) as member:
                    yield _iter_chunks(member.read), name
        else:
            with _STREAM_OPENERS[suffix](path) as stream:
                yield _iter_chunks(stream.read), path.stem
    except (
        EOFError,
        OSError,
        RuntimeError,  # An encrypted member, or an unsupported compression method.
        lzma.LZMAError,
        zipfile.BadZipFile,
        zlib.error,
        zstd.ZstdError,
    ) as error:
        raise InputError(
            f"not a readable {suffix} file ({error}). Copy or compress it again."
        ) from error


def _find_only_member(archive: zipfile.ZipFile) -> str:
    names = [
        member.filename
        for member in archive.infolist()
        if not member.is_dir() and not PurePath(member.filename).name.startswith(".")
    ]
    if len(names) != 1:
        raise InputError(
            f"the archive must contain one table, but has {len(names):,} files "
            f"({name_matching.format_list(names, 4)}). Extract it, and use the directory."
        )
    return names[0]


def _iter_chunks(read_chunk: Callable[[int], bytes]) -> Iterator[bytes]:
    size_bytes = 0
    while chunk := read_chunk(_CHUNK_BYTES):
        size_bytes += len(chunk)
        if size_bytes > limits.MAX_BYTES:
            raise InputError(
                f"the uncompressed data exceeds the limit of {limits.MAX_BYTES / 1e6:g} MB. "
                "Use a shorter period or fewer sensors."
            )
        yield chunk
