"""Separates incidents caused by injected hazards (drills) from real ones, which alone notify."""

from collections.abc import Iterable
from dataclasses import dataclass

from orchestrator.core.incidents import Incident, Topic
from pipelines.hazards.strengths import MAX_DIAGNOSIS_DELAY_S, STRENGTH_RANGES
from pipelines.kinds import Mode

GRACE_PERIOD_S = 2.0
"""An incident may open this long after the end of the injection that caused it."""
RECOVERY_TIMEOUT_S = 30.0
"""An incident still open this long after the injection is real, unless its topic is a batch's."""
GRAY_RECOVERY_TIMEOUT_S = 60.0
"""The same for a gray failure, whose finding takes up to 32 s to clear after relapses."""

_BATCH_TOPICS = (Topic.SOURCE, Topic.BALANCE)
_NODE_TOPICS = (Topic.NODE, Topic.SILENCE)
"""A source stops producing data when the agent that runs it fails."""
_INJECTABLE_TOPICS = (*_BATCH_TOPICS, Topic.PIPELINES, *_NODE_TOPICS)


@dataclass(frozen=True, slots=True)
class HazardInjection:
    subject: str
    on_node: bool
    kind: str
    started_at: float
    ends_at: float

    @property
    def grace_period_s(self) -> float:
        return MAX_DIAGNOSIS_DELAY_S if self.kind in STRENGTH_RANGES else GRACE_PERIOD_S

    @property
    def recovery_timeout_s(self) -> float:
        return GRAY_RECOVERY_TIMEOUT_S if self.kind in STRENGTH_RANGES else RECOVERY_TIMEOUT_S


class InjectionTracker:
    def __init__(self, injections: Iterable[HazardInjection] = ()) -> None:
        self._latest_injections: dict[tuple[str, bool], dict[str, HazardInjection]] = {}
        self._flagged_at: dict[tuple[str, Topic], float] = {}
        for injection in injections:
            key = injection.subject, injection.on_node
            self._latest_injections.setdefault(key, {})[injection.kind] = injection

    def start_or_extend_injection(
        self, subject: str, on_node: bool, kind: str, now: float, lease_s: float
    ) -> HazardInjection:
        """Return the injection of `kind` on `subject`, new or ongoing, ending in `lease_s`."""
        injections_by_kind = self._latest_injections.setdefault((subject, on_node), {})
        previous = injections_by_kind.get(kind)
        started_at = previous.started_at if previous and previous.ends_at >= now else now
        injections_by_kind[kind] = HazardInjection(
            subject, on_node, kind, started_at, now + lease_s
        )
        return injections_by_kind[kind]

    def end_injection(
        self, subject: str, on_node: bool, kind: str, now: float
    ) -> HazardInjection | None:
        """End the injection of `kind` on `subject` and return it, or None if it is not ongoing."""
        injection = self._latest_injections.get((subject, on_node), {}).get(kind)
        if injection is None or injection.ends_at <= now:
            return None
        return self.start_or_extend_injection(subject, on_node, kind, now, 0)

    def is_active(self, subject: str, on_node: bool, kind: str, now: float) -> bool:
        injection = self._latest_injections.get((subject, on_node), {}).get(kind)
        return injection is not None and now <= injection.ends_at + GRACE_PERIOD_S

    def is_machine_in_drill(self, machine: str, now: float) -> bool:
        kinds = self._latest_injections.get((machine, False), ())
        return any(self.is_active(machine, False, kind, now) for kind in kinds)

    def record_real_finding(self, machine: str, topic: Topic, now: float) -> None:
        """Record that the guard flagged a batch of `machine` that had no injected hazard."""
        self._flagged_at[machine, topic] = now

    def is_caused_by_injection(
        self, incident: Incident, now: float, *, was_injected: bool = False
    ) -> bool:
        """Return whether an injection explains `incident`; `was_injected` is the last verdict.

        A machine with few tasks closes a data incident slowly, so only a real finding, never
        elapsed time, makes such an incident real.
        """
        subject, topic, opened_at = incident.subject, incident.topic, incident.opened_at
        if (
            topic not in _INJECTABLE_TOPICS
            or self._flagged_at.get((subject, topic), -1) >= opened_at - 0.1
        ):
            return False
        injections = self._list_possible_causes(incident)
        opened_during_injection = any(
            injection.started_at <= opened_at <= injection.ends_at + injection.grace_period_s
            for injection in injections
        )
        within_recovery_timeout = any(
            now <= injection.ends_at + injection.recovery_timeout_s for injection in injections
        )
        return (opened_during_injection or was_injected) and (
            within_recovery_timeout or topic in _BATCH_TOPICS
        )

    def _list_possible_causes(self, incident: Incident) -> list[HazardInjection]:
        """Return the injections on `incident`'s node or machine that can open its topic."""
        node_injections = self._latest_injections.get((incident.node, True), {})
        is_wrong = any(finding.mode == Mode.CORRUPT_OUTPUT for finding in incident.findings)
        if is_wrong and incident.topic is Topic.NODE:  # No slow node or link fails a probe.
            return [each for each in node_injections.values() if each.kind == Mode.CORRUPT_OUTPUT]
        if incident.topic in _NODE_TOPICS:
            return list(node_injections.values())
        injections = list(self._latest_injections.get((incident.subject, False), {}).values())
        # The guard also flags the batches of a node that computes wrongly.
        if corrupt_output := node_injections.get(Mode.CORRUPT_OUTPUT):
            injections.append(corrupt_output)
        return injections
