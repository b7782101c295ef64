"""A node that computes wrongly: each model returns valid probabilities for the wrong classes."""

from dataclasses import dataclass

import numpy as np

from pipelines.arrays import Floats, Predictor, Windows
from pipelines.features import BatchPredictor, FeatureBatch, run_predictor


@dataclass(frozen=True)
class CorruptOutputPipeline(BatchPredictor):
    """Moves the share `strength` of each class's probability to the next class.

    The error is the same for every model, so the pipelines still agree with each other.
    """

    predictor: Predictor
    strength: float

    def __call__(self, windows: Windows | FeatureBatch, /) -> Floats:
        probabilities = run_predictor(self.predictor, windows)
        corrupted = (1 - self.strength) * probabilities + self.strength * np.roll(
            probabilities, 1, axis=1
        )
        return np.asarray(corrupted, probabilities.dtype)
