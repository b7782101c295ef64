"""The audit on published data, with default settings."""

import numpy as np
import pytest

from pipelines.data.audit.auditor import audit_dataset
from pipelines.data.dataset import ReadOptions
from pipelines.data.loader import load_dataset


def test_wind_turbine_has_counters_dead_sensors_and_outages(public_data):
    options = ReadOptions(window=6, ignore=["Error"], exclude_periods=["2014-11-01/2016-01-01"])
    audited = audit_dataset(
        load_dataset(str(public_data / "wind-turbine" / "SCADA_data.csv.gz"), options)
    )
    audit = audited.audit
    assert [name.split()[-1] for name in audit.counters] == ["Hours", "kWh", "minutes"]
    dead_channels = [audited.channels.index(name) for name in audit.dead_sensors]
    dead_levels = np.nanmedian(audited.x[:, dead_channels], (0, 2))
    assert dead_levels.tolist() == [-14, 0, -50, 166, 165, 166]
    assert [*audit.angles.values()] == [360]
    assert {sentinel.value for sentinel in audit.sentinels} == {6553.5, 655.35, -14}
    assert np.nanmin(audited.x[:, audited.channels.index("CS101 : Rear bearing temp.")]) > 0
    assert audit.excluded_window_count < 10  # Weeks of standstill stay.


def test_ett_has_frozen_days_and_a_stuck_sensor(public_data):
    dataset = load_dataset(str(public_data / "ett" / "ETTh1.csv"), ReadOptions(window=6))
    audited = audit_dataset(dataset)
    assert (np.ptp(audited.x, axis=2) > 0).any(1).all()
    assert audited.audit.excluded_window_count < 60
    assert ("stuck", "LUFL") in {(group.kind, group.channel) for group in audited.audit.spans}


@pytest.mark.parametrize(
    "name",
    ["ajp", "tep", "hydraulic", "skab", "steel-plates", "fan-unbalance", "batadal/dataset03.csv"],
)
def test_clean_data_loses_nothing(public_data, name):
    dataset = load_dataset(str(public_data / name) if "/" in name else name)
    audited = audit_dataset(dataset)
    np.testing.assert_array_equal(audited.x, dataset.x)
    assert not audited.audit.unused_channels
    assert not audited.audit.angles
