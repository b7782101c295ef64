"""Builds a node's inference request for an attempt, and the result from its reply.

Both apply the attempt's routing overrides: the result is annotated with each mitigation used.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fognode.serde import annotate_mitigations, downgrade_status, fill_real_result
from fognode.wire.framing import NodeCommandFrame
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.attempts import Attempt, AttemptType
from orchestrator.core.incidents import Topic
from orchestrator.gateway.request_validation import TaskRequest
from orchestrator.gateway.response_validation import validate_findings, validate_prediction
from orchestrator.gateway.task_manager import InFlightTask
from orchestrator.serving.bundle_archive import BundleMetadata
from orchestrator.serving.plant_config import MachineConfig
from pipelines.guard.answer import Finding


class InferenceRequestBuilder:
    def __init__(
        self,
        machines: Mapping[str, MachineConfig],
        bundles: Mapping[str, BundleMetadata],
        in_flight: Mapping[str, InFlightTask],
        is_machine_in_drill: Callable[[str], bool],
        operator_overrides: Mapping[str, pb.OperatorOverrides],
    ) -> None:
        self._operator_overrides = operator_overrides
        self._is_machine_in_drill = is_machine_in_drill
        self._machines, self._bundles, self._in_flight = machines, bundles, in_flight
        self._donor_requests: dict[str, TaskRequest] = {}
        """Each donor's latest batch without a source hazard."""
        self.refresh_substitute_machines()

    def refresh_substitute_machines(self) -> None:
        """Recompute which machines may donate data. Call this whenever the machines change."""
        self._donors = {name for m in self._machines.values() for name in m.resources.similar}
        self._donor_requests = {
            name: r for name, r in self._donor_requests.items() if name in self._donors
        }

    def get_guard_mode(self, attempt: Attempt) -> pb.InferenceRequest.GuardMode.ValueType:
        """Return the machine's guard mode, or `OFF` with a donor: findings would be the donor's."""
        if attempt.overrides.data_donor or attempt.overrides.pipeline_donor:
            return pb.InferenceRequest.OFF
        return self._machines[attempt.machine].guard_mode

    def append_work(self, attempt: Attempt, commands: NodeCommandFrame) -> None:
        overrides = attempt.overrides
        if attempt.type is AttemptType.PROBE:
            digest = self._bundles[attempt.machine].digest if attempt.machine else ""
            commands.message.probes.add(attempt=attempt.id, machine=attempt.machine, bundle=digest)
            return
        request = self._in_flight[attempt.task_id].request
        shape = request.task.windows.shape[:]
        own_windows = request.standby if overrides.use_standby else request.windows
        if overrides.data_donor in self._donor_requests:
            commands.blobs.append(
                np.resize(self._donor_requests[overrides.data_donor].to_array(), shape).tobytes()
            )
        else:
            commands.blobs.append(own_windows)
        inference = commands.message.inference_requests.add(attempt=attempt.id)
        self._fill_request(inference, attempt)
        if self._machines[attempt.machine].is_shadow or attempt.type is not AttemptType.INFERENCE:
            inference.drill_only = True
        elif overrides.data_donor or overrides.pipeline_donor:
            own_overrides = replace(overrides, data_donor="", pipeline_donor="")
            self._fill_request(inference.own_request, attempt._replace(overrides=own_overrides))
            inference.own_windows.shape.extend(shape)
            inference.own_windows.data = bytes(own_windows)
            inference.in_drill = self._is_machine_in_drill(attempt.machine)

    def _fill_request(self, inference: pb.InferenceRequest, attempt: Attempt) -> None:
        task, overrides = self._in_flight[attempt.task_id].request.task, attempt.overrides
        inference.shape.extend(task.windows.shape[:])
        inference.bundle = self._get_bundle(attempt).digest
        inference.guard_mode = guard_mode = self.get_guard_mode(attempt)
        inference.standby = overrides.use_standby or task.from_standby
        if task.HasField("context") and guard_mode != pb.InferenceRequest.OFF:
            uses_standby_context = overrides.use_standby and task.HasField("standby_context")
            inference.context.CopyFrom(
                task.standby_context if uses_standby_context else task.context
            )
        if self._machines[attempt.machine].include_features:
            inference.include_features = attempt.type is not AttemptType.SOURCE_CHECK
        if not overrides.pipeline_donor:
            inference.machine = attempt.machine
            inference.disabled_pipelines.extend(overrides.disabled_pipelines)
        if overrides.disabled_channels:
            inference.disabled_channels.extend(overrides.disabled_channels)
        operator_overrides = self._operator_overrides.get(attempt.machine)
        if operator_overrides and overrides.data_donor not in self._donor_requests:
            inference.out_of_service_channels.extend(operator_overrides.out_of_service_channels)

    def validate_attempt_result(self, attempt: Attempt, attempt_result: pb.AttemptResult) -> str:
        """Return a description of what is invalid in `attempt_result`, or "" if nothing is."""
        prediction = attempt_result.prediction
        if attempt.type is not AttemptType.INFERENCE:
            return validate_findings(prediction.findings)
        task = self._in_flight[attempt.task_id]
        window_count = task.request.task.windows.shape[0]
        class_count = len(self._get_bundle(attempt).classes)
        violation = validate_prediction(prediction, window_count, class_count)
        if violation or not attempt_result.HasField("real_prediction"):
            return violation
        return validate_prediction(
            attempt_result.real_prediction, window_count, len(task.bundle.classes)
        )

    def build_result(
        self, attempt: Attempt, attempt_result: pb.AttemptResult, findings: Sequence[Finding]
    ) -> pb.Result:
        overrides, machine, prediction = (
            attempt.overrides,
            attempt.machine,
            attempt_result.prediction,
        )
        request = self._in_flight[attempt.task_id].request
        standby = overrides.use_standby or request.task.from_standby
        annotate_mitigations(
            prediction, standby, overrides.disabled_pipelines, self.get_guard_mode(attempt)
        )
        if overrides.data_donor in self._donor_requests:
            downgrade_status(
                prediction, pb.SUBSTITUTED, f"answered from the data of {overrides.data_donor}"
            )
        elif overrides.data_donor:
            downgrade_status(
                prediction, pb.UNTRUSTED, f"{overrides.data_donor} has no clean batch to substitute"
            )
        if overrides.pipeline_donor:
            downgrade_status(
                prediction,
                pb.SUBSTITUTED,
                f"answered by the pipelines of {overrides.pipeline_donor}",
            )
        can_donate = machine in self._donors and not overrides.is_diverted
        if can_donate and all(
            Topic.from_kind(finding.kind) is not Topic.SOURCE for finding in findings
        ):
            self._donor_requests[machine] = request
        result = pb.Result()
        result.task_id, result.node = attempt.task_id, attempt.node
        result.drill = attempt_result.drill or self._machines[machine].is_shadow
        result.observed_at = request.task.observed_at
        result.window_observed_at = request.task.window_observed_at
        result.prediction.CopyFrom(prediction)
        result.class_names.extend(self._get_bundle(attempt).classes)
        fill_real_result(result, attempt_result, self._in_flight[attempt.task_id].bundle.classes)
        return result

    def _get_bundle(self, attempt: Attempt) -> BundleMetadata:
        """Return the donor's bundle, or the task's if there is none or a reload has removed it."""
        donor_bundle = self._bundles.get(attempt.overrides.pipeline_donor)
        return donor_bundle or self._in_flight[attempt.task_id].bundle
