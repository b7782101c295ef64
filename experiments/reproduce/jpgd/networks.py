"""The CNN of "SCS-JPGD" and the three networks that it is compared with, all in 1D.

Deviations: the paper gives the CNN's layer types but not their sizes, so the sizes are ours.
AlexNet and ResNet-18 have their standard depth and an eighth of their width, to train on a CPU.
"""

from collections.abc import Callable

from torch import Tensor, nn

from experiments.reproduce.jpgd.datasets import WINDOW_LENGTH
from experiments.reproduce.layers import (
    InputStandardization,
    build_conv_batch_norm,
    build_convolution,
    build_max_pool,
    build_resnet,
)
from pipelines.data.public.readers import CWRU_CLASSES

_FEATURE_COUNT = 64


def _build_cnn() -> list[nn.Module]:
    layers: list[nn.Module] = []
    for *conv_arguments, pool_size in ((1, 16, 32, 4, 2), (16, 32, 5, 1, 4), (32, 32, 3, 1, 4)):
        layers += [
            *build_conv_batch_norm(*conv_arguments),
            build_max_pool(pool_size),
            nn.ReLU(),
            nn.Dropout(0.05),
        ]
    return [*layers, *_build_dense_layers(32 * WINDOW_LENGTH // 128)]


def _build_lenet() -> list[nn.Module]:
    first, second = build_convolution(1, 6, 25, 2), build_convolution(6, 16, 5)
    return [
        first,
        build_max_pool(8),
        nn.ReLU(),
        second,
        build_max_pool(8),
        nn.ReLU(),
        *_build_dense_layers(16 * WINDOW_LENGTH // 128, 120),
    ]


def _build_alexnet() -> list[nn.Module]:
    return [
        *(build_convolution(1, 12, 11, 4), build_max_pool(4), nn.ReLU()),
        *(build_convolution(12, 32, 5), build_max_pool(4), nn.ReLU()),
        *(build_convolution(32, 48, 3), nn.ReLU(), build_convolution(48, 48, 3), nn.ReLU()),
        *(build_convolution(48, 32, 3), build_max_pool(4), nn.ReLU(), nn.Dropout(0.5)),
        *_build_dense_layers(32 * WINDOW_LENGTH // 256, 128),
    ]


def _build_dense_layers(*widths: int) -> list[nn.Module]:
    """Return ReLU layers from `widths[0]` inputs, through `widths[1:]`, to `_FEATURE_COUNT`."""
    layers: list[nn.Module] = [nn.Flatten()]
    for in_features, out_features in zip(widths, (*widths[1:], _FEATURE_COUNT), strict=True):
        layers += [nn.Linear(in_features, out_features), nn.ReLU()]
    return layers


NETWORK_BUILDERS: dict[str, Callable[[], list[nn.Module]]] = {
    "CNN": _build_cnn,
    "LeNet": _build_lenet,
    "AlexNet": _build_alexnet,
    "ResNet-18": lambda: build_resnet(1, _FEATURE_COUNT // 8, (2, 2, 2, 2), 1),
}


def build_network(name: str, examples: Tensor) -> nn.Module:
    """Return the untrained network `name`: submodule 0 gives features, and 1 gives logits.

    `examples`, of shape (windows, 1, samples), sets the input standardization.
    """
    body = nn.Sequential(InputStandardization(examples), *NETWORK_BUILDERS[name]())
    return nn.Sequential(body, nn.Linear(_FEATURE_COUNT, len(CWRU_CLASSES)))
