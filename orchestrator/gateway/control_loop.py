"""Sends events to the diagnoser and applies the mitigators' commands. No task waits for it."""

import asyncio
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NoReturn

from orchestrator.core.events import (
    BatchChecked,
    DiagnosisEvent,
    EventQueue,
    HeartbeatReceived,
    NodeDiagnosed,
    NodeObserved,
    ProbeCompleted,
)
from orchestrator.core.incidents import Incident, Topic
from orchestrator.core.injections import InjectionTracker
from orchestrator.core.membership import NodeStateChanged
from orchestrator.core.standing import ActiveMitigation
from orchestrator.diagnosis.actor import DiagnoserActor
from orchestrator.gateway.actor_client import ActorUnavailableError, NamedActorClient
from orchestrator.gateway.router import Router
from orchestrator.history.writer import HistoryWriter
from orchestrator.mitigation.actors import MachineRules
from orchestrator.serving.plant_config import MachineConfig

POLL_INTERVAL_S = 0.05
IDLE_INTERVAL_S = 0.4
"""The reconciliation interval while no event is urgent and no incident needs probes."""


async def run_control_loop(
    router: Router,
    machines: Mapping[str, MachineConfig],
    events: EventQueue,
    diagnoser: NamedActorClient[DiagnoserActor],
    history: HistoryWriter,
    injections: InjectionTracker,
    clock: Callable[[], float],
) -> NoReturn:
    """Reconcile incidents and mitigations forever. `machines` is a live view, with shadows."""
    incidents, reconciled_at = history.read_open_incidents(), -math.inf
    while True:
        await asyncio.sleep(POLL_INTERVAL_S)
        # The mitigators then undo the mitigations of these incidents, as for any that closes.
        for incident in [i for i in incidents if _is_subject_removed(i, machines)]:
            history.record_incident(replace(incident, closed_at=clock()), incidents.pop(incident))
        event_batch, mitigations = list(events), list(router.mitigations.active)
        if not should_reconcile(
            event_batch, incidents, mitigations, time.monotonic() - reconciled_at
        ):
            continue
        events.clear()
        event_batch = [
            event for event in event_batch if not (name := _get_machine(event)) or name in machines
        ]
        names = set(map(_get_machine, event_batch))
        names.update(incident.subject for incident in incidents)
        subjects = {name: machines[name] for name in names if name in machines}
        rules = {
            n: MachineRules(m.policy, m.routing.task_options, m.resources)
            for n, m in subjects.items()
        }
        try:
            updated_incidents, commands = await diagnoser.call_method(
                DiagnoserActor.process_events,
                rules,
                event_batch,
                list(incidents),
                mitigations,
                clock(),
            )
        except ActorUnavailableError:
            events.requeue_events(event_batch)
            continue
        reconciled_at = time.monotonic()
        # An incident that has been classified as real is never reclassified.
        injected_by_id = {incident.id: injected for incident, injected in incidents.items()}
        previous_incidents, incidents = incidents, {}
        for incident in updated_incidents:
            machine = subjects.get(incident.subject)
            injected = (machine is not None and machine.is_shadow) or (
                injected_by_id.get(incident.id, True)
                and injections.is_caused_by_injection(
                    incident, clock(), was_injected=incident.id in injected_by_id
                )
            )
            if previous_incidents.get(incident) != injected:
                history.record_incident(incident, injected)
            if incident.closed_at is None:
                incidents[incident] = injected
        for command in commands:
            router.apply_command(command)


def should_reconcile(
    events: Sequence[DiagnosisEvent],
    incidents: Collection[Incident],
    mitigations: Sequence[ActiveMitigation],
    elapsed_s: float,
) -> bool:
    """Return whether to call the diagnoser, `elapsed_s` after the previous call."""
    if elapsed_s > IDLE_INTERVAL_S:
        return bool(events or incidents or mitigations)
    is_anything_open = bool(incidents or mitigations)
    return any(incident.needs_probes for incident in incidents) or any(
        _is_urgent(event, is_anything_open) for event in events
    )


def _get_machine(event: DiagnosisEvent) -> str:
    """Return the machine that `event` is about, or "" if it is about a node."""
    if isinstance(event, NodeStateChanged | HeartbeatReceived | NodeObserved | NodeDiagnosed):
        return ""
    return event.machine


def _is_urgent(event: DiagnosisEvent, is_anything_open: bool) -> bool:
    match event:
        case BatchChecked():
            return is_anything_open or bool(event.findings)
        case ProbeCompleted():
            return event.fallback_failed or bool(event.failed_pipelines)
    return not isinstance(event, NodeObserved)


def _is_subject_removed(incident: Incident, machines: Mapping[str, MachineConfig]) -> bool:
    """Return whether `incident`'s machine or source was removed, so that no event can close it."""
    if (machine := machines.get(incident.subject)) is None or incident.topic is Topic.NODE:
        return incident.topic is not Topic.NODE
    if incident.topic is Topic.STANDBY:
        return not (machine.sources and machine.sources.standby)
    return incident.topic in (Topic.SILENCE, Topic.REJECTED) and not machine.sources
