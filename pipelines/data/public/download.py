"""Downloads a public data set, keeping only files whose SHA-256 matches `checksums.txt`."""

import hashlib
import tempfile
import zipfile
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from urllib.parse import urlsplit

import pooch

from pipelines.data import name_matching
from pipelines.data.dataset import ReadOptions
from pipelines.data.public.catalogue import DatasetInfo, get_cache_directory
from pipelines.errors import InputError, Setting

_HEADER_AND_BODY_FILES = {"faults.csv": ("Faults27x7_var", "Faults.NNA")}
"""CSV files that are built by joining a header file and a body file from the archive."""


def read_checksums(name: str) -> dict[str, str]:
    """Return the SHA-256 of each file of the data set `name`, keyed by relative path."""
    lines = files(__package__).joinpath("checksums.txt").read_text("ascii").splitlines()
    return {
        path.removeprefix(f"{name}/"): digest
        for digest, path in map(str.split, lines)
        if path.startswith(f"{name}/")
    }


def fetch_dataset(
    dataset_info: DatasetInfo,
    output_directory: Path | None,
    mirror: str | None,
    on_file: Callable[[str], None],
) -> Path:
    """Download the missing files, calling `on_file` before each, and return the directory.

    A copy under FOGWARD_DATA is verified and never modified. Outside the cache, a file with a wrong
    checksum raises `InputError` and is not overwritten, because the user may have edited it.
    """
    directory = (output_directory or get_cache_directory()) / dataset_info.name
    existing_directory = dataset_info.find_directory() if output_directory is None else directory
    if (
        existing_directory is not None
        and existing_directory != get_cache_directory() / dataset_info.name
    ):
        existing_checksums = {
            name: digest
            for name, digest in read_checksums(dataset_info.name).items()
            if (existing_directory / name).exists()
        }
        if changed_names := [
            name
            for name, digest in existing_checksums.items()
            if not _has_checksum(existing_directory / name, digest)
        ]:
            raise InputError(
                f"in {existing_directory}, these differ from the published files: "
                f"{name_matching.format_list(changed_names)}. Move them elsewhere, then run: "
                f"fogward data fetch {dataset_info.name} --to {existing_directory.parent}"
            )
        if output_directory is None:
            dataset_info.read_records(existing_directory, ReadOptions())
            return existing_directory
    _download_missing_files(directory, dataset_info, mirror, on_file)
    return directory


def _download_missing_files(
    directory: Path, dataset_info: DatasetInfo, mirror: str | None, on_file: Callable[[str], None]
) -> None:
    """Download the absent or corrupt files. `mirror` has the directory structure of the cache."""
    url = dataset_info.url
    if mirror is not None:
        if urlsplit(mirror).scheme not in ("http", "https"):
            raise InputError(
                t"{Setting('mirror')} must start with http:// or https://, but is {mirror!r}."
            )
        url = f"{mirror.rstrip('/')}/{dataset_info.name}/"
    is_archive = url.endswith(".zip")
    missing_checksums = {
        name: digest
        for name, digest in read_checksums(dataset_info.name).items()
        if not _has_checksum(directory / name, digest)
    }
    if not missing_checksums:
        return
    pooch.get_logger().setLevel("WARNING")
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory, prefix=".fetch") as temp_directory:
        if is_archive:
            on_file(Path(url).name)
            _extract_files(
                _download_file(url, Path(temp_directory)), missing_checksums, Path(temp_directory)
            )
        for name in missing_checksums:
            temp_path = Path(temp_directory, name)
            if not is_archive:
                on_file(name)
                temp_path = _download_file(url + name, Path(temp_directory))
            if not _has_checksum(temp_path, missing_checksums[name]):
                raise InputError(
                    t"{name} from {url} does not match its checksum and was discarded. "
                    t"The remote file has changed or the download was truncated. Try again, "
                    t"or use {Setting('mirror')}."
                )
            (directory / name).parent.mkdir(exist_ok=True)
            temp_path.replace(directory / name)


def _has_checksum(path: Path, digest: str) -> bool:
    return path.is_file() and bool(pooch.file_hash(path) == digest)


def _download_file(url: str, directory: Path) -> Path:
    try:
        return Path(pooch.retrieve(url, None, path=directory))
    except OSError as error:
        raise InputError(
            t"could not download {url} ({error}). Try again, use {Setting('mirror')}, "
            t"or copy the files manually into a directory under FOGWARD_DATA."
        ) from error


def _extract_files(archive: Path, expected_checksums: dict[str, str], directory: Path) -> None:
    """Extract the expected files, converting CRLF to LF if the checksum does not match as is."""
    try:
        with zipfile.ZipFile(archive) as zip_file:
            members = {Path(member).name: member for member in zip_file.namelist()}
            for name in expected_checksums:
                part_names = _HEADER_AND_BODY_FILES.get(name)
                if part_names is None:
                    content = zip_file.read(members[name])
                    if hashlib.sha256(content).hexdigest() != expected_checksums[name]:
                        content = content.replace(b"\r\n", b"\n")
                else:
                    header, body = (zip_file.read(members[part_name]) for part_name in part_names)
                    lines = [header, *body.strip().splitlines()]
                    content = b"".join(b",".join(line.split()) + b"\n" for line in lines)
                (directory / name).write_bytes(content)
    except (zipfile.BadZipFile, KeyError) as error:
        raise InputError(
            t"the downloaded archive is damaged or lacks a file ({error}). "
            t"Try again, or use {Setting('mirror')}."
        ) from error
