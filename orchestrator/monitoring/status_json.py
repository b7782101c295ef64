"""Serializes a `PlantSnapshot` as the document of `fogward status --json`."""

from collections.abc import Mapping

from fognode.notifications.outbox import ReceiverBacklog
from fognode.wire.result import STATUS_NAMES
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.monitoring.node_runtime import decode_runtime, decode_throttling_flags
from orchestrator.monitoring.serializers import (
    JsonObject,
    serialize_action,
    serialize_alarm_handling,
    serialize_alert,
    serialize_estimate,
    serialize_rollout,
)
from orchestrator.monitoring.snapshot import HistorySnapshot, PlantSnapshot
from pipelines.formatting import format_iso_timestamp


def serialize_status(snapshot: PlantSnapshot) -> JsonObject:
    """Return the document. If the gateway is down, each node's `state` is `unknown`."""
    status, history = snapshot.gateway_status, snapshot.history
    document: JsonObject = {
        "at": format_iso_timestamp(snapshot.taken_at),
        "gateway": "up" if status else "down",
    }
    if status:
        document |= {
            "started_at": format_iso_timestamp(status.started_at),
            "open_tasks": status.open_tasks,
            "trouble": status.history_error,
            "nodes": [_serialize_node(node) for node in status.nodes],
            "machines": [
                _serialize_machine(machine) | _serialize_machine_activity(machine)
                for machine in status.machines
            ],
        }
    else:
        document |= {
            "trouble": snapshot.gateway_error,
            "nodes": [
                {
                    "name": name,
                    "state": "unknown",
                    "last_state": state,
                    "since": format_iso_timestamp(changed_at),
                }
                for name, (state, changed_at) in (history.nodes if history else {}).items()
            ],
            "machines": list(map(_serialize_machine, history.machines)) if history else [],
        }
    return document | (_serialize_history(history) if history else {})


def _serialize_node(node: pb.NodeStatus) -> JsonObject:
    runtime = decode_runtime(node)
    flags = decode_throttling_flags(runtime)
    return {
        "name": node.name,
        "state": node.state,
        "quarantined": node.quarantined,
        "avoided": node.avoided,
        "hedged_attempts": node.hedged_attempt_count,
        "failed_probes": node.failed_probe_count,
        "round_trip_s": node.round_trip_s,
        "open_attempts": node.open_attempts,
        "allows_chaos": node.allows_chaos,
        "trouble": node.error,
        "runtime": {
            name: round(value, 3 if name == "pause_s" else 1) for name, value in runtime.items()
        },
        "throttling": [name for name, is_set in flags.items() if is_set] if flags else None,
    }


def _serialize_machine(machine: pb.MachineStatus) -> JsonObject:
    return {
        "name": machine.name,
        "bundle": machine.bundle,
        "policy": machine.policy,
        "node": machine.preferred_node or None,
    }


def _serialize_machine_activity(machine: pb.MachineStatus) -> JsonObject:
    return {
        "answered": machine.prediction_count,
        "answered_at": format_iso_timestamp(machine.last_prediction_at),
        "windows": dict(zip(STATUS_NAMES, machine.window_counts, strict=False)),
        "errors": dict(machine.errors),
        **serialize_estimate(machine.estimated_f1),
        "sources": [serialize_source(source) for source in machine.sources],
    }


def serialize_source(source: pb.SourceStatus) -> JsonObject:
    """Return a source's entry. Its `rows` is None until the source has reported them."""
    rows = {
        "received": source.rows.received,
        "predicted": source.rows.predicted,
        "waiting": source.rows.waiting,
        "dropped": dict(sorted(source.rows.dropped.items())),
    }
    return {
        "standby": source.standby,
        "trouble": source.error,
        "rejected": list(source.rejected),
        "waiting": source.spooled_count,
        "rows": rows if source.HasField("rows") else None,
    }


def _serialize_history(history: HistorySnapshot) -> JsonObject:
    return {
        "last_result_at": format_iso_timestamp(history.last_result_at),
        "alarms": [
            serialize_alert(alarm)
            | serialize_alarm_handling(history.alarm_handlings[alarm.details.id])
            for alarm in history.alarms
        ],
        "disabled_channels": list(map(serialize_action, history.disabled_channels)),
        "incidents": [serialize_alert(*incident) for incident in history.incidents],
        "rollouts": [serialize_rollout(rollout) for rollout in history.rollouts],
        "drills": [
            {
                "subject": injection.subject,
                "kind": injection.kind,
                "ends_at": format_iso_timestamp(injection.ends_at),
            }
            for injection in history.injections
        ],
        "undelivered_notices": serialize_backlogs(history.backlogs),
    }


def serialize_backlogs(backlogs: Mapping[str, ReceiverBacklog]) -> JsonObject:
    return {
        receiver: {
            "count": backlog.pending_count,
            "oldest_at": format_iso_timestamp(backlog.oldest_at),
        }
        for receiver, backlog in backlogs.items()
        if backlog.pending_count
    }
