"""Converts a `PlantSnapshot` to Prometheus metrics.

The incidents of a drill appear only in `fogward_drills`, so that they fire no alerting rule.
"""

import math
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path

from prometheus_client import Metric
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from fognode.sources.row_counts import DropReason
from fognode.wire.result import STATUS_NAMES
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.incidents import Incident
from orchestrator.core.standing import Action
from orchestrator.history.database import HISTORY_FILE_NAME
from orchestrator.monitoring.prometheus_family import build_metric_family
from orchestrator.monitoring.prometheus_nodes import collect_node_metrics
from orchestrator.monitoring.snapshot import HistorySnapshot, PlantSnapshot
from pipelines.alarms import Alarm


def _build_unlabelled_metric(name: str, help_text: str, value: float) -> Metric:
    return build_metric_family(name, help_text, "", [(value,)])


def collect_snapshot_metrics(snapshot: PlantSnapshot) -> Iterator[Metric]:
    yield _build_unlabelled_metric(
        "gateway_up",
        "1 if the gateway responded to this scrape.",
        snapshot.gateway_status is not None,
    )
    if status := snapshot.gateway_status:
        yield _build_unlabelled_metric(
            "gateway_start_time_seconds",
            "Unix time of the gateway's last start.",
            status.started_at,
        )
        yield _build_unlabelled_metric(
            "history_writable",
            "0 while the history is unwritable and tasks are rejected.",
            not status.history_error,
        )
        yield _build_unlabelled_metric(
            "open_tasks", "Accepted tasks that have no outcome yet.", status.open_tasks
        )
        yield from collect_node_metrics(status.nodes)
        yield from _collect_machine_metrics(status)
        yield from _collect_prediction_metrics(status.machines)
        yield from _collect_source_metrics(status.machines)
    if snapshot.history:
        yield from _collect_history_metrics(snapshot.history, snapshot.taken_at)


def collect_disk_metrics(state_directory: Path) -> Iterator[Metric]:
    yield _build_unlabelled_metric(
        "history_bytes",
        "Size of the history database.",
        (state_directory / HISTORY_FILE_NAME).stat().st_size,
    )
    yield _build_unlabelled_metric(
        "disk_free_bytes",
        "Free space on the state directory's file system.",
        shutil.disk_usage(state_directory).free,
    )


def _collect_machine_metrics(plant: pb.PlantStatus) -> Iterator[Metric]:
    machines = plant.machines
    yield build_metric_family(
        "machine_info",
        "The machine's active bundle and policy.",
        "machine bundle policy",
        ((machine.name, machine.bundle[:12], machine.policy, 1) for machine in machines),
    )
    yield build_metric_family(
        "tasks_answered_total",
        "Tasks that completed with a prediction.",
        "machine",
        ((machine.name, machine.prediction_count) for machine in machines),
    )
    # A series that first appears above 0 shows no increase, so this total is exported from 0.
    yield build_metric_family(
        "tasks_failed_total",
        "Tasks that failed or were rejected.",
        "machine",
        ((machine.name, sum(machine.errors.values())) for machine in machines),
    )
    yield build_metric_family(
        "task_errors_total",
        "Tasks that failed or were rejected, by error code.",
        "machine code",
        (
            (machine.name, *error_count)
            for machine in machines
            for error_count in machine.errors.items()
        ),
    )
    yield build_metric_family(
        "windows_total",
        "Predicted windows, by status.",
        "machine status",
        (
            (machine.name, *status_count)
            for machine in machines
            for status_count in zip(STATUS_NAMES, machine.window_counts, strict=False)
        ),
    )
    yield build_metric_family(
        "last_answer_time_seconds",
        "Unix time of the machine's latest prediction. Absent before the first.",
        "machine",
        (
            (machine.name, machine.last_prediction_at)
            for machine in machines
            if machine.last_prediction_at
        ),
    )
    yield build_metric_family(
        "estimated_f1",
        "The macro-F1 of the machine's latest windows, estimated without labels.",
        "machine",
        ((m.name, m.estimated_f1[0]) for m in machines if m.estimated_f1),
    )
    yield build_metric_family(
        "estimated_f1_bound",
        "The low and high bounds of the estimate's 90% interval.",
        "machine bound",
        (
            (machine.name, *bound)
            for machine in machines
            for bound in zip(("low", "high"), machine.estimated_f1[1:], strict=False)
        ),
    )
    latency = HistogramMetricFamily(
        "fogward_task_duration_seconds",
        "Time from a task's acceptance to its outcome.",
        labels=["machine"],
    )
    bounds = [floatToGoString(bound) for bound in (*plant.latency_bounds_s, math.inf)]  # type: ignore[no-untyped-call]
    for machine in machines:
        counts = accumulate(machine.latency_counts or [0] * len(bounds))
        latency.add_metric(
            [machine.name], list(zip(bounds, counts, strict=True)), machine.latency_sum_s
        )
    yield latency


def _collect_prediction_metrics(machines: Sequence[pb.MachineStatus]) -> Iterator[Metric]:
    # Each class is exported from 0, so that its first windows show as an increase.
    yield build_metric_family(
        "class_windows_total",
        "Predicted windows, by class.",
        "machine class",
        (
            (machine.name, *class_count)
            for machine in machines
            for class_count in (
                dict.fromkeys([*machine.classes, "unknown"], 0) | dict(machine.class_window_counts)
            ).items()
        ),
    )
    yield build_metric_family(
        "anomaly_score",
        "The highest anomaly score of the machine's latest task. 1 is the threshold.",
        "machine",
        ((m.name, m.anomaly_score) for m in machines if m.HasField("anomaly_score")),
    )
    yield build_metric_family(
        "anomalous_windows_total",
        "Windows whose anomaly score is above 1.",
        "machine",
        ((machine.name, machine.anomalous_window_count) for machine in machines),
    )


def _collect_source_metrics(machines: Sequence[pb.MachineStatus]) -> Iterator[Metric]:
    sources = [
        (machine.name, "standby" if source.standby else "primary", source)
        for machine in machines
        for source in machine.sources
    ]
    yield build_metric_family(
        "source_up",
        "0 while the source produces no data.",
        "machine source",
        ((name, role, not source.error) for name, role, source in sources),
    )
    yield build_metric_family(
        "source_spooled",
        "Tasks or results pending in the source's spool.",
        "machine source",
        ((name, role, source.spooled_count) for name, role, source in sources),
    )
    counts = [
        (name, role, source.rows) for name, role, source in sources if source.HasField("rows")
    ]
    yield build_metric_family(
        "source_rows_received_total",
        "Rows that the source has received: those predicted, waiting and dropped.",
        "machine source",
        ((name, role, rows.received) for name, role, rows in counts),
    )
    yield build_metric_family(
        "source_rows_predicted_total",
        "Rows in tasks that have a prediction.",
        "machine source",
        ((name, role, rows.predicted) for name, role, rows in counts),
    )
    yield build_metric_family(
        "source_rows_waiting",
        "Rows that wait for their window to fill or for their task's outcome.",
        "machine source",
        ((name, role, rows.waiting) for name, role, rows in counts),
    )
    # Each reason is exported from 0, so that its first rows show as an increase.
    yield build_metric_family(
        "source_rows_dropped_total",
        "Rows that are not predicted, by reason.",
        "machine source reason",
        (
            (name, role, *reason_count)
            for name, role, rows in counts
            for reason_count in (
                dict.fromkeys(map(str, DropReason), 0) | dict(rows.dropped)
            ).items()
        ),
    )


def _collect_history_metrics(history: HistorySnapshot, now: float) -> Iterator[Metric]:
    alarms = [
        alert.details
        for alert in history.alarms
        if not alert.drill and isinstance(alert.details, Alarm)
    ]
    incidents = [
        (alert.details, mitigations)
        for alert, mitigations in history.incidents
        if not alert.drill and isinstance(alert.details, Incident)
    ]
    active = [row.mitigation for _, rows in incidents for row in rows if row.undone_at is None]
    active_counts = Counter((mitigation.subject, mitigation.action) for mitigation in active)
    backlogs = history.backlogs.items()
    yield build_metric_family(
        "alarm_open",
        "1 for each fault of an open alarm.",
        "machine fault trusted",
        {
            (alarm.machine, fault, str(alarm.trusted).lower(), 1)
            for alarm in alarms
            for fault in alarm.faults
        },
    )
    yield build_metric_family(
        "alarm_shelved",
        "1 for each fault of an open alarm that an operator has shelved.",
        "machine fault",
        {
            (alarm.machine, fault, 1)
            for alarm in alarms
            if history.alarm_handlings[alarm.id].shelving
            for fault in alarm.faults
        },
    )
    yield build_metric_family(
        "channel_out_of_service",
        "1 for each channel that an operator has disabled.",
        "machine channel",
        {(action.machine, action.target, 1) for action in history.disabled_channels},
    )
    yield build_metric_family(
        "incident_open",
        "1 for each open incident.",
        "subject topic",
        {(incident.subject, incident.topic, 1) for incident, _ in incidents},
    )
    yield build_metric_family(
        "incident_finding",
        "1 for each finding of an open incident. The mode is empty if it has none.",
        "subject topic kind mode",
        {
            (incident.subject, incident.topic, finding.kind, finding.mode, 1)
            for incident, _ in incidents
            for finding in incident.findings
        },
    )
    yield build_metric_family(
        "channel_disabled",
        "1 for each disabled channel.",
        "machine channel",
        {(m.subject, m.target, 1) for m in active if m.action is Action.DISABLE_CHANNEL},
    )
    yield build_metric_family(
        "mitigations",
        "Active mitigations.",
        "subject action",
        ((*labels, count) for labels, count in active_counts.items()),
    )
    yield build_metric_family(
        "rollout_failed",
        "1 if the latest bundle was rolled back or held back.",
        "machine",
        ((rollout.machine, rollout.failed) for rollout in history.rollouts),
    )
    yield _build_unlabelled_metric(
        "drills",
        "Active injected hazards plus their open incidents.",
        len(history.injections) + sum(alert.drill for alert, _ in history.incidents),
    )
    yield build_metric_family(
        "notices_waiting",
        "Notifications that the receiver has not acknowledged.",
        "receiver",
        ((receiver, backlog.pending_count) for receiver, backlog in backlogs),
    )
    yield build_metric_family(
        "notice_wait_seconds",
        "Age of the oldest pending notification.",
        "receiver",
        ((receiver, now - (backlog.oldest_at or now)) for receiver, backlog in backlogs),
    )
    yield build_metric_family(
        "notice_lost_time_seconds",
        "Unix time at which a notification was last rejected or dropped.",
        "receiver",
        ((receiver, backlog.lost_at) for receiver, backlog in backlogs if backlog.lost_at),
    )
