"""Turns the agents' pongs into observations, for the diagnoser and a campaign's history."""

from fognode.wire.tensors import from_tensor
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.dispatch import Dispatcher
from orchestrator.core.events import EventQueue, NodeObserved
from orchestrator.core.membership import NodeMembership
from orchestrator.core.node_observer import NodeObserver
from orchestrator.gateway.node_connection import NodeConnection
from orchestrator.history.writer import HistoryWriter
from pipelines.node_trace import TRACE_ROWS


class NodeTelemetryHandler:
    def __init__(
        self,
        membership: NodeMembership,
        dispatcher: Dispatcher,
        events: EventQueue,
        history: HistoryWriter,
    ) -> None:
        self.observer = NodeObserver()
        self.records_observations = False
        self._membership, self._dispatcher = membership, dispatcher
        self._events, self._history = events, history

    def handle_pong(
        self, connection: NodeConnection, pong: pb.Pong, round_trip_s: float, now: float
    ) -> None:
        node, link = connection.node, self._membership.get_link(connection.node)
        queued_s = self._dispatcher.bytes_in_flight[node] / link.bytes_per_s
        self.observer.record_round_trip(node, round_trip_s, queued_s, now)
        if not pong.sampled_at:
            return
        samples = from_tensor(pong.samples)[::-1]
        connection.runtime_metrics = samples[-1].tolist()
        latency_ratio = self._dispatcher.pop_latency_ratio(node, now)
        observations = self.observer.build_observations(node, samples, latency_ratio, now)
        self._events.append(NodeObserved(now, node, observations[-TRACE_ROWS:].copy()))
        if self.records_observations:
            for at, observation in zip(reversed(pong.sampled_at), observations, strict=True):
                self._history.record_sample(node, at, observation.tobytes())
