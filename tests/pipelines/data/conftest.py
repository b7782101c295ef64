import numpy as np
import pandas as pd
import pytest

from pipelines.data.dataset import ReadOptions
from pipelines.data.loader import load_dataset


@pytest.fixture
def frame():
    """Return 40 rows at 1-minute intervals across midnight: 20 `normal`, then 20 `worn`."""
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "timestamp": pd.date_range("2024-03-12 23:40", periods=40, freq="1min"),
            "temp": rng.normal(0, 3, 40).round(2),
            "pressure": rng.normal(1500, 400, 40).round(1),
            "fault": np.repeat(["normal", "worn"], 20),
        }
    )


@pytest.fixture
def load_csv(tmp_path):
    """Return a function that writes a DataFrame or text to a CSV file and loads it."""

    def write_and_load(content, channels=None, stored_options=None, **options):
        path = tmp_path / "data.csv"
        text = content if isinstance(content, str) else content.to_csv(index=False)
        path.write_bytes(text.encode())
        return load_dataset(
            str(path),
            ReadOptions(**options).merge_with_defaults(stored_options or ReadOptions()),
            channels,
        )

    return write_and_load
