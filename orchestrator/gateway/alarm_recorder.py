"""Records the machines' alarms in the history.

An agent raises the real alarms of the sources that it runs, and each of its results carries them.
The gateway raises all others. It also takes over an open alarm that its agent no longer tracks, so
that every alarm can close.
"""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace

from fognode.machine_alarms import ALARM_ADAPTER, MachineAlarms
from fognode.notifications.messages import list_alarm_facts
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.history.operator_actions import find_agent_closure
from orchestrator.history.writer import HistoryWriter
from orchestrator.serving.plant_config import MachineConfig
from pipelines.alarms import Alarm
from pipelines.formatting import format_iso_timestamp

log = logging.getLogger(__name__)

MAX_ALARM_BYTES = 64 << 10


class AlarmRecorder:
    def __init__(
        self, machines: Mapping[str, MachineConfig], history: HistoryWriter, now: float
    ) -> None:
        self._history = history
        self._own_alarms: dict[str, MachineAlarms] = {}
        self._closed_alarms: dict[str, tuple[str, frozenset[str]]] = {}
        """By machine, the id and facts of its agent's latest alarm that an operator closed."""
        self._agent_alarms: dict[str, Alarm] = {}
        """By machine, the open alarm that its agent tracks."""
        self._assign_alarms(machines, history.read_open_alarms(), now)

    def set_machines(self, machines: Mapping[str, MachineConfig], now: float) -> None:
        """Track `machines` from now on, and close the alarms of those that were removed."""
        self._assign_alarms(machines, self._list_open_alarms(), now)

    def find_open_alarm(self, alarm_id: str) -> Alarm | None:
        return next((alarm for alarm in self._list_open_alarms() if alarm.id == alarm_id), None)

    def close_alarm(self, alarm_id: str, now: float) -> None:
        """Close the alarm for an operator, if it is open. A fault that persists opens a new one."""
        if (alarm := self.find_open_alarm(alarm_id)) is None:
            return
        if self._agent_alarms.get(alarm.machine) is alarm:
            del self._agent_alarms[alarm.machine]
            self._closed_alarms[alarm.machine] = alarm.id, list_alarm_facts(alarm)
        else:
            own_alarms = self._own_alarms[alarm.machine]
            detector = own_alarms.drill_detector if alarm.drill else own_alarms.real_detector
            detector.close_alarm(now)
        self._history.record_alarm(replace(alarm, closed_at=max(now, alarm.opened_at)))

    def observe_result(
        self,
        machine: str,
        result: pb.Result,
        healthy_class: str | None,
        now: float,
        agent_alarms: pb.AlarmList | None,
    ) -> None:
        """Record the changes that `result` causes. `agent_alarms` came with it, if it is set."""
        own_alarms, changes = self._own_alarms[machine], []
        reported = None if agent_alarms is None else _parse_alarms(machine, result, agent_alarms)
        if reported is not None:
            changes = self._merge_agent_alarms(machine, reported, now)
        detects_real = reported is None or own_alarms.real_detector.alarm is not None
        changes += own_alarms.observe_result(result, healthy_class, now, detects_real=detects_real)
        for alarm in changes:
            self._history.record_alarm(alarm)

    def _assign_alarms(
        self, machines: Mapping[str, MachineConfig], open_alarms: Iterable[Alarm], now: float
    ) -> None:
        """Give each of `open_alarms` to the agent or the detector that tracks it in `machines`."""
        self._agent_alarms, own_alarms = {}, []
        for alarm in open_alarms:
            if (machine := machines.get(alarm.machine)) is None:  # Removed from the plant file.
                self._history.record_alarm(replace(_take_over(alarm), closed_at=now))
            elif alarm.node and alarm.node == machine.source_agent:
                self._agent_alarms[alarm.machine] = alarm
            else:
                own_alarms.append(_take_over(alarm))
        previous_trackers, self._own_alarms = self._own_alarms, {}
        for name, machine in machines.items():
            if machine.is_shadow:
                continue
            tracker = self._own_alarms[name] = MachineAlarms(name, machine.alarm_rule, own_alarms)
            if previous := previous_trackers.get(name):
                tracker.real_detector.restore_state(previous.real_detector.get_state())
            elif closure := find_agent_closure(self._history.read_connection, name):
                self._closed_alarms[name] = closure.target, frozenset(closure.alarm_facts)

    def _list_open_alarms(self) -> list[Alarm]:
        own_alarms = (
            detector.alarm
            for tracker in self._own_alarms.values()
            for detector in (tracker.real_detector, tracker.drill_detector)
        )
        return [*self._agent_alarms.values(), *filter(None, own_alarms)]

    def _merge_agent_alarms(self, machine: str, reported: list[Alarm], now: float) -> list[Alarm]:
        """Return the alarms that have changed, given those that the agent has `reported`."""
        detector, changes = self._own_alarms[machine].real_detector, []
        tracked = self._agent_alarms.pop(machine, None)
        closed_id, closed_facts = self._closed_alarms.get(machine, ("", frozenset()))
        # The agent reports a closed alarm until it learns of that. A new fault opens it again.
        reported = [
            alarm
            for alarm in reported
            if alarm.id != closed_id or not list_alarm_facts(alarm) <= closed_facts
        ]
        if tracked and all(alarm.id != tracked.id for alarm in reported):
            changes += detector.close_alarm(now)
            detector.alarm = _take_over(tracked)
        for alarm in reported:
            if not tracked or alarm.id != tracked.id:  # It supersedes the gateway's.
                changes += detector.close_alarm(now)
            if alarm != tracked:
                changes.append(alarm)
            if alarm.closed_at is None:
                self._agent_alarms[machine] = alarm
        return changes


def _take_over(alarm: Alarm) -> Alarm:
    return replace(alarm, node="", notified_by_agent=False)


def _parse_alarms(machine: str, result: pb.Result, message: pb.AlarmList) -> list[Alarm] | None:
    """Return the alarms in `message`, or None if one is invalid."""
    try:
        if message.ByteSize() > MAX_ALARM_BYTES:
            raise ValueError(f"it is over {MAX_ALARM_BYTES:,} bytes")
        alarms = [ALARM_ADAPTER.validate_json(text) for text in message.alarms]
        for alarm in alarms:
            times = alarm.opened_at, alarm.opened_at if alarm.closed_at is None else alarm.closed_at
            if alarm.machine != machine or alarm.drill or not all(map(format_iso_timestamp, times)):
                raise ValueError("its machine, drill flag or time is wrong")
    except ValueError as error:
        log.error("ignored an invalid alarm", extra={"node": result.node, "cause": str(error)})
        return None
    return [replace(alarm, node=result.node) for alarm in alarms]
