"""Stores agents' notifications in the history, from which `serve` sends them to its receivers."""

import json
import uuid
from collections.abc import Callable
from typing import Literal

from pydantic import BaseModel, ValidationError

from fognode.notifications.debouncer import NotificationEvent
from fognode.notifications.messages import escape_summary
from fognode.wire.errors import PlantError
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.history.writer import HistoryWriter
from orchestrator.serving.plant_config import PlantConfig

MAX_BODY_BYTES = 256 << 10


class _AlarmReference(BaseModel):
    id: str


class _AlarmNotification(BaseModel):
    """The fields that `serve` relies on."""

    id: uuid.UUID
    type: Literal["alarm"]
    event: NotificationEvent
    drill: Literal[False]
    subject: str
    episode: str
    summary: str
    alarm: _AlarmReference


class NotificationRelay:
    def __init__(
        self, plant: PlantConfig, history: HistoryWriter, clock: Callable[[], float]
    ) -> None:
        self._receiver_ids, self._history, self._clock = plant.receiver_ids, history, clock
        self._assignment_history = history.record_source_assignments(
            {name: each.source_agent for name, each in plant.machines.items() if each.source_agent}
        )

    async def relay_notification(self, node: str, request: pb.RelayRequest) -> pb.RelayResponse:
        """Commit the notification for each selected receiver, or raise `PlantError`."""
        notification = self._validate_body(node, request.body)
        self._history.commits.check_writable()
        body = json.loads(request.body) | {"text": escape_summary(notification.summary)}
        receivers = [
            name
            for name, receiver_id in self._receiver_ids.items()
            if request.receiver_id in ("", receiver_id)
            and receiver_id not in request.excluded_receiver_ids
        ]
        for receiver in receivers:
            self._history.record_agent_notification(
                body["id"], receiver, json.dumps(body), self._clock()
            )
        await self._history.commits.flush()
        return pb.RelayResponse(receiver_count=len(receivers))

    def _validate_body(self, node: str, body: str) -> _AlarmNotification:
        if len(body) > MAX_BODY_BYTES:
            raise PlantError("bad_notification", f"it is over {MAX_BODY_BYTES:,} bytes")
        try:
            notification = _AlarmNotification.model_validate_json(body)
        except ValidationError as error:
            raise PlantError("bad_notification", f"it is not an alarm's: {error}") from None
        if (notification.subject, node) not in self._assignment_history:
            raise PlantError("bad_notification", f"its machine was never assigned to {node}")
        return notification
