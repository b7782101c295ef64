"""The mitigators' commands, and the routing state that the active mitigations produce."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum


class Action(StrEnum):
    USE_STANDBY = "use_standby"
    BENCH_PIPELINE = "bench_pipeline"
    BORROW_DATA = "borrow_data"
    BORROW_PIPELINES = "borrow_pipelines"
    QUARANTINE_NODE = "quarantine_node"
    AVOID_NODE = "avoid_node"
    RESTART_NODE = "restart_node"
    DISABLE_CHANNEL = "disable_channel"
    ROLL_BACK_BUNDLE = "roll_back_bundle"


NODE_PENALTIES = {Action.AVOID_NODE: 1, Action.RESTART_NODE: 2, Action.QUARANTINE_NODE: 3}
"""The actions on nodes. A node gets a task only if none with a lower penalty is ready."""


@dataclass(frozen=True, slots=True)
class ActiveMitigation:
    """Lasts from `ApplyMitigation` to `UndoMitigation`. `subject` is a machine or a node."""

    incident_id: str
    action: Action
    subject: str
    target: str = ""
    """The pipeline or channel to disable, or the donor machine."""


@dataclass(frozen=True, slots=True)
class ApplyMitigation:
    mitigation: ActiveMitigation


@dataclass(frozen=True, slots=True)
class UndoMitigation:
    mitigation: ActiveMitigation


@dataclass(frozen=True, slots=True)
class ProbeNode:
    """Run a known-answer test on `node`: of `machine`'s pipelines if set, else of its bundles."""

    node: str
    machine: str = ""


@dataclass(frozen=True, slots=True)
class ReloadBundle:
    node: str
    machine: str


@dataclass(frozen=True, slots=True)
class ReportPolicyError:
    """A policy raised an exception. The history records it, so that the run cannot pass."""

    message: str


MitigationCommand = ApplyMitigation | UndoMitigation | ProbeNode | ReloadBundle | ReportPolicyError


@dataclass(frozen=True, slots=True)
class RoutingOverrides:
    """The combined effect of the active mitigations on one machine's tasks."""

    use_standby: bool = False
    disabled_pipelines: tuple[str, ...] = ()
    data_donor: str = ""
    pipeline_donor: str = ""
    disabled_channels: tuple[str, ...] = ()

    @property
    def is_diverted(self) -> bool:
        """Whether the machine's primary batch or its bundle is replaced."""
        return self.use_standby or bool(self.data_donor or self.pipeline_donor)

    def apply_mitigation(self, mitigation: ActiveMitigation) -> RoutingOverrides:
        match mitigation.action:
            case Action.USE_STANDBY:
                return replace(self, use_standby=True)
            case Action.BENCH_PIPELINE:
                return replace(
                    self,
                    disabled_pipelines=tuple(sorted({*self.disabled_pipelines, mitigation.target})),
                )
            case Action.DISABLE_CHANNEL:
                channels = tuple(sorted({*self.disabled_channels, mitigation.target}))
                return replace(self, disabled_channels=channels)
            case Action.BORROW_DATA:
                return replace(self, data_donor=mitigation.target)
            case _:
                return replace(self, pipeline_donor=mitigation.target)


NO_OVERRIDES = RoutingOverrides()


class MitigationState:
    """The active mitigations, indexed by node and machine for routing."""

    def __init__(self, mitigations: Iterable[ActiveMitigation] = ()) -> None:
        self.active = frozenset(mitigations)
        self.quarantined_nodes: set[str] = set()
        self.avoided_nodes: set[str] = set()
        self.node_penalties: dict[str, int] = {}
        self.overrides: dict[str, RoutingOverrides] = {}
        for mitigation in self.active:
            if penalty := NODE_PENALTIES.get(mitigation.action):
                node = mitigation.subject
                self.node_penalties[node] = max(penalty, self.node_penalties.get(node, 0))
                if mitigation.action is Action.QUARANTINE_NODE:
                    self.quarantined_nodes.add(node)
                elif mitigation.action is Action.AVOID_NODE:
                    self.avoided_nodes.add(node)
            else:
                overrides = self.overrides.get(mitigation.subject, NO_OVERRIDES)
                self.overrides[mitigation.subject] = overrides.apply_mitigation(mitigation)

    def apply_command(self, command: ApplyMitigation | UndoMitigation) -> MitigationState:
        other_mitigations = self.active - {command.mitigation}
        return MitigationState(
            other_mitigations | {command.mitigation}
            if isinstance(command, ApplyMitigation)
            else other_mitigations
        )
