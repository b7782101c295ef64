"""Reconciles one layer's active mitigations with its open incidents.

A mitigator compares the required mitigations with the active ones, and returns commands for the
difference. So a mitigation is undone as soon as its incident closes, and a restarted mitigator has
no state to recover.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

from orchestrator.core.incidents import Incident, Topic
from orchestrator.core.policy import MitigationResources, Policy
from orchestrator.core.standing import (
    Action,
    ActiveMitigation,
    ApplyMitigation,
    MitigationCommand,
    ProbeNode,
    ReloadBundle,
    ReportPolicyError,
    UndoMitigation,
)
from orchestrator.mitigation.node_actions import iter_node_actions
from pipelines.kinds import Layer

PROBE_INTERVAL_S = 0.1

_ACTIONS_BY_LAYER = {
    Layer.DATA: (Action.USE_STANDBY, Action.BORROW_DATA, Action.DISABLE_CHANNEL),
    Layer.PIPELINE: (Action.BENCH_PIPELINE, Action.BORROW_PIPELINES, Action.ROLL_BACK_BUNDLE),
    Layer.CYBER_PHYSICAL: (Action.QUARANTINE_NODE, Action.AVOID_NODE, Action.RESTART_NODE),
}


def has_work(
    layer: Layer, incidents: Sequence[Incident], mitigations: Sequence[ActiveMitigation]
) -> bool:
    """Return whether `layer` has an incident or a mitigation. If not, it needs no commands."""
    return any(incident.layer is layer for incident in incidents) or any(
        mitigation.action in _ACTIONS_BY_LAYER[layer] for mitigation in mitigations
    )


class Mitigator:
    def __init__(
        self, layer: Layer, rules: Mapping[str, tuple[Policy, MitigationResources]]
    ) -> None:
        self._layer = layer
        self._rules = rules
        self._last_probe_at = -math.inf

    def plan_commands(
        self, incidents: Sequence[Incident], mitigations: Sequence[ActiveMitigation], now: float
    ) -> list[MitigationCommand]:
        layer_incidents = [incident for incident in incidents if incident.layer is self._layer]
        active = [
            mitigation
            for mitigation in mitigations
            if mitigation.action in _ACTIONS_BY_LAYER[self._layer]
        ]
        commands: list[MitigationCommand] = []
        all_required: set[ActiveMitigation] = set()
        for incident in layer_incidents:
            try:
                required = list(dict.fromkeys(self._iter_required_mitigations(incident)))
            except Exception as error:  # The policy may be user code.
                commands.append(
                    ReportPolicyError(f"the policy of {incident.subject} raised {error!r}")
                )
                continue
            all_required.update(required)
            missing = [mitigation for mitigation in required if mitigation not in active]
            commands += map(ApplyMitigation, missing)
            if any(mitigation.action is Action.BENCH_PIPELINE for mitigation in missing):
                commands.append(ReloadBundle(incident.node, incident.subject))
        commands += [
            UndoMitigation(mitigation) for mitigation in active if mitigation not in all_required
        ]
        probed_incidents = [incident for incident in layer_incidents if incident.needs_probes]
        if probed_incidents and now - self._last_probe_at >= PROBE_INTERVAL_S:
            self._last_probe_at = now
            commands += [
                ProbeNode(i.node, i.subject if i.topic is Topic.PIPELINES else "")
                for i in probed_incidents
            ]
        return commands

    def _iter_required_mitigations(self, incident: Incident) -> Iterator[ActiveMitigation]:
        if incident.topic is Topic.NODE:
            for action in iter_node_actions(incident):
                yield ActiveMitigation(incident.id, action, incident.subject)
            return
        # These say nothing against the data or the pipelines, which a policy could replace.
        if incident.topic is Topic.ALARMS or self._layer is Layer.CYBER_PHYSICAL:
            return
        policy, resources = self._rules[incident.subject]
        for remedy in policy.remedies(incident, resources):
            action = Action(remedy.action)
            if action not in _ACTIONS_BY_LAYER[self._layer]:
                raise ValueError(f"{action} is not a valid remedy in the {self._layer} layer")
            needs_donor = action in (Action.BORROW_DATA, Action.BORROW_PIPELINES)
            if needs_donor and remedy.target not in resources.similar:
                raise ValueError(
                    f"the donor {remedy.target!r} is not in means.similar, {resources.similar}"
                )
            if action is Action.DISABLE_CHANNEL and remedy.target not in incident.channels:
                raise ValueError(
                    f"the channel {remedy.target!r} is not in incident.channels, "
                    f"{sorted(incident.channels)}"
                )
            yield ActiveMitigation(incident.id, action, incident.subject, str(remedy.target))
