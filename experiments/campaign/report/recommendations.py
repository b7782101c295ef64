"""Recommends fixes for a run's largest losses."""

from collections.abc import Sequence

from experiments.campaign.scoring.diagnosis_accuracy import BUILTIN_DIAGNOSER_NAME, DetectionCounts
from experiments.campaign.scoring.loss_attribution import HazardLoss
from experiments.campaign.scoring.run_history import RunHistory
from pipelines.hazards.sensor_errors import SENSOR_ERRORS
from pipelines.kinds import Kind, Mode

_MAX_RECOMMENDATIONS = 3
_MIN_SEVERITY = 0.01
_MIN_DIAGNOSIS_F1 = 0.9
_HAZARD_FIX_HINTS: dict[str, str] = {
    Kind.SENSOR_FAILURE: "Install a redundant sensor, or give the machine a standby source.",
    **dict.fromkeys(
        SENSOR_ERRORS, "Install a redundant sensor, or give the machine a standby source."
    ),
    Kind.NOISE: "Check shielding and wiring, or add noisy recordings to the training data.",
    Kind.SHIFT: "Train on more operating points, and run fogward rebaseline when one changes.",
    Kind.IMBALANCE: "Record more of the rare classes.",
    Kind.SINGULAR_PIPELINE: "Train with a larger budget, so that each pipeline is accurate alone.",
    Kind.NODE_FAILURE: "Use a policy with failover, and keep a spare agent.",
    Kind.LINK_FAILURE: "Use a policy with failover, and keep an agent on another link.",
    Mode.CORRUPT_OUTPUT: "Use a policy that heeds quarantine, and keep a spare agent.",
    Kind.ADVERSARIAL: "Run fogward attack to see which sensors to protect, then fogward harden.",
    Kind.PHYSICAL: "Seal and inspect the mountings, and add sensors that share no mount.",
}
_DIAGNOSIS_FIX_HINTS: dict[str, str] = dict.fromkeys(
    (Kind.ADVERSARIAL, Kind.PHYSICAL),
    "Detection compares with the training data, so train on more.",
)
_PLUGIN_HAZARD_FIX_HINT = "Add recordings of it to the training data, or add a standby source."


def build_recommendations(
    run: RunHistory, losses: Sequence[HazardLoss], detection_counts: Sequence[DetectionCounts]
) -> list[str]:
    """Return up to `_MAX_RECOMMENDATIONS` lines: severe `losses`, then the weakest diagnoses."""
    lines = [
        _format_recommendation(loss, run.parameters.has_standby)
        for loss in losses
        if loss.severity >= _MIN_SEVERITY
    ]
    low_f1_rows = (
        row
        for row in detection_counts
        if row.diagnoser == BUILTIN_DIAGNOSER_NAME and row.f1 < _MIN_DIAGNOSIS_F1
    )
    lines += [
        f"{row.kind} was missed {row.missed:,} times and falsely reported {row.false:,} times. "
        + _DIAGNOSIS_FIX_HINTS.get(
            row.kind, "To fine-tune the diagnoser on a campaign, run fogward diagnoser train."
        )
        for row in sorted(low_f1_rows, key=lambda row: row.f1)
    ]
    return lines[:_MAX_RECOMMENDATIONS]


def _format_recommendation(loss: HazardLoss, has_standby: bool) -> str:
    cause = loss.cause
    subject = f"Losing sensor {cause.channel}" if cause.channel else cause.mode or cause.kind
    effects = []
    if loss.performance_lost >= 0.005:
        effects.append(f"costs {loss.performance_lost:.2f} of macro-F1")
    if loss.silent_errors >= 0.001:
        effects.append(f"makes {loss.silent_errors:.1%} of windows silently wrong")
    if loss.untrusted >= 0.005:
        effects.append(f"leaves {loss.untrusted:.0%} of windows untrusted or unanswered")
    fix_hint = _HAZARD_FIX_HINTS.get(cause.mode) or _HAZARD_FIX_HINTS.get(
        cause.kind, _PLUGIN_HAZARD_FIX_HINT
    )
    if has_standby and cause.channel:
        fix_hint = (
            "Failover to the standby takes several batches; a redundant sensor has no such delay."
        )
    return f"{subject} {', and '.join(effects)}. {fix_hint}"
