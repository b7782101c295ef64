"""`fogward agent` and `fogward join`. They require only the base install."""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from fognode.wire.proxy import PROXY_VARIABLE
from fognode.wire.state_directory import (
    PeerRole,
    acquire_process_lock,
    create_state_directory,
    validate_state_directory,
)
from fogward.options import TetherOption, build_state_option


def run_agent(
    state_directory: Annotated[
        Path, build_state_option("The directory for this node's key and bundles.")
    ],
    token: Annotated[
        str | None,
        typer.Option(
            "--join",
            metavar="TOKEN",
            envvar="FOGWARD_JOIN",
            description="A token from `fogward token`. Required only on the first start.",
        ),
    ] = None,
    config_path: Annotated[
        Path | None,
        typer.Option(
            "--config",
            metavar="AGENT.yaml",
            envvar="FOGWARD_AGENT_CONFIG",
            exists=True,
            dir_okay=False,
            description="A file with a `notify` section: the receivers of this agent's alarms.",
        ),
    ] = None,
    proxy_url: Annotated[
        str | None,
        typer.Option(
            "--proxy",
            metavar="URL",
            envvar=PROXY_VARIABLE,
            description="Reach the gateway through this HTTP proxy: http://HOST:PORT.",
        ),
    ] = None,
    enrolment_address: Annotated[
        str | None,
        typer.Option(
            "--kubernetes",
            metavar="HOST:PORT",
            description="Enrol at this address with the pod's service-account token.",
        ),
    ] = None,
    credentials_directory: Annotated[
        Path,
        typer.Option(
            "--kubernetes-credentials",
            metavar="DIR",
            description="The directory that holds that `token` and the plant's `authority.pem`.",
        ),
    ] = Path("/run/secrets/fogward"),
    allow_chaos: Annotated[
        bool, typer.Option("--allow-chaos", description="Accept injected hazards.")
    ] = False,
    tether: TetherOption = False,
) -> None:
    """Run a fog node."""
    from fognode.malloc_tuning import limit_malloc_arenas
    from fognode.parent_watchdog import exit_when_stdin_closes
    from fognode.wire.identity import PeerIdentity

    limit_malloc_arenas()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Idle OpenBLAS threads busy-wait.
    # PID 1 in a container has no default handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    if config_path:  # Report an invalid file here, before the token is used.
        from fognode.agent_settings import read_notification_settings

        read_notification_settings(config_path)
    if proxy_url:  # Child processes inherit it.
        os.environ[PROXY_VARIABLE] = proxy_url
    if token and enrolment_address:
        raise typer.BadParameter("use --join or --kubernetes, not both")
    if token:
        from fognode.wire.enrolment import join_plant

        join_plant(token, state_directory, PeerRole.AGENT)
    elif enrolment_address:
        from fognode.wire.kubernetes_enrolment import enrol_pod

        create_state_directory(state_directory, PeerRole.AGENT)
        with acquire_process_lock(state_directory, "agent"):
            enrol_pod(enrolment_address, credentials_directory, state_directory)
    validate_state_directory(state_directory, PeerRole.AGENT)
    PeerIdentity.load(state_directory)  # Report a missing key here, not in a child process.
    if tether:
        exit_when_stdin_closes()
    with acquire_process_lock(state_directory, "agent"):
        if allow_chaos:
            from fognode.hazards.supervisor import supervise_agent

            raise typer.Exit(supervise_agent(state_directory, config_path))

        from fognode.agent import Agent

        raise typer.Exit(Agent(state_directory, config_path).run_connection_loop())


def run_join(
    state_directory: Annotated[Path, build_state_option("The directory for this client's key.")],
    token: Annotated[
        str | None,
        typer.Argument(
            metavar="TOKEN",
            envvar="FOGWARD_JOIN",
            description="A token from `fogward token --role client`.",
        ),
    ] = None,
) -> None:
    """Enrol a client with a token. Without a token, renew its certificate if renewal is due."""
    from fognode.wire import enrolment
    from fognode.wire.gateway_connection import GatewayConnection

    if token:
        enrolment.join_plant(token, state_directory, PeerRole.CLIENT)
    connection = GatewayConnection(state_directory)
    with connection.open_channel() as channel:
        connection.perform_handshake(channel)
    print(f"{state_directory} has joined the plant at {connection.address}.")
