"""Implements `fogward attack`: selects the windows to attack, and lists the caveats."""

from dataclasses import replace

import numpy as np

from pipelines.adversarial.audit.attack_runner import (
    MIN_WINDOWS,
    AuditSettings,
    ProgressCallback,
    run_attacks,
)
from pipelines.adversarial.audit.dataset import AttackDataset
from pipelines.adversarial.audit.results import AuditResult
from pipelines.bundle import Bundle
from pipelines.data.dataset import Dataset
from pipelines.errors import InputError
from pipelines.formatting import format_count


def audit_bundle(
    bundle: Bundle, data: Dataset, settings: AuditSettings, progress: ProgressCallback
) -> AuditResult:
    """Attack `bundle` on the windows of `data` that it was not trained on.

    A model is most confident on its training windows, so those are included only if there are fewer
    than `MIN_WINDOWS` others.
    """
    attack_dataset, notes = AttackDataset.from_dataset(bundle, data), []
    eligible_mask = attack_dataset.unseen
    if (eligible_mask != attack_dataset.usable).any():
        if eligible_mask.sum() >= MIN_WINDOWS:
            notes.append(
                "DATA contains the bundle's training windows, so the sample was drawn only from "
                f"the {eligible_mask.sum():,} that are known to be held out."
            )
        else:
            eligible_mask = attack_dataset.usable
            notes.append(
                "DATA contains the bundle's training windows and too few others, so the results "
                "are optimistic. Repeat the attack with other data."
            )
    rows, sd = np.flatnonzero(eligible_mask), bundle.reference.compute_channel_statistics()[0]
    result = run_attacks(bundle, attack_dataset, rows, sd, settings, progress)
    if not result.success.total:
        raise InputError(
            "the bundle has no correct, unflagged prediction for the "
            f"{format_count(len(rows), 'clean window')} of {data.source}, so there is nothing to "
            "attack. Run `fogward check` to look for the cause."
        )
    return replace(result, notes=[*notes, *list_caveats(bundle, attack_dataset), *result.notes])


def has_imported_model(bundle: Bundle) -> bool:
    return any(entry.feature_set == "raw" for entry in bundle.manifest.pipelines)


def list_caveats(bundle: Bundle, attack_dataset: AttackDataset) -> list[str]:
    notes = []
    if attack_dataset.y is None:
        notes.append("DATA has no labels, so the clean predictions are used as ground truth.")
    if excluded_count := int(np.sum(~attack_dataset.usable)):
        notes.append(
            f"Excluded: {format_count(excluded_count, 'window')} with no reading, or of a class "
            "that the bundle lacks."
        )
    if len(bundle.classes) == 1:
        notes.append(
            "The bundle has one class, so “unknown” is its alarm. Both a false alarm and a "
            "suppressed alarm count as a successful attack."
        )
    if has_imported_model(bundle):
        notes.append("If the imported model was trained on DATA, these results are optimistic.")
    return notes
