import numpy as np
import pandas as pd
import pytest

from pipelines.data.dataset import ReadOptions
from pipelines.data.loader import load_dataset
from pipelines.guard.answer import CONTEXT_WINDOWS
from pipelines.guard.batches import get_context_indices, split_into_batches


@pytest.mark.parametrize("row_step", [1, -1])
def test_context_is_the_machines_earlier_windows_in_either_file_order(tmp_path, row_step):
    times = pd.date_range("2030-01-01", periods=40, freq="min").repeat(2)
    table = pd.DataFrame({"time": times, "machine": ["a", "b"] * 40, "count": np.arange(80.0)})
    table[::row_step].to_csv(path := tmp_path / "data.csv", index=False)
    dataset = load_dataset(str(path), ReadOptions(window=1, machine="machine"), ["count"])
    batches, values = split_into_batches(dataset, 7), dataset.x.ravel().astype(int)
    assert sorted(np.concatenate(batches)) == list(range(80))
    for batch, context in zip(batches, get_context_indices(dataset, batches), strict=True):
        first = values[batch[0]]
        assert values[batch].tolist() == list(range(first, 80, 2))[:7]
        assert values[context].tolist() == list(range(first % 2, first, 2))[-CONTEXT_WINDOWS:]
