"""Known-answer probes: run models on stored windows, and compare with their stored outputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from pipelines.arrays import Floats, Predictor, Windows
from pipelines.features import BatchPredictor, FeatureBatch, FeatureExtractor, run_predictor
from pipelines.kinds import Mode

_TOLERANCE = 0.05  # Rounding on another CPU can flip a few trees of a forest.
_REPEAT_TOLERANCE = 1e-3
"""The limit on the difference between two runs on one CPU."""


@dataclass(frozen=True)
class FailedPipeline(BatchPredictor):
    """Marks a pipeline that failed its latest probe, so that the guard does not use its output."""

    predictor: Predictor
    mode: str

    def __call__(self, windows: Windows | FeatureBatch, /) -> Floats:
        return run_predictor(self.predictor, windows)


class KnownAnswerProbe:
    """Caches the features of `windows`. `expected_outputs` are probabilities by pipeline name."""

    def __init__(
        self, extractor: FeatureExtractor, windows: Windows, expected_outputs: Mapping[str, Floats]
    ) -> None:
        self.batch, self.expected_outputs = extractor.to_batch(windows), expected_outputs

    def clear_cache(self) -> None:
        """Make the next run compute the features again, so that it also tests their extraction."""
        self.batch = self.batch.extractor.to_batch(self.batch.windows)

    def select_subset(self, max_values: int) -> Self:
        """Return a probe of at most `max_values` values, or 2 windows, with the most classes."""
        windows, outputs = self.batch.windows, self.expected_outputs
        classes = np.mean(list(outputs.values()), 0).argmax(1)
        rank_in_class = [np.sum(classes[:index] == label) for index, label in enumerate(classes)]
        rows = np.argsort(rank_in_class, stable=True)[: max(2, max_values // windows[0].size)]
        subset_outputs = {name: output[rows] for name, output in outputs.items()}
        return type(self)(self.batch.extractor, windows[rows], subset_outputs)

    def find_failures(self, pipelines: Mapping[str, Predictor]) -> dict[str, str]:
        """Return the `Mode`, or "" if none fits, of each pipeline whose output is wrong."""
        failures = {}
        for name, pipeline in pipelines.items():
            expected = self.expected_outputs[name]
            try:
                output = run_predictor(pipeline, self.batch).reshape(expected.shape)
                if not is_within(output, expected, _TOLERANCE):
                    repeated = run_predictor(pipeline, self.batch).reshape(expected.shape)
                    failures[name] = classify_failure(output, repeated, expected)
            except Exception:  # ONNX Runtime's errors share no narrower base.
                failures[name] = ""
        return failures


def is_within(output: Floats, expected: Floats, tolerance: float = _REPEAT_TOLERANCE) -> bool:
    """Return whether no value differs by more than `tolerance`. NaN always differs."""
    return bool(np.abs(output - expected).max() <= tolerance)


def classify_failure(output: Floats, repeated_output: Floats, expected: Floats) -> str:
    """Return the `Mode` of two wrong runs on the same windows, or "" if none fits.

    `Pipeline` replaces non-finite output with exactly uniform probabilities, so those are `nan`.
    """
    class_count = expected.shape[1]
    wrong_rows = output[np.abs(output - expected).max(1) > _TOLERANCE]
    if not np.isfinite(output).all() or (wrong_rows == np.float32(1 / class_count)).all():
        return Mode.NAN
    if not is_within(output, repeated_output):
        return Mode.RANDOM
    if class_count > 1 and is_within(output, output[:1]):
        return Mode.CONSTANT
    expected_class_output = output[np.arange(len(output)), expected.argmax(1)]
    is_ranked_last = (expected_class_output <= output.min(1) + _REPEAT_TOLERANCE).all()
    if (
        (class_count > 1 and is_ranked_last)
        or is_within(output, 1 - expected, _TOLERANCE)
        or is_within(output, expected[:, ::-1], _TOLERANCE)
    ):
        return Mode.INVERTED
    return ""


def get_common_mode(modes: Mapping[str, str]) -> str:
    """Return the mode that all pipelines in `modes` share, or "" if they differ."""
    distinct_modes = set(modes.values())
    return str(distinct_modes.pop()) if len(distinct_modes) == 1 else ""
