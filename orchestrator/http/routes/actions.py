"""The operator's actions. Ids and names are in the body, since they may contain slashes."""

from collections.abc import Callable
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from fognode.wire.limits import MAX_ID_LENGTH
from orchestrator.history import operator_actions as action_history
from orchestrator.history.database import open_directory_history
from orchestrator.http.access import Operator, require_role
from orchestrator.http.concurrency import limit_concurrency
from orchestrator.http.context import Plant, PlantContext
from orchestrator.http.schemas import Limit, Name, RecordId, RequestBody, Timestamp
from orchestrator.monitoring.serializers import JsonObject, serialize_action
from orchestrator.serving import operator_actions as actions
from orchestrator.serving.api_keys import ApiKey, Role

router = APIRouter(tags=["operator actions"])

_SLOW_ACTION_DEPENDENCIES = [require_role(Role.OPERATOR), limit_concurrency("rollout")]


class ActionRequest(RequestBody):
    """Each field is a parameter of the action's function."""

    note: str = Field("", max_length=actions.MAX_NOTE_LENGTH)


class AlarmRequest(ActionRequest):
    alarm_id: RecordId = Field(alias="id")


class ShelveRequest(AlarmRequest):
    duration_s: float = Field(ge=0, le=actions.MAX_SHELVE_S, description="0 ends the shelving.")


class CloseRequest(AlarmRequest):
    is_true_alarm: bool
    label: str = Field("", max_length=MAX_ID_LENGTH, description="A true alarm's class.")
    allow_new_classes: bool = False


class MachineRequest(ActionRequest):
    machine: Name


class ChannelRequest(MachineRequest):
    channel: Name


class PeriodLabelRequest(MachineRequest):
    label: Name
    since: Timestamp = Field(description="Inclusive, by the source's clock.")
    until: Timestamp = Field(description="Exclusive.")
    allow_new_classes: bool = False


@router.get("/actions")
def list_actions(
    plant: Plant, machine: Annotated[Name | None, Query()] = None, limit: Limit = 100
) -> list[JsonObject]:
    """Return who did what and when, newest first."""
    with open_directory_history(plant.state_directory) as database:
        latest_actions = action_history.list_actions(database, machine=machine, limit=limit)
    return list(map(serialize_action, latest_actions))


@router.post("/alarms/acknowledge")
def acknowledge_alarm(body: AlarmRequest, plant: Plant, key: Operator) -> JsonObject:
    """Record that the key's holder is handling an alarm."""
    return _perform_action(actions.acknowledge_alarm, plant, key, body)


@router.post("/alarms/shelve")
def shelve_alarm(body: ShelveRequest, plant: Plant, key: Operator) -> JsonObject:
    """Stop the notifications of an alarm's fault for a time."""
    return _perform_action(actions.shelve_alarm, plant, key, body)


@router.post("/alarms/close")
def close_alarm(body: CloseRequest, plant: Plant, key: Operator) -> JsonObject:
    """Close an alarm as true or false, and label its windows."""
    return _perform_action(actions.close_alarm, plant, key, body)


@router.post("/labels")
def label_period(body: PeriodLabelRequest, plant: Plant, key: Operator) -> JsonObject:
    """Label a period of a machine's stored windows."""
    period = {"since": body.since.timestamp(), "until": body.until.timestamp()}
    return _perform_action(actions.label_period, plant, key, body, **period)


@router.post("/channels/disable")
def disable_channel(body: ChannelRequest, plant: Plant, key: Operator) -> JsonObject:
    """Take a sensor out of service."""
    return _perform_action(actions.disable_channel, plant, key, body)


@router.post("/channels/enable")
def enable_channel(body: ChannelRequest, plant: Plant, key: Operator) -> JsonObject:
    """Return a sensor to service."""
    return _perform_action(actions.enable_channel, plant, key, body)


@router.post("/rollbacks", dependencies=_SLOW_ACTION_DEPENDENCIES)
def roll_back_bundle(body: MachineRequest, plant: Plant, key: Operator) -> JsonObject:
    """Return a machine to the bundle that its latest rollout replaced."""
    return _perform_action(actions.roll_back_bundle, plant, key, body)


@router.post("/reload", dependencies=_SLOW_ACTION_DEPENDENCIES)
def reload_plant(plant: Plant, key: Operator, body: ActionRequest | None = None) -> JsonObject:
    """Apply the plant file that is on the orchestrator. A bad file changes nothing."""
    return _perform_action(actions.reload_plant, plant, key, body or ActionRequest(note=""))


def _perform_action(
    function: Callable[..., action_history.OperatorAction],
    plant: PlantContext,
    key: ApiKey,
    body: ActionRequest,
    **overrides: object,
) -> JsonObject:
    return serialize_action(function(plant.client, key.name, **(body.model_dump() | overrides)))
