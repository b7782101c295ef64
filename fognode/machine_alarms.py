"""Derives a machine's real alarms and drill alarms from its results."""

from collections.abc import Iterable

from pydantic import TypeAdapter

from fognode.serde import decode_deviations
from fognode.wire.result import get_real_result, list_window_times
from fognode.wire.v1 import fogward_pb2 as pb
from pipelines.alarms import Alarm, AlarmDetector, AlarmRule, get_fault_names

ALARM_ADAPTER = TypeAdapter(Alarm)


class MachineAlarms:
    """Drills have a separate detector, so that they neither open nor close a real alarm."""

    def __init__(self, machine: str, rule: AlarmRule, open_alarms: Iterable[Alarm] = ()) -> None:
        """`open_alarms` are restored if they belong to `machine`."""
        restored = {alarm.drill: alarm for alarm in open_alarms if alarm.machine == machine}
        self.real_detector = AlarmDetector(machine, rule, False, restored.get(False))
        self.drill_detector = AlarmDetector(machine, rule, True, restored.get(True))

    def observe_result(
        self, result: pb.Result, healthy_class: str | None, now: float, *, detects_real: bool = True
    ) -> list[Alarm]:
        """Return the alarms that `result` opened, changed or closed.

        `detects_real` is False for a result whose real alarms its agent has already raised.
        """
        if not result.HasField("prediction"):
            return []
        if result.drill:
            alarms = _observe_prediction(self.drill_detector, result, healthy_class, now)
        else:
            alarms = self.drill_detector.close_alarm(now) if self.drill_detector.alarm else []
        if detects_real and (real_result := get_real_result(result)) is not None:
            alarms += _observe_prediction(self.real_detector, real_result, healthy_class, now)
        return alarms


def _observe_prediction(
    detector: AlarmDetector, result: pb.Result, healthy_class: str | None, now: float
) -> list[Alarm]:
    prediction = result.prediction
    fault_names = get_fault_names(tuple(result.class_names[:]), healthy_class)
    faults = [fault_names[index] for index in memoryview(prediction.classes).cast("h")]
    if not (any(faults) or detector.alarm):
        return detector.observe_windows(faults, prediction.status, result.task_id, now)
    statuses = prediction.status
    sensors = detector.alarm.sensors if detector.alarm else ()
    if sensors and sensors[0].channel in prediction.out_of_service_channels:
        # Without a channel that a known fault needs, no window is trusted. The alarm that this
        # very channel raised must close regardless.
        statuses = bytes(
            pb.REPAIRED if status == pb.UNTRUSTED and fault is None else status
            for status, fault in zip(statuses, faults, strict=True)
        )
    return detector.observe_windows(
        faults,
        statuses,
        result.task_id,
        now,
        decode_deviations(prediction),
        prediction.deviation_channels[:],
        list_window_times(result),
    )
