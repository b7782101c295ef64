import json
from pathlib import Path
from typing import Annotated

import typer

from fogward.commands.report import run_report
from fogward.options import JsonOption
from pipelines.errors import InputError

app = typer.Typer(description="Run factorial hazard campaigns.")


@app.command("run")
def run_campaign_command(
    campaign_path: Annotated[
        Path,
        typer.Argument(
            metavar="FILE.yaml", exists=True, dir_okay=False, description="The campaign file."
        ),
    ],
    output_directory: Annotated[
        Path | None, typer.Option("--out", metavar="RUN", description="A new or empty directory.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", description="Resume the campaign in RUN.")
    ] = False,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run", description="Print the design and its expected time; run nothing."
        ),
    ] = False,
    base_directory: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            exists=True,
            file_okay=False,
            description="What the file's paths are relative to. By default, its directory.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Run a campaign, write its report and apply its gates."""
    from rich.console import Console

    from experiments.campaign.config import CampaignConfig
    from fognode.yaml_loader import read_settings_file

    if not (output_directory or dry_run):
        raise InputError("give --out RUN, a new or empty directory, or --dry-run")
    config = read_settings_file(campaign_path, CampaignConfig)

    from experiments.campaign.runner import plan_campaign, run_campaign

    base_directory = base_directory or campaign_path.parent
    if dry_run:
        plan = plan_campaign(config, base_directory)
        print(json.dumps(plan.serialize()) if as_json else plan.format_text())
        return
    assert output_directory
    run_campaign(
        config,
        base_directory,
        output_directory,
        Console(stderr=True, highlight=False),
        resume=resume,
    )
    run_report(output_directory, as_json=as_json)
