"""The report section and the summary for the tilted fan sensor."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from experiments.reproduce.experiment_report import Measurement
from experiments.reproduce.physical.metrics import slugify_name
from experiments.reproduce.physical.sensor_tilt import (
    AXIS_COUNT,
    FULL_VARIANT,
    SWEEP_ANGLES_DEGREES,
    TARGET_FALSE_ALARM_RATE,
    TILT_DEGREES,
    TRAINING_TILT_RANGE_DEGREES,
    AblationVariant,
    TiltResult,
)
from experiments.reproduce.physical.trials import UNDEFENDED
from pipelines.reporting.document import Cell, Section, Table
from pipelines.reporting.plots import REFERENCE_COLOR, render_plot

_RATE_LABELS = {
    "clean_accuracy": "Clean accuracy",
    "false_marks": "False alarms",
    "wrong_unmarked_mean": "Silent errors: mean",
    "wrong_unmarked_worst": "worst axis",
    "wrong_unmarked_knowing": "adaptive attacker",
}
_REDUCTION_LABELS = {"cut_mean": "Reduction: mean", "cut_worst": "minimum"}


def compute_tilt_metrics(result: TiltResult, name: str) -> dict[str, float]:
    """Return the metrics of the model `name`, keyed by the prefix of their result rows.

    A reduction factor whose denominator would be zero assumes one silent error instead.
    """
    undefended, score = result.scores[UNDEFENDED], result.scores[name]
    one_window_rate = 1 / result.test_window_count
    metrics = {
        "clean_accuracy": score.clean_accuracy,
        "false_marks": score.false_alarm_rate,
        "wrong_unmarked_mean": float(score.silent_error_rates.mean()),
        "wrong_unmarked_worst": float(score.silent_error_rates.max()),
        "wrong_unmarked_knowing": score.adaptive_error_rate,
    }
    if name != UNDEFENDED:
        metrics["clean_accuracy_lost"] = undefended.clean_accuracy - score.clean_accuracy
        metrics["cut_mean"] = float(
            undefended.silent_error_rates.mean()
            / np.maximum(score.silent_error_rates.mean(), one_window_rate / AXIS_COUNT)
        )
        metrics["cut_worst"] = float(
            np.min(
                undefended.silent_error_rates
                / np.maximum(score.silent_error_rates, one_window_rate)
            )
        )
    return metrics


def build_summary(result: TiltResult) -> str:
    undefended, defended = (
        compute_tilt_metrics(result, UNDEFENDED),
        compute_tilt_metrics(result, result.selected_head),
    )
    return (
        f"With the fan's sensor tilted {TILT_DEGREES:.0f}° (simulated), the defence "
        f"({result.selected_head}) changes the rate of silent errors (wrong, unflagged "
        f"predictions) from {undefended['wrong_unmarked_mean']:.1%} to "
        f"{defended['wrong_unmarked_mean']:.2%}. That is a reduction by a factor of "
        f"{defended['cut_mean']:.0f} on average, and of "
        f"{defended['cut_worst']:.1f} on the worst of {AXIS_COUNT} axes. Clean "
        f"accuracy changes from {undefended['clean_accuracy']:.1%} to "
        f"{defended['clean_accuracy']:.1%}. An adaptive attacker, who knows the defence, "
        f"reaches {defended['wrong_unmarked_knowing']:.1%} with a tilt of "
        f"{result.scores[result.selected_head].adaptive_tilt_degrees:.0f}°."
    )


def build_section(
    results: Mapping[AblationVariant, TiltResult],
) -> tuple[list[Measurement], Section]:
    """Return the result rows and the section for all ablation variants."""
    full_result = results[FULL_VARIANT]
    head_entries = {slugify_name(name): (name, full_result, name) for name in full_result.scores}
    ablation_entries = {}
    for variant, result in results.items():
        for suffix, name in (("undefended", UNDEFENDED), ("defended", result.selected_head)):
            key = suffix if variant == FULL_VARIANT else f"{slugify_name(variant.name)}/{suffix}"
            ablation_entries[key] = f"{variant.name}: {name}", result, name
    del head_entries[slugify_name(UNDEFENDED)]
    rows = [
        Measurement(
            f"{metric}/fan/{key}",
            value,
            unit="times" if metric in _REDUCTION_LABELS else "fraction",
        )
        for key, (_, result, name) in (ablation_entries | head_entries).items()
        for metric, value in compute_tilt_metrics(result, name).items()
    ]
    introduction = (
        "Each recording of the fan is split by time: 60% for training, 20% for validation and "
        f"20% for testing ({full_result.test_window_count} overlapping windows). The head is "
        f"trained on tilts of {TRAINING_TILT_RANGE_DEGREES[0]:.0f}° to "
        f"{TRAINING_TILT_RANGE_DEGREES[1]:.0f}°. Its threshold flags {TARGET_FALSE_ALARM_RATE:.1%} "
        f"of the clean validation windows, and {full_result.selected_head} is the head with the "
        "fewest silent errors on the validation set. A flagged clean window counts as an error. "
        f"The adaptive attacker searches tilts of up to {TILT_DEGREES:.0f}° about any axis "
        "on the test windows, separately for each model, and keeps the most effective."
    )
    return rows, Section(
        "A tilted sensor on the fan (simulated)",
        [
            introduction,
            _build_table(
                f"The sensor tilted {TILT_DEGREES:.0f}° about {AXIS_COUNT} random "
                "axes; rates are in per cent. A reduction is the undefended silent error rate "
                "divided by the defended one: for the means, and the minimum over axes.",
                [(name, full_result, name) for name in full_result.scores],
                headline=True,
            ),
            render_plot("Silent error rates.", partial(_draw_error_rates, full_result)),
            _build_table(
                "Ablation of two deviations from the paper: the backbone's shortcut and the "
                "directional features.",
                list(ablation_entries.values()),
            ),
        ],
    )


def _build_table(
    caption: str, entries: list[tuple[str, TiltResult, str]], headline: bool = False
) -> Table:
    table_rows: list[list[Cell]] = []
    for label, result, name in entries:
        metrics = compute_tilt_metrics(result, name)
        table_rows.append(
            [
                label,
                *(100 * metrics[key] for key in _RATE_LABELS),
                *map(metrics.get, _REDUCTION_LABELS),
            ]
        )
    return Table(
        caption,
        ["Model", *_RATE_LABELS.values(), *_REDUCTION_LABELS.values()],
        table_rows,
        2,
        headline,
    )


def _draw_error_rates(result: TiltResult, figure: Figure) -> None:
    left, right = figure.subplots(1, 2, sharey=True)
    order = result.scores[UNDEFENDED].silent_error_rates.argsort()
    for name, score in result.scores.items():
        color = REFERENCE_COLOR if name == UNDEFENDED else None
        left.plot(range(1, AXIS_COUNT + 1), score.silent_error_rates[order], "o", ms=3, color=color)
        right.plot(
            SWEEP_ANGLES_DEGREES,
            score.silent_error_rate_by_angle,
            "o-",
            ms=3,
            color=color,
            label=name,
        )
    left.set(title=f"At {TILT_DEGREES:.0f}°", xlabel="Test axis, by undefended rate", ylabel="Rate")
    right.set(title="The worst initial axis, before hill climbing", xlabel="Degrees")
    figure.legend(loc="outside right center")
