"""Events from files and from labels, and how alarms are matched with them."""

import numpy as np
import pandas as pd
import pytest

from pipelines.alarms import AlarmRule
from pipelines.backtest import backtest
from pipelines.backtest.events import load_recording
from pipelines.backtest.machine_replay import ReplaySettings
from pipelines.backtest.summary import serialize_backtest
from pipelines.data.dataset import ReadOptions
from pipelines.errors import InputError
from tests.formats.names import CHANNELS, CLASSES
from tests.pipelines.backtest.conftest import STEPS, get_window_start, simulate_table

HOUR_S = 3600


@pytest.fixture
def run_backtest(guard, tmp_path, monkeypatch):
    """Return the `--json` document for a table and events given as ranges of windows."""
    monkeypatch.setattr(backtest, "_SENSITIVITY_BUDGET_VALUES", 0)

    def run(table, events=None, rule=None, lead_time_s=0, **options):
        table.to_csv(tmp_path / "data.csv", index=False)
        if isinstance(events, list):
            periods = [(*map(get_window_start, period), "wear") for period in events]
            events = pd.DataFrame(periods, columns=["start", "end", "class"])
        if events is not None:
            events.to_csv(tmp_path / "events.csv", index=False)
            options["events"] = str(tmp_path / "events.csv")
        read_options = ReadOptions(**options).merge_with_defaults(guard.bundle.read_options)
        recording = load_recording(str(tmp_path / "data.csv"), read_options, guard.bundle)
        settings = ReplaySettings(rule or AlarmRule(), lead_time_s)
        return serialize_backtest(
            backtest.replay_dataset(guard, *recording, settings, lambda *_: None)
        )

    return run


def list_outcomes(document):
    return [(event["caught"], event["delay_windows"]) for event in document["events"]]


def test_alarms_are_matched_with_events(run_backtest):
    """Four faults: one logged, one not logged, one too short, and one logged that left no trace."""
    table = simulate_table(252, [(20, 40), (100, 110), (170, 172)])
    document = run_backtest(table, [(20, 40), (170, 172), (220, 240)])
    assert list_outcomes(document) == [(True, 4), (False, None), (False, None)]
    assert document["median_delay_s"] == (5 * STEPS - 1) * HOUR_S
    assert [alarm["is_false"] for alarm in document["alarms"]] == [False, True]
    assert document["alarms"][0]["opened_at"] == "2031-03-09T07:00:00"
    assert document["alarms"][0]["faults"] == (CLASSES[1],)
    assert document["alarms"][0]["sensors"][0]["channel"] in (CHANNELS[0], CHANNELS[2])
    assert document["healthy_window_count"] == 210  # Ten weeks.
    assert document["false_alarms_per_week"] == pytest.approx(0.1)
    assert document["training_window_count"] == 0


def test_rule_settings_change_the_outcome(run_backtest):
    document = run_backtest(simulate_table(40, [(20, 22)]), [(20, 22)], AlarmRule(2, 2, 3))
    assert list_outcomes(document) == [(True, 1)]
    assert document["alarms"][0]["closed_at"] is not None


def test_open_alarm_catches_only_an_event_with_faulty_windows(run_backtest):
    table = simulate_table(60, [(10, 20), (30, 36)])
    document = run_backtest(table, [(10, 20), (30, 36), (55, 58)], AlarmRule(5, 10, 100))
    assert list_outcomes(document) == [(True, 4), (True, None), (False, None)]


def test_lead_time_turns_a_false_alarm_into_an_early_warning(run_backtest):
    """The machine trips at window 30, and records nothing during the event."""
    table = simulate_table(60, [(20, 30)]).drop(range(30 * STEPS, 40 * STEPS))
    events = [(30, 40), (50, 51)]
    document = run_backtest(table, events)
    assert (document["false_alarm_count"], document["events_without_data"]) == (1, 1)
    document = run_backtest(table, events, lead_time_s=12 * STEPS * HOUR_S)
    assert (document["false_alarm_count"], document["events_without_data"]) == (0, 0)
    assert document["events"][0]["delay_s"] == -(5 * STEPS + 1) * HOUR_S


def test_long_gap_does_not_dilute_the_false_alarm_rate(run_backtest):
    table = simulate_table(42, [(5, 15)])
    table.loc[21 * STEPS :, "time"] += pd.Timedelta(days=700)
    document = run_backtest(table)
    assert not document["has_events"]
    assert document["false_alarms_per_week"] == pytest.approx(0.5)


def test_status_log_and_event_between_two_samples(run_backtest):
    times = get_window_start(np.array([-5, 10, 20, 30.05, 30.1, 900]))
    log = pd.DataFrame({"time": times, "status": [0, 62, 2, 80, 0, 62]})
    document = run_backtest(simulate_table(40, [(10, 20)]), log, healthy="0,2", label="status")
    assert [(event["class"], event["caught"]) for event in document["events"]] == [
        ("62", True),
        ("80", False),
    ]


@pytest.mark.parametrize(
    ("healthy", "fault", "options"),
    [
        ("healthy", "wear", {}),
        ("", "wear", {}),
        ("0", "1", {"label": "anomaly"}),
        ("run", "wear", {"label": "mode", "healthy": "run"}),
    ],
)
@pytest.mark.parametrize("row_step", [1, -1], ids=["oldest first", "newest first"])
def test_labels_give_events_at_the_time_of_their_rows(
    run_backtest, healthy, fault, options, row_step
):
    table = simulate_table(30, [(10, 20)])
    is_fault = (table.index >= 10 * STEPS) & (table.index < 20 * STEPS) | (table.index == 1)
    table[options.get("label", "state")] = np.where(is_fault, fault, healthy)
    document = run_backtest(table[::row_step], **options)
    assert [(event["start"], event["end"], event["caught"]) for event in document["events"]] == [
        ("2031-03-01T01:00:00", "2031-03-01T02:00:00", False),
        ("2031-03-04T08:00:00", "2031-03-07T16:00:00", True),
    ]


def test_unclear_labels_are_rejected(run_backtest):
    table = simulate_table(4).assign(state=["a", "b"] * 2 * STEPS)
    with pytest.raises(InputError, match=r"'a', 'b'.*--healthy"):
        run_backtest(table)
    with pytest.raises(InputError, match="no column for --label 'status'"):
        run_backtest(table, label="status")


def test_data_without_dates_is_timed_by_window(run_backtest):
    table = simulate_table(30, [(10, 20)]).drop(columns="time")
    table["state"] = np.where(table.index // STEPS // 10 == 1, "wear", "")
    document = run_backtest(table)
    assert [(event["start"], event["end"]) for event in document["events"]] == [(10, 20)]
    assert (document["median_delay_windows"], document["alarms"][0]["opened_at"]) == (4, 14)
    assert document["false_alarms_per_week"] is document["median_delay_s"] is None
    with pytest.raises(InputError, match="--lead-time requires"):
        run_backtest(table, lead_time_s=60)


def test_machines_have_separate_alarms_and_events(run_backtest):
    tables = [
        simulate_table(21, [(10, 20)], seed).assign(machine=name)
        for seed, name in enumerate(["left", "right"])
    ]
    events = pd.DataFrame(
        [("Right", get_window_start(10), get_window_start(20), "wear")],
        columns=["machine", "start", "end", "class"],
    )
    document = run_backtest(pd.concat(tables).sort_values("time"), events, machine="machine")
    assert [
        (each["machine"], each["false_alarm_count"], each["event_count"], each["events_caught"])
        for each in document["machines"]
    ] == [("left", 1, 0, 0), ("right", 0, 1, 1)]
