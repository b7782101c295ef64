"""Tests for window boundaries and window order."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipelines.data.windowing import extract_windows, find_time_gaps, find_window_starts
from pipelines.errors import InputError


@given(st.lists(st.integers(1, 30), min_size=1, max_size=8), st.integers(1, 9))
def test_windows_fill_segments_without_overlap_or_crossing_breaks(lengths, steps):
    run = np.repeat(np.arange(len(lengths)), lengths)
    starts = find_window_starts(np.diff(run, prepend=0) != 0, steps)
    assert len(starts) == sum(length // steps for length in lengths)
    if len(starts):
        windows = extract_windows(np.column_stack([run, np.arange(len(run))]), starts, steps)
        assert (windows[:, 0] == windows[:, 0, :1]).all()
        assert (np.diff(windows[:, 1].ravel()) > 0).all()


def test_find_time_gaps_ignores_irregular_sampling():
    intervals_ms = np.random.default_rng(0).uniform(200, 1800, 500).astype(int)
    intervals_ms[300] = 10_000
    assert np.flatnonzero(
        find_time_gaps(intervals_ms.cumsum().astype("datetime64[ms]"), 20)
    ).tolist() == [300]


def test_load_restarts_window_at_gap_and_reports_leftover_rows(frame, load_csv):
    dataset = load_csv(frame.drop(index=range(7, 10)), label="fault", window=5)
    assert dataset.row.tolist() == [0, 7, 12, 17, 22, 27, 32]
    assert dataset.is_contiguous.tolist() == [False, False, True, True, True, True, True]
    assert any("2 of 37 rows" in note for note in dataset.notes)


def test_load_splits_at_label_changes_only_for_training(frame, load_csv):
    training_data = load_csv(frame, label="fault", window=6)
    assert training_data.row.tolist() == [0, 6, 12, 20, 26, 32]
    prediction_data = load_csv(frame, training_data.channels, training_data.read_options)
    assert prediction_data.row.tolist() == [0, 6, 12, 18, 24, 30]
    assert prediction_data.y.tolist() == [0, 0, 0, 1, 1, 1]


def test_load_for_prediction_keeps_file_order(frame, load_csv):
    frame = frame.assign(run=np.repeat(["z", "a", "m", "b"], 10))
    training_data = load_csv(frame, label="fault", group="run")
    shuffled = frame.sample(frac=1, random_state=0)
    prediction_data = load_csv(shuffled, training_data.channels, training_data.read_options)
    np.testing.assert_array_equal(prediction_data.x[:, 0, 0], shuffled.temp.astype(np.float32))
    four_step_data = load_csv(frame, training_data.channels, training_data.read_options, window=4)
    assert four_step_data.row.tolist() == [0, 4, 10, 14, 20, 24, 30, 34]


def test_load_separates_interleaved_machines(frame, load_csv):
    interleaved = pd.concat([frame.assign(Machine="B"), frame.assign(Machine="A", temp=99.5)])
    dataset = load_csv(
        interleaved.sort_values("timestamp", kind="stable"), label="fault", window=10
    )
    assert dataset.machine.tolist() == ["B"] * 4 + ["A"] * 4
    assert (dataset.x[4:, 0] == 99.5).all()
    assert (dataset.x[:4, 0] < 99).all()


def test_load_interleaved_rows_require_machine_column(frame, load_csv):
    interleaved = pd.concat([frame.assign(press="B"), frame.assign(press="A")])
    interleaved = interleaved.sort_values("timestamp", kind="stable")
    with pytest.raises(InputError, match="--machine-column 'press'"):
        load_csv(interleaved, label="fault", window=10)
    assert set(load_csv(interleaved, label="fault", window=10, machine="press").machine) == {
        "A",
        "B",
    }


@pytest.mark.parametrize("clock", ["elapsed", "dated"])
def test_load_does_not_sort_across_clock_restarts(frame, load_csv, clock):
    recording_times = np.arange(10) / 10 if clock == "elapsed" else frame.timestamp[:10]
    dataset = load_csv(frame.assign(timestamp=np.tile(recording_times, 4)), label="fault", window=4)
    assert dataset.row.tolist() == [0, 4, 10, 14, 20, 24, 30, 34]
    assert (dataset.time is None) == (clock == "elapsed")


def test_load_at_different_rate_requires_period(frame, load_csv):
    training_data = load_csv(frame[::2], label="fault", window=5)
    with pytest.raises(InputError, match="--period 120"):
        load_csv(frame, training_data.channels, training_data.read_options)
    assert (
        len(load_csv(frame, training_data.channels, training_data.read_options, period_s=120)) == 4
    )


def test_load_with_oversized_window_reports_longest_segment(frame, load_csv):
    with pytest.raises(InputError, match=r"needs 25 rows.*has 20"):
        load_csv(frame, label="fault", window=25)
