"""Computes a backtest's figures, as the plain values that `--json` prints and the report shows."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from pipelines.arrays import UNKNOWN_CLASS
from pipelines.backtest.backtest import Backtest
from pipelines.backtest.machine_replay import EventOutcome, MachineReplay
from pipelines.backtest.sensitivity import DETECTION_RATE
from pipelines.guard.answer import Status

_WEEK_S = 604_800


@dataclass(frozen=True)
class Totals:
    """The figures of one machine or of all. A healthy window is one outside every event."""

    window_count: int
    healthy_window_count: int
    flagged_window_count: int
    """The healthy windows that are `unknown`, a known fault or `untrusted`."""
    unknown_window_count: int
    untrusted_window_count: int
    alarm_window_count: int
    """The healthy windows during which an alarm was open."""
    healthy_duration_s: float | None
    """Summed over machines. Like every time in seconds, it is None if the data has no dates."""
    alarm_count: int
    false_alarm_count: int
    false_alarms_per_week: float | None
    """Per machine."""
    event_count: int
    """The events that overlap at least one window."""
    events_without_data: int
    events_caught: int
    median_delay_s: float | None
    median_delay_windows: float | None

    @classmethod
    def from_machines(cls, machines: Sequence[MachineReplay]) -> Self:
        is_healthy = ~np.concatenate([each.is_in_event for each in machines])

        def sum_healthy(arrays: Sequence[Any]) -> Any:
            return np.concatenate(arrays)[is_healthy].sum().item()

        has_dates = machines[0].timeline.has_dates
        duration_s = sum_healthy([each.timeline.durations for each in machines]) * has_dates
        false_alarm_count = sum(len(each.false_alarms) for each in machines)
        outcomes = [outcome for each in machines for outcome in each.outcomes]
        delays = [outcome.delay for outcome in outcomes if outcome.delay is not None]
        window_delays = [
            delay for outcome in outcomes if (delay := _count_delay_windows(outcome)) is not None
        ]
        return cls(
            window_count=len(is_healthy),
            healthy_window_count=int(is_healthy.sum()),
            flagged_window_count=sum_healthy([each.is_flagged for each in machines]),
            unknown_window_count=sum_healthy(
                [each.answer.classes == UNKNOWN_CLASS for each in machines]
            ),
            untrusted_window_count=sum_healthy(
                [each.answer.status == Status.UNTRUSTED for each in machines]
            ),
            alarm_window_count=sum_healthy([each.is_in_alarm for each in machines]),
            healthy_duration_s=duration_s if has_dates else None,
            alarm_count=sum(len(each.alarms) for each in machines),
            false_alarm_count=false_alarm_count,
            false_alarms_per_week=false_alarm_count * _WEEK_S / duration_s if duration_s else None,
            event_count=sum(bool(outcome.window_indices) for outcome in outcomes),
            events_without_data=sum(not outcome.window_indices for outcome in outcomes),
            events_caught=sum(outcome.alarm is not None for outcome in outcomes),
            median_delay_s=float(np.median(delays)) if delays and has_dates else None,
            median_delay_windows=float(np.median(window_delays)) if delays else None,
        )


def _count_delay_windows(outcome: EventOutcome) -> int | None:
    """Return the windows from the event's first, or that of its lead time, to the alarm's."""
    if outcome.alarm is None or outcome.delay is None:
        return None
    return outcome.alarm.opened_index - outcome.window_indices.start


def serialize_backtest(backtest: Backtest) -> dict[str, Any]:
    machines, rule = backtest.machines, backtest.settings.alarm_rule
    return {
        "data": backtest.source,
        "has_events": backtest.has_events,
        "alarm_rule": {
            "faulty": rule.min_faulty_windows,
            "of": rule.lookback_windows,
            "clear_after": rule.clear_after_windows,
        },
        "lead_time_s": backtest.settings.lead_time_s,
        **asdict(Totals.from_machines(machines)),
        "training_window_count": sum(int(mask.sum()) for mask in backtest.training_masks),
        "machines": [
            {
                "machine": each.machine,
                "start": each.timeline.serialize_time(each.timeline.first_times[0]),
                "end": each.timeline.serialize_time(each.timeline.last_times[-1]),
                **asdict(Totals.from_machines([each])),
            }
            for each in machines
        ],
        "alarms": [record for each in machines for record in serialize_alarms(each)],
        "events": [record for each in machines for record in serialize_events(each)],
        "detectable_changes": {
            "detection_rate": DETECTION_RATE,
            "window_count": backtest.sensitivity.window_count,
            "channels": [asdict(each) for each in backtest.sensitivity.channels],
        },
    }


def serialize_alarms(replay: MachineReplay) -> list[dict[str, Any]]:
    def serialize_index(index: int | None) -> str | int | None:
        timeline = replay.timeline
        return None if index is None else timeline.serialize_time(timeline.last_times[index])

    return [
        {
            "machine": replay.machine,
            "opened_at": serialize_index(alarm.opened_index),
            "closed_at": serialize_index(alarm.closed_index),
            "is_false": alarm in replay.false_alarms,
            "faults": alarm.faults,
            "trusted": alarm.trusted,
            "sensors": [asdict(sensor) for sensor in alarm.sensors],
        }
        for alarm in replay.alarms
    ]


def serialize_events(replay: MachineReplay) -> list[dict[str, Any]]:
    """An event that lasts beyond the data ends with the data."""
    timeline = replay.timeline
    data_end = float(timeline.last_times[-1]) + timeline.step
    return [
        {
            "machine": replay.machine,
            "class": outcome.event.name,
            "start": timeline.serialize_time(outcome.event.start),
            "end": timeline.serialize_time(
                max(min(outcome.event.end, data_end), outcome.event.start)
            ),
            "window_count": len(outcome.window_indices),
            "flagged_window_count": int(replay.is_flagged[outcome.window_indices].sum()),
            "caught": outcome.alarm is not None,
            "delay_s": outcome.delay if timeline.has_dates else None,
            "delay_windows": _count_delay_windows(outcome),
        }
        for outcome in replay.outcomes
    ]
