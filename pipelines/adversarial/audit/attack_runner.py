"""Runs the single-channel, batch-wide and multi-channel attacks on a sample of windows."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pipelines.adversarial.audit.aggregation import AttackAggregator
from pipelines.adversarial.audit.dataset import AttackDataset
from pipelines.adversarial.audit.results import AuditResult
from pipelines.adversarial.audit.target import AttackTarget
from pipelines.adversarial.multi_channel_attack import rank_channels_by_margin, run_greedy_attack
from pipelines.adversarial.single_channel_attack import (
    GridSearchAttack,
    Perturbations,
    build_wrong_class_mask,
)
from pipelines.adversarial.waveform_threat import WaveformThreat
from pipelines.arrays import UNKNOWN_CLASS, Floats, Ints, Windows
from pipelines.bundle import Bundle
from pipelines.formatting import format_count
from pipelines.training.augmentation import sample_balanced_rows

SIZE_FACTORS = tuple(n / 32 for n in (1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 28, 32, 64, 128, 256))
"""Multiples of `strength_sd`. The grid is dense, because success is not monotonic in size."""
MIN_WINDOWS, MAX_DEFAULT_WINDOWS = 40, 200
_MAX_EXHAUSTIVE_CHANNELS, _PRESELECTED_CHANNEL_COUNT = 64, 24
_MAX_GRID_VALUES = 500_000_000
_BISECTION_STEPS = 4
_GREEDY_ROUND_COUNT = 6

ProgressCallback = Callable[[str, float], None]


@dataclass(frozen=True)
class AuditSettings:
    strength_sd: float
    batch_size: int
    window_count: int | None
    """The number of windows to attack. None derives it from a fixed compute budget."""
    seed: int


def run_attacks(
    bundle: Bundle,
    attack_dataset: AttackDataset,
    rows: Ints,
    sd: Floats,
    settings: AuditSettings,
    progress: ProgressCallback,
) -> AuditResult:
    """Attack a class-balanced sample of the correctly classified windows among `rows`.

    `sd` is each channel's standard deviation, the unit of perturbation sizes.
    """
    rng, strength_sd = np.random.default_rng(settings.seed), settings.strength_sd
    target = AttackTarget(bundle, attack_dataset.data, settings.batch_size)
    threat = WaveformThreat(sd, bundle.steps)
    progress("Predicting on clean data", 0)
    clean_predictions = target.predict_clean_windows(rows)
    true_classes = clean_predictions if attack_dataset.y is None else attack_dataset.y[rows]
    if target.is_one_class and attack_dataset.y is not None:
        true_classes = np.where(true_classes == UNKNOWN_CLASS, 1, true_classes)
    is_correct = (clean_predictions == true_classes) & (clean_predictions != UNKNOWN_CLASS)

    needs_preselection = len(bundle.channels) > _MAX_EXHAUSTIVE_CHANNELS
    searched_count = _PRESELECTED_CHANNEL_COUNT if needs_preselection else len(bundle.channels)
    values_per_channel = len(threat.directions) * len(SIZE_FACTORS) * attack_dataset.data.x[0].size
    default_count = np.clip(
        _MAX_GRID_VALUES // (searched_count * values_per_channel), MIN_WINDOWS, MAX_DEFAULT_WINDOWS
    )
    sample_indices = sample_balanced_rows(
        true_classes[is_correct], settings.window_count or int(default_count), rng
    )
    rows, y = rows[is_correct][sample_indices], true_classes[is_correct][sample_indices]
    x, notes = attack_dataset.data.x[rows], []
    channels: Ints = np.arange(len(bundle.channels))
    if needs_preselection and len(x):
        progress("Selecting sensors", 0.02)
        ranking_indices = sample_balanced_rows(
            y, max(_MAX_GRID_VALUES // (len(channels) * values_per_channel), 4), rng
        )
        channels = rank_channels_by_margin(
            target, threat, x[ranking_indices], y[ranking_indices], strength_sd, searched_count
        )
        notes.append(
            f"Of the {len(bundle.channels):,} sensors, only the {searched_count} with the "
            f"largest effect on {format_count(len(ranking_indices), 'window')} were searched."
        )

    def predict_window(perturbations: Perturbations) -> Ints:
        return target.predict_perturbed_window(
            rows[perturbations.window],
            perturbations.apply_to_windows(threat, x),
            y[perturbations.window],
        )

    def predict_batch(perturbations: Perturbations) -> Ints:
        dataset_perturbations = replace(perturbations, window=rows[perturbations.window])
        return target.predict_perturbed_batch(
            dataset_perturbations, y[perturbations.window], threat
        )

    def report_grid_progress(fraction: float) -> None:
        progress("Searching each perturbation on each sensor", 0.05 + 0.6 * fraction)

    grid = GridSearchAttack.run_grid(
        target,
        threat,
        x,
        [strength_sd * size for size in SIZE_FACTORS],
        channels,
        report_grid_progress,
    )
    progress("Bisecting, and replaying through the guard", 0.65)
    wrong_class_mask = build_wrong_class_mask(y, len(target.classes))
    minimal = grid.find_minimal_perturbations(wrong_class_mask, predict_window, _BISECTION_STEPS)
    unguarded = grid.find_minimal_perturbations(wrong_class_mask)
    healthy_class_mask = wrong_class_mask & (np.arange(len(target.classes)) == target.healthy)
    fault_hiding = grid.limit_size(strength_sd).find_minimal_perturbations(
        healthy_class_mask, predict_window, _BISECTION_STEPS
    )
    minimal = minimal.merge_smaller_perturbations(fault_hiding)
    success_mask, hidden_fault_mask = minimal.size <= strength_sd, fault_hiding.size <= strength_sd
    progress("Perturbing whole batches", 0.8)
    batch_wide_mask = np.isfinite(
        grid.limit_size(strength_sd)
        .find_minimal_perturbations(wrong_class_mask, predict_batch, _BISECTION_STEPS)
        .size
    )

    progress("Perturbing all sensors at once", 0.85)
    multi_channel_success = np.array(success_mask.any(1))
    if len(remaining := np.flatnonzero(~multi_channel_success)):

        def predict_remaining_windows(indices: Ints, perturbed: Windows) -> Ints:
            return target.predict_perturbed_window(
                rows[remaining[indices]], perturbed, y[remaining[indices]]
            )

        _, multi_channel_success[remaining] = run_greedy_attack(
            target,
            threat,
            x[remaining],
            y[remaining],
            channels,
            strength_sd,
            sd,
            predict_remaining_windows,
            _GREEDY_ROUND_COUNT,
        )

    unguarded_success = np.any(success_mask | (unguarded.size <= strength_sd), axis=1)
    aggregator = AttackAggregator(
        target, threat, rows, y, strength_sd, minimal, batch_wide_mask, hidden_fault_mask
    )
    return aggregator.build_result(
        channels,
        strength_sd * SIZE_FACTORS[-1],
        (true_classes, clean_predictions),
        multi_channel_success,
        unguarded_success,
        notes,
    )
