"""Groups inference requests into batches, and predicts one in its guard mode."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fognode.disabled_channels import (
    apply_disabled_channels,
    has_other_hazard,
)
from fognode.wire.tensors import from_tensor
from fognode.wire.v1 import fogward_pb2 as pb
from pipelines.arrays import Predictor, Windows
from pipelines.guard.answer import Answer, Status
from pipelines.guard.guard import Guard, predict_without_guard
from pipelines.kinds import Kind


class InferenceJob(NamedTuple):
    request: pb.InferenceRequest
    windows: Windows
    context: Windows | None = None
    """The stream's earlier windows, as in `Guard.answer`."""


def build_job(request: pb.InferenceRequest, windows: Windows) -> InferenceJob:
    context = from_tensor(request.context) if request.HasField("context") else None
    return InferenceJob(request, windows, context)


def build_own_job(request: pb.InferenceRequest) -> InferenceJob:
    return build_job(request.own_request, from_tensor(request.own_windows))


def predict_jobs(
    guard: Guard,
    jobs: Sequence[InferenceJob],
    enabled: Mapping[str, Predictor],
    disabled_channels: Collection[str] = (),
) -> list[Answer]:
    """Return one prediction per job by the `enabled` pipelines, in their shared guard mode.

    Only the guard can mask a channel, so it repairs in every mode while one is out of service.
    """
    request, batches = jobs[0].request, [job.windows for job in jobs]
    out_of_service = [n for n in request.out_of_service_channels if n in guard.bundle.channels]
    if request.guard_mode == pb.InferenceRequest.OFF and not out_of_service:
        return predict_without_guard(guard.bundle, batches, enabled)
    contexts = [job.context for job in jobs]
    predictions = guard.answer(
        batches,
        enabled,
        thorough=request.include_features,
        context=contexts,
        disabled_channels=out_of_service,
    )
    if disabled_channels:
        predictions = apply_disabled_channels(
            guard, enabled, batches, contexts, predictions, disabled_channels, out_of_service
        )
    if request.guard_mode == pb.InferenceRequest.DETECT and not out_of_service:
        unguarded = predictions  # The guard changes nothing in a window that is `ok`.
        if any(prediction.status.any() for prediction in predictions):
            unguarded = predict_without_guard(guard.bundle, batches, enabled)
        return [
            guarded
            if disabled_channels and not has_other_hazard(guarded, disabled_channels)
            else _build_detect_only_prediction(each, guarded)
            for each, guarded in zip(unguarded, predictions, strict=True)
        ]
    return predictions


def group_batchable_jobs(jobs: Sequence[InferenceJob]) -> list[list[InferenceJob]]:
    """Group `jobs` that have the same machine, bundle and options, and so can run as one batch."""
    groups = defaultdict(list)
    for job in jobs:
        groups[_get_batch_key(job.request)].append(job)
    return list(groups.values())


def _get_batch_key(request: pb.InferenceRequest) -> tuple[object, ...]:
    return (
        request.machine,
        request.bundle,
        request.guard_mode,
        request.include_features,
        request.standby,
        request.drill_only,
        request.in_drill,
        request.HasField("own_request") and _get_batch_key(request.own_request),
        tuple(request.disabled_channels),
        tuple(request.out_of_service_channels),
        *request.disabled_pipelines[:],
    )


def _build_detect_only_prediction(unguarded: Answer, guarded: Answer) -> Answer:
    """Return the classes of `unguarded` with the findings of `guarded`.

    Nothing is repaired, so any finding other than imbalance makes the status untrusted.
    """
    harmful_kinds = [
        finding.kind for finding in guarded.findings if finding.kind is not Kind.IMBALANCE
    ]
    assert guarded.confidence is not None
    other_class_count = max(unguarded.probabilities.shape[1] - 1, 1)
    return replace(
        guarded,
        confidence=np.where(
            unguarded.classes == guarded.probabilities.argmax(1),
            guarded.confidence,
            (1 - guarded.confidence) / other_class_count,
        ),
        classes=unguarded.classes,
        probabilities=unguarded.probabilities,
        status=np.full_like(unguarded.status, Status.UNTRUSTED if harmful_kinds else Status.OK),
        note=f"{' and '.join(harmful_kinds)} found, and not repaired" if harmful_kinds else "",
    )
