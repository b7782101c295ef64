"""Y5, singular pipeline: a pipeline's output is constant, NaN, random or inverted."""

from dataclasses import dataclass

import numpy as np

from pipelines.arrays import Floats, Predictor, Windows
from pipelines.features import BatchPredictor, FeatureBatch, run_predictor
from pipelines.kinds import Mode

_RANDOM_CONCENTRATION = 0.3
"""Of a Dirichlet distribution. Below 1, most outputs look as confident as a real model's."""


@dataclass(frozen=True)
class SingularPipeline(BatchPredictor):
    """Predicts `constant_class` and takes twice as long, as in FAIR."""

    predictor: Predictor
    constant_class: int

    def __call__(self, windows: Windows | FeatureBatch, /) -> Floats:
        run_predictor(self.predictor, windows)  # An extra run, so that the node's CPU metric rises.
        constant = np.zeros_like(run_predictor(self.predictor, windows))
        constant[:, self.constant_class] = 1
        return constant


@dataclass(frozen=True)
class NanPipeline(BatchPredictor):
    predictor: Predictor

    def __call__(self, windows: Windows | FeatureBatch, /) -> Floats:
        return np.full_like(run_predictor(self.predictor, windows), np.nan)


@dataclass(frozen=True)
class RandomPipeline(BatchPredictor):
    """Returns valid probabilities that do not depend on the windows."""

    predictor: Predictor
    rng: np.random.Generator

    def __call__(self, windows: Windows | FeatureBatch, /) -> Floats:
        probabilities = run_predictor(self.predictor, windows)
        window_count, class_count = probabilities.shape
        samples = self.rng.dirichlet(np.full(class_count, _RANDOM_CONCENTRATION), window_count)
        return samples.astype(probabilities.dtype)


@dataclass(frozen=True)
class InvertedPipeline(BatchPredictor):
    """Reverses the classes' ranks: the least likely class gets the highest probability."""

    predictor: Predictor

    def __call__(self, windows: Windows | FeatureBatch, /) -> Floats:
        probabilities = run_predictor(self.predictor, windows)
        ascending_classes = probabilities.argsort(1)
        inverted = np.empty_like(probabilities)
        np.put_along_axis(inverted, ascending_classes, np.sort(probabilities)[:, ::-1], 1)
        return inverted


def build_singular_pipeline(
    predictor: Predictor, mode: Mode, constant_class: int, rng: np.random.Generator
) -> BatchPredictor:
    """Return `predictor` failing in `mode`. Only `Mode.CONSTANT` uses `constant_class`."""
    match mode:
        case Mode.CONSTANT:
            return SingularPipeline(predictor, constant_class)
        case Mode.NAN:
            return NanPipeline(predictor)
        case Mode.RANDOM:
            return RandomPipeline(predictor, rng)
        case Mode.INVERTED:
            return InvertedPipeline(predictor)
    raise ValueError(f"{mode} is a mode of {mode.kind}, not of a pipeline")
