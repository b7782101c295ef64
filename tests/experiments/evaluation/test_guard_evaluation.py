"""The evaluation's own parts: a wrong baseline or ground truth would flatter the guard."""

import gzip
import math

import numpy as np
import pandas as pd
import pytest

from experiments.evaluation.guard import baselines
from experiments.evaluation.guard.detection import _find_healthy_turbine_windows
from experiments.evaluation.measurements import Measurement, format_markdown_table
from experiments.evaluation.workspace import find_flagged_windows, load_rows
from pipelines.data.dataset import Dataset, ReadOptions


def simulate_dataset(seed, offset=0.0):
    """Three channels follow one load, which hides an `offset` in the first from a range check."""
    rng = np.random.default_rng(seed)
    x = rng.normal(50, 10, (600, 1, 1)) + rng.normal(0, 0.3, (600, 3, 8))
    x[:, 0] += offset
    return Dataset(x.astype("f4"), ("a", "b", "c"), ReadOptions(), "simulated")


@pytest.mark.parametrize(
    "fit",
    [
        baselines.fit_ridge_residuals,
        baselines.fit_lagged_mahalanobis,
        baselines.fit_summary_mahalanobis,
    ],
)
def test_baseline_finds_an_offset_inside_the_range(fit):
    detect = fit(simulate_dataset(0))
    assert find_flagged_windows(detect(simulate_dataset(1))).mean() < 0.03
    assert find_flagged_windows(detect(simulate_dataset(1, offset=8))).mean() > 0.95


def test_turbine_window_is_unhealthy_from_an_hour_before_to_two_hours_after_a_fault():
    status_log = pd.DataFrame(
        {
            "Time": ["01/02/2031 00:00:00", "02/02/2031 05:10:00", "02/02/2031 05:20:00"],
            "Main Status": [0, 62, 240],
            "Service": False,
        }
    )
    time = np.datetime64("2031-02-02T00:00") + np.arange(10) * np.timedelta64(1, "h")
    last_time = time + np.timedelta64(50, "m")
    test = Dataset(np.zeros((10, 1, 6)), ("a",), ReadOptions(), "", time=time, last_time=last_time)
    assert np.flatnonzero(~_find_healthy_turbine_windows(test, status_log)).tolist() == [4, 5, 6, 7]


def test_load_rows_reads_only_the_selected_rows(tmp_path):
    path = tmp_path / "data.csv.gz"
    path.write_bytes(gzip.compress(b"flow,level\n1.5,7.2\n2.5,3.1\n9.5,4.4\n0.5,8.6\n"))
    dataset = load_rows(path, np.array([False, True, True, False]), ReadOptions())
    assert dataset.x[:, 0, 0].tolist() == [2.5, 9.5]


@pytest.mark.parametrize(
    ("value", "is_missed"), [(0.79, False), (0.78, True), (0.5, True), (math.nan, True)]
)
def test_missed_target_is_marked(value, is_missed):
    measurement = Measurement("F1", value, 100, (">", 0.78))
    assert ("missed" in format_markdown_table([measurement])) is is_missed
    assert measurement.serialize()["is_missed"] is is_missed
