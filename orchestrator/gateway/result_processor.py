"""Derives a machine's counters, alarms and diagnosis events from results, labels and sources."""

import bisect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from fognode.window_store import WindowStore
from fognode.wire.errors import PlantError
from fognode.wire.result import Result, get_real_result
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.events import BatchChecked, EventQueue, SourceStatusChanged
from orchestrator.core.incidents import Topic
from orchestrator.core.injections import InjectionTracker
from orchestrator.gateway.alarm_recorder import AlarmRecorder
from orchestrator.gateway.label_events import build_label_event
from orchestrator.gateway.label_validation import normalize_labels
from orchestrator.gateway.performance_tracker import PerformanceTracker
from orchestrator.gateway.prediction_counters import PredictionCounters
from orchestrator.gateway.request_validation import TaskRequest
from orchestrator.history.results import list_labelled_results
from orchestrator.history.writer import HistoryWriter
from orchestrator.serving.bundle_archive import BundleMetadata
from orchestrator.serving.plant_config import MachineConfig
from pipelines.kinds import Kind

LATENCY_BOUNDS_S = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0)
_MAX_REASON_LENGTH = 1000
_SAMPLE_AFTER_CLEAN_BATCHES, _CLEAN_SAMPLE_INTERVAL_S = 100, 0.01


@dataclass(slots=True)
class _MachineCounters:
    """One machine's task counters. All but `predictions` are named as in `pb.MachineStatus`."""

    window_counts: list[int] = field(default_factory=lambda: [0] * len(pb.Status.keys()))
    prediction_count: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    latency_counts: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BOUNDS_S) + 1))
    latency_sum_s: float = 0.0
    last_prediction_at: float = 0.0
    predictions: PredictionCounters = field(default_factory=PredictionCounters)

    def build_status(self) -> pb.MachineStatus:
        status = pb.MachineStatus(
            **{name: getattr(self, name) for name in self.__slots__ if name != "predictions"}
        )
        status.MergeFrom(self.predictions.build_status())
        return status

    def add_prediction(self, statuses: bytes, now: float) -> None:
        self.prediction_count, self.last_prediction_at = self.prediction_count + 1, now
        for status in set(statuses):
            self.window_counts[status] += statuses.count(status)

    def add_latency(self, latency_s: float) -> None:
        self.latency_counts[bisect.bisect_left(LATENCY_BOUNDS_S, latency_s)] += 1
        self.latency_sum_s += latency_s


class ResultProcessor:
    def __init__(
        self,
        machines: Mapping[str, MachineConfig],
        history: HistoryWriter,
        window_store: WindowStore,
        injections: InjectionTracker,
        events: EventQueue,
        clock: Callable[[], float],
    ) -> None:
        self._events, self._history, self._window_store = events, history, window_store
        self._machines, self._injections, self._clock = machines, injections, clock
        self._real_finding_streaks: dict[str, dict[Topic, int]] = {}
        self._counters = {
            name: _MachineCounters() for name, machine in machines.items() if not machine.is_shadow
        }
        self._source_statuses: dict[str, dict[bool, pb.SourceStatus]] = {
            name: {} for name in self._counters
        }
        self._clean_streaks: dict[tuple[str, bool], tuple[int, float]] = {}
        self.alarm_recorder = AlarmRecorder(machines, history, clock())
        self.performance = PerformanceTracker()
        for row in list_labelled_results(history.read_connection):
            if row.labels and (real_row := row.get_real_row()):
                self.performance.record_labels(row.machine, real_row.result, row.labels)

    def set_machines(self, machines: Mapping[str, MachineConfig]) -> None:
        """Replace the machines after a reload. One that stays keeps its counters and alarms."""
        for name in self._machines.keys() - machines.keys():
            self.performance.reset_machine(name)
        self._source_statuses = {
            name: self._source_statuses[name]
            if name in self._machines and self._machines[name].sources == machine.sources
            else {}
            for name, machine in machines.items()
        }
        self._counters = {name: self._counters.get(name) or _MachineCounters() for name in machines}
        self._machines = machines
        self.alarm_recorder.set_machines(machines, self._clock())

    def build_machine_status(self, machine: str) -> pb.MachineStatus:
        """Return a status that holds only the counters and the source statuses of `machine`."""
        status = pb.MachineStatus(
            sources=self._source_statuses[machine].values(),
            estimated_f1=self.performance.get_estimate(machine),
        )
        status.MergeFrom(self._counters[machine].build_status())
        return status

    def enqueue_findings(self, event: BatchChecked, injected: bool) -> None:
        """Queue `event` for diagnosis. A long, fast run of clean batches is downsampled."""
        key = event.machine, event.standby
        streak, queued_at = (0, 0.0) if event.findings else self._clean_streaks.get(key, (0, 0.0))
        if streak < _SAMPLE_AFTER_CLEAN_BATCHES or event.at - queued_at > _CLEAN_SAMPLE_INTERVAL_S:
            self._events.append(event)
            self._clean_streaks[key] = streak + (not event.findings), event.at
        if not injected:
            for finding in event.findings:
                self._injections.record_real_finding(
                    event.machine, Topic.from_kind(finding.kind), event.at
                )

    def is_machine_in_drill(self, machine: str) -> bool:
        return self._injections.is_machine_in_drill(machine, self._clock())

    def count_rejection(self, machine: str, code: str) -> None:
        if counters := self._counters.get(machine):
            counters.errors[code] += 1

    def record_result(
        self,
        machine: str,
        bundle: BundleMetadata,
        result: pb.Result,
        latency_s: float | None,
        now: float,
        agent_alarms: pb.AlarmList | None = None,
    ) -> None:
        if (counters := self._counters.get(machine)) is None:
            return
        self.alarm_recorder.observe_result(machine, result, bundle.healthy_class, now, agent_alarms)
        if latency_s is not None and not result.drill:
            counters.add_latency(latency_s)
        if result.HasField("error"):
            counters.errors[result.error.code] += 1
            return
        if (real_result := get_real_result(result)) is not None:
            counters.add_prediction(real_result.prediction.status, now)
            counters.predictions.add_prediction(real_result.prediction, real_result.class_names)
            self.performance.record_prediction(machine, real_result.prediction)
            if result.drill:
                self._record_real_findings(machine, real_result, now)

    def retain_windows(
        self, request: TaskRequest, bundle: BundleMetadata, result: pb.Result, now: float
    ) -> None:
        if (machine := request.task.machine) in self._counters and result.HasField("prediction"):
            self._window_store.try_store_windows(
                result.task_id, machine, bundle.channels, request.to_array(), result, now
            )

    def record_revocations(self, node: str, revocations: Iterable[pb.ProbeRevocation]) -> None:
        """Flag the results that `node` made between a passed probe and a failed one."""
        for revocation in revocations:
            if probe_id := revocation.probe_id:
                reason = revocation.reason[:_MAX_REASON_LENGTH]
                self._history.record_probe_revocation(probe_id, node, reason, self._clock())
                self._window_store.revoke_probe(probe_id)

    def update_source_status(self, node: str, status: pb.SourceStatus) -> None:
        if (statuses := self._source_statuses.get(status.machine)) is None:
            return
        previous, statuses[status.standby] = statuses.get(status.standby), status
        if previous and previous.HasField("rows") and not status.HasField("rows"):
            status.rows.CopyFrom(previous.rows)  # Such as while its agent is offline.
        if previous is None or (previous.error, previous.rejected) != (
            status.error,
            status.rejected,
        ):
            rejected = [text for source in statuses.values() for text in source.rejected]
            fields = node, status.machine, status.standby, status.error
            self._events.append(SourceStatusChanged(self._clock(), *fields, "".join(rejected[-1:])))

    async def record_labels(
        self, request: pb.LabelRequest, active_bundles: Mapping[str, BundleMetadata]
    ) -> pb.LabelResponse:
        stored = self._history.find_task(request.task_id)
        message = pb.Result.FromString(stored.result or b"" if stored else b"")
        if not (stored and message.HasField("prediction")):
            raise PlantError("unknown_task", f"no task {request.task_id!r} has a stored prediction")
        self._history.commits.check_writable()
        classes, message = message.class_names[:], get_real_result(message) or message
        result, now = Result.from_proto(message), self._clock()
        labels = normalize_labels(
            request.labels, classes, len(result.labels), allow_new_classes=request.allow_new_classes
        )
        new_classes = set(labels) - {*classes, "unknown"}
        self._history.record_labels(stored.sequence_number, labels, now)
        self._window_store.set_labels(request.task_id, labels)
        if not result.drill:
            bundle = active_bundles.get(stored.machine)
            self.performance.record_labels(stored.machine, message, labels)
            self._events.append(build_label_event(now, stored.machine, message, labels, bundle))
        await self._history.commits.flush()
        return pb.LabelResponse(new_classes=sorted(new_classes))

    def _record_real_findings(self, machine: str, real_result: pb.Result, now: float) -> None:
        """Mark a topic as real once `real_result`s of a drill have had its findings for as long
        as it takes to open an incident. One false finding must not make the drill page anybody.
        """
        findings = real_result.prediction.findings
        topics = {Topic.from_kind(Kind(finding.kind)) for finding in findings}
        previous_streaks = self._real_finding_streaks.get(machine, {})
        streaks = {topic: previous_streaks.get(topic, 0) + 1 for topic in topics}
        self._real_finding_streaks[machine] = streaks
        for topic, streak in streaks.items():
            if streak >= self._machines[machine].routing.task_options.opens_after:
                self._injections.record_real_finding(machine, topic, now)
