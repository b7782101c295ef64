"""The operator's commands: `fogward alarm`, `channel`, `label`, `rollback` and `reload`."""

import contextlib
import getpass
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fogward.options import JsonOption, UntilOption, build_duration_option, parse_time_range
from fogward.remote_options import PlantTarget, add_plant_options, format_api_time
from pipelines.errors import InputError

if TYPE_CHECKING:
    from orchestrator.history.operator_actions import OperatorAction

alarm_app = typer.Typer(description="Acknowledge, shelve or close an alarm.")
channel_app = typer.Typer(description="Take a sensor out of service, or return it to service.")

AlarmArgument = Annotated[
    str, typer.Argument(metavar="ID", description="The alarm's id, as `fogward status` shows it.")
]
MachineArgument = Annotated[
    str, typer.Argument(metavar="MACHINE", description="The machine's name in the plant file.")
]
ChannelArgument = Annotated[str, typer.Argument(metavar="NAME", description="The channel's name.")]
NoteOption = Annotated[
    str, typer.Option(metavar="TEXT", description="A remark that is recorded with the action.")
]
NewClassOption = Annotated[
    bool,
    typer.Option(
        "--new-class", description="Accept a new class that resembles one of the bundle's."
    ),
]


@alarm_app.command("acknowledge")
@add_plant_options()
def run_acknowledge(
    alarm_id: AlarmArgument,
    plant: PlantTarget,
    note: NoteOption = "",
    as_json: JsonOption = False,
) -> None:
    """Record that you are handling an alarm. It stays open."""
    from orchestrator.serving.operator_actions import acknowledge_alarm

    _perform_action(
        plant, acknowledge_alarm, "alarms/acknowledge", as_json, alarm_id=alarm_id, note=note
    )


@alarm_app.command("shelve")
@add_plant_options()
def run_shelve(
    alarm_id: AlarmArgument,
    plant: PlantTarget,
    duration_s: Annotated[
        float, build_duration_option("--for", "For how long; 0 ends the shelving.")
    ] = 8 * 3600,
    note: NoteOption = "",
    as_json: JsonOption = False,
) -> None:
    """Stop notifying an alarm's fault for a time. A different fault is still notified."""
    from orchestrator.serving.operator_actions import shelve_alarm

    _perform_action(
        plant,
        shelve_alarm,
        "alarms/shelve",
        as_json,
        alarm_id=alarm_id,
        duration_s=duration_s,
        note=note,
    )


@alarm_app.command("close")
@add_plant_options()
def run_close(
    alarm_id: AlarmArgument,
    plant: PlantTarget,
    is_true: Annotated[
        bool, typer.Option("--true", description="The machine had a fault.")
    ] = False,
    is_false: Annotated[
        bool, typer.Option("--false", description="The machine and its sensors were healthy.")
    ] = False,
    label: Annotated[
        str,
        typer.Option(
            metavar="CLASS", description="With --true: the fault. By default, the alarm's."
        ),
    ] = "",
    allow_new_classes: NewClassOption = False,
    note: NoteOption = "",
    as_json: JsonOption = False,
) -> None:
    """Close an alarm as true or false, and label its windows. It may have closed by itself."""
    from orchestrator.serving.operator_actions import close_alarm

    if is_true == is_false:
        raise InputError("give either --true or --false: that decides how its windows are labelled")
    _perform_action(
        plant,
        close_alarm,
        "alarms/close",
        as_json,
        alarm_id=alarm_id,
        is_true_alarm=is_true,
        label=label,
        note=note,
        allow_new_classes=allow_new_classes,
    )


@channel_app.command("disable")
@add_plant_options()
def run_disable(
    machine: MachineArgument,
    channel: ChannelArgument,
    plant: PlantTarget,
    note: NoteOption = "",
    as_json: JsonOption = False,
) -> None:
    """Take a sensor out of service. It then affects no prediction, alarm or incident."""
    from orchestrator.serving.operator_actions import disable_channel

    _perform_action(
        plant,
        disable_channel,
        "channels/disable",
        as_json,
        machine=machine,
        channel=channel,
        note=note,
    )


@channel_app.command("enable")
@add_plant_options()
def run_enable(
    machine: MachineArgument,
    channel: ChannelArgument,
    plant: PlantTarget,
    note: NoteOption = "",
    as_json: JsonOption = False,
) -> None:
    """Return a disabled sensor to service."""
    from orchestrator.serving.operator_actions import enable_channel

    _perform_action(
        plant,
        enable_channel,
        "channels/enable",
        as_json,
        machine=machine,
        channel=channel,
        note=note,
    )


@add_plant_options()
def run_label(
    machine: MachineArgument,
    label: Annotated[
        str, typer.Argument(metavar="CLASS", description="The machine's true class in the period.")
    ],
    plant: PlantTarget,
    since: Annotated[
        str,
        typer.Option(
            metavar="TIME",
            description="The start, by the source's clock: an ISO 8601 time, or an age such as 2h.",
        ),
    ],
    until: UntilOption = None,
    allow_new_classes: NewClassOption = False,
    note: NoteOption = "",
    as_json: JsonOption = False,
) -> None:
    """Label a period of a machine's stored windows, for `train` and `rebaseline`."""
    from orchestrator.serving.operator_actions import label_period

    start, stop = parse_time_range(since, until)
    stop = time.time() if until is None else stop
    _perform_action(
        plant,
        label_period,
        "labels",
        as_json,
        machine=machine,
        label=label,
        since=start,
        until=stop,
        note=note,
        allow_new_classes=allow_new_classes,
    )


@add_plant_options()
def run_rollback(
    machine: MachineArgument,
    plant: PlantTarget,
    note: NoteOption = "",
    as_json: JsonOption = False,
) -> None:
    """Return a machine to the bundle that its latest rollout replaced."""
    from orchestrator.serving.operator_actions import roll_back_bundle

    _perform_action(plant, roll_back_bundle, "rollbacks", as_json, machine=machine, note=note)


@add_plant_options()
def run_reload(plant: PlantTarget, note: NoteOption = "", as_json: JsonOption = False) -> None:
    """Add, change and remove machines and sources to match the plant file, with no restart."""
    from orchestrator.serving.operator_actions import reload_plant

    _perform_action(plant, reload_plant, "reload", as_json, note=note)


def _perform_action(
    plant: PlantTarget,
    function: Callable[..., OperatorAction],
    route: str,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Call `function` with `arguments`, either here or through the API's `route`."""
    from fognode.wire.state_directory import PeerRole, validate_state_directory
    from fognode.wire.task_client import TaskClient
    from orchestrator.monitoring.formatting import escape_unprintable
    from orchestrator.monitoring.serializers import serialize_action

    if isinstance(plant, Path):
        validate_state_directory(plant, PeerRole.OPERATOR)
        with TaskClient(plant) as client:
            document = serialize_action(function(client, _get_user_name(), **arguments))
    else:
        if "alarm_id" in arguments:
            arguments["id"] = arguments.pop("alarm_id")
        for name in arguments.keys() & {"since", "until"}:
            arguments[name] = format_api_time(arguments[name])
        document = plant.post_json(route, **arguments)
    print(json.dumps(document) if as_json else escape_unprintable(document["summary"]))


def _get_user_name() -> str:
    """Return the name of the user who runs the command, also under `sudo`."""
    with contextlib.suppress(OSError):  # A container's user may have no name.
        return os.environ.get("SUDO_USER") or getpass.getuser()
    return f"uid {os.getuid()}"
