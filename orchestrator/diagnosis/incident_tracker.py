"""Opens, updates and closes incidents.

The caller passes the open incidents with every call. The only state here is counters of recent
batches and probes, so a restarted diagnoser recovers within a few batches.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from orchestrator.core.events import (
    BatchChecked,
    BundleActivated,
    DiagnosisEvent,
    LabelsReceived,
    ProbeCompleted,
    SourceStatusChanged,
)
from orchestrator.core.incidents import Incident, Topic
from orchestrator.core.membership import NodeStateChanged
from orchestrator.core.policy import Reflexes
from orchestrator.diagnosis.machine_incidents import (
    BATCH_TOPICS,
    MachineIncidentDetector,
    evaluate_bundle,
    evaluate_source,
)
from orchestrator.diagnosis.node_incidents import NodeEvent, NodeIncidentDetector
from orchestrator.diagnosis.pipeline_incidents import PipelineIncidentDetector
from pipelines.alarms import get_next_unique_timestamp

CLOSE_AFTER_PROBES = 3

_OpenIncidents = dict[tuple[Topic, str], Incident]


class IncidentTracker:
    def __init__(self, task_options: Mapping[str, Reflexes]) -> None:
        self._machine_detector = MachineIncidentDetector(task_options)
        self._pipeline_detector = PipelineIncidentDetector(task_options, CLOSE_AFTER_PROBES)
        self._node_detector = NodeIncidentDetector(CLOSE_AFTER_PROBES)
        self._last_opened_at: dict[tuple[Topic, str], float] = {}

    def process_events(
        self, events: Iterable[DiagnosisEvent], incidents: Iterable[Incident]
    ) -> list[Incident]:
        """Return `incidents` as updated by `events`, and the new ones. Closed ones are included."""
        incidents_by_id = {incident.id: incident for incident in incidents}
        open_incidents: _OpenIncidents = {(i.topic, i.subject): i for i in incidents_by_id.values()}
        for event in events:
            for incident in filter(None, self._evaluate_event(event, open_incidents)):
                key = incident.topic, incident.subject
                if key not in open_incidents:
                    opened_at = self._last_opened_at[key] = get_next_unique_timestamp(
                        self._last_opened_at.get(key, -1), event.at
                    )
                    incident = replace(incident, opened_at=opened_at)
                incidents_by_id[incident.id] = open_incidents[key] = incident
                if incident.closed_at is not None:
                    del open_incidents[key]
                    if incident.topic is not Topic.NODE:
                        self._machine_detector.handle_incident_closed(incident)
        return list(incidents_by_id.values())

    def _evaluate_event(
        self, event: DiagnosisEvent, incidents: _OpenIncidents
    ) -> Iterator[Incident | None]:
        match event:
            case BatchChecked():
                self._pipeline_detector.record_batch(event)
                for topic in BATCH_TOPICS:
                    yield self._machine_detector.evaluate_batch(
                        topic, event, incidents.get((topic, event.machine))
                    )
            case SourceStatusChanged():
                for topic in (Topic.STANDBY if event.standby else Topic.SILENCE, Topic.REJECTED):
                    yield evaluate_source(topic, event, incidents.get((topic, event.machine)))
            case BundleActivated():
                yield evaluate_bundle(event, incidents.get((Topic.ALARMS, event.machine)))
            case LabelsReceived():
                yield self._machine_detector.evaluate_labels(
                    event, incidents.get((Topic.LABELS, event.machine))
                )
            case NodeStateChanged():
                self._pipeline_detector.remove_node(event.node)
            case ProbeCompleted() if event.machine:
                node_incident = incidents.get((Topic.NODE, event.node))
                yield self._pipeline_detector.evaluate_probe(
                    event,
                    incidents.get((Topic.PIPELINES, event.machine)),
                    is_node_impaired=bool(node_incident and node_incident.diverts_tasks),
                )
        if isinstance(event, NodeEvent):
            open_count = sum(topic is Topic.NODE for topic, _ in incidents)
            yield self._node_detector.evaluate_event(
                event, incidents.get((Topic.NODE, event.node)), open_count
            )
