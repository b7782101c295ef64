"""A sentinel such as -9999 is a missing value in tables, arrays and live sources."""

import numpy as np
import pytest

from pipelines.data.dataset import ReadOptions
from pipelines.data.loader import load_dataset
from pipelines.data.row_assembler import RowAssembler
from pipelines.data.stream_windowing import RowBatch, StreamWindower
from pipelines.data.tag_samples import TagSamples


@pytest.mark.parametrize("sentinel", [-9999, -9999.9, -999999])
@pytest.mark.parametrize("options", [{}, {"period_s": 120}, {"running": "pressure>100"}])
def test_table_sentinel_is_equivalent_to_missing_marker(frame, load_csv, sentinel, options):
    def load_with_cell(cell):
        modified = frame.astype({"pressure": object})
        modified.loc[7, "pressure"] = cell
        return load_csv(modified, label="fault", **options)

    actual, expected = load_with_cell(sentinel), load_with_cell("Bad")
    np.testing.assert_array_equal(actual.x, expected.x)
    assert len(actual) == 40 * 60 / options.get("period_s", 60)
    assert f"missing values: '{sentinel}'" in " ".join(actual.notes)


@pytest.mark.parametrize("overload", [9.9e37, -9.9e37, 9.91e37])
def test_table_overload_value_is_nan(frame, load_csv, overload):
    frame.loc[3, "temp"] = overload
    assert np.argwhere(np.isnan(load_csv(frame, label="fault").x)).tolist() == [[3, 0, 0]]


def test_table_column_of_only_sentinels_is_nan(frame, load_csv):
    assert np.isnan(load_csv(frame.assign(temp=-9999), ["temp", "pressure"]).x[:, 0]).all()


def test_array_and_stream_sentinel_is_nan_only_outside_channel_range(tmp_path):
    rows = np.random.default_rng(0).normal(0, (1, 8000), (60, 2)).round()
    rows[7] = -9999
    np.savez(tmp_path / "rows.npz", x=rows)
    stored = load_dataset(str(tmp_path / "rows.npz"), ReadOptions(window=60))
    for x in stored.x, StreamWindower(60, 0).add_rows(RowBatch.from_values(rows)).x:
        assert np.argwhere(np.isnan(x)).tolist() == [[0, 0, 7]]


def test_row_assembler_excludes_sentinel_from_mean():
    assembler = RowAssembler(1, 3.0, resample=True, max_hold_s=30)
    x = np.array([[4.0], [-9999], [6]])
    assembler.add_samples(TagSamples(x, np.ones(1, bool), np.arange(3) * 400_000), 0)
    assembler.end_segment()
    assert RowBatch.from_batches(assembler.pop_completed_rows(0)).x.tolist() == [[5]]
