"""Scores a session's findings against its faults, and replays its observations offline."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from experiments.evaluation.gray_failures.load import TaskOutcome
from experiments.evaluation.gray_failures.session import (
    AppliedFault,
    FindingLog,
    ReportedFinding,
    SessionLog,
)
from orchestrator.core.events import NodeObserved
from orchestrator.core.incidents import Incident
from orchestrator.diagnosis.incident_tracker import IncidentTracker
from orchestrator.diagnosis.mmsla_diagnoser import ModeClassifier, NodeDiagnoser
from pipelines.kinds import TRACED_MODES
from pipelines.runtime_metrics import split_columns

DEADLINE_S = 5.0
"""A fault that is named later than this is missed."""
GRACE_PERIOD_S = 3.0
"""A finding this long after a fault's end is still about that fault."""
TASK_DEADLINE_S = 0.25
"""A task with no correct answer in this time counts as performance lost."""


@dataclass(frozen=True)
class DiagnosisScore:
    f1_by_mode: dict[str, float]
    delays_s_by_fault: dict[str, list[float | None]]
    """By generator, the delay of each fault's diagnosis, or None if it was missed."""
    wrong_findings: list[ReportedFinding]
    """Findings that name a mode other than that of the node's fault."""
    false_findings: list[ReportedFinding]
    """Findings on a node that had no fault."""

    @property
    def macro_f1(self) -> float:
        return statistics.fmean(self.f1_by_mode.values())


def score_findings(
    faults: Sequence[AppliedFault], findings: Sequence[ReportedFinding]
) -> DiagnosisScore:
    """A finding with no mode, such as a missed ping, is not wrong while the node has a fault."""
    delays_s_by_fault: dict[str, list[float | None]] = defaultdict(list)
    hit_counts, fault_counts = Counter[str](), Counter[str]()
    for fault in faults:
        mode, started_at, _ = fault.episode
        delays_s = [f.at - started_at for f in findings if (f.node, f.mode) == (fault.node, mode)]
        delay_s = min((delay for delay in delays_s if 0 <= delay <= DEADLINE_S), default=None)
        delays_s_by_fault[fault.name].append(delay_s)
        fault_counts[mode] += 1
        hit_counts[mode] += delay_s is not None
    wrong_findings, false_findings = [], []
    for finding in findings:
        modes = [
            fault.episode.mode
            for fault in faults
            if fault.node == finding.node
            and fault.episode.started_at <= finding.at <= fault.episode.ended_at + GRACE_PERIOD_S
        ]
        if not modes:
            false_findings.append(finding)
        elif finding.mode and finding.mode not in modes:
            wrong_findings.append(finding)
    error_counts = Counter(finding.mode for finding in wrong_findings + false_findings)
    f1_by_mode = {
        mode: 2 * hit_counts[mode] / (hit_counts[mode] + count + error_counts[mode])
        for mode, count in sorted(fault_counts.items())
    }
    return DiagnosisScore(f1_by_mode, dict(delays_s_by_fault), wrong_findings, false_findings)


def replay_findings(log: SessionLog, classify_traces: ModeClassifier) -> list[ReportedFinding]:
    """Return the session's findings, with those of `TRACED_MODES` made by `classify_traces`.

    The temperature is removed, because the injected throttle simulates one that a rule detects.
    """
    finding_log = FindingLog()
    for node, recording in log.recordings.items():
        observations = recording.observations.copy()
        columns = split_columns(observations)
        columns["temperature_c"][:] = np.nan
        # Only the last observation of each pong has the gateway's measurements.
        stops = np.flatnonzero(np.isfinite(columns["gateway_lag_s"])) + 1
        events = [
            NodeObserved(float(recording.times[stop - 1]), node, observations[start:stop])
            for start, stop in zip([0, *stops], stops, strict=False)
        ]
        tracker, incidents = IncidentTracker({}), list[Incident]()
        for event in NodeDiagnoser(classify_traces).diagnose_nodes(events):
            incidents = [i for i in tracker.process_events([event], incidents) if not i.closed_at]
            for incident in incidents:
                finding_log.add_incident(incident, event.at)
    return finding_log.findings + [f for f in log.findings if f.mode not in TRACED_MODES]


def list_faulted_outcomes(log: SessionLog) -> list[TaskOutcome]:
    """Return the outcomes of the tasks that were submitted while their node had a fault."""
    return [
        outcome
        for fault in log.faults
        for outcome in log.outcomes
        if outcome.node == fault.node
        and fault.episode.started_at <= outcome.submitted_at <= fault.episode.ended_at
    ]
