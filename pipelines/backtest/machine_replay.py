"""Replays one machine's windows, and matches its alarms with its events."""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipelines.alarms import AlarmRule, get_fault_names
from pipelines.arrays import Bools, Windows
from pipelines.backtest.alarm_replay import ReplayedAlarm, replay_alarms
from pipelines.backtest.events import Event
from pipelines.backtest.timeline import Timeline
from pipelines.bundle import Bundle
from pipelines.data.dataset import Dataset
from pipelines.guard.answer import Answer, Status
from pipelines.guard.batches import merge_batches, predict_batches
from pipelines.guard.guard import Guard

_BATCH_SIZE = 40


@dataclass(frozen=True)
class ReplaySettings:
    alarm_rule: AlarmRule
    lead_time_s: float = 0
    """How long before its start an event may be caught."""
    disabled_channels: Collection[str] = ()


@dataclass(frozen=True)
class EventOutcome:
    event: Event
    window_indices: range
    """The windows that overlap the event or its lead time. It is empty during a gap or a stop."""
    alarm: ReplayedAlarm | None
    """The alarm that caught the event."""
    delay: float | None
    """From the event's start to the alarm's opening. None unless the event opened the alarm."""


@dataclass(frozen=True)
class MachineReplay:
    machine: str | None
    x: Windows
    timeline: Timeline
    answer: Answer
    is_faulty: Bools
    """Marks the windows that are predicted as a known fault or as `unknown`."""
    is_in_event: Bools
    alarms: list[ReplayedAlarm]
    false_alarms: frozenset[ReplayedAlarm]
    """The alarms that were opened only by windows outside every event."""
    outcomes: list[EventOutcome]

    @cached_property
    def is_flagged(self) -> Bools:
        return np.asarray(self.is_faulty | (self.answer.status == Status.UNTRUSTED))

    @property
    def is_in_alarm(self) -> Bools:
        mask = np.zeros(len(self.x), bool)
        for alarm in self.alarms:
            mask[alarm.opened_index : alarm.closed_index] = True
        return mask


def get_bundle_fault_names(bundle: Bundle) -> tuple[str | None, ...]:
    healthy_class = None if bundle.healthy is None else bundle.classes[bundle.healthy]
    return get_fault_names(bundle.classes, healthy_class)


def find_faulty_windows(bundle: Bundle, answer: Answer) -> Bools:
    """Return a mask of the windows that count towards an alarm."""
    is_fault = np.array([name is not None for name in get_bundle_fault_names(bundle)])
    return np.asarray(is_fault[answer.classes])


def replay_machine(
    guard: Guard, dataset: Dataset, events: Sequence[Event], settings: ReplaySettings
) -> MachineReplay:
    """Replay `dataset`, which holds one machine's windows in time order.

    Those of `events` that belong to another machine, or lie outside the data's period, are ignored.
    """
    bundle, rule = guard.bundle, settings.alarm_rule
    machine = None if dataset.machine is None else str(dataset.machine[0])
    timeline = Timeline.from_dataset(dataset)
    answer = merge_batches(predict_batches(guard, dataset, _BATCH_SIZE, settings.disabled_channels))
    alarms = replay_alarms(answer, get_bundle_fault_names(bundle), bundle.channels, rule)
    is_faulty = find_faulty_windows(bundle, answer)
    events = [
        event
        for event in events
        if event.machine in (None, machine)
        and event.end > timeline.first_times[0]
        and event.start - settings.lead_time_s < timeline.last_times[-1] + timeline.step
    ]
    window_ranges = timeline.find_windows(
        np.array([event.start - settings.lead_time_s for event in events]),
        np.array([event.end for event in events]),
    )
    is_in_event = np.zeros(len(dataset), bool)
    for indices in window_ranges:
        is_in_event[indices.start : indices.stop] = True

    matcher = _AlarmMatcher(alarms, is_faulty, rule.lookback_windows)
    outcomes = []
    for event, indices in zip(events, window_ranges, strict=True):
        alarm, delay = matcher.find_alarm(indices), None
        if alarm and alarm.opened_index >= indices.start:
            opened_at = float(timeline.last_times[alarm.opened_index])
            delay = max(opened_at - event.start, -settings.lead_time_s)
        outcomes.append(EventOutcome(event, indices, alarm, delay))
    is_faulty_in_event = is_faulty & is_in_event
    false_alarms = frozenset(
        alarm
        for alarm, start in zip(alarms, matcher.start_indices, strict=True)
        if not is_faulty_in_event[start : alarm.opened_index + 1].any()
    )
    return MachineReplay(
        machine, dataset.x, timeline, answer, is_faulty, is_in_event, alarms, false_alarms, outcomes
    )


class _AlarmMatcher:
    """Finds the alarm that an event's faulty windows opened or, failing that, kept open."""

    def __init__(
        self, alarms: Sequence[ReplayedAlarm], is_faulty: Bools, lookback_windows: int
    ) -> None:
        self._alarms, self._is_faulty = alarms, is_faulty
        self._end_indices = [alarm.closed_index or len(is_faulty) for alarm in alarms]
        self.start_indices = [
            max(alarm.opened_index + 1 - lookback_windows, previous_end)
            for alarm, previous_end in zip(alarms, [0, *self._end_indices], strict=False)
        ]
        """For each alarm, the first window that the rule had in view when it opened."""

    def find_alarm(self, windows: range) -> ReplayedAlarm | None:
        earlier_alarm = None
        for index in range(bisect_left(self._end_indices, windows.start), len(self._alarms)):
            start, end = self.start_indices[index], self._end_indices[index]
            if start >= windows.stop:
                break
            if self._is_faulty[max(start, windows.start) : min(end, windows.stop)].any():
                if self._alarms[index].opened_index >= windows.start:
                    return self._alarms[index]
                earlier_alarm = self._alarms[index]
        return earlier_alarm
