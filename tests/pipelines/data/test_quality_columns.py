"""Tests that values which a table marks as bad are missing, in long and in wide form."""

import numpy as np
import pandas as pd
import pytest

from pipelines.errors import InputError

TIMES = pd.date_range("2026-03-16 08:00", periods=30, freq="1s")
IS_BAD = (np.arange(30) >= 10) & (np.arange(30) < 15)


def build_wide_table():
    flow = np.where(IS_BAD, 0, 30 + np.sin(np.arange(30))).round(2)
    return pd.DataFrame({"time": TIMES, "flow": flow, "temp": np.cos(np.arange(30)).round(2)})


def build_long_table(column, good, bad):
    table = build_wide_table().melt("time", var_name="tag")
    table[column] = np.where(np.r_[IS_BAD, np.zeros(30, bool)], bad, good)
    return table.sort_values("time", kind="stable")


def assert_only_bad_flow_is_missing(dataset):
    assert dataset.channels == ("flow", "temp")
    np.testing.assert_array_equal(np.isnan(dataset.x[:, :, 0].T), [IS_BAD, np.zeros(30, bool)])
    np.testing.assert_array_equal(dataset.time, TIMES)


@pytest.mark.parametrize(
    ("column", "good", "bad", "options"),
    [
        ("Status", "", "E", {}),
        ("Validity", 1, 0, {}),
        ("StatusCode", "Good", "UncertainInitialValue", {}),
        ("Flag7", 192, 24, {"quality": "flag7"}),
        ("Quality", 100, 0, {"good_quality": ("100",)}),
    ],
)
def test_long_form_bad_values_are_missing(load_csv, column, good, bad, options):
    table = build_long_table(column, good, bad)
    dataset = load_csv(table, **options)
    assert_only_bad_flow_is_missing(dataset)
    assert_only_bad_flow_is_missing(load_csv(table, dataset.channels, dataset.read_options))


def test_unknown_code_is_missing_and_reported(load_csv):
    dataset = load_csv(build_long_table("Quality", "Good", "Frozen"))
    assert_only_bad_flow_is_missing(dataset)
    assert any("'Frozen' is not a known code" in note for note in dataset.notes)


def test_ambiguous_flag_is_rejected(load_csv):
    with pytest.raises(InputError, match=r"'Quality' is known to be good.*--good-quality"):
        load_csv(build_long_table("Quality", 1, 0))


@pytest.mark.parametrize(
    "last_row", ['"$RT_OFF$";"16.03.2026 08:00:31";0;2;0', '"$RT_COUNT$";62;;;;']
)
def test_wincc_log_needs_no_options(load_csv, last_row):
    table = build_long_table("Validity", 1, 0)
    table["Time_ms"] = (table.time - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1) * 1e6
    table = table[["tag", "time", "value", "Validity", "Time_ms"]]
    table.columns = ["VarName", "TimeString", "VarValue", "Validity", "Time_ms"]
    text = table.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M:%S")
    assert_only_bad_flow_is_missing(load_csv(text + last_row))
    assert_only_bad_flow_is_missing(load_csv(text + last_row, time="Time_ms"))


@pytest.mark.parametrize(
    ("names", "good", "bad"),
    [(("flow_quality", "temp_quality"), 192, 0), (("Sts_00", "Sts_01"), "", "E")],
)
def test_wide_form_quality_applies_to_its_own_sensor(load_csv, names, good, bad):
    table = build_wide_table()
    table.insert(2, names[0], np.where(IS_BAD, bad, good))
    table[names[1]] = good
    assert_only_bad_flow_is_missing(load_csv(table))
    assert_only_bad_flow_is_missing(load_csv(table, ("flow", "temp")))


def test_wide_form_grade_is_a_quality_only_on_request(load_csv):
    table = build_wide_table().assign(quality=np.where(IS_BAD, "bad", "good"))
    assert not np.isnan(load_csv(table, label="quality").x).any()
    assert any("--quality-column" in note for note in load_csv(table, ("flow",)).notes)
    assert np.isnan(load_csv(table, quality="quality").x).all(axis=(1, 2)).tolist() == [*IS_BAD]


def test_long_form_status_may_be_the_running_flag(load_csv):
    table = build_long_table("status", "auto", "auto")
    assert len(load_csv(table, running="status=auto")) == 30
