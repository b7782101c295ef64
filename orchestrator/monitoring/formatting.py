"""Formats alarms, incidents, mitigations, rollouts and times as text for operators."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime

from orchestrator.core.incidents import Incident, Topic
from orchestrator.core.standing import Action, ActiveMitigation
from orchestrator.history.alerts import RolloutRow
from orchestrator.history.operator_actions import ReloadChanges
from pipelines.alarms import Alarm, describe_alarm
from pipelines.data.name_matching import format_list
from pipelines.guard.answer import Finding

_DURATION_UNITS = ((172_800, 86_400, "days"), (7200, 3600, "h"), (120, 60, "min"), (10, 1, "s"))
_TOPIC_PREFIXES = {
    Topic.SILENCE: "silent source",
    Topic.STANDBY: "silent standby",
    Topic.REJECTED: "unusable input",
    Topic.LABELS: "wrong predictions",
    Topic.ALARMS: "alarms are off",
}
"""Replace the hazard kind for these topics, where that kind is only an approximation."""


def describe_findings(findings: Sequence[Finding]) -> str:
    """Return one clause per evidence text. Kinds that share their evidence are alternatives."""
    kinds_by_evidence = defaultdict(list)
    for finding in findings:
        mode_text = f" ({finding.mode})" if finding.mode else ""
        kinds_by_evidence[finding.evidence].append(f"{finding.kind}{mode_text}")
    return "; ".join(
        f"{' or '.join(kinds)}: {evidence}" for evidence, kinds in kinds_by_evidence.items()
    )


def describe_mitigation(mitigation: ActiveMitigation) -> str:
    subject, target = mitigation.subject, mitigation.target
    return {
        Action.USE_STANDBY: f"switched {subject} to its standby source",
        Action.BENCH_PIPELINE: f"disabled and reloaded pipeline {target}",
        Action.BORROW_DATA: f"predicted for {subject} from the data of {target}",
        Action.BORROW_PIPELINES: f"predicted for {subject} with the pipelines of {target}",
        Action.DISABLE_CHANNEL: f"disabled the channel {target} until its readings are steady",
        Action.ROLL_BACK_BUNDLE: f"rolled {subject} back to its previous bundle",
        Action.QUARANTINE_NODE: f"quarantined {subject}",
        Action.AVOID_NODE: f"moved tasks from {subject} to healthy nodes",
        Action.RESTART_NODE: f"drained {subject} to restart its process",
    }[mitigation.action]


def describe_alert(alert: Alarm | Incident) -> str:
    """Return the diagnosis of `alert`, without the name of its machine or node."""
    if isinstance(alert, Incident):
        if prefix := _TOPIC_PREFIXES.get(alert.topic):
            return f"{prefix}: {alert.findings[0].evidence}"
        return describe_findings(alert.findings) + (
            "; the standby is affected too" if alert.standby_affected else ""
        )
    return describe_alarm(alert)


def describe_rollout(rollout: RolloutRow) -> str:
    verb = "was" if rollout.failed else "went"
    summary = f"bundle {rollout.bundle[:12]} {verb} {rollout.state.replace('_', ' ')}"
    return f"{summary}: {rollout.detail}" if rollout.detail else summary


def describe_reload(changes: ReloadChanges) -> str:
    names_by_verb = {"added": changes.added, "changed": changes.changed, "removed": changes.removed}
    clauses = [f"{verb} {format_list(names)}" for verb, names in names_by_verb.items() if names]
    text = "; ".join(clauses) or "no machine changed"
    if changes.unapplied_keys:
        text += f". Restart `serve` to apply the change of {format_list(changes.unapplied_keys)}"
    return text


def format_duration(seconds: float) -> str:
    for min_s, unit_s, unit in _DURATION_UNITS:
        if seconds >= min_s:
            return f"{seconds / unit_s:.0f} {unit}"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{max(seconds, 0) * 1000:.0f} ms"


def format_local_time(unix_time: float) -> str:
    """Return `unix_time` in this host's time zone."""
    return f"{datetime.fromtimestamp(unix_time):%Y-%m-%d %H:%M:%S}"


def get_timezone_name() -> str:
    return f"{datetime.now().astimezone():%Z}"


def escape_unprintable(text: str) -> str:
    """Escape control characters, so that `text` cannot inject a line or a terminal sequence."""
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in text
    )
