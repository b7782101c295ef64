"""Opens and closes a machine's `Topic.PIPELINES` incident from the known-answer probes.

A probe whose fallback failed says nothing about the pipelines, because the node computes wrongly.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace

from orchestrator.core.events import BatchChecked, ProbeCompleted
from orchestrator.core.incidents import Incident, Topic
from orchestrator.core.policy import Reflexes
from pipelines.guard.answer import Finding
from pipelines.kinds import Kind

FLAP_WINDOW_S = 1.0
"""An incident that a probe reopens this soon, and before a clean batch, counts as a flap."""


class PipelineIncidentDetector:
    def __init__(self, task_options: Mapping[str, Reflexes], close_after_probes: int) -> None:
        self._task_options, self._close_after_probes = task_options, close_after_probes
        self._failing_nodes: defaultdict[str, set[str]] = defaultdict(set)
        """By machine, the nodes whose last probe of it failed."""
        self._pass_counts: Counter[str] = Counter()
        self._last_closed: dict[str, Incident] = {}

    def remove_node(self, node: str) -> None:
        """Discard the failures of `node`. If it is ready and still fails, it reports them again."""
        for nodes in self._failing_nodes.values():
            nodes.discard(node)

    def record_batch(self, event: BatchChecked) -> None:
        if all(finding.kind is not Kind.SINGULAR_PIPELINE for finding in event.findings):
            self._last_closed.pop(event.machine, None)

    def evaluate_probe(
        self, event: ProbeCompleted, incident: Incident | None, *, is_node_impaired: bool
    ) -> Incident | None:
        """Return the machine's incident after `event`, given its open `incident`.

        A node that is quarantined or avoided gets no tasks, and its reports may be seconds old. So
        its failures neither open the incident nor keep it open.
        """
        machine, task_options = event.machine, self._task_options.get(event.machine)
        if task_options is None or task_options.guard == "off":
            return incident
        failing_nodes = self._failing_nodes[machine]
        if is_node_impaired:
            self.remove_node(event.node)
            if event.failed_pipelines:
                return incident
        if event.failed_pipelines and not event.fallback_failed:
            failing_nodes.add(event.node)
            del self._pass_counts[machine]
            incident = _add_finding(incident, event) if incident else self._open_incident(event)
            return replace(incident, bundle_failed=True) if event.is_bundle_failure else incident
        failing_nodes.discard(event.node)
        if incident is None or event.fallback_failed:
            return incident
        self._pass_counts[machine] += 1
        if failing_nodes:
            # The mitigator probes `incident.node`, so that must be a node that still fails.
            node = incident.node if incident.node in failing_nodes else min(failing_nodes)
            return replace(incident, node=node)
        if self._pass_counts[machine] < self._close_after_probes * incident.backoff_factor:
            return incident
        del self._pass_counts[machine]
        closed = self._last_closed[machine] = replace(incident, closed_at=event.at)
        return closed

    def _open_incident(self, event: ProbeCompleted) -> Incident:
        last_closed, flap_count = self._last_closed.get(event.machine), 0
        if last_closed and event.at - (last_closed.closed_at or 0) < FLAP_WINDOW_S:
            flap_count = last_closed.flap_count + 1
        findings = (_build_finding(event),)
        return Incident(
            Topic.PIPELINES, event.machine, event.node, event.at, findings, flap_count=flap_count
        )


def _add_finding(incident: Incident, event: ProbeCompleted) -> Incident:
    """Add the finding of `event` if it has a new pipeline. It replaces those that it covers."""
    failed_pipelines = set(event.failed_pipelines)
    if failed_pipelines <= incident.pipelines:
        return incident
    other_findings = [f for f in incident.findings if not set(f.pipelines) <= failed_pipelines]
    return replace(incident, findings=(*other_findings, _build_finding(event)))


def _build_finding(event: ProbeCompleted) -> Finding:
    names = event.failed_pipelines
    evidence = f"{', '.join(names)} failed the known-answer probe on {event.node}"
    if event.mode:
        evidence += f", with {event.mode} output"
    return Finding(Kind.SINGULAR_PIPELINE, min(len(names), 2), 1.0, evidence, (), names, event.mode)
