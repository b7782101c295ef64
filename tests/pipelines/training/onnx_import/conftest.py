import functools

import numpy as np
import pytest
import torch
from torch import nn

from pipelines.data.dataset import ReadOptions
from pipelines.data.loader import load_dataset
from pipelines.features import FeatureExtractor
from pipelines.inference import Pipeline
from pipelines.training.onnx_import.importer import ImportOptions, import_onnx_file

CLASSES = np.array(["worn", "normal", "loose"])
"""In the models' output order, which is deliberately not alphabetical."""


@functools.cache
def export_function(forward, shape, batch_size, dtype, output_names):
    """Return `forward` as a serialized ONNX model. A `batch_size` of None is a dynamic axis."""

    class FunctionModule(nn.Module):
        def forward(self, x):
            return forward(x)

    program = torch.onnx.export(
        FunctionModule().eval(),
        (torch.rand(batch_size or 2, *shape, dtype=dtype),),
        dynamic_shapes=None if batch_size else ({0: torch.export.Dim.DYNAMIC},),
        output_names=output_names,
        verbose=False,
    )
    return program.model_proto.SerializeToString()


class ImportHarness:
    """Imports models against simulated windows in which class k raises channel k."""

    classes = CLASSES

    def __init__(self, directory, channel_count=3, step_count=8, window_count=180):
        self.directory, self.shape = directory, (channel_count, step_count)
        self.x, self.y = self.generate_windows(window_count, 0)
        self.holdout_x, _ = self.generate_windows(37, 1)

    def generate_windows(self, window_count, seed):
        rng = np.random.default_rng(seed)
        y = np.arange(window_count) * 3 // window_count
        x = rng.normal(20, 0.5, (window_count, *self.shape))
        x[np.arange(window_count), y] += 3
        return x.astype(np.float32), y

    def write_reference(self, labels=CLASSES, rows=slice(None), x=None, **extra_arrays):
        x = self.x if x is None else x
        arrays = {"x": x[rows].squeeze(2) if x.shape[2] == 1 else x[rows], **extra_arrays}
        if labels is not None:
            arrays["y"] = np.asarray(labels)[self.y[rows]]
        np.savez(self.directory / "reference.npz", **arrays)
        return self.directory / "reference.npz"

    def save_function(self, forward, shape, batch=None, dtype=torch.float32, output_names=None):
        """Export the tensor function `forward`, and return the ONNX file's path."""
        return self.write_model(export_function(forward, shape, batch, dtype, output_names))

    def write_model(self, graph):
        (self.directory / "model.onnx").write_bytes(graph)
        return self.directory / "model.onnx"

    def import_model(self, model, reference=None, healthy=None, **import_options):
        dataset = load_dataset(
            str(reference or self.write_reference()), ReadOptions(healthy=healthy)
        )
        return import_onnx_file(model, dataset, ImportOptions(**import_options))

    def predict(self, imported_model, windows=None):
        """Return the imported pipeline's probabilities, computed as on an agent."""
        windows = self.holdout_x if windows is None else windows
        features = FeatureExtractor.fit(windows, np.random.default_rng(0))
        return Pipeline(imported_model.pipeline.model, features)(windows)


@pytest.fixture
def harness(tmp_path):
    return ImportHarness(tmp_path)


@pytest.fixture
def tabular_harness(tmp_path):
    return ImportHarness(tmp_path, channel_count=4, step_count=1)


@pytest.fixture
def square_harness(tmp_path):
    return ImportHarness(tmp_path, channel_count=3, step_count=3)
