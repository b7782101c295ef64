import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipelines.alarms import AlarmDetector, AlarmRule, SensorDeviation
from pipelines.guard.answer import Deviations, Status


def observe_task(detector, windows, status=Status.OK):
    """Feed `detector` one task. Each character of `windows` is a fault class, or "." if healthy."""
    faults = [None if window == "." else window for window in windows]
    return detector.observe_windows(faults, bytes([status] * len(faults)), "task", 0)


def create_detector():
    return AlarmDetector("press", AlarmRule(), False, None)


def test_detector_isolated_faulty_windows_open_no_alarm():
    assert observe_task(create_detector(), "a..b..aa......" * 20) == []


@given(st.lists(st.integers(1, 7), min_size=60, max_size=60))
def test_detector_persistent_fault_opens_one_alarm_for_any_batch_sizes(sizes):
    detector, windows, changes = create_detector(), "." * 9 + "a" * 12 + "." * 39, []
    for size in sizes:
        changes += observe_task(detector, windows[:size])
        windows = windows[size:]
    assert [(alarm.faults, alarm.closed_at) for alarm in changes] == [(("a",), None), (("a",), 0)]


def test_detector_burst_within_one_task_leaves_alarm_open():
    (alarm,) = observe_task(create_detector(), "aaaaa" + "." * 100)
    assert alarm.closed_at is None


def test_detector_mixed_fault_classes_open_alarm():
    assert observe_task(create_detector(), "abcab")


def test_detector_new_dominant_fault_updates_alarm():
    detector = create_detector()
    observe_task(detector, "a" * 10)
    assert observe_task(detector, "aabaa") == []
    assert observe_task(detector, "b" * 10)[0].faults == ("a", "b")


def test_detector_untrusted_windows_open_untrusted_alarm_and_never_close_it():
    detector = create_detector()
    assert not observe_task(detector, "aaaaa", Status.UNTRUSTED)[0].trusted
    assert (
        observe_task(detector, "." * 100, Status.UNTRUSTED)
        + observe_task(detector, "." * 100, Status.SUBSTITUTED)
        == []
    )
    assert observe_task(detector, "aaaaa")[0].trusted


def observe_scores(detector, *rows, now=0):
    """Feed `detector` one faulty window for each row of scores of the channels x, y and z."""
    scores = np.array(rows, float)
    channels = np.argsort(-scores, axis=1)
    scores = np.take_along_axis(scores, channels, 1)
    deviations = Deviations(channels, scores, np.zeros_like(channels), 10 * scores, -scores)
    alarms = detector.observe_windows(
        ["a"] * len(rows), bytes(len(rows)), "t", now, deviations, "xyz"
    )
    return [[(sensor.channel, sensor.observed) for sensor in alarm.sensors] for alarm in alarms]


def test_alarm_names_persistently_deviant_sensors_with_their_median_values():
    rows = [[0.5, 3, 2], [90, 4, 2], [0.5, 5, 2], [0.5, 6, 2], [0.5, 700, 2]]
    assert observe_scores(create_detector(), *rows) == [[("y", 50), ("z", 20)]]


def test_alarm_names_the_most_deviant_sensor_even_below_the_threshold():
    assert observe_scores(create_detector(), *[[0.1, 0.2, 0.8]] * 5) == [[("z", 8)]]


def test_open_alarm_is_updated_only_by_a_new_or_much_worse_sensor():
    detector = create_detector()
    observe_scores(detector, *[[2, 0, 0]] * 10)
    assert observe_scores(detector, *[[3.9, 0.9, 0]] * 10, now=1) == []
    assert observe_scores(detector, *[[1, 3, 0]] * 10, now=2) == [[("y", 30), ("x", 20)]]
    assert observe_scores(detector, *[[4, 0, 0]] * 10, now=3) == [[("x", 40), ("y", 30)]]


@pytest.mark.parametrize(
    ("statistic", "observed", "expected", "text"),
    [
        ("mean", 93.1234, 41.2345, "t is 93.1 (expected 41.2)"),
        ("mean", 101325.4, 101310.0, "t is 101325 (expected 101310)"),
        ("mean", 0.0, 0.0, "t is 0 (expected 0)"),
        ("sd", 0.5, 0.0123456, "t has a standard deviation of 0.5 (expected 0.0123)"),
        ("mean", 2.0, None, "t is 2"),
        ("mean", None, 2.0, "t"),
    ],
)
def test_sensor_text_has_enough_digits_to_show_the_difference(statistic, observed, expected, text):
    assert str(SensorDeviation("t", 2.0, statistic, observed, expected)) == text
