"""Builds the findings about a chunk's data from its defects and MMSLA's diagnosis."""

from collections.abc import Iterator
from itertools import compress

import numpy as np

from pipelines.arrays import Bools, Floats
from pipelines.bundle import Bundle
from pipelines.formatting import format_count
from pipelines.guard.answer import Finding, Statistic
from pipelines.guard.assessment import HAZARD_FRACTION, Assessment
from pipelines.guard.diagnoser import CAUSES, Diagnosis
from pipelines.guard.formatting import MAX_LISTED_NAMES, format_names
from pipelines.kinds import Kind

_SEVERE_TILT_DEGREES = 20
_SEVERE_COHERENCE_EXCESS = 0.75
_MIN_DEVIANT_WINDOWS = 3


def has_frequent_deviations(assessment: Assessment) -> bool:
    """Return whether more windows deviate or are noisy than a few false alarms would explain."""
    count = np.count_nonzero(
        (assessment.scores.by_window > 1) | assessment.is_noisy | assessment.is_shifted
    )
    minimum = max(HAZARD_FRACTION * len(assessment), min(_MIN_DEVIANT_WINDOWS, len(assessment)))
    return bool(count >= minimum)


def find_defective_channels(assessment: Assessment) -> Bools:
    return np.asarray((assessment.defects.is_lost | assessment.defects.is_interpolated).any(0))


class DataFindings:
    """Defects and a removed shift are always reported. The rest needs frequent deviations."""

    def __init__(
        self, bundle: Bundle, assessment: Assessment, signal: Floats, diagnosis: Diagnosis
    ) -> None:
        self._bundle, self._names = bundle, bundle.channels
        self._assessment, self._signal, self._diagnosis = assessment, signal, diagnosis
        self._is_frequent = has_frequent_deviations(assessment)
        levels = diagnosis.get_levels()[0] * self._is_frequent
        self._levels = dict(zip(CAUSES, levels.tolist(), strict=False))
        if assessment.is_shifted.any():
            self._levels[Kind.SHIFT] = max(self._levels[Kind.SHIFT], 1)

    def build_findings(self, is_defective: Bools) -> list[Finding]:
        """`is_defective` marks the channels with a defect in the chunk's own windows."""
        assessment, levels = self._assessment, self._levels
        intrusions = [*self._iter_attacks()] or [*self._iter_tampering()]
        is_failed = is_defective.copy()
        if levels[Kind.SENSOR_FAILURE]:
            is_suspect = assessment.isolation.is_suspect.any(0)
            is_failed |= self._diagnosis.get_failed_channels()[0] & is_suspect
        for intrusion in intrusions:
            is_failed &= is_defective | ~np.isin(self._names, intrusion.channels)
            levels[Kind.NOISE] *= assessment.is_noisy.mean() > 0.5
            levels[Kind.SHIFT] *= bool(assessment.is_shifted.any())

        findings = []
        is_stuck = assessment.defects.is_stuck.any(0) & is_defective
        if is_frozen := is_stuck.sum() > max(2, len(is_stuck) / 3):
            is_failed &= is_defective & ~is_stuck
        if is_failed.any():
            findings.append(self._build_sensor_failure(is_failed, is_defective))
        if levels[Kind.NOISE]:
            findings.append(self._build_diagnosed(Kind.NOISE, self._describe_noise()))
        if is_frozen:
            evidence = (
                f"{format_names(self._names, is_stuck)} stopped changing together: the machine may "
                "have stopped, or its source may be frozen or repeat its data"
            )
            findings.append(Finding(Kind.SHIFT, 2, 1.0, evidence))
        elif levels[Kind.SHIFT]:
            findings.append(self._build_diagnosed(Kind.SHIFT, self._describe_shift()))
        return findings + intrusions

    def _get_confidence(self, kind: Kind) -> float:
        return round(1 - float(self._diagnosis.levels[0, CAUSES.index(kind), 0]), 3)

    def _build_diagnosed(self, kind: Kind, evidence: str) -> Finding:
        return Finding(kind, int(self._levels[kind]), self._get_confidence(kind), evidence)

    def _build_sensor_failure(self, is_failed: Bools, is_defective: Bools) -> Finding:
        channels = np.flatnonzero(is_failed).tolist()
        clauses = [
            f"{self._names[channel]} {self._describe_failure(channel)}"
            for channel in channels[:MAX_LISTED_NAMES]
        ]
        if (other_count := len(channels) - MAX_LISTED_NAMES) > 0:
            clauses.append(f"{format_count(other_count, 'other channel')} failed too")
        level = 1 + (len(channels) > max(1, round(len(is_failed) / 10)))
        confidence = 1.0 if is_defective.any() else self._get_confidence(Kind.SENSOR_FAILURE)
        names = tuple(compress(self._names, is_failed))
        return Finding(Kind.SENSOR_FAILURE, level, confidence, "; ".join(clauses), names)

    def _describe_failure(self, channel: int) -> str:
        defects = self._assessment.defects
        if spike_count := int(defects.has_spikes[:, channel].sum()):
            return f"has isolated spikes in {format_count(spike_count, 'window')}"
        if gap_count := int((defects.is_missing | defects.has_gap)[:, channel].sum()):
            nan_fraction = np.isnan(defects.windows[:, channel]).mean()
            return (
                f"is missing {nan_fraction:.1%} of its values, "
                f"in {format_count(gap_count, 'window')}"
            )
        if len(stuck := defects.windows[defects.is_stuck[:, channel]]):
            return _describe_stuck_signal(self._bundle.features("raw", stuck)[:, channel])
        deviations = self._assessment.deviations
        if not (is_listed := deviations.channels == channel).any():
            return "is unlike its predicted class (its sensor, or a fault never seen in training)"
        index = deviations.scores[is_listed].argmax()
        statistic = "an SD" if deviations.statistics[is_listed][index] == Statistic.SD else "a mean"
        return (
            f"has {statistic} of {deviations.observed[is_listed][index]:.4g} where "
            f"{deviations.expected[is_listed][index]:.4g} is expected "
            "(its sensor, or a fault never seen in training)"
        )

    def _describe_noise(self) -> str:
        if (variance := self._assessment.scores.noise_variance).any():
            names = format_names(self._names, _select_largest(variance.mean(0)))
            return f"the noise is above its level in the reference, most of all in {names}"
        return "the channels vary more, or less in step, than in the reference"

    def _describe_shift(self) -> str:
        assessment = self._assessment
        window_count = int(np.sum((assessment.scores.by_window > 1) | assessment.is_shifted))
        names = format_names(self._names, _select_largest(assessment.isolation.is_suspect.mean(0)))
        return (
            f"the levels in {format_count(window_count, 'window')} are unlike the reference, "
            f"most of all in {names}"
        )

    def _iter_attacks(self) -> Iterator[Finding]:
        if (is_attacked := self._assessment.is_attacked[-1]).any():
            evidence = (
                f"small changes to {format_names(self._names, is_attacked)} alter the answers, "
                "and differ from window to window"
            )
            strength = self._assessment.is_attacked.any(1).mean()
            yield self._build_intrusion(
                Kind.ADVERSARIAL, is_attacked.sum() > 1, strength, evidence, is_attacked
            )

    def _iter_tampering(self) -> Iterator[Finding]:
        if not (self._is_frequent or self._assessment.is_tampered.any()):
            return
        model, is_masked = self._bundle.reference_model.tampering, self._assessment.is_masked.any(0)
        if tilt := model.measure_tilt(self._assessment.defects.windows, is_masked):
            axes, degrees = tilt
            evidence = (
                f"gravity has turned by {degrees:.0f} degrees in "
                f"{format_names(self._names, axes)}: the sensor was moved"
            )
            yield self._build_intrusion(
                Kind.PHYSICAL, degrees > _SEVERE_TILT_DEGREES, 1, evidence, axes
            )
        elif (excess := model.measure_coherence_excess(self._signal, is_masked)).any():
            evidence = (
                f"{format_names(self._names, excess > 0)} move together as they never did in the "
                "reference: a sensor was moved, a part is loose or added, or the fault is a new one"
            )
            strength = float(excess.max())
            is_severe = strength > _SEVERE_COHERENCE_EXCESS
            yield self._build_intrusion(Kind.PHYSICAL, is_severe, strength, evidence, excess > 0)

    def _build_intrusion(
        self, kind: Kind, is_severe: bool, strength: float, evidence: str, is_affected: Bools
    ) -> Finding:
        names = tuple(compress(self._names, is_affected))
        return Finding(
            kind, 1 + int(is_severe), round(min(float(strength), 1.0), 3), evidence, names
        )


def _describe_stuck_signal(signals: Floats) -> str:
    """`signals` is (windows, steps)."""
    if len(constants := signals[np.ptp(signals, axis=1) == 0, 0]):
        values, counts = np.unique(constants, return_counts=True)
        duration = format_count(int(counts.max()), "window")
        return f"has been constant at {values[counts.argmax()]:.4g} for {duration}"
    last = signals[-1]
    if np.allclose(last, np.linspace(last[0], last[-1], len(last)), 0, 0.01 * np.ptp(last)):
        return f"runs in a straight line from {last[0]:.4g} to {last[-1]:.4g}"
    return "repeats its own readings far more than in the reference"


def _select_largest(values: Floats) -> Bools:
    """Return a mask of the three largest positive `values`."""
    return np.isin(np.arange(len(values)), np.argsort(-values)[:3]) & (values > 0)
