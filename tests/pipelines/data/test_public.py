import json
import shutil
import threading
import zipfile
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from pipelines.data.dataset import ReadOptions
from pipelines.data.loader import load_dataset
from pipelines.data.public.catalogue import PUBLIC_DATASETS
from pipelines.data.public.download import fetch_dataset
from pipelines.errors import InputError


@pytest.mark.parametrize(
    ("name", "shape", "classes", "healthy"),
    [
        ("hydraulic", (2205, 8, 60), 2, 0),
        ("cwru", (1623, 1, 2048), 4, 0),
        ("tep", (1585, 52, 20), 22, 0),
        ("steel-plates", (1941, 27, 1), 7, None),
        ("skab", (2266, 8, 20), 8, 0),
        ("fan-unbalance", (1173, 3, 128), 3, None),
    ],
)
def test_public_dataset_loads_with_expected_shape(public_data, name, shape, classes, healthy):
    dataset = load_dataset(name)
    assert (dataset.x.shape, len(dataset.classes), dataset.healthy) == (shape, classes, healthy)
    assert np.isfinite(dataset.x).all()


def test_hydraulic_has_one_cycle_per_window_and_alternative_labels(public_data):
    dataset = load_dataset(f"hydraulic:{public_data / 'hydraulic'}")
    efficiency = np.loadtxt(public_data / "hydraulic" / "SE.txt", np.float32)
    np.testing.assert_array_equal(dataset.x[:, dataset.channels.index("SE")], efficiency)
    assert dataset.y.sum() == 984
    cooler = load_dataset("hydraulic", ReadOptions(label="cooler"))
    assert (cooler.classes, cooler.healthy) == (("3", "20", "100"), 2)


def test_tep_test_runs_start_healthy(public_data):
    dataset = load_dataset("tep", ReadOptions(window=40))
    last_run = dataset.take(dataset.group == dataset.group.max())
    assert last_run.held_out.all()
    assert last_run.y.tolist() == [0] * 4 + [21] * 20
    assert np.bincount(dataset.y[~dataset.held_out]).tolist() == [12] * 22


def test_cwru_healthy_recordings_are_resampled_to_12_khz(public_data):
    dataset = load_dataset("cwru")
    assert np.count_nonzero(dataset.group == 97) == 243_938 // 4 // 2048


def test_load_directory_named_like_public_dataset_requires_path(tmp_path, monkeypatch):
    (tmp_path / "tep" / "ok").mkdir(parents=True)
    np.save(tmp_path / "tep" / "ok" / "a.npy", np.ones(8))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"\./tep"):
        load_dataset("tep")
    assert len(load_dataset("./tep", ReadOptions(window=4))) == 2


@pytest.fixture
def server(public_data, tmp_path, monkeypatch):
    """Yield the URL and root directory of a loopback HTTP server, with an empty user cache."""
    monkeypatch.delenv("FOGWARD_DATA")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    served = tmp_path / "served"
    (served / "steel-plates").mkdir(parents=True)
    shutil.copyfile(public_data / "steel-plates/faults.csv", served / "steel-plates/faults.csv")
    handler = partial(SimpleHTTPRequestHandler, directory=served)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}", served
        http.shutdown()


def test_fetch_downloads_once_and_prints_credit(server, run_fogward):
    url, served = server

    def list_available():
        sets = json.loads(run_fogward("data", "list", "--json").stdout)["sets"]
        return [entry["name"] for entry in sets if entry["available"]]

    assert list_available() == ["ajp"]
    with pytest.raises(InputError, match="fogward data fetch steel-plates"):
        load_dataset("steel-plates")
    assert "Semeion" in run_fogward("data", "fetch", "steel-plates", "--mirror", url).stdout
    assert list_available() == ["ajp", "steel-plates"]
    assert len(load_dataset("steel-plates")) == 1941
    shutil.rmtree(served)
    assert run_fogward("data", "fetch", "steel-plates", "--mirror", url).returncode == 0


def test_fetch_of_corrupt_or_missing_file_leaves_cache_empty(server, tmp_path):
    url, served = server
    (served / "steel-plates/faults.csv").write_text("something else")
    with pytest.raises(InputError, match="checksum"):
        fetch_dataset(PUBLIC_DATASETS["steel-plates"], None, url, print)
    with pytest.raises(InputError, match="404"):
        fetch_dataset(PUBLIC_DATASETS["tep"], None, url, print)
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_fetch_does_not_overwrite_modified_file(server, tmp_path):
    user_file = tmp_path / "mine" / "steel-plates" / "faults.csv"
    user_file.parent.mkdir(parents=True)
    user_file.write_text("my edits")
    with pytest.raises(InputError, match="Move them elsewhere"):
        fetch_dataset(PUBLIC_DATASETS["steel-plates"], tmp_path / "mine", server[0], print)
    assert user_file.read_text() == "my edits"


@pytest.mark.parametrize("name", ["steel-plates", "fan-unbalance"])
def test_fetch_extracts_publisher_archive(server, public_data, name):
    url, served = server
    (path,) = (public_data / name).iterdir()
    text = path.read_bytes().decode()
    with zipfile.ZipFile(served / "set.zip", "w") as archive:
        if name == "steel-plates":
            header, body = text.replace("\n", "\r\n").split("\r\n", 1)
            archive.writestr("Faults27x7_var", header.replace(",", "\r\n"))
            archive.writestr("Faults.NNA", body.replace(",", "\t"))
        else:
            archive.writestr(f"inner/{path.name}", text)
    directory = fetch_dataset(
        replace(PUBLIC_DATASETS[name], url=f"{url}/set.zip"), None, None, print
    )
    assert [file.read_bytes() for file in directory.iterdir()] == [path.read_bytes()]
