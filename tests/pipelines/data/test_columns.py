"""Tests for sensor column selection and label interpretation."""

import numpy as np
import pytest

from pipelines.errors import InputError

NON_SENSOR_COLUMNS = {
    "n": np.arange(40),
    "step": np.arange(40) % 4,
    "elapsed_total": np.arange(40) * 0.25,
    "Product ID": np.random.default_rng(0).permutation(40),
    "code": np.repeat([3, 9], 20),
    "fault_type": np.repeat([0, 0, 1, 2], 10),
    "operator": ["Ann", "Bo"] * 20,
    "spare": np.nan,
}


@pytest.mark.parametrize("name", NON_SENSOR_COLUMNS)
def test_load_excludes_and_reports_non_sensor_column(frame, load_csv, name):
    dataset = load_csv(frame.assign(**{name: NON_SENSOR_COLUMNS[name]}), label="fault")
    assert dataset.channels == ("temp", "pressure")
    assert any(repr(name) in note for note in dataset.notes)


def test_load_keeps_sensors_with_misleading_names(frame, load_csv):
    noise = np.random.default_rng(1).normal(size=(4, 40))
    frame = frame.drop(columns="timestamp").assign(
        T=noise[0], y=noise[1], Id=noise[2], time=noise[3]
    )
    frame = frame.assign(valve=["Open", "Closed"] * 20, n=np.arange(40))
    dataset = load_csv(frame, label="fault", keep=("N",), ignore=("Pressure",))
    assert dataset.channels == ("temp", "T", "y", "Id", "time", "valve", "n")
    assert dataset.x[:2, 5, 0].tolist() == [1, 0]


@pytest.mark.parametrize("values", [["normal", "worn"], ["none", "failed"], [0, 1]])
def test_load_without_label_option_rejects_label_like_column(frame, load_csv, values):
    with pytest.raises(InputError, match="--label 'fault'"):
        load_csv(frame.assign(fault=np.repeat(values, 20)))


def test_load_keeps_sensor_with_mostly_status_text(frame, load_csv):
    dataset = load_csv(frame.assign(temp=["Comm Lost"] * 30 + [*frame.temp[30:]]), label="fault")
    assert np.isnan(dataset.x[:, 0]).sum() == 30


def test_load_with_only_fault_shorter_than_window_raises(frame, load_csv):
    with pytest.raises(InputError, match=r"'worn'.*smaller --window"):
        load_csv(frame[:23], label="fault", window=5)


def test_load_unlabelled_table_is_all_healthy(frame, load_csv):
    dataset = load_csv(frame.drop(columns="fault"))
    assert (dataset.classes, dataset.healthy, set(dataset.y)) == (("healthy",), 0, {0})


@pytest.mark.parametrize("option", ["label", "group", "time"])
def test_load_with_misspelled_column_suggests_name(frame, load_csv, option):
    with pytest.raises(InputError, match=f"--{option}.*Did you mean 'fault'"):
        load_csv(frame, **{option: "falt"})


def test_load_rejects_duplicate_sensor_name(load_csv):
    with pytest.raises(InputError, match="more than one column is called 'a'"):
        load_csv("a,a\n1.5,2\n3,4\n")


@pytest.mark.parametrize(
    ("column", "values", "classes", "healthy"),
    [
        ("fault", ["None", "NA"], ("NA", "None"), "None"),
        ("fault", ["1.0", "0.0"], ("0", "1"), "0"),
        ("passed", ["1", "0"], ("0", "1"), None),
        ("grade", ["10", "02"], ("02", "10"), None),
    ],
)
def test_load_preserves_class_names(frame, load_csv, column, values, classes, healthy):
    frame = frame.drop(columns="fault").assign(**{column: np.repeat(values, 20)})
    dataset = load_csv(frame, label=column)
    assert (dataset.classes, dataset.read_options.healthy) == (classes, healthy)


def test_load_excludes_unknown_label_only_for_training(frame, load_csv):
    frame.loc[35:, "fault"] = "Unknown"
    training_data = load_csv(frame, label="fault")
    assert (len(training_data), training_data.classes) == (35, ("normal", "worn"))
    assert len(load_csv(frame, training_data.channels, training_data.read_options)) == 40


def test_load_blank_labels_require_healthy_option(frame, load_csv):
    frame.loc[:19, "fault"] = ""
    with pytest.raises(InputError, match=r"20 of 40 rows have no label.*--healthy"):
        load_csv(frame, label="fault")
    dataset = load_csv(frame, label="fault", healthy="fine")
    assert (dataset.classes, dataset.y.tolist()) == (("fine", "worn"), [0] * 20 + [1] * 20)


def test_load_with_blank_label_rejects_misspelled_healthy_class(frame, load_csv):
    frame.loc[3, "fault"] = ""
    with pytest.raises(InputError, match="Did you mean 'normal'"):
        load_csv(frame, label="fault", healthy="norml")


def test_load_for_prediction_matches_columns_by_name(frame, load_csv):
    training_data = load_csv(frame, label="fault", window=5)
    new_frame = frame[["pressure", "temp"]].rename(columns=str.upper).assign(remark="x")
    prediction_data = load_csv(new_frame, training_data.channels, training_data.read_options)
    np.testing.assert_array_equal(prediction_data.x, training_data.x)
    assert prediction_data.y is None
    with pytest.raises(InputError, match="needs 'temp'"):
        load_csv(new_frame.drop(columns="TEMP"), training_data.channels, training_data.read_options)
    failed_sensor_data = load_csv(
        new_frame.assign(TEMP="Comm Lost"), training_data.channels, training_data.read_options
    )
    assert np.isnan(failed_sensor_data.x).all(axis=(0, 2)).tolist() == [True, False]


def test_load_unnamed_channels_match_by_position(frame, load_csv):
    training_data = load_csv(frame, label="fault")
    headerless_csv = frame[["temp", "pressure"]].to_csv(index=False, header=False)
    np.testing.assert_array_equal(
        load_csv(headerless_csv, training_data.channels, training_data.read_options).x,
        training_data.x,
    )
    np.testing.assert_array_equal(load_csv(frame, ("ch0", "ch1")).x, training_data.x)


def test_load_does_not_match_one_column_to_two_channels(frame, load_csv):
    with pytest.raises(InputError, match="needs 'Temp'"):
        load_csv(frame, ["temp", "Temp"])


def test_optional_channel_with_error_text_is_missing(frame, load_csv):
    frame["temp"] = ["ERR 3", "Pt Created", "12 bar", "?"] * 10
    dataset = load_csv(frame, ("temp", "pressure"), optional_channels=("Temp",))
    assert np.isnan(dataset.x).all(axis=(0, 2)).tolist() == [True, False]
