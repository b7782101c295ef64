"""Builds the reports of `attack` and `harden`, and writes them as self-contained HTML."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from rich.console import Console

from pipelines.adversarial.audit.results import (
    AuditResult,
    HardeningResult,
    HardeningVerdict,
    Proportion,
    SensorVulnerability,
)
from pipelines.errors import Message, Setting
from pipelines.formatting import format_count
from pipelines.reporting.console import print_document
from pipelines.reporting.document import Cell, Document, Plot, Section, Table
from pipelines.reporting.html import prepare_report_path, render_document
from pipelines.reporting.plots import PRIMARY_COLOR, REFERENCE_COLOR, render_plot

_MAX_HEADLINE_SENSORS = 10
_MAX_PLOTTED_SENSORS = 12
_MAX_NAME_LENGTH = 28
_GENERATOR_NAME = "Fogward audit"
_METHOD_DESCRIPTION = (
    "The attacker has a copy of the bundle, and adds an offset, a ramp, noise or a tone to a "
    "sensor, or scales its variation. No reading changes by more than the stated size, in that "
    "sensor's standard deviations (SD). An attack succeeds if a correctly classified window gets a "
    "wrong class that is not flagged as unknown or untrusted. Each success was replayed through "
    "the guard in its original batch. Windows are sampled evenly from the classes. A search can "
    "miss an attack, so the success rates are lower bounds."
)


def build_attack_report(bundle_name: str, source: str, audit: AuditResult) -> Document:
    success, strength = audit.success, f"{audit.strength_sd:g} SD"
    summary = [
        f"Perturbing one sensor by at most {strength} causes an undetected misclassification of "
        f"{success.count:,} of {format_count(success.total, 'window')} ({success.value:.0%}).",
        _describe_weakest_sensor(audit),
    ]
    if audit.batch_wide_success.count > success.count:
        summary[0] += (
            f" Applied to a whole batch, it succeeds on {audit.batch_wide_success.count:,}."
        )
    if success.count or audit.batch_wide_success.count:
        summary[-1] += " `fogward harden` trains against these perturbations."
    sections = [
        Section(
            "Most vulnerable sensors",
            [_plot_success_rates({"": audit}), *_build_sensor_tables(audit)],
        ),
        Section("Results by attack type", [_build_metrics_table({"Rate": audit})]),
        Section("Results by class", [_build_class_table(audit)]),
        Section("Method", [_METHOD_DESCRIPTION]),
    ]
    return Document(f"Attacks on {bundle_name}, with {source}", [*summary, *audit.notes], sections)


def build_hardening_report(bundle_name: str, output_name: str, result: HardeningResult) -> Document:
    before, after = result.before, result.after
    comparison = (
        f"Within {before.strength_sd:g} SD, the success rate of single-sensor attacks went from "
        f"{_format_percentage(before.success)} to {_format_percentage(after.success)}, and that of "
        f"all-sensor attacks from {_format_percentage(before.all_sensors)} to "
        f"{_format_percentage(after.all_sensors)}. Clean accuracy went from "
        f"{_format_percentage(before.clean_accuracy)} to "
        f"{_format_percentage(after.clean_accuracy)}."
    )
    verdict = {
        HardeningVerdict.HELPED: "Hardening helped.",
        HardeningVerdict.UNPROVEN: (
            "Hardening may have helped, but the gain is not statistically significant."
        ),
        HardeningVerdict.NO_GAIN: "Hardening did not help.",
        HardeningVerdict.TOO_COSTLY: Message(
            t"Hardening did not help: on clean data, errors or missed faults rise by more than the "
            t"{100 * result.max_accuracy_loss:g} percentage points that {Setting('most_cost')} "
            t"allows."
        ),
    }[result.verdict]
    outcome = f"{output_name} has the pipelines: {'; '.join(result.pipelines)}."
    if not result.adopted:
        outcome = Message(
            t"{output_name} is therefore an unchanged copy of {bundle_name}. Use "
            t"{Setting('anyway', True)} to keep the hardened pipelines."
        )
        if result.verdict is HardeningVerdict.TOO_COSTLY:
            outcome = Message(t"{outcome} A lower {Setting('strength')} may lose less accuracy.")
    audits = {"Before": before, "After": after}
    sections = [
        Section("Before and after", [_build_metrics_table(audits), _plot_success_rates(audits)]),
        Section("Most vulnerable sensors after hardening", [*_build_sensor_tables(after, False)]),
        Section("Results by class after hardening", [_build_class_table(after)]),
        Section(
            "Method",
            [f"Each bundle was attacked separately, on held-out windows. {_METHOD_DESCRIPTION}"],
        ),
    ]
    return Document(
        f"Hardening {bundle_name}", [verdict, comparison, outcome, *result.notes], sections
    )


def _plot_success_rates(audits: Mapping[str, AuditResult]) -> Plot:
    first_audit = next(iter(audits.values()))
    max_rates: dict[str, float] = {}
    for sensor in (sensor for audit in audits.values() for sensor in audit.sensors):
        max_rates[sensor.name] = max(max_rates.get(sensor.name, 0), sensor.success.value or 0)
    sensor_names = sorted(max_rates, key=lambda name: -max_rates[name])[:_MAX_PLOTTED_SENSORS]
    colours, bar_height = (REFERENCE_COLOR, PRIMARY_COLOR)[-len(audits) :], 0.7 / len(audits)

    def draw_figure(figure: Figure) -> None:
        bar_axes, curve_axes = figure.subplots(1, 2)
        for index, (label, audit) in enumerate(audits.items()):
            rates = {sensor.name: sensor.success.value or 0 for sensor in audit.sensors}
            positions = np.arange(len(sensor_names)) + (index - (len(audits) - 1) / 2) * bar_height
            bar_axes.barh(
                positions,
                [rates.get(name, 0) for name in sensor_names],
                bar_height,
                color=colours[index],
            )
            curve_axes.plot(*np.reshape(audit.curve, (-1, 2)).T, color=colours[index], label=label)
        tick_labels = [
            name if len(name) <= _MAX_NAME_LENGTH else f"…{name[1 - _MAX_NAME_LENGTH :]}"
            for name in sensor_names
        ]
        bar_axes.set_yticks(range(len(sensor_names)), tick_labels)
        bar_axes.set(xlim=(0, 1), ylim=(max(len(sensor_names), 5) - 0.5, -0.5))
        bar_axes.set_xlabel(f"Success rate on this sensor, within {first_audit.strength_sd:g} SD")
        bar_axes.xaxis.set_major_formatter(PercentFormatter(1))
        curve_axes.axvline(first_audit.strength_sd, color=REFERENCE_COLOR, linestyle=":")
        curve_axes.set_xscale("log", base=2)
        curve_axes.set(xlabel="Maximum perturbation (SD)", ylabel="Success rate on any one sensor")
        curve_axes.set(xlim=(first_audit.limit_sd / 2**8, first_audit.limit_sd), ylim=(0, 1.02))
        curve_axes.xaxis.set_major_formatter("{x:.2g}")
        curve_axes.yaxis.set_major_formatter(PercentFormatter(1))
        if len(audits) > 1:
            curve_axes.legend()

    return render_plot(
        "Undetected misclassifications, by sensor and by perturbation size.", draw_figure, 3
    )


def _describe_weakest_sensor(audit: AuditResult) -> str:
    sensor = audit.sensors[0]
    if sensor.minimal_perturbation is None:
        return f"No single-sensor perturbation of up to {audit.limit_sd:g} SD succeeded."
    minimal = sensor.minimal_perturbation
    return (
        f"The most vulnerable sensor is {sensor.name}, with a median successful perturbation of "
        f"{_format_size(sensor, sensor.median_size_sd)}. The smallest is "
        f"{_format_size(sensor, minimal.size_sd)}, which changes window {minimal.window} from "
        f"{minimal.true_class} to {minimal.predicted_class} ({minimal.direction})."
    )


def _build_sensor_tables(audit: AuditResult, headline: bool = True) -> list[Table | str]:
    vulnerable_sensors = [sensor for sensor in audit.sensors if sensor.minimal_perturbation]
    rows: list[list[Cell]] = [
        [
            sensor.name,
            *(
                _to_percentage(proportion)
                for proportion in (sensor.success, sensor.batch_wide_success, sensor.hides_fault)
            ),
            _to_percentage(sensor.success_at_limit),
            _format_size(
                sensor, sensor.minimal_perturbation.size_sd if sensor.minimal_perturbation else None
            ),
            _format_size(sensor, sensor.median_size_sd),
            sensor.most_common_direction,
        ]
        for sensor in vulnerable_sensors
    ]
    header = ["Sensor", "Success", "Batch", "Hidden", f"At {audit.limit_sd:g} SD"]
    header += ["Minimum", "Median", "Most common"]
    caption = (
        f"Success rate (%) within {audit.strength_sd:g} SD: for one window, for a perturbation of "
        "the whole batch, and for hiding a fault as healthy. The minimum and the median are over "
        "the successful perturbations, in each sensor's own unit."
    )
    parts: list[Table | str] = []
    if rows:
        parts.append(Table(caption, header, rows[:_MAX_HEADLINE_SENSORS], 0, headline))
    if remaining_rows := rows[_MAX_HEADLINE_SENSORS:]:
        parts.append(Table("Other vulnerable sensors.", header, remaining_rows, 0))
    if robust_names := [sensor.name for sensor in audit.sensors if not sensor.minimal_perturbation]:
        parts.append(
            f"No perturbation of up to {audit.limit_sd:g} SD succeeded on: "
            f"{', '.join(robust_names)}."
        )
    return parts


def _get_proportions_by_label(audit: AuditResult) -> dict[str, Proportion]:
    return {
        "Correct and unflagged on clean data": audit.clean_accuracy,
        "Missed faults on clean data": audit.missed_faults,
        "Single-sensor attack succeeds": audit.success,
        "… when applied to the whole batch": audit.batch_wide_success,
        "… with the checks disabled": audit.unguarded,
        f"… within {audit.limit_sd:g} SD": audit.success_at_limit,
        "Faults hidden by one sensor": audit.hides_fault,
        "All-sensor attack succeeds": audit.all_sensors,
    }


def _build_metrics_table(audits: dict[str, AuditResult]) -> Table:
    first_audit = next(iter(audits.values()))
    columns = [_get_proportions_by_label(audit) for audit in audits.values()]
    rows = [
        [label, *(_format_interval(column[label]) for column in columns)]
        for label in columns[0]
        if any(column[label].total for column in columns)
    ]
    caption = f"Within {first_audit.strength_sd:g} SD, with 95% intervals and window counts."
    return Table(caption, ["Windows", *audits], rows, headline=True)


def _build_class_table(audit: AuditResult) -> Table:
    rows: list[list[Cell]] = [
        [
            class_result.name,
            class_result.success.total,
            _to_percentage(class_result.success),
            class_result.most_common_prediction,
        ]
        for class_result in audit.classes
    ]
    header = ["True class", "Attacked", "Success (%)", "Most common prediction"]
    return Table(f"One sensor, within {audit.strength_sd:g} SD.", header, rows, 0)


def _format_size(sensor: SensorVulnerability, size_sd: float | None) -> str | None:
    return None if size_sd is None else f"{size_sd * sensor.sd:.3g} ({size_sd:.2g} SD)"


def _to_percentage(proportion: Proportion) -> float | None:
    return None if proportion.value is None else 100 * proportion.value


def _format_percentage(proportion: Proportion) -> str:
    return "none" if proportion.value is None else f"{proportion.value:.1%}"


def _format_interval(proportion: Proportion) -> str | None:
    interval = f"{100 * proportion.low:.0f} to {100 * proportion.high:.0f}"
    return (
        f"{_format_percentage(proportion)} ({interval}; {proportion.count:,}/{proportion.total:,})"
        if proportion.total
        else None
    )


def validate_report_path(path: Path, *bundle_directories: Path) -> None:
    """Raise `InputError` unless `path` is new or an audit report, and outside the bundles."""
    prepare_report_path(path, Setting("report"), _GENERATOR_NAME, bundle_directories)


def write_report(path: Path, document: Document) -> None:
    path.write_text(render_document(document, generator=_GENERATOR_NAME), "utf-8")


def get_default_report_path(bundle_directory: Path, suffix: str) -> Path:
    """Return a path in the working directory or, if that is inside the bundle, next to it."""
    bundle_directory = bundle_directory.resolve()
    parent_directory = (
        bundle_directory.parent if Path.cwd().is_relative_to(bundle_directory) else Path()
    )
    return parent_directory / f"{bundle_directory.name}-{suffix}.html"


def write_and_print_report(
    report: Document, report_path: Path, json_document: dict[str, Any] | None
) -> None:
    """Write `report` as HTML, then print `json_document` or, if it is None, `report` as text."""

    write_report(report_path, report)
    if json_document:
        print(json.dumps(json_document | {"report": str(report_path)}))
        return
    width = None if Console().is_terminal else 120
    console = Console(markup=False, highlight=False, emoji=False, width=width)
    print_document(report, console)
    console.print(f"\nReport: {report_path}", soft_wrap=True)
