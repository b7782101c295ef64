"""Detects a machine's incidents from the guard's findings, labels, sources and its bundle."""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from orchestrator.core.dispatch import CLOUD_NODE
from orchestrator.core.events import (
    BatchChecked,
    BundleActivated,
    LabelsReceived,
    SourceStatusChanged,
)
from orchestrator.core.incidents import Incident, Topic
from orchestrator.core.policy import Reflexes
from orchestrator.diagnosis.channel_dropouts import DropoutTracker
from orchestrator.diagnosis.class_balance import ClassBalanceTracker
from pipelines.data.name_matching import format_list
from pipelines.guard.answer import Finding
from pipelines.kinds import Kind

BATCH_TOPICS = (Topic.SOURCE, Topic.BALANCE, Topic.PIPELINES)
_REVISE_AFTER_BATCHES = 4
MIN_LABELLED_WINDOWS, MAX_LABELLED_WINDOWS = 40, 200
OPEN_ACCURACY_THRESHOLD, CLOSE_ACCURACY_THRESHOLD = 0.6, 0.75
"""Limits on the accuracy of the trusted predictions for the latest labelled windows."""


@dataclass(slots=True)
class _StreakCounter:
    """The recent batches of one machine's source, on one topic."""

    recent_findings: deque[tuple[Finding, ...]] = field(
        default_factory=lambda: deque(maxlen=_REVISE_AFTER_BATCHES)
    )
    """The findings of the last few batches of the current flagged streak."""
    flagged_streak: int = 0
    clean_streak: int = 0
    last_closed_incident: Incident | None = None
    clean_count_since_close: int = 0

    def add_batch(self, findings: tuple[Finding, ...]) -> None:
        if findings:
            self.recent_findings.append(findings)
            self.flagged_streak, self.clean_streak = self.flagged_streak + 1, 0
        else:
            self.recent_findings.clear()
            self.flagged_streak, self.clean_streak = 0, self.clean_streak + 1
            self.clean_count_since_close += 1


class MachineIncidentDetector:
    def __init__(self, task_options: Mapping[str, Reflexes]) -> None:
        self._task_options = task_options
        self._streaks: defaultdict[tuple[str, Topic, bool], _StreakCounter] = defaultdict(
            _StreakCounter
        )
        self._dropouts: defaultdict[str, DropoutTracker] = defaultdict(DropoutTracker)
        self._balances: defaultdict[str, ClassBalanceTracker] = defaultdict(ClassBalanceTracker)
        self._recent_labels: defaultdict[str, deque[tuple[bool, str]]] = defaultdict(
            lambda: deque(maxlen=MAX_LABELLED_WINDOWS)
        )

    def handle_incident_closed(self, incident: Incident) -> None:
        self._streaks[incident.subject, incident.topic, False] = _StreakCounter(
            last_closed_incident=incident
        )
        self._streaks.pop((incident.subject, incident.topic, True), None)

    def evaluate_batch(
        self, topic: Topic, event: BatchChecked, incident: Incident | None
    ) -> Incident | None:
        """Return the machine's incident on `topic` after `event`, given its open `incident`."""
        task_options = self._task_options[event.machine]
        is_standby = event.standby and topic is Topic.SOURCE
        streak = self._streaks[event.machine, topic, is_standby]
        streak.add_batch(self._select_findings(topic, event))
        confirmed = streak.flagged_streak >= task_options.opens_after
        maskable_channels: tuple[str, ...] = ()
        if topic is Topic.SOURCE and not is_standby:
            maskable_channels = self._select_maskable_channels(event, incident)
        if incident is None:
            if is_standby or not (confirmed or (maskable_channels and streak.flagged_streak)):
                return None
            incident = _open_incident(topic, event, streak, task_options)
            return replace(incident, maskable_channels=maskable_channels)
        if is_standby:
            return replace(incident, standby_affected=True) if confirmed else incident
        if topic is Topic.PIPELINES:
            # A disabled pipeline does not run, so only probes can close this incident.
            latest_findings = streak.recent_findings[-1] if confirmed else ()
            new_findings = [
                finding
                for finding in latest_findings
                if set(finding.pipelines) - incident.pipelines
            ]
            return replace(incident, findings=(*incident.findings, *new_findings))
        min_clean_count = task_options.closes_after * incident.backoff_factor
        if streak.clean_streak >= min_clean_count and not maskable_channels:
            return replace(incident, closed_at=event.at)
        if maskable_channels != incident.maskable_channels:
            incident = replace(incident, maskable_channels=maskable_channels)
        if streak.flagged_streak >= _REVISE_AFTER_BATCHES:
            findings = _select_majority_findings(streak.recent_findings)
            if _get_finding_keys(findings) != _get_finding_keys(incident.findings):
                return replace(incident, findings=findings)
        return incident

    def evaluate_labels(self, event: LabelsReceived, incident: Incident | None) -> Incident | None:
        """Return the machine's `Topic.LABELS` incident, which covers errors the guard missed."""
        recent_labels = self._recent_labels[event.machine]
        recent_labels.extend(zip(event.correct, event.new_classes, strict=True))
        correctness = [is_correct for is_correct, _ in recent_labels]
        if len(correctness) < MIN_LABELLED_WINDOWS:
            return incident
        accuracy = sum(correctness) / len(correctness)
        if incident and accuracy >= CLOSE_ACCURACY_THRESHOLD:
            return replace(incident, closed_at=event.at)
        if incident or accuracy >= OPEN_ACCURACY_THRESHOLD:
            return incident
        evidence = (
            f"labels agree with {accuracy:.0%} of the last {len(correctness)} trusted answers"
        )
        if new_classes := Counter(name for _, name in recent_labels if name):
            evidence += (
                f"; {new_classes.total()} are labelled {format_list(list(new_classes), 3)}, which "
                "the bundle has no class for: retrain it, or correct the labels"
            )
        findings = (Finding(event.cause, 2, 1 - accuracy, evidence),)
        return Incident(Topic.LABELS, event.machine, event.node, event.at, findings)

    def _select_findings(self, topic: Topic, event: BatchChecked) -> tuple[Finding, ...]:
        findings = tuple(f for f in event.findings if Topic.from_kind(f.kind) is topic)
        if topic is Topic.BALANCE and not self._balances[event.machine].add_batch(
            event.at, event.majority_fraction, is_flagged=bool(findings)
        ):
            return ()
        return findings

    def _select_maskable_channels(
        self, event: BatchChecked, incident: Incident | None
    ) -> tuple[str, ...]:
        dropouts, task_options = self._dropouts[event.machine], self._task_options[event.machine]
        dropouts.add_batch(event.maskable_channels)
        return dropouts.select_failed_channels(
            incident.maskable_channels if incident else (),
            task_options.opens_after,
            task_options.closes_after * (incident.backoff_factor if incident else 1),
        )


def evaluate_source(
    topic: Topic, event: SourceStatusChanged, incident: Incident | None
) -> Incident | None:
    """Return the incident on `topic` after `event`, which the source has already debounced."""
    error = event.last_rejection if topic is Topic.REJECTED else event.error
    if not error:
        return incident and replace(incident, closed_at=event.at)
    findings = (Finding(Kind.SENSOR_FAILURE, 2 if topic is Topic.SILENCE else 1, 1.0, error),)
    if incident:
        return replace(incident, findings=findings)
    return Incident(topic, event.machine, event.node, event.at, findings)


def evaluate_bundle(event: BundleActivated, incident: Incident | None) -> Incident | None:
    """Return the machine's `Topic.ALARMS` incident, which lasts until another bundle is active."""
    if not event.suppressed_classes:
        return incident and replace(incident, closed_at=event.at)
    evidence = (
        f"the bundle has no healthy class, so {format_list(event.suppressed_classes)} raise no "
        "alarm. Train it with --healthy or, if none is a fault, set `alarm: {unknown_only: true}`"
    )
    findings = (Finding(Kind.SHIFT, 2, 1.0, evidence),)
    if incident:
        return replace(incident, findings=findings)
    return Incident(Topic.ALARMS, event.machine, CLOUD_NODE, event.at, findings)


def _open_incident(
    topic: Topic, event: BatchChecked, streak: _StreakCounter, task_options: Reflexes
) -> Incident:
    """Return a new incident. It counts as a flap if few clean batches followed the last one."""
    flap_count = 0
    if last_closed := streak.last_closed_incident:
        min_clean_count = (
            1
            if topic is Topic.PIPELINES
            else (task_options.closes_after - 1) * last_closed.backoff_factor + 1
        )
        flap_count = (
            last_closed.flap_count + 1 if streak.clean_count_since_close < min_clean_count else 0
        )
    findings = _select_majority_findings(streak.recent_findings)
    return Incident(topic, event.machine, event.node, event.at, findings, flap_count=flap_count)


def _select_majority_findings(batches: Sequence[tuple[Finding, ...]]) -> tuple[Finding, ...]:
    """Return the latest finding of each kind in a majority of `batches`, else of the commonest."""
    latest_by_kind = {finding.kind: finding for findings in batches for finding in findings}
    counts = Counter(kind for findings in batches for kind in {f.kind for f in findings})
    min_count = min(len(batches) // 2 + 1, max(counts.values()))
    return tuple(finding for kind, finding in latest_by_kind.items() if counts[kind] >= min_count)


def _get_finding_keys(findings: tuple[Finding, ...]) -> set[tuple[object, ...]]:
    return {(finding.kind, finding.level, finding.channels) for finding in findings}
