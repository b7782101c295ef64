from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pipelines.bundle import Bundle
from pipelines.guard.guard import Guard
from tests.formats.names import CHANNELS

BUNDLE_DIRECTORY = Path(__file__).parents[2] / "formats" / "samples" / "1" / "bundle"
STEPS = 8
START = pd.Timestamp("2031-03-01")
WINDOW_DURATION = pd.Timedelta(hours=8)


def simulate_table(window_count, fault_ranges=(), seed=0):
    """Return hourly rows like the sample bundle's data, with wear in each range of windows.

    Every window has the nominal mean and SD, so that none is flagged by chance.
    """
    rng = np.random.default_rng(seed)
    noise = rng.uniform(size=(window_count, STEPS, 3))
    noise = (noise - noise.mean(1, keepdims=True)) / noise.std(1, ddof=1, keepdims=True)
    rows = noise.reshape(-1, 3) * [2, 40, 0.5] + [60, 1500, 3]
    for start, end in fault_ranges:
        rows[start * STEPS : end * STEPS] += [9, 0, 2]
    table = pd.DataFrame(rows.round(3), columns=CHANNELS)
    table.insert(0, "time", pd.date_range(START, periods=len(table), freq="h"))
    return table


def get_window_start(index):
    return START + index * WINDOW_DURATION


@pytest.fixture(scope="session")
def guard():
    return Guard(Bundle.open(BUNDLE_DIRECTORY))
