"""Incidents: the hazards that the diagnoser has detected."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

from pydantic import Field

from pipelines.guard.answer import Finding
from pipelines.kinds import TRACED_MODES, Kind, Layer, Mode

MAX_BACKOFF_FACTOR = 16


class Topic(StrEnum):
    """A subject has at most one open incident on each topic."""

    SOURCE = "source"
    BALANCE = "balance"
    """Class imbalance. It has a separate topic because it is advisory and is not mitigated."""
    PIPELINES = "pipelines"
    NODE = "node"
    SILENCE = "silence"
    """The machine's primary source produces no data."""
    STANDBY = "standby"
    """The machine's standby source produces no data."""
    REJECTED = "rejected"
    """A source sends invalid files or messages."""
    LABELS = "labels"
    """Delayed labels contradict trusted predictions."""
    ALARMS = "alarms"
    """The machine's bundle has no healthy class, so none of its classes raises an alarm."""

    @staticmethod
    def from_kind(kind: Kind) -> Topic:
        if kind is Kind.IMBALANCE:
            return Topic.BALANCE
        return {Layer.DATA: Topic.SOURCE, Layer.PIPELINE: Topic.PIPELINES}.get(
            kind.layer, Topic.NODE
        )


@dataclass(frozen=True, slots=True)
class Incident:
    topic: Topic
    subject: str
    """A machine or, for `Topic.NODE`, a node."""
    node: str
    """The node on which the hazard was detected."""
    opened_at: float
    findings: tuple[Finding, ...]
    standby_affected: bool = False
    flap_count: Annotated[int, Field(alias="relapses")] = 0
    """How many consecutive times the incident has reopened soon after closing."""
    closed_at: float | None = None
    maskable_channels: tuple[str, ...] = ()
    """The channels whose readings keep going missing, if the bundle can predict without them."""
    bundle_failed: bool = False
    """The bundle came by a recent rollout, and fails on every node even after a reload."""

    @property
    def id(self) -> str:
        return f"{self.subject}/{self.topic}/{self.opened_at:.3f}"

    @property
    def layer(self) -> Layer:
        return self.findings[0].kind.layer

    @property
    def needs_probes(self) -> bool:
        """Whether only probes can show its recovery. Batches and traces show that of the others."""
        if self.topic is Topic.NODE:
            return any(finding.mode not in TRACED_MODES for finding in self.findings)
        return self.topic is Topic.PIPELINES

    @property
    def diverts_tasks(self) -> bool:
        """Whether this node incident moves tasks to other nodes. A leak harms no task."""
        return any(finding.mode != Mode.MEMORY_LEAK for finding in self.findings)

    @property
    def backoff_factor(self) -> int:
        """The multiplier on the clean batches or probes that close it, which limits flapping."""
        return min(1 << self.flap_count, MAX_BACKOFF_FACTOR)

    @property
    def channels(self) -> frozenset[str]:
        names = (name for finding in self.findings for name in finding.channels)
        return frozenset((*names, *self.maskable_channels))

    @property
    def pipelines(self) -> frozenset[str]:
        return frozenset(name for finding in self.findings for name in finding.pipelines)
