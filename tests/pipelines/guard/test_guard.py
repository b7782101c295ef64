import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipelines.bundle import Bundle
from pipelines.errors import InputError
from pipelines.guard.answer import Status
from pipelines.guard.guard import Guard

EXTREME_VALUES = st.sampled_from([np.nan, np.inf, -np.inf, -9999.0, 3e38, 0.0, 1e-40])


@settings(max_examples=60)
@given(
    name=st.sampled_from(["pump", "hum", "table"]),
    size=st.sampled_from([1, 2, 5, 40, 130]),
    fraction=st.sampled_from([0.001, 0.1, 0.9, 1]),
    one_channel=st.booleans(),
    value=EXTREME_VALUES,
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_guard_extreme_values_give_valid_prediction(
    simulated_machines, name, size, fraction, one_channel, value
):
    machine = simulated_machines[name]
    x, _ = machine.sample_task(size=size)
    mask = np.random.default_rng(size).random(x.shape) < fraction
    mask[:, 1:] &= not one_channel
    x[mask] = value
    before = x.copy()
    answer = machine.predict(x)
    assert answer.classes.shape == answer.status.shape == (size,)
    assert answer.probabilities.sum(1) == pytest.approx(1, abs=1e-3)
    assert answer.status[~np.isfinite(x).all((1, 2))].all()
    assert all(0 <= finding.confidence <= 1 for finding in answer.findings)
    assert np.array_equal(x, before, equal_nan=True)


def test_guard_batching_and_thorough_do_not_change_predictions(pump):
    batches = [
        pump.sample_task(seed, seed % 3, size)[0] for seed, size in enumerate([40, 1, 200, 7, 40])
    ]
    batches[2][100:, 6], batches[4][:, 0] = 0, np.nan
    thorough = pump.guard.answer(batches, thorough=True)
    for batch, batched in zip(batches, thorough, strict=True):
        unbatched = pump.predict(batch)
        assert np.array_equal(unbatched.classes, batched.classes)
        assert np.array_equal(unbatched.status, batched.status)
        assert [f.evidence for f in unbatched.findings] == [f.evidence for f in batched.findings]
        assert batched.votes.shape == (3, len(batch))
        assert batched.evidence is not None


def test_guard_late_failure_in_long_batch_flags_only_affected_windows(pump):
    x, _ = pump.sample_task(size=3000)
    x[-200:, 6] = 0.2
    answer = pump.predict(x)
    assert pump.get_hazard_findings(answer)["sensor_failure"].channels == ("casing",)
    assert answer.status[-200:].all()
    assert (answer.status[:-201] == Status.OK).all()


@pytest.mark.parametrize("shape", [(4, 7, 32), (4, 8, 31), (0, 8, 32), (8, 32)])
def test_guard_wrong_shape_raises(pump, shape):
    with pytest.raises(InputError, match="8 channels by 32 steps"):
        pump.predict(np.zeros(shape, np.float32))


@pytest.mark.parametrize("file_name", ["guard.npz", "diagnoser.onnx"])
def test_guard_truncated_file_raises(pump, tmp_path, file_name):
    bundle_directory = shutil.copytree(pump.bundle.directory, tmp_path / "bundle")
    (bundle_directory / file_name).write_bytes((bundle_directory / file_name).read_bytes()[:-40])
    with pytest.raises(InputError, match="is damaged"):
        Guard(Bundle.open(bundle_directory))


def test_guard_calibration_of_other_bundle_raises(pump, printer, tmp_path):
    bundle_directory = shutil.copytree(pump.bundle.directory, tmp_path / "bundle")
    shutil.copy(printer.bundle.directory / "guard.npz", bundle_directory)
    with pytest.raises(InputError, match="does not match its checksum"):
        Guard(Bundle.open(bundle_directory))


def test_guard_sentinel_value_is_treated_as_missing(pump):
    missing, _ = pump.sample_task()
    missing[5, 2, 7] = np.nan
    gap, sentinel = pump.guard.answer([missing, np.nan_to_num(missing, nan=-9999)])
    assert sentinel.status[5] == gap.status[5] != Status.OK
    np.testing.assert_array_equal(sentinel.classes, gap.classes)


def test_guard_import_loads_no_optional_dependency_or_hazard():
    code = "import sys, pipelines.guard.guard, fogward.offline_inference; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "sklearn", "scipy", "pandas", "ray", "pipelines.hazards"} & set(loaded)
