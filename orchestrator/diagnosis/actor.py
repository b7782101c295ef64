"""The Ray actor that runs MMSLA and the incident tracker, and calls the mitigators."""

from typing import Any

from orchestrator.core.events import DiagnosisEvent
from orchestrator.core.incidents import Incident
from orchestrator.core.policy import Reflexes
from orchestrator.core.standing import ActiveMitigation, MitigationCommand
from orchestrator.diagnosis.incident_tracker import IncidentTracker
from orchestrator.diagnosis.mmsla_diagnoser import PlantDiagnoser
from orchestrator.mitigation.actors import MachineRules
from orchestrator.mitigation.mitigator import has_work
from orchestrator.serving.inline_arguments import join_arguments
from orchestrator.serving.ray_runtime import ray
from pipelines.kinds import Layer


class DiagnoserActor:
    def __init__(self, mitigator_actor_names: dict[Layer, str], *graph_parts: bytes) -> None:
        """`graph_parts` hold MMSLA, in ONNX."""
        self._diagnoser = PlantDiagnoser(join_arguments(graph_parts))
        self._task_options: dict[str, Reflexes] = {}
        self._tracker = IncidentTracker(self._task_options)
        self._mitigators: dict[Layer, Any] = {
            layer: ray.get_actor(name) for layer, name in mitigator_actor_names.items()
        }

    def process_events(
        self,
        rules: dict[str, MachineRules],
        events: list[DiagnosisEvent],
        incidents: list[Incident],
        mitigations: list[ActiveMitigation],
        now: float,
    ) -> tuple[list[Incident], list[MitigationCommand]]:
        self._task_options.update((machine, rule.task_options) for machine, rule in rules.items())
        updated_incidents = self._tracker.process_events(
            self._diagnoser.diagnose_events(events), incidents
        )
        open_incidents = [incident for incident in updated_incidents if incident.closed_at is None]
        futures = [
            actor.plan_commands.remote(rules, open_incidents, mitigations, now)
            for layer, actor in self._mitigators.items()
            if has_work(layer, open_incidents, mitigations)
        ]
        commands: list[MitigationCommand] = []
        for future in futures:
            try:
                commands += ray.get(future)
            except ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError:
                continue  # The mitigator is restarting. The next call passes it the same incidents.
        return updated_incidents, commands
