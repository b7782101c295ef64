import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from scipy.io import savemat, wavfile

from pipelines.data.dataset import ReadOptions
from pipelines.data.loader import load_dataset
from pipelines.errors import InputError

X = np.random.default_rng(0).normal(size=(6, 2, 8)).astype(np.float32)
SIGNAL = np.random.default_rng(1).uniform(-0.9, 0.9, (50, 2)).astype(np.float32)


@pytest.fixture
def save_npz(tmp_path):
    def save_arrays(**arrays):
        np.savez(tmp_path / "a.npz", **arrays)
        return str(tmp_path / "a.npz")

    return save_arrays


def test_load_npz_reads_labels_groups_and_channel_names(save_npz):
    path = save_npz(x=X, y=[2.0, 2, 2, 10, 10, 10], group=list("bbaacc"), channels=["u", "v"])
    dataset = load_dataset(path, ReadOptions(healthy="2"))
    np.testing.assert_array_equal(dataset.x, X)
    assert (dataset.classes, dataset.healthy, dataset.read_options.window) == (("2", "10"), 0, 8)
    assert dataset.group.tolist() == [1, 1, 0, 0, 2, 2]
    np.testing.assert_array_equal(load_dataset(path, channels=["V", "u"]).x, X[:, ::-1])


def test_load_npz_without_channel_names_matches_by_position(save_npz):
    np.testing.assert_array_equal(load_dataset(save_npz(x=X), channels=["v", "u"]).x, X)
    with pytest.raises(InputError, match="2 channels and the bundle needs 3"):
        load_dataset(save_npz(x=X), channels=["u", "v", "w"])


def test_load_2d_npz_splits_rows_by_window_length(save_npz):
    assert load_dataset(save_npz(x=SIGNAL)).x.shape == (50, 2, 1)
    assert load_dataset(save_npz(x=SIGNAL), ReadOptions(window=8)).x.shape == (6, 2, 8)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"data": X}, "no array 'x'"),
        ({"x": X, "y": [0, 1]}, "Expected 6 values"),
        ({"x": X, "y": np.array([{}] * 6)}, "Python objects"),
        ({"x": X[:, :, :5]}, "5 steps, but 8"),
        ({"x": X * np.nan}, "no sensor readings"),
        ({"x": np.ones((200, 1, 8)), "y": np.arange(200) / 7}, "not measurements"),
    ],
)
def test_load_invalid_npz_reports_cause(save_npz, arrays, message):
    with pytest.raises(InputError, match=message):
        load_dataset(save_npz(**arrays), ReadOptions(window=8))


def test_load_npz_and_ajp_import_no_optional_dependency(save_npz):
    script = (
        "import sys; from pipelines.data.loader import load_dataset;"
        "load_dataset(sys.argv[1]); load_dataset('ajp');"
        "print({'pandas', 'scipy', 'pyarrow', 'pooch'} & set(sys.modules))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script, save_npz(x=X)]).strip() == b"set()"
    )


WRITERS = {
    "a.npy": lambda path, x: np.save(path, x.T),
    "a.csv": lambda path, x: np.savetxt(path, x, delimiter=","),
    "b.csv": lambda path, x: np.savetxt(
        path, np.c_[np.arange(50) / 100, x], delimiter=";", header="time;u;v", comments=""
    ),
    "a.mat": lambda path, x: savemat(path, {"u": x[:, 0], "v": x[:, 1], "rpm": 1750}),
    "b.mat": lambda path, x: savemat(path, {path.parent.name: {"data": x}}),
    "a.WAV": lambda path, x: wavfile.write(path, 8000, (x * 2**15).astype(np.int16)),
    "b.wav": lambda path, x: wavfile.write(path, 8000, x),
}


@pytest.fixture
def data_directory(tmp_path):
    for name in ("normal", "crack"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "._a.wav").write_text("macOS metadata")
    return tmp_path


@pytest.mark.parametrize("file", WRITERS)
def test_load_directory_labels_recordings_by_subdirectory(data_directory, file):
    WRITERS[file](data_directory / "crack" / file, -SIGNAL)
    WRITERS[file](data_directory / "normal" / file, SIGNAL)
    dataset = load_dataset(str(data_directory), ReadOptions(window=20))
    windows = SIGNAL[:40].reshape(2, 20, 2).swapaxes(1, 2)
    np.testing.assert_allclose(dataset.x, np.r_[-windows, windows], atol=1e-4)
    assert (dataset.classes, dataset.healthy) == (("crack", "normal"), 1)
    assert dataset.y.tolist() == dataset.group.tolist() == [0, 0, 1, 1]
    assert dataset.file[-1] == f"normal/{file}"
    for path in (data_directory / "normal", data_directory / "normal" / file):
        prediction_data = load_dataset(str(path), dataset.read_options, dataset.channels)
        np.testing.assert_array_equal(prediction_data.x, dataset.x[2:])


def test_load_directory_with_mixed_rates_resamples_and_stores_rate(data_directory):
    for name, rate in (("crack", 4000), ("normal", 16000)):
        wavfile.write(
            data_directory / name / "a.wav", rate, np.sin(np.arange(rate) / rate * 2 * np.pi * 50)
        )
    dataset = load_dataset(str(data_directory), ReadOptions(window=1000))
    np.testing.assert_allclose(dataset.x[1], dataset.x[5], atol=0.01)
    assert (
        len(
            load_dataset(
                str(data_directory / "normal" / "a.wav"), dataset.read_options, dataset.channels
            )
        )
        == 4
    )


def test_load_directory_excludes_channel_missing_from_a_recording(data_directory):
    u, v = SIGNAL.T
    savemat(data_directory / "normal" / "99.mat", {"X099_DE": u, "X098_DE": v, "X099_FE": v})
    savemat(data_directory / "crack" / "105.mat", {"X105_BA": u, "X105_DE": u, "X105_FE": v})
    dataset = load_dataset(str(data_directory), ReadOptions(window=50))
    assert dataset.channels == ("DE", "FE")
    np.testing.assert_array_equal(dataset.x, [SIGNAL.T, SIGNAL.T])


def test_load_invalid_directory_reports_cause_and_file(data_directory):
    with pytest.raises(InputError, match="no recordings"):
        load_dataset(str(data_directory), ReadOptions(window=5))
    np.save(data_directory / "crack" / "a.npy", SIGNAL)
    np.save(data_directory / "normal" / "b.npy", SIGNAL[:, 0])
    with pytest.raises(InputError, match="--window"):
        load_dataset(str(data_directory))
    with pytest.raises(InputError, match=r"normal/b\.npy has 1 channels"):
        load_dataset(str(data_directory), ReadOptions(window=5))


def test_load_long_recordings_bounds_peak_memory(tmp_path):
    signal = np.random.default_rng(0).normal(size=(200_500, 2)).astype(np.float32)
    for name, rows in ("healthy", None), ("worn", None), ("brief", 999):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "1.npy", signal[:rows])
    tracemalloc.start()
    data = load_dataset(str(tmp_path), ReadOptions(window=1000))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 4 * data.x.nbytes
    np.testing.assert_array_equal(data.x[201], signal[1000:2000].T)
    assert np.flatnonzero(~data.is_contiguous).tolist() == [0, 200]
    assert "1,999 of 401,999 rows do not fill" in " ".join(data.notes)
    assert "no complete window: 'brief'" in " ".join(data.notes)


def test_tables_with_different_sampling_intervals_require_period(frame, tmp_path):
    frame.to_csv(tmp_path / "fast.csv", index=False)
    frame[::2].to_csv(tmp_path / "slow.csv", index=False)
    with pytest.raises(InputError, match="--period 120"):
        load_dataset(str(tmp_path), ReadOptions(label="fault", window=5))
    assert len(load_dataset(str(tmp_path), ReadOptions(label="fault", window=5, period_s=120))) == 8
