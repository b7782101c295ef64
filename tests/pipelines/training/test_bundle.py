import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from pipelines.bundle import Bundle
from pipelines.errors import InputError
from pipelines.training.bundle_writer import copy_bundle, stage_directories
from tests.pipelines.training.tampering import rewrite_bundle_file


@pytest.fixture
def bundle_copy(bundle, tmp_path):
    return shutil.copytree(bundle.directory, tmp_path / "bundle_copy")


@given(arrays("f4", st.tuples(st.integers(0, 3), st.just(2), st.just(128))))
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_pipelines_any_input_returns_probabilities(bundle, windows):
    for predictor in (*bundle.pipelines.values(), bundle.fallback):
        probabilities = predictor(windows)
        assert probabilities.shape == (len(windows), 3)
        np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-4)
    assert bundle.unknown(windows).all()


def test_probe_constant_pipeline_is_reported(bundle):
    assert bundle.probe(bundle.pipelines) == []
    name = list(bundle.pipelines)[1]
    for output in np.eye(3):
        constant_pipeline = {
            name: lambda windows, output=output: np.tile(output, (len(windows), 1))
        }
        assert bundle.probe({**bundle.pipelines, **constant_pipeline}) == [name]


def test_reference_small_dataset_is_stored_in_order(bundle, simulate_machine):
    reference = bundle.reference
    np.testing.assert_array_equal(reference.x, simulate_machine().x)
    assert set(reference.y[reference.unseen]) == {0, 1, 2}
    assert 0.1 < reference.unseen.mean() < 0.3


def test_open_bundle_imports_no_training_library(bundle):
    code = (
        "import sys, pathlib; from pipelines.bundle import Bundle;"
        "b = Bundle.open(pathlib.Path(sys.argv[1])); b.unknown(b.reference.x);"
        "print(*{'torch', 'sklearn', 'scipy', 'pandas', 'ray', 'onnx'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, bundle.directory]).strip() == b""


def test_open_directory_without_manifest_raises(tmp_path):
    with pytest.raises(InputError, match="is not a bundle"):
        Bundle.open(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fogward_bundle": 99, "new": 1}, "format 99.*Upgrade"),
        ({"channels": ["only"]}, "damaged"),
        ({"healthy": 3}, "damaged"),
        ({"fallback": {"name": "", "stem": "../x", "feature_set": "raw"}}, "damaged"),
    ],
)
def test_open_invalid_manifest_raises(bundle_copy, change, message):
    manifest = bundle_copy / "bundle.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(InputError, match=message):
        Bundle.open(bundle_copy)


@pytest.mark.parametrize(
    "name", ["bundle.json", "pipeline-2.onnx", "detectors.npz", "fallback.npz"]
)
def test_open_truncated_file_raises(bundle_copy, name):
    (bundle_copy / name).write_bytes((bundle_copy / name).read_bytes()[:-40])
    with pytest.raises(InputError, match="damaged"):
        Bundle.open(bundle_copy)


def test_open_pickled_array_raises(bundle_copy):
    rewrite_bundle_file(bundle_copy, "probe.npz", x=np.array([{}], object))
    with pytest.raises(InputError, match="allow_pickle"):
        Bundle.open(bundle_copy)


@pytest.mark.parametrize("name", ["notes.txt", "bundle.json"])
def test_stage_directories_non_bundle_destination_raises(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="not a bundle"), stage_directories([tmp_path]):
        pass
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_stage_directories_interrupted_keeps_old_bundle_and_cleans_up(bundle_copy):
    def write_and_interrupt():
        with stage_directories([bundle_copy]) as (staging_directory,):
            (staging_directory / "bundle.json").write_text("half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert list(bundle_copy.parent.iterdir()) == [bundle_copy]
    assert len(Bundle.open(bundle_copy).pipelines) == 3


def test_train_over_existing_bundle_keeps_user_files(
    bundle_copy, train_uncalibrated, simulate_machine
):
    user_files = [
        bundle_copy / name for name in ("notes.txt", "pipeline-1.png", "pipeline-2.onnx.old")
    ]
    for path in user_files:
        path.write_text("mine")
    replaced, _ = train_uncalibrated(simulate_machine(["healthy"]), bundle_copy)
    assert replaced.classes == ("healthy",)
    assert [path.read_text() for path in user_files] == ["mine"] * 3
    assert not (bundle_copy / "pipeline-2.onnx").exists()
    assert list(bundle_copy.parent.iterdir()) == [bundle_copy]


def test_copy_bundle_copies_bundle_files_and_keeps_destination_user_files(
    bundle, bundle_copy, tmp_path
):
    target = shutil.copytree(bundle_copy, tmp_path / "target")
    for directory in (bundle_copy, target):
        (directory / "notes.txt").write_text(directory.name)
    with stage_directories([target]) as (staging_directory,):
        copy_bundle(bundle_copy, staging_directory)
    assert (target / "notes.txt").read_text() == "target"
    bundle_files = (path.name for path in bundle.directory.iterdir())
    assert {p.name for p in target.iterdir()} == {"notes.txt", *bundle_files}
