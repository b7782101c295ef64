"""The torch classifiers of FAIR's third pipeline step."""

from collections.abc import Callable

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from pipelines.arrays import Floats
from pipelines.training.classifiers import FitInputs, FittedClassifier
from pipelines.training.network_export import export_network

_BATCH_SIZE = 64
_MAX_LANDMARKS = 1500
_MAX_LANDMARK_VALUES = 300_000


class TorchClassifier:
    """Adapts a torch module that returns logits to `FittedClassifier`."""

    def __init__(self, module: nn.Module, inputs: FitInputs) -> None:
        self._module = module.eval()
        self._input_shape = inputs.x.shape[1:]

    def __call__(self, x: Floats, /) -> Floats:
        with torch.no_grad():
            chunks = torch.split(torch.tensor(x), 256)
            return torch.cat([self._module(chunk).softmax(1) for chunk in chunks]).numpy()

    def to_onnx(self) -> onnx.ModelProto:
        return export_network(self._module, self._input_shape)


def fit_mlp(inputs: FitInputs) -> FittedClassifier:
    feature_count = inputs.flat_x.shape[1]
    hidden_size = int(np.clip(200_000 // feature_count, 16, 128))

    def build_module() -> nn.Module:
        return nn.Sequential(
            nn.Flatten(),
            nn.Linear(feature_count, hidden_size),
            nn.ReLU(),
            nn.Dropout(0.15),
            nn.Linear(hidden_size, 64),
            nn.ReLU(),
            nn.Linear(64, inputs.class_count),
        )

    return _train_network(
        build_module,
        inputs,
        inputs.scale_to_budget(1500, 150),
        learning_rate=min(0.01, 0.15 / feature_count**0.5),
    )


class _ConvolutionalNetwork(nn.Module):
    """Two convolutions over time, pooled to their mean and log energy.

    They are 2-D with a height of one, which ONNX Runtime runs about twice as fast as 1-D.
    """

    def __init__(self, channels: int, steps: int, classes: int) -> None:
        super().__init__()
        stride = max(1, steps // 48)
        self.first = nn.Conv2d(
            channels, 32, (1, max(3, min(steps // 4, 2 * stride + 3))), (1, stride)
        )
        self.second = nn.Conv2d(32, 32, (1, 3), (1, 2))
        self.head = nn.Sequential(nn.BatchNorm1d(64), nn.Linear(64, classes))

    def forward(self, x: Tensor) -> Tensor:
        first = self.first(x.unsqueeze(2))
        energy = (first.square().mean((2, 3)) + 1e-4).log()
        shape = self.second(first.relu()).relu().mean((2, 3))
        logits: Tensor = self.head(torch.cat([energy, shape], 1))
        return logits

    def format_onnx_nodes(self) -> str:
        return f"""
            axis = Constant<value_ints=[2]>()
            floor = Constant<value_float=0.0001>()
            image = Unsqueeze(x, axis)
            first = Conv<strides={list(self.first.stride)}>(image, first_weight, first_bias)
            power = Mul(first, first)
            mean_power = ReduceMean<axes=[2, 3], keepdims=0>(power)
            floored = Add(mean_power, floor)
            energy = Log(floored)
            first_active = Relu(first)
            second = Conv<strides=[1, 2]>(first_active, second_weight, second_bias)
            second_active = Relu(second)
            shape = ReduceMean<axes=[2, 3], keepdims=0>(second_active)
            pooled = Concat<axis=1>(energy, shape)
            normalized = BatchNormalization(
                pooled, head_0_weight, head_0_bias, head_0_running_mean, head_0_running_var
            )
            logits = Gemm<transB=1>(normalized, head_1_weight, head_1_bias)
        """


def fit_cnn(inputs: FitInputs) -> FittedClassifier:
    _, channels, steps = inputs.x.shape
    return _train_network(
        lambda: _ConvolutionalNetwork(channels, steps, inputs.class_count),
        inputs,
        inputs.scale_to_budget(600, 40),
        0.01,
    )


def _train_network(
    build_module: Callable[[], nn.Module], inputs: FitInputs, steps: int, learning_rate: float
) -> FittedClassifier:
    x, y = torch.tensor(inputs.x), torch.tensor(inputs.y, dtype=torch.long)
    with torch.random.fork_rng():
        torch.manual_seed(inputs.seed)
        module = build_module()
        optimiser = torch.optim.AdamW(
            module.parameters(), learning_rate, weight_decay=0.1, fused=True
        )
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, learning_rate, total_steps=steps)
        for rows in torch.randint(len(y), (steps, _BATCH_SIZE)):
            optimiser.zero_grad()
            nn.functional.cross_entropy(module(x[rows]), y[rows], label_smoothing=0.01).backward()  # type: ignore[no-untyped-call]
            optimiser.step()
            schedule.step()
    return TorchClassifier(module, inputs)


class _GaussianResidualModel(nn.Module):
    """Computes each class's log-likelihood from the residual energy of its linear filter."""

    def __init__(self, filters: Floats, offsets: Floats, constants: Floats, weight: float) -> None:
        super().__init__()
        self.filters = nn.Parameter(torch.tensor(filters[:, :, None], dtype=torch.float32))
        self.offsets = nn.Parameter(torch.tensor(offsets, dtype=torch.float32))
        self.constants = nn.Parameter(torch.tensor(constants, dtype=torch.float32))
        self.weight = weight

    def forward(self, x: Tensor) -> Tensor:
        residuals = nn.functional.conv2d(x.unsqueeze(2), self.filters, self.offsets)
        energy = (residuals * residuals).mean((2, 3))
        energy = torch.unflatten(energy, 1, (len(self.constants), -1)).sum(2)
        return (self.constants - energy / 2) * self.weight

    def format_onnx_nodes(self) -> str:
        return f"""
            axis = Constant<value_ints=[2]>()
            by_class_shape = Constant<value_ints=[0, {len(self.constants)}, -1]>()
            two = Constant<value_float=2.0>()
            weight = Constant<value_float={self.weight:e}>()
            image = Unsqueeze(x, axis)
            residuals = Conv(image, filters, offsets)
            power = Mul(residuals, residuals)
            mean_power = ReduceMean<axes=[2, 3], keepdims=0>(power)
            by_class = Reshape(mean_power, by_class_shape)
            energy = ReduceSum<keepdims=0>(by_class, axis)
            half_energy = Div(energy, two)
            log_likelihood = Sub(constants, half_energy)
            logits = Mul(log_likelihood, weight)
        """


def fit_gaussian_autoregression(inputs: FitInputs, lags: int, pooling: float) -> FittedClassifier:
    """Fit one Gaussian vector autoregression of order `lags` for each class; order 0 is QDA.

    It detects faults that change only the correlation between channels. Each covariance is shrunk
    by `pooling` towards the classes' harmonic mean, which one high-variance fault cannot inflate.
    """
    _, channels, steps = inputs.x.shape
    lagged = np.lib.stride_tricks.sliding_window_view(inputs.x, lags + 1, axis=2)
    lagged = lagged[:, :, :: max(1, steps // 64)].transpose(0, 2, 3, 1)
    dimension = channels * (lags + 1)
    samples = [
        lagged[inputs.y == k].reshape(-1, dimension).astype(float)
        for k in range(inputs.class_count)
    ]
    covariances = np.array([np.cov(s.T, bias=True).reshape(dimension, dimension) for s in samples])
    sample_counts = np.array([len(s) for s in samples])[:, None, None]
    ridge = np.diag(covariances.mean(0).diagonal() * 1e-6 + 1e-6)
    # A class with few samples has a singular covariance, which would dominate a harmonic mean.
    covariances += (sample_counts < 3 * dimension) * covariances.mean(0) * dimension / (
        sample_counts + dimension
    ) + ridge
    pooled_covariance = np.linalg.inv(np.linalg.inv(covariances).mean(0))
    cholesky_factors = np.linalg.cholesky((1 - pooling) * covariances + pooling * pooled_covariance)
    filters = np.linalg.inv(cholesky_factors)[:, -channels:]
    offsets = -np.einsum("kij,kj->ki", filters, np.array([s.mean(0) for s in samples]))
    constants = -np.log(cholesky_factors.diagonal(axis1=1, axis2=2)[:, -channels:]).sum(1)
    filters = filters.reshape(-1, lags + 1, channels).swapaxes(1, 2)
    weight = (min(steps, 64) / channels) ** 0.5 / 2  # Steps are not independent evidence.
    return TorchClassifier(
        _GaussianResidualModel(filters, offsets.ravel(), constants, weight), inputs
    )


class _RadialKernelModel(nn.Module):
    def __init__(self, landmarks: Tensor, classes: int) -> None:
        super().__init__()
        self.landmarks = nn.Parameter(landmarks.T.contiguous())
        self.lengths = nn.Parameter(landmarks.square().sum(1))
        self.width = max(float(landmarks.var(0).sum()), 1e-6) / 2
        self.head = nn.Linear(len(landmarks), classes, bias=False)

    def compute_similarity(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        squares = (x * x).sum(1, keepdim=True) + self.lengths - 2 * x @ self.landmarks
        return (-(squares.clamp(min=0) / self.width + 0.1).sqrt() / 2).exp()

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.compute_similarity(x))
        return logits

    def format_onnx_nodes(self) -> str:
        return f"""
            width = Constant<value_float={self.width:e}>()
            smoothing = Constant<value_float=0.1>()
            decay = Constant<value_float=-0.5>()
            flat = Flatten(x)
            squared_norm = ReduceSumSquare<axes=[1]>(flat)
            norm_sum = Add(squared_norm, lengths)
            squared_distance = Gemm<alpha=-2.0>(flat, landmarks, norm_sum)
            clamped = Relu(squared_distance)
            scaled = Div(clamped, width)
            smoothed = Add(scaled, smoothing)
            distance = Sqrt(smoothed)
            exponent = Mul(distance, decay)
            similarity = Exp(exponent)
            logits = Gemm<transB=1>(similarity, head_weight)
        """


def fit_kernel_ridge(inputs: FitInputs) -> FittedClassifier:
    """Fit a least-squares SVM with an exponential kernel on a bounded random set of landmarks."""
    x = torch.tensor(inputs.flat_x)
    landmark_count = min(
        inputs.scale_to_budget(_MAX_LANDMARKS, 200), max(50, _MAX_LANDMARK_VALUES // x.shape[1])
    )
    landmarks = x[np.random.default_rng(inputs.seed).permutation(len(x))[:landmark_count].tolist()]
    module = _RadialKernelModel(landmarks, inputs.class_count)
    with torch.no_grad():
        basis, landmark_kernel = (
            module.compute_similarity(x).double(),
            module.compute_similarity(landmarks).double(),
        )
        targets = 6 * torch.eye(inputs.class_count, dtype=torch.double)[torch.tensor(inputs.y)]
        normal_matrix = (
            basis.T @ basis + 0.03 * landmark_kernel + 1e-4 * torch.eye(len(landmark_kernel))
        )
        module.head.weight.copy_(torch.linalg.solve(normal_matrix, basis.T @ targets).T)
    return TorchClassifier(module, inputs)
