"""Runs the enabled pipelines, and detects those that fail or give wrong known answers."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import compress
from typing import Self

import numpy as np

from pipelines.arrays import Bools, Floats, Predictor
from pipelines.bundle import Bundle
from pipelines.features import FeatureBatch, run_predictor
from pipelines.kinds import Mode
from pipelines.probe import FailedPipeline, get_common_mode

log = logging.getLogger(__name__)

_MAX_DISAGREEMENT = 0.2
"""If a pipeline disagrees with the ensemble on more of the windows, all pipelines are probed."""


@dataclass(frozen=True)
class PipelineOutputs:
    names: tuple[str, ...]
    probabilities: Floats
    """Shape (pipelines, windows, classes)."""
    is_invalid: Bools
    """True for a pipeline that raised an exception, or whose output was not probabilities."""
    is_singular: Bools
    """True for a pipeline that is invalid or failed its known-answer probe."""
    mode: str
    """The `Mode` that all singular pipelines share, or ""."""

    @classmethod
    def from_pipelines(
        cls, bundle: Bundle, pipelines: Mapping[str, Predictor], batch: FeatureBatch
    ) -> Self:
        """A plant may send one class for hours, so a constant output only triggers a probe."""
        shape = (len(batch.windows), len(bundle.classes))
        outputs = np.empty((len(pipelines), *shape), np.float32)
        modes = {
            name: pipeline.mode
            for name, pipeline in pipelines.items()
            if isinstance(pipeline, FailedPipeline)
        }
        for index, (name, pipeline) in enumerate(pipelines.items()):
            try:
                outputs[index] = run_predictor(pipeline, batch).reshape(shape)
            except Exception as error:  # Whatever its runtime raises, the others can predict.
                log.warning("the pipeline %s failed: %r", name, error)
                outputs[index], modes[name] = np.nan, ""
        is_invalid: Bools = ~np.all((outputs >= -1e-3) & (outputs <= 1.001), axis=(1, 2))
        modes |= {
            name: Mode.NAN if np.isnan(output).any() else ""
            for name, output in compress(zip(pipelines, outputs, strict=True), is_invalid)
            if name not in modes
        }
        outputs[is_invalid] = 1 / shape[1]

        classes = outputs.argmax(2)
        disagrees = (classes != outputs.mean(0).argmax(1)).mean(1) > _MAX_DISAGREEMENT
        is_constant = (classes == classes[:, :1]).all(1)
        needs_probe = (is_constant | disagrees.any()) & (shape[1] > 1)
        modes |= bundle.known_answers.find_failures(
            {
                name: pipeline
                for name, pipeline in compress(pipelines.items(), needs_probe)
                if name in bundle.pipelines and name not in modes
            }
        )
        is_singular = np.array([name in modes for name in pipelines])
        mode = get_common_mode(modes)
        return cls(tuple(pipelines), outputs, is_invalid, is_singular, mode)

    def format_symptom(self, index: int, rows: slice, class_names: tuple[str, ...]) -> str:
        """Describe the singular pipeline at `index`, from its output for the windows `rows`."""
        name, classes = self.names[index], self.probabilities[index, rows].argmax(1)
        if self.is_invalid[index]:
            return f"{name} gives no usable answer"
        symptom = "departs from the other pipelines"
        if self.mode in (Mode.NAN, Mode.RANDOM, Mode.INVERTED):
            return f"{name} fails its known-answer probe, with {self.mode} output"
        if (classes == classes[0]).all():
            symptom = f"answers {class_names[classes[0]]} for every window"
        return f"{name} {symptom} and fails its known-answer probe"
