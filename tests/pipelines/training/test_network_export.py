from functools import partial

import numpy as np
import pytest

from pipelines.onnx_runtime import open_session
from pipelines.training import networks
from pipelines.training.classifiers import FitInputs
from pipelines.training.onnx_export import CalibrationHead


@pytest.mark.parametrize(
    "fit_network",
    [
        networks.fit_mlp,
        networks.fit_cnn,
        networks.fit_kernel_ridge,
        partial(networks.fit_gaussian_autoregression, lags=2, pooling=0.5),
    ],
)
def test_export_network_matches_torch_at_any_batch_size(fit_network, simulate_machine):
    dataset = simulate_machine(windows_per_class=20)
    x = dataset.x - dataset.x.mean((0, 2), keepdims=True)
    network = fit_network(FitInputs(x, dataset.y, 0.05, 0))
    head = CalibrationHead.from_prior(np.arange(3), np.zeros(3))
    session = open_session(head.append_to_model(network.to_onnx()))
    for batch in (x[:1], x):
        expected = head(network(batch))
        assert session.run(None, {"x": batch})[0] == pytest.approx(expected, abs=1e-4)
