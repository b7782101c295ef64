"""The decision table, which maps each window's conditions to its label and status."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipelines.arrays import UNKNOWN_CLASS, Bools, Ints
from pipelines.bundle import Bundle
from pipelines.guard.answer import Status
from pipelines.guard.assessment import Assessment
from pipelines.guard.fallback import (
    MIN_FALLBACK_CONFIDENCE,
    count_spare_channels,
    is_critical,
    is_relied_on,
)
from pipelines.guard.formatting import format_names
from pipelines.guard.settings import UNREACHABLE_CONFIDENCE, GuardSettings

_MAX_TRUSTED_NOISE_VARIANCE = 0.5
"""In squared channel scales. Confidence is calibrated at a fifth of this noise."""


class Conditions:
    """The conditions of the table. Each is a mask of windows, or of windows and channels."""

    def __init__(self, bundle: Bundle, settings: GuardSettings, assessment: Assessment) -> None:
        self.bundle, self.settings, self.assessment = bundle, settings, assessment
        self.defects, self.classes = assessment.defects, assessment.probabilities.argmax(1)
        self.confidence = assessment.probabilities.max(1)
        self.is_healthy = self.classes == bundle.healthy

    @cached_property
    def is_misclassified(self) -> Bools:
        """A window that is unlike its predicted fault, but like healthy data."""
        assessment = self.assessment
        resembles_healthy = (assessment.anomaly_score < 1) & ~assessment.is_excluded.any(1)
        return assessment.is_deviant & ~self.is_healthy & resembles_healthy

    def find_empty_windows(self) -> Bools:
        return np.asarray((self.assessment.isolation.scores < 0).all(1))

    def find_unexplained_deviations(self) -> Bools:
        assessment = self.assessment
        is_novel = assessment.is_deviant & ~assessment.is_excluded.any(1) & ~self.is_misclassified
        return assessment.isolation.is_suspect & is_novel[:, None]

    def find_possible_faults(self) -> Bools:
        """Return the stuck or spiking channels where the others cannot show a healthy machine."""
        is_ambiguous = self.defects.is_ambiguous
        is_unverifiable = is_ambiguous.sum(1) > count_spare_channels(self.bundle)
        is_unverifiable |= self.settings.min_healthy_confidence >= UNREACHABLE_CONFIDENCE
        return is_ambiguous & (self.is_healthy & is_unverifiable)[:, None]

    def find_gross_excesses(self) -> Bools:
        """Return the masked or shifted channels whose readings a fault may have driven so far."""
        is_out_of_range = self.defects.is_out_of_range
        if (is_shifted := self.assessment.is_shifted).any():
            is_beyond = self.bundle.reference_model.sample_range.score(self.defects.windows) > 1
            is_monitored = self.assessment.isolation.scores >= 0
            is_out_of_range = is_out_of_range | (is_beyond & is_monitored & is_shifted[:, None])
        raises_no_alarm = self.is_healthy | (self.bundle.healthy is None)
        return is_out_of_range & raises_no_alarm[:, None]

    def find_critical_losses(self) -> Bools:
        """A channel that an operator disabled is critical only if a known fault needs it."""
        is_masked = (
            self.assessment.is_masked if len(self.bundle.classes) > 1 else self.defects.is_lost
        )
        return is_masked & is_critical(self.bundle, is_masked)[:, None]

    def find_uncertain_losses(self) -> Bools:
        is_unused = self.assessment.is_masked | self.assessment.is_excluded
        is_uncertain = is_relied_on(self.bundle, is_unused) & (
            self.confidence < MIN_FALLBACK_CONFIDENCE
        )
        return is_unused & is_uncertain[:, None]

    def find_uncertain_noise(self) -> Bools:
        is_uncertain = self.confidence <= self.settings.min_noisy_confidence
        is_uncertain |= self.assessment.scores.noise_variance.mean(1) > _MAX_TRUSTED_NOISE_VARIANCE
        return self.assessment.is_noisy & is_uncertain

    def find_cancelled_alarms(self) -> Bools:
        """Return the windows that are healthy only after a repair, and not confidently so."""
        assessment = self.assessment
        was_alarm = self.defects.is_ambiguous.any(1) | assessment.is_noisy
        was_alarm |= assessment.unrepaired_classes != self.classes
        is_uncertain = self.confidence <= self.settings.min_healthy_confidence
        return np.asarray(self.is_healthy & was_alarm & is_uncertain)


@dataclass(frozen=True)
class Rule:
    condition: Callable[[Conditions], Bools]
    note: str
    """`{channels}` stands for the channels that `condition` names."""
    status: Status
    is_unknown: bool = False


_REPAIRED, _UNTRUSTED = Status.REPAIRED, Status.UNTRUSTED
RULES = (
    Rule(lambda c: c.assessment.is_masked, "masked {channels} and used the fallback", _REPAIRED),
    Rule(lambda c: c.defects.is_interpolated, "interpolated {channels}", _REPAIRED),
    Rule(lambda c: c.assessment.is_excluded, "confirmed a fault without {channels}", _REPAIRED),
    Rule(
        lambda c: c.assessment.is_noisy,
        "added the fallback, which is trained under noise",
        _REPAIRED,
    ),
    Rule(Conditions.find_empty_windows, "no channel has usable data", _UNTRUSTED, is_unknown=True),
    Rule(
        Conditions.find_unexplained_deviations,
        "no known class explains {channels}",
        _UNTRUSTED,
        is_unknown=True,
    ),
    Rule(
        Conditions.find_possible_faults,
        "a fault may be what affects {channels}",
        _UNTRUSTED,
        is_unknown=True,
    ),
    Rule(
        Conditions.find_gross_excesses,
        "{channels} is far out of range",
        _UNTRUSTED,
        is_unknown=True,
    ),
    Rule(Conditions.find_critical_losses, "the answer depends on {channels}", _UNTRUSTED),
    Rule(Conditions.find_uncertain_losses, "the fallback is unsure without {channels}", _UNTRUSTED),
    Rule(lambda c: c.assessment.is_shifted, "an estimated offset was removed", _UNTRUSTED),
    Rule(lambda c: c.assessment.is_attacked, "an attack on {channels} is suspected", _UNTRUSTED),
    Rule(lambda c: c.assessment.is_tampered, "the channels move together in a new way", _UNTRUSTED),
    Rule(
        lambda c: c.assessment.is_near_deviations, "many neighbouring windows deviate", _UNTRUSTED
    ),
    Rule(
        lambda c: c.assessment.is_unconfirmed,
        "the answer depends on unusual readings of {channels}",
        _UNTRUSTED,
    ),
    Rule(lambda c: c.is_misclassified, "the predicted fault looks like healthy data", _UNTRUSTED),
    Rule(Conditions.find_uncertain_noise, "noise leaves the class in doubt", _UNTRUSTED),
    Rule(
        Conditions.find_cancelled_alarms,
        "an alarm went away with the repair, and may be real",
        _UNTRUSTED,
    ),
)
"""A window takes the worst status of the rules that match it, and is `unknown` if one says so."""


@dataclass(frozen=True)
class Decision:
    classes: Ints
    status: Ints
    matches: Sequence[tuple[Rule, Bools]]
    """The rules that matched any window, with their masks as (windows, 1 or channels)."""

    def format_note(self, rows: slice, channel_names: Sequence[str]) -> str:
        """Return the repairs in `rows`, and the first reason that each window is untrusted."""
        clauses, is_explained = [], np.zeros(len(self.status[rows]), bool)
        for rule, mask in self.matches:
            is_new = mask[rows].any(1) & ~is_explained
            if is_new.any():
                clause = rule.note.format(channels=format_names(channel_names, mask[rows][is_new]))
                if rule.status is Status.UNTRUSTED:
                    clause, is_explained = f"untrusted where {clause}", is_explained | is_new
                clauses.append(clause)
        return "; ".join(clauses)


def apply_rules(
    bundle: Bundle, settings: GuardSettings, assessment: Assessment, rules: Sequence[Rule] = RULES
) -> Decision:
    conditions = Conditions(bundle, settings, assessment)
    classes, status, matches = conditions.classes.copy(), np.full(len(assessment), Status.OK), []
    for rule in rules:
        if (mask := rule.condition(conditions).reshape(len(status), -1)).any():
            is_matched = mask.any(1)
            status[is_matched] = np.maximum(status[is_matched], rule.status)
            classes[is_matched & rule.is_unknown] = UNKNOWN_CLASS
            matches.append((rule, mask))
    return Decision(classes, status, matches)
