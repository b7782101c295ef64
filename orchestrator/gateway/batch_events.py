"""Builds the diagnoser's event for one batch from a node's prediction."""

from fognode.serde import finding_from_proto
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.events import BatchChecked


def build_batch_event(
    at: float, node: str, machine: str, standby: bool, prediction: pb.Prediction
) -> BatchChecked:
    findings = tuple(map(finding_from_proto, prediction.findings[:]))
    return BatchChecked(
        at,
        node,
        machine,
        standby,
        findings,
        tuple(prediction.maskable_channels) if findings else (),
        _compute_majority_fraction(prediction.classes),
    )


def _compute_majority_fraction(classes: bytes) -> float:
    """`classes` is little-endian int16. The low bytes tell a few classes apart, at little cost."""
    low_bytes = classes[::2]
    return max(map(low_bytes.count, set(low_bytes))) / len(low_bytes) if low_bytes else 1.0
