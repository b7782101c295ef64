"""The specification of a hazard, and the handle to an injected one."""

from collections.abc import Callable
from dataclasses import dataclass

from experiments.testbed.ground_truth import InjectedHazard
from fognode.wire.limits import MAX_LEASE_S
from orchestrator.serving.plugin_loader import Plugin
from pipelines.hazards.sensor_errors import SENSOR_ERRORS
from pipelines.kinds import Kind, Mode

FAIR_MODES: dict[str, tuple[Mode, ...]] = {
    Kind.SINGULAR_PIPELINE: (Mode.CONSTANT,),
    Kind.NODE_FAILURE: (Mode.FREEZE, Mode.KILL),
    Kind.LINK_FAILURE: (Mode.CONGEST, Mode.CUT),
}
"""The modes of FAIR's experiment, used unless one is chosen: the soft failure, then the hard."""
APPLICATION_ORDER: dict[str, int] = {
    Kind.PHYSICAL: 1,
    Kind.SHIFT: 2,
    Kind.NOISE: 3,
    Kind.ADVERSARIAL: 4,
    **dict.fromkeys((*SENSOR_ERRORS, Kind.SENSOR_FAILURE), 5),
    Kind.SINGULAR_PIPELINE: 6,
}
"""The order along the signal path: machine, wiring, attacker. A sensor failure overwrites the
effect of all of those.
"""


@dataclass(frozen=True)
class HazardSpec:
    kind: str
    level: int
    mode: Mode | None = None
    """If None, a node is frozen, a link is congested, and a pipeline is constant."""
    channels: tuple[str, ...] = ()
    """The only channels to affect. `sensor_failure` sticks them at mean + 2 SD."""
    plugin: Plugin | None = None
    """A user-defined data hazard."""
    lease_s: float = MAX_LEASE_S
    """A node clears the hazard after this long, unless it was cleared earlier."""
    strength: float | None = None
    """If None, it is that of `level` or, for a gray failure, the default of `mode`."""
    duration_tasks: int | None = None
    """The hazard ends early, once its machine has completed this many tasks."""

    def get_mode(self) -> Mode:
        """Return the mode of a node, link or pipeline hazard."""
        return self.mode or FAIR_MODES[self.kind][0]


@dataclass(frozen=True)
class AppliedHazard:
    injection: InjectedHazard
    verify_effect: Callable[[], str | None]
    """Measures the effect and returns its description, or None if there is no effect yet."""
    clear_hazard: Callable[[], object] = lambda: None
    started_at: float = 0.0
    """Set if measuring a baseline delayed the hazard's start."""
