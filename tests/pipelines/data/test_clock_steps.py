"""Tests that no row is averaged, interleaved or lost when a file's clock steps back."""

import numpy as np
import pandas as pd
import pytest

from pipelines.data.clock_steps import MAX_REORDER_ROWS, find_epochs, find_original_rows
from pipelines.errors import InputError


def build_log(step_s=60, back_s=3600, row_count=240, step_row=120, jitter_s=0.0):
    """Return rows whose `flow` identifies them, with a clock that steps back at `step_row`."""
    rows = np.arange(row_count)
    seconds = rows * step_s - (rows >= step_row) * back_s
    seconds = seconds + np.random.default_rng(0).uniform(0, jitter_s, row_count).round(3)
    times = pd.Timestamp("2026-10-25 03:00") + pd.to_timedelta(seconds - step_row * step_s, "s")
    return pd.DataFrame({"time": times, "flow": np.sqrt(rows + 0.5), "temp": np.sin(rows)})


def melt_by_time(log):
    return log.melt("time", var_name="tag", ignore_index=False).sort_index(kind="stable")


LAYOUTS = {
    "wide": lambda log: log,
    "newest first": lambda log: log[::-1],
    "long by time": melt_by_time,
    "long newest first": lambda log: melt_by_time(log)[::-1],
    "long by tag": lambda log: log.melt("time", var_name="tag"),
    "repeated rows": lambda log: pd.concat([log[:50], log[30:]]),
    "long with repeated rows": lambda log: pd.concat(
        [melt_by_time(log[:50]), melt_by_time(log[30:])]
    ),
}


def get_row_numbers(dataset):
    return (dataset.x[:, dataset.channels.index("flow")].ravel() ** 2).astype(int).tolist()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("step_s", "back_s", "jitter_s"), [(60, 3600, 0), (600, 3600, 0), (3600, 3600, 0), (10, 300, 1)]
)
def test_clock_step_keeps_every_row_in_order(load_csv, layout, step_s, back_s, jitter_s):
    log = build_log(step_s, back_s, jitter_s=jitter_s)
    dataset = load_csv(LAYOUTS[layout](log), window=10)
    assert get_row_numbers(dataset) == list(range(240))
    assert abs(dataset.time - log.time[::10].to_numpy()).max() < np.timedelta64(step_s, "s")
    assert back_s == step_s or any("clock steps back" in note for note in dataset.notes)


def test_clock_step_with_period_does_not_average_two_hours(load_csv):
    assert get_row_numbers(load_csv(build_log(), window=10, period_s=60)) == list(range(240))


@pytest.mark.parametrize("by_tag", [False, True])
def test_slow_tag_follows_the_clock_step_and_holds_across_it(load_csv, by_tag):
    log = build_log()
    setpoints = log.iloc[[0, 30, 200]].assign(tag="setpoint", value=[1.5, 7.5, 2.5])
    rows = pd.concat([melt_by_time(log), setpoints[["time", "tag", "value"]]])
    rows = rows.sort_values("tag", kind="stable") if by_tag else rows.sort_index(kind="stable")
    dataset = load_csv(rows, window=10)
    expected = np.repeat([1.5, 7.5, 2.5], [30, 170, 40])
    np.testing.assert_array_equal(
        dataset.x[:, dataset.channels.index("setpoint")].ravel(), expected
    )


@pytest.mark.parametrize("layout", ["wide", "newest first", "long by time", "long by tag"])
@pytest.mark.parametrize("first_row", [0, 150])
def test_timezone_gives_the_repeated_hour_distinct_times(load_csv, layout, first_row):
    dataset = load_csv(
        LAYOUTS[layout](build_log()[first_row:]), window=10, timezone="Europe/Berlin"
    )
    expected = pd.date_range("2026-10-24 23:00", periods=240, freq="1min")[first_row::10]
    np.testing.assert_array_equal(dataset.time, expected)
    assert dataset.is_contiguous[1:].all()


def test_timezone_relates_local_data_to_events_in_utc(load_csv, tmp_path):
    events = tmp_path / "events.csv"
    events.write_text("start,end,class\n2026-10-25T01:00Z,2026-10-25T02:00Z,leak")
    dataset = load_csv(build_log(), window=60, timezone="Europe/Berlin", events=str(events))
    assert dataset.y.tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize(
    ("timezone", "message"), [("Berlin", "must be a name"), ("Europe/Berlin", "does not exist in")]
)
def test_invalid_timezone_or_local_time_is_rejected(load_csv, timezone, message):
    with pytest.raises(InputError, match=message):
        load_csv("time,a\n2026-03-29 01:30,1.5\n2026-03-29 02:30,2.5\n", timezone=timezone)


@pytest.mark.parametrize("seed", range(30))
def test_epochs_ignore_late_rows_and_find_each_step(seed):
    rng = np.random.default_rng(seed)
    rows = np.arange(600)
    expected = np.searchsorted([200, 400], rows, side="right")
    ticks = (rows - expected * rng.integers(12, 90)) * 1000 + rng.integers(0, 200, 600)
    for start in (20, 130, 320, 520):
        block = ticks[start : start + rng.integers(2, 60)]
        block[:] = np.roll(block, rng.integers(1, len(block)))
    np.testing.assert_array_equal(find_epochs(ticks), expected)


def test_epochs_of_rows_before_the_first_row():
    assert not find_epochs(np.r_[50:100, 0:50]).any()
    assert not find_epochs(np.r_[100:120, 0, 120:140]).any()
    assert find_epochs(np.r_[50:100, 0 : 49 - MAX_REORDER_ROWS])[50:].all()


def test_equal_rows_are_kept_if_they_may_be_a_coincidence():
    series, values = np.zeros(20, int), np.r_[0:10, 0, 11:20][:, None]
    for ticks, column in [(np.r_[0:10, 0:10], values), (np.arange(20) // 4, values % 2)]:
        np.testing.assert_array_equal(find_original_rows(series, ticks, column), np.arange(20))


@pytest.mark.parametrize("layout", ["long by time", "long by tag"])
def test_constant_tag_in_the_repeated_hour_is_no_duplicate(load_csv, layout):
    log = build_log().assign(setpoint=7.5, limit=9.5, mode=1.5)
    dataset = load_csv(LAYOUTS[layout](log), window=10)
    assert get_row_numbers(dataset) == list(range(240))
    assert not np.isnan(dataset.x).any()
