"""Joins each injection interval to its incidents, mitigations and resilience metrics."""

import bisect
import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

from experiments.campaign.scoring.run_history import RunHistory, ScoredTask
from experiments.testbed.ground_truth import InjectionInterval
from fognode.serde import finding_from_proto
from orchestrator.core.incidents import Incident
from orchestrator.core.shadow_names import format_shadow_name
from orchestrator.history.reader import MitigationRow
from orchestrator.monitoring.resilience import (
    DegradationInterval,
    RecoveryStatus,
    ResilienceMetrics,
    compute_resilience_metrics,
)
from pipelines.guard.answer import Finding, Status
from pipelines.hazards.strengths import MAX_DIAGNOSIS_DELAY_S
from pipelines.kinds import Kind, Layer, Mode

ATTRIBUTION_GRACE_S = 1.0
"""A hazard's last tasks complete, and are diagnosed, shortly after it ends."""


@dataclass(frozen=True)
class IncidentAnalysis:
    """One injection interval under one policy.

    Several degradations are merged into one, from the first drop to the last recovery.
    """

    interval: InjectionInterval
    policy: str
    shadow_machine: str
    """The machine on whose performance curve `resilience` is measured."""
    tasks: list[ScoredTask]
    incidents: list[Incident]
    mitigations: list[MitigationRow]
    retry_count: int
    resilience: ResilienceMetrics | None

    @property
    def is_node_hazard(self) -> bool:
        return self.interval.layer is Layer.CYBER_PHYSICAL

    @property
    def injected_layers(self) -> set[Layer]:
        return {injection.layer for injection in self.interval.injections}

    @property
    def recovery_status(self) -> RecoveryStatus:
        return RecoveryStatus.from_metrics(self.resilience)

    @cached_property
    def _timed_findings(self) -> list[tuple[float, Finding]]:
        """The (timestamp, finding) pairs of `incidents`, and of the guard on `tasks`.

        Both are needed: a hazard may be too short to open an incident, or occur within an open one.
        """
        timed_findings = [
            (incident.opened_at, finding)
            for incident in self.incidents
            for finding in incident.findings
        ]
        if not self.is_node_hazard:
            timed_findings += [
                (task.ended_at, finding_from_proto(finding))
                for task in self.tasks
                if task.prediction
                for finding in task.prediction.findings
            ]
        return timed_findings

    @property
    def findings(self) -> list[Finding]:
        """The incidents' findings, plus the first of each other kind in at least half of
        `tasks`.
        """
        findings = [finding for incident in self.incidents for finding in incident.findings]
        counts = Counter(finding.kind for _, finding in self._timed_findings)
        for _, finding in self._timed_findings:
            is_majority = 2 * counts[finding.kind] >= len(self.tasks)
            if is_majority and all(finding.kind is not other.kind for other in findings):
                findings.append(finding)
        return findings

    @property
    def diagnosed_modes(self) -> set[str]:
        return {finding.mode for finding in self.findings if finding.mode}

    def compute_time_to_detect_s(self, layer: Layer | None = None) -> float | None:
        """Return the time until the first finding in `layer`, by default in any injected layer.

        An imbalance finding is advisory, so it counts only if imbalance is the sole hazard.
        """
        layers = {layer} if layer else self.injected_layers
        timestamps = [
            timestamp
            for timestamp, finding in self._timed_findings
            if finding.kind.layer in layers
            and (finding.kind is not Kind.IMBALANCE or self.interval.kinds == [Kind.IMBALANCE])
        ]
        return min(timestamps) - self.interval.started_at if timestamps else None

    @property
    def mitigated_layers(self) -> set[Layer]:
        """The injected layers in which an incident was opened and a mitigation applied."""
        mitigated_ids = {mitigation.mitigation.incident_id for mitigation in self.mitigations}
        return self.injected_layers & {
            incident.layer for incident in self.incidents if incident.id in mitigated_ids
        }

    @property
    def time_to_repair_s(self) -> float | None:
        match self.resilience:
            case ResilienceMetrics(t2=float(t2), t3=float(t3)):
                return t3 - t2
        return None

    def count_tasks_with_status(self, status: Status) -> int:
        """Count the tasks whose worst window has `status`, and that had no active mitigation."""
        unmitigated_tasks = (
            task for task in self.tasks if task.prediction and not task.attempts[-1].mitigated
        )
        return (
            0
            if self.is_node_hazard
            else sum(int(task.status.max()) == status for task in unmitigated_tasks)
        )


class IncidentAnalyzer:
    def __init__(self, run: RunHistory) -> None:
        self._run = run
        self._incidents, self._mitigations = defaultdict(list), defaultdict(list)
        for incident in run.incidents:
            self._incidents[incident.subject].append(incident)
        for mitigation in run.mitigations:
            self._mitigations[mitigation.mitigation.incident_id].append(mitigation)
        self._failed_tasks, self._answered_tasks = defaultdict(list), defaultdict(list)
        for task in run.tasks:
            if task.prediction and task.outcome:
                self._answered_tasks[task.ground_truth.policy, task.outcome.result.node].append(
                    task
                )
            failed_nodes = {attempt.node for attempt in task.attempts if attempt.failure_reason}
            for node in failed_nodes or ([] if task.prediction else [task.context.node]):
                self._failed_tasks[task.ground_truth.policy, node].append(task)
        # An interval's grace period ends when the next interval on the same target starts.
        self._attribution_deadlines: dict[str, float] = {}
        next_start_times: dict[tuple[str, bool], float] = {}
        for interval in reversed(run.intervals.values()):
            target = interval.machine, interval.layer is Layer.CYBER_PHYSICAL
            grace_s = MAX_DIAGNOSIS_DELAY_S if interval.is_gray_failure else ATTRIBUTION_GRACE_S
            self._attribution_deadlines[interval.id] = min(
                interval.ended_at + grace_s, next_start_times.get(target, math.inf)
            )
            next_start_times[target] = interval.started_at

    def find_incidents(self, interval: InjectionInterval, subject: str) -> list[Incident]:
        start, end = self._get_attribution_range(interval)
        return [
            incident for incident in self._incidents[subject] if start <= incident.opened_at <= end
        ]

    def find_node_incidents(self, interval: InjectionInterval) -> list[Incident]:
        """Return the incidents that the node or link hazard `interval` explains.

        Those of corrupt output include the machines' incidents that were detected on its node.
        """
        node = self._run.config.preferred_nodes[interval.machine]
        subjects = self._incidents if Mode.CORRUPT_OUTPUT in interval.modes else [node]
        return [
            incident
            for subject in subjects
            for incident in self.find_incidents(interval, subject)
            if node in (incident.subject, incident.node)
        ]

    def analyze_interval(self, interval: InjectionInterval, policy: str) -> IncidentAnalysis:
        if interval.layer is Layer.CYBER_PHYSICAL:
            return self._analyze_node_interval(interval, policy)
        shadow_machine = format_shadow_name(interval.machine, policy)
        tasks = self._run.get_affected_tasks(interval, policy)
        incidents = self.find_incidents(interval, shadow_machine)
        mitigations = [row for incident in incidents for row in self._mitigations[incident.id]]
        mitigated_at = min((row.applied_at for row in mitigations), default=None)
        resilience = self._compute_metrics(
            interval, shadow_machine, [task.ended_at for task in tasks], mitigated_at
        )
        return IncidentAnalysis(
            interval, policy, shadow_machine, tasks, incidents, mitigations, 0, resilience
        )

    def _analyze_node_interval(self, interval: InjectionInterval, policy: str) -> IncidentAnalysis:
        """Attribute the node's failed or corrupted tasks to `interval`, and measure the worst-hit
        machine.
        """
        run, (start, end) = self._run, self._get_attribution_range(interval)
        node, reflexes = run.config.preferred_nodes[interval.machine], run.config.policies[policy]
        is_monitored = reflexes.moves or reflexes.guard != "off"
        incidents = self.find_incidents(interval, node) if is_monitored else []
        enforced_incidents = incidents if reflexes.moves and reflexes.heeds_quarantine else ()
        mitigations = [
            row for incident in enforced_incidents for row in self._mitigations[incident.id]
        ]
        failure_times, retry_times = defaultdict(list), []
        for task in self._failed_tasks[policy, node]:
            if start <= task.ended_at <= end or interval.id in task.context.interval_ids:
                failure_times[format_shadow_name(task.context.machine, policy)].append(
                    task.first_lost_at or task.ended_at
                )
                retry_times += [attempt.sent_at for attempt in task.attempts[1:2]]
        if Mode.CORRUPT_OUTPUT in interval.modes:
            for task in self._answered_tasks[policy, node]:
                if start <= task.ended_at <= interval.ended_at:
                    shadow_machine = format_shadow_name(task.context.machine, policy)
                    failure_times[shadow_machine].append(task.ended_at)
        mitigated_at = min([*retry_times, *(row.applied_at for row in mitigations)], default=None)
        metrics_by_machine = {
            machine: self._compute_metrics(interval, machine, times, mitigated_at)
            for machine, times in failure_times.items()
        }
        durations = {
            machine: (metrics.t3 is None, metrics.fd or 0)
            for machine, metrics in metrics_by_machine.items()
            if metrics
        }
        machine = max(
            durations,
            key=durations.__getitem__,
            default=format_shadow_name(interval.machine, policy),
        )
        tasks, retry_count = run.get_affected_tasks(interval, policy), len(retry_times)
        return IncidentAnalysis(
            interval,
            policy,
            machine,
            tasks,
            incidents,
            mitigations,
            retry_count,
            metrics_by_machine.get(machine),
        )

    def _get_attribution_range(self, interval: InjectionInterval) -> tuple[float, float]:
        return interval.started_at, max(self._attribution_deadlines[interval.id], interval.ended_at)

    def _compute_metrics(
        self,
        interval: InjectionInterval,
        shadow_machine: str,
        timestamps: list[float],
        mitigated_at: float | None,
    ) -> ResilienceMetrics | None:
        """Return metrics over the degradations that contain any of `timestamps`, or None."""
        degradations, matches = self._run.degradations[shadow_machine], []
        for timestamp in sorted(timestamps):
            index = bisect.bisect(degradations, timestamp, key=attrgetter("t1")) - 1
            if index >= 0 and timestamp < (degradations[index].t3 or math.inf):
                matches.append((timestamp, index))
        if not matches:
            return None
        (t1, first_index), (_, last_index) = matches[0], matches[-1]
        neighbours = degradations[max(first_index - 1, 0) : last_index + 2]
        return compute_resilience_metrics(
            self._run.curves[shadow_machine],
            DegradationInterval(t1, degradations[last_index].t3),
            mitigated_at,
            neighbours,
            self._run.parameters.delta_s,
            interval.ended_at,
            self._run.steady_performance[shadow_machine],
        )
