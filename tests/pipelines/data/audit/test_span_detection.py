"""Outages, frozen feeds and stuck sensors leave the training data, and idle states stay."""

from dataclasses import replace

import numpy as np
import pytest

from pipelines.data.audit.auditor import audit_dataset
from tests.pipelines.data.audit.simulated_history import (
    ROW_COUNT,
    assert_unchanged,
    audit_columns,
    build_history,
    remove_names,
    simulate_pump,
)

STOPS = [(300, 200), (1500, 60), (2000, 400)]
SPAN = slice(900, 1020)
IS_IN_SPAN = np.isin(np.arange(ROW_COUNT), np.arange(ROW_COUNT)[SPAN])

with_and_without_names = pytest.mark.parametrize("rename", [dict, remove_names])


def freeze_columns(columns, rows=SPAN):
    for values in columns.values():
        values[rows] = values[rows.start - 1]
    return columns


def get_excluded_rows(audited):
    return sorted(set(range(0, ROW_COUNT, 6)) - set(audited.row))


@with_and_without_names
@pytest.mark.parametrize("seed", range(8))
def test_idle_states_are_kept(seed, rename):
    rng = np.random.default_rng(seed)
    stops = [(rng.integers(ROW_COUNT), rng.integers(5, 500)) for _ in range(1 + seed)]
    assert_unchanged(rename(simulate_pump(seed, stops)))


@pytest.mark.parametrize("stops", [[(900, 50)], STOPS])
def test_idle_state_in_which_every_channel_is_zero_is_kept(stops):
    columns = simulate_pump(stops=stops)
    assert_unchanged({name: columns[name] for name in ("flow", "current")})


def test_idle_state_with_constant_temperatures_is_kept():
    columns = simulate_pump(stops=[(900, 300)])
    temperatures = {f"motor_temp_{index}": columns["bearing_temp"] + index for index in range(5)}
    assert_unchanged(columns | temperatures)


@with_and_without_names
@pytest.mark.parametrize("stops", [(), STOPS], ids=["running", "with stops"])
def test_frozen_feed_is_excluded(stops, rename):
    audited = audit_columns(rename(freeze_columns(simulate_pump(stops=stops))))
    assert get_excluded_rows(audited) == [*range(900, 1020, 6)]
    assert not audited.is_contiguous[audited.row == 1020]
    assert audited.audit.format_lines() == [
        "Frozen feed, removed from 20 training windows: 2031-05-07T06:00:00 to 2031-05-08T01:50:00."
    ]


def test_frozen_feed_is_excluded_although_a_counter_and_a_standby_flow_differ():
    columns = freeze_columns(simulate_pump()) | {
        "run_hours": 100 + np.arange(ROW_COUNT) / 6,
        "standby_flow": simulate_pump(1, [(0, 2500)])["flow"],
    }
    assert get_excluded_rows(audit_columns(columns)) == [*range(900, 1020, 6)]


def test_frozen_feed_of_one_channel_is_removed():
    audited = audit_columns(freeze_columns({"tag17": simulate_pump()["current"]}))
    assert np.isfinite(audited.x).sum() == ROW_COUNT - 120


def test_feed_that_updates_slowly_is_kept():
    assert_unchanged({name: values[::10].repeat(10) for name, values in simulate_pump().items()})


def test_repeated_buffer_is_excluded():
    columns = simulate_pump()
    for values in columns.values():
        values[SPAN] = np.tile(values[894:900], 20)
    assert get_excluded_rows(audit_columns(columns)) == [*range(900, 1020, 6)]


@pytest.mark.parametrize("fill_value", [0, np.nan])
@pytest.mark.parametrize(("stops", "rename"), [((), dict), (STOPS, dict), (STOPS, remove_names)])
def test_outage_is_excluded(stops, rename, fill_value):
    columns = simulate_pump(stops=stops)
    for values in columns.values():
        values[SPAN] = fill_value
    audited = audit_columns(rename(columns))
    assert get_excluded_rows(audited) == [*range(900, 1020, 6)]
    assert [group.kind for group in audited.audit.spans] == ["outage"]


def test_outage_of_signals_that_cross_zero_is_excluded():
    rows = np.random.default_rng(0).normal(0, 3, (2, ROW_COUNT)).round()
    rows[:, SPAN] = 0
    audited = audit_columns({"x": rows[0], "y": rows[1]})
    assert get_excluded_rows(audited) == [*range(900, 1020, 6)]


def test_short_outages_do_not_exclude_long_windows():
    columns = simulate_pump()
    for values in columns.values():
        values[50::100] = 0
    audited = audit_columns(columns, steps=100)
    assert (len(audited), np.isnan(audited.x).sum()) == (30, 30 * 4)


@with_and_without_names
@pytest.mark.parametrize("stops", [(), STOPS], ids=["running", "with stops"])
@pytest.mark.parametrize("names", [["current"], ["bearing_temp"], ["flow", "pressure"]])
def test_stuck_sensor_is_missing_in_its_span(names, stops, rename):
    columns = simulate_pump(stops=stops)
    freeze_columns({name: columns[name] for name in names})
    audited = audit_columns(rename(columns))
    assert len(audited) == ROW_COUNT // 6
    for index, name in enumerate(columns):
        is_missing = np.isnan(audited.x[:, index]).ravel()
        assert is_missing[SPAN].all() == (name in names)
        assert is_missing[~IS_IN_SPAN].sum() <= 3


@pytest.mark.parametrize("names", [["current"], ["flow", "current", "pressure", "bearing_temp"]])
def test_labelled_fault_is_kept(names):
    columns = simulate_pump()
    freeze_columns({name: columns[name] for name in names})
    assert_unchanged(columns, IS_IN_SPAN)


def test_equal_independent_rows_are_kept():
    history = build_history(freeze_columns(simulate_pump()), steps=1)
    rows = replace(history, time=None, last_time=None, is_contiguous=np.zeros(ROW_COUNT, bool))
    assert audit_dataset(rows).audit.format_lines() == []


@pytest.mark.parametrize("seed", range(25))
def test_arbitrary_values_give_a_valid_record(seed):
    rng = np.random.default_rng(seed)
    steps, window_count = rng.choice([1, 2, 7]), rng.choice([1, 2, 30, 200])
    pool = [0, 1, -200, 360, 65535, 3e38, -3e38, 1e-40, np.nan, np.inf, *rng.normal(size=30)]
    columns = {
        name: rng.choice(rng.choice(pool, rng.integers(1, 40)), steps * window_count)
        for name in rng.choice(["temp", "flow", "kwh", "wind_dir", "x"], rng.integers(1, 6), False)
    }
    history = build_history(columns, rng.random(steps * window_count) < seed % 3 / 2, steps)
    original = history.x.copy()
    with np.errstate(all="raise", under="ignore"):
        audited = audit_dataset(history)
    assert audited.audit == type(audited.audit).model_validate_json(audited.audit.model_dump_json())
    assert len(audited) + audited.audit.excluded_window_count == window_count
    assert audit_dataset(audited) is audited
    np.testing.assert_array_equal(history.x, original)
