"""Probes one loaded bundle, and tells a failed pipeline from a node that computes wrongly."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from pipelines.arrays import Floats
from pipelines.bundle import Bundle
from pipelines.errors import InputError
from pipelines.features import run_predictor
from pipelines.probe import is_within

MAX_PROBE_VALUES = 1 << 16
_CONFIRMATION_RUNS = 8
"""The runs of the fallback after a failure, because a node may corrupt only some outputs."""


@dataclass(frozen=True)
class ProbeOutcome:
    pipeline_modes: Mapping[str, str] = field(default_factory=dict)
    """The `Mode`, or "", of each pipeline that failed."""
    fallback_failed: bool = False

    @property
    def has_failure(self) -> bool:
        return self.fallback_failed or bool(self.pipeline_modes)

    def format_failure(self) -> str:
        names = "the node" if self.fallback_failed else ", ".join(self.pipeline_modes)
        return f"{names} failed a known-answer probe"

    def is_worse_than(self, other: ProbeOutcome) -> bool:
        """Return whether this has a failure that a prediction made under `other` did not avoid."""
        return not other.fallback_failed and (
            self.fallback_failed or bool(self.pipeline_modes.keys() - other.pipeline_modes.keys())
        )


class BundleProbe:
    def __init__(self, bundle: Bundle) -> None:
        """Record the fallback's output, which no bundle stores. `bundle` must pass its probe."""
        self._probe = bundle.known_answers.select_subset(MAX_PROBE_VALUES)
        self._expected_fallback_output = self._run_fallback(bundle)
        if not self._is_fallback_correct(bundle):
            raise InputError("the fallback failed the known-answer probe: its output varies")

    def run_probe(self, bundle: Bundle, previous: ProbeOutcome, *, use_cache: bool) -> ProbeOutcome:
        """Probe the models of `bundle`. With `use_cache`, reuse the last passed run's features."""
        if previous.has_failure or not use_cache:
            self._probe.clear_cache()
        pipeline_modes = self._probe.find_failures(bundle.pipelines)
        run_count = _CONFIRMATION_RUNS if pipeline_modes or previous.fallback_failed else 1
        fallback_passed = all(self._is_fallback_correct(bundle) for _ in range(run_count))
        return ProbeOutcome(pipeline_modes, not fallback_passed)

    def _is_fallback_correct(self, bundle: Bundle) -> bool:
        try:
            return is_within(self._run_fallback(bundle), self._expected_fallback_output)
        except Exception:  # ONNX Runtime's errors share no narrower base.
            return False

    def _run_fallback(self, bundle: Bundle) -> Floats:
        """Return the probabilities and, for one class, the anomaly scores, which then decide."""
        batch = self._probe.batch
        output = run_predictor(bundle.fallback, batch)
        if len(bundle.classes) > 1:
            return output
        classes = np.zeros(len(output), int)
        scores = bundle.reference_model.score_windows(batch, classes, bundle.healthy)
        return np.column_stack([output, np.arcsinh(np.nan_to_num(scores, posinf=1e9))])
