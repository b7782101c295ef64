"""The protocol that every detector implements."""

from typing import Protocol, Self

from pipelines.arrays import Floats
from pipelines.guard.window_features import WindowFeatures


class Detector(Protocol):
    """A dataclass of arrays, so that a bundle can store it without a pickle."""

    @classmethod
    def fit(cls, reference: WindowFeatures) -> Self:
        """Fit to `reference`, which holds windows of one class in time order."""

    def score(self, features: WindowFeatures) -> Floats:
        """Return the deviations, with shape (windows, channels, statistics).

        For Gaussian data like the reference, each has the size of a standard normal variable. Its
        sign, where it has one, is the direction. A missing channel scores 0, and does not raise
        the other channels' scores. A window's scores do not depend on the other windows.
        """
