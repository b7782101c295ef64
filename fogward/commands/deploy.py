"""`fogward deploy`: rolls out a machine's bundle, on the orchestrator or by upload."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fogward import remote_options
from pipelines.errors import InputError

if TYPE_CHECKING:
    from fogward.api_client import ApiClient


def run_deploy(
    context: typer.Context,
    path: Annotated[
        Path,
        typer.Argument(
            metavar="PLANT.yaml|BUNDLE",
            exists=True,
            description="The plant file or, with --url, the bundle directory to upload.",
        ),
    ],
    machine: Annotated[
        str, typer.Argument(metavar="MACHINE", description="The machine's name in the plant file.")
    ],
    force: Annotated[
        bool,
        typer.Option(
            "--force", description="Deploy even if it scores worse than the active bundle."
        ),
    ] = False,
    url: remote_options.UrlOption = None,
    key_path: remote_options.KeyFileOption = None,
    ca_path: remote_options.CaFileOption = None,
) -> None:
    """Deploy a machine's bundle now, and print how it compares with the active one."""
    from fognode.wire.errors import PlantError

    is_upload = path.is_dir()
    if is_upload and not url:
        raise InputError(f"{path} is a directory: give the plant file, or --url to upload a bundle")
    if not is_upload and remote_options.is_on_command_line(context, "url"):
        raise InputError(f"--url uploads a bundle: give its directory in place of {path}")
    if url and is_upload:
        api_client = remote_options.create_api_client(url, key_path, ca_path)
        bundle_directory, deploy = path, partial(_upload_bundle, api_client)
    else:
        state_directory, bundle_directory = _read_machine_directories(path, machine)
        deploy = partial(_deploy_local_bundle, state_directory)
    try:
        outcome = deploy(machine, bundle_directory, force)
    except PlantError as error:
        if error.code not in ("held_back", "rolled_back"):
            raise
        print(f"{bundle_directory} was {error.code.replace('_', ' ')}: {error.message}")
        raise typer.Exit(1) from None
    print(f"{machine} runs {bundle_directory}: {outcome}.")


def _read_machine_directories(plant_path: Path, machine: str) -> tuple[Path, Path]:
    """Return the plant's state directory, and the bundle directory of `machine`."""
    from fognode.yaml_loader import read_settings_file
    from orchestrator.serving.plant_schema import PlantSettings
    from pipelines.formatting import format_suggestion

    settings = read_settings_file(plant_path, PlantSettings)
    if machine not in settings.machines:
        raise InputError(f"the machine {format_suggestion(machine, settings.machines)}")
    return settings.state, settings.machines[machine].bundle


def _deploy_local_bundle(
    state_directory: Path, machine: str, bundle_directory: Path, force: bool
) -> str:
    from fognode.wire.task_client import TaskClient
    from orchestrator.serving.bundle_deployment import deploy_bundle

    with TaskClient(state_directory) as client:
        return deploy_bundle(client, state_directory, machine, bundle_directory, force=force)


def _upload_bundle(api_client: ApiClient, machine: str, bundle_directory: Path, force: bool) -> str:
    from fognode.bundle_cache import pack_bundle
    from pipelines.bundle import read_manifest

    read_manifest(bundle_directory)  # Rejects a directory that is not a bundle.
    response = api_client.request_json(
        "POST",
        "rollouts",
        params={"machine": machine, "force": force},
        content=pack_bundle(bundle_directory),
        headers={"Content-Type": "application/octet-stream"},
    )
    return str(response["summary"])
