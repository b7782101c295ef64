import signal
from pathlib import Path
from typing import Annotated

import typer

from fogward.options import PlantFileArgument, TetherOption


def run_serve(
    plant_path: PlantFileArgument,
    ray_address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            description="Join this Ray cluster. This host must be one of its nodes.",
        ),
    ] = None,
    tether: TetherOption = False,
    base_directory: Annotated[
        Path | None,
        typer.Option(
            hidden=True, description="The base directory of relative paths and policy modules."
        ),
    ] = None,
) -> None:
    """Run a plant's orchestrator until it receives SIGINT or SIGTERM. SIGHUP reloads it."""
    # Ray's processes inherit the ignored SIGHUP, so they survive a closed terminal.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)

    import logging

    from fognode.logging_config import configure_logging
    from fognode.parent_watchdog import exit_when_stdin_closes
    from fognode.yaml_loader import read_settings_file
    from orchestrator.serving.plant_schema import PlantSettings

    base_directory = base_directory.resolve() if base_directory else plant_path.resolve().parent
    settings = read_settings_file(plant_path, PlantSettings, base_directory)

    from orchestrator.serving.ray_runtime import wait_for_ray_node_failure
    from orchestrator.serving.server import run_server

    if tether:
        exit_when_stdin_closes()
    configure_logging(logging.StreamHandler())
    with run_server(plant_path.absolute(), settings, base_directory, ray_address) as address:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Replaces Ray's handler.
        try:
            print(f"ready on {address}", flush=True)
            wait_for_ray_node_failure()
            logging.getLogger(__name__).critical("this host's Ray node has died: restart serve")
            raise typer.Exit(1)
        except KeyboardInterrupt:
            logging.getLogger(__name__).info("stopping")
