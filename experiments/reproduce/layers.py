"""Building blocks for the papers' 1D convolutional networks.

A signal is held as a channels-last image of shape (batch, channels, 1, time). On a CPU, torch's 2D
kernels are much faster than its 1D layers.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class InputStandardization(nn.Module):
    """Maps (batch, channels, time) to the image layout, and standardizes each channel.

    The mean and the standard deviation come from `examples`, which has the input's layout.
    """

    def __init__(self, examples: Tensor) -> None:
        super().__init__()
        self.sd, self.mean = torch.std_mean(examples, (0, 2), keepdim=True)

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.sd)[:, :, None].contiguous(memory_format=torch.channels_last)


def build_convolution(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1
) -> nn.Module:
    """Return a convolution along time, padded by `(kernel_size - 1) // 2` at each end."""
    layer = nn.Conv2d(
        in_channels, out_channels, (1, kernel_size), (1, stride), (0, (kernel_size - 1) // 2)
    )
    layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)
    return layer


def build_conv_batch_norm(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1
) -> list[nn.Module]:
    return [
        build_convolution(in_channels, out_channels, kernel_size, stride),
        nn.BatchNorm2d(out_channels),
    ]


def build_max_pool(kernel_size: int) -> nn.Module:
    return nn.MaxPool2d((1, kernel_size), ceil_mode=True)


class _ResidualBlock(nn.Module):
    """A basic block if `hidden_channels == out_channels`, and otherwise a bottleneck block."""

    def __init__(
        self, in_channels: int, hidden_channels: int, out_channels: int, stride: int
    ) -> None:
        super().__init__()
        if hidden_channels == out_channels:
            layers = [
                *build_conv_batch_norm(in_channels, out_channels, 3, stride),
                nn.ReLU(),
                *build_conv_batch_norm(out_channels, out_channels, 3),
            ]
        else:
            layers = [*build_conv_batch_norm(in_channels, hidden_channels, 1), nn.ReLU()]
            layers += [
                *build_conv_batch_norm(hidden_channels, hidden_channels, 3, stride),
                nn.ReLU(),
                *build_conv_batch_norm(hidden_channels, out_channels, 1),
            ]
        nn.init.zeros_(layers[-1].get_parameter("weight"))  # Speeds up early training.
        self.branch = nn.Sequential(*layers)
        is_identity = in_channels == out_channels and stride == 1
        self.shortcut = nn.Sequential(
            *([] if is_identity else build_conv_batch_norm(in_channels, out_channels, 1, stride))
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.branch(x) + self.shortcut(x))


def build_resnet(
    in_channels: int, width: int, block_counts: Sequence[int], expansion: int
) -> list[nn.Module]:
    """Return the layers of a ResNet (He et al., 2016), without the classification layer.

    The output has `8 * width * expansion` features; the original `width` is 64. ResNet-18 has
    `block_counts=(2, 2, 2, 2)` and `expansion=1`; ResNet-50 has (3, 4, 6, 3) and 4.
    """
    layers, previous_channels = (
        [*build_conv_batch_norm(in_channels, width, 7, 2), build_max_pool(2), nn.ReLU()],
        width,
    )
    for stage, block_count in enumerate(block_counts):
        for block in range(block_count):
            hidden_channels = width * 2**stage
            layers.append(
                _ResidualBlock(
                    previous_channels,
                    hidden_channels,
                    hidden_channels * expansion,
                    2 if stage and not block else 1,
                )
            )
            previous_channels = hidden_channels * expansion
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()]
