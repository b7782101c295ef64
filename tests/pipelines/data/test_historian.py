"""Tests for long-form tables, mixed rates, stopped periods and events files."""

import numpy as np
import pandas as pd
import pytest

from pipelines.errors import InputError

START = pd.Timestamp("2024-05-20 08:00")


def build_tag_rows(name, seconds, values=None, **extra_columns):
    """Return one tag's long-form rows. By default, each value's integer part is its second."""
    seconds = np.asarray(seconds)
    values = seconds + np.where(seconds % 2, 0.25, 0.5) if values is None else values
    timestamps = START + pd.to_timedelta(seconds, "s")
    return pd.DataFrame(
        {"Timestamp": timestamps, "TagName": name, "Value": values, **extra_columns}
    )


def get_sample_seconds(dataset, channel):
    return np.floor(dataset.x[:, dataset.channels.index(channel)].ravel()).tolist()


def test_load_long_and_wide_forms_give_equal_windows(frame, load_csv):
    long = frame.melt(["timestamp", "fault"], var_name="tag").sample(frac=1, random_state=0)
    from_long, from_wide = (load_csv(form, label="fault", window=5) for form in (long, frame))
    np.testing.assert_array_equal(from_long.x[:, ::-1], from_wide.x)
    np.testing.assert_array_equal(from_long.y, from_wide.y)
    np.testing.assert_array_equal(from_long.time, from_wide.time)
    np.testing.assert_array_equal(
        load_csv(long, from_wide.channels, from_wide.read_options).x, from_wide.x
    )
    np.testing.assert_array_equal(
        load_csv(frame, from_long.channels, from_long.read_options).x, from_long.x
    )


@pytest.mark.parametrize("form", ["long", "wide"])
def test_resampling_holds_slow_sensor_until_stale(load_csv, form):
    export = pd.concat([build_tag_rows("fast", range(30)), build_tag_rows("slow", [0, 4, 8, 12])])
    if form == "wide":
        export = export.pivot(index="Timestamp", columns="TagName", values="Value").reset_index()
    dataset = load_csv(export, window=10)
    assert get_sample_seconds(dataset, "fast") == list(range(30))
    np.testing.assert_array_equal(
        get_sample_seconds(dataset, "slow"), [0] * 4 + [4] * 4 + [8] * 4 + [12] * 10 + [np.nan] * 8
    )


def test_resampling_holds_on_change_sensor_indefinitely(load_csv):
    dataset = load_csv(
        pd.concat([build_tag_rows("fast", range(60)), build_tag_rows("setpoint", [0, 1, 4, 12])])
    )
    assert get_sample_seconds(dataset, "setpoint")[-1] == 12


def test_resampling_with_jitter_keeps_samples_in_their_steps(load_csv):
    jittered_s = np.random.default_rng(0).uniform(-0.05, 0.05, (2, 300)).round(3) + np.arange(300)
    values = np.random.default_rng(1).normal(size=300).astype(np.float32)
    dataset = load_csv(
        pd.concat(
            [build_tag_rows("a", jittered_s[0], values), build_tag_rows("b", jittered_s[1], values)]
        ),
        window=300,
    )
    np.testing.assert_array_equal(dataset.x[0], [values, values])


def test_resampling_to_longer_period_averages(load_csv):
    dataset = load_csv(build_tag_rows("a", range(8), [1, 3, 2, 6, 0, 0, 7, 8.0]), period_s=2)
    assert dataset.x.ravel().tolist() == [2, 4, 0, 7.5]


def test_resampling_does_not_fill_outage(load_csv):
    dataset = load_csv(
        build_tag_rows("a", [*range(12), *range(10**8, 10**8 + 10)], np.sin(range(22))), window=5
    )
    assert ((dataset.time - START.to_numpy()) // np.timedelta64(1, "s")).tolist() == [
        0,
        5,
        10**8,
        10**8 + 5,
    ]
    assert dataset.is_contiguous.tolist() == [False, True, False, True]


@pytest.mark.parametrize(
    ("good", "bad"), [("Good", "Bad Input"), (192, 8), (192, 0), (0, 0x808C0000), (True, False)]
)
def test_load_bad_quality_is_nan_and_not_forward_filled(load_csv, good, bad):
    dataset = load_csv(build_tag_rows("a", range(10), Quality=[good] * 4 + [bad] + [good] * 5))
    assert np.flatnonzero(np.isnan(dataset.x)).tolist() == [4]


def test_load_for_prediction_absent_tag_is_nan(load_csv):
    dataset = load_csv(build_tag_rows("a", range(10)), ("b", "a"))
    assert np.isnan(dataset.x).all(axis=(0, 2)).tolist() == [True, False]


def test_resampling_rejects_grid_over_value_limit(load_csv):
    with pytest.raises(InputError, match="longer --period"):
        load_csv(build_tag_rows("a", range(0, 4040, 101)), period_s=1e-6)


def test_load_excludes_stopped_periods(load_csv):
    export = pd.concat(
        [
            build_tag_rows("a", range(40)),
            build_tag_rows("state", [0, 12, 25], ["Run", "Stopped", "Run"]),
        ]
    )
    dataset = load_csv(export, window=5)
    assert dataset.channels == ("a",)
    assert get_sample_seconds(dataset, "a") == [*range(10), *range(25, 40)]
    assert len(load_csv(export, dataset.channels, dataset.read_options)) == 5


def test_run_condition_treats_missing_speed_as_running(frame, load_csv):
    rpm = np.r_[np.zeros(10), np.nan, 900 + np.arange(29) ** 2]
    dataset = load_csv(frame.assign(rpm=rpm), label="fault", running="RPM > 100")
    assert (len(dataset), dataset.channels[-1]) == (30, "rpm")


def test_load_reads_labels_from_tag(load_csv):
    export = pd.concat(
        [build_tag_rows("a", range(20)), build_tag_rows("fault", [0, 15], ["ok", "jam"])]
    )
    dataset = load_csv(export, label="fault", window=5)
    assert [dataset.classes[code] for code in dataset.y] == ["ok", "ok", "ok", "jam"]


@pytest.fixture
def load_with_events(load_csv, tmp_path):
    def write_and_load(*lines):
        (tmp_path / "events.csv").write_text("\n".join(["Machine;Start;End;Class", *lines]))
        export = pd.concat([build_tag_rows("a", range(30), asset=name) for name in ("P1", "P2")])
        return load_csv(export, events=str(tmp_path / "events.csv"), window=10)

    return write_and_load


def test_events_label_only_the_named_machine(load_with_events):
    dataset = load_with_events(
        "p2;20.05.2024 08:00:10;20.05.2024 08:00:20;leak", "P1;20.05.2024 08:00:20;;jam"
    )
    assert dataset.machine.tolist() == ["P1"] * 3 + ["P2"] * 3
    labels = [dataset.classes[code] for code in dataset.y]
    assert labels == ["healthy", "healthy", "jam", "healthy", "leak", "healthy"]
    assert (dataset.read_options.healthy, dataset.read_options.events) == ("healthy", None)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["P1;2024-05-20 08:00;;jam", "P1;2024-05-20 08:00:05;;leak"], "rows 2 and 3"),
        (["P1;2024-05-20 09:00;2024-05-20 08:00;jam"], "ends before it starts"),
        (["P1;2023-05-20 08:00;2023-05-20 09:00;jam"], "no event matches"),
        (["P1;2024-05-20 08:00;;jam", "Pump 2;2024-05-20 08:00;;jam"], "'Pump 2'"),
        (["P1;2024-05-20T08:00:00Z;;jam"], "offsets"),
    ],
)
def test_invalid_events_are_rejected(load_with_events, lines, message):
    with pytest.raises(InputError, match=f"events.csv.*{message}"):
        load_with_events(*lines)
