"""Compares guarded with unguarded classification under noise and under one failed channel.

The failure generators are separate from the hazards that the guard is calibrated on.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from experiments.campaign.scoring.policy_metrics import find_silent_errors
from experiments.evaluation.guard.consistency import measure_batch_agreement
from experiments.evaluation.measurements import Measurement
from experiments.evaluation.workspace import Workspace, predict_windows
from pipelines.arrays import Bools, Floats
from pipelines.guard.answer import Status
from pipelines.hazards.data_hazards import NoiseHazard
from pipelines.metrics import compute_macro_f1

type ChannelFailure = Callable[[Floats, float, np.random.Generator], Floats]
"""Maps one channel's readings, (windows, steps), and its reference SD to the failed readings."""

_SNRS_DB = range(5, 45, 5)
_MAX_F1_LOSS = 0.02
_MAX_NONCRITICAL_LOSS = 0.05
"""A channel is critical if the model card gives both of its macro-F1 losses as above this."""


def _draw_runs(signal: Floats, fraction: float, rng: np.random.Generator) -> Bools:
    """Return a mask of about `fraction` of `signal`, in runs of a tenth of a window."""
    run_length = max(signal.shape[1] // 10, 1)
    run_ids = np.arange(signal.size).reshape(signal.shape) // run_length
    return np.asarray((rng.random(run_ids.max() + 1) < fraction)[run_ids])


def _add_bursts(signal: Floats, sd: float, rng: np.random.Generator) -> Floats:
    return np.asarray(signal + _draw_runs(signal, 0.2, rng) * rng.normal(0, 6 * sd, signal.shape))


def _hold_value(signal: Floats, sd: float, rng: np.random.Generator) -> Floats:
    """Hold one reading through each run of 25 windows."""
    first_indices = np.arange(len(signal)) // 25 * 25
    return np.broadcast_to(signal[first_indices, :1], signal.shape)


CHANNEL_FAILURES: Mapping[str, ChannelFailure] = {
    "Dead": lambda signal, sd, rng: np.zeros_like(signal),
    "Held": _hold_value,
    "Gain 0.5": lambda signal, sd, rng: signal * 0.5,
    "Gain 2": lambda signal, sd, rng: signal * 2,
    "Bursts": _add_bursts,
    "Gaps": lambda signal, sd, rng: np.where(_draw_runs(signal, 0.3, rng), np.nan, signal),
}


def evaluate_noise(name: str, workspace: Workspace) -> list[Measurement]:
    """Add white noise to every channel. The baseline is the same bundle without its guard."""
    guard, test, y = workspace.prepare_labelled_case(name)
    sd, rng = guard.bundle.reference.compute_channel_statistics()[0], np.random.default_rng(1)
    noisy_tests = {
        f"{snr_db} dB": replace(test, x=NoiseHazard.from_snr(snr_db, sd)(test.x, rng))
        for snr_db in _SNRS_DB
    }
    measurements = []
    for level, noisy_test in (noisy_tests | {"no noise": test}).items():
        unguarded_f1 = compute_macro_f1(y, guard.bundle.bare(noisy_test.x).argmax(1))
        guarded_f1 = compute_macro_f1(y, predict_windows(guard, noisy_test).classes)
        target_f1 = round(unguarded_f1 - _MAX_F1_LOSS, 3)
        measurements.append(
            Measurement(f"Macro-F1, {level}", guarded_f1, len(y), (">=", target_f1), unguarded_f1)
        )
    return [
        *measurements,
        measure_batch_agreement(guard, test),
        measure_batch_agreement(guard, noisy_tests["20 dB"], "20 dB"),
    ]


def evaluate_channel_failures(name: str, workspace: Workspace) -> list[Measurement]:
    """Fail each channel in turn, and report the worst channel for each kind of failure.

    A silent error counts against the target only in a window that leaves the reference: its
    readings are missing, constant, or outside the range of the bundle's reference windows.
    """
    guard, test, y = workspace.prepare_labelled_case(name)
    bundle, rng = guard.bundle, np.random.default_rng(2)
    sd = bundle.reference.compute_channel_statistics()[0]
    low, high = np.nanmin(bundle.reference.x, (0, 2)), np.nanmax(bundle.reference.x, (0, 2))
    is_critical = np.minimum(bundle.channel_cost, bundle.channel_reliance) > _MAX_NONCRITICAL_LOSS
    clean_classes = predict_windows(guard, test).classes
    is_correct = clean_classes == y
    measurements = []
    for failure, apply_failure in CHANNEL_FAILURES.items():
        silent_errors, all_silent_errors, coverages = [], [], []
        for channel, channel_name in enumerate(bundle.channels):
            x = test.x.copy()
            x[:, channel] = signal = apply_failure(x[:, channel], sd[channel], rng)
            answer = predict_windows(guard, replace(test, x=x))
            is_inside = ((signal >= low[channel]) & (signal <= high[channel])).all(1)
            leaves_reference = ~is_inside | (np.ptp(signal, axis=1) == 0)
            is_silent = find_silent_errors(y, clean_classes, answer.classes, answer.status)
            is_unguarded_error = bundle.bare(x).argmax(1) != y
            silent_errors.append(
                replace(
                    Measurement.from_mask(
                        f"{failure}: silent errors",
                        (is_silent & leaves_reference)[is_correct],
                        ("<=", 0.01),
                        channel_name,
                    ),
                    baseline=float((is_unguarded_error & leaves_reference)[is_correct].mean()),
                )
            )
            all_silent_errors.append(
                Measurement.from_mask(
                    f"{failure}: silent errors, inside the reference too",
                    is_silent[is_correct],
                    detail=channel_name,
                )
            )
            if failure in ("Dead", "Held") and not is_critical[channel]:
                coverages.append(
                    Measurement.from_mask(
                        f"{failure}: coverage",
                        answer.status != Status.UNTRUSTED,
                        (">", 0.95),
                        channel_name,
                    )
                )
        worst, worst_overall = (
            max(each, key=_get_value) for each in (silent_errors, all_silent_errors)
        )
        measurements.append(worst)
        if worst_overall.value > worst.value:
            measurements.append(worst_overall)
        if coverages:
            measurements.append(min(coverages, key=_get_value))
    return measurements


def _get_value(measurement: Measurement) -> float:
    return measurement.value
