"""`fogward status`: prints a summary of a plant's or an agent's current state."""

import contextlib
import json
import time
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Annotated, Any

import typer

from fogward.options import JsonOption
from fogward.remote_options import PlantTarget, add_plant_options

WATCH_INTERVAL_S = 1.0
INCONCLUSIVE_EXIT_STATUS = 3


@add_plant_options("The state directory of a plant, an agent or a client.")
def run_status(
    plant: PlantTarget,
    watch: Annotated[
        bool, typer.Option("--watch", description="Refresh every second, until Ctrl-C.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Show a plant's alarms, open incidents, machines, nodes and latest rollouts.

    On an agent's state directory, it shows that agent's link, sources and open alarms.
    If the gateway is down, it shows the last recorded state and exits with status 3.
    With --watch, --json prints one document per line.
    """
    from rich.console import Console
    from rich.live import Live

    from orchestrator.monitoring.status_view import render_status

    console = Console(highlight=False)
    is_interactive = watch and console.is_terminal and not as_json
    live = Live(console=console, screen=True, auto_refresh=False) if is_interactive else None
    with (
        _open_status_reader(plant) as read_status,
        live or contextlib.nullcontext(),
        contextlib.suppress(KeyboardInterrupt),
    ):
        while True:
            document = read_status()
            if as_json:
                print(json.dumps(document), flush=True)
            elif live:
                live.update(render_status(document), refresh=True)
            else:
                console.print(render_status(document), *([""] if watch else []))
            if not watch:
                raise typer.Exit(0 if document["gateway"] == "up" else INCONCLUSIVE_EXIT_STATUS)
            time.sleep(WATCH_INTERVAL_S)


@contextlib.contextmanager
def _open_status_reader(plant: PlantTarget) -> Generator[Callable[[], dict[str, Any]]]:
    if not isinstance(plant, Path):
        yield lambda: plant.get_json("status")
        return
    from fognode.wire.state_directory import PeerRole, validate_state_directory
    from fognode.wire.task_client import TaskClient
    from orchestrator.monitoring.agent_status import build_agent_status
    from orchestrator.monitoring.snapshot import take_snapshot
    from orchestrator.monitoring.status_json import serialize_status

    if validate_state_directory(plant) is PeerRole.AGENT:
        yield lambda: build_agent_status(plant)
    else:
        with TaskClient(plant) as client:
            yield lambda: serialize_status(take_snapshot(plant, client))
