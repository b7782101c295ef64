"""The diagnoser's only inputs. No event reveals which hazards were injected."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.core.membership import NodeStateChanged
from pipelines.arrays import Floats
from pipelines.guard.answer import Finding
from pipelines.kinds import Kind

MAX_QUEUED_EVENTS = 50_000


class BatchChecked(NamedTuple):
    """The guard has checked one batch. `findings` is empty if the batch is clean."""

    at: float
    node: str
    machine: str
    standby: bool
    findings: tuple[Finding, ...]
    maskable_channels: tuple[str, ...] = ()
    """The channels whose readings are missing, if the bundle can predict without them."""
    majority_fraction: float = 1.0
    """The fraction of the windows that have the batch's most frequent predicted class."""


@dataclass(frozen=True, slots=True)
class ProbeCompleted:
    at: float
    node: str
    machine: str
    failed_pipelines: tuple[str, ...]
    bundle: str = ""
    pipeline_count: int = 0
    """The number of pipelines that were probed."""
    fallback_failed: bool = False
    mode: str = ""
    """The `Mode` that the outputs of `failed_pipelines` show, if they show one."""
    duration_s: float = 0.0
    """The run time of a scheduled probe on the node. 0 for any other probe."""
    is_bundle_failure: bool = False
    """The bundle came by a recent rollout, and fails on every ready node even after a reload."""


@dataclass(frozen=True, slots=True)
class HeartbeatReceived:
    """A pong from a node that was unresponsive or is quarantined."""

    at: float
    node: str
    round_trip_s: float
    uninterrupted_uptime_s: float


@dataclass(frozen=True, slots=True)
class NodeObserved:
    at: float
    node: str
    observations: Floats
    """The new rows of `OBSERVED_METRICS`, oldest first."""


@dataclass(frozen=True, slots=True)
class NodeDiagnosed:
    """The diagnoser's view of a node's latest trace. `findings` is empty if it is healthy."""

    at: float
    node: str
    findings: tuple[Finding, ...]


@dataclass(frozen=True, slots=True)
class SourceStatusChanged:
    at: float
    node: str
    machine: str
    standby: bool
    error: str
    """Why the source produces no data; empty while it is healthy."""
    last_rejection: str
    """The latest input that one of the machine's sources rejected recently; empty if none."""


@dataclass(frozen=True, slots=True)
class LabelsReceived:
    """A task was labelled. `correct` has one value per window with a trusted prediction."""

    at: float
    node: str
    machine: str
    correct: tuple[bool, ...]
    new_classes: tuple[str, ...]
    """For each of `correct`, the label if the bundle lacks that class, else ""."""
    performance: Floats | None = None
    evidence: tuple[Floats, ...] | None = None
    """MMSLA's inputs for the task. A task that the guard did not flag has no evidence."""
    cause: Kind = Kind.SHIFT
    """What MMSLA blames for the errors. With no sign of another hazard, the data has changed."""


@dataclass(frozen=True, slots=True)
class BundleActivated:
    at: float
    machine: str
    suppressed_classes: tuple[str, ...]
    """The classes that raise no alarm only because the bundle has no healthy class."""


DiagnosisEvent = (
    BatchChecked
    | BundleActivated
    | ProbeCompleted
    | HeartbeatReceived
    | NodeObserved
    | NodeDiagnosed
    | NodeStateChanged
    | SourceStatusChanged
    | LabelsReceived
)


class EventQueue(deque[DiagnosisEvent]):
    """Buffers events until they are sent for diagnosis. When full, it drops the oldest."""

    def __init__(self) -> None:
        super().__init__(maxlen=MAX_QUEUED_EVENTS)

    def requeue_events(self, events: Sequence[DiagnosisEvent]) -> None:
        """Put the newest of `events` back at the front, as many as there is capacity for."""
        self.extendleft(events[::-1][: MAX_QUEUED_EVENTS - len(self)])
