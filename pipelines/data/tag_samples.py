"""`TagSamples`, the unit in which a message source passes values on."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from pipelines.arrays import Bools, Floats, Ints


@dataclass(frozen=True)
class TagSamples:
    """Consecutive samples of the same channels, in time order."""

    x: Floats
    """Shape (rows, channels)."""
    channel_mask: Bools
    """True for the channels that `x` reports. All false if only the running flag is reported."""
    time_us: Ints | None = None
    starts_segment: bool = False
    """True if the samples do not continue the previous ones."""
    stopped: bool | None = None
    """Whether the running flag says that the machine is stopped. None if it is not reported."""
    group: str | None = None
    """The lot or run, if it is reported."""

    def select_rows(self, rows: Bools | Ints | slice) -> Self:
        time_us = None if self.time_us is None else self.time_us[rows]
        return type(self)(
            self.x[rows], self.channel_mask, time_us, self.starts_segment, self.stopped, self.group
        )

    def to_json(self) -> list[Any]:
        time_us = None if self.time_us is None else self.time_us.tolist()
        arrays = self.x.tolist(), self.channel_mask.tolist(), time_us
        return [*arrays, self.starts_segment, self.stopped, self.group]

    @classmethod
    def from_json(cls, fields: list[Any]) -> Self:
        x, channel_mask, time_us, *others = fields
        time_us = None if time_us is None else np.array(time_us)
        return cls(np.array(x, float), np.array(channel_mask), time_us, *others)
