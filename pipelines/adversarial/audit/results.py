"""The results of an audit and of hardening, and their JSON form."""

from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any, Self

from scipy.stats import binomtest

from pipelines.arrays import Bools

_JSON_KEYS = {
    "total": "of",
    "direction": "move",
    "true_class": "truth",
    "predicted_class": "answer",
    "batch_wide_success": "held",
    "minimal_perturbation": "least",
    "median_size_sd": "typical_sd",
    "most_common_direction": "usual_move",
    "most_common_prediction": "usual_answer",
    "max_accuracy_loss": "most_cost",
}
"""The published key of each field whose name differs from it."""


@dataclass(frozen=True)
class Proportion:
    count: int
    total: int
    value: float | None
    low: float
    high: float
    """`low` and `high` bound the 95% Wilson interval of `value`."""

    @classmethod
    def from_mask(cls, mask: Bools) -> Self:
        count, total = int(mask.sum()), len(mask)
        if not total:
            return cls(0, 0, None, 0.0, 1.0)
        low, high = binomtest(count, total).proportion_ci(method="wilson")
        return cls(count, total, count / total, round(float(low), 4), round(float(high), 4))


@dataclass(frozen=True)
class Perturbation:
    """The smallest perturbation of one sensor that causes an undetected misclassification."""

    window: int
    """The window's index in DATA, as in the output of `fogward predict`."""
    sensor: str
    direction: str
    size_sd: float
    size: float
    """In the sensor's own unit."""
    true_class: str
    predicted_class: str


@dataclass(frozen=True)
class SensorVulnerability:
    name: str
    sd: float
    success: Proportion
    batch_wide_success: Proportion
    hides_fault: Proportion
    success_at_limit: Proportion
    minimal_perturbation: Perturbation | None
    """The smallest successful perturbation over all attacked windows."""
    median_size_sd: float | None
    """The median minimal perturbation, over the windows on which this sensor succeeds."""
    most_common_direction: str | None


@dataclass(frozen=True)
class ClassVulnerability:
    name: str
    success: Proportion
    most_common_prediction: str | None


@dataclass(frozen=True)
class AuditResult:
    """Unless stated otherwise, proportions are of the attacked windows, within `strength_sd`."""

    strength_sd: float
    limit_sd: float
    """The largest perturbation size searched."""
    clean_accuracy: Proportion
    """Over all eligible windows. An `unknown` or `untrusted` prediction counts as an error."""
    missed_faults: Proportion
    """The eligible faulty windows that are predicted healthy, unflagged, on clean data."""
    success: Proportion
    """One sensor is perturbed, in one window of a batch."""
    batch_wide_success: Proportion
    """One sensor is perturbed identically in every window of the batch."""
    hides_fault: Proportion
    """The faulty windows that a single-sensor attack turns into the healthy class."""
    all_sensors: Proportion
    unguarded: Proportion
    """Like `success`, without the novelty check and the guard."""
    success_at_limit: Proportion
    curve: list[tuple[float, float]]
    """Pairs of a size in SD and the success rate within that size."""
    sensors: list[SensorVulnerability]
    """Sorted by vulnerability, highest first."""
    classes: list[ClassVulnerability]
    notes: list[str]


class HardeningVerdict(StrEnum):
    HELPED = "helped"
    UNPROVEN = "unproven"
    """Fewer attacks succeed, but the difference is not statistically significant."""
    NO_GAIN = "no_gain"
    TOO_COSTLY = "is_critical"


@dataclass(frozen=True)
class HardeningResult:
    verdict: HardeningVerdict
    adopted: bool
    """Whether the new bundle has the hardened pipelines. If not, it is a copy of the old one."""
    max_accuracy_loss: float
    pipelines: list[str]
    before: AuditResult
    after: AuditResult
    """The audit of the hardened pipelines, whether or not they were adopted."""
    notes: list[str]


def serialize_result(result: AuditResult | HardeningResult) -> dict[str, Any]:
    """Return `result` as nested dictionaries with the published JSON keys."""
    return asdict(
        result, dict_factory=lambda items: {_JSON_KEYS.get(key, key): value for key, value in items}
    )
