"""Tests for the layouts of an events file, including a status log."""

import numpy as np
import pandas as pd
import pytest

from pipelines.data.dataset import ReadOptions
from pipelines.data.loader import load_dataset
from pipelines.errors import InputError

STATUS_LOG = """Time,State,Text
2024-05-20 07:00,0,producing
2024-05-20 08:02,62,feed fault
2024-05-20 08:03,62,feed fault
2024-05-20 08:04,2,low wind
2024-05-20 08:07,80,excitation fault
"""
JAM_LABELS = ["healthy"] * 2 + ["jam"] * 3 + ["healthy"] * 4


@pytest.fixture
def load_labels(load_csv, tmp_path):
    """Return a function that labels nine rows, one a minute from 08:00, from an events file."""

    def write_and_load(events_text, **options):
        (tmp_path / "events.csv").write_text(events_text)
        times = pd.date_range("2024-05-20 08:00", periods=9, freq="1min")
        table = pd.DataFrame({"time": times, "flow": np.sin(np.arange(9))})
        dataset = load_csv(table, events=str(tmp_path / "events.csv"), **options)
        return [dataset.classes[code] for code in dataset.y]

    return write_and_load


@pytest.mark.parametrize("newest_first", [False, True])
def test_status_log_state_lasts_until_next_change(load_labels, newest_first):
    header, *lines = STATUS_LOG.splitlines()
    text = "\n".join([header, *(lines[::-1] if newest_first else lines)])
    expected = ["healthy"] * 2 + ["62"] * 2 + ["healthy"] * 3 + ["80"] * 2
    assert load_labels(text, label="state", healthy="0, 2") == expected


def test_rows_before_first_state_are_not_trained_as_healthy(load_labels):
    labels = load_labels("time,state\n2024-05-20 08:03,ok\n2024-05-20 08:07,jam")
    assert labels == ["ok"] * 4 + ["jam"] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--label with one of 'State', 'Text'"),
        ({"label": "Stat"}, "Did you mean 'State'"),
        ({"label": "State"}, "--healthy A,B. The states are '0', '2', '62', '80'"),
        ({"label": "State", "healthy": "1,3"}, "no state in column 'State' is known to be healthy"),
    ],
)
def test_ambiguous_status_log_names_the_option(load_labels, options, message):
    with pytest.raises(InputError, match=message):
        load_labels(STATUS_LOG, **options)


@pytest.mark.parametrize(
    "text",
    [
        "Timestamp start,Timestamp end,Message\n2024-05-20 08:02,2024-05-20 08:05,jam",
        "Start date,Start time,End date,End time,Fault\n20.05.2024,08:02,20.05.2024,08:05,jam",
        "TimeOn,TimeOff,Event\n2024-05-20 08:02,2024-05-20 08:05,jam",
        "Time,Duration,Reason\n2024-05-20 08:02,00:03:00,jam",
        "Start,Duration (min),Reason\n2024-05-20 08:02,3,jam",
        "start,end,class\n2024-05-20 08:02,2024-05-20 08:05,jam\n2024-05-20 08:00,,healthy",
    ],
)
def test_event_layouts_give_equal_labels(load_labels, text):
    assert load_labels(text) == JAM_LABELS


def test_label_column_accepts_several_healthy_states(frame, load_csv):
    frame["fault"] = np.repeat(["idle", "run", "worn", "run"], 10)
    dataset = load_csv(frame, label="fault", healthy="idle,run", window=10)
    assert (dataset.classes, dataset.y.tolist()) == (("healthy", "worn"), [0, 0, 1, 0])
    later = load_csv(frame, dataset.channels, dataset.read_options)
    assert (later.classes, later.healthy) == (dataset.classes, 0)


def test_wind_turbine_loads_as_published(public_data):
    directory = public_data / "wind-turbine"
    events = str(directory / "status_data_wec.csv")
    options = ReadOptions(events=events, label="Main Status", healthy="0,2,240", ignore=("Error",))
    dataset = load_dataset(str(directory / "SCADA_data.csv.gz"), options)
    labels = pd.Series(np.array(dataset.classes)[dataset.y], dataset.time)
    changes = pd.read_csv(events, parse_dates=["Time"], dayfirst=True).set_index("Time")
    states = changes["Main Status"].sort_index(kind="stable").asof(labels.index)
    assert labels.tolist() == states.astype(str).mask(states.isin([0, 2, 240]), "healthy").tolist()


def test_batadal_loads_as_published(public_data):
    training = load_dataset(str(public_data / "batadal/dataset03.csv"))
    assert "ATT_FLAG" not in training.channels
    assert str(training.time[1]).startswith("2014-01-06T01:00")
    later = load_dataset(str(public_data / "batadal/dataset04.csv"), ReadOptions(label="ATT_FLAG"))
    assert np.bincount(later.y).tolist() == [3685, 492]


def test_events_label_a_directory_in_which_one_file_has_none(frame, tmp_path):
    table, events = frame.drop(columns="fault"), tmp_path / "events.csv"
    table[:20].to_csv(tmp_path / "first.csv", index=False)
    table[20:].to_csv(tmp_path / "second.csv", index=False)
    events.write_text(f"start,end,class\n{frame.timestamp[30]},,jam")
    dataset = load_dataset(str(tmp_path), ReadOptions(events=str(events), window=10))
    assert dataset.y.tolist() == [0, 0, 0, 1]


def test_states_may_be_written_with_an_exponent(load_labels):
    text = "time,state\n2024-05-20 08:00,0E+00\n2024-05-20 08:07,6.20E+01"
    assert load_labels(text, healthy="0") == ["0"] * 7 + ["62"] * 2
