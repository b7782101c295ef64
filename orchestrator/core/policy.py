"""The mitigation policy protocol, which built-in and user-defined policies implement."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

from orchestrator.core.incidents import Incident
from orchestrator.core.standing import Action


@dataclass(frozen=True, slots=True)
class Reflexes:
    """A policy's per-task options, which apply without a call to a mitigator."""

    guard: Literal["repair", "watch", "off"] = "repair"
    """`watch` diagnoses each batch, but returns the unguarded pipelines' classes."""
    moves: bool = True
    """Whether a task may run on a node other than its machine's preferred node."""
    heeds_quarantine: bool = True
    opens_after: int = 2
    """The number of consecutive flagged batches that opens an incident."""
    closes_after: int = 3
    """The number of consecutive clean batches that closes an incident."""

    def __post_init__(self) -> None:
        if self.guard not in ("repair", "watch", "off"):
            raise ValueError(f"guard must be repair, watch or off, not {self.guard!r}")
        if min(self.opens_after, self.closes_after) < 1:
            raise ValueError(
                "opens_after and closes_after must be at least 1, "
                f"not {self.opens_after} and {self.closes_after}"
            )


@dataclass(frozen=True, slots=True)
class MitigationResources:
    """The redundancy that a policy can use for one machine."""

    has_standby: bool = False
    similar: tuple[str, ...] = ()
    """The machines with compatible data and pipelines, most similar first."""


@dataclass(frozen=True, slots=True)
class Remedy:
    action: Action
    target: str = ""
    """The pipeline or channel to disable, or the donor machine."""


@runtime_checkable
class Policy(Protocol):
    reflexes: Reflexes

    def remedies(self, incident: Incident, means: MitigationResources) -> Iterable[Remedy]:
        """Return the remedies that should be active while a machine's `incident` is open.

        This is called repeatedly. A remedy that it no longer returns is undone.
        """
