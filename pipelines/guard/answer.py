"""The guard's output for one batch of windows."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import numpy as np

from pipelines.arrays import Floats, Ints
from pipelines.kinds import Kind
from pipelines.performance_estimate import estimate_batches

TOP_CHANNEL_COUNT = 3
"""The number of most deviant channels that are reported for each window."""

CONTEXT_WINDOWS = 15
"""The maximum number of a machine's earlier windows that a prediction depends on."""


class Status(IntEnum):
    """The trust level of a prediction, from highest to lowest. Histories store the values."""

    OK = 0
    REPAIRED = 1
    SUBSTITUTED = 2
    UNTRUSTED = 3

    def __str__(self) -> str:
        return self.name.lower()


class Statistic(IntEnum):
    """What a deviation's `observed` and `expected` values measure. Histories store the values."""

    MEAN = 0
    SD = 1
    STUCK = 2
    """The mean of a channel that is constant, held or repeated."""

    def __str__(self) -> str:
        return self.name.lower()


@dataclass(frozen=True)
class Finding:
    """One diagnosed hazard, with the affected channels or pipelines and the evidence as text."""

    kind: Kind
    level: int
    confidence: float
    evidence: str
    channels: tuple[str, ...] = ()
    pipelines: tuple[str, ...] = ()
    mode: str = ""
    """A `Mode` value, or empty for a data hazard and while the mode is unknown."""


@dataclass(frozen=True)
class Deviations:
    """Each window's most deviant channels, in descending order of score.

    Every array has the shape (windows, min(`TOP_CHANNEL_COUNT`, channels)).
    """

    channels: Ints
    """Channel indices, padded with -1 where fewer channels have data."""
    scores: Floats
    """The channel's normalized score. 1.0 is the threshold."""
    statistics: Ints
    """`Statistic` values."""
    observed: Floats
    """The statistic's value in the window, in the channel's own unit."""
    expected: Floats
    """The value that healthy data would give."""

    def __getitem__(self, selection: slice | Ints) -> Self:
        """Return the deviations of the windows that `selection` indexes."""
        return type(self)(*(array[selection] for array in vars(self).values()))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Return the deviations of all windows of `parts`, in order."""
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


@dataclass(frozen=True)
class Answer:
    classes: Ints
    """One class index per window, or `UNKNOWN_CLASS`."""
    probabilities: Floats
    """Shape (windows, classes)."""
    status: Ints
    """One `Status` per window."""
    note: str = ""
    """What was repaired, or why the prediction is untrusted."""
    findings: tuple[Finding, ...] = ()
    evidence: Floats | None = None
    """The diagnoser's flattened input for a flagged batch, so that it can be diagnosed again."""
    votes: Ints | None = None
    """Each enabled pipeline's class index for each window. Only set with `thorough`."""
    anomaly_score: Floats | None = None
    """One finite score per window, relative to the healthy class. 1.0 is the threshold.

    Like `deviations` and `confidence`, it is None only for an unguarded prediction.
    """
    deviations: Deviations | None = None
    confidence: Floats | None = None
    """The calibrated probability that each window's most likely class is its true class."""


def estimate_answers(answers: Sequence[Answer]) -> Floats:
    """Return (answers, 3): each guarded answer's label-free macro-F1, and its 90% interval."""
    classes, probabilities, confidence = (
        np.concatenate([getattr(answer, name) for answer in answers])
        for name in ("classes", "probabilities", "confidence")
    )
    sizes = [len(answer.classes) for answer in answers]
    return estimate_batches(classes, probabilities, confidence, sizes)
