"""The options with which a command reaches a plant: its state directory, or a URL and a key."""

import functools
import os
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fogward.options import CommandFunction, build_state_option, replace_parameter
from pipelines.errors import InputError

if TYPE_CHECKING:
    from fogward.api_client import ApiClient

KEY_VARIABLE = "FOGWARD_API_KEY"
"""There is no option for the key itself, which would expose it in the process list."""

type PlantTarget = Path | ApiClient
"""Annotates `plant`. The alias is evaluated lazily, so `--help` imports no httpx."""

UrlOption = Annotated[
    str | None,
    typer.Option(
        "--url",
        metavar="URL",
        envvar="FOGWARD_URL",
        description=f"The plant's HTTP API, for use from another host with {KEY_VARIABLE}.",
    ),
]
KeyFileOption = Annotated[
    Path | None,
    typer.Option(
        "--key-file",
        metavar="FILE",
        envvar="FOGWARD_API_KEY_FILE",
        description=f"With --url, a file that holds the API key, in place of {KEY_VARIABLE}.",
    ),
]
CaFileOption = Annotated[
    Path | None,
    typer.Option(
        "--ca-file",
        metavar="FILE",
        envvar="FOGWARD_CA_FILE",
        description="With --url, the certificate to trust: the plant's authority.pem.",
    ),
]


def create_api_client(url: str, key_path: Path | None, ca_path: Path | None) -> ApiClient:
    from fognode.sources.base_config import read_secret_file
    from fogward.api_client import ApiClient

    key = read_secret_file(key_path) if key_path else os.environ.get(KEY_VARIABLE)
    if key is None:
        raise InputError(
            f"--url needs an API key: set {KEY_VARIABLE}, or give --key-file. "
            "`fogward api-key create` prints one on the orchestrator."
        )
    return ApiClient(url, key.strip(), ca_path)


def format_api_time(unix_time: float) -> str:
    """Return ISO 8601 in UTC. A time beyond the years 1900 to 9000 is clamped to them."""
    return datetime.fromtimestamp(min(max(unix_time, -2.2e9), 2.2e11), UTC).isoformat()


def is_on_command_line(context: typer.Context, parameter_name: str) -> bool:
    source = context.get_parameter_source(parameter_name)
    return source is not None and source.name == "COMMANDLINE"


def add_plant_options(
    state_description: str = "The plant's state directory.",
) -> Callable[[CommandFunction], CommandFunction]:
    """Return a decorator that replaces a command's `plant` parameter with the options above.

    The command receives a `PlantTarget`. An option overrides the other kind's environment variable.
    """
    annotations = {
        "state_directory": Annotated[Path | None, build_state_option(state_description)],
        "url": UrlOption,
        "key_path": KeyFileOption,
        "ca_path": CaFileOption,
        "context": typer.Context,
    }

    def decorate(command: CommandFunction) -> CommandFunction:
        @functools.wraps(command)
        def run_command(**arguments: Any) -> None:
            plant = _select_target(**{name: arguments.pop(name) for name in annotations})
            command(**arguments, plant=plant)

        replace_parameter(run_command, "plant", annotations)
        return run_command

    return decorate


def _select_target(
    state_directory: Path | None,
    url: str | None,
    key_path: Path | None,
    ca_path: Path | None,
    context: typer.Context,
) -> PlantTarget:
    if state_directory and url:
        is_url_explicit = is_on_command_line(context, "url")
        if is_url_explicit == is_on_command_line(context, "state_directory"):
            raise InputError(
                "both --state (FOGWARD_STATE) and --url (FOGWARD_URL) are set: give only one"
            )
        url = url if is_url_explicit else None
    if url:
        return create_api_client(url, key_path, ca_path)
    if state_directory is None:
        raise InputError("give --state DIR or, from another host, --url URL")
    return state_directory
