"""Records the results and statuses that agents report for the sources they run."""

import logging
from collections.abc import Collection

from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.gateway.batch_events import build_batch_event
from orchestrator.gateway.bundle_registry import BundleRegistry
from orchestrator.gateway.response_validation import validate_findings, validate_result
from orchestrator.gateway.result_processor import ResultProcessor
from orchestrator.gateway.task_manager import TaskManager
from orchestrator.history.writer import HistoryWriter

log = logging.getLogger(__name__)

AGENT_OFFLINE_TIMEOUT_S = 15.0
"""A source is reported as failed once its agent has been disconnected this long, even if
drained.
"""


class AgentReportHandler:
    def __init__(
        self,
        bundles: BundleRegistry,
        tasks: TaskManager,
        result_processor: ResultProcessor,
        history: HistoryWriter,
    ) -> None:
        self._bundles, self._tasks, self._result_processor = bundles, tasks, result_processor
        self._history = history
        self._assignment_history: set[tuple[str, str]] = set()
        self._last_seen_at: dict[str, float] = {}
        self.refresh_source_agents()

    def refresh_source_agents(self) -> None:
        """Recompute which agent runs each source. Call this whenever the machines change."""
        self._source_agents = {
            name: machine.source_agent
            for name, machine in self._bundles.machines.items()
            if machine.source_agent
        }
        self._assignment_history |= self._history.record_source_assignments(self._source_agents)

    def handle_reports(self, node: str, message: pb.NodeEvents, now: float) -> list[str]:
        """Record the reports in `message`, and return the task ids to acknowledge after the commit.

        A result for a machine that is no longer assigned to `node` is stored, but not processed.
        """
        for status in message.sources:
            if self._source_agents.get(status.machine) == node:
                self._result_processor.update_source_status(node, status)
        task_ids = [report.result.task_id for report in message.agent_results]
        for report in message.agent_results:
            if (report.machine, node) not in self._assignment_history:
                log.error(
                    "dropped a result for a machine never assigned to the node",
                    extra={"node": node},
                )
                continue
            _validate_result(node, report)
            self._result_processor.record_revocations(node, report.probe_revocations)
            if (
                self._tasks.record_agent_result(report)
                and self._source_agents.get(report.machine) == node
            ):
                self._process_result(node, report, now)
        return task_ids

    def mark_offline_sources(self, connected_nodes: Collection[str], now: float) -> None:
        """Report an error for each source whose agent is offline, and so cannot report it."""
        for machine, node in self._source_agents.items():
            if node in connected_nodes or node not in self._last_seen_at:
                self._last_seen_at[node] = now
            elif now - self._last_seen_at[node] > AGENT_OFFLINE_TIMEOUT_S:
                error = f"its agent {node} is offline, or has not joined"
                self._result_processor.update_source_status(
                    node, pb.SourceStatus(machine=machine, error=error)
                )

    def _process_result(self, node: str, agent_result: pb.AgentResult, now: float) -> None:
        machine, result = agent_result.machine, agent_result.result

        def enqueue_findings(standby: bool, prediction: pb.Prediction) -> None:
            event = build_batch_event(now, node, machine, standby, prediction)
            self._result_processor.enqueue_findings(event, result.drill)

        alarms = agent_result.alarms if agent_result.HasField("alarms") else None
        self._result_processor.record_result(
            machine, self._bundles.active_bundles[machine], result, None, now, alarms
        )
        if (
            result.HasField("prediction")
            and not result.prediction.node_failed_probe
            and self._bundles.machines[machine].guard_mode != pb.InferenceRequest.OFF
        ):
            enqueue_findings(
                agent_result.from_standby and agent_result.primary_checked, result.prediction
            )
            if agent_result.primary_checked:
                enqueue_findings(False, pb.Prediction(findings=agent_result.primary_findings))


def _validate_result(node: str, agent_result: pb.AgentResult) -> None:
    result = agent_result.result
    result.node = node
    if result.HasField("real_result"):
        result.real_result.node, result.real_result.task_id = node, result.task_id
    if not result.HasField("error") and (
        violation := validate_result(result) or validate_findings(agent_result.primary_findings)
    ):
        result.ClearField("real_result")
        result.error.CopyFrom(pb.Error(code="node_error", message=f"{node} sent {violation}"))
