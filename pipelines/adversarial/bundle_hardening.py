"""Implements `fogward harden`: retrains a bundle, and adopts it only if it is more robust."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.stats import fisher_exact

from pipelines.adversarial.audit.attack_runner import (
    MIN_WINDOWS,
    AuditSettings,
    ProgressCallback,
    run_attacks,
)
from pipelines.adversarial.audit.bundle_audit import has_imported_model, list_caveats
from pipelines.adversarial.audit.dataset import AttackDataset
from pipelines.adversarial.audit.results import (
    AuditResult,
    HardeningResult,
    HardeningVerdict,
    Proportion,
)
from pipelines.adversarial.retraining import write_hardened_bundle
from pipelines.arrays import Bools
from pipelines.bundle import Bundle
from pipelines.data.dataset import Dataset
from pipelines.data.name_matching import format_list
from pipelines.data.splitting import assign_stratified_group_folds
from pipelines.errors import InputError, Setting
from pipelines.formatting import format_count
from pipelines.training.bundle_writer import copy_bundle

_HOLDOUT_FRACTION = 0.3
_SMALL_HOLDOUT_WINDOWS = 200
_SIGNIFICANCE_LEVEL = 0.05


def harden_bundle(
    bundle: Bundle,
    data: Dataset,
    output_directory: Path,
    settings: AuditSettings,
    max_accuracy_loss: float,
    force: bool,
    progress: ProgressCallback,
) -> HardeningResult:
    """Write the hardened bundle, or a copy of `bundle`, to the empty `output_directory`.

    `max_accuracy_loss` is the fraction of clean accuracy that hardening may lose. `force` adopts
    the hardened pipelines regardless of the verdict.
    """
    if len(bundle.classes) == 1:
        raise InputError(
            f"{bundle.directory} has one class, so it has no classifier to harden. Label some "
            "faults, and run `fogward train`."
        )
    if data.y is None:
        raise InputError(
            t"{data.source} has no labels, and hardening requires them. Give {Setting('label')}."
        )
    attack_dataset = AttackDataset.from_dataset(bundle, data)
    held_out, notes = _select_holdout(attack_dataset, np.random.default_rng(settings.seed))
    training_mask = attack_dataset.usable & ~held_out
    _require_every_class(bundle, attack_dataset, training_mask)
    rows, sd = np.flatnonzero(held_out), bundle.reference.compute_channel_statistics()[0]

    def scale_progress(start: float, end: float, prefix: str = "") -> ProgressCallback:
        return lambda stage, fraction: progress(prefix + stage, start + fraction * (end - start))

    before = run_attacks(
        bundle, attack_dataset, rows, sd, settings, scale_progress(0, 0.25, "Before: ")
    )
    write_hardened_bundle(
        output_directory,
        bundle,
        attack_dataset,
        training_mask,
        sd,
        settings,
        scale_progress(0.25, 0.8),
    )
    after = run_attacks(
        Bundle.open(output_directory),
        attack_dataset,
        rows,
        sd,
        settings,
        scale_progress(0.8, 1, "After: "),
    )

    verdict = evaluate_hardening(before, after, max_accuracy_loss)
    adopted = force or verdict in (HardeningVerdict.HELPED, HardeningVerdict.UNPROVEN)
    if not adopted:
        shutil.rmtree(output_directory)
        copy_bundle(bundle.directory, output_directory)
    notes += [*list_caveats(bundle, attack_dataset), *after.notes]
    pipeline_names = list(Bundle.open(output_directory).pipelines)
    before, after = replace(before, notes=[]), replace(after, notes=[])
    return HardeningResult(
        verdict, adopted, max_accuracy_loss, pipeline_names, before, after, notes
    )


def _select_holdout(
    attack_dataset: AttackDataset, rng: np.random.Generator
) -> tuple[Bools, list[str]]:
    """Return a mask of windows that neither bundle is fitted on, and notes on its selection."""
    data, held_out = attack_dataset.data, attack_dataset.unseen.copy()
    if data.held_out is not None and (held_out & data.held_out).any():
        held_out &= data.held_out
        description = "the publisher's test split"
    elif (held_out != attack_dataset.usable).any():
        description = "the bundle's own holdout set, because DATA contains its training windows"
    elif held_out.sum() * _HOLDOUT_FRACTION < MIN_WINDOWS:
        description = "all of DATA, which is too small to split for training"
    else:
        held_out[held_out] = (
            assign_stratified_group_folds(
                data.take(held_out), [1 - _HOLDOUT_FRACTION, _HOLDOUT_FRACTION], rng
            )
            == 1
        )
        description = "whole groups or time blocks of DATA; the remainder was used for training"
    count = int(held_out.sum())
    if count < MIN_WINDOWS // 2:
        raise InputError(
            f"{data.source} has {format_count(count, 'window')} that the bundle is known not to "
            f"have been trained on, and evaluation requires at least {MIN_WINDOWS // 2}. Provide "
            "labelled data that was not used in training."
        )
    notes = [f"Held out: {format_count(count, 'window')}, {description}."]
    if count < _SMALL_HOLDOUT_WINDOWS:
        notes.append(
            f"Each window is {100 / count:.1f} percentage points of accuracy. For a more reliable "
            "verdict, provide more data that was not used in training."
        )
    return held_out, notes


def _require_every_class(
    bundle: Bundle, attack_dataset: AttackDataset, training_mask: Bools
) -> None:
    """Raise `InputError` if an imported model has a class without any training window."""
    assert attack_dataset.y is not None
    training_labels = {*bundle.reference.y.tolist(), *attack_dataset.y[training_mask].tolist()}
    missing_classes = [
        name for label, name in enumerate(bundle.classes) if label not in training_labels
    ]
    if missing_classes and has_imported_model(bundle):
        raise InputError(
            f"{attack_dataset.data.source} has no training window of "
            f"{format_list(missing_classes)}, and neither has the bundle. Networks that never "
            "predict that class would outvote the imported model. Provide labelled data with every "
            "class."
        )


def evaluate_hardening(
    before: AuditResult, after: AuditResult, max_accuracy_loss: float
) -> HardeningVerdict:
    """Return the verdict on the audits `before` and `after` hardening.

    `max_accuracy_loss` limits the missed-fault rate too, so that fewer false alarms cannot offset
    missed faults. A single-sensor gain is rejected if all-sensor attacks succeed significantly more
    often.
    """
    added_errors = before.clean_accuracy.count - after.clean_accuracy.count
    added_missed_faults = after.missed_faults.count - before.missed_faults.count
    if (
        added_errors > max_accuracy_loss * before.clean_accuracy.total
        or added_missed_faults > max_accuracy_loss * before.missed_faults.total
    ):
        return HardeningVerdict.TOO_COSTLY
    if (after.success.value or 0) >= (before.success.value or 0) or _is_significantly_lower(
        before.all_sensors, after.all_sensors
    ):
        return HardeningVerdict.NO_GAIN
    return (
        HardeningVerdict.HELPED
        if _is_significantly_lower(after.success, before.success)
        else HardeningVerdict.UNPROVEN
    )


def _is_significantly_lower(proportion: Proportion, baseline: Proportion) -> bool:
    contingency_table = [
        [sample.count, sample.total - sample.count] for sample in (proportion, baseline)
    ]
    return bool(fisher_exact(contingency_table, "less").pvalue < _SIGNIFICANCE_LEVEL)
