"""Counters, angles, sentinels and dead sensors are found, and ordinary channels are left alone."""

import math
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
    simulate_drift,
    simulate_pump,
)

ROWS = np.arange(ROW_COUNT)
STOPS = [(300, 200), (1200, 60), (2000, 400)]
RNG = np.random.default_rng(1)
DRIFT, NOISE = simulate_drift(RNG), RNG.normal(size=ROW_COUNT)
INCREMENTS = RNG.uniform(0.5, 1.5, ROW_COUNT)
TOTAL = INCREMENTS.cumsum()
HEADING = 40 * NOISE.cumsum() / 4
IS_DROPOUT = RNG.random(ROW_COUNT) < 0.02

COUNTERS = {
    "plain": 15_000 + TOTAL,
    "beyond float32 precision": 2e7 + TOTAL,
    "reset": np.where(ROWS < 1700, 9000 + TOTAL, TOTAL - TOTAL[1700]),
    "roll-over": (65_000 + 60 * TOTAL).round() % 65_536,
    "daily reset": TOTAL - TOTAL[ROWS // 144 * 144],
    "long standstill": 500 + (INCREMENTS * (ROWS % 1000 < 100)).cumsum(),
    "coarse": 880 + ROWS // 60,
    "dropouts to zero": np.where(IS_DROPOUT, 0, 15_000 + TOTAL),
    "dropouts to a sentinel": np.where(IS_DROPOUT, -200, 15_000 + TOTAL),
    "gaps": np.where(IS_DROPOUT, np.nan, 15_000 + TOTAL),
    "correction": 15_000 + TOTAL - 3 * (ROWS > 900),
}


@pytest.mark.parametrize("name", ["tag17", "energy_kwh"])
@pytest.mark.parametrize("shape", COUNTERS)
def test_counter_is_unused_and_keeps_its_values(shape, name):
    audited = audit_columns(simulate_pump() | {name: COUNTERS[shape]})
    assert audited.audit.counters == audited.audit.unused_channels == (name,)
    assert audited.x.shape[:2] == (ROW_COUNT // 6, 5)
    assert np.nanmax(audited.x[:, -1]) == np.float32(np.nanmax(COUNTERS[shape]))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("FlowTotal", 15_000 + TOTAL),
        ("pump starts", 40 + ROWS // 700),
        ("standby run hours", np.full(ROW_COUNT, 412.0)),
        ("production minutes", ROWS * 10 % 60),
        ("remaining life", 9000 - TOTAL),
    ],
)
def test_counter_with_little_evidence_is_found_by_its_name(name, values):
    assert audit_columns(simulate_pump() | {name: values}).audit.counters == (name,)


def test_counters_of_several_machines_are_found():
    history = build_history(simulate_pump() | {"tag17": TOTAL[ROWS % 300] + ROWS // 300 % 3 * 50})
    machine = np.arange(len(history)) // 50
    assert audit_dataset(replace(history, machine=machine.astype(str))).audit.counters == ("tag17",)


ORDINARY_CHANNELS = {
    "noisy rise": ("tag17", (20 + ROWS / 100 + 0.05 * NOISE).round(2)),
    "noiseless rise": ("oil_temp", (20 + ROWS / 100).round(1)),
    "filling tank": ("LT-204", 1 + TOTAL / 1000),
    "tank that drains quickly": ("tag17", np.minimum(ROWS % 1000, (1000 - ROWS % 1000) * 100) + 5),
    "stepped setpoint": ("tag17", 40 + 5 * (ROWS // 400)),
    "total power": ("total_power", 300 + 20 * DRIFT),
    "percentage": ("tag17", (50 + 40 * DRIFT).clip(0, 100).round(1)),
    "blade pitch": ("pitch_angle", np.where(DRIFT > 1.5, 90, (5 * DRIFT).clip(0).round(1))),
    "on and off near 360": ("tag17", np.where(ROWS % 200 < 90, abs(NOISE), 350 + 2 * NOISE)),
    "wide range near 360": ("tag17", 180 + 179 * np.sin(DRIFT * 2)),
    "vibration axis": ("vibration x direction", 9 * NOISE),
    "direction flag": ("direction", np.sign(DRIFT)),
    "status flag": ("tag17", DRIFT > 1),
    "valve that opens fully": ("tag17", np.where(ROWS % 500 < 20, 100, 30 + 3 * DRIFT)),
    "zero flow": ("dosing_flow", np.where(abs(ROWS - 900) < 300, 0, 12 + NOISE)),
    "setpoint with ramps": ("tag17", np.interp(ROWS, [900, 930, 2000, 2030], [50, 70, 70, 55])),
    "winter temperature": ("ambient_temp", (2 + 5 * DRIFT).round()),
    "coarse temperature": (
        "cabinet_temp",
        (25 + 1.2 * simulate_drift(RNG, time_constant=400)) // 1,
    ),
    "coarse with jitter": (
        "tag17",
        np.where(IS_DROPOUT, 29, 32 + (DRIFT > 0)) + NOISE.round() / 1e3,
    ),
    "standby pump that ran once": ("tag17", np.where(abs(ROWS - 1400) < 40, 24 + NOISE, 0)),
    "at its limit": ("tag17", np.where(ROWS < 900, (95 + 4 * NOISE).clip(0, 98), 98)),
    "heavy tail": ("tag17", np.exp(1.5 * NOISE).round()),
    "clipped": ("tag17", (DRIFT * 10).clip(-8, 8)),
    "slow analyser": ("tag17", DRIFT[ROWS // 48 * 48]),
    "regulated oven": ("oven_temp", (180 + 0.3 * NOISE).round()),
    "constant setpoint": ("temp_setpoint", np.full(ROW_COUNT, 65)),
    "standby pump": ("standby_flow", np.zeros(ROW_COUNT)),
}


@pytest.mark.parametrize("stops", [(), STOPS], ids=["running", "with stops"])
@pytest.mark.parametrize("shape", ORDINARY_CHANNELS)
def test_ordinary_channel_is_unchanged(shape, stops):
    assert_unchanged(simulate_pump(stops=stops) | dict([ORDINARY_CHANNELS[shape]]))


def test_sawtooth_stays_available_to_a_classifier():
    assert_unchanged(simulate_pump() | {"tool_wear": TOTAL % 200}, is_fault=TOTAL % 200 > 180)


@pytest.mark.parametrize(
    ("name", "values", "period"),
    [
        ("tag17", HEADING % 360, 360),
        ("tag17", (HEADING % 360).round(), 360),
        ("tag17", (HEADING + 180) % 360 - 180, 360),
        ("tag17", np.radians(HEADING % 360), math.tau),
        ("tag17", np.radians(HEADING % 360) - math.pi, math.tau),
        ("tag17", 4 * NOISE % 360, 360),
        ("tag17", ROWS * 2.5 % 360, 360),
        ("tag17", np.where(IS_DROPOUT, 999, HEADING % 360), 360),
        ("WindDir", 220 + 20 * DRIFT, 360),
        ("yaw position", 300 * DRIFT, 360),
        ("phase", RNG.uniform(0, 360, ROW_COUNT), 360),
    ],
)
def test_angle_is_found(name, values, period):
    audit = audit_columns(simulate_pump() | {name: values}).audit
    assert audit.angles == {name: period}
    assert not audit.unused_channels


@pytest.mark.parametrize("has_names", [True, False])
@pytest.mark.parametrize("share", [0.003, 0.05, 0.7])
@pytest.mark.parametrize("sentinel", [-200, -1, 166, 850, 999.9, 6553.5, -32768, 1e31])
def test_sentinel_is_missing_only_in_its_channel(sentinel, share, has_names):
    columns = simulate_pump() | {
        "other": (sentinel + 10 * NOISE).round() if sentinel < 900 else NOISE
    }
    is_sentinel = np.random.default_rng(2).random(ROW_COUNT) < share
    columns["bearing_temp"][is_sentinel] = sentinel
    audited = audit_columns(columns if has_names else remove_names(columns))
    assert [(s.channel_index, s.value) for s in audited.audit.sentinels] == [(3, sentinel)]
    np.testing.assert_array_equal(np.isnan(audited.x[:, 3]).ravel(), is_sentinel)
    assert np.isnan(audited.x).sum() == is_sentinel.sum()


def test_sentinel_in_every_channel_at_once_is_recorded():
    columns = remove_names(simulate_pump())
    for values in columns.values():
        values[600:720] = -200
    audited = audit_columns(columns)
    assert {(s.channel, s.value) for s in audited.audit.sentinels} == {(None, -200)}
    assert audited.audit.excluded_window_count == 20


def test_sentinel_of_several_channels_applies_wherever_it_is_implausible():
    columns = simulate_pump() | {"is_open": DRIFT > 0, "vacuum": -250 + 9 * DRIFT}
    columns["flow"][100:110] = columns["current"][900:905] = -200
    names = {sentinel.channel for sentinel in audit_columns(columns).audit.sentinels}
    assert names == columns.keys() - {"vacuum"}


def test_two_sentinels_in_one_channel_are_found():
    columns = simulate_pump()
    columns["flow"][100:110], columns["flow"][900:905] = -200, -999
    assert {s.value for s in audit_columns(columns).audit.sentinels} == {-200, -999}


def test_temperature_that_drops_to_zero_is_missing():
    columns = simulate_pump(stops=STOPS)
    columns["bearing_temp"][IS_DROPOUT & (columns["flow"] > 0)] = 0
    audit = audit_columns(columns).audit
    assert [(s.channel, s.value) for s in audit.sentinels] == [("bearing_temp", 0)]


def test_saturation_in_labelled_faults_is_kept():
    columns, is_fault = simulate_pump(), ROWS // 300 == 4
    columns["bearing_temp"][is_fault] = 150
    assert_unchanged(columns, is_fault)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("inlet_temp", np.full(ROW_COUNT, -50)),
        ("TT-101", np.full(ROW_COUNT, 0)),
        ("Inlet (°C)", np.full(ROW_COUNT, 166)),
        ("tag17", np.full(ROW_COUNT, 32767)),
        ("tag17", np.where(ROWS < 600, 40 + NOISE, -200)),
        ("tag17", np.where(ROWS < 600, 40 + NOISE, 40.5)),
        ("tag17", np.where(ROWS < 600, 40 + NOISE, np.nan)),
    ],
)
def test_dead_sensor_is_unused(name, values):
    audited = audit_columns(simulate_pump() | {name: values})
    assert audited.audit.dead_sensors == audited.audit.unused_channels == (name,)
    assert len(audited) == ROW_COUNT // 6


def test_temperature_that_flickers_beyond_all_others_is_dead():
    columns = simulate_pump(stops=STOPS) | {
        "ambient_temp": 15 + 4 * DRIFT,
        "motor_temp": 60 + 5 * DRIFT,
        "blade_temp": 165 + (DRIFT > 0),
    }
    assert audit_columns(columns).audit.dead_sensors == ("blade_temp",)


def test_constant_channel_stays_monitored_and_is_listed():
    audit = audit_columns(simulate_pump() | {"tag17": np.full(ROW_COUNT, 3.5)}).audit
    assert (audit.constants, audit.unused_channels) == (("tag17",), ())


def test_sensor_that_was_installed_later_is_kept():
    assert_unchanged(simulate_pump() | {"tag17": np.where(ROWS > 2400, NOISE, np.nan)})
