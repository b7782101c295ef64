"""Raises the alarms of a machine whose sources run on this agent.

The alarm state is committed to the machine's spool with the results that changed it, and is
published only afterwards. So a crash neither loses nor repeats an alarm.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from pydantic import TypeAdapter

from fognode.machine_alarms import ALARM_ADAPTER, MachineAlarms
from fognode.sources.spool import Spool
from fognode.wire.v1 import fogward_pb2 as pb
from pipelines.alarms import Alarm, AlarmRule, DetectorState, describe_alarm

log = logging.getLogger(__name__)

MAX_STORED_ALARMS = 100
_ALARMS_KEY, _DETECTOR_KEY = "alarm/revisions", "alarm/detector"

type AlarmRevisions = tuple[tuple[int, Alarm], ...]
"""The latest revision number and state of each recent alarm, oldest first."""

_REVISIONS_ADAPTER: TypeAdapter[AlarmRevisions] = TypeAdapter(AlarmRevisions)
_DETECTOR_ADAPTER = TypeAdapter(DetectorState)


@dataclass(frozen=True)
class AlarmLog:
    """One machine's committed alarms."""

    spool_id: str
    """Revision numbers are comparable only within one spool."""
    restored_revision: int
    """The last revision from before the agent started."""
    revisions: AlarmRevisions


class AlarmFeed:
    """Passes alarms from the ingest threads to the notifier. Values are replaced, not mutated."""

    def __init__(self, has_receivers: bool = False, clock: Callable[[], float] = time.time) -> None:
        self.has_receivers, self.clock = has_receivers, clock
        self.assignments: dict[str, pb.SourceAssignment] | None = None
        """By machine. None until the stored assignment is applied."""
        self.logs: dict[str, AlarmLog] = {}


def decode_alarm_rule(assignment: pb.SourceAssignment) -> AlarmRule:
    """Return the rule, or the default one for an assignment from version 0.1.0."""
    if not assignment.HasField("alarm_rule"):
        return AlarmRule()
    rule = assignment.alarm_rule
    return AlarmRule(rule.min_faulty_windows, rule.lookback_windows, rule.clear_after_windows)


def read_alarm_revisions(spool: Spool) -> AlarmRevisions:
    return _REVISIONS_ADAPTER.validate_json(spool.get_offset(_ALARMS_KEY) or "[]")


def get_open_alarm(revisions: AlarmRevisions) -> Alarm | None:
    return next((alarm for _, alarm in revisions[-1:] if alarm.closed_at is None), None)


class AlarmTracker:
    """Used by the machine's ingest thread, which must call `restore_state` first."""

    def __init__(self, machine: str, feed: AlarmFeed) -> None:
        self._machine, self._feed = machine, feed

    def restore_state(self, spool: Spool) -> None:
        self._revisions = read_alarm_revisions(spool)
        self._committed_log = AlarmLog(spool.spool_id, self._get_last_revision(), self._revisions)
        if (previous := self._feed.logs.get(self._machine)) and previous.spool_id == spool.spool_id:
            self._committed_log = replace(previous, revisions=self._revisions)
        self._feed.logs[self._machine] = self._committed_log
        stored_state = spool.get_offset(_DETECTOR_KEY)
        self._detector_state = _DETECTOR_ADAPTER.validate_json(stored_state or "{}")
        self._rule: AlarmRule | None = None

    def observe_result(
        self,
        agent_result: pb.AgentResult,
        rule: AlarmRule,
        healthy_class: str | None,
        closed_alarm_id: str = "",
    ) -> dict[str, bytes]:
        """Add the machine's alarms to `agent_result`, and return the offsets to commit with it.

        The alarm `closed_alarm_id`, which an operator has closed, is closed first.
        """
        if rule != self._rule:
            self._rule = rule
            open_alarms = filter(None, [get_open_alarm(self._revisions)])
            self._alarms = MachineAlarms(self._machine, rule, open_alarms)
            self._alarms.real_detector.restore_state(self._detector_state)
        detector, previous_revisions = self._alarms.real_detector, self._revisions
        now, changes = self._feed.clock(), []
        if detector.alarm and detector.alarm.id == closed_alarm_id:
            changes = detector.close_alarm(now)
        changes += self._alarms.observe_result(agent_result.result, healthy_class, now)
        closed_alarms = [alarm for alarm in changes if alarm.closed_at and not alarm.drill]
        agent_result.alarms.SetInParent()
        for alarm in filter(None, [*closed_alarms, detector.alarm]):
            alarm_json = ALARM_ADAPTER.dump_json(self._add_revision(alarm)).decode()
            agent_result.alarms.alarms.append(alarm_json)
        offsets = {}
        if self._revisions is not previous_revisions:
            offsets[_ALARMS_KEY] = _REVISIONS_ADAPTER.dump_json(self._revisions)
        if (detector_state := detector.get_state()) != self._detector_state:
            self._detector_state = detector_state
            offsets[_DETECTOR_KEY] = _DETECTOR_ADAPTER.dump_json(detector_state)
        return offsets

    def publish_alarms(self) -> None:
        """Log the changes, and pass them to the notifier. Call this after each commit."""
        published = self._committed_log.revisions
        if self._revisions is published:
            return
        last_revision = published[-1][0] if published else 0
        for alarm in (alarm for revision, alarm in self._revisions if revision > last_revision):
            is_open = alarm.closed_at is None
            log.log(
                logging.WARNING if is_open else logging.INFO,
                "alarm open" if is_open else "alarm closed",
                extra={"id": alarm.id, "subject": alarm.machine, "summary": describe_alarm(alarm)},
            )
        self._committed_log = replace(self._committed_log, revisions=self._revisions)
        self._feed.logs[self._machine] = self._committed_log

    def _add_revision(self, alarm: Alarm) -> Alarm:
        """Store `alarm` if it has changed, and return it with `notified_by_agent` set.

        An alarm that the orchestrator may have notified stays with it, so it is not sent twice.
        """
        stored = get_open_alarm(self._revisions)
        previous = stored if stored and stored.id == alarm.id else None
        notifies = self._feed.has_receivers and (previous is None or previous.notified_by_agent)
        alarm = replace(alarm, notified_by_agent=notifies)
        if alarm != previous:
            earlier = self._revisions[:-1] if previous else self._revisions[1 - MAX_STORED_ALARMS :]
            self._revisions = (*earlier, (self._get_last_revision() + 1, alarm))
        return alarm

    def _get_last_revision(self) -> int:
        return self._revisions[-1][0] if self._revisions else 0
