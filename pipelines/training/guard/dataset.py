"""MMSLA's training data: the guard's evidence for chunks of windows, with the injected hazards."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields

import numpy as np

from pipelines.arrays import Floats, Ints
from pipelines.guard.diagnoser import NODE_CAUSES
from pipelines.kinds import MODES_BY_KIND

IGNORED_LEVEL = -100
"""The target value that `cross_entropy` ignores."""


def encode_modes(modes: Collection[str]) -> list[int]:
    """Return the row of `DiagnoserDataset.modes` for the present `modes`."""
    return [
        next((i for i, mode in enumerate(MODES_BY_KIND[kind]) if mode in modes), IGNORED_LEVEL)
        for kind in NODE_CAUSES
    ]


@dataclass(frozen=True)
class DiagnoserDataset:
    """One bundle's samples, one row for each chunk. The first five fields are MMSLA's inputs."""

    channels: Floats
    pipelines: Floats
    batch: Floats
    trace: Floats
    performance: Floats
    levels: Ints
    """Hazard levels, one column for each cause."""
    failed: Floats
    """1 for each channel that failed."""
    singular: Floats
    """1 for each pipeline that was singular."""
    modes: Ints
    """For each of `NODE_CAUSES`, the index of its mode in `MODES_BY_KIND`, or `IGNORED_LEVEL`."""

    def __len__(self) -> int:
        return len(self.levels)

    def __getitem__(self, rows: Ints) -> DiagnoserDataset:
        return type(self)(*(column[rows] for column in vars(self).values()))

    @classmethod
    def from_parts(cls, parts: Sequence[DiagnoserDataset]) -> DiagnoserDataset:
        columns = ([getattr(part, column.name) for part in parts] for column in fields(cls))
        return cls(*map(np.concatenate, columns))
