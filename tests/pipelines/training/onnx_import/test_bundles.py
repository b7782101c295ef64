"""End-to-end tests of `fogward import` and `fogward.export`."""

import json
import os
import subprocess
import sys
from contextlib import chdir

import numpy as np
import pandas as pd
import pytest
from skl2onnx import to_onnx
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from typer.testing import CliRunner

import fogward as package
from fogward.cli import app
from pipelines.bundle import Bundle

EXPORT_SCRIPT = """
import json, sys
import numpy as np, torch
import fogward
assert not {"pydantic", "onnx", "pipelines"} & set(sys.modules)
from pipelines.net import Net

classes = ["worn", "normal", "loose"]
document = fogward.export(Net(), "reference.npz", "bundle", classes=classes, budget_s=1)
assert "pipelines.errors" not in sys.modules
np.save("expected.npy", Net()(torch.tensor(np.load("holdout.npy")).transpose(1, 2)).softmax(1))
print(json.dumps(document))
"""
NETWORK_SOURCE = """
import torch

class Net(torch.nn.Module):
    def forward(self, x):
        return (x - 21).mean(1) @ torch.eye(3)
"""


def test_import_bundle_predictions_match_model(run_fogward, tabular_harness):
    names = ["a", "b", "c", "d"]
    frame = pd.DataFrame(tabular_harness.x[..., 0], columns=names).assign(
        state=tabular_harness.classes[tabular_harness.y]
    )
    frame.to_csv(tabular_harness.directory / "history.csv", index=False)
    model = make_pipeline(StandardScaler(), LogisticRegression())
    model.fit(tabular_harness.x[..., 0], frame["state"])
    tabular_harness.write_model(to_onnx(model, tabular_harness.x[:1, :, 0]).SerializeToString())

    arguments = "model.onnx", "--reference", "history.csv", "--label", "state", "--out", "bundle"
    with chdir(tabular_harness.directory):
        command_line = ["import", *arguments, "--budget", "1", "--json"]
        process = CliRunner().invoke(app, command_line, catch_exceptions=False)
    assert process.exit_code == 0, process.stderr
    assert json.loads(process.stdout)["classes"] == ["loose", "normal", "worn"]
    assert (
        "may have been trained on these"
        in (tabular_harness.directory / "bundle/card.html").read_text()
    )

    rows = tabular_harness.holdout_x[..., 0]
    pd.DataFrame(rows, columns=names)[names[::-1]].to_csv(
        tabular_harness.directory / "new.csv", index=False
    )
    document = json.loads(
        run_fogward("predict", "bundle", "new.csv", "--json", cwd=tabular_harness.directory).stdout
    )
    assert document["labels"] == model.predict(rows).tolist()

    bundle, masked, anomalous = (
        Bundle.open(tabular_harness.directory / "bundle"),
        tabular_harness.x.copy(),
        tabular_harness.x.copy(),
    )
    masked[:, 3], anomalous[:, 3] = np.nan, 30
    predicted = np.array(bundle.classes)[bundle.fallback(masked).argmax(1)]
    assert np.mean(predicted == frame["state"]) > 0.95
    assert bundle.unknown(anomalous).all()


def test_export_with_shadowing_packages_and_healthy_reference_succeeds(harness):
    for name in ("pipelines", "experiments"):
        (harness.directory / name).mkdir()
        (harness.directory / name / "__init__.py").touch()
    (harness.directory / "pipelines/net.py").write_text(NETWORK_SOURCE)
    harness.write_reference(None, harness.y == 1)
    np.save(harness.directory / "holdout.npy", harness.holdout_x)
    environment = os.environ | {"PYTHONPATH": str(harness.directory), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", EXPORT_SCRIPT]
    process = subprocess.run(
        command, cwd=harness.directory, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["input_layout"] == "steps-first"
    bundle = Bundle.open(harness.directory / "bundle")
    np.testing.assert_allclose(
        bundle.bare(harness.holdout_x), np.load(harness.directory / "expected.npy"), atol=1e-5
    )
    assert bundle.classes[bundle.healthy] == "normal"
    # Fault classes that the reference lacks must not be reported as unknown.
    assert bundle.unknown(harness.holdout_x).mean() < 0.1


def test_export_with_mismatched_predictions_raises(tabular_harness):
    model = LogisticRegression().fit(
        tabular_harness.x[..., 0], tabular_harness.classes[tabular_harness.y]
    )
    model.predict = lambda rows: np.full(len(rows), "worn")
    with pytest.raises(package.ExportError, match="120 of 180 windows change class"):
        package.export(
            model,
            (tabular_harness.x, tabular_harness.classes[tabular_harness.y]),
            tabular_harness.directory / "bundle",
        )
    assert not (tabular_harness.directory / "bundle").exists()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (LogisticRegression(), "not fitted"),
        (LinearRegression(), "not a classifier"),
        ({}, "a dict"),
    ],
)
def test_export_without_fitted_classifier_raises(tmp_path, model, message):
    with pytest.raises(package.ExportError, match=message):
        package.export(model, "ajp", tmp_path)


def test_export_to_non_bundle_directory_names_keyword_and_keeps_files(tabular_harness):
    model = LogisticRegression().fit(tabular_harness.x[..., 0], tabular_harness.y)
    with pytest.raises(package.ExportError, match=r"not a bundle.*out="):
        package.export(model, tabular_harness.write_reference(), tabular_harness.directory)
    assert (tabular_harness.directory / "reference.npz").exists()


def test_export_error_spells_settings_as_keywords_and_leaves_user_text_alone(tabular_harness):
    labels = np.array(["--worn", "normal", "loose"])[tabular_harness.y]
    model = LogisticRegression().fit(tabular_harness.x[..., 0], labels)
    with pytest.raises(package.ExportError) as raised:
        package.export(
            model,
            (tabular_harness.x, labels),
            tabular_harness.directory / "bundle",
            classes=["normal", "loose", "--worn"],
        )
    assert "Use classes=['--worn', 'loose', 'normal'], or anyway=True." in str(raised.value)
