"""Chooses the mitigation for each cause of a node's incident. No machine's policy applies."""

from collections.abc import Iterator

from orchestrator.core.incidents import Incident
from orchestrator.core.standing import Action
from pipelines.kinds import TRACED_MODES, Mode


def iter_node_actions(incident: Incident) -> Iterator[Action]:
    """A slow node still computes correctly, so it stays in reserve. A mild leak harms no task."""
    for finding in incident.findings:
        if finding.mode not in TRACED_MODES:
            yield Action.QUARANTINE_NODE
        elif finding.mode != Mode.MEMORY_LEAK:
            yield Action.AVOID_NODE
        elif finding.level > 1:
            yield Action.RESTART_NODE
