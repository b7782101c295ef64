"""Compares a candidate bundle with the active one, on the machine's stored windows."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fognode.window_store import StoredWindows
from pipelines.arrays import Bools
from pipelines.bundle import Bundle, BundleManifest
from pipelines.data.name_matching import find_name_index
from pipelines.guard.answer import Status
from pipelines.guard.guard import Guard
from pipelines.metrics import compute_macro_f1

MIN_WINDOWS = 20
MAX_WINDOWS = 4000
"""The comparison uses this many of the latest labelled windows, and as many unlabelled."""
F1_TOLERANCE = 0.02
TRUST_TOLERANCE = 0.1
MIN_AGREEMENT = 0.9


@dataclass(frozen=True)
class BundleComparison:
    passed: bool
    summary: str


def compare_bundles(
    active_bundle: Bundle, candidate_bundle: Bundle, stored_windows: StoredWindows | None
) -> BundleComparison:
    """Return whether `candidate_bundle` may replace `active_bundle`, with the evidence.

    A candidate that changes which classes raise an alarm fails, even if its predictions agree.
    A difference in macro-F1 above `F1_TOLERANCE` on labelled windows decides. Otherwise the
    candidate must trust, and agree on, nearly all the windows that the active bundle trusts.
    """
    if (active_bundle.channels, active_bundle.steps) != (
        candidate_bundle.channels,
        candidate_bundle.steps,
    ):
        return BundleComparison(
            False, "its channels or window length differ from those of the active bundle"
        )
    if change := _describe_alarm_change(active_bundle.manifest, candidate_bundle.manifest):
        return BundleComparison(False, change)
    if stored_windows is None or (stored_windows.channels, stored_windows.x.shape[2]) != (
        active_bundle.channels,
        active_bundle.steps,
    ):
        return BundleComparison(True, "no windows are stored, so it was not compared")
    is_labelled = stored_windows.labels != ""
    is_selected = _select_latest(is_labelled) | _select_latest(~is_labelled)
    true_labels, is_labelled = stored_windows.labels[is_selected], is_labelled[is_selected]
    (active_labels, active_trusted), (candidate_labels, candidate_trusted) = (
        _predict_labels(bundle, stored_windows, is_selected)
        for bundle in (active_bundle, candidate_bundle)
    )
    checks: list[tuple[bool, str]] = []
    if (window_count := is_labelled.sum()) >= MIN_WINDOWS:
        active_f1, candidate_f1 = (
            compute_macro_f1(true_labels[is_labelled], labels[is_labelled])
            for labels in (active_labels, candidate_labels)
        )
        description = (
            f"on {window_count:,} labelled windows its F1 is {candidate_f1:.3f}, "
            f"against {active_f1:.3f}"
        )
        if abs(candidate_f1 - active_f1) > F1_TOLERANCE:
            return BundleComparison(candidate_f1 > active_f1, description)
        checks.append((True, description))
    if (window_count := active_trusted.sum()) >= MIN_WINDOWS:
        both_trusted = active_trusted & candidate_trusted
        trusted_fraction, agreement = (
            float(both_trusted.sum() / window_count),
            _compute_fraction((active_labels == candidate_labels)[both_trusted]),
        )
        description = (
            f"of {window_count:,} windows that the active bundle trusts, "
            f"it trusts {trusted_fraction:.0%}"
        )
        checks.append((trusted_fraction >= 1 - TRUST_TOLERANCE, description))
        checks.append((agreement >= MIN_AGREEMENT, f"it gives {agreement:.0%} the same class"))
    # Faults are rare, so a candidate that misses all of them would still agree on most windows.
    is_fault = (
        active_trusted & (active_labels != active_bundle.manifest.healthy_class) & ~is_labelled
    )
    if active_bundle.healthy is not None and (window_count := is_fault.sum()) >= MIN_WINDOWS:
        missed_fraction = _compute_fraction(
            (candidate_trusted & (candidate_labels == candidate_bundle.manifest.healthy_class))[
                is_fault
            ]
        )
        description = (
            f"it classifies {missed_fraction:.0%} of {window_count:,} faulty windows as healthy"
        )
        checks.append((missed_fraction <= 1 - MIN_AGREEMENT, description))
    descriptions = [description for _, description in checks] or [
        "too few windows are stored, so it was not compared"
    ]
    return BundleComparison(all(passed for passed, _ in checks), "; ".join(descriptions))


def _describe_alarm_change(active: BundleManifest, candidate: BundleManifest) -> str | None:
    """Return how `candidate` removes the healthy class of `active`, or swaps it with a fault."""
    if active.healthy_class is None:
        return None
    if candidate.healthy_class is None:
        return (
            f"it has no healthy class, where the active bundle has {active.healthy_class!r}, so no "
            "known fault would raise an alarm. Train it with --healthy"
        )
    if find_name_index(candidate.healthy_class, active.classes) not in (None, active.healthy):
        return (
            f"its healthy class {candidate.healthy_class!r} is a fault in the active bundle, and "
            "would no longer raise an alarm"
        )
    if find_name_index(active.healthy_class, candidate.classes) not in (None, candidate.healthy):
        return (
            f"its healthy class is {candidate.healthy_class!r}, so the active bundle's healthy "
            f"class {active.healthy_class!r} would raise an alarm"
        )
    return None


def _select_latest(mask: Bools) -> Bools:
    return mask & (mask[::-1].cumsum()[::-1] <= MAX_WINDOWS)


def _predict_labels(
    bundle: Bundle, stored_windows: StoredWindows, mask: Bools
) -> tuple[NDArray[np.str_], Bools]:
    """Return the predicted class name of each window in `mask`, and whether it is trusted.

    The windows are batched by their original task, because the guard diagnoses whole batches.
    """
    task_ids = stored_windows.task_ids[mask]
    batches = np.split(stored_windows.x[mask], np.flatnonzero(task_ids[1:] != task_ids[:-1]) + 1)
    predictions = Guard(bundle).answer(batches)
    classes = np.concatenate([prediction.classes for prediction in predictions])
    status = np.concatenate([prediction.status for prediction in predictions])
    class_names = np.array([*bundle.classes, "unknown"])
    return class_names[classes], (status != Status.UNTRUSTED) & (classes >= 0)


def _compute_fraction(mask: Bools) -> float:
    return float(mask.mean()) if len(mask) else 0.0
