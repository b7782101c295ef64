"""A gate: a pass/fail limit on one metric of a run."""

from typing import Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, FiniteFloat, model_validator

from pipelines.kinds import Layer

RunMetric = Literal[
    "lost_tasks",
    "performance_lost",
    "silent_errors",
    "coverage",
    "unrecovered",
    "outlasted",
    "false_alarms",
    "layers_mitigated",
]
IncidentMetric = Literal["fd", "re", "pr", "rr", "time_to_detect", "time_to_repair"]
Statistic = Literal["mean", "median", "min", "max", "p5", "p95", "p99"]


class Gate(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    metric: Literal[RunMetric, IncidentMetric]
    stat: Statistic | None = None
    """Aggregates the metric over incidents. If None, every incident must meet the limit."""
    layer: Layer | None = None
    """Restricts the gate to the hazards of this layer."""
    min: FiniteFloat | None = None
    max: FiniteFloat | None = None
    name: str = ""

    @model_validator(mode="after")
    def _validate_limits(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("a gate needs `min` or `max`")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"`min` ({self.min:g}) exceeds `max` ({self.max:g})")
        if self.stat and self.metric not in get_args(IncidentMetric):
            raise ValueError(f"{self.metric} has a single value per run: remove `stat`")
        if self.layer and self.metric == "false_alarms":
            raise ValueError("false alarms belong to no layer: remove `layer`")
        return self

    @property
    def description(self) -> str:
        limits = {"at least": self.min, "at most": self.max}
        bounds = " and ".join(
            f"{label} {limit:g}" for label, limit in limits.items() if limit is not None
        )
        subject = " of ".join(filter(None, [self.stat, self.metric]))
        scope = f" in the {self.layer} layer" if self.layer else ""
        return self.name or f"{subject}{scope} is {bounds}"
