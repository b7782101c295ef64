"""`fogward report`: writes an HTML report from a campaign run or from a plant's history."""

import json
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from fognode.wire.errors import PlantError
from fognode.wire.state_directory import MARKER_FILE_NAME, PeerRole, validate_state_directory
from fogward.options import JsonOption, SinceOption, UntilOption, parse_time_range
from pipelines.errors import InputError
from pipelines.formatting import format_count


def run_report(
    directory: Annotated[
        Path,
        typer.Argument(
            metavar="RUN_OR_STATE",
            description="A campaign's run directory, or a plant's state directory.",
        ),
    ],
    baseline_directory: Annotated[
        Path | None,
        typer.Option(
            "--against", metavar="RUN", description="Fail if a score is worse than in this run."
        ),
    ] = None,
    since: SinceOption = None,
    until: UntilOption = None,
    include_injected: Annotated[
        bool, typer.Option("--drills", description="Include a plant's drills.")
    ] = False,
    output_path: Annotated[
        Path | None,
        typer.Option(
            "--out",
            metavar="FILE.html",
            description="The plant report's path. By default, report.html in its state directory.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Rebuild a run's report and apply its gates, or report on a plant's history."""
    from orchestrator.history.database import HISTORY_FILE_NAME

    if not (directory / MARKER_FILE_NAME).exists():
        if not (directory / HISTORY_FILE_NAME).exists():
            raise InputError(
                f"{directory} is neither a campaign run directory nor a plant state directory: "
                "give the --out of `fogward campaign run`, or the `state` of the plant file"
            )
        if since or until or include_injected or output_path:
            raise InputError(
                "--since, --until, --drills and --out apply only to a plant state directory, and "
                f"{directory} is a campaign run"
            )
        _write_campaign_report(directory, baseline_directory, as_json)
    elif baseline_directory:
        raise InputError(
            f"--against compares two campaigns, and {directory} is a plant state directory"
        )
    elif output_path and output_path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out must end in .html or .htm; got {output_path}")
    else:
        _write_plant_report(
            directory,
            parse_time_range(since, until),
            include_injected,
            output_path or directory / "report.html",
            as_json,
        )


def _write_campaign_report(
    run_directory: Path, baseline_directory: Path | None, as_json: bool
) -> None:
    from rich.console import Console

    from experiments.campaign.report.artifacts import REPORT_FILE_NAME, write_run_artifacts
    from experiments.campaign.report.console import print_run_summary

    summary = write_run_artifacts(run_directory, baseline_directory)
    console = Console(stderr=as_json, highlight=False)
    print_run_summary(summary, console)
    console.print(f"\nReport: {run_directory / REPORT_FILE_NAME}", markup=False, soft_wrap=True)
    if as_json:
        print(json.dumps(summary))
    raise typer.Exit(summary["verdict"].exit_status)


def _write_plant_report(
    state_directory: Path,
    time_range: tuple[float, float],
    include_injected: bool,
    output_path: Path,
    as_json: bool,
) -> None:
    from fognode.wire.task_client import TaskClient
    from orchestrator.history.database import (
        open_directory_history,
    )
    from orchestrator.history.results import ResultFilter
    from orchestrator.monitoring.plant_report.history_summary import summarize_history
    from orchestrator.monitoring.plant_report.rendering import (
        render_plant_report,
        serialize_plant_report,
    )
    from orchestrator.monitoring.snapshot import STATUS_TIMEOUT_S

    validate_state_directory(state_directory, PeerRole.OPERATOR)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    now = None
    with suppress(PlantError), TaskClient(state_directory) as client:
        client.get_plant_state(STATUS_TIMEOUT_S)
        now = time.time()
    with open_directory_history(state_directory) as database:
        history_summary = summarize_history(
            database, ResultFilter((), *time_range, include_injected), now
        )
    output_path.write_text(render_plant_report(history_summary), "utf-8")
    document = serialize_plant_report(history_summary)
    task_counts = document["tasks"]
    print(
        f"{task_counts['answered']:,} of {format_count(task_counts['submitted'], 'task')} "
        "answered, "
        f"{format_count(document['alarm_count'], 'alarm')}, "
        f"{format_count(document['incident_count'], 'incident')}."
        f"\nReport: {output_path}",
        file=sys.stderr if as_json else sys.stdout,
    )
    if as_json:
        print(json.dumps(document, allow_nan=False))
