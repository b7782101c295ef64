"""Runs MMSLA on the nodes' traces and on late labels, and turns its output into events."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from orchestrator.core.events import DiagnosisEvent, LabelsReceived, NodeDiagnosed, NodeObserved
from orchestrator.core.membership import NodeState, NodeStateChanged
from orchestrator.diagnosis.node_findings import build_node_findings
from orchestrator.diagnosis.trace_rules import apply_trace_rules
from pipelines.arrays import Floats
from pipelines.guard.diagnoser import NODE_MODES, Diagnoser
from pipelines.guard.evidence import Evidence
from pipelines.kinds import FAIR_KINDS, Kind
from pipelines.node_trace import TRACE_ROWS, build_traces, take_last_window
from pipelines.runtime_metrics import OBSERVED_METRICS

MIN_TRACE_ROWS = 8
"""A node is not diagnosed from fewer observations."""

type ModeClassifier = Callable[[Floats], Floats]
"""Returns the probability of each of `NODE_MODES` for each of a batch of traces."""


def add_trace_rules(classify_traces: ModeClassifier) -> ModeClassifier:
    return lambda traces: apply_trace_rules(traces, classify_traces(traces))


class NodeDiagnoser:
    def __init__(self, classify_traces: ModeClassifier) -> None:
        self._classify_traces = classify_traces
        self._observations: defaultdict[str, deque[Floats]] = defaultdict(
            lambda: deque(maxlen=TRACE_ROWS)
        )

    def diagnose_nodes(self, events: Sequence[DiagnosisEvent]) -> list[DiagnosisEvent]:
        """Return `events` with each `NodeObserved` replaced by a `NodeDiagnosed`, or dropped."""
        pending: dict[int, tuple[NodeObserved, Floats]] = {}
        for index, event in enumerate(events):
            match event:
                case NodeObserved(node=node):
                    self._observations[node].extend(event.observations)
                    if len(self._observations[node]) >= MIN_TRACE_ROWS:
                        pending[index] = event, self.get_window(node)
                case NodeStateChanged(state=NodeState.DISCONNECTED | NodeState.DECOMMISSIONED):
                    self._observations.pop(event.node, None)
        results: dict[int, DiagnosisEvent] = {}
        if pending:
            traces = build_traces(np.stack([window for _, window in pending.values()]))
            rows = zip(pending.items(), self._classify_traces(traces).tolist(), strict=True)
            for (index, (observed, window)), row in rows:
                probabilities = dict(zip(NODE_MODES, row, strict=True))
                findings = build_node_findings(observed.node, window, probabilities)
                results[index] = NodeDiagnosed(observed.at, observed.node, findings)
        return [
            results.get(index, event)
            for index, event in enumerate(events)
            if index in results or not isinstance(event, NodeObserved)
        ]

    def get_window(self, node: str) -> Floats:
        observations = np.reshape(self._observations.get(node, ()), (-1, len(OBSERVED_METRICS)))
        return take_last_window(observations)


class PlantDiagnoser:
    def __init__(self, graph: bytes) -> None:
        self._model = Diagnoser(graph)
        self._node_diagnoser = NodeDiagnoser(add_trace_rules(self._model.classify_traces))

    def diagnose_events(self, events: Sequence[DiagnosisEvent]) -> list[DiagnosisEvent]:
        """Return `events` with the nodes diagnosed, and a cause for labels that contradict."""
        return [
            self._attribute_errors(event)
            if isinstance(event, LabelsReceived) and not all(event.correct)
            else event
            for event in self._node_diagnoser.diagnose_nodes(events)
        ]

    def _attribute_errors(self, event: LabelsReceived) -> LabelsReceived:
        """Add the likeliest cause of wrong answers. A slow node or link cannot be one."""
        trace = build_traces(self._node_diagnoser.get_window(event.node)[None])
        evidence = Evidence(*event.evidence) if event.evidence else Evidence.create_empty(1)
        diagnosis = self._model(evidence, trace, event.performance)
        probabilities = dict(zip(FAIR_KINDS, 1 - diagnosis.levels[0, :, 0], strict=True))
        probabilities[Kind.NODE_FAILURE] = diagnosis.get_mode_probabilities()[
            0, NODE_MODES.index("corrupt_output")
        ]
        del probabilities[Kind.IMBALANCE], probabilities[Kind.LINK_FAILURE]
        cause = max(probabilities, key=probabilities.__getitem__)
        return replace(event, cause=cause) if probabilities[cause] > 0.5 else event
