"""The dispatcher's data types: tasks, attempts to run them, and instructions."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from orchestrator.core.policy import Reflexes
from orchestrator.core.standing import NO_OVERRIDES, RoutingOverrides


@dataclass(frozen=True, slots=True)
class RoutingConfig:
    """How one machine's tasks are assigned to nodes."""

    preferred_node: str
    """Empty if there is no preference."""
    task_options: Reflexes


class DispatchTask(NamedTuple):
    id: str
    machine: str
    size_bytes: int
    has_standby: bool
    deadline: float
    node: str = ""
    """If set, overrides the machine's `preferred_node`."""
    bundle: str = ""
    """The digest of the bundle that its node must have loaded. If empty, any node can run it."""


class AttemptType(StrEnum):
    INFERENCE = "answer"
    SOURCE_CHECK = "check"
    """Runs the guard on a diverted machine's primary batch, to detect its recovery."""
    PROBE = "probe"
    TRIAL = "trial"
    """Times a node that tasks bypass, on a copy of one. Its prediction is discarded."""


class Attempt(NamedTuple):
    id: int
    type: AttemptType
    node: str
    sent_at: float
    machine: str
    task_id: str = ""
    size_bytes: int = 0
    overrides: RoutingOverrides = NO_OVERRIDES
    digests: tuple[str, ...] = ()
    """The bundles that it runs on."""


class SendAttempt(NamedTuple):
    attempt: Attempt


@dataclass(frozen=True, slots=True)
class CancelAttempt:
    """The attempt has failed or is abandoned. A late reply to it is ignored."""

    attempt: Attempt
    reason: str
    is_redundant: bool = False
    """Whether it is a hedge whose task's first attempt replied after all. It is not a failure."""


@dataclass(frozen=True, slots=True)
class FailTask:
    task_id: str
    code: str
    message: str


@dataclass(frozen=True, slots=True)
class EvictNode:
    """Close the node's stream: it replies to pings, but not to attempts."""

    node: str


@dataclass(frozen=True, slots=True)
class LoadBundle:
    node: str
    digest: str


@dataclass(frozen=True, slots=True)
class EvictBundle:
    node: str
    digest: str


DispatchInstruction = SendAttempt | CancelAttempt | FailTask | EvictNode | LoadBundle | EvictBundle
