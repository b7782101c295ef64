"""The options that override the audit, from a file to the audited data set."""

import json
import math

import numpy as np
import pandas as pd
import pytest

from pipelines.data.audit.auditor import audit_dataset
from pipelines.data.audit.overrides import build_stored_options
from pipelines.data.audit.record import AuditRecord, Sentinel
from pipelines.errors import InputError
from tests.pipelines.data.audit.simulated_history import ROW_COUNT, simulate_pump


@pytest.fixture
def history():
    """Return a history with a counter, an angle, a sentinel and a frozen day."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(simulate_pump())
    frame["energy_kwh"] = 5000 + rng.uniform(1, 2, ROW_COUNT).cumsum().round(1)
    frame["wind_direction"] = rng.normal(0, 3, ROW_COUNT).round(1) % 360
    frame.loc[100:2000:50, "flow"] = -200
    frame.loc[864:1007] = frame.loc[863].to_numpy()
    frame.insert(0, "time", pd.date_range("2031-05-01", periods=ROW_COUNT, freq="10min"))
    return frame


def test_data_show_lists_the_findings(history, tmp_path, run_fogward):
    history.to_csv(tmp_path / "history.csv", index=False)
    arguments = ["data", "show", tmp_path / "history.csv", "--window", 6]
    assert run_fogward(*arguments).stdout.splitlines()[-4:] == [
        "audit     Counters, not monitored: 'energy_kwh'.",
        "          Angles, unwrapped at 360: 'wind_direction'.",
        "          Sentinel value -200, read as missing: 'flow'.",
        "          Frozen feed, removed from 24 training windows: "
        "2031-05-07T00:00:00 to 2031-05-07T23:50:00.",
    ]
    arguments += ["--keep", "energy_kwh,flow", "--skip-audit", "frozen,stuck", "--json"]
    arguments += ["--missing-value", "-1", "--missing-value", "current=0"]
    arguments += ["--counter-column", "Pressure", "--angle-column", "bearing_temp=400"]
    summary = json.loads(
        run_fogward(*arguments, "--exclude-period", "2031-05-01/2031-05-02").stdout
    )
    audit = AuditRecord.model_validate(summary["audit"])
    assert (summary["from"], audit.counters, audit.spans) == (
        "2031-05-03T00:00:00",
        ("pressure",),
        (),
    )
    assert audit.angles == {"bearing_temp": 400, "wind_direction": 360}
    assert [(s.channel, s.value) for s in audit.sentinels] == [(None, -1), ("current", 0)]


@pytest.mark.parametrize(
    ("period", "options", "excluded_row_count"),
    [
        ("2031-05-02/2031-05-02", {}, 144),
        ("2031-05-02 06:00 / 2031-05-02T08:00", {}, 12),
        ("2031-04-01/2031-05-01T03:00+02:00", {}, 6),
        ("2031-04-01/2031-05-01T03:00", {"timezone": "Asia/Tokyo"}, 18),
        ("2040-01-01/2040-01-02", {}, 0),
    ],
)
def test_exclude_period_removes_its_rows(history, load_csv, period, options, excluded_row_count):
    dataset = load_csv(history, exclude_periods=[period], **options)
    assert len(dataset) == ROW_COUNT - excluded_row_count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"missing_values": ["nan"]}, "--missing-value takes a finite number"),
        ({"missing_values": ["-200,5"]}, "--missing-value takes a finite number"),
        ({"missing_values": ["flwo=-200"]}, "Did you mean 'flow'"),
        ({"counter_columns": ["energy_kw"]}, "--counter-column .* Did you mean 'energy_kwh'"),
        ({"angle_columns": ["wind"]}, "--angle-column names"),
        ({"angle_columns": ["flow=0"]}, "must be positive"),
        ({"skip_audit": ["frozn"]}, "Did you mean 'frozen'"),
        ({"exclude_periods": ["01/05/2031/02/05/2031"]}, "START/END in ISO 8601"),
        ({"exclude_periods": ["2031-05-03/2031-05-01"]}, "START must be before END"),
        ({"exclude_periods": ["2031-05-01/2031-05-03"], "ignore": ["time"]}, "column of dates"),
    ],
)
def test_invalid_override_is_rejected(history, load_csv, options, message):
    with pytest.raises(InputError, match=message):
        load_csv(history[:60], **options)


@pytest.mark.parametrize("unit", [1, math.tau / 360], ids=["degrees", "radians"])
def test_resampling_excludes_sentinels_and_averages_angles_circularly(history, load_csv, unit):
    history["wind_direction"] *= unit
    trained = audit_dataset(load_csv(history, period_s=3600))
    stored_options = build_stored_options(trained.read_options, trained.audit)
    # Too few rows to detect anything: the stored options apply.
    later = load_csv(history[96:108], trained.channels, stored_options, missing_values=["-1"])
    for dataset in (trained, later):
        assert np.nanmin(dataset.x[:, 0]) > 50
        assert np.nanmax(abs((dataset.x[:, -1] / unit + 180) % 360 - 180)) < 8
    assert [(s.channel, s.value) for s in trained.audit.sentinels] == [("flow", -200)]


def test_mask_sentinels_does_not_depend_on_the_batch():
    audit = AuditRecord(
        sentinels=(
            Sentinel(channel="temp", channel_index=1, value=166.1),
            Sentinel(channel=None, channel_index=None, value=-200),
        )
    )
    pool = np.array([166.1, -200, -9999, -7000, np.inf, 1, 2, 3], np.float32)
    windows = np.random.default_rng(0).choice(pool, (200, 2, 3))
    masked = audit.mask_sentinels(windows)
    np.testing.assert_array_equal(masked, [audit.mask_sentinels(w[None])[0] for w in windows])
    assert np.isnan(masked[(windows == -200) | np.isinf(windows)]).all()
    assert (masked == pool[0]).any((0, 2)).tolist() == [True, False]
    assert not np.isnan(windows).any()
    assert audit.mask_sentinels(masked) is masked
