"""Predicts with only the models that passed a recent probe."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fognode.probes.bundle_probe import ProbeOutcome
from fognode.probes.monitor import MAX_PROBE_AGE_S, ProbeMonitor
from fognode.wire.v1 import fogward_pb2 as pb
from pipelines.arrays import UNKNOWN_CLASS, Predictor, Windows
from pipelines.bundle import Bundle
from pipelines.guard.answer import Answer, Status
from pipelines.guard.guard import predict_without_guard
from pipelines.probe import FailedPipeline

_NODE_FAILURE_NOTE = "untrusted because the node failed a known-answer probe"


class ProbedPredictions(NamedTuple):
    predictions: list[Answer]
    probe_id: int = 0
    node_failed_probe: bool = False
    needs_retry: bool = False
    """No enabled pipeline passed the probe."""

    def annotate_prediction(self, message: pb.Prediction) -> None:
        message.probe_id, message.node_failed_probe = self.probe_id, self.node_failed_probe


@dataclass(frozen=True)
class ProbedBatch:
    """Tasks that share the options of `request`. The models of `bundle` have `hazards` applied."""

    request: pb.InferenceRequest
    bundle: Bundle
    batches: Sequence[Windows]
    disabled_pipelines: Collection[str]
    machine: str | None
    """As in `ProbeMonitor`."""
    hazards: list[pb.Hazard]

    def run_prediction(
        self, monitor: ProbeMonitor, predict: Callable[[Mapping[str, Predictor]], list[Answer]]
    ) -> ProbedPredictions:
        """Call `predict` with the enabled pipelines, and again if a later probe finds a failure.

        That later probe runs if the first has expired, or if the guard suspects another pipeline.
        If every pipeline is disabled, as for another node's failure, this node's probe decides.
        """
        enabled = {
            name: pipeline
            for name, pipeline in self.bundle.pipelines.items()
            if name not in self.disabled_pipelines
        }
        if not enabled and self.request.guard_mode == pb.InferenceRequest.REPAIR:
            enabled = dict(self.bundle.pipelines)
        if self.request.guard_mode == pb.InferenceRequest.OFF:
            return ProbedPredictions(predict(enabled))
        key = self.request.bundle, self.machine
        previous = monitor.get_outcome(*key, self.hazards)
        predictions = self._predict_under(previous, enabled, predict)
        has_new_suspect = any(
            name not in previous.pipeline_modes
            for prediction in predictions
            for finding in prediction.findings
            for name in finding.pipelines
        )
        outcome = monitor.get_outcome(*key, self.hazards, 0 if has_new_suspect else MAX_PROBE_AGE_S)
        if outcome != previous:
            predictions = self._predict_under(outcome, enabled, predict)
        if outcome.fallback_failed:
            return ProbedPredictions(predictions, node_failed_probe=True, needs_retry=True)
        needs_retry = bool(enabled) and enabled.keys() <= outcome.pipeline_modes.keys()
        probe_id = monitor.get_probe_id(*key, self.hazards)
        return ProbedPredictions(predictions, probe_id, needs_retry=needs_retry)

    def _predict_under(
        self,
        outcome: ProbeOutcome,
        enabled: dict[str, Predictor],
        predict: Callable[[Mapping[str, Predictor]], list[Answer]],
    ) -> list[Answer]:
        if outcome.fallback_failed:
            return self._build_untrusted_predictions(enabled)
        failed = {
            name: FailedPipeline(enabled[name], mode)
            for name, mode in outcome.pipeline_modes.items()
            if name in enabled
        }
        return predict(enabled | failed)

    def _build_untrusted_predictions(self, enabled: Mapping[str, Predictor]) -> list[Answer]:
        """Return `unknown` or, for a policy that only watches, the unguarded classes."""
        if self.request.guard_mode == pb.InferenceRequest.DETECT:
            unguarded = predict_without_guard(self.bundle, self.batches, enabled)
            outputs = [(each.classes, each.probabilities) for each in unguarded]
        else:
            count = len(self.bundle.classes)
            outputs = [
                (np.full(size, UNKNOWN_CLASS), np.full((size, count), 1 / count, np.float32))
                for size in map(len, self.batches)
            ]
        return [
            Answer(
                classes,
                values,
                np.full(len(classes), Status.UNTRUSTED),
                _NODE_FAILURE_NOTE,
                confidence=np.full(len(classes), 1 / len(self.bundle.classes)),
            )
            for classes, values in outputs
        ]
