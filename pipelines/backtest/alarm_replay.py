"""Feeds one machine's predictions to the plant's alarm detector, one window per task."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipelines.alarms import Alarm, AlarmDetector, AlarmRule, SensorDeviation
from pipelines.guard.answer import Answer


@dataclass(frozen=True)
class ReplayedAlarm:
    """An alarm, located by indices into its machine's windows."""

    opened_index: int
    closed_index: int | None
    """None if the alarm is open after the last window."""
    faults: tuple[str, ...]
    trusted: bool
    sensors: tuple[SensorDeviation, ...]
    """The sensors that the alarm named when it opened."""


def replay_alarms(
    answer: Answer, fault_names: Sequence[str | None], channels: Sequence[str], rule: AlarmRule
) -> list[ReplayedAlarm]:
    """Return the alarms that `rule` raises, in order. `fault_names` is from `get_fault_names`."""
    detector = AlarmDetector("replay", rule, False, None)
    statuses = answer.status.astype(np.uint8).tobytes()
    first_states: dict[str, Alarm] = {}
    last_states: dict[str, Alarm] = {}
    for index, class_index in enumerate(answer.classes.tolist()):
        fault, window = fault_names[class_index], slice(index, index + 1)
        deviations = answer.deviations[window] if fault and answer.deviations else None
        # The window index serves as the detector's clock.
        for alarm in detector.observe_windows(
            [fault], statuses[window], "", index, deviations, channels
        ):
            first_states.setdefault(alarm.id, alarm)
            last_states[alarm.id] = alarm
    return [
        ReplayedAlarm(
            round(alarm.opened_at),
            None if alarm.closed_at is None else round(alarm.closed_at),
            alarm.faults,
            alarm.trusted,
            first_states[alarm_id].sensors,
        )
        for alarm_id, alarm in last_states.items()
    ]
