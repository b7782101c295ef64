"""The paper's two bounds on the perturbation of a variable that is scaled to [0, 1]."""

from dataclasses import dataclass

import numpy as np

from pipelines.arrays import Floats, Ints

UNLIMITED_OFFSET = 1.0
"""An offset that moves any value in [0, 1] to a limit of that range."""


@dataclass(frozen=True)
class BoundedOffset:
    """A `Threat` that adds a positive or a negative offset to the variable."""

    relative: bool
    """If true, a size is a distortion (a fraction of the value); otherwise it is absolute."""
    clipped: bool = True
    """Whether to clip the result to [0, 1], extended to include the original value."""
    directions = ("raise", "lower")

    def __call__(self, readings: Floats, channel: Ints, direction: Ints, size: Floats, /) -> Floats:
        signed_size = np.where(direction == 0, size, -size).astype(np.float32)[:, None]
        return self.apply_offset(readings, signed_size)

    def apply_offset(self, x: Floats, size: Floats | float) -> Floats:
        perturbed = x + size * (np.abs(x) if self.relative else 1)
        return perturbed.clip(np.minimum(x, 0), np.maximum(x, 1)) if self.clipped else perturbed


DISTORTION, OFFSET = BoundedOffset(relative=True), BoundedOffset(relative=False)
DEFENCE_DISTORTION = 0.2
UNCLIPPED_DISTORTION = BoundedOffset(relative=True, clipped=False)
"""The threat that defences are tested on. It is unclipped, since test runs can leave [0, 1]."""
