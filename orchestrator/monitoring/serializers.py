"""Serializes alerts, rollouts and results to the JSON shared by the CLI and notifications."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from fognode.notifications.messages import serialize_alarm
from fognode.serde import finding_from_proto
from fognode.wire.result import Result, list_window_times
from orchestrator.history.alerts import Alert, RolloutRow
from orchestrator.history.operator_actions import AlarmHandling, OperatorAction
from orchestrator.history.reader import MitigationRow
from orchestrator.history.results import HistoryResultRow
from orchestrator.monitoring import formatting
from pipelines.alarms import Alarm
from pipelines.formatting import format_iso_timestamp

JsonObject = dict[str, Any]


def serialize_alert(alert: Alert, mitigations: Sequence[MitigationRow] = ()) -> JsonObject:
    details = alert.details
    if isinstance(details, Alarm):
        return serialize_alarm(details)
    return {
        "id": details.id,
        "opened_at": format_iso_timestamp(details.opened_at),
        "closed_at": format_iso_timestamp(details.closed_at),
        "drill": alert.drill,
        "summary": formatting.describe_alert(details),
        "subject": details.subject,
        "topic": str(details.topic),
        "layer": str(details.layer),
        "node": details.node,
        "findings": [asdict(finding) for finding in details.findings],
        **serialize_mitigations(mitigations),
    }


def serialize_mitigations(mitigations: Sequence[MitigationRow]) -> JsonObject:
    return {
        "mitigations": [
            {
                "action": str(row.mitigation.action),
                "target": row.mitigation.target,
                "summary": formatting.describe_mitigation(row.mitigation),
                "applied_at": format_iso_timestamp(row.applied_at),
                "undone_at": format_iso_timestamp(row.undone_at),
            }
            for row in mitigations
        ],
    }


def serialize_rollout(rollout: RolloutRow) -> JsonObject:
    return {
        "machine": rollout.machine,
        "bundle": rollout.bundle,
        "state": rollout.state,
        "at": format_iso_timestamp(rollout.at),
        "summary": formatting.describe_rollout(rollout),
    }


def serialize_action(action: OperatorAction) -> JsonObject:
    """Return who did what and when, and the keys that are particular to the action."""
    document: JsonObject = {
        "at": format_iso_timestamp(action.at),
        "actor": action.actor,
        "action": action.action,
        "machine": action.machine or None,
        "target": action.target or None,
        "summary": action.summary,
        "note": action.note,
    }
    if action.shelved_until is not None:
        document["shelved_until"] = format_iso_timestamp(action.shelved_until)
    if action.is_true_alarm is not None:
        document["is_true_alarm"] = action.is_true_alarm
    if action.period:
        document |= {"label": action.period.label or None, "windows": action.window_count}
    return document | (asdict(action.changes) if action.changes else {})


def serialize_alarm_handling(handling: AlarmHandling) -> JsonObject:
    actions = {
        "acknowledged": handling.acknowledgement,
        "shelved": handling.shelving,
        "closed": handling.closure,
    }
    return {key: action and serialize_action(action) for key, action in actions.items()}


def serialize_estimate(estimate: Sequence[float]) -> JsonObject:
    """Return the keys for a macro-F1 and its two bounds, with None if `estimate` is empty."""
    rounded = [round(number, 4) for number in estimate]
    return {"estimated_f1": next(iter(rounded), None), "estimated_f1_interval": rounded[1:] or None}


def serialize_results(result_rows: Sequence[HistoryResultRow]) -> list[JsonObject]:
    """Return one object per task, or two if it has both a real result and a drill's."""
    return [serialize_result(part) for row in result_rows for part in row.split_drill()]


def serialize_result(result_row: HistoryResultRow) -> JsonObject:
    result = result_row.result
    common_fields = {
        "task_id": result_row.task_id,
        "machine": result_row.machine,
        "at": format_iso_timestamp(result_row.at),
        "observed_at": format_iso_timestamp(result.observed_at),
        "drill": result_row.drill,
    }
    if result.HasField("error"):
        return common_fields | {
            "status": "error",
            "error": {"code": result.error.code, "message": result.error.message},
        }
    prediction = Result.from_proto(result)
    windows = zip(prediction.probabilities.tolist(), prediction.classes.tolist(), strict=True)
    scores = prediction.anomaly_score
    return common_fields | {
        "status": prediction.status,
        "node": prediction.node,
        "labels": prediction.labels,
        "window_status": prediction.window_status,
        "confidence": [
            round(probabilities[index], 4) if index >= 0 and probabilities[index] >= 0 else None
            for probabilities, index in windows
        ],
        **serialize_estimate(result.prediction.estimated_f1),
        "note": prediction.note,
        "suspect": result_row.suspect_reason or None,
        "findings": [asdict(finding_from_proto(finding)) for finding in result.prediction.findings],
        "true_labels": result_row.period_labels or result_row.labels,
        "anomaly_score": None if scores is None else scores.astype(float).round(4).tolist(),
        "top_channels": prediction.top_channels,
        "window_observed_at": (
            list(map(format_iso_timestamp, list_window_times(result)))
            if result.window_observed_at
            else [common_fields["observed_at"]] * len(prediction.labels)
        ),
    }
