"""Opens, updates and closes the incidents of the cyber-physical layer.

A node that is unresponsive, or fails a probe of its fallback, gets an incident immediately, which
lasts until it passes probes. A gray failure is added and removed by consecutive diagnoses.

The gateway cannot distinguish a frozen node from a blackholed link, so such an incident has a
finding for each. The agent's next pong selects one, as it reports the process's uptime.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from orchestrator.core.events import HeartbeatReceived, NodeDiagnosed, ProbeCompleted
from orchestrator.core.incidents import MAX_BACKOFF_FACTOR, Incident, Topic
from orchestrator.core.membership import NodeState, NodeStateChanged
from pipelines.guard.answer import Finding
from pipelines.kinds import TRACED_MODES, Kind, Mode

FLAP_WINDOW_S = 10.0
OPEN_CONFIDENCE = 0.8
OPEN_AFTER_DIAGNOSES, CLOSE_AFTER_DIAGNOSES = 4, 8
"""A node is diagnosed up to four times per second."""
_LOST_STREAM = "lost its stream"
_EVIDENCE_BY_STATE = {
    NodeState.UNRESPONSIVE: "stopped answering pings",
    NodeState.DISCONNECTED: _LOST_STREAM,
}

NodeEvent = NodeStateChanged | HeartbeatReceived | ProbeCompleted | NodeDiagnosed


@dataclass(slots=True)
class _Backoff:
    """The multiplier on the diagnoses that clear a finding. A prompt relapse doubles it."""

    factor: int = 1
    cleared_at: float = -math.inf

    def record_finding(self, now: float) -> None:
        is_relapse = now - self.cleared_at < FLAP_WINDOW_S * self.factor
        self.factor = min(2 * self.factor, MAX_BACKOFF_FACTOR) if is_relapse else 1


@dataclass(slots=True)
class _NodeCounters:
    passed_probe_count: int = 0
    present_streaks: dict[str, int] = field(default_factory=dict)
    absent_streaks: Counter[str] = field(default_factory=Counter)
    """Both count consecutive diagnoses, by mode."""
    last_closed: Incident | None = None
    backoffs: dict[str, _Backoff] = field(default_factory=dict)
    """By gray failure's mode. Another mode that follows closely is no relapse."""


class NodeIncidentDetector:
    def __init__(self, close_after_probes: int) -> None:
        self._close_after_probes = close_after_probes
        self._counters: defaultdict[str, _NodeCounters] = defaultdict(_NodeCounters)

    def evaluate_event(
        self, event: NodeEvent, incident: Incident | None, open_incident_count: int
    ) -> Incident | None:
        """Return the node's incident after `event`, given its open `incident`.

        `open_incident_count` is the number of nodes with an open incident, and sets the level.
        """
        counters = self._counters[event.node]
        match event:
            case NodeStateChanged():
                counters.passed_probe_count = 0
                findings = _apply_state_change(event, incident, min(open_incident_count + 1, 2))
            case HeartbeatReceived():
                findings = _apply_heartbeat(event, incident)
            case ProbeCompleted():
                findings = _apply_probe(event, incident, counters, self._close_after_probes)
            case NodeDiagnosed():
                findings = _apply_diagnosis(event, incident, counters)
        if incident and findings:
            return replace(incident, findings=findings)
        if incident:
            closed = replace(incident, closed_at=event.at)
            self._counters[event.node] = _NodeCounters(
                last_closed=closed, backoffs=counters.backoffs
            )
            return closed
        if not findings:
            return None
        last = counters.last_closed
        is_flap = last and event.at - (last.closed_at or 0) < FLAP_WINDOW_S * last.backoff_factor
        flap_count = last.flap_count + 1 if last and is_flap else 0
        return Incident(
            Topic.NODE, event.node, event.node, event.at, findings, flap_count=flap_count
        )


def _get_findings(incident: Incident | None) -> tuple[Finding, ...]:
    return incident.findings if incident else ()


def _apply_state_change(
    event: NodeStateChanged, incident: Incident | None, level: int
) -> tuple[Finding, ...]:
    """A slow node or link explains a missed ping, and a severe leak the loss of the process.

    That leak becomes mild, which ends its restart, so that the new process can get one too.
    """
    findings = _get_findings(incident)
    if event.state is NodeState.DECOMMISSIONED:
        return ()
    if event.state is NodeState.DISCONNECTED:
        leaks = [f for f in findings if f.mode == Mode.MEMORY_LEAK and f.level > 1]
        findings = tuple(f for f in findings if f.mode not in TRACED_MODES)
        if leaks:
            evidence = f"{leaks[0].evidence}; it then {_LOST_STREAM}"
            return (*findings, replace(leaks[0], level=1, evidence=evidence))
    if event.state not in _EVIDENCE_BY_STATE or any(f.mode != Mode.MEMORY_LEAK for f in findings):
        return findings
    evidence = f"{event.node} {_EVIDENCE_BY_STATE[event.state]}"
    kinds = Kind.NODE_FAILURE, Kind.LINK_FAILURE
    return (*(Finding(kind, level, 0.5, evidence) for kind in kinds), *findings)


def _apply_heartbeat(event: HeartbeatReceived, incident: Incident | None) -> tuple[Finding, ...]:
    if incident is None or [finding.mode for finding in incident.findings[:2]] != ["", ""]:
        return _get_findings(incident)
    previous = incident.findings[0]
    if event.uninterrupted_uptime_s < event.at - incident.opened_at:
        kind, detail = Kind.NODE_FAILURE, "its process had been stopped"
        mode = (Mode.KILL if previous.evidence.endswith(_LOST_STREAM) else Mode.FREEZE).value
    else:
        kind, mode = Kind.LINK_FAILURE, ""
        detail = f"its process kept running, and a ping took {event.round_trip_s:.1f} s"
    finding = Finding(kind, previous.level, 1.0, f"{previous.evidence}; {detail}", mode=mode)
    return (finding, *incident.findings[2:])


def _apply_probe(
    event: ProbeCompleted, incident: Incident | None, counters: _NodeCounters, close_after: int
) -> tuple[Finding, ...]:
    """A failed pipeline alone is the machine's incident. The fallback shares nothing with it."""
    findings = _get_findings(incident)
    traced_findings = tuple(finding for finding in findings if finding.mode in TRACED_MODES)
    if event.fallback_failed:
        counters.passed_probe_count = 0
        if any(finding.mode == Mode.CORRUPT_OUTPUT for finding in findings):
            return findings
        evidence = (
            f"{event.node} computes wrongly: a fallback model and {len(event.failed_pipelines)} "
            f"of {event.pipeline_count} pipelines fail their known-answer probe"
        )
        finding = Finding(Kind.NODE_FAILURE, 1, 1.0, evidence, mode=Mode.CORRUPT_OUTPUT.value)
        return (finding, *traced_findings)
    if incident is None or event.machine:
        return findings
    counters.passed_probe_count += 1
    has_recovered = counters.passed_probe_count >= close_after * incident.backoff_factor
    return traced_findings if has_recovered else findings


def _apply_diagnosis(
    event: NodeDiagnosed, incident: Incident | None, counters: _NodeCounters
) -> tuple[Finding, ...]:
    current = {finding.mode: finding for finding in event.findings}
    counters.present_streaks = {
        mode: counters.present_streaks.get(mode, 0) + 1
        for mode, finding in current.items()
        if finding.confidence >= OPEN_CONFIDENCE
    }
    findings = list(_get_findings(incident))
    for finding in [finding for finding in findings if finding.mode in TRACED_MODES]:
        mode = finding.mode
        counters.absent_streaks[mode] = 0 if mode in current else counters.absent_streaks[mode] + 1
        is_replaced = any(
            other.kind is finding.kind and other.mode != mode for other in event.findings
        )
        backoff = counters.backoffs.setdefault(mode, _Backoff())
        backoff_factor = 1 if is_replaced else backoff.factor
        if counters.absent_streaks[mode] >= CLOSE_AFTER_DIAGNOSES * backoff_factor:
            findings.remove(finding)
            backoff.cleared_at = event.at
        elif mode in current and current[mode].level > finding.level:
            findings[findings.index(finding)] = current[mode]
    for mode, streak in counters.present_streaks.items():
        if streak >= OPEN_AFTER_DIAGNOSES and all(finding.mode != mode for finding in findings):
            # The gray failure explains the missed pings, so their findings are dropped.
            findings = [
                f for f in findings if f.mode in TRACED_MODES or f.mode == Mode.CORRUPT_OUTPUT
            ]
            findings.append(current[mode])
            counters.absent_streaks[mode] = 0
            counters.backoffs.setdefault(mode, _Backoff()).record_finding(event.at)
    return tuple(findings)
