"""Feeds node messages to `NodeMembership` and `Dispatcher`, and executes their instructions."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from fognode.wire.errors import PlantError
from fognode.wire.framing import NodeCommandFrame
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.attempts import (
    Attempt,
    AttemptType,
    CancelAttempt,
    DispatchInstruction,
    EvictBundle,
    EvictNode,
    FailTask,
    LoadBundle,
    SendAttempt,
)
from orchestrator.core.dispatch import CLOUD_NODE, Dispatcher
from orchestrator.core.events import (
    BundleActivated,
    EventQueue,
    HeartbeatReceived,
)
from orchestrator.core.incidents import Topic
from orchestrator.core.membership import (
    NodeMembership,
    NodeState,
    NodeStateChanged,
    OutageConfirmed,
    SendPing,
)
from orchestrator.core.restarts import RestartCoordinator
from orchestrator.core.standing import (
    Action,
    ApplyMitigation,
    MitigationCommand,
    MitigationState,
    ProbeNode,
    ReloadBundle,
    ReportPolicyError,
    UndoMitigation,
)
from orchestrator.gateway.agent_reports import AgentReportHandler
from orchestrator.gateway.batch_events import build_batch_event
from orchestrator.gateway.bundle_registry import BundleRegistry
from orchestrator.gateway.node_connection import NodeConnection
from orchestrator.gateway.node_telemetry import NodeTelemetryHandler
from orchestrator.gateway.probe_reports import ProbeReportHandler
from orchestrator.gateway.request_builder import InferenceRequestBuilder
from orchestrator.gateway.request_validation import TaskRequest
from orchestrator.gateway.result_processor import ResultProcessor
from orchestrator.gateway.task_manager import ReplyQueue, TaskManager
from orchestrator.history.writer import HistoryWriter
from orchestrator.serving.bundle_archive import BundleMetadata
from orchestrator.serving.plant_config import MachineConfig
from pipelines.data.name_matching import format_list

log = logging.getLogger(__name__)

RECONNECT_TIMEOUT_S = 15.0
"""An enrolled agent that has not connected this long after startup is marked disconnected."""


class Router:
    def __init__(
        self,
        bundles: BundleRegistry,
        tasks: TaskManager,
        result_processor: ResultProcessor,
        events: EventQueue,
        history: HistoryWriter,
        enrolled_agents: set[str],
        clock: Callable[[], float],
    ) -> None:
        self._bundles, self._tasks, self._result_processor = bundles, tasks, result_processor
        self._events, self._history, self._enrolled_agents = events, history, enrolled_agents
        self._clock, self.started_at = clock, clock()
        self._connections: dict[str, NodeConnection] = {}
        self.connections = MappingProxyType(self._connections)
        self._load_errors: dict[str, str] = {}
        """By node, why it cannot load a bundle that is in use."""
        self._membership, self._dispatcher = NodeMembership(), Dispatcher({}, bundles.table)
        self._restarts, mitigation_rows = RestartCoordinator(), history.read_active_mitigations()
        for row in mitigation_rows:
            self._restarts.add_mitigation(row.mitigation, row.applied_at)
        self._dispatcher.set_mitigations(
            MitigationState(row.mitigation for row in mitigation_rows), clock()
        )
        self._dispatcher.set_drained_nodes(history.read_drained_nodes(), clock())
        self._request_builder = InferenceRequestBuilder(
            bundles.machines,
            bundles.active_bundles,
            tasks.in_flight,
            result_processor.is_machine_in_drill,
            bundles.operator_overrides,
        )
        self._agent_reports = AgentReportHandler(bundles, tasks, result_processor, history)
        self._telemetry = NodeTelemetryHandler(self._membership, self._dispatcher, events, history)
        self._probe_reports = ProbeReportHandler(
            bundles, events, self._telemetry.observer, self.list_ready_nodes
        )
        self.set_shadows({})
        open_incidents = history.read_open_incidents()
        machines_with_incident = {i.subject for i in open_incidents if i.topic is Topic.ALARMS}
        for machine, bundle in bundles.active_bundles.items():
            if bundle.healthy_class is None or machine in machines_with_incident:
                self._enqueue_bundle_event(machine)
        nodes_with_incident = {i.subject for i in open_incidents if i.topic is Topic.NODE}
        self._expected_nodes = enrolled_agents | nodes_with_incident
        """The nodes known from before startup that have not connected yet."""

    @property
    def mitigations(self) -> MitigationState:
        return self._dispatcher.mitigations

    def set_shadows(self, shadows: Mapping[str, MachineConfig]) -> None:
        """Replace all shadow machines with `shadows`. The open tasks of a removed one fail."""
        self._bundles.set_shadows(shadows)
        machines = self._bundles.machines
        self._request_builder.refresh_substitute_machines()
        self._telemetry.records_observations = any(m.include_features for m in machines.values())
        self._execute_instructions(
            self._dispatcher.set_routes({n: m.routing for n, m in machines.items()})
        )
        self._rebalance_bundles()

    def refresh_machines(self, names: Iterable[str]) -> None:
        """Apply a reload that added or changed the machines `names`, after `set_shadows`."""
        self._agent_reports.refresh_source_agents()
        for name in names:
            self._enqueue_bundle_event(name)
        self._bundles.send_assignments(self._connections.values(), self.mitigations)

    def list_node_statuses(self) -> list[pb.NodeStatus]:
        """Return the status of every enrolled or attached node, sorted by name."""
        states, attempt_counts = (
            self._membership.get_states(),
            self._dispatcher.count_open_attempts(),
        )
        nodes = []
        for name in sorted({*states, *self._enrolled_agents}):
            state: str = states.get(name, NodeState.DISCONNECTED)
            if name in self._dispatcher.drained_nodes:
                state = "draining" if attempt_counts[name] else "drained"
            node = pb.NodeStatus(
                name=name,
                state=state,
                quarantined=name in self.mitigations.quarantined_nodes,
                avoided=name in self.mitigations.avoided_nodes,
                hedged_attempt_count=self._dispatcher.hedged_attempt_counts[name],
                open_attempts=attempt_counts[name],
                error=self._load_errors.get(name) or self._bundles.table.get_failure_reason(name),
                failed_probe_count=self._probe_reports.failure_counts[name],
            )
            if connection := self._connections.get(name):
                node.round_trip_s = self._membership.get_round_trip_s(name, self._clock())
                node.runtime.extend(connection.runtime_metrics)
                node.allows_chaos = connection.allows_chaos
            nodes.append(node)
        return nodes

    def list_ready_nodes(self) -> list[str]:
        return [n for n, state in self._membership.get_states().items() if state is NodeState.READY]

    def submit_tasks(
        self, requests: Sequence[TaskRequest], reply_queue: ReplyQueue, *, allow_shadows: bool
    ) -> None:
        tasks = self._tasks.accept_tasks(requests, reply_queue, allow_shadows)
        self._execute_instructions(self._dispatcher.enqueue_tasks(tasks, self._clock()))

    def attach_node(self, connection: NodeConnection) -> None:
        if previous := self._connections.get(connection.node):
            self.detach_node(previous)
        self._connections[connection.node] = connection
        self._restarts.record_connection(connection.node, connection.uptime_s, self._clock())
        self._bundles.remove_unused_bundles()
        cached_digests = self._bundles.find_cached_digests(connection.cached_digest_prefixes)
        planner = self._dispatcher.bundle_planner
        initial_digests = planner.add_node(connection.node, cached_digests, self._clock())
        digests = self._get_digests_in_use().intersection(initial_digests)
        uses_pings = connection.node != CLOUD_NODE  # Ray monitors the cloud node's actor.
        self._handle_node_state(
            self._membership.add_node(
                connection.node, digests, self._clock(), uses_pings=uses_pings
            )
        )
        connection.send_commands(pb.NodeCommands(load=initial_digests))

    def detach_node(self, connection: NodeConnection) -> None:
        connection.outbox.close()
        if self._connections.get(connection.node) is connection:
            del self._connections[connection.node]
            self._telemetry.observer.remove_node(connection.node)
            self._handle_node_state(
                self._membership.mark_disconnected(connection.node, self._clock())
            )
            self._bundles.table.remove_node(connection.node)

    def handle_node_message(self, connection: NodeConnection, message: pb.NodeEvents) -> None:
        node, now = connection.node, self._clock()
        if self._connections.get(node) is not connection:
            return
        if message.loaded:
            self._handle_loaded_bundles(connection, message.loaded, now)
        for pong in message.pongs:
            self._handle_pong(connection, pong, now)
        if message.probe_reports or message.probe_revocations:
            self._handle_probe_events(connection, message, now)
        for attempt_result in message.attempt_results:
            open_attempt = self._dispatcher.attempts.get(attempt_result.attempt)
            if error := attempt_result.error or (
                open_attempt and self._find_retry_reason(open_attempt, attempt_result)
            ):
                self._execute_instructions(
                    self._dispatcher.fail_attempt(node, attempt_result.attempt, error, now)
                )
                continue
            attempt, instructions = self._dispatcher.complete_attempt(
                node, attempt_result.attempt, now
            )
            if attempt and attempt.type is not AttemptType.TRIAL:
                self._handle_attempt_result(attempt, attempt_result, now)
            if instructions:
                self._execute_instructions(instructions)
        if message.agent_results or message.sources:
            task_ids = self._agent_reports.handle_reports(node, message, now)
            self._history.commits.call_after_commit(
                lambda: connection.send_commands(pb.NodeCommands(acked_task_ids=task_ids))
            )
        for load_error in message.load_errors:
            if self._connections.get(node) is connection:
                self._handle_load_error(connection, load_error, now)

    def check_timeouts(self) -> None:
        now, dispatcher = self._clock(), self._dispatcher
        self._telemetry.observer.record_tick(now)
        for instruction in self._membership.check_liveness(
            now, dispatcher.bytes_in_flight, dispatcher.bytes_sent
        ):
            match instruction:
                case SendPing(node, sequence_number):
                    self._connections[node].send_commands(pb.NodeCommands(pings=[sequence_number]))
                case OutageConfirmed(at, node):
                    self._enqueue_node_event(NodeStateChanged(at, node, NodeState.UNRESPONSIVE))
                case NodeStateChanged():
                    self._handle_node_state(instruction)
        self._check_restarts(now)
        self._execute_instructions(dispatcher.check_timeouts(now))
        self._history.commits.flush_if_overdue()

    def run_maintenance(self, enrolled_agents: set[str]) -> None:
        """Run the periodic cleanup, given the current `enrolled_agents` of the peer registry."""
        self._enrolled_agents = enrolled_agents
        now, known_nodes = self._clock(), self._membership.get_states().keys()
        self._tasks.run_maintenance(now)
        self._agent_reports.mark_offline_sources(self._connections, now)
        self._rebalance_bundles()
        self._bundles.send_assignments(self._connections.values(), self.mitigations)
        current_nodes = {*enrolled_agents, *self._connections, CLOUD_NODE}
        for node in (known_nodes | self._expected_nodes) - current_nodes:
            self._handle_node_state(NodeStateChanged(now, node, NodeState.DECOMMISSIONED))
            self._membership.remove_node(node)
        self._expected_nodes &= enrolled_agents - known_nodes
        if now > self.started_at + RECONNECT_TIMEOUT_S:
            for node in self._expected_nodes:
                self._handle_node_state(self._membership.mark_disconnected(node, now))

    def set_node_drained(self, node: str, drained: bool) -> None:
        states, now = self._membership.get_states(), self._clock()
        if node == CLOUD_NODE or node not in {*states, *self._enrolled_agents}:
            agents = format_list(sorted(self._enrolled_agents)) or "none"
            raise PlantError("unknown_node", f"no agent {node!r}; the plant has {agents}")
        other_nodes = self._dispatcher.drained_nodes - {node}
        self._history.record_drain(node, drained)
        self._execute_instructions(
            self._dispatcher.set_drained_nodes(
                other_nodes | {node} if drained else other_nodes, now
            )
        )
        self._enqueue_node_event(
            NodeStateChanged(now, node, states.get(node, NodeState.DISCONNECTED))
        )

    def activate_bundle(self, machine: str, bundle: BundleMetadata) -> None:
        self._bundles.activate_bundle(machine, bundle)
        self._reset_normal_latencies(bundle)
        self._result_processor.performance.reset_machine(machine)
        self._enqueue_bundle_event(machine)
        for connection in self._connections.values():
            if not (self._bundles.table.is_sharded or bundle.digest in connection.loaded_digests):
                self._handle_node_state(
                    self._membership.require_bundle(connection.node, bundle.digest, self._clock())
                )
        self._bundles.send_assignments(self._connections.values(), self.mitigations)

    def can_roll_back(self, machine: str) -> bool:
        """The mitigators cannot tell a drill from a real failure, so the gateway does that."""
        return self._probe_reports.is_bundle_failure(machine, self._clock(), include_drills=False)

    def apply_command(self, command: MitigationCommand) -> None:
        now = self._clock()
        match command:
            case ApplyMitigation(mitigation) if (
                mitigation.action is Action.ROLL_BACK_BUNDLE
                and not self.can_roll_back(mitigation.subject)
            ):
                pass
            case ApplyMitigation() | UndoMitigation():
                self._history.record_mitigation(command, now)
                if isinstance(command, ApplyMitigation):
                    self._restarts.add_mitigation(command.mitigation, now)
                else:
                    self._restarts.remove_mitigation(command.mitigation)
                self._execute_instructions(
                    self._dispatcher.set_mitigations(self.mitigations.apply_command(command), now)
                )
                self._bundles.send_assignments(self._connections.values(), self.mitigations)
            case ReportPolicyError(message):
                log.error(message)
                self._history.record_policy_error(message, now)
            case ProbeNode(_, machine) | ReloadBundle(_, machine) if (
                machine and machine not in self._bundles.machines
            ):
                pass  # The machine was removed while the mitigator was running.
            case ProbeNode():
                self._execute_instructions(self._dispatcher.request_probe(command, now))
            case ReloadBundle(node, machine) if node in self._connections:
                digest = self._bundles.active_bundles[machine].digest
                if node in self._bundles.table.loaded_nodes[digest]:
                    self._connections[node].request_reload(digest, now)

    def _rebalance_bundles(self) -> None:
        self._bundles.remove_unused_bundles()
        self._execute_instructions(self._dispatcher.bundle_planner.rebalance_bundles(self._clock()))

    def _handle_loaded_bundles(
        self, connection: NodeConnection, digests: Sequence[str], now: float
    ) -> None:
        node = connection.node
        connection.loaded_digests.update(digests)
        connection.requested_digests.difference_update(digests)
        self._execute_instructions(self._dispatcher.handle_bundles_loaded(node, digests, now))
        for digest in digests:
            self._handle_node_state(self._membership.mark_bundle_loaded(node, digest, now))
        if not self._bundles.table.is_sharded:  # Otherwise loads are too frequent for this.
            self._bundles.send_assignments([connection], self.mitigations)

    def _handle_load_error(
        self, connection: NodeConnection, error: pb.BundleLoadError, now: float
    ) -> None:
        node, digest, table = connection.node, error.bundle, self._bundles.table
        connection.load_errors[digest] = error.reason
        connection.requested_digests.discard(digest)
        is_mandatory = not table.is_sharded or digest in table.source_digests[node]
        if is_mandatory and digest in self._get_digests_in_use():
            self._load_errors[node] = error.reason
            self.detach_node(connection)  # The node reconnects and retries the load.
        else:  # Another node can load it, or it is being rolled out, or it is no longer in use.
            table.record_failure(node, digest, error.reason, now)
            self._handle_node_state(self._membership.mark_bundle_loaded(node, digest, now))

    def _find_retry_reason(self, attempt: Attempt, attempt_result: pb.AttemptResult) -> str:
        """Return why `attempt_result` must not be delivered, or "" if it can be."""
        if (
            attempt_result.needs_retry
            and attempt.type is AttemptType.INFERENCE
            and self._bundles.machines[attempt.machine].routing.task_options.moves
            and self._probe_reports.try_reserve_retry(
                self._tasks.in_flight[attempt.task_id], attempt.node, self._dispatcher.drained_nodes
            )
        ):
            return "a known-answer probe failure"
        return self._request_builder.validate_attempt_result(attempt, attempt_result)

    def _handle_probe_events(
        self, connection: NodeConnection, message: pb.NodeEvents, now: float
    ) -> None:
        self._result_processor.record_revocations(connection.node, message.probe_revocations)
        for report in message.probe_reports:
            self._probe_reports.handle_report(connection.node, report, now)
        overrides = self.mitigations.overrides.items()
        self._probe_reports.request_missing_reload(
            connection, {name for name, each in overrides if each.disabled_pipelines}, now
        )

    def _check_restarts(self, now: float) -> None:
        ready_nodes, dispatcher = self.list_ready_nodes(), self._dispatcher
        for node in self._restarts.check_restarts(now, ready_nodes, dispatcher.bytes_in_flight):
            log.info("told a node to restart", extra={"node": node})
            self._connections[node].send_commands(pb.NodeCommands(restart=True))
        self._execute_instructions(dispatcher.set_paused_nodes(self._restarts.paused_nodes, now))

    def _reset_normal_latencies(self, bundle: BundleMetadata) -> None:
        for machine, active_bundle in self._bundles.active_bundles.items():
            if active_bundle is bundle:  # A machine's shadows have its bundle.
                self._dispatcher.reset_normal_latency(machine)

    def _record_link(self, node: str) -> None:
        link = self._membership.get_link(node)
        self._dispatcher.record_link(node, link.bytes_per_s, link.base_round_trip_s)

    def _get_digests_in_use(self) -> set[str]:
        bundles = (
            *self._bundles.active_bundles.values(),
            *(task.bundle for task in self._tasks.in_flight.values()),
        )
        return {bundle.digest for bundle in bundles}

    def _handle_pong(self, connection: NodeConnection, pong: pb.Pong, now: float) -> None:
        round_trip_s, change = self._membership.handle_pong(connection.node, pong.ping, now)
        self._record_link(connection.node)
        if change or connection.node in self.mitigations.quarantined_nodes:
            self._events.append(
                HeartbeatReceived(now, connection.node, round_trip_s, pong.uninterrupted_uptime_s)
            )
        self._handle_node_state(change)
        self._telemetry.handle_pong(connection, pong, round_trip_s, now)

    def _handle_node_state(self, event: NodeStateChanged | None) -> None:
        if event:
            log.info("a node is %s", event.state, extra={"node": event.node})
            if event.state is NodeState.READY:
                self._load_errors.pop(event.node, None)
                if event.node != CLOUD_NODE:
                    self._record_link(event.node)
            self._history.record_node_state(event)
            self._probe_reports.remove_node(event.node)
            if event.state is not NodeState.UNRESPONSIVE:  # That waits for `OutageConfirmed`.
                self._enqueue_node_event(event)
            self._execute_instructions(self._dispatcher.handle_node_state(event))

    def _enqueue_bundle_event(self, machine: str) -> None:
        bundle, config = self._bundles.active_bundles[machine], self._bundles.machines[machine]
        is_intended = bundle.healthy_class is not None or config.alarms_on_unknown_only
        self._events.append(
            BundleActivated(self._clock(), machine, () if is_intended else bundle.classes)
        )

    def _enqueue_node_event(self, event: NodeStateChanged) -> None:
        """Queue `event` for diagnosis, as `DECOMMISSIONED` if the node is drained."""
        drained = event.node in self._dispatcher.drained_nodes
        self._events.append(replace(event, state=NodeState.DECOMMISSIONED) if drained else event)

    def _execute_instructions(self, instructions: Iterable[DispatchInstruction]) -> None:
        for instruction in instructions:
            match instruction:
                case SendAttempt(attempt):
                    outbox = self._connections[attempt.node].outbox
                    self._request_builder.append_work(
                        attempt, outbox.reserve_message(NodeCommandFrame, attempt.size_bytes)
                    )
                case CancelAttempt(attempt, reason, False) if attempt.type is AttemptType.INFERENCE:
                    sequence_number = self._tasks.in_flight[attempt.task_id].sequence_number
                    self._history.record_attempt(sequence_number, attempt, self._clock(), reason)
                case FailTask(task_id, code, message):
                    self._tasks.fail_task(task_id, code, message)
                case EvictNode(node):
                    self.detach_node(self._connections[node])
                case LoadBundle(node, digest):
                    self._connections[node].send_commands(pb.NodeCommands(load=[digest]))
                case EvictBundle(node):
                    self._bundles.send_assignments([self._connections[node]], self.mitigations)

    def _handle_attempt_result(
        self, attempt: Attempt, attempt_result: pb.AttemptResult, now: float
    ) -> None:
        node, machine, overrides = attempt.node, attempt.machine, attempt.overrides
        if attempt.type is AttemptType.PROBE:
            self._probe_reports.handle_reply(node, machine, attempt_result, now)
            return
        event = build_batch_event(
            now, node, machine, overrides.use_standby, attempt_result.prediction
        )
        if (
            self._request_builder.get_guard_mode(attempt) != pb.InferenceRequest.OFF
            and not attempt_result.prediction.node_failed_probe
        ):
            self._result_processor.enqueue_findings(event, attempt_result.drill)
        if attempt.type is AttemptType.INFERENCE:
            self._history.record_attempt(
                self._tasks.in_flight[attempt.task_id].sequence_number, attempt, now
            )
            self._tasks.complete_task(
                self._request_builder.build_result(attempt, attempt_result, event.findings)
            )
