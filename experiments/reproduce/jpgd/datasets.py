"""The cwru recordings at one shaft speed, split by time, windowed and scaled to [0, 1]."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from pipelines.adversarial.adversarial_training import TensorBatch
from pipelines.data.dataset import Dataset
from pipelines.data.public.readers import CWRU_CLASSES, CWRU_SERIES

SPEEDS_RPM = (1797, 1772, 1750, 1730)
"""In the order of the publisher's file numbers."""
SMALL_FAULT, LARGE_FAULT = "0.007 in", "0.021 in"
WINDOW_LENGTH = 2048
TRAINING_FRACTION = 0.7
TEST_HOP = WINDOW_LENGTH // 4
_TRAINING_HOP = 31

type ScalingScope = Literal["shared", "window"]


@dataclass(frozen=True)
class BearingDataConfig:
    rpm: int
    fault_sizes: tuple[str, ...] = (SMALL_FAULT,)
    scaling: ScalingScope = "shared"
    """`shared` uses the extremes of all the training signal; `window` uses each window's own."""


class BearingSignals:
    """Builds (x, y) sets for one `BearingDataConfig`; x has shape (windows, 1, `WINDOW_LENGTH`)."""

    def __init__(self, dataset: Dataset, config: BearingDataConfig) -> None:
        self._dataset, self._config = dataset, config
        values = torch.cat(
            [
                training_segment
                for training_segment, _, _ in self._split_recordings(config.fault_sizes)
            ]
        )
        self.min_g, self.max_g = float(values.min()), float(values.max())

    def build_training_set(self) -> TensorBatch:
        segments = [
            (training_segment, label)
            for training_segment, _, label in self._split_recordings(self._config.fault_sizes)
        ]
        return self._extract_windows(segments, _TRAINING_HOP)

    def build_test_set(self, fault_sizes: Sequence[str] = ()) -> TensorBatch:
        """Return the test windows and labels for `fault_sizes`, by default the configured ones."""
        segments = [
            (test_segment, label)
            for _, test_segment, label in self._split_recordings(
                fault_sizes or self._config.fault_sizes
            )
        ]
        return self._extract_windows(segments, TEST_HOP)

    def _split_recordings(self, fault_sizes: Sequence[str]) -> list[tuple[Tensor, Tensor, int]]:
        """Return (training segment, test segment, label) for each selected recording."""
        recordings = []
        for first_file_number, (name, size) in CWRU_SERIES.items():
            if size in fault_sizes or name == "healthy":
                in_recording = self._dataset.group == first_file_number + SPEEDS_RPM.index(
                    self._config.rpm
                )
                signal = torch.tensor(self._dataset.x[in_recording].ravel())
                split_index = int(TRAINING_FRACTION * len(signal))
                recordings.append(
                    (signal[:split_index], signal[split_index:], CWRU_CLASSES.index(name))
                )
        return recordings

    def _extract_windows(self, segments: Sequence[tuple[Tensor, int]], hop: int) -> TensorBatch:
        labelled_windows = [
            (signal.unfold(0, WINDOW_LENGTH, hop), label) for signal, label in segments
        ]
        x = torch.cat([windows for windows, _ in labelled_windows])[:, None]
        y = torch.cat([torch.full((len(windows),), label) for windows, label in labelled_windows])
        if self._config.scaling == "window":
            low, high = x.aminmax(dim=2, keepdim=True)
            return x.sub_(low).div_(high - low), y
        return x.sub_(self.min_g).div_(self.max_g - self.min_g).clamp_(0, 1), y
