"""However messages are delivered, their windows are those of `fogward predict` on the series."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from pipelines.data.dataset import ReadOptions
from pipelines.data.loader import load_dataset
from pipelines.data.reorder_buffer import MAX_REORDER_DISTANCE
from tests.fognode.sources.message_replay import TOPIC, MessageReplay

CHANNELS = ["temp", "pressure", "flow"]
START_MS = 1_710_000_000_000
ROW_COUNT = 160


def build_row_messages(rows, _rng):
    return [(TOPIC, row) for row in rows]


def build_batch_messages(rows, rng):
    size = int(rng.integers(2, 5))
    return [(TOPIC, rows[start : start + size]) for start in range(0, len(rows), size)]


def build_tag_list_messages(rows, _rng):
    return [
        (TOPIC, [{"id": name, "v": row[name], "t": row["time"]} for name in [*CHANNELS, "running"]])
        for row in rows
    ]


def build_tag_topic_messages(rows, _rng):
    return [
        (f"{TOPIC}/{name}", {"value": row[name], "time": row["time"]})
        for row in rows
        for name in [*CHANNELS, "running"]
    ]


MESSAGE_BUILDERS = (
    build_row_messages,
    build_batch_messages,
    build_tag_list_messages,
    build_tag_topic_messages,
)


def generate_series(rng, has_tags):
    """Return a table with gaps and a stop, and the indices at which its clock steps back."""
    intervals_ms = np.full(ROW_COUNT, 1000)
    intervals_ms[rng.integers(70, 90)] = rng.choice([1000, 6000, 3_600_000])
    step_indices = [int(rng.integers(45, 55)), int(rng.integers(130, 140))][: rng.integers(3)]
    for index in step_indices:
        intervals_ms[index] = -1000 * rng.choice([12, 30, 300, 3600])
    table = pd.DataFrame(rng.normal(50, 5, (ROW_COUNT, 3)).round(2), columns=CHANNELS)
    table["time"] = START_MS + intervals_ms.cumsum()
    if not has_tags:
        table["time"] += rng.integers(0, rng.choice([1, 200]), ROW_COUNT)
    stop_index = rng.integers(10, 25)
    table["running"] = 1 - table.index.isin(range(stop_index, stop_index + rng.integers(8)))
    return table, step_indices


def deliver_randomly(messages, rng):
    """Return `messages`, each delayed by a bounded distance, with some repeated."""
    max_delay = rng.choice([0, 1.5, 6])
    delays = rng.uniform(0, max_delay, len(messages)) * (rng.random(len(messages)) < 0.2)
    order = np.argsort(np.arange(len(messages)) + delays).tolist()
    for position in sorted(rng.integers(0, len(order), rng.integers(6)), reverse=True):
        order.insert(position + rng.integers(1, 9), order[position])
    return [messages[index] for index in order]


def load_predicted_windows(table, path):
    """Return the windows that `fogward predict` reads from `table`."""
    table.to_csv(path, index=False)
    options = ReadOptions(window=5, time="time", step_s=1.0, running="running")
    return load_dataset(str(path), options, CHANNELS).x


@pytest.mark.parametrize("seed", range(24))
def test_random_delivery_yields_predict_windows_and_accounts_for_every_row(seed, tmp_path):
    rng = np.random.default_rng(seed)
    build_messages = MESSAGE_BUILDERS[seed % 4]
    table, step_indices = generate_series(rng, has_tags=seed % 4 > 1)
    rows = table.to_dict("records")
    replay = MessageReplay(topic=f"{TOPIC}/#", running="running")
    delay_s, repeated_row_count = rng.choice([0.001, 0.2]), 0
    for start, end in zip([0, *step_indices], [*step_indices, None], strict=True):
        messages = build_messages(rows[start:end], rng)
        delivered = deliver_randomly(messages, rng)
        for index, (topic, content) in enumerate(delivered):
            replay.publish(content, topic, delay_s=delay_s)
            if (topic, content) in delivered[max(0, index - 30) : index]:
                is_batch = build_messages is build_batch_messages
                repeated_row_count += len(content) if is_batch else not topic.endswith("running")
            if rng.random() < 0.02:
                replay.restart()
    expected = load_predicted_windows(table, tmp_path / "series.csv")
    assert_array_equal(replay.get_windows(), expected)
    stopped_count = int((table.running == 0).sum())
    assert len(replay.get_rows()) == ROW_COUNT - stopped_count
    counts = {"stopped": stopped_count, "duplicate": repeated_row_count}
    assert replay.dropped == {reason: count for reason, count in counts.items() if count}
    assert not replay.stream.waiting_row_count
    assert not replay.problems


def publish_rows(replay, seconds, delay_s=1.0):
    for second in seconds:
        row = dict.fromkeys(CHANNELS, second + replay.now / 1e4)
        replay.publish(row | {"time": START_MS + 1000 * second}, delay_s=delay_s)


def get_seconds(replay):
    return replay.get_rows(wait_s=0)[:, 0].astype(int).tolist()


def test_ordered_rows_are_not_delayed_and_missing_row_is_awaited_for_bounded_time():
    replay = MessageReplay()
    publish_rows(replay, range(20))
    assert get_seconds(replay) == list(range(20))
    publish_rows(replay, range(21, 26))
    assert replay.stream.waiting_row_count == 5
    publish_rows(replay, range(26, 34))
    assert get_seconds(replay) == [*range(20), *range(21, 34)]


def test_row_beyond_reorder_distance_is_counted_as_late_and_splits_no_window():
    replay, end = MessageReplay(), 50 + MAX_REORDER_DISTANCE + 4
    publish_rows(replay, [*range(48), *range(49, end), 48, *range(end, end + 5)], delay_s=0.001)
    assert len(replay.get_windows()) == (end + 4) // 5
    assert replay.dropped == {"late": 1}


def test_row_with_future_timestamp_is_dropped_and_splits_no_window():
    replay = MessageReplay()
    publish_rows(replay, [*range(22), 10**6, *range(22, 100)])
    assert get_seconds(replay) == list(range(100))
    assert replay.dropped == {"late": 1}


@pytest.mark.parametrize("step_s", [2, 3, 4])
def test_short_clock_step_loses_no_row(step_s):
    replay, seconds = MessageReplay(), [*range(20), *range(20 - step_s, 40)]
    publish_rows(replay, seconds)
    assert get_seconds(replay) == seconds


def test_local_times_of_repeated_hour_stay_consecutive():
    replay = MessageReplay(period_s=600, timezone="Europe/Berlin")
    times = pd.date_range("2024-10-26 23:00", periods=30, freq="10min", tz="UTC")
    for index, time in enumerate(times.tz_convert("Europe/Berlin").tz_localize(None)):
        replay.publish(dict.fromkeys(CHANNELS, index) | {"time": str(time)})
    assert len(replay.get_windows()) == 6
    assert_array_equal(replay.get_times(), times.tz_localize(None))


def test_state_stored_by_first_release_is_resumed():
    start_us = START_MS * 1000
    assembler_state = {
        "grid": [start_us, 1, False],
        "newest": [start_us + 2_000_000, start_us + 1_000_000, start_us + 1_000_000],
        "held": [1.0, 1.0, 1.0],
        "reported": [[0, 1]] * 3,
        "open": [[2, [[2.0, 0.0, 0.0]], [[1, 0, 0]], [True, False, False], start_us + 2_000_000]],
    }
    state = {"layout": [CHANNELS, 1.0], "rows": assembler_state, "said": {"qos": 1}}
    replay = MessageReplay()
    replay.stream.restore_state(lambda key: b"" if key else json.dumps(state).encode(), 0)
    replay.publish([{"id": "flow", "v": 7, "t": START_MS + 2000}])
    assert replay.get_rows().tolist() == [[2, 1, 7]]


def test_backfill_of_outage_is_predicted():
    replay = MessageReplay()
    publish_rows(replay, [*range(20), *range(60, 80)])
    publish_rows(replay, range(20, 60), delay_s=0.001)
    publish_rows(replay, range(80, 100))
    assert sorted(replay.get_windows()[:, 0].astype(int).ravel()) == list(range(100))


def test_swapped_samples_are_averaged_into_their_own_steps():
    replay, seconds = MessageReplay(period_s=4, resample=True), list(range(200))
    for index in range(7, 200, 23):
        seconds[index : index + 2] = seconds[index + 1], seconds[index]
    publish_rows(replay, seconds, delay_s=0.001)
    assert replay.get_rows()[:, 0] == pytest.approx(np.arange(1.5, 200, 4), abs=0.01)


def test_row_that_omits_a_key_stays_in_its_window():
    replay = MessageReplay()
    for second in range(60):
        row = dict.fromkeys(CHANNELS[second in (12, 47) :], second)
        replay.publish(row | {"time": START_MS + 1000 * second})
    windows = replay.get_windows()
    assert windows[:, 1].ravel().tolist() == list(range(60))
    assert np.flatnonzero(np.isnan(windows[:, 0])).tolist() == [12, 47]


@pytest.mark.parametrize("build_messages", MESSAGE_BUILDERS)
@pytest.mark.parametrize("running", [0, 1])
def test_repeated_message_is_no_sign_of_life(build_messages, running):
    replay = MessageReplay(topic=f"{TOPIC}/#", running="running")
    row = dict.fromkeys(CHANNELS, 1) | {"time": START_MS, "running": running}
    for topic, content in build_messages([row], np.random.default_rng(0)) * 20:
        replay.publish(content, topic, delay_s=1)
    assert replay.active_at <= 4
    assert replay.silence_hint == "it only repeats earlier messages"


def test_tags_with_stuck_clock_are_no_sign_of_life():
    replay = MessageReplay(("temp", "flow"))
    for value in range(40):
        tags = [{"id": name, "v": value, "t": START_MS} for name in ("temp", "flow")]
        replay.publish(tags, delay_s=1)
    assert replay.active_at < 10
    assert replay.silence_hint == "its timestamps do not advance"


def test_stopped_machine_with_unchanged_tags_in_new_messages_is_alive():
    replay = MessageReplay(("temp",), running="running")
    tags = [{"id": name, "v": 0, "t": START_MS} for name in ("temp", "running")]
    for second in range(20):
        replay.publish({"timestamp": START_MS + 1000 * second, "values": tags}, delay_s=1)
    assert replay.active_at == 20


def test_flag_that_is_zero_once_and_then_absent_counts_as_running():
    replay = MessageReplay(running="running")
    replay.publish(dict.fromkeys(CHANNELS, 0) | {"time": START_MS - 1000, "running": 0})
    replay.restart()
    publish_rows(replay, range(10))
    assert len(replay.get_windows()) == 2


def test_incomparable_flag_counts_as_running_and_is_reported():
    replay = MessageReplay(running="state=auto")
    replay.publish(dict.fromkeys(CHANNELS, 1) | {"state": 2})
    assert len(replay.get_rows()) == 1
    assert "'state' is '2', which cannot be compared" in replay.problems["running"]
