"""The actions of an operator, as the CLI, the HTTP API and the console call them.

Each function blocks until the gateway has committed the action to the history, and returns that
record. `client` needs the operator role, and `actor` names who acts. A rejected action raises
`PlantError` and changes nothing.
"""

from fognode.wire.task_client import RPC_TIMEOUT_S, TaskClient
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.history.operator_actions import ACTION_ADAPTER, OperatorAction

MAX_SHELVE_S = 30 * 86_400.0
MAX_NOTE_LENGTH = 1000
_BUNDLE_TIMEOUT_S = 600.0
"""For the actions that may wait for bundles to be archived or loaded."""


def acknowledge_alarm(
    client: TaskClient, actor: str, alarm_id: str, *, note: str = ""
) -> OperatorAction:
    """Record that `actor` is handling the alarm. It stays open, and is notified as before."""
    return _perform_action(
        client, pb.ActionRequest(actor=actor, note=note, acknowledge_alarm_id=alarm_id)
    )


def shelve_alarm(
    client: TaskClient, actor: str, alarm_id: str, duration_s: float, *, note: str = ""
) -> OperatorAction:
    """Stop notifying the alarm's fault on its machine for `duration_s`. 0 ends the shelving."""
    shelve = pb.ActionRequest.Shelve(alarm_id=alarm_id, duration_s=duration_s)
    return _perform_action(client, pb.ActionRequest(actor=actor, note=note, shelve=shelve))


def close_alarm(
    client: TaskClient,
    actor: str,
    alarm_id: str,
    *,
    is_true_alarm: bool,
    label: str = "",
    note: str = "",
    allow_new_classes: bool = False,
) -> OperatorAction:
    """Close the alarm if it is open, record whether it was true, and label its stored windows.

    A false alarm's windows get the healthy class. A true alarm's faulty windows get `label` or,
    if that is empty, the alarm's fault, provided that it has only one and that is a known class.
    """
    close = pb.ActionRequest.Close(alarm_id=alarm_id, is_true_alarm=is_true_alarm, label=label)
    request = pb.ActionRequest(
        actor=actor, note=note, allow_new_classes=allow_new_classes, close=close
    )
    return _perform_action(client, request)


def label_period(
    client: TaskClient,
    actor: str,
    machine: str,
    label: str,
    since: float,
    until: float,
    *,
    note: str = "",
    allow_new_classes: bool = False,
) -> OperatorAction:
    """Label the stored windows from `since` up to `until`, Unix times by the source's clock."""
    period = pb.ActionRequest.Label(machine=machine, label=label, since=since, until=until)
    request = pb.ActionRequest(
        actor=actor, note=note, allow_new_classes=allow_new_classes, label=period
    )
    return _perform_action(client, request)


def disable_channel(
    client: TaskClient, actor: str, machine: str, channel: str, *, note: str = ""
) -> OperatorAction:
    """Take a sensor out of service: it affects no prediction, alarm or incident."""
    target = pb.ActionRequest.Channel(machine=machine, name=channel)
    return _perform_action(client, pb.ActionRequest(actor=actor, note=note, disable_channel=target))


def enable_channel(
    client: TaskClient, actor: str, machine: str, channel: str, *, note: str = ""
) -> OperatorAction:
    """Return a sensor to service."""
    target = pb.ActionRequest.Channel(machine=machine, name=channel)
    return _perform_action(client, pb.ActionRequest(actor=actor, note=note, enable_channel=target))


def roll_back_bundle(
    client: TaskClient, actor: str, machine: str, *, note: str = ""
) -> OperatorAction:
    """Restore the bundle that the machine's latest rollout replaced."""
    request = pb.ActionRequest(actor=actor, note=note, roll_back_machine=machine)
    return _perform_action(client, request, _BUNDLE_TIMEOUT_S)


def reload_plant(client: TaskClient, actor: str, *, note: str = "") -> OperatorAction:
    """Make `serve` read its plant file again, and add, change and remove machines to match."""
    request = pb.ActionRequest(actor=actor, note=note, reload=pb.Empty())
    return _perform_action(client, request, _BUNDLE_TIMEOUT_S)


def _perform_action(
    client: TaskClient, request: pb.ActionRequest, timeout_s: float = RPC_TIMEOUT_S
) -> OperatorAction:
    return ACTION_ADAPTER.validate_json(client.perform_action(request, timeout_s).action)
