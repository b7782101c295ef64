from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression

from pipelines.data.loader import load_dataset
from pipelines.training.onnx_import.importer import ImportOptions, import_onnx_file
from pipelines.training.train import train_bundles

CHANNELS = ("<b>[/x]fragile", "sturdy", "idle")


@dataclass
class MachinePaths:
    bundle: Path
    training_data: Path
    holdout_data: Path


def save_dataset(path, window_count, seed):
    """Save simulated data. Wear shifts `sturdy` by a large margin and `fragile` by a small one."""
    rng = np.random.default_rng(seed)
    y, load = np.arange(window_count) // 10 % 2, rng.uniform(-3, 3, window_count)
    x = np.column_stack([load + 0.3 * y, 2.0 * y, load]) + rng.normal(
        0, [0.03, 0.4, 0.03], (window_count, 3)
    )
    np.savez(path, x=x.astype("f4"), y=np.array(["healthy", "worn"])[y], channels=CHANNELS)
    return x.astype("f4"), y


@pytest.fixture(scope="module")
def sample_machine(tmp_path_factory):
    """Return a bundle of an imported model that depends only on `fragile` minus `idle`."""
    root = tmp_path_factory.mktemp("sample_machine")
    paths = MachinePaths(root / "bundle", root / "training.npz", root / "holdout.npz")
    x, y = save_dataset(paths.training_data, 400, 0)
    save_dataset(paths.holdout_data, 400, 1)
    model = LogisticRegression(C=100).fit(x * [1, 0, 1], y)
    graph = to_onnx(model, x[:1], options={"zipmap": False})
    (root / "model.onnx").write_bytes(graph.SerializeToString())
    imported_model = import_onnx_file(
        root / "model.onnx",
        load_dataset(str(paths.training_data)),
        ImportOptions(("healthy", "worn")),
    )
    train_bundles(
        [imported_model.data], [paths.bundle], budget_s=0, imported_pipeline=imported_model.pipeline
    )
    return paths
