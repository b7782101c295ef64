"""Tests that a compressed table equals the uncompressed one, within the same size limit."""

from compression import gzip, zstd

import numpy as np
import pytest

from pipelines.data import limits
from pipelines.data.compressed_files import COMPRESSION_SUFFIXES
from pipelines.data.dataset import ReadOptions
from pipelines.data.loader import load_dataset
from pipelines.errors import InputError

OPTIONS = ReadOptions(label="fault", window=5)


def write_compressed(frame, path):
    if path.suffix == ".zst":
        path.write_bytes(zstd.compress(frame.to_csv(index=False).encode()))
    else:
        frame.to_csv(path, index=False)
    return str(path)


@pytest.mark.parametrize("suffix", COMPRESSION_SUFFIXES)
def test_compressed_table_equals_plain_table(frame, load_csv, tmp_path, suffix):
    dataset = load_dataset(write_compressed(frame, tmp_path / f"log.csv{suffix}"), OPTIONS)
    expected = load_csv(frame, label="fault", window=5)
    np.testing.assert_array_equal(dataset.x, expected.x)
    np.testing.assert_array_equal(dataset.time, expected.time)


@pytest.mark.parametrize("suffix", COMPRESSION_SUFFIXES)
def test_size_limit_applies_to_uncompressed_data(frame, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(limits, "MAX_BYTES", 10_000)
    path = tmp_path / f"log.csv{suffix}"
    write_compressed(frame.loc[frame.index.repeat(20)], path)
    assert path.stat().st_size < limits.MAX_BYTES
    with pytest.raises(InputError, match="uncompressed data exceeds the limit"):
        load_dataset(str(path), OPTIONS)


@pytest.mark.parametrize("suffix", COMPRESSION_SUFFIXES)
def test_truncated_archive_is_rejected(frame, tmp_path, suffix):
    path = tmp_path / f"log.csv{suffix}"
    write_compressed(frame, path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match=f"not a readable {suffix} file"):
        load_dataset(str(path), OPTIONS)


def test_directory_reads_each_table_once_and_limits_the_total(frame, tmp_path, monkeypatch):
    content = frame.to_csv(index=False).encode()
    (tmp_path / "a.csv").write_bytes(content)
    for name in ("a.csv.gz", "b.csv.gz"):
        (tmp_path / name).write_bytes(gzip.compress(content))
    assert set(load_dataset(str(tmp_path), OPTIONS).file) == {"a.csv", "b.csv.gz"}
    monkeypatch.setattr(limits, "MAX_BYTES", 2 * len(content) - 1)
    with pytest.raises(InputError, match="the limit is"):
        load_dataset(str(tmp_path), OPTIONS)
