"""The `Sink` of an agent: it runs inference locally, and sends only results to the gateway."""

import math
from collections import deque
from collections.abc import Callable, Sequence

from fognode.executor import InferenceExecutor
from fognode.inference_jobs import InferenceJob
from fognode.serde import annotate_mitigations, fill_real_result
from fognode.sources.alarm_tracker import AlarmFeed, AlarmTracker, decode_alarm_rule
from fognode.sources.batching import SourceBatch
from fognode.sources.spool import Spool, SpooledMessage
from fognode.window_store import WindowStore
from fognode.wire.tensors import encode_times
from fognode.wire.v1 import fogward_pb2 as pb
from pipelines.arrays import Windows
from pipelines.bundle import BundleManifest

type SendFunction = Callable[[pb.NodeEvents], bool]
"""Enqueues a message for the gateway. Returns False if the agent is disconnected."""


class LocalInferenceSink:
    max_spooled_messages = math.inf

    def __init__(
        self,
        assignment: pb.SourceAssignment,
        executor: InferenceExecutor,
        window_store: WindowStore,
        send: SendFunction,
        alarm_feed: AlarmFeed,
    ) -> None:
        self.assignment, self.window_store = assignment, window_store
        """Another thread may replace either attribute at any time."""
        self._executor, self._send, self._clock = executor, send, alarm_feed.clock
        self._active_assignment = pb.SourceAssignment()
        self.uncommitted_offsets: dict[str, bytes | None] = {}
        self._alarm_tracker = AlarmTracker(assignment.machine, alarm_feed)
        self._recent_probe_ids: deque[int] = deque(maxlen=4)
        """Those of the last results, while they are not revoked."""

    def restore_state(self, spool: Spool) -> None:
        self._alarm_tracker.restore_state(spool)

    def handle_commit(self) -> None:
        self._alarm_tracker.publish_alarms()

    def get_manifest(self) -> BundleManifest:
        assignment = self.assignment
        if assignment.bundle != self._active_assignment.bundle:
            self._manifest = self._executor.load_bundle(assignment.bundle).manifest
        self._active_assignment = assignment
        return self._manifest

    def read_reference_windows(self) -> Windows:
        return self._executor.load_bundle(self._active_assignment.bundle).reference.x

    def encode_batches(
        self, batches: Sequence[SourceBatch], first_sequence_number: int
    ) -> list[SpooledMessage]:
        jobs = [self._build_jobs(batch, 2 * index) for index, batch in enumerate(batches)]
        results_by_attempt = {
            attempt_result.attempt: attempt_result
            for attempt_result in self._executor.run_jobs(
                [job for batch_jobs in jobs for job in batch_jobs]
            )
        }
        if self.assignment.bundle != self._active_assignment.bundle and any(
            attempt_result.error for attempt_result in results_by_attempt.values()
        ):
            raise InterruptedError  # A rollout evicted the bundle during inference.
        messages = []
        for sequence_number, (batch, (job, *check_jobs)) in enumerate(
            zip(batches, jobs, strict=True), first_sequence_number
        ):
            request, digest = job.request, batch.compute_digest()
            agent_result = pb.AgentResult(
                machine=request.machine, digest=digest, from_standby=request.standby
            )
            result = agent_result.result
            result.task_id = batch.build_task_id(request.machine, sequence_number, digest)
            result.observed_at = batch.observed_at
            result.window_observed_at = encode_times(batch.window_observed_at)
            self._fill_result(result, job, results_by_attempt[request.attempt])
            for check_result in (
                results_by_attempt[check_job.request.attempt] for check_job in check_jobs
            ):
                agent_result.primary_checked = not check_result.error
                agent_result.primary_findings.extend(check_result.prediction.findings)
            self.uncommitted_offsets |= self._alarm_tracker.observe_result(
                agent_result,
                decode_alarm_rule(self._active_assignment),
                self._manifest.healthy_class,
                self._active_assignment.operator_overrides.closed_alarm_id,
            )
            self._attach_revocations(agent_result)
            content = agent_result.SerializeToString()
            messages.append(
                SpooledMessage(sequence_number, result.task_id, content, result.error.message)
            )
        return messages

    def send_messages(self, messages: Sequence[SpooledMessage]) -> bool:
        return self._send(decode_results(messages))

    def report_states(self, states: Sequence[pb.SourceStatus]) -> None:
        self._send(pb.NodeEvents(sources=states))

    def _attach_revocations(self, agent_result: pb.AgentResult) -> None:
        """Add the revocations of this machine's last results, so that they are spooled too."""
        result, recent_ids = agent_result.result, self._recent_probe_ids
        for probe_id in (result.prediction.probe_id, result.real_result.prediction.probe_id):
            if probe_id and probe_id not in recent_ids:
                recent_ids.append(probe_id)
        for revocation in self._executor.probe_monitor.find_revocations(recent_ids):
            agent_result.probe_revocations.append(revocation)
            recent_ids.remove(revocation.probe_id)

    def _build_jobs(self, batch: SourceBatch, first_attempt_id: int) -> list[InferenceJob]:
        """Return the prediction job and, if it uses the standby, a job to check the primary."""
        assignment = self._active_assignment
        inputs: list[tuple[Windows, Windows | None, bool]] = [
            (batch.windows, batch.context, batch.from_standby)
        ]
        if assignment.use_standby and batch.standby is not None:
            inputs.insert(0, (batch.standby, batch.standby_context, True))
        jobs: list[InferenceJob] = []
        for windows, context, is_standby in inputs:
            request = pb.InferenceRequest(
                attempt=first_attempt_id + len(jobs),
                machine=assignment.machine,
                bundle=assignment.bundle,
                guard_mode=assignment.guard_mode,
                disabled_pipelines=assignment.disabled_pipelines,
                disabled_channels=assignment.disabled_channels,
                out_of_service_channels=assignment.operator_overrides.out_of_service_channels,
                standby=is_standby,
            )
            jobs.append(InferenceJob(request, windows, context))
        return jobs

    def _fill_result(
        self, result: pb.Result, job: InferenceJob, attempt_result: pb.AttemptResult
    ) -> None:
        request, result.drill = job.request, attempt_result.drill
        if attempt_result.error:
            result.error.code, result.error.message = "node_error", attempt_result.error
            return
        result.prediction.CopyFrom(attempt_result.prediction)
        result.class_names.extend(self._manifest.classes)
        fill_real_result(result, attempt_result, self._manifest.classes)
        annotate_mitigations(
            result.prediction, request.standby, request.disabled_pipelines, request.guard_mode
        )
        self.window_store.try_store_windows(
            result.task_id,
            request.machine,
            self._manifest.channels,
            job.windows,
            result,
            self._clock(),
        )


def decode_results(messages: Sequence[SpooledMessage]) -> pb.NodeEvents:
    return pb.NodeEvents(
        agent_results=[pb.AgentResult.FromString(message.content) for message in messages]
    )
