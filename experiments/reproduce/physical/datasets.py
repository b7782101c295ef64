"""The three public data sets that stand in for the paper's ventilator, as labelled windows."""

from dataclasses import dataclass, replace

import numpy as np

from experiments.reproduce.jpgd.datasets import SPEEDS_RPM
from experiments.reproduce.physical.vibration_features import (
    FRAMES_PER_WINDOW,
    build_feature_sequences,
)
from experiments.reproduce.rotating.datasets import compute_recording_positions
from pipelines.arrays import Bools, Floats, Ints, Windows
from pipelines.data.dataset import Dataset, ReadOptions
from pipelines.data.loader import load_dataset
from pipelines.data.public.readers import CWRU_SERIES
from pipelines.data.windowing import find_value_changes
from pipelines.hazards.tampering import INTERVENTIONS, Intervention, TamperingHazard

FAN_FRAME_LENGTH, BEARING_FRAME_LENGTH, PUMP_FRAME_LENGTH = 30, 400, 1
PUMP_WINDOW_LENGTH = 50
FAN_HZ, BEARING_HZ = 50, 12_000
PUMP_ORIGINAL_CLASS_COUNT = 3
"""Healthy and the two valve faults. The five other classes of skab serve as attacks."""
TAMPERING_SD = 1.0
_HELD_OUT_HOP = 4
"""Seconds between windows when recordings are held out. Closer windows add little information."""


@dataclass(frozen=True)
class StandInDatasets:
    """The three data sets, each loaded with one frame per window."""

    fan: Dataset
    bearing: Dataset
    pump: Dataset


def load_datasets() -> StandInDatasets:
    return StandInDatasets(
        load_dataset("fan-unbalance:", ReadOptions(window=FAN_FRAME_LENGTH)),
        load_dataset("cwru:", ReadOptions(window=BEARING_FRAME_LENGTH)),
        load_dataset("skab:", ReadOptions(window=PUMP_FRAME_LENGTH)),
    )


@dataclass(frozen=True)
class LabelledWindows:
    """Overlapping windows in time order. `group` identifies each window's recording."""

    x: Windows
    y: Ints
    group: Ints

    def take(self, selection: Bools | Ints | slice) -> LabelledWindows:
        return replace(self, x=self.x[selection], y=self.y[selection], group=self.group[selection])


@dataclass(frozen=True)
class TrainTestData:
    """The networks' inputs. In `class_names`, the original classes precede the attacks."""

    class_names: tuple[str, ...]
    original_class_count: int
    train: LabelledWindows
    test: LabelledWindows


def extract_windows(
    frames: Dataset, stride: int, frame_count: int = FRAMES_PER_WINDOW
) -> LabelledWindows:
    """Return every `stride`-th run of `frame_count` frames with one label and one recording.

    Gaps in skab's timestamps are ignored.
    """
    assert frames.y is not None
    assert frames.group is not None
    segment_ids = (find_value_changes(frames.group) | find_value_changes(frames.y)).cumsum()
    start_indices = np.flatnonzero(
        segment_ids[: 1 - frame_count] == segment_ids[frame_count - 1 :]
    )[::stride]
    x = frames.x[start_indices[:, None] + np.arange(frame_count)].swapaxes(1, 2)
    return LabelledWindows(
        x.reshape(*x.shape[:2], -1), frames.y[start_indices], frames.group[start_indices]
    )


def split_by_time(
    frames: Dataset, cut_fractions: list[float], stride: int
) -> list[LabelledWindows]:
    """Split each recording at `cut_fractions`, then window each partition, so none overlap."""
    assert frames.group is not None
    partition = np.searchsorted(cut_fractions, compute_recording_positions(frames.group))
    return [
        extract_windows(frames.take(partition == index), stride)
        for index in range(len(cut_fractions) + 1)
    ]


class TamperedBearing:
    """cwru with simulated tampering. As in the paper, only a healthy machine is tampered with."""

    def __init__(self, frames: Dataset, stride: int, rng: np.random.Generator) -> None:
        self.train, self.test = split_by_time(frames, [0.7], stride)
        self._rng, self._classes, self.healthy = rng, frames.classes, frames.healthy
        self._healthy_sd = self.train.x[self.train.y == self.healthy].std((0, 2))

    def build_train_test_data(self) -> TrainTestData:
        names = (*self._classes, *(name.replace("_", " ") for name in INTERVENTIONS))
        return TrainTestData(
            names,
            len(self._classes),
            self._append_attacks(self.train),
            self._append_attacks(self.test),
        )

    def build_model_inputs(self, windows: LabelledWindows) -> Windows:
        return build_feature_sequences(windows.x, _get_speeds_rpm(windows.group), BEARING_HZ)

    def apply_tampering(
        self, windows: LabelledWindows, intervention: Intervention, size_sd: float = TAMPERING_SD
    ) -> LabelledWindows:
        """Return `windows` after `intervention`, whose parameters are drawn anew for each window.

        `size_sd` is in standard deviations of the healthy signal.
        """
        x = []
        for window, rpm in zip(windows.x, _get_speeds_rpm(windows.group), strict=True):
            revolutions_per_sample = rpm / 60 / BEARING_HZ
            tampering = TamperingHazard.draw(
                1, self._healthy_sd, window.mean(1), self._rng, intervention, revolutions_per_sample
            )
            x.append(replace(tampering, size_sd=size_sd)(window[None], self._rng))
        return replace(windows, x=np.concatenate(x))

    def _append_attacks(self, windows: LabelledWindows) -> LabelledWindows:
        """Return model inputs for `windows`, then for each intervention on its healthy windows."""
        healthy = windows.take(windows.y == self.healthy)
        attacked = [
            replace(self.apply_tampering(healthy, intervention), y=np.full_like(healthy.y, label))
            for label, intervention in enumerate(INTERVENTIONS, len(self._classes))
        ]
        fields = [
            (self.build_model_inputs(subset), subset.y, subset.group)
            for subset in (windows, *attacked)
        ]
        return LabelledWindows(*map(np.concatenate, zip(*fields, strict=True)))


def _get_speeds_rpm(group: Ints) -> Floats:
    """Return the shaft speed for each cwru file number in `group`."""
    speeds = {
        first_file_number + offset: rpm
        for first_file_number in CWRU_SERIES
        for offset, rpm in enumerate(SPEEDS_RPM)
    }
    return np.array([speeds[file_number] for file_number in group], float)


def split_pump_data(
    frames: Dataset, fold: int | None, stride: int, rng: np.random.Generator
) -> TrainTestData:
    """Return a split of skab.

    `fold` 0 or 1 tests on every second recording of each class. None tests on a random 30% of the
    windows.
    """
    pump_windows = extract_windows(
        frames, stride * (1 if fold is None else _HELD_OUT_HOP), PUMP_WINDOW_LENGTH
    )
    if fold is None:
        test_mask = rng.random(len(pump_windows.y)) < 0.3
    else:
        recording_labels = {
            int(group): pump_windows.y[pump_windows.group == group].max()
            for group in np.unique(pump_windows.group)
        }
        test_mask = np.isin(
            pump_windows.group, sorted(recording_labels, key=recording_labels.__getitem__)[fold::2]
        )
    return TrainTestData(
        frames.classes,
        PUMP_ORIGINAL_CLASS_COUNT,
        pump_windows.take(~test_mask),
        pump_windows.take(test_mask),
    )


def build_placebo_dataset(frames: Dataset, strict: bool) -> Dataset:
    """Return `frames` with each intervention removed, and its label on the rest of its recording.

    If `strict`, only the second half of the period before the intervention gets the label.
    """
    assert frames.y is not None
    assert frames.group is not None
    y, is_attack = frames.y.copy(), frames.y >= PUMP_ORIGINAL_CLASS_COUNT
    for group in np.unique(frames.group[is_attack]):
        indices = np.flatnonzero(frames.group == group)
        start = int(is_attack[indices].argmax())
        y[indices[start // 2 : start] if strict else indices] = y[indices[start]]
    return replace(frames, y=y).take(~is_attack)
