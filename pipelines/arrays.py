"""Array type aliases, constants and protocols that are shared between packages."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.floating[Any]]
type Ints = NDArray[np.integer[Any]]
type Bools = NDArray[np.bool_]

type Windows = Floats
"""float32, with shape (windows, channels, steps). A missing or masked value is NaN."""

UNKNOWN_CLASS = -1
"""The class index of a novel window, which resembles no training class."""


class Predictor(Protocol):
    def __call__(self, windows: Windows, /) -> Floats:
        """Return class probabilities, with shape (windows, classes)."""


DataHazard = Callable[[Windows, np.random.Generator], Windows]
"""A data hazard with fixed parameters, which returns a corrupted copy of the windows."""
