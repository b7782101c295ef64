"""Builds the diagnosis event for a task's late labels."""

from collections.abc import Sequence
from dataclasses import astuple

import numpy as np

from fognode.wire.result import Result
from fognode.wire.tensors import from_tensor
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.events import LabelsReceived
from orchestrator.serving.bundle_archive import BundleMetadata
from pipelines.guard.evidence import Evidence, compute_performance


def build_label_event(
    now: float,
    machine: str,
    message: pb.Result,
    labels: Sequence[str],
    bundle: BundleMetadata | None,
) -> LabelsReceived:
    """Compare the trusted predictions of `message` with `labels`. `bundle` is the active one."""
    result, classes = Result.from_proto(message), message.class_names[:]
    windows = zip(result.labels, labels, result.window_status, strict=True)
    pairs = [
        (predicted, label)
        for predicted, label, status in windows
        if status in ("ok", "repaired") and predicted != "unknown"
    ]
    correct = tuple(predicted == label for predicted, label in pairs)
    new_classes = tuple("" if label in (*classes, "unknown") else label for _, label in pairs)
    if not (pairs and bundle):
        return LabelsReceived(now, result.node, machine, correct, new_classes)
    indices = {name: index for index, name in enumerate(classes)}
    predicted, true = np.array([[indices.get(name, -1) for name in pair] for pair in pairs]).T
    performance = compute_performance(
        predicted[None], true, indices.get(bundle.healthy_class or "", 0)
    )
    evidence = None
    if message.prediction.HasField("diagnoser_inputs"):
        flat_evidence = from_tensor(message.prediction.diagnoser_inputs)
        if Evidence.matches_flat(flat_evidence, len(bundle.channels)):
            evidence = astuple(Evidence.from_flat(flat_evidence, len(bundle.channels)))
    return LabelsReceived(
        now, result.node, machine, correct, new_classes, performance[None], evidence
    )
