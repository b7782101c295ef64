"""`fogward token`, `revoke` and `drain`: manage a plant's agents and clients."""

from typing import Annotated, Literal

import typer

from fognode.wire.state_directory import PeerRole, get_public_address_path, validate_state_directory
from fogward.options import PlantStateOption, build_duration_option
from pipelines.errors import InputError

_MAX_TOKEN_LIFETIME_S = 31 * 86_400


def create_token(
    state_directory: PlantStateOption,
    name: Annotated[
        str,
        typer.Option(
            "--name",
            metavar="NAME",
            description="The peer's name. It replaces any existing peer with that name.",
        ),
    ],
    role: Annotated[
        Literal["agent", "client"],
        typer.Option(metavar="agent|client", description="The peer's role."),
    ] = "agent",
    lifetime_s: Annotated[
        float,
        build_duration_option("--valid", "The token's lifetime.", max_s=_MAX_TOKEN_LIFETIME_S),
    ] = 3600,
    address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            description="The gateway's address for this peer, if it differs from `advertise`.",
        ),
    ] = None,
) -> None:
    """Print a single-use join token."""
    from orchestrator.serving.addresses import normalize_address
    from orchestrator.serving.peer_registry import PeerRegistry, validate_name

    validate_state_directory(state_directory, PeerRole.OPERATOR)
    if not (address or get_public_address_path(state_directory).exists()):
        raise InputError("the gateway has no recorded address: start `fogward serve` first")
    try:
        validate_name(name)
        address = normalize_address(address or get_public_address_path(state_directory).read_text())
    except ValueError as error:
        raise InputError(f"--name or --address: {error}") from None
    with PeerRegistry(state_directory) as registry:
        print(registry.create_join_token(PeerRole(role), name, address, lifetime_s))


def revoke_peer(
    name: Annotated[
        str, typer.Argument(metavar="NAME", description="The agent's or client's name.")
    ],
    state_directory: PlantStateOption,
) -> None:
    """Revoke the certificate and the tokens of an agent or a client."""
    from orchestrator.serving.peer_registry import PeerRegistry
    from pipelines.data.name_matching import format_list

    validate_state_directory(state_directory, PeerRole.OPERATOR)
    with PeerRegistry(state_directory) as registry:
        if not registry.revoke_peer(name):
            names = registry.list_names(PeerRole.AGENT) | registry.list_names(PeerRole.CLIENT)
            raise InputError(
                f"no agent, client or token is named {name!r}; the plant has "
                f"{format_list(sorted(names)) or 'none'}"
            )
    print(f"{name} is revoked.")


def drain_node(
    node: Annotated[str, typer.Argument(metavar="NODE", description="The agent's name.")],
    state_directory: PlantStateOption,
    undo: Annotated[
        bool, typer.Option("--undo", description="Resume assigning tasks to it.")
    ] = False,
) -> None:
    """Stop assigning tasks to an agent, and wait until it is idle.

    A drained agent can then be stopped without opening an incident.
    """
    from fognode.wire.retry import wait_until
    from fognode.wire.task_client import TaskClient

    with TaskClient(state_directory) as client:

        def is_drained() -> bool:
            nodes = client.get_plant_state().nodes
            return not any(entry.name == node and entry.state == "draining" for entry in nodes)

        client.drain_node(node, undo=undo)
        wait_until(is_drained, f"{node} to finish its tasks")
    print(f"{node} accepts tasks again." if undo else f"{node} is drained.")
