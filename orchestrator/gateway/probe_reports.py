"""Turns the nodes' probe reports into diagnosis events, and tracks which nodes are failing."""

from collections import Counter
from collections.abc import Callable, Collection

from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.events import EventQueue, ProbeCompleted
from orchestrator.core.node_observer import NodeObserver
from orchestrator.gateway.bundle_registry import BundleRegistry
from orchestrator.gateway.node_connection import NodeConnection
from orchestrator.gateway.task_manager import InFlightTask
from pipelines.kinds import Mode

MAX_PROBE_RETRIES = 3
"""Below `MAX_ATTEMPTS`, so that a task ends with a prediction even if every node fails."""
PASS_EVENT_INTERVAL_S = 0.2
"""The minimum interval between a node's passed probes in the event queue, apart from recoveries."""
_KNOWN_MODES = frozenset(map(str, Mode))


class ProbeReportHandler:
    def __init__(
        self,
        bundles: BundleRegistry,
        events: EventQueue,
        observer: NodeObserver,
        list_ready_nodes: Callable[[], list[str]],
    ) -> None:
        self._bundles, self._events, self._list_ready_nodes = bundles, events, list_ready_nodes
        self._observer = observer
        self.failure_counts: Counter[str] = Counter()
        """By node, without drills."""
        self._failures: dict[str, dict[str, pb.ProbeReport]] = {}
        """By node and machine, the last report, if it has a failure."""
        self._pass_enqueued_at: dict[str, float] = {}

    def remove_node(self, node: str) -> None:
        self._failures.pop(node, None)
        self._pin_failing_bundles(node)
        self._pass_enqueued_at.pop(node, None)

    def handle_report(self, node: str, report: pb.ProbeReport, now: float) -> None:
        """Queue a failure or a recovery for each machine, and other passes at a bounded rate."""
        machines = [name for name in report.machines if self._is_active(name, report.bundle)]
        if _has_failure(report):
            self.failure_counts[node] += not report.drill
        elif recovered := [name for name in machines if name in self._failures.get(node, ())]:
            machines = recovered
        elif now - self._pass_enqueued_at.get(node, 0) >= PASS_EVENT_INTERVAL_S:
            machines, self._pass_enqueued_at[node] = machines[:1], now
        else:
            return
        for machine in machines:
            self._enqueue_event(node, machine, report, now)

    def handle_reply(self, node: str, machine: str, reply: pb.AttemptResult, now: float) -> None:
        """Queue the reply to a requested probe. One from version 0.1.0 has no `probe_report`."""
        report = pb.ProbeReport(failed_pipelines=reply.failed_pipelines)
        if reply.HasField("probe_report"):
            report.CopyFrom(reply.probe_report)
        self._enqueue_event(node, machine, report, now)

    def request_missing_reload(
        self, connection: NodeConnection, machines: Collection[str], now: float
    ) -> None:
        """Reload the bundle of each of `machines` whose pipelines fail on the node, unless done."""
        for machine, report in self._failures.get(connection.node, {}).items():
            is_required = machine in machines and self._is_active(machine, report.bundle)
            if is_required and not (report.after_reload or report.fallback_failed):
                connection.request_reload(report.bundle, now)

    def try_reserve_retry(
        self, task: InFlightTask, node: str, drained_nodes: Collection[str]
    ) -> bool:
        """Count a retry of `task`, and return True, if another node may do better than `node`."""
        machine = task.request.task.machine
        severity = max(self._get_severity(node, machine), 1)
        can_retry = task.probe_retry_count < MAX_PROBE_RETRIES and any(
            other != node
            and other not in drained_nodes
            and self._get_severity(other, machine) < severity
            for other in self._list_ready_nodes()
        )
        task.probe_retry_count += can_retry
        return can_retry

    def is_bundle_failure(self, machine: str, now: float, *, include_drills: bool) -> bool:
        """Return whether a recent rollout's pipelines fail on every ready node, after a reload.

        Only the nodes that have the bundle count, and at least two if as many are ready.
        """
        if not self._bundles.get_rollback_digest(machine, now):
            return False
        table, ready_nodes = self._bundles.table, self._list_ready_nodes()
        loaded_nodes = table.loaded_nodes[table.machine_digests.get(machine, "")]
        reports = [self._failures.get(n, {}).get(machine) for n in ready_nodes if n in loaded_nodes]
        return len(reports) >= (2 if len(ready_nodes) > 1 else 1) and all(
            report is not None
            and self._is_active(machine, report.bundle)
            and report.after_reload
            and not report.fallback_failed
            and (include_drills or not report.drill)
            for report in reports
        )

    def _pin_failing_bundles(self, node: str) -> None:
        if bundles := self._bundles.table.nodes.get(node):
            bundles.failing_digests = {r.bundle for r in self._failures.get(node, {}).values()}

    def _is_active(self, machine: str, digest: str) -> bool:
        bundle = self._bundles.active_bundles.get(machine)
        return bundle is not None and bundle.digest == digest

    def _get_severity(self, node: str, machine: str) -> int:
        """Return 0 if a pipeline is believed to work, 1 if only the fallback does, and else 2."""
        if (report := self._failures.get(node, {}).get(machine)) is None:
            return 0
        if report.fallback_failed:
            return 2
        return int(len(report.failed_pipelines) >= report.pipeline_count)

    def _enqueue_event(self, node: str, machine: str, report: pb.ProbeReport, now: float) -> None:
        failures, has_failure = self._failures.setdefault(node, {}), _has_failure(report)
        if has_failure:
            failures[machine] = report
        else:
            failures.pop(machine, None)
        self._pin_failing_bundles(node)
        event = ProbeCompleted(
            now,
            node,
            machine,
            tuple(report.failed_pipelines),
            report.bundle,
            report.pipeline_count,
            report.fallback_failed,
            report.mode if report.mode in _KNOWN_MODES else "",
            report.duration_s,
            has_failure and self.is_bundle_failure(machine, now, include_drills=True),
        )
        self._events.append(event)
        self._observer.record_probe(event)


def _has_failure(report: pb.ProbeReport) -> bool:
    return report.fallback_failed or bool(report.failed_pipelines)
