from pathlib import Path
from typing import Annotated, Any

import typer

from fogward.options import build_duration_option
from fogward.remote_options import PlantTarget, add_plant_options


@add_plant_options()
def run_inject(
    kind: Annotated[
        str,
        typer.Argument(
            metavar="KIND",
            description="sensor_failure, noise, shift, singular_pipeline, node_failure "
            "or link_failure.",
        ),
    ],
    plant: PlantTarget,
    lease_s: Annotated[
        float,
        build_duration_option("--for", "Its duration, up to an hour. 0 ends an active hazard."),
    ],
    machine: Annotated[
        str | None,
        typer.Option(metavar="NAME", description="The target of a data or pipeline hazard."),
    ] = None,
    node: Annotated[
        str | None, typer.Option(metavar="NAME", description="The agent that applies the hazard.")
    ] = None,
    level: Annotated[
        int | None,
        typer.Option(
            metavar="N", ge=1, le=2, description="1 or 2. By default, the hazard's lowest."
        ),
    ] = None,
    channels: Annotated[
        list[str] | None,
        typer.Option("--channel", metavar="NAME", description="A sensor to fail. Repeatable."),
    ] = None,
    failure_mode: Annotated[
        str | None,
        typer.Option(
            "--how",
            metavar="HOW",
            description="For a node: kill (the default), freeze, cpu_exhaustion, memory_leak, "
            "throttle or corrupt_output. For a link: cut (the default), congest, latency or loss. "
            "For a pipeline: constant (the default), nan, random or inverted.",
        ),
    ] = None,
    strength: Annotated[
        float | None,
        typer.Option(
            metavar="X",
            description="By --how: busy threads (cpu_exhaustion), MB/s (memory_leak), a slowdown "
            "factor (throttle), seconds (latency), or a share (corrupt_output and loss).",
        ),
    ] = None,
) -> None:
    """Inject one hazard into a running plant, as a drill. The nodes end it when it expires."""
    options: dict[str, Any] = {
        "kind": kind,
        "duration_s": lease_s,
        "machine": machine,
        "node": node,
        "level": level,
        "channels": channels,
        "how": failure_mode,
        "strength": strength,
    }
    if not isinstance(plant, Path):
        print(plant.post_json("drills", **options)["summary"])
        return
    from fognode.wire.state_directory import PeerRole, validate_state_directory
    from fognode.wire.task_client import TaskClient
    from orchestrator.serving.drills import Drill, run_drill

    drill = Drill(**options)
    validate_state_directory(plant, PeerRole.OPERATOR)
    with TaskClient(plant) as client:
        print(run_drill(client, plant, drill))
