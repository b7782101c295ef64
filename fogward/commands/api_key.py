"""`fogward api-key`: creates, lists and revokes the keys of the HTTP API and the console."""

import json
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from fognode.wire.state_directory import PeerRole, validate_state_directory
from fogward.options import JsonOption, PlantStateOption

if TYPE_CHECKING:
    from orchestrator.serving.api_keys import ApiKeyStore

app = typer.Typer(description="Create, list and revoke the keys of the HTTP API and the console.")


@app.command("create")
def create_key(
    state_directory: PlantStateOption,
    name: Annotated[
        str,
        typer.Option(
            "--name", metavar="NAME", description="Its holder, who is recorded with each action."
        ),
    ],
    role: Annotated[
        Literal["viewer", "client", "operator"],
        typer.Option(
            metavar="viewer|client|operator",
            description="A viewer reads, a client also predicts and labels, and an operator acts.",
        ),
    ] = "viewer",
) -> None:
    """Print a new API key. Only its hash is stored, so it cannot be shown again."""
    from orchestrator.serving.api_keys import Role

    with _open_key_store(state_directory) as key_store:
        print(key_store.create_key(name, Role(role), time.time()))


@app.command("list")
def list_keys(state_directory: PlantStateOption, as_json: JsonOption = False) -> None:
    """List each API key's name and role, and when it was created and revoked."""
    from orchestrator.monitoring.formatting import format_local_time
    from pipelines.formatting import format_iso_timestamp

    with _open_key_store(state_directory) as key_store:
        keys = key_store.list_keys()
    if as_json:
        documents = [
            {
                "name": key.name,
                "role": key.role,
                "created_at": format_iso_timestamp(key.created_at),
                "revoked_at": key.revoked_at and format_iso_timestamp(key.revoked_at),
            }
            for key in keys
        ]
        print(json.dumps({"keys": documents}))
        return
    if not keys:
        print("The plant has no API key. Create one with `fogward api-key create`.")
    name_width = max((len(key.name) for key in keys), default=0)
    for key in keys:
        revocation = f", revoked {format_local_time(key.revoked_at)}" if key.revoked_at else ""
        print(
            f"{key.name:{name_width}}  {key.role:8}  "
            f"created {format_local_time(key.created_at)}{revocation}"
        )


@app.command("revoke")
def revoke_key(
    name: Annotated[str, typer.Argument(metavar="NAME", description="The key's name.")],
    state_directory: PlantStateOption,
) -> None:
    """Revoke an API key, and end its logins and downloads. The plant need not be running."""
    with _open_key_store(state_directory) as key_store:
        key_store.revoke_key(name, time.time())
    print(f"Revoked the API key {name}.")


def _open_key_store(state_directory: Path) -> ApiKeyStore:
    from orchestrator.serving.api_keys import ApiKeyStore

    validate_state_directory(state_directory, PeerRole.OPERATOR)
    return ApiKeyStore(state_directory)
