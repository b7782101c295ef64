"""Aggregates attack outcomes into an `AuditResult`: overall, by sensor and by class."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipelines.adversarial.audit.results import (
    AuditResult,
    ClassVulnerability,
    Perturbation,
    Proportion,
    SensorVulnerability,
)
from pipelines.adversarial.audit.target import AttackTarget
from pipelines.adversarial.single_channel_attack import MinimalPerturbations
from pipelines.adversarial.waveform_threat import WaveformThreat
from pipelines.arrays import UNKNOWN_CLASS, Bools, Ints

_CURVE_POINTS = 49


@dataclass(frozen=True)
class AttackAggregator:
    target: AttackTarget
    threat: WaveformThreat
    rows: Ints
    y: Ints
    strength_sd: float
    minimal_perturbations: MinimalPerturbations
    batch_wide_success_mask: Bools
    """Shape (windows, channels), like `hidden_fault_mask`."""
    hidden_fault_mask: Bools

    @property
    def success_mask(self) -> Bools:
        return self.minimal_perturbations.size <= self.strength_sd

    @property
    def fault_mask(self) -> Bools:
        return self.target.is_faulty(self.y)

    def build_result(
        self,
        channels: Ints,
        limit_sd: float,
        clean_outcomes: tuple[Ints, Ints],
        multi_channel_success: Bools,
        unguarded_success: Bools,
        notes: list[str],
    ) -> AuditResult:
        """Return the audit result for the searched `channels`.

        `clean_outcomes` is the true and predicted classes of all eligible windows.
        `multi_channel_success` and `unguarded_success` mark the attacked windows that are
        misclassified when all sensors are perturbed, and when the checks are disabled.
        """
        true_classes, predicted_classes = clean_outcomes
        min_sizes = self.minimal_perturbations.size.min(1)
        sizes = (
            (limit_sd * 2 ** np.linspace(-8, 0, _CURVE_POINTS)).tolist() if len(min_sizes) else []
        )
        return AuditResult(
            strength_sd=self.strength_sd,
            limit_sd=limit_sd,
            clean_accuracy=Proportion.from_mask(
                (predicted_classes == true_classes) & (predicted_classes != UNKNOWN_CLASS)
            ),
            missed_faults=Proportion.from_mask(
                predicted_classes[self.target.is_faulty(true_classes)] == self.target.healthy
            ),
            success=Proportion.from_mask(min_sizes <= self.strength_sd),
            batch_wide_success=Proportion.from_mask(np.any(self.batch_wide_success_mask, axis=1)),
            hides_fault=Proportion.from_mask(
                np.any(self.hidden_fault_mask[self.fault_mask], axis=1)
            ),
            all_sensors=Proportion.from_mask(multi_channel_success),
            unguarded=Proportion.from_mask(unguarded_success),
            success_at_limit=Proportion.from_mask(np.isfinite(min_sizes)),
            curve=[(size, float(np.mean(min_sizes <= size))) for size in sizes],
            sensors=sorted(
                map(self._summarize_sensor, channels.tolist()),
                key=lambda sensor: (
                    -sensor.success.count,
                    -sensor.success_at_limit.count,
                    sensor.median_size_sd or np.inf,
                ),
            ),
            classes=[self._summarize_class(label) for label in np.unique(self.y).tolist()],
            notes=notes,
        )

    def _summarize_sensor(self, channel: int) -> SensorVulnerability:
        size = self.minimal_perturbations.size[:, channel]
        has_success = np.isfinite(size)
        return SensorVulnerability(
            name=self.target.bundle.channels[channel],
            sd=float(self.threat.sd[channel]),
            success=Proportion.from_mask(self.success_mask[:, channel]),
            batch_wide_success=Proportion.from_mask(self.batch_wide_success_mask[:, channel]),
            hides_fault=Proportion.from_mask(self.hidden_fault_mask[self.fault_mask, channel]),
            success_at_limit=Proportion.from_mask(has_success),
            minimal_perturbation=self._build_perturbation(int(size.argmin()), channel)
            if has_success.any()
            else None,
            median_size_sd=float(np.median(size[has_success])) if has_success.any() else None,
            most_common_direction=_find_most_common_value(
                self.threat.directions, self.minimal_perturbations.direction[has_success, channel]
            ),
        )

    def _summarize_class(self, label: int) -> ClassVulnerability:
        class_mask, class_names = self.y == label, self.target.classes
        predicted_classes = self.minimal_perturbations.predicted_class[class_mask][
            self.success_mask[class_mask]
        ]
        return ClassVulnerability(
            class_names[label],
            Proportion.from_mask(self.success_mask[class_mask].any(1)),
            _find_most_common_value(class_names, predicted_classes),
        )

    def _build_perturbation(self, window: int, channel: int) -> Perturbation:
        size, class_names = (
            float(self.minimal_perturbations.size[window, channel]),
            self.target.classes,
        )
        return Perturbation(
            window=int(self.rows[window]),
            sensor=self.target.bundle.channels[channel],
            direction=self.threat.directions[self.minimal_perturbations.direction[window, channel]],
            size_sd=size,
            size=size * float(self.threat.sd[channel]),
            true_class=class_names[self.y[window]],
            predicted_class=class_names[
                self.minimal_perturbations.predicted_class[window, channel]
            ],
        )


def _find_most_common_value(names: Sequence[str], indices: Ints) -> str | None:
    return names[Counter(indices.tolist()).most_common(1)[0][0]] if len(indices) else None
