"""A measured figure with its target and its baseline, and their formatting as a table."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from pipelines.arrays import Bools
from pipelines.reporting.document import MISSING_VALUE

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}

type Target = tuple[Literal["<", "<=", ">", ">="], float]


@dataclass(frozen=True)
class Measurement:
    name: str
    value: float
    """NaN if `sample_count` is 0."""
    sample_count: int
    """The number of windows, faults or tasks that `value` is computed from."""
    target: Target | None = None
    baseline: float | None = None
    detail: str = ""

    @classmethod
    def from_mask(
        cls, name: str, mask: Bools, target: Target | None = None, detail: str = ""
    ) -> Measurement:
        """Return the fraction of `mask` that is true."""
        value = float(mask.mean()) if len(mask) else math.nan
        return cls(name, value, len(mask), target, detail=detail)

    @property
    def is_missed(self) -> bool:
        """Whether `value` fails `target`. A NaN fails every target."""
        return bool(self.target and not _COMPARISONS[self.target[0]](self.value, self.target[1]))

    def serialize(self) -> dict[str, Any]:
        fields: Mapping[str, Any] = vars(self) | {"is_missed": self.is_missed}
        return {
            name: None if isinstance(value, float) and math.isnan(value) else value
            for name, value in fields.items()
        }


def attach_baselines(
    measurements: Sequence[Measurement], baselines: Sequence[Measurement]
) -> list[Measurement]:
    return [
        replace(measurement, baseline=baseline.value)
        for measurement, baseline in zip(measurements, baselines, strict=True)
    ]


def format_markdown_table(measurements: Sequence[Measurement]) -> str:
    rows = [["Figure", "Fogward", "Baseline", "Target", "Samples"], ["---"] * 5]
    for measurement in measurements:
        target = "{} {:g}".format(*measurement.target) if measurement.target else ""
        rows.append(
            [
                measurement.name + (f" ({measurement.detail})" if measurement.detail else ""),
                _format_value(measurement.value),
                _format_value(measurement.baseline),
                target + (", **missed**" if measurement.is_missed else ""),
                f"{measurement.sample_count:,}",
            ]
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _format_value(value: float | None) -> str:
    if value is None or math.isnan(value):
        return MISSING_VALUE
    return str(value) if isinstance(value, int) else f"{value:z.3f}"
