"""Builds the document of `fogward status` for an agent, from its state directory alone."""

import contextlib
import time
from pathlib import Path

from google.protobuf.message import DecodeError

from fognode.agent_status import read_agent_status
from fognode.notifications.messages import serialize_alarm
from fognode.notifications.outbox import read_backlogs
from fognode.sources.alarm_tracker import get_open_alarm, read_alarm_revisions
from fognode.sources.source_manager import read_stored_assignment
from fognode.sources.spool import Spool, get_spool_path
from fognode.wire.state_directory import get_address_path
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.monitoring.serializers import JsonObject
from orchestrator.monitoring.status_json import serialize_backlogs, serialize_source
from pipelines.errors import InputError
from pipelines.formatting import format_iso_timestamp


def build_agent_status(state_directory: Path) -> JsonObject:
    """Return the document. The alarms come from the spools, so the agent need not be running."""
    process_state, status = read_agent_status(state_directory)
    assignment = pb.Assignment()
    with contextlib.suppress(FileNotFoundError, DecodeError):  # The agent then runs no source.
        assignment = read_stored_assignment(state_directory)
    machines, alarms = [], []
    for source_assignment in sorted(assignment.source_assignments, key=lambda each: each.machine):
        name, spool_error = source_assignment.machine, ""
        if (spool_path := get_spool_path(state_directory, name)).exists():
            try:
                with contextlib.closing(Spool(spool_path)) as spool:
                    if alarm := get_open_alarm(read_alarm_revisions(spool)):
                        alarms.append(serialize_alarm(alarm))
            except InputError as error:
                spool_error = str(error)
        sources = [source for source in status.sources if source.machine == name]
        if spool_error and not sources:
            sources.append(pb.SourceStatus(error=spool_error))
        machines.append(
            {
                "name": name,
                "bundle": source_assignment.bundle,
                "sources": [serialize_source(source) for source in sources],
            }
        )
    link_state = "up" if status.connected else "down"
    address_path = get_address_path(state_directory)
    return {
        "at": format_iso_timestamp(time.time()),
        "agent": process_state,
        "gateway": link_state if process_state == "running" else "unknown",
        "address": address_path.read_text().strip() if address_path.exists() else None,
        "trouble": status.link_error,
        "machines": machines,
        "alarms": alarms,
        "undelivered_notices": serialize_backlogs(read_backlogs(state_directory)),
    }
