"""Schema and validation of a campaign file."""

import contextlib
from collections.abc import Generator
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    ValidationInfo,
    field_validator,
    model_validator,
)

from experiments.testbed.gate import Gate
from fognode.yaml_loader import NestedFieldError
from orchestrator.core.policy import Reflexes
from orchestrator.mitigation.policy_registry import PolicyName
from orchestrator.monitoring.resilience import DEFAULT_DELTA_S, DEFAULT_THRESHOLD
from orchestrator.serving.plugin_loader import load_user_class
from pipelines.data.dataset import ReadOptions
from pipelines.errors import InputError
from pipelines.hazards.catalogue import (
    CHANNEL_HAZARDS,
    LEVELS_BY_HAZARD,
    get_hazard_name,
    get_strength_range,
)
from pipelines.hazards.strengths import parse_mode
from pipelines.kinds import Mode

MAX_SCENARIOS = 100_000
MAX_SCENARIO_TASKS, MAX_SWEEP_STRENGTHS = 1000, 50
DEFAULT_SCHEDULE = {"tasks_per_scenario": 12, "hazard_tasks": 8}
"""Long enough for a mitigation to show. If a file sets either key, the other is FAIR's."""


def _validate_factor_name(name: str, info: ValidationInfo) -> str:
    load_user_class(name, LEVELS_BY_HAZARD, "draw", info.context)
    return name


def _validate_diagnoser_name(name: str, info: ValidationInfo) -> str:
    load_user_class(name, (), "diagnose", info.context)
    return name


def _is_injected(name: str, info: ValidationInfo) -> bool:
    """Return whether a factor or a sweep has the hazard `name`, or one of them is invalid."""
    if not info.data.keys() >= {"factors", "sweep"}:
        return True
    swept_names = map(get_hazard_name, info.data["sweep"])
    return any(info.data["factors"].get(name, ())) or name in swept_names


@contextlib.contextmanager
def _locate_errors(key: str) -> Generator[None]:
    try:
        yield
    except InputError as error:
        raise NestedFieldError(key, str(error)) from error


LevelList = Annotated[tuple[Annotated[int, Field(ge=0)], ...], Field(min_length=1, max_length=20)]
NameList = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    Field(min_length=1, max_length=20),
]


StrengthList = Annotated[tuple[float, ...], Field(min_length=1, max_length=MAX_SWEEP_STRENGTHS)]


class CampaignConfig(ReadOptions):
    """A campaign file. The keys inherited from `ReadOptions` control how `data` is parsed."""

    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)

    data: str | None = None
    plant: str | None = None
    """Path of the plant file of a running plant, to use instead of a local testbed."""
    bundle: str | None = None
    train_budget_s: float = Field(60, ge=1)
    seed: int = Field(0, ge=0)
    design: Literal["full", "fractional", "random"] = "full"
    scenarios: int | None = Field(None, ge=1, le=MAX_SCENARIOS)
    """The sample size of a `random` design, or the maximum size of a `fractional` one."""
    replicates: int = Field(1, ge=1, le=1000)
    factors: dict[Annotated[str, AfterValidator(_validate_factor_name)], LevelList] = Field(
        default_factory=dict, max_length=20
    )
    sweep: dict[str, StrengthList] = Field(default_factory=dict, max_length=40)
    """By hazard or mode: the strengths at which it runs alone."""
    how: dict[str, NameList] = Field(default_factory=dict, max_length=20)
    """By factor: its modes. A scenario that has the factor runs once in each."""
    strength: dict[str, float] = Field(default_factory=dict, max_length=20)
    """By factor or, for a node or link, by mode."""
    channels: dict[str, NameList] = Field(default_factory=dict, max_length=40)
    duration_tasks: dict[str, Annotated[int, Field(ge=1, le=MAX_SCENARIO_TASKS)]] = Field(
        default_factory=dict, max_length=40
    )
    """Like `channels`, by factor or swept hazard."""
    tasks_per_scenario: int = Field(5, ge=1, le=MAX_SCENARIO_TASKS)
    hazard_tasks: int = Field(2, ge=1)
    placement: Literal["home", "random"] = "home"
    standby: StrictBool = False
    threshold: float = Field(DEFAULT_THRESHOLD, ge=0, le=1)
    delta_s: float = Field(DEFAULT_DELTA_S, gt=0)
    policies: tuple[PolicyName, ...] = Field(("none", "default"), min_length=1, max_length=8)
    diagnosers: tuple[Annotated[str, AfterValidator(_validate_diagnoser_name)], ...] = Field(
        (), max_length=8
    )
    gates: tuple[Gate, ...] = Field((), max_length=100)

    @model_validator(mode="before")
    @classmethod
    def _apply_default_schedule(cls, data: object) -> object:
        if isinstance(data, dict) and not data.keys() & DEFAULT_SCHEDULE:
            return data | DEFAULT_SCHEDULE
        return data

    @field_validator("factors")
    @classmethod
    def _validate_levels(cls, factors: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        for factor, levels in factors.items():
            if invalid_levels := [
                level for level in levels if level not in LEVELS_BY_HAZARD.get(factor, levels)
            ]:
                choices = ", ".join(map(str, LEVELS_BY_HAZARD[factor]))
                raise NestedFieldError(
                    factor, f"{factor} has no level {invalid_levels[0]}. Choose from {choices}."
                )
            if len(set(levels)) < len(levels):
                raise NestedFieldError(
                    factor, "a level is listed twice. Use `replicates` to repeat."
                )
        # Sort into FAIR's factor order, so that the schedule does not depend on the file's order.
        order = [*LEVELS_BY_HAZARD, *sorted(factors.keys() - LEVELS_BY_HAZARD)]
        return {factor: tuple(sorted(factors[factor])) for factor in order if factor in factors}

    @field_validator("how")
    @classmethod
    def _validate_modes(
        cls, how: dict[str, tuple[str, ...]], info: ValidationInfo
    ) -> dict[str, tuple[str, ...]]:
        for factor, names in how.items():
            with _locate_errors(factor):
                modes = {parse_mode(factor, name) for name in names}
            if len(modes) < len(names):
                raise NestedFieldError(factor, "a mode is listed twice")
            if not _is_injected(factor, info):
                raise NestedFieldError(factor, f"`factors` has no level of {factor} above 0")
        return dict(sorted(how.items()))

    @field_validator("strength")
    @classmethod
    def _validate_strengths(
        cls, strengths: dict[str, float], info: ValidationInfo
    ) -> dict[str, float]:
        if "how" not in info.data:  # It is invalid, and has its own error.
            return strengths
        for name, strength in strengths.items():
            if name in Mode and not any(name in names for names in info.data["how"].values()):
                raise NestedFieldError(name, f"{name} is not one of the modes in `how`")
            with _locate_errors(name):
                get_strength_range(name).validate_strength(name, strength)
            if name not in Mode and not any(info.data.get("factors", {name: [1]}).get(name, ())):
                raise NestedFieldError(name, f"`factors` has no level of {name} above 0")
        return strengths

    @field_validator("sweep", mode="before")
    @classmethod
    def _expand_automatic_sweeps(cls, sweeps: object) -> object:
        """Replace `auto` with strengths that span the hazard's range."""
        if not isinstance(sweeps, dict):
            return sweeps
        expanded = dict(sweeps)
        for name in (name for name, values in sweeps.items() if values == "auto"):
            with _locate_errors(name):
                expanded[name] = get_strength_range(str(name)).list_sweep_strengths()
        return expanded

    @field_validator("sweep")
    @classmethod
    def _validate_sweeps(cls, sweeps: dict[str, StrengthList]) -> dict[str, StrengthList]:
        for name, strengths in sweeps.items():
            with _locate_errors(name):
                for strength in strengths:
                    get_strength_range(name).validate_strength(name, strength)
        return {name: tuple(sorted(set(sweeps[name]))) for name in sorted(sweeps)}

    @field_validator("channels", "duration_tasks")
    @classmethod
    def _validate_hazard_names[Value](
        cls, values: dict[str, Value], info: ValidationInfo
    ) -> dict[str, Value]:
        for name in values:
            if not _is_injected(name, info):
                raise NestedFieldError(name, f"neither `factors` nor `sweep` injects {name}")
            if info.field_name == "channels" and name not in CHANNEL_HAZARDS:
                raise NestedFieldError(name, f"{name} cannot be confined to channels")
        return values

    @model_validator(mode="after")
    def _validate_key_combinations(self) -> Self:
        if not (self.data or self.plant):
            raise NestedFieldError(
                "data", "give `data` for a local testbed, or `plant` for a real one"
            )
        if not self.sweep and "factors" not in self.model_fields_set:
            raise NestedFieldError("factors", "give `factors`, `sweep` or both")
        for key in ("bundle", "standby", "train_budget_s"):
            if self.plant and key in self.model_fields_set:
                raise NestedFieldError(
                    key, "this key is only for a local testbed: remove it or `plant`"
                )
        if self.design == "random" and not self.scenarios:
            raise NestedFieldError(
                "design", "a random design needs `scenarios`, the number to sample"
            )
        if self.design == "full" and self.scenarios:
            raise NestedFieldError(
                "scenarios", "a full design runs every scenario: remove this key"
            )
        if len(set(self.policies)) < len(self.policies):
            raise NestedFieldError("policies", "a policy is listed twice")
        if "hazard_tasks" in self.model_fields_set and self.hazard_tasks > self.tasks_per_scenario:
            raise NestedFieldError(
                "hazard_tasks",
                f"{self.hazard_tasks} exceeds tasks_per_scenario ({self.tasks_per_scenario})",
            )
        if self.standby and self.hazard_tasks <= (flagged_count := Reflexes().opens_after):
            raise NestedFieldError(
                "standby",
                f"failover to the standby needs {flagged_count} flagged tasks, so it would serve "
                f"none of the {self.hazard_tasks} hazard tasks: "
                "raise hazard_tasks and tasks_per_scenario",
            )
        return self

    @property
    def hazard_task_count(self) -> int:
        return min(self.hazard_tasks, self.tasks_per_scenario)

    def list_sweep_points(self) -> list[tuple[str, float]]:
        return [(name, each) for name, values in self.sweep.items() for each in values]

    @property
    def read_options(self) -> ReadOptions:
        return ReadOptions(
            **self.model_dump(include=set(ReadOptions.model_fields), exclude_unset=True)
        )
