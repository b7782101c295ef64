"""Ranks a plant's machines, nodes, alarms and incidents, worst first."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.membership import NodeState
from orchestrator.history.operator_actions import OperatorAction, list_disabled_channels
from orchestrator.http.console.alert_views import AlertView, Condition, build_alert_view
from orchestrator.monitoring.node_runtime import decode_runtime
from orchestrator.monitoring.snapshot import HistorySnapshot, PlantSnapshot

_CONDITION_BY_NODE_STATE: dict[str, Condition] = {
    NodeState.READY: Condition.NORMAL,
    NodeState.LOADING: Condition.LOADING,
    NodeState.UNRESPONSIVE: Condition.OFFLINE,
    NodeState.DISCONNECTED: Condition.OFFLINE,
    NodeState.DECOMMISSIONED: Condition.RETIRED,
}


@dataclass(frozen=True)
class MachineView:
    status: pb.MachineStatus
    condition: Condition
    alerts: list[AlertView]
    disabled_channels: dict[str, OperatorAction]


@dataclass(frozen=True)
class NodeView:
    status: pb.NodeStatus
    condition: Condition
    alerts: list[AlertView]
    runtime: dict[str, float]
    """Empty while the node is disconnected, since its last sample is out of date."""


@dataclass(frozen=True)
class FleetView:
    snapshot: PlantSnapshot
    history: HistorySnapshot
    alarms: list[AlertView]
    incidents: list[AlertView]
    machines: dict[str, MachineView]
    nodes: dict[str, NodeView]

    @property
    def unhandled_alarm_count(self) -> int:
        return sum(alarm.condition is Condition.ALARM for alarm in self.alarms)


def build_fleet_view(database: sqlite3.Connection, snapshot: PlantSnapshot) -> FleetView:
    """While the gateway is down, the machines and nodes are those of the history."""
    history, status = snapshot.history, snapshot.gateway_status
    assert history
    alarms = _sort_alerts(
        build_alert_view(database, alarm, snapshot.taken_at) for alarm in history.alarms
    )
    incidents = _sort_alerts(
        AlertView(incident, None, mitigations) for incident, mitigations in history.incidents
    )
    alerts_by_subject = defaultdict(list)
    for view in _sort_alerts(alarms + incidents):
        alerts_by_subject[view.is_node_incident, view.alert.subject].append(view)
    disabled_channels: defaultdict[str, dict[str, OperatorAction]] = defaultdict(dict)
    for action in list_disabled_channels(database):
        disabled_channels[action.machine][action.target] = action

    machines = []
    for machine in status.machines if status else history.machines:
        alerts = alerts_by_subject[False, machine.name]
        activity = Condition.NORMAL if machine.last_prediction_at else Condition.IDLE
        condition = _find_worst_condition(alerts, activity if status else Condition.UNKNOWN)
        machines.append(MachineView(machine, condition, alerts, disabled_channels[machine.name]))
    nodes = []
    for node in status.nodes if status else [pb.NodeStatus(name=name) for name in history.nodes]:
        alerts = alerts_by_subject[True, node.name]
        runtime = decode_runtime(node) if node.state != NodeState.DISCONNECTED else {}
        condition = _find_worst_condition(alerts, _get_node_condition(node))
        nodes.append(NodeView(node, condition, alerts, runtime))
    return FleetView(
        snapshot, history, alarms, incidents, _rank_by_name(machines), _rank_by_name(nodes)
    )


def _get_node_condition(node: pb.NodeStatus) -> Condition:
    condition = _CONDITION_BY_NODE_STATE.get(node.state, Condition.UNKNOWN)
    if condition is not Condition.NORMAL:
        return condition
    if node.quarantined:
        return Condition.QUARANTINED
    return Condition.AVOIDED if node.avoided else condition


def _find_worst_condition(alerts: list[AlertView], own_condition: Condition) -> Condition:
    return min([own_condition, *(view.condition for view in alerts)], key=lambda each: each.rank)


def _sort_alerts(views: Iterable[AlertView]) -> list[AlertView]:
    return sorted(views, key=lambda view: (view.condition.rank, view.alert.details.opened_at))


def _rank_by_name[View: (MachineView, NodeView)](views: list[View]) -> dict[str, View]:
    ranked = sorted(views, key=lambda view: (view.condition.rank, view.status.name))
    return {view.status.name: view for view in ranked}
