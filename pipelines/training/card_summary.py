"""Words a model card's key figures, warnings and tables. Each figure states its window count."""

from collections.abc import Sequence

from pipelines.backtest.sensitivity import Sensitivity
from pipelines.backtest.sensor_report import describe_confusions
from pipelines.bundle import Bundle
from pipelines.data.name_matching import format_list
from pipelines.formatting import format_count
from pipelines.reporting.document import Cell, KeyFigure, Table
from pipelines.training.assessment import TRAINING_TITLE, Assessment, FalseAlarmMeasurement

_MIN_CLASS_WINDOWS = 30
"""With fewer windows, a class's recall is uncertain by over 10 points even if none is missed."""
_MAX_RATE_FACTOR = 2
_MAX_MISSED_FRACTION = 0.2
_MAX_NAMED_CLASSES = 5


def build_key_figures(
    bundle: Bundle, assessments: Sequence[Assessment], false_alarms: Sequence[FalseAlarmMeasurement]
) -> list[KeyFigure]:
    """Return the macro-F1 scores, the one with the most windows first, then the false alarms.

    A bundle of one class has no score, since predicting that class always would be perfect.
    """
    figures = []
    if len(bundle.classes) > 1:
        for assessment in sorted(assessments, key=lambda each: -each.window_count):
            basis = format_count(assessment.window_count, "window")
            if bundle.healthy is not None:
                fault_count = assessment.window_count - assessment.class_counts[bundle.healthy]
                basis += f", {fault_count:,} with a fault"
            name = f"macro-F1, {assessment.title.lower()}"
            if sum(map(bool, assessment.class_counts)) > 1:
                figures.append(KeyFigure(f"{assessment.macro_f1:.3f}", name, basis))
    if false_alarms:
        measurement = false_alarms[0]
        figures.append(
            KeyFigure(
                f"{measurement.rate:.1%}",
                f"{_get_window_noun(bundle)}s flagged, {measurement.title.lower()}",
                f"{measurement.flagged_count:,} of {measurement.window_count:,}, "
                f"upper limit {measurement.compute_rate_interval()[1]:.1%}; "
                f"set to {100 * bundle.manifest.false_alarm_rate:.3g}%",
            )
        )
    if len(bundle.classes) == 1:
        figures.append(KeyFigure("Not measured", "fault detection rate", "the data has no faults"))
    return figures


def list_warnings(
    bundle: Bundle,
    assessments: Sequence[Assessment],
    false_alarms: Sequence[FalseAlarmMeasurement],
    sensitivity: Sensitivity,
) -> list[str]:
    warnings = []
    if len(bundle.classes) > 1 and assessments:
        assessment = max(assessments, key=lambda each: each.window_count)
        rows = dict(zip(bundle.classes, assessment.confusion, strict=True))
        if rare_classes := [name for name, row in rows.items() if sum(row) < _MIN_CLASS_WINDOWS]:
            warnings.append(
                f"The scores rest on fewer than {_MIN_CLASS_WINDOWS} windows of "
                f"{format_list(rare_classes, _MAX_NAMED_CLASSES)}, so they are uncertain."
            )
        if bundle.healthy is not None and (
            missed_classes := [
                name
                for name, row in rows.items()
                if name != bundle.classes[bundle.healthy]
                and row[bundle.healthy] > _MAX_MISSED_FRACTION * sum(row)
            ]
        ):
            warnings.append(
                f"Over {_MAX_MISSED_FRACTION:.0%} of the windows of "
                f"{format_list(missed_classes, _MAX_NAMED_CLASSES)} are predicted as healthy "
                f"({assessment.title.lower()})."
            )
    rate = bundle.manifest.false_alarm_rate
    for measurement in false_alarms:
        is_excessive = measurement.compute_rate_interval()[0] > _MAX_RATE_FACTOR * rate
        if is_excessive and measurement.title != TRAINING_TITLE:
            warnings.append(
                f"The guard flags {measurement.rate:.1%} of the {_get_window_noun(bundle)}s "
                f"({measurement.title.lower()}), far more than the {100 * rate:.3g}% that was set. "
                "Check the data for unlabelled faults, or train on a longer period."
            )
            break
    return [*warnings, *describe_confusions(sensitivity)]


def build_false_alarm_table(bundle: Bundle, false_alarms: Sequence[FalseAlarmMeasurement]) -> Table:
    rows: list[list[Cell]] = [
        [
            each.title,
            each.window_count,
            each.flagged_count,
            100 * each.rate,
            100 * each.compute_rate_interval()[1],
        ]
        for each in false_alarms
    ]
    return Table(
        f"The {_get_window_noun(bundle)}s that are unknown or untrusted. The upper limit is that "
        "of a 95% interval, and assumes independent windows.",
        ["Part", "Windows", "Flagged", "Flagged, %", "Upper limit, %"],
        rows,
        digits=1,
    )


def build_recall_table(
    bundle: Bundle, assessments: Sequence[Assessment], class_counts: Sequence[int]
) -> Table:
    rows: list[list[Cell]] = [
        [
            name,
            class_counts[index],
            *(
                f"{each.confusion[index][index]:,} of {each.class_counts[index]:,}"
                for each in assessments
            ),
        ]
        for index, name in enumerate(bundle.classes)
    ]
    return Table(
        "Each class's windows in the training data, and how many of those scored were correct.",
        ["Class", "Windows", *(each.title for each in assessments)],
        rows,
    )


def _get_window_noun(bundle: Bundle) -> str:
    return "window" if bundle.healthy is None else "healthy window"
