"""`fogward backtest`: replays recorded data through a bundle's guard and the alarm rule."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from fogward.commands.predict import DisabledChannelsOption
from fogward.options import (
    BundleArgument,
    DataArgument,
    JsonOption,
    ParsedReadOptions,
    add_all_read_options,
    build_duration_option,
)
from pipelines.errors import InputError, Setting

_GENERATOR_NAME = "Fogward backtest"


@add_all_read_options
def run_backtest(
    bundle_directory: BundleArgument,
    data: DataArgument,
    read_options: ParsedReadOptions,
    output_path: Annotated[
        Path | None,
        typer.Option("--out", metavar="FILE.html", description="Write a report with plots."),
    ] = None,
    min_faulty_windows: Annotated[
        int | None,
        typer.Option(
            "--alarm-faulty",
            metavar="N",
            ge=1,
            description="The faulty windows that open an alarm, as `alarm.faulty` in a plant file.",
        ),
    ] = None,
    lookback_windows: Annotated[
        int | None,
        typer.Option(
            "--alarm-of",
            metavar="N",
            ge=1,
            le=1000,
            description="The latest windows among which they are counted, as `alarm.of`.",
        ),
    ] = None,
    clear_after_windows: Annotated[
        int | None,
        typer.Option(
            "--alarm-clear-after",
            metavar="N",
            ge=1,
            description="The healthy windows that close an alarm, as `alarm.clear_after`.",
        ),
    ] = None,
    lead_time_s: Annotated[
        float,
        build_duration_option(
            "--lead-time", "Count an alarm this long before an event as catching it."
        ),
    ] = 0,
    disabled_channels: DisabledChannelsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Replay a later period: false alarms a week, events caught, delay and detectable changes.

    Events come from --events or from DATA's labels. Without either, DATA is taken as healthy.
    """
    from rich.console import Console

    from fogward.backtest_report import build_backtest_report
    from fogward.offline_inference import resolve_options
    from pipelines.alarms import AlarmRule
    from pipelines.backtest.backtest import replay_dataset
    from pipelines.backtest.events import load_recording
    from pipelines.backtest.machine_replay import ReplaySettings
    from pipelines.backtest.summary import serialize_backtest
    from pipelines.bundle import Bundle
    from pipelines.guard.guard import Guard
    from pipelines.reporting.console import print_document
    from pipelines.reporting.progress import show_progress_bar

    default_rule = AlarmRule()
    rule = AlarmRule(
        min_faulty_windows or default_rule.min_faulty_windows,
        lookback_windows or default_rule.lookback_windows,
        clear_after_windows or default_rule.clear_after_windows,
    )
    if rule.min_faulty_windows > rule.lookback_windows:
        raise InputError(
            f"--alarm-faulty ({rule.min_faulty_windows}) must not exceed "
            f"--alarm-of ({rule.lookback_windows})"
        )
    bundle = Bundle.open(bundle_directory)
    read_options, disabled = resolve_options(bundle, read_options, disabled_channels or ())
    if output_path:
        from pipelines.reporting.html import prepare_report_path, render_document

        prepare_report_path(output_path, Setting("out"), _GENERATOR_NAME, [bundle_directory])
    dataset, events = load_recording(data, read_options, bundle)
    for note in dataset.notes:
        print(f"{dataset.source}: {note}", file=sys.stderr)
    with show_progress_bar() as progress:
        backtest = replay_dataset(
            Guard(bundle), dataset, events, ReplaySettings(rule, lead_time_s, disabled), progress
        )
    report = build_backtest_report(backtest, with_plots=output_path is not None)
    if output_path:
        subtitle = f"Bundle {bundle_directory.resolve().name}, trained on {bundle.manifest.source}"
        output_path.write_text(render_document(report, subtitle, _GENERATOR_NAME), "utf-8")
    if as_json:
        for warning in report.warnings:
            print(warning, file=sys.stderr)
        extras = {"warnings": report.warnings, "report": output_path and str(output_path)}
        document = {"bundle": str(bundle_directory)} | serialize_backtest(backtest) | extras
        print(json.dumps(document, allow_nan=False))
        return
    console = Console(width=None if Console().is_terminal else 160, highlight=False)
    print_document(report, console)
    print(f"\nReport: {output_path}" if output_path else "\nAdd --out FILE.html for plots.")
