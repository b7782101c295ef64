"""Starts and ends a drill, for `fogward inject` and the HTTP API."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fognode.wire.task_client import TaskClient
from orchestrator.serving.hazard_requests import (
    INJECTABLE_KINDS,
    NODE_KINDS,
    build_machine_hazard,
    build_node_hazard,
)
from pipelines.errors import InputError
from pipelines.formatting import format_suggestion
from pipelines.hazards.strengths import parse_mode, resolve_strength
from pipelines.kinds import MODES_BY_KIND, Kind, Mode


@dataclass(frozen=True)
class Drill:
    """Construction raises `InputError` for options that no plant could accept."""

    kind: str
    duration_s: float
    """0 ends an active hazard."""
    machine: str | None = None
    node: str | None = None
    level: int | None = None
    channels: Sequence[str] | None = None
    how: str | None = None
    strength: float | None = None

    def __post_init__(self) -> None:
        kind = self.kind
        if kind not in INJECTABLE_KINDS:
            if kind in list(Kind):
                raise InputError(
                    f"only a campaign can inject {kind}: add it to a campaign's factors"
                )
            raise InputError(f"the hazard {format_suggestion(kind, INJECTABLE_KINDS)}")
        if kind in NODE_KINDS and (self.machine or self.level or self.channels):
            raise InputError(f"{kind} takes only --node, --how and --strength")
        if kind not in MODES_BY_KIND and (self.how or self.strength is not None):
            raise InputError(f"{kind} takes only --machine, --node, --level and --channel")
        self.resolve_mode()

    def resolve_mode(self) -> tuple[Mode | None, float]:
        """Return the mode and its strength, or (None, 0) for a hazard that has no modes."""
        if self.kind not in MODES_BY_KIND:
            return None, 0.0
        mode = parse_mode(self.kind, self.how or MODES_BY_KIND[Kind(self.kind)][0])
        return mode, resolve_strength(mode, self.strength)


def run_drill(client: TaskClient, state_directory: Path, drill: Drill) -> str:
    """Inject or end the hazard of `drill`, and return a sentence that describes the outcome."""
    kind, duration_s, (mode, strength) = Kind(drill.kind), drill.duration_s, drill.resolve_mode()
    plant_state = client.get_plant_state()
    if mode and kind in NODE_KINDS:
        # A duration of 0 without `how` ends whichever mode is active.
        hazards = [
            build_node_hazard(plant_state, each, drill.node, strength)
            for each in ((mode,) if duration_s or drill.how else MODES_BY_KIND[kind])
        ]
    else:
        level = drill.level or (2 if kind is Kind.NOISE else 1)
        hazard = build_machine_hazard(
            plant_state, state_directory, kind, drill.machine, level, drill.channels or (), mode
        )
        hazard.node = drill.node or ""
        hazards = [hazard]
    for hazard in hazards:
        hazard.lease_s = duration_s
        client.inject_hazard(hazard)
    target = hazard.node if kind in NODE_KINDS else hazard.machines[0]
    outcome = f"is active on {target} for {duration_s:g} s" if duration_s else f"ended on {target}"
    detail = f" ({mode}, strength {strength:g})" if strength and duration_s else ""
    return f"{kind}{detail} {outcome}."
