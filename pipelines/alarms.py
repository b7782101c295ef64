"""Debounces a machine's predictions into alarms, so that one faulty window raises none."""

import functools
import itertools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from pipelines.guard.answer import TOP_CHANNEL_COUNT, Deviations, Statistic, Status

_SUBSTITUTED_STATUS, _UNTRUSTED_STATUS = Status.SUBSTITUTED.value, Status.UNTRUSTED.value
_SENSOR_UPDATE_FACTOR = 2.0
"""An open alarm's sensor is replaced by a score this many times as high, which bounds updates."""
_SENSOR_UPDATE_INTERVAL_S = 0.1
"""Bounds the time that an open alarm's sensors cost at a high task rate."""
_STATISTIC_VERBS = {
    str(Statistic.MEAN): "is",
    str(Statistic.SD): "has a standard deviation of",
    str(Statistic.STUCK): "is stuck or repeating at",
}


@dataclass(frozen=True, slots=True)
class AlarmRule:
    min_faulty_windows: int = 5
    lookback_windows: int = 10
    """An alarm opens when `min_faulty_windows` of this many latest windows are not healthy."""
    clear_after_windows: int = 30
    """The number of trusted healthy windows since the last faulty one that closes an alarm."""


@dataclass(frozen=True, slots=True)
class SensorDeviation:
    """One channel's deviation in one window. The values are in the channel's own unit."""

    channel: str
    score: float
    """1.0 is the threshold."""
    statistic: str
    """What `observed` and `expected` measure: "mean", "sd", or "stuck" for a stuck mean."""
    observed: float | None
    expected: float | None
    """What healthy data would give. Like `observed`, it is None if it is not a finite number."""

    def __str__(self) -> str:
        if self.observed is None:
            return self.channel
        verb = _STATISTIC_VERBS[self.statistic]
        if self.expected is None:
            return f"{self.channel} {verb} {self.observed:.6g}"
        if self.statistic == str(Statistic.SD) and math.isclose(
            self.observed, self.expected, rel_tol=0.2
        ):
            return f"{self.channel} has an unusual waveform, at its usual amplitude"
        observed, expected = _format_distinctly(self.observed, self.expected)
        return f"{self.channel} {verb} {observed} (expected {expected})"


@dataclass(frozen=True, slots=True)
class Alarm:
    machine: str
    opened_at: float
    task_id: str
    """The task that opened the alarm."""
    faults: tuple[str, ...]
    """Each class that has dominated while the alarm was open, in order. May include "unknown"."""
    trusted: bool
    """False while too few of the faulty windows are trusted: the cause may be a sensor."""
    drill: bool = False
    closed_at: float | None = None
    sensors: tuple[SensorDeviation, ...] = ()
    """The most deviant channels of the faulty windows, worst first. Empty if the guard was off."""
    observed_at: float | None = None
    """The Unix time of the window that opened the alarm, by its source's clock, if it has one."""
    observed_until: float | None = None
    """The same for the last window of the task that closed the alarm."""
    node: str = ""
    """The agent that raised it from its own source. Empty if the gateway tracks it."""
    notified_by_agent: bool = False
    """Whether that agent sends its notifications, so that the orchestrator must not."""

    @property
    def id(self) -> str:
        return f"{self.machine}/{'drill-alarm' if self.drill else 'alarm'}/{self.opened_at:.3f}"


@dataclass(frozen=True, slots=True)
class DetectorState:
    """An `AlarmDetector`'s progress towards opening or closing an alarm."""

    recent_windows: tuple[tuple[str, bool] | None, ...] = ()
    """Each window's fault and whether it is trusted, or None if it is healthy."""
    healthy_streak: int = 0


class _FaultyWindow(NamedTuple):
    fault: str
    trusted: bool
    deviations: Deviations | None
    """Those of the window's whole task, in which it has the index `window_index`."""
    channel_names: Sequence[str]
    window_index: int


class AlarmDetector:
    """Tracks one machine's latest windows and its open alarm."""

    def __init__(self, machine: str, rule: AlarmRule, injected: bool, alarm: Alarm | None) -> None:
        self.alarm = alarm
        self._machine, self._rule, self._injected = machine, rule, injected
        self._recent_windows: deque[_FaultyWindow | None] = deque(maxlen=rule.lookback_windows)
        self._healthy_streak = self._faults_since_sensor_update = 0
        self._last_opened_at = self._sensors_updated_at = -math.inf

    def observe_windows(
        self,
        faults: Sequence[str | None],
        statuses: bytes,
        task_id: str,
        now: float,
        deviations: Deviations | None = None,
        channel_names: Sequence[str] = (),
        observed_at: Sequence[float] = (),
    ) -> list[Alarm]:
        """Process one task's windows, and return the alarm if it opened, changed or closed.

        `faults` has a class name per window, or None if it is healthy (see `get_fault_names`).
        `statuses` has a `Status` byte per window. `deviations` refers to `channel_names` by index.
        `observed_at` has each window's source time (0 if unknown), or is empty.

        The task that opens or changes an alarm never closes it, so one task cannot make it flap.
        """
        previous_alarm, rule, recent = self.alarm, self._rule, self._recent_windows
        for index, (fault, status) in enumerate(zip(faults, statuses, strict=True)):
            if status == _SUBSTITUTED_STATUS:  # Predicted from another machine's data.
                continue
            trusted = status != _UNTRUSTED_STATUS
            if fault is None:
                recent.append(None)
                self._healthy_streak += trusted
                continue
            recent.append(_FaultyWindow(fault, trusted, deviations, channel_names, index))
            self._healthy_streak = 0
            self._faults_since_sensor_update += 1
            alarm = self.alarm
            changes_alarm = not alarm or fault not in alarm.faults or trusted > alarm.trusted
            if changes_alarm and len(recent) - recent.count(None) >= rule.min_faulty_windows:
                self._open_or_update_alarm(task_id, now, _get_time(observed_at, index))
        if (
            self.alarm
            and self.alarm is previous_alarm
            and self._healthy_streak >= rule.clear_after_windows
        ):
            return self.close_alarm(now, _get_time(observed_at, -1))
        if (
            self.alarm
            and self._faults_since_sensor_update >= rule.min_faulty_windows
            and abs(now - self._sensors_updated_at) >= _SENSOR_UPDATE_INTERVAL_S
        ):
            self._sensors_updated_at = now
            self._update_sensors(self.alarm)
        return [self.alarm] if self.alarm and self.alarm is not previous_alarm else []

    def get_state(self) -> DetectorState:
        """Return the state, which is constant while the machine stays healthy with no alarm."""
        windows = itertools.dropwhile(lambda window: window is None, self._recent_windows)
        return DetectorState(
            tuple(window and (window.fault, window.trusted) for window in windows),
            self._healthy_streak if self.alarm else 0,
        )

    def restore_state(self, state: DetectorState) -> None:
        self._healthy_streak = state.healthy_streak
        self._recent_windows.extend(
            window and _FaultyWindow(*window, None, (), 0) for window in state.recent_windows
        )

    def close_alarm(self, now: float, observed_at: float | None = None) -> list[Alarm]:
        alarm, self.alarm = self.alarm, None
        self._recent_windows.clear()
        if alarm is None:
            return []
        return [replace(alarm, closed_at=max(now, alarm.opened_at), observed_until=observed_at)]

    def _open_or_update_alarm(self, task_id: str, now: float, observed_at: float | None) -> None:
        faulty_windows = [window for window in self._recent_windows if window]
        ((fault, fault_count),) = Counter(window.fault for window in faulty_windows).most_common(1)
        trusted = sum(window.trusted for window in faulty_windows) >= self._rule.min_faulty_windows
        if not (alarm := self.alarm):
            self._last_opened_at = opened_at = get_next_unique_timestamp(self._last_opened_at, now)
            self.alarm = Alarm(
                self._machine,
                opened_at,
                task_id,
                (fault,),
                trusted,
                self._injected,
                observed_at=observed_at,
            )
            self._update_sensors(self.alarm)
            return
        new_faults = (
            (fault,)
            if fault_count >= self._rule.min_faulty_windows and fault not in alarm.faults
            else ()
        )
        if new_faults or trusted > alarm.trusted:
            faults = alarm.faults + new_faults
            self.alarm = replace(alarm, faults=faults, trusted=trusted or alarm.trusted)

    def _update_sensors(self, alarm: Alarm) -> None:
        """Add the recent windows' deviant channels to `alarm`, and replace those that worsened."""
        faulty_windows = [window for window in self._recent_windows if window]
        if len(faulty_windows) < self._rule.min_faulty_windows:
            return
        self._faults_since_sensor_update = 0
        sensors = {sensor.channel: sensor for sensor in alarm.sensors}
        for sensor in _find_deviant_sensors(faulty_windows):
            replaced = sensors.get(sensor.channel)
            if replaced is None and len(sensors) >= TOP_CHANNEL_COUNT:
                replaced = min(sensors.values(), key=lambda each: each.score)
            if sensors and sensor.score < 1:
                continue
            if replaced is None:
                sensors[sensor.channel] = sensor
            elif sensor.score >= _SENSOR_UPDATE_FACTOR * replaced.score:
                del sensors[replaced.channel]
                sensors[sensor.channel] = sensor
        ranked = tuple(sorted(sensors.values(), key=lambda each: -each.score))
        if ranked != alarm.sensors:
            self.alarm = replace(alarm, sensors=ranked)


@functools.lru_cache(1024)
def get_fault_names(classes: tuple[str, ...], healthy_class: str | None) -> tuple[str | None, ...]:
    """Return each class's fault name by index, None if healthy, with "unknown" at index -1.

    If `healthy_class` is None, only "unknown" is a fault.
    """
    return (*(None if healthy_class in (None, name) else name for name in classes), "unknown")


def get_next_unique_timestamp(last_opened_at: float, now: float) -> float:
    """Return `now`, or 2 ms after `last_opened_at` if that is later.

    Alarm and incident ids contain this time, and all of an agent's backlog arrives at once.
    """
    return max(now, last_opened_at + 0.002)


def list_window_sensors(
    deviations: Deviations, channel_names: Sequence[str], window_index: int
) -> list[SensorDeviation]:
    """Return the deviations of the window `window_index`, worst first."""
    return [_build_sensor(*row) for row in _list_rows(deviations, channel_names, window_index)]


def describe_alarm(alarm: Alarm) -> str:
    """Return the faults and the sensors of `alarm`, without the name of its machine."""
    faults = (
        "a fault never seen in training" if fault == "unknown" else fault for fault in alarm.faults
    )
    caveat = "" if alarm.trusted else " (from untrusted predictions: a sensor may have failed)"
    sensors = f"; {describe_sensors(alarm.sensors)}" if alarm.sensors else ""
    return ", then ".join(faults) + caveat + sensors


def describe_sensors(sensors: Iterable[SensorDeviation]) -> str:
    return ", ".join(map(str, sensors))


def _get_time(times: Sequence[float], index: int) -> float | None:
    return times[index] if times and 0 < times[index] < math.inf else None


def _find_deviant_sensors(windows: Sequence[_FaultyWindow]) -> list[SensorDeviation]:
    """Return the channels that are listed in at least half of `windows`, worst first.

    Each has the values of its window with the median score, so that a spike does not set them. If
    no channel is listed so often, those that are listed most often are returned.
    """
    rows_by_channel = defaultdict(list)
    for _, _, deviations, channel_names, window_index in windows:
        for row in _list_rows(deviations, channel_names, window_index) if deviations else ():
            rows_by_channel[row[0]].append(row)
    min_count = min(len(windows) / 2, max(map(len, rows_by_channel.values()), default=0))
    sensors = [
        _build_sensor(*sorted(rows)[len(rows) // 2])
        for rows in rows_by_channel.values()
        if len(rows) >= min_count
    ]
    return sorted(sensors, key=lambda sensor: -sensor.score)


def _list_rows(
    deviations: Deviations, channel_names: Sequence[str], window_index: int
) -> list[tuple[str, float, int, float, float]]:
    """Return the name, score, statistic, observed and expected value of each listed channel."""
    columns = (array[window_index].tolist() for array in vars(deviations).values())
    return [
        (channel_names[index], score, statistic, observed, expected)
        for index, score, statistic, observed, expected in zip(*columns, strict=True)
        if index >= 0 and math.isfinite(score)
    ]


def _build_sensor(
    channel: str, score: float, statistic: int, observed: float, expected: float
) -> SensorDeviation:
    values = _round_to_float32_digits(observed), _round_to_float32_digits(expected)
    return SensorDeviation(channel, round(score, 2), str(Statistic(statistic)), *values)


def _round_to_float32_digits(value: float) -> float | None:
    return float(f"{value:.7g}") if math.isfinite(value) else None


def _format_distinctly(observed: float, expected: float) -> tuple[str, str]:
    """Format both with enough significant digits, at least 3, to give their difference two."""
    largest, difference = max(abs(observed), abs(expected)), abs(observed - expected)
    digits = 3
    if difference:
        extra_digits = math.floor(math.log10(largest)) - math.floor(math.log10(difference))
        digits = min(max(digits, 2 + extra_digits), 7)
    return f"{float(f'{observed:.{digits}g}'):.9g}", f"{float(f'{expected:.{digits}g}'):.9g}"
